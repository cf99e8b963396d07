"""ResNet-50 on AbdomenMR's slices with and without kidney, pretrained and not.

.venv-cells/bin/python -m tests.benchmarks.cells [--time 1m] [--fold 0,1,2]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.benchmarks.harness import AUTOSEG, DATA, hardware, timed
from tests.helpers import load


def write_slices():
    """Named `patient-slice`, so that a patient counts as a slide."""
    for path in sorted(DATA.glob("Dataset101_AbdomenMR/labelsTr/*")):
        case = path.name.removesuffix(".nii.gz")
        image, labels = load(path.parents[1] / f"imagesTr/{case}_0000.nii.gz"), load(path)
        image = (np.clip(image / np.percentile(image, 99.5), 0, 1) * 255).astype(np.uint8)
        for level in np.flatnonzero(np.ptp(image, (0, 1))):  # the volumes are padded with blank slices
            folder = Path("slices", "kidney" if np.isin(labels[..., level], (2, 3)).any() else "none")
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., level].T).save(folder / f"{case}-{level}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", default="1m")
    parser.add_argument("--fold", default="0,1,2")
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_slices()
        for name, options in (("pretrained", []), ("random", ["--weights", "random"])):
            usage = timed(
                AUTOSEG,
                "cells",
                "train",
                "slices",
                "-w",
                name,
                "--time",
                arguments.time,
                "--fold",
                arguments.fold,
                *options,
            )
            scores = json.loads(Path(name, "cells/scores.json").read_text())
            kidney = {key: round(value, 3) for key, value in scores["classes"]["kidney"].items() if key != "roc"}
            steps = [json.loads(path.read_text())["steps"] for path in sorted(Path(name).rglob("outcome.json"))]
            print(
                f"{name}: {scores['accuracy']:.3f} of {len(scores['images'])} right; {kidney}; {steps} steps, {usage}"
            )


if __name__ == "__main__":
    main()
