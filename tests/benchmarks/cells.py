"""Nuclei of drawn cells; and ResNet-50 on AbdomenMR's slices with and without kidney, pretrained and not.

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
from tests.cells.drawn import draw_cell
from tests.helpers import dice, load


def nuclei():
    """The method was tuned on the seeds under 100."""
    Path("drawn").mkdir()
    truths = {}
    for seed in range(2000, 2100):
        image, truths[seed] = draw_cell(seed)
        Image.fromarray(image).save(f"drawn/{seed}.png")
    usage = timed(AUTOSEG, "cells", "segment", "-i", "drawn", "-o", "masks")
    scores = [dice(np.asarray(Image.open(f"masks/{seed}.png")) == 2, truth == 2) for seed, truth in truths.items()]
    print(f"100 drawn cells: nucleus Dice {np.mean(scores):.3f}, at least {min(scores):.3f}, in {usage.seconds:.1f} s")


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
        nuclei()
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
