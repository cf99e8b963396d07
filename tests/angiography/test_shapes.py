"""What `autoseg vessels` keeps of all that is bright, and the brain's mask."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from autoseg.angiography.segmentation import segment_vessels
from autoseg.images.correction import mask_of
from tests.helpers import dice, load, ok, save
from tests.vessel_trees import angiogram


def test_sheets_and_masses_go_while_vessels_and_their_aneurysms_stay():
    z, y, x = np.indices((64, 96, 96))

    def ball(centre, radius):
        return (z - centre[0]) ** 2 + (y - centre[1]) ** 2 + (x - centre[2]) ** 2 < radius**2

    kept = {
        "artery": np.hypot(z - 32, y - 30) < 4,
        "dim branch": (np.hypot(z - 32, x - 48) < 1.5) & (y < 27),
        "small aneurysm": ball((32, 24, 15), 3),
        "giant aneurysm": ball((32, 45, 70), 13),
    }
    fat = {
        "sheet": (y > 84) & (y < 88) & (abs(x - 48) < 30) & (abs(z - 32) < 20),
        "block": (abs(y - 62) < 8) & (abs(x - 20) < 10) & (abs(z - 14) < 8),
        "lump": ball((48, 62, 24), 7),
    }
    image = np.full(z.shape, 100.0)
    for name, part in (kept | fat).items():
        image[part] = 190 if name in ("dim branch", "giant aneurysm") else 300
    image = ndimage.gaussian_filter(image, 0.6) + np.random.default_rng(0).normal(0, 6, z.shape)
    mask, _ = segment_vessels(image.astype(np.float32), (0.5, 0.5, 0.5))
    assert {name: mask[part].mean() > 0.85 for name, part in kept.items()} == dict.fromkeys(kept, True)
    assert {name: mask[part].sum() for name, part in fat.items()} == dict.fromkeys(fat, 0)


def test_a_bright_scalp_is_left_out_by_default():
    image, tree, affine = angiogram(3, scalp=True)  # its fat has a peak of its own in the histogram
    ok("vessels", "-i", save(Path("a.nii"), image, affine), "-o", "masks")
    assert dice(load("masks/a.nii") > 0, tree) > 0.9


def test_the_brain_mask_holds_both_noisy_hemispheres_and_the_fissure_between_them():
    z, y, x = np.indices((60, 90, 90)) - np.array([30, 45, 45])[:, None, None, None]
    radius = np.sqrt((1.5 * z) ** 2 + y**2 + x**2)
    image = np.select([(radius < 32) & (abs(x) > 2), (radius > 39) & (radius < 43)], [100, 150], 15)
    mask = mask_of(
        np.abs(image + np.random.default_rng(0).normal(0, 25, z.shape)).astype(np.float32), (1.5, 1, 1), "brain"
    )
    assert mask[radius < 30].all()
    assert not mask[radius > 39].any()
