"""The processor time of `compare` on generated folders of masks, with every table and the plot.

python -m tests.benchmarks.compare
"""

import contextlib
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import AUTOSEG
from tests.helpers import save

SIZES = (12, 2, 40), (12, 100, 40), (300, 100, 40), (6, 100, 250)  # cases, labels, and voxels along an axis
FILES = "--json", "c.json", "--csv", "c.csv", "--markdown", "c.md", "--latex", "c.tex", "--plot", "c.png"


def write_masks(cases, labels, size):
    """The labels are 125 cubes. Each model has them shifted by a voxel or two, so that many scores are tied."""
    rng, cubes = np.random.default_rng(0), np.arange(125).reshape(5, 5, 5)
    truth = np.kron(np.where(cubes <= labels, cubes, 0).astype(np.uint8), np.ones((size // 5,) * 3, np.uint8))
    for case in range(cases):
        for folder, shift in zip(("truth", "a", "b"), (0, *rng.integers(3, size=(2, 3))), strict=True):
            save(Path(f"{folder}/{case}.nii.gz"), np.roll(truth, shift, (0, 1, 2)))


if __name__ == "__main__":
    for cases, labels, size in SIZES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write_masks(cases, labels, size)
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([AUTOSEG, "compare", "a", "b", "-r", "truth", *FILES], check=True, capture_output=True)
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"{cases} cases of {size}^3 voxels, {labels} labels: {seconds:.1f} s", flush=True)
