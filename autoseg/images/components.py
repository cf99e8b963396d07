"""A mask's connected components, thickness and skeleton."""

from collections.abc import Sequence

import cc3d
import numpy as np
from scipy import ndimage


def connected_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each voxel's component, numbered from 1 in the order of the axes, and the components' voxel counts.

    Touching at a corner joins two voxels.
    """
    # As bytes: cc3d's path for booleans numbers a picture's components in another order, and fails on thin arrays.
    values = np.ascontiguousarray(mask, bool).view(np.uint8)
    numbers, count = cc3d.connected_components(values, return_N=True, out_dtype=np.uint32)
    numbers = numbers.view(np.int32)
    return numbers, np.bincount(numbers[mask], minlength=count + 1)[1:]


def thickness_of(mask: np.ndarray, spacing: Sequence[float], axes: Sequence[int]) -> float:
    """The mean length of a straight line through a mask that is not empty."""
    # A line enters and leaves once per run, so half the boundaries along an axis count its runs.
    runs = [np.count_nonzero(np.diff(mask, axis=a, prepend=False, append=False)) / 2 / spacing[a] for a in axes]
    return np.count_nonzero(mask) / float(np.mean(runs))


def skeleton_of(mask: np.ndarray) -> np.ndarray:
    """Thinning in 3D erases a whole component whose width is even, so such a component keeps its innermost voxels."""
    from skimage.morphology import skeletonize

    flat = mask.take(0, mask.shape.index(1)) if 1 in mask.shape else mask
    skeleton, components = skeletonize(np.array(flat)), connected_components(flat)[0]
    kept = set(np.unique(components[skeleton]).tolist())
    for number, box in enumerate(ndimage.find_objects(components), 1):
        if number not in kept:
            depth = ndimage.distance_transform_cdt(np.pad(components[box] == number, 1))[(slice(1, -1),) * flat.ndim]
            skeleton[box] |= depth == depth.max()
    return skeleton.reshape(mask.shape)
