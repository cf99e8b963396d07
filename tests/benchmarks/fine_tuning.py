"""Kidneys from three AbdomenMR cases: from a model of other cases' livers and spleens, and from nothing.

python -m tests.benchmarks.fine_tuning [--time 45s]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import nibabel
import numpy as np

from tests.benchmarks.harness import AUTOSEG, DATA, hardware, timed
from tests.helpers import load, save, write

SOURCE = DATA / "Dataset101_AbdomenMR"


def subset(folder, cases, labels):
    Path(folder, "imagesTr").mkdir(parents=True)
    for case in cases:
        Path(folder, f"imagesTr/{case}_0000.nii.gz").symlink_to(SOURCE / f"imagesTr/{case}_0000.nii.gz")
        mask = load(path := SOURCE / f"labelsTr/{case}.nii.gz")
        save(
            Path(folder, "labelsTr", path.name), mask * np.isin(mask, list(labels.values())), nibabel.load(path).affine
        )
    write(Path(folder, "dataset.json"), {"channel_names": {"0": "T2"}, "labels": labels})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", default="45s")
    arguments = parser.parse_args()
    cases = sorted(path.name.removesuffix(".nii.gz") for path in SOURCE.glob("labelsTr/*"))
    first, few, unseen = cases[:8], cases[8:11], cases[11:]
    print(hardware(), "; trained on", few, "; scored on", unseen, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        subset("first", first, {"liver": 1, "spleen": 4})
        subset("kidneys", few + unseen, {"right kidney": 2, "left kidney": 3})
        write("kidneys/splits_final.json", [{"train": few, "val": unseen}])
        timed(AUTOSEG, "plan", "first", "-w", "donor", "--time", "2m")
        timed(AUTOSEG, "train", "-w", "donor", "--fold", "all")
        timed(AUTOSEG, "export", "-w", "donor", "-o", "donor.zip")
        for name, options in (("fine-tuned", ["--init", "donor.zip"]), ("from nothing", [])):
            timed(AUTOSEG, "plan", "kidneys", "-w", name, "--time", arguments.time, *options)
            timed(AUTOSEG, "train", "-w", name, "--fold", 0)
            default = json.loads(Path(name, "plan.json").read_text())["default"]
            scores = json.loads(Path(name, "models", default, "fold_0/validation.json").read_text())
            print(
                name, {scores["names"][key]: round(own["dice"], 4) for key, own in scores["labels"].items()}, flush=True
            )


if __name__ == "__main__":
    main()
