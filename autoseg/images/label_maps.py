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


def one_hot_last(batch: Tensor, count: int) -> Tensor:
    """(batch, channel, *axes), with the label numbers of its last channel as a channel each for 1 to `count`."""
    numbers = torch.arange(1, count + 1, device=batch.device).view(-1, *[1] * (batch.ndim - 2))
    return torch.cat([batch[:, :-1], (batch[:, -1:] == numbers).to(batch.dtype)], 1)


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


def decide_resampled(sources: Sequence[tuple[Tensor, Sequence[Tensor]]], *, regions: bool) -> np.ndarray:
    """`decide` on the sum of some scores, each taken to one new grid by its weights.

    It works slab by slab, so that classes x voxels is never held at that resolution.
    """
    outputs = len(sources[0][0])
    chosen = np.zeros([len(matrix) for matrix in sources[0][1]], np.min_scalar_type(outputs))
    # The weights are not negative, so a voxel drawn from background alone is background.
    found = ((decide(scores, regions=regions) > 0, weights) for scores, weights in sources)
    boxes = [resampling.reach(weights, bounding_box(mask)) for mask, weights in found if mask.any()]
    if not (boxes := [box for box in boxes if math.prod(box_shape(box))]):
        return chosen
    depth, *plane = (slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*boxes, strict=True))

    def slab(scores: Tensor, weights: Sequence[Tensor], box: tuple[slice, ...]) -> Tensor:
        source = resampling.reach([matrix.T for matrix in weights], box)
        parts = [matrix[new, old] for matrix, new, old in zip(weights, box, source, strict=True)]
        return resampling.apply(scores[(slice(None), *source)], parts)

    thickness = max(1, _SLAB_VALUES // (math.prod(box_shape(tuple(plane))) * outputs))
    for start in range(depth.start, depth.stop, thickness):
        box = (slice(start, min(start + thickness, depth.stop)), *plane)
        first, *others = (slab(*source, box) for source in sources)
        chosen[box] = decide(sum(others, first), regions=regions)
    return chosen
