"""Herlev's two halves of the slides, and its masks."""

import numpy as np

from autoseg.cells.images import find_images, read_image, slide_of
from autoseg.cells.nucleus import CYTOPLASM, NUCLEUS


def halves(herlev):
    """Returns the images of every second slide, on which all settings are chosen, and those of the others."""
    paths = find_images(herlev)
    tuning = set(sorted(set(map(slide_of, paths)))[::2])
    return [path for path in paths if slide_of(path) in tuning], [
        path for path in paths if slide_of(path) not in tuning
    ]


def true_mask(path):
    """Returns the mask beside an image, in the values of `cells segment`."""
    colours = read_image(path.with_name(f"{path.stem}-d.bmp"))
    blue = np.where(colours[..., 0] < 50, colours[..., 2], 0)  # bright in the nucleus, dark in the cytoplasm
    return np.select([blue == 255, blue > 100], [NUCLEUS, CYTOPLASM]).astype(np.uint8)
