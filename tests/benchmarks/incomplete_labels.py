"""Every other case annotated for the first half of the labels and the rest for the second, beside the full labels.

    python -m tests.benchmarks.incomplete_labels SETS/btcv --time 5m

The set is as for the suite, and is scored as there: on its test cases, by the clock of the processor's time.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np

from autoseg.datasets.layouts import open_dataset
from tests.benchmarks import suite

ARMS = {
    "full": "full labels",
    "stated": "half, with `annotated_labels`",
    "background": "half, the rest as background",
    "fewer": "full labels on every other case",  # as many drawn organs as the halves have
}


def write_set(source, root, arm):
    dataset = open_dataset(source / "train")
    targets = {name: value for name, (value,) in dataset.labels.targets.items()}
    halves = list(targets)[: len(targets) // 2], list(targets)[len(targets) // 2 :]
    annotated = {case.name: halves[number % 2] for number, case in enumerate(dataset.cases)}
    (root / "train/labelsTr").mkdir(parents=True)
    for name in ("train/imagesTr", "test", "groups.csv"):
        (root / name).symlink_to(source / name)
    for case in dataset.cases[:: 2 if arm == "fewer" else 1]:
        image = nibabel.load(case.label)
        mask = np.asarray(image.dataobj)
        kept = [targets[name] for name in (targets if arm in ("full", "fewer") else annotated[case.name])]
        mask = np.where(np.isin(mask, kept), mask, 0)
        nibabel.Nifti1Image(mask, image.affine, image.header).to_filename(root / "train/labelsTr" / case.label.name)
    description = {"channel_names": dataset.channels, "labels": targets}
    (root / "train/dataset.json").write_text(
        json.dumps(description | ({"annotated_labels": annotated} if arm == "stated" else {}))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--time", default="5m")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--config", help="in place of the plan's default")
    parser.add_argument("--keep", type=Path, help="a folder for the datasets, workspaces and masks")
    parser.set_defaults(fold="all", processor_time=True, gflops=None, python=sys.executable)
    options = parser.parse_args()
    print("| labels | configuration | steps | cases | mean Dice | by label |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        options.root = (options.keep or Path(scratch)).resolve()
        for arm in options.arms:
            write_set(options.source.resolve(), options.root / arm, arm)
            config, outcome, scores = suite.score(options, arm, options.seed, options.root / arm)
            labels = ", ".join(
                f"{name} {scores['labels'][value]['dice']:.3f}" for value, name in scores["names"].items()
            )
            cells = ARMS[arm], config, outcome["steps"], len(scores["cases"]), f"{scores['mean']['dice']:.3f}", labels
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
