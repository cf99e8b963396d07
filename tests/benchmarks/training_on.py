"""Three labelled patients, then three rounds of three more: `suggest` or random picks, trained on or anew.

    python -m tests.benchmarks.training_on SETS/acdc FOLDER --time 2m --seeds 0 1 2 --arms random suggest
    python -m tests.benchmarks.training_on SETS/acdc FOLDER --time 2m --seeds 0 --arms anew

The set is as for the suite, and its true labels stand in for corrections. A seed draws the first patients and the
unlabelled ones. `anew` labels the same patients as `random`, and plans and trains from nothing in each round.
FOLDER keeps each seed's first model, which the arms share. The clock is the processor's time.
"""

import argparse
import contextlib
import csv
import io
import json
import random
import shutil
import time
from pathlib import Path

time.monotonic = time.perf_counter = time.process_time  # before autoseg takes them

import autoseg  # noqa: E402

ROUNDS, PATIENTS, UNLABELLED = 3, 3, 30


def link(root, folder, cases):
    Path("data", folder).mkdir(parents=True, exist_ok=True)
    for case in cases:
        Path(f"data/{folder}/{case}.nii.gz").symlink_to(root / f"train/{folder}/{case}.nii.gz")


def dice(workspace, test):
    autoseg.predict(test / "images", f"{workspace}-masks", workspace=workspace)
    return autoseg.evaluate(f"{workspace}-masks", test / "labels", workspace=workspace).mean["dice"]


def rounds(root, arm, seed, length, *, score_all):
    """Yields each round's new patients, and its Dice if it is scored."""
    rows = csv.reader((root / "groups.csv").read_text().splitlines())
    patient_of = {case: patient for case, patient in rows if (root / f"train/imagesTr/{case}.nii.gz").exists()}
    order = random.Random(seed).sample(sorted(set(patient_of.values())), PATIENTS + UNLABELLED)

    def cases_of(patients):
        return [case for case, patient in patient_of.items() if patient in patients]

    def start(workspace):
        autoseg.plan("data", workspace=workspace, time=length, groups=root / "groups.csv")
        autoseg.train("all", workspace=workspace, seed=seed)

    shutil.rmtree("data", ignore_errors=True)
    link(root, "imagesTr", cases_of(order))
    link(root, "labelsTr", cases_of(order[:PATIENTS]))
    description = json.loads((root / "train/dataset.json").read_text())
    Path("data/dataset.json").write_text(json.dumps({key: description[key] for key in ("modality", "labels")}))
    if not Path("first").exists():
        start("first")
        yield order[:PATIENTS], dice("first", root / "test") if score_all else None
    shutil.copytree("first", arm)
    for number in range(1, ROUNDS + 1):
        if arm == "suggest":
            ranked = [patient_of[suggestion.case] for suggestion in autoseg.suggest(workspace=arm, tta=False)]
            picked = list(dict.fromkeys(ranked))[:PATIENTS]
        else:
            picked = order[number * PATIENTS :][:PATIENTS]
        link(root, "labelsTr", cases_of(picked))
        if arm == "anew":
            start(workspace := f"anew{number}")
        else:
            autoseg.train("all", workspace=(workspace := arm), time=length, seed=seed, continue_=True)
        yield picked, dice(workspace, root / "test") if score_all or number == ROUNDS else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--time", default="2m")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=["random", "suggest", "anew"], default=["random", "suggest"])
    options = parser.parse_args()
    root = options.root.resolve()
    for seed in options.seeds:
        (folder := options.folder / f"seed{seed}").mkdir(parents=True, exist_ok=True)
        for arm in options.arms:
            with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
                results = list(rounds(root, arm, seed, options.time, score_all=seed == 0 and arm != "suggest"))
            for picked, score in results:
                print(f"seed {seed}, {arm}, with", *picked, "" if score is None else f"Dice {score:.3f}", flush=True)


if __name__ == "__main__":
    main()
