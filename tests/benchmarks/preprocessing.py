"""Planning and preprocessing Hippocampus, beside nnU-Net on the same cores.

Both read, plan and preprocess every case at 1 mm. autoseg preprocesses within `train`, so its time is all of `plan`,
and `train` from its start until the cache is full.

python -m tests.benchmarks.preprocessing [--repeats 3]
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from autoseg.core.parallel import cores
from tests.benchmarks.harness import AUTOSEG, DATA, PEER, hardware, peer_environment, timed

DATASET = DATA / "Task04_Hippocampus"


def nnunet(scratch, *options):
    environment, workers = peer_environment(scratch), cores()
    raw = scratch / "raw" / "Dataset004_Hippocampus"  # nnU-Net's layout, whose making is not counted
    shutil.copytree(DATASET / "labelsTr", raw / "labelsTr", copy_function=shutil.copyfile).chmod(0o755)
    (raw / "imagesTr").mkdir()
    images = list(DATASET.glob("imagesTr/*.nii.gz"))
    for image in images:
        shutil.copyfile(image, raw / "imagesTr" / image.name.replace(".nii", "_0000.nii"))
    description = json.loads((DATA / "nnunet-plans" / raw.name / "dataset.json").read_text())
    (raw / "dataset.json").write_text(json.dumps(description | {"numTraining": len(images)}))
    command = ("-d", 4, *options, "-np", workers, "-npfp", workers)
    return timed(PEER / "nnUNetv2_plan_and_preprocess", *command, env=environment).seconds


def ours(scratch, name):
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch)}  # so that the first run measures the device
    plan = timed(AUTOSEG, "plan", DATASET, "-w", scratch / name, env=environment)
    started = time.time()
    timed(AUTOSEG, "train", "-w", scratch / name, "--fold", "all", "--steps", 1, env=environment)
    # model.json is written as soon as the last case is in the cache.
    return plan.seconds + (scratch / name / "models/3d_fullres/fold_all/model.json").stat().st_mtime - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    print(hardware())
    rounds = []
    for _ in range(parser.parse_args().repeats):
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            theirs = nnunet(scratch / "default"), nnunet(scratch / "3d", "-c", "3d_fullres")
            rounds.append((*theirs, ours(scratch, "first"), ours(scratch, "later")))
        print("  ".join(f"{seconds:.1f} s" for seconds in rounds[-1]), flush=True)
    default, only_3d, first, later = map(statistics.median, zip(*rounds, strict=True))
    print(f"nnU-Net: {default:.1f} s by default (2d and 3d_fullres), {only_3d:.1f} s for 3d_fullres alone")
    for title, seconds in (("autoseg, first use on a machine", first), ("autoseg, later", later)):
        print(f"{title}: {seconds:.1f} s, {default / seconds:.1f} and {only_3d / seconds:.1f} times faster")


if __name__ == "__main__":
    main()
