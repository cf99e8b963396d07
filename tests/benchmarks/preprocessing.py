"""Planning and preprocessing Hippocampus, beside nnU-Net on the same cores.

Both make nnU-Net's plan and preprocess every case for 3d_fullres. autoseg preprocesses within `train`, so its
time also holds a second start, and one training step with its checkpoint.

python -m tests.benchmarks.preprocessing [--repeats 3]
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from autoseg.parallel import cores
from tests.benchmarks.harness import AUTOSEG, DATA, PEER, hardware, peer_environment, timed

DATASET = DATA / "Task04_Hippocampus"


def nnunet(scratch):
    environment, workers = peer_environment(scratch), cores()
    timed(PEER / "nnUNetv2_convert_MSD_dataset", "-i", DATASET, env=environment)  # not counted
    command = ("-d", 4, "-c", "3d_fullres", "-np", workers, "-npfp", workers)
    return timed(PEER / "nnUNetv2_plan_and_preprocess", *command, env=environment).seconds


def ours(scratch, preset):
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch / preset)}  # so that it measures the device anew
    workspace = scratch / preset / "workspace"
    plan = timed(AUTOSEG, "plan", DATASET, "-w", workspace, "--preset", preset, env=environment)
    train = timed(AUTOSEG, "train", "-w", workspace, "--fold", "all", "--steps", 1, env=environment)
    return plan.seconds + train.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    print(hardware())
    rounds = []
    for _ in range(parser.parse_args().repeats):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append((nnunet(Path(folder)), ours(Path(folder), "auto"), ours(Path(folder), "nnunet")))
        print("nnU-Net {:.1f} s, auto {:.1f} s, --preset nnunet {:.1f} s".format(*rounds[-1]), flush=True)
    theirs, auto, preset = map(statistics.median, zip(*rounds, strict=True))
    print(f"Medians: {theirs:.1f} s, {auto:.1f} s ({theirs / auto:.1f}x), {preset:.1f} s ({theirs / preset:.1f}x)")


if __name__ == "__main__":
    main()
