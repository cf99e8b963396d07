"""Which of an angiogram's bright voxels are shaped like vessels. Fat is bright too, but lies in sheets and masses."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from autoseg.images.components import connected_components

_LARGEST_SCALE, _LARGEST_SCALE_MM = 4, 1.5  # the scales double from one voxel until they reach both
_FLATNESS = 0.4  # a sheet's second curvature is under this share of its first
_AXIS = 0.6  # on a tube's axis, the slope and the third curvature are under this share of the second
_WEAK, _STRONG = 0.02, 0.06  # tubularity, as a share of the brightest vessels' contrast
_LEAST_AXIS = 3  # a core's length in units of its own scale, roughly
_BLOOD = 1 / 3  # of the brightest vessels' contrast
_NECK, _WALL = 6, 2  # voxels that the cores grow by
_LEAST_BRANCH = 20  # voxels
_WINDOW, _MOST_DENSITY = 11, 0.08  # a thin branch fills less of such a cube around it
_LEAST_ROUNDNESS = 0.4


def vessels_among(bright: np.ndarray, contrast: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Returns the bright tubes, with the thin branches and the sacs that hang on them.

    `contrast` is the image less its tissue's intensity.
    """
    if not bright.any() or 1 in bright.shape:  # a single slice or a projection does not show a shape
        return bright
    relative, voxels = contrast / np.percentile(contrast[bright], 99), np.argwhere(bright)
    strength, axis = _tubularity(relative, voxels, spacing)
    cores = bright.copy()
    cores[bright] = strength > _WEAK
    numbers = connected_components(cores)[0][bright]
    cores[bright] = (np.bincount(numbers, axis) >= _LEAST_AXIS)[numbers]
    # A fork or an aneurysm's neck is no tube, so the cores grow a little way through what is as bright as blood.
    cores = ndimage.binary_dilation(cores, iterations=_NECK, mask=bright & (relative > _BLOOD))
    tubes = ndimage.binary_dilation(cores, iterations=_WALL, mask=bright)
    return tubes | _branches_and_sacs(bright & ~tubes, tubes, spacing)


def _tubularity(image: np.ndarray, voxels: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Returns two rows for those voxels: how much the image falls off in two directions, and their part in an axis.

    The first is high in a tube, a ball or the edge of a mass, and 0 in a sheet. The second counts only a strong tube's
    axis, in cubes of its scale, so that its sum tells a tube from a lump. The curvatures are the Hessian's eigenvalues,
    as in Frangi et al. (1998). scikit-image's filters take them at every voxel, and 2% of the voxels need them.
    """
    sizes, strides = np.divide(spacing, min(spacing)), np.ones(3, int)
    best, blur, scale = np.zeros((2, len(voxels))), 0, 1
    while scale < 2 * max(_LARGEST_SCALE, _LARGEST_SCALE_MM / min(spacing)):
        thinning = np.where(blur >= 2 * sizes * strides, 2, 1)  # what is smooth enough needs only every second voxel
        image, strides = image[tuple(slice(None, None, step) for step in thinning)], strides * thinning
        image = ndimage.gaussian_filter(image, math.sqrt(scale**2 - blur**2) / (sizes * strides), truncate=3)
        gradients, hessians = _derivatives(image, (voxels // strides).T, sizes * strides / scale)
        first, second, third = -np.linalg.eigvalsh(hessians).T
        strength = second - _FLATNESS * first
        on_axis = (strength > _STRONG) & (np.maximum(np.linalg.norm(gradients, axis=1), third) < _AXIS * second)
        best = np.maximum(best, [strength, np.where(on_axis, sizes.prod() / scale**3, 0)])
        blur, scale = scale, 2 * scale
    return best


def _derivatives(image: np.ndarray, voxels: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gradients and the Hessians by central differences, at voxels of (3, voxel)."""

    def at(offset: np.ndarray) -> np.ndarray:
        return image.take(np.ravel_multi_index(tuple(voxels + offset[:, None]), image.shape, "clip"))

    steps, hessians = np.eye(3, dtype=int), np.empty((voxels.shape[1], 3, 3), np.float32)
    for (row, a), (column, b) in itertools.combinations_with_replacement(enumerate(steps), 2):
        if row == column:
            difference = at(a) + at(-a) - 2 * at(0 * a)
        else:
            difference = (at(a + b) + at(-a - b) - at(a - b) - at(b - a)) / 4
        hessians[:, row, column] = hessians[:, column, row] = difference / (sizes[row] * sizes[column])
    return np.column_stack([at(step) - at(-step) for step in steps]) / (2 * sizes), hessians


def _branches_and_sacs(rest: np.ndarray, tubes: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Returns the connected components of `rest` that touch a tube and are thin, or round as an aneurysm is."""
    components, counts = connected_components(rest)
    kept, boxes = np.zeros_like(rest), ndimage.find_objects(components)
    touching = np.unique(components[rest & ndimage.maximum_filter(tubes, 3)])
    for number in touching[counts[touching - 1] >= _LEAST_BRANCH].tolist():
        component = components[boxes[number - 1]] == number
        density = ndimage.uniform_filter(component.astype(np.float32), _WINDOW, mode="constant")[component].mean()
        # Its volume, as a share of that of a ball whose voxels lie as far from their centre.
        radius = math.sqrt(5 / 3 * (np.argwhere(component) * spacing).var(axis=0).sum())
        roundness = counts[number - 1] * math.prod(spacing) / (4 / 3 * math.pi * radius**3)
        if density < _MOST_DENSITY or roundness > _LEAST_ROUNDNESS:
            kept[boxes[number - 1]] |= component
    return kept
