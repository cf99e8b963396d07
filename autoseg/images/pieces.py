"""A mask's connected components, and its thickness."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage


def pieces_of(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's piece, numbered from 1, and the pieces' voxel counts. Touching at a corner joins two voxels."""
    numbers, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return numbers, np.bincount(numbers[mask], minlength=count + 1)[1:]


def thickness_of(mask: np.ndarray, spacing: Sequence[float], axes: Sequence[int]) -> float:
    """The mean length of a straight line through a mask that is not empty."""
    # A line enters and leaves once per run, so half the boundaries along an axis count its runs.
    runs = [np.count_nonzero(np.diff(mask, axis=a, prepend=False, append=False)) / 2 / spacing[a] for a in axes]
    return np.count_nonzero(mask) / float(np.mean(runs))
