"""Connected components."""

import numpy as np
from scipy import ndimage


def pieces_of(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's piece, numbered from 1, and the pieces' voxel counts. Touching at a corner joins two voxels."""
    numbers, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return numbers, np.bincount(numbers[mask], minlength=count + 1)[1:]
