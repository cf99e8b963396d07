"""`autoseg vessels` on real angiograms in which only the aneurysms are labelled.

python -m tests.benchmarks.aneurysms FOLDER OUT [options of `autoseg vessels`]

FOLDER holds images/ and labels/. OUT gets the masks and projections.png, in which to look for fat.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.benchmarks.harness import AUTOSEG, timed
from tests.helpers import load


def main(folder, out, *options):
    usage = timed(AUTOSEG, "vessels", "-i", Path(folder, "images"), "-o", out, *options)
    held, pictures = [], []
    for path in sorted(Path(folder, "labels").iterdir()):
        image, mask = load(Path(folder, "images", path.name)), load(Path(out, path.name)) > 0
        held.append(mask[load(path) > 0].mean())
        projections = np.clip(image / np.percentile(image, 99.9), 0, 1).max(2), np.minimum(mask.sum(2) / 8, 1) ** 0.5
        pictures.append(np.hstack([projection.T for projection in projections]))
    pictures += [np.zeros_like(pictures[0])] * (-len(pictures) % 4)
    sheet = np.block([pictures[start : start + 4] for start in range(0, len(pictures), 4)])
    Image.fromarray((255 * sheet).astype(np.uint8)).save(Path(out, "projections.png"))
    print(f"{len(held)} masks hold {np.mean(held):.1%} of the aneurysms' voxels, and at least {min(held):.1%}; {usage}")


if __name__ == "__main__":
    main(*sys.argv[1:])
