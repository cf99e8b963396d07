"""Each network at equal time on one fold; or the default plan with and without the skeleton loss.

python -m tests.benchmarks.networks hippocampus --time 4m [--networks unet ...] [--keep DIR]
python -m tests.benchmarks.networks retina --time 10m --skeleton
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import get_args

from safetensors.numpy import load_file

from autoseg.datasets.layouts import open_dataset
from autoseg.plans.network import NetworkName
from tests.benchmarks.accuracy import DATASETS, groups
from tests.benchmarks.harness import AUTOSEG, DATA, hardware, timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=DATASETS)
    parser.add_argument("--time", default="4m")
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--networks", nargs="+", default=get_args(NetworkName))
    parser.add_argument("--skeleton", action="store_true")
    parser.add_argument("--keep", type=Path, help="for the workspaces; a fold that is there is only scored")
    arguments = parser.parse_args()
    name, fold, dataset = arguments.dataset, arguments.fold, DATA / DATASETS[arguments.dataset]
    variants = {network: ["--network", network] for network in arguments.networks}
    print(f"{name}, fold {fold}, --time {arguments.time}, on {hardware()}", flush=True)
    for variant, options in ({"with": [], "without": ["--no-skeleton"]} if arguments.skeleton else variants).items():
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            space = (arguments.keep or scratch) / f"{name}-{variant}"
            if not space.exists():
                timed(AUTOSEG, "plan", dataset, "-w", space, "--time", arguments.time, *options, *groups(name, scratch))
                timed(AUTOSEG, "train", "-w", space, "--fold", fold)
            run = space / "models" / json.loads((space / "plan.json").read_text())["default"] / f"fold_{fold}"
            validated = json.loads((space / "splits.json").read_text())[fold]["val"]
            cases = [case for case in open_dataset(dataset).cases if case.name in validated]
            (scans := scratch / "scans").mkdir()
            for case in cases:
                shutil.copy(case.scan.path, scans)
            usage = timed(AUTOSEG, "predict", "-w", space, "-i", scans, "-o", scratch / "masks")
            timed(
                AUTOSEG, "evaluate", "-p", scratch / "masks", "-r", cases[0].label.parent, "--json", scratch / "s.json"
            )
            mean, outcome, model = (
                json.loads(p.read_text()) for p in (scratch / "s.json", run / "outcome.json", run / "model.json")
            )
            scores = {
                metric: round(mean["mean"][metric], 4) for metric in ("dice", "iou", "cldice") if mean["mean"][metric]
            }
            chosen = model["configuration"]
            print(
                f"{variant}: {scores}, {sum(own.size for own in load_file(run / 'weights.safetensors').values()):,} "
                f"parameters, {usage.seconds:.1f} s for {len(cases)} scans; {outcome['steps']} steps in "
                f"{outcome['seconds']} s, spacing {chosen['spacing']}, patch {chosen['patch_size']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
