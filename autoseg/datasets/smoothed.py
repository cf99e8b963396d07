"""Masks whose edges were blurred, by resizing them with interpolation or by a brush that smooths."""

import numpy as np

from autoseg.core.volume import bounding_box
from autoseg.plans.labels import values_in

_FEWEST_SHADES = 6


def solid_values(mask: np.ndarray) -> list[int] | None:
    """Returns the values that fill an area, if most of the mask's many values occur only in thin lines. Else None."""
    if len(values := values_in(mask)) <= _FEWEST_SHADES:
        return None
    from scipy import ndimage

    part = mask[bounding_box(mask != 0)]
    solid = values_in(np.where(ndimage.minimum_filter(part, 3) == ndimage.maximum_filter(part, 3), part, 0))
    return solid if len(values) - len(solid) >= max(_FEWEST_SHADES, 2 * len(solid)) else None


def sharpened(mask: np.ndarray) -> np.ndarray | None:
    """Returns a black and white mask with grey edges as 0 and 255, or None if it is not one."""
    if mask.max() == 255 and solid_values(mask) in ([], [255]):
        return np.where(mask > 127, np.uint8(255), np.uint8(0))
    return None
