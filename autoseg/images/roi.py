"""Body masks, and distances from a mask: what candidate regions are drawn from."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from autoseg.core.volume import bounding_box, pad_box

_IN_SLICE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def body_mask(image: np.ndarray, level: float | None) -> np.ndarray:
    """Returns what is brighter than the surroundings in any channel of (channel, z, y, x), with its holes filled.

    The threshold lies at `level` on the way from the scan's lowest intensities to its mean, which serves CT,
    clipped CT and MR alike. Holes are filled slice by slice, since lungs open to the scan's ends.
    """
    if level is None:
        return np.ones(image.shape[1:], bool)
    bright = np.zeros(image.shape[1:], bool)
    for channel in image:
        low = np.percentile(channel, 1)
        bright |= channel > low + level * (channel.mean() - low)
    body = ndimage.binary_fill_holes(ndimage.maximum_filter(bright, 3), _IN_SLICE)
    return body if body.any() else ~body


def spanned(mask: np.ndarray) -> np.ndarray:
    """Adds what lies between two voxels of the mask along some axis, as a lung does that the scan's edge cuts."""
    spans = (np.cumsum(mask, axis) for axis in range(mask.ndim))
    return mask | np.any([(span > 0) & (span < span.max(axis, keepdims=True)) for axis, span in enumerate(spans)], 0)


def distance_from(mask: np.ndarray, spacing: Sequence[float], most_mm: float) -> np.ndarray:
    """Returns the millimetres to the mask's nearest voxel. Beyond `most_mm` they may be infinite."""
    distance = np.full(mask.shape, np.inf, np.float32)
    if mask.any():
        box = pad_box(bounding_box(mask), [math.ceil(most_mm / size) for size in spacing], mask.shape)
        distance[box] = ndimage.distance_transform_edt(~mask[box], spacing)
    return distance


def candidate_roi(
    found: np.ndarray, body: np.ndarray, spacing: Sequence[float], dilation_mm: float | None
) -> np.ndarray:
    """Returns what a coarse stage found, dilated, which may be nothing. Without a dilation it is the whole body."""
    return body if dilation_mm is None else dilated(found, spacing, dilation_mm)


def dilated(mask: np.ndarray, spacing: Sequence[float], millimetres: float) -> np.ndarray:
    return distance_from(mask, spacing, millimetres) <= np.float32(millimetres)
