"""Trains every configuration for the same time on one fold, and prints a table of Dice and prediction time.

python -m tests.benchmarks.cascades abdomen --time 15m --label spleen [--keep DIR]

With --keep, what is already trained there is not trained again.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from autoseg.core.units import format_shape, parse_duration
from autoseg.datasets.layouts import open_dataset
from tests.benchmarks.accuracy import DATASETS, groups
from tests.benchmarks.harness import AUTOSEG, DATA, hardware, timed

CONFIGURATIONS = ("3d_fullres", "3d_cascade_fullres", "3d_candidate", "3d_refine", "3d_lowres", "rstn", "2d")


def read(path):
    return json.loads(path.read_text())


def train(name, workspace, arguments):
    options = ["--label", arguments.label] if name == "rstn" and arguments.label else []
    if name in ("3d_candidate", "3d_refine"):  # it finds its coarse stage trained, so it gets only the rest of the time
        share = read(workspace / "plan.json")["configurations"]["3d_lowres"]["time_share"]
        options = ["--time", f"{round((1 - share) * parse_duration(arguments.time))}s"]
    return timed(AUTOSEG, "train", "-w", workspace, "--fold", arguments.fold, "--config", name, *options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["liver", "abdomen"])
    parser.add_argument("--time", default="15m")
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--label", help="for rstn")
    parser.add_argument("--only", nargs="+", choices=CONFIGURATIONS, default=CONFIGURATIONS)
    parser.add_argument("--keep", type=Path, help="the workspace, if it is to be kept")
    arguments = parser.parse_args()
    dataset = DATA / DATASETS[arguments.dataset]
    print(f"{arguments.dataset}, fold {arguments.fold}, --time {arguments.time}, on {hardware()}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        workspace = arguments.keep or scratch / "workspace"
        timed(AUTOSEG, "plan", dataset, "-w", workspace, "--time", arguments.time, *groups(arguments.dataset, scratch))
        plan, validated = read(workspace / "plan.json"), read(workspace / "splits.json")[arguments.fold]["val"]
        print(f"default: {plan['default']} ({plan['reasons']['configuration']})")
        (scratch / "scans").mkdir()
        for case in open_dataset(dataset).cases:
            if case.name in validated:
                shutil.copy(case.scan.files[0], scratch / "scans")
        for name in arguments.only:
            usage = train(name, workspace, arguments)
            run, chosen = workspace / "models" / name / f"fold_{arguments.fold}", plan["configurations"][name]
            outcome, scores = read(run / "outcome.json"), read(run / "validation.json")
            options = "--config", name, "--folds", arguments.fold
            predicting = timed(
                AUTOSEG, "predict", "-w", workspace, "-i", scratch / "scans", "-o", scratch / name, *options
            )
            labels = ", ".join(
                f"{scores['names'][value]} {label['dice']:.4f}" for value, label in scores["labels"].items()
            )
            print(
                f"{name}: {format_shape(chosen['spacing'])} mm, patch {format_shape(chosen['patch_size'])}, "
                f"width {chosen['network']['features_per_stage'][0]}, {outcome['steps']} steps in "
                f"{outcome['seconds']:.0f} s (the command {usage.seconds:.0f} s, {usage.peak_gb:.2f} GB)\n"
                f"  mean {outcome['dice']:.4f}; {labels}; predicting them all {predicting.seconds:.1f} s\n"
                f"  {outcome['searched'] or outcome['iterated'] or ''}",
                flush=True,
            )
        if len(arguments.only) == len(CONFIGURATIONS):
            usage = timed(AUTOSEG, "select", "-w", workspace)
            selection = read(workspace / "selection.json")
            print(f"select, {usage.seconds:.0f} s:", {key: value for key, value in selection.items() if key != "seen"})


if __name__ == "__main__":
    main()
