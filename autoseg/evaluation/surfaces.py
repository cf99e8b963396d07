"""Distances between two masks' surfaces, in millimetres.

A surface is made of the marching-cubes patches around the voxels' corners, each weighted by its area, as in Nikolov
et al. (2018). So the result does not depend on which axis has the thick slices.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.spatial import cKDTree
from skimage import measure

_CORNERS = list(itertools.product((0, 1), repeat=3))


@lru_cache(maxsize=1)
def _triangles() -> tuple[np.ndarray, np.ndarray]:
    """The patches of a unit cube: each triangle's vector area, and the code of the corners that are inside."""
    areas, codes = [], []
    for code in range(1, 255):
        cube = (code >> np.arange(8) & 1).reshape(2, 2, 2)
        vertices, faces, *_ = measure.marching_cubes(cube if cube.sum() <= 4 else 1 - cube, 0.5, method="lorensen")
        first, second, third = vertices[faces].swapaxes(0, 1)
        areas.append(np.cross(second - first, third - first) / 2)
        codes += [code] * len(faces)
    return np.concatenate(areas), np.array(codes)


def _codes(mask: np.ndarray, flat: Sequence[bool]) -> np.ndarray:
    """For each corner, which of its eight voxels are inside. A single slice has an outline, but no top or bottom."""
    padded: np.ndarray = np.pad(mask, [(0, 0) if single else (1, 1) for single in flat]).view(np.uint8)
    for axis in (2, 1, 0):
        before, after = (padded[(slice(None),) * axis + (part,)] for part in (slice(-1), slice(1, None)))
        before, after = (padded, padded) if flat[axis] else (before, after)
        padded = before | after << (4, 2, 1)[axis]
    return padded


def surface_scores(
    reference: np.ndarray, prediction: np.ndarray, steps: np.ndarray, flat: Sequence[bool], tolerance_mm: float
) -> dict[str, float]:
    """Returns HD95, ASSD and NSD of two masks that are not empty. The columns of `steps` are the axes in mm."""
    areas, triangle_codes = _triangles()
    scaled = np.linalg.norm(areas @ np.linalg.inv(steps), axis=1) * abs(np.linalg.det(steps))
    area_of = np.bincount(triangle_codes, scaled, 256)
    codes = [_codes(mask, flat) for mask in (reference, prediction)]
    on = [(array != 0) & (array != 255) for array in codes]
    places = [np.flatnonzero(array) for array in on]
    points = [np.transpose(np.unravel_index(array, codes[0].shape)) @ steps.T for array in places]
    percentiles, total, within, summed = [], 0.0, 0.0, 0.0
    for side in (0, 1):
        weights, apart = area_of[codes[side].ravel()[places[side]]], ~on[1 - side].ravel()[places[side]]
        distances = np.zeros(len(weights))
        tree = cKDTree(points[1 - side], leafsize=32, balanced_tree=False)
        distances[apart] = tree.query(points[side][apart])[0]
        order = np.argsort(distances)
        percentiles.append(distances[order[np.searchsorted(weights[order].cumsum(), 0.95 * weights.sum())]])
        total, summed = total + weights.sum(), summed + weights @ distances
        within += weights[distances <= tolerance_mm * (1 + 1e-6)].sum()
    return {"hd95": float(max(percentiles)), "assd": float(summed / total), "nsd": float(within / total)}
