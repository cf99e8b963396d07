"""Checks of the suite's masks for what is absurd, and which a mean Dice would hide."""

import nibabel
import numpy as np

from tests.helpers import load

LEFT_KIDNEY, RIGHT_KIDNEY = 3, 4  # in btcv
LEAST_SLICES = 8


def check(name, test, folder, autoseg):
    """Yields a line for each check that suits the set."""
    if name == "btcv":
        yield f"at most {max(kidney_swaps(test, folder)):.2%} of a kidney has the other's label"
    if name == "lits":
        volumes = ", ".join(f"{ml:.1f}" for ml in sorted(liver_where_there_is_none(test, folder, autoseg)))
        yield f"ml of liver in the parts of scans above or below it: {volumes}"


def kidney_swaps(test, folder):
    for path in (test / "labels").iterdir():
        truth, mask = load(path), load(folder / "masks" / path.name)
        for side, other in ((LEFT_KIDNEY, RIGHT_KIDNEY), (RIGHT_KIDNEY, LEFT_KIDNEY)):
            yield np.sum(mask[truth == side] == other) / max(np.sum(truth == side), 1)


def liver_where_there_is_none(test, folder, autoseg):
    (folder / "parts").mkdir(exist_ok=True)
    for path in (test / "labels").iterdir():
        image, levels = nibabel.load(test / "images" / path.name), np.flatnonzero(load(path).any(axis=(0, 1)))
        for side, part in (("below", range(levels[0])), ("above", range(levels[-1] + 1, image.shape[2]))):
            if len(part) >= LEAST_SLICES:
                nibabel.save(image.slicer[:, :, part.start : part.stop], folder / "parts" / f"{side}_{path.name}")
    autoseg("predict", "-i", "parts", "-o", "part-masks")
    for mask in map(nibabel.load, (folder / "part-masks").glob("*.nii.gz")):
        yield np.count_nonzero(mask.dataobj) * np.prod(mask.header.get_zooms()) / 1000
