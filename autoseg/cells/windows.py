"""The square windows of an image that a network sees."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from autoseg.cells.model import Classifier
from autoseg.cells.nucleus import NUCLEUS, segment_cell
from autoseg.cells.nucleus_v1 import find_nucleus

_WIDER = 1.25


def usual_window(sides: Sequence[int]) -> int:
    """Returns the images' median side, rounded to a power of the root of 2, so that a few more images keep it."""
    return round(2 ** (round(2 * math.log2(np.median(sides))) / 2))


def fine_tuning_input(rgb: np.ndarray, model: Classifier) -> np.ndarray:
    """Returns a square of the whole image, or the model's crop around the nucleus."""
    if not model.crop:
        return _window(rgb, np.array(rgb.shape[:2]) / 2, max(rgb.shape[:2]), model.size)
    nucleus = find_nucleus(rgb) if model.format_version == 1 else segment_cell(rgb) == NUCLEUS
    return _window(rgb, _centre_of(nucleus), model.crop, model.size)


def frozen_inputs(rgb: np.ndarray, nucleus: np.ndarray, model: Classifier) -> np.ndarray:
    """Returns four views: the crop around the nucleus and a wider window, each in two orientations.

    Their scale is the same for all images, since a cell's size tells its class. The wider window is moved to hold as
    much of the image as it can, so it shows a usual image whole even where something else was taken for the nucleus.
    """
    assert model.crop
    centre, middle, wide_side = _centre_of(nucleus), np.array(rgb.shape[:2]) / 2, round(_WIDER * model.crop)
    room = np.maximum(middle - wide_side / 2, 0)
    near = _window(rgb, centre, model.crop, model.size)
    wide = _window(rgb, centre.clip(middle - room, middle + room), wide_side, model.size)
    return np.stack([near, np.rot90(near), np.flip(wide, 0), np.flip(np.rot90(wide), 0)])


def _centre_of(nucleus: np.ndarray) -> np.ndarray:
    return np.argwhere(nucleus).mean(axis=0) if nucleus.any() else np.array(nucleus.shape) / 2


def _window(rgb: np.ndarray, centre: np.ndarray, side: int, size: int) -> np.ndarray:
    """Returns a square of the image, resized. It is padded and never stretched, since shape tells a cell's class."""
    top, left = np.rint(centre - side / 2).astype(int).tolist()
    square = Image.new("RGB", (side, side), tuple(np.median(rgb, axis=(0, 1)).astype(int).tolist()))
    square.paste(Image.fromarray(rgb), (-left, -top))
    return np.asarray(square.resize((size, size), Image.Resampling.BILINEAR))
