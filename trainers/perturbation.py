"""Spoiling a coarse mask. Those of training cases are too good, and a fine stage would learn to copy them."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from autoseg.images.components import connected_components
from autoseg.plans.handover import CoarseLabels

_ERODE, _DILATE = ndimage.minimum_filter, ndimage.maximum_filter
_OPERATIONS = ((_ERODE,), (_DILATE,), (_ERODE, _DILATE), (_DILATE, _ERODE))
_LARGEST_REMOVED = 0.15  # of the block
_LABELS_AT_ONCE = 4


def perturb(rng: np.random.Generator, mask: np.ndarray, rule: CoarseLabels, spacing: Sequence[float]) -> np.ndarray:
    """A copy of a block of a label map, with some labels eroded, dilated, opened or closed, or less a component.

    Those leave most boundaries in place, and copying them would still pay. So it may also be shifted, or blank.
    """
    morphs, removes, shifts, blanks = rng.random(4) < (rule.morphology, rule.removal, rule.shift, rule.blank)
    if blanks:
        return np.zeros_like(mask)
    if shifts:
        offsets = np.round(rng.uniform(-0.5, 0.5, len(spacing)) * rule.radius_mm / spacing).astype(int)
        for axis, offset in enumerate(offsets):
            mask = mask.take(np.arange(mask.shape[axis]) + offset, axis, mode="clip")
    if not (morphs or removes):
        return mask
    mask = mask.copy()
    present = rng.permutation(np.flatnonzero(np.bincount(mask.ravel())[1:]) + 1)
    for number in present[: _LABELS_AT_ONCE * morphs]:
        sizes = 1 + 2 * np.round(rng.uniform(0, rule.radius_mm, len(spacing)) / spacing).astype(int)
        before = after = mask == number
        for operation in _OPERATIONS[rng.integers(len(_OPERATIONS))]:
            after = operation(after, sizes)
        mask[before] = 0
        mask[after] = number
    if removes and len(present):
        components, counts = connected_components(mask == present[-1])
        if len(small := np.flatnonzero(counts < _LARGEST_REMOVED * mask.size)):
            mask[components == 1 + rng.choice(small)] = 0
    return mask
