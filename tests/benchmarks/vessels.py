"""`autoseg vessels` on generated angiograms. The method was tuned on the seeds under 100.

python -m tests.benchmarks.vessels
"""

import os
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import AUTOSEG, hardware, timed
from tests.helpers import dice, load, save
from tests.vessel_trees import angiogram


def main():
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        trees = {}
        for seed in range(1000, 1030):
            image, trees[seed], affine = angiogram(seed, (128, 128, 80), vessels=seed < 1020)
            save(Path(f"scans/{seed}.nii"), image, affine)
        timed(AUTOSEG, "vessels", "-i", "scans", "-o", "masks")
        masks = {seed: load(f"masks/{seed}.nii") > 0 for seed in trees}
        scores = [dice(masks[seed], tree) for seed, tree in trees.items() if tree.any()]
        print(f"{len(scores)} trees: Dice {np.mean(scores):.3f}, from {min(scores):.3f} to {max(scores):.3f}")
        print(f"without vessels: {sum(not masks[seed].any() for seed in range(1020, 1030))} of 10 masks are empty")
        image, tree, affine = angiogram(1030, (512, 512, 150))
        usage = timed(AUTOSEG, "vessels", "-i", save(Path("large.nii.gz"), image, affine), "-o", "masks")
        print(f"512x512x150: {usage}, Dice {dice(load('masks/large.nii.gz') > 0, tree):.3f}")


if __name__ == "__main__":
    main()
