"""Label maps to another grid, and scores back to labels."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from autoseg.core.volume import Box, bounding_box, box_shape, join_boxes
from autoseg.images import resampling
from autoseg.images.logit_stream import LogitStream, StreamReader

WHOLE = 255  # a share of one voxel, in a byte
_BLOCK_VALUES = 2**22
_LEAST_ROWS = 8  # of a block, on the finer of two grids: blocks share the rows between them


def resample_labels(indices: np.ndarray, shape: Sequence[int], weights: Sequence[resampling.Weights]) -> np.ndarray:
    """Returns (3, z, y, x): the label that fills most of each new voxel, the runner-up, and the runner-up's share."""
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
        share = resampling.apply(inside, _cut(weights, box, source)).mul_(WHOLE).round_().byte().numpy()
        filled[box] += share
        offer(index, share, box)
    offer(0, np.clip(WHOLE - filled, 0, None).astype(np.uint8), (slice(None),) * 3)
    return result


def one_hot_last(batch: Tensor, count: int) -> Tensor:
    """Replaces the label numbers in the last channel of (batch, channel, *axes) by a channel each for 1 to `count`."""
    numbers = torch.arange(1, count + 1, device=batch.device).view(-1, *[1] * (batch.ndim - 2))
    return torch.cat([batch[:, :-1], (batch[:, -1:] == numbers).to(batch.dtype)], 1)


def decide(scores: Tensor, *, regions: bool) -> np.ndarray:
    """Returns 0 for background, else the number of the winning class, or of the last region above 0, from 1."""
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


Source = tuple[LogitStream, Sequence[resampling.Weights]]  # with the weights that take them to a new grid


def paint_resampled(sources: Sequence[Source], values: np.ndarray, mask: np.ndarray, *, regions: bool) -> None:
    """Gives a mask of zeros the `values` that `decide` chooses from the sum of some scores, resampled to its grid.

    It works block by block, so that classes x voxels is never held.
    """
    first = sources[0][0]
    order = [first.axis, *(axis for axis in range(3) if axis != first.axis)]
    readers = [StreamReader(scores.permute(order)) for scores, _ in sources]
    weights = [[matrices[axis] for axis in order] for _, matrices in sources]
    mask = mask.transpose(order)
    depth, height, width = finest = np.max([mask.shape, *(scores.permute(order).shape[1:] for scores, _ in sources)], 0)
    rows = max(_LEAST_ROWS, _BLOCK_VALUES // (first.shape[0] * height * width))
    sizes = min(rows, depth), _BLOCK_VALUES // (first.shape[0] * min(rows, depth) * width), width
    steps = [max(1, size * new // old) for size, new, old in zip(sizes, mask.shape, finest, strict=True)]
    for corner in itertools.product(*map(range, (0, 0, 0), mask.shape, steps)):
        block = tuple(slice(start, start + step) for start, step in zip(corner, steps, strict=True))
        parts = []
        for reader, matrices in zip(readers, weights, strict=True):
            source = resampling.reach([matrix.T for matrix in matrices], block)
            scores = reader[source]
            parts.append((scores if regions else scores[1:] - scores[0], _cut(matrices, block, source)))
        _paint_block(parts, values, mask[block], regions=regions)


def _cut(weights: Sequence[resampling.Weights], new: Box, old: Box) -> list[resampling.Weights]:
    return [matrix[rows, columns] for matrix, rows, columns in zip(weights, new, old, strict=True)]


def _paint_block(
    parts: Sequence[tuple[Tensor, Sequence[resampling.Weights]]], values: np.ndarray, mask: np.ndarray, *, regions: bool
) -> None:
    """Decides by each label's lead over the background. As no weight is negative, it wins only near where it leads."""
    leading = np.flatnonzero(np.any([leads.flatten(1).amax(1).numpy() > 0 for leads, _ in parts], axis=0))
    if not len(leading):
        return
    parts = [(leads[torch.from_numpy(leading)], weights) for leads, weights in parts]
    boxes = [resampling.reach(weights, bounding_box((leads.amax(0) > 0).numpy())) for leads, weights in parts]
    box = join_boxes(boxes)
    if not math.prod(box_shape(box)):
        return  # it lies wholly in slices that nearest-neighbour resampling drops
    total = torch.zeros(len(leading) + 1, *box_shape(box))
    for leads, weights in parts:
        source = resampling.reach([matrix.T for matrix in weights], box)
        total[1:] += resampling.apply(leads[(slice(None), *source)], _cut(weights, box, source))
    mask[box] = np.append(values[:1], values[leading + 1]).take(
        decide(total[1:] if regions else total, regions=regions)
    )


def decide_resampled(source: Source, *, regions: bool) -> np.ndarray:
    """Returns what `decide` makes of the scores on the new grid."""
    count = source[0].shape[0] + 1
    chosen = np.zeros([len(matrix) for matrix in source[1]], np.min_scalar_type(count))
    paint_resampled([source], np.arange(count, dtype=chosen.dtype), chosen, regions=regions)
    return chosen
