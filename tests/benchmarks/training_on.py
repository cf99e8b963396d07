"""Rounds of three more labelled patients: `train --continue` in one workspace, beside starting anew for as long.

    python -m tests.benchmarks.training_on SETS/acdc --time 2m

The set is as for the suite. Both are scored on its test cases. It runs on the clock of the processor's time.
"""

import argparse
import contextlib
import csv
import io
import tempfile
import time
from pathlib import Path

time.monotonic = time.perf_counter = time.process_time  # before autoseg takes them

import autoseg  # noqa: E402

ROUNDS, PATIENTS = 4, 3


def dice(workspace, test):
    autoseg.predict(test / "images", f"{workspace}-masks", workspace=workspace)
    return autoseg.evaluate(f"{workspace}-masks", test / "labels", workspace=workspace).mean["dice"]


def rounds(root, length):
    patients = {}
    for case, patient in csv.reader((root / "groups.csv").read_text().splitlines()):
        if (root / f"train/imagesTr/{case}.nii.gz").exists():
            patients.setdefault(patient, []).append(case)
    order = list(patients.values())
    order = order[:: len(order) // (ROUNDS * PATIENTS)]
    for number in range(ROUNDS):
        for folder in ("imagesTr", "labelsTr"):
            Path("data", folder).mkdir(parents=True, exist_ok=True)
            for cases in order[number::ROUNDS][:PATIENTS]:
                for case in cases:
                    Path(f"data/{folder}/{case}.nii.gz").symlink_to(root / f"train/{folder}/{case}.nii.gz")
        with contextlib.redirect_stdout(io.StringIO()):
            anew = f"anew{number}" if number else "kept"
            autoseg.plan("data", workspace=anew, time=length)
            autoseg.train("all", workspace=anew)
            scores = {"anew": dice(anew, root / "test")}
            if number:
                autoseg.train("all", workspace="kept", time=length, continue_=True)
                scores["trained on"] = dice("kept", root / "test")
        print(f"{PATIENTS * (number + 1)} patients:", *(f"{name} {value:.3f}" for name, value in scores.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--time", default="2m")
    options = parser.parse_args()
    root = options.root.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        rounds(root, options.time)
