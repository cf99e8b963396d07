"""Plans and trains one fold with default settings, and reports its Dice, time and memory.

python -m tests.benchmarks.accuracy liver --time 10m [--fold 0]
"""

import argparse
import json
import tempfile
from pathlib import Path

import nibabel
import numpy as np

from autoseg.core.units import parse_duration
from tests.benchmarks.harness import AUTOSEG, DATA, hardware, timed

DATASETS = {
    "hippocampus": "Task04_Hippocampus",
    "liver": "Task03_Liver",
    "abdomen": "Dataset101_AbdomenMR",
    "retina": "Retina",
}


def groups(name, scratch):
    if name == "retina":  # both eyes of a child
        rows = (f"{path.stem},{path.stem[:-1]}\n" for path in (DATA / "Retina/images").iterdir())
        (scratch / "children.csv").write_text("".join(rows))
        return ["--groups", scratch / "children.csv"]
    return ["--groups", DATA / "liver-patients.csv"] if name == "liver" else []


def pairs(dataset, run):
    """Each validation mask and its reference, read without autoseg."""
    for path in sorted((run / "validation").glob("*.nii.gz")):
        yield tuple(np.asarray(nibabel.load(file).dataobj) for file in (path, dataset / "labelsTr" / path.name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=DATASETS)
    parser.add_argument("--time", default="10m")
    parser.add_argument("--fold", default="0")
    parser.add_argument("--keep", type=Path, help="the workspace, if it is to be kept")
    arguments = parser.parse_args()
    name, dataset = arguments.dataset, DATA / DATASETS[arguments.dataset]
    print(f"{name}, fold {arguments.fold}, --time {arguments.time}, on {hardware()}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        workspace = arguments.keep or Path(scratch, "workspace")
        timed(AUTOSEG, "plan", dataset, "-w", workspace, "--time", arguments.time, *groups(name, Path(scratch)))
        usage = timed(AUTOSEG, "train", "-w", workspace, "--fold", arguments.fold)
        plan = json.loads((workspace / "plan.json").read_text())
        chosen, run = (
            plan["configurations"][plan["default"]],
            workspace / "models" / plan["default"] / f"fold_{arguments.fold}",
        )
        features, forecast = chosen["network"]["features_per_stage"], plan["forecasts"][plan["default"]]["steps"]
        outcome, scores = (json.loads((run / file).read_text()) for file in ("outcome.json", "validation.json"))
        print(f"  spacing {chosen['spacing']}, patch {chosen['patch_size']}, features {features}")
        print(
            f"  {outcome['steps']} steps (forecast {forecast}), {usage.seconds:.0f} s "
            f"({usage.seconds / parse_duration(arguments.time) - 1:+.1%}), peak {usage.peak_gb:.2f} GB, "
            f"loading and augmenting {outcome['loading_share']:.1%}"
        )
        labels = ", ".join(f"{scores['names'][value]} {label['dice']:.4f}" for value, label in scores["labels"].items())
        print(f"  Dice on {len(scores['cases'])} cases: mean {scores['mean']['dice']:.4f}; {labels}")
        if name == "liver":
            whole = [2 * np.sum((a > 0) & (b > 0)) / (np.sum(a > 0) + np.sum(b > 0)) for a, b in pairs(dataset, run)]
            print(f"  whole liver, tumour included: {np.mean(whole):.4f}")
        if name == "abdomen":
            swapped = sum(np.sum((a == 2) & (b == 3)) + np.sum((a == 3) & (b == 2)) for a, b in pairs(dataset, run))
            print(f"  kidney voxels given to the other kidney: {swapped}")


if __name__ == "__main__":
    main()
