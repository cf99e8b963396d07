"""Label maps to another grid, and scores back to labels."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from autoseg.images import resampling
from autoseg.images.volume import bounding_box, box_shape

WHOLE = 255  # a share of one voxel, in a byte
_SLAB_VALUES = 2**22


def resample_labels(indices: np.ndarray, shape: Sequence[int], weights: Sequence[Tensor]) -> np.ndarray:
    """(3, z, y, x): the label that fills most of each new voxel, the runner-up, and the runner-up's share."""
    result = np.zeros((3, *shape), indices.dtype)
    if indices.shape == tuple(shape):
        result[0] = indices
        return result
    most, filled = np.zeros(shape, np.uint8), np.zeros(shape, np.int16)

    def offer(index: int, share: np.ndarray, box: tuple[slice, ...]) -> None:
        first, second, second_share = result[(slice(None), *box)]
        wins, places = share > most[box], share > second_share
        np.copyto(second, np.where(wins, first, index), where=places)
        np.copyto(second_share, np.minimum(share, most[box]), where=places)
        first[wins] = index
        np.maximum(most[box], share, out=most[box])

    for index, source in enumerate(ndimage.find_objects(indices), 1):
        if source is None:
            continue
        box = resampling.reach(weights, source)
        if any(side.start == side.stop for side in box):
            continue  # it lies wholly in slices that nearest-neighbour resampling drops
        inside = torch.from_numpy(np.ascontiguousarray(indices[source] == index)).float()
        parts = [matrix[new, old] for matrix, new, old in zip(weights, box, source, strict=True)]
        share = resampling.apply(inside, parts).mul_(WHOLE).round_().byte().numpy()
        filled[box] += share
        offer(index, share, box)
    offer(0, np.clip(WHOLE - filled, 0, None).astype(np.uint8), (slice(None),) * 3)
    return result


def decide(scores: Tensor, *, regions: bool) -> np.ndarray:
    """0 for background, else the number of the winning class, or of the last region above 0, from 1."""
    planes = scores.numpy()
    chosen = np.zeros(planes.shape[1:], np.min_scalar_type(len(planes)))
    if regions:
        for number, plane in enumerate(planes, 1):
            chosen[plane > 0] = number
    else:
        # Plane by plane, which is several times faster than an argmax over the slowest axis.
        best = planes[0].copy()
        for number, plane in enumerate(planes[1:], 1):
            chosen[plane > best] = number
            np.maximum(best, plane, out=best)
    return chosen


def decide_resampled(scores: Tensor, weights: Sequence[Tensor], *, regions: bool) -> np.ndarray:
    """`decide` on a new grid, slab by slab, so that classes x voxels is never held at that resolution."""
    coarse = decide(scores, regions=regions)
    chosen = np.zeros([len(matrix) for matrix in weights], coarse.dtype)
    # The weights are not negative, so a voxel drawn from background alone is background.
    depth, *plane = resampling.reach(weights, bounding_box(coarse > 0))
    area = math.prod(box_shape(tuple(plane)))
    if not coarse.any() or not area:
        return chosen
    thickness = max(1, _SLAB_VALUES // (area * len(scores)))
    for start in range(depth.start, depth.stop, thickness):
        box = (slice(start, min(start + thickness, depth.stop)), *plane)
        source = resampling.reach([matrix.T for matrix in weights], box)
        parts = [matrix[new, old] for matrix, new, old in zip(weights, box, source, strict=True)]
        chosen[box] = decide(resampling.apply(scores[(slice(None), *source)], parts), regions=regions)
    return chosen
