"""The shape between thick slices, from each slice's signed distance map (Raya and Udupa 1990)."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.interpolate import PchipInterpolator

from autoseg.core.volume import Box, Grid, check_size, join_boxes, pad_box
from autoseg.plans.labels import boxes_of

_THICK = 1.2  # times the finest spacing
_CLOSING = 0.3


def thick_axis(grid: Grid) -> int | None:
    axis = int(np.argmax(grid.spacing))
    return axis if grid.spacing[axis] > _THICK * min(grid.spacing) and 1 not in grid.shape else None


def isotropic(grid: Grid, axis: int, what: object) -> Grid:
    """Returns a grid with the same outer edges, whose slices are as near to the finest spacing as fit."""
    file_axis, shape, affine = grid.axes[axis], list(grid.file_shape), grid.file_affine.copy()
    shape[file_axis] = round(shape[file_axis] * grid.spacing[axis] / min(grid.spacing))
    check_size(tuple(shape), f"{what}, with cubic voxels,")
    ratio = grid.file_shape[file_axis] / shape[file_axis]
    affine[:, 3] += affine[:, file_axis] * (ratio - 1) / 2
    affine[:, file_axis] *= ratio
    return Grid(tuple(shape), affine)


def signed_distances(inside: np.ndarray, spacing: Sequence[float], thickness: float) -> np.ndarray:
    """Returns the distances in millimetres within each slice of (slice, row, column), positive inside.

    Where a component ends, the next slice says nothing of it. There it gets a dome of about half a slice's volume.
    """
    far = 4 * thickness
    maps = np.full(inside.shape, -far, np.float32)
    for level, plane in enumerate(inside):
        if plane.any():
            depth = ndimage.distance_transform_edt(np.pad(plane, 1), spacing)[1:-1, 1:-1]
            gap = ndimage.distance_transform_edt(~plane, spacing)
            maps[level] = np.where(plane, depth - min(spacing) / 2, min(spacing) / 2 - gap)
    ends = maps.copy()
    for level, plane in enumerate(inside):
        components, count = ndimage.label(plane)
        for other in (other for other in (level - 1, level + 1) if 0 <= other < len(inside) and count):
            lone = np.setdiff1d(np.arange(1, count + 1), components[inside[other]])
            for number in lone.tolist():
                ending = components == number
                ends[other][ending] = -_CLOSING * maps[level][ending].max()
    return ends


def between(inside: np.ndarray, spacing: Sequence[float], axis: int, positions: np.ndarray) -> np.ndarray:
    """Interpolates the signed distances at positions given in slices. Beyond the end slices they stay constant."""
    slices = np.moveaxis(inside, axis, 0)
    maps = signed_distances(slices, np.delete(spacing, axis).tolist(), spacing[axis])
    result = np.empty((len(positions), *maps.shape[1:]), np.float32)
    positions = np.clip(positions, 0, len(maps) - 1)
    for start in range(0, maps.shape[1], 16):  # its coefficients take eight times the memory
        result[:, start : start + 16] = PchipInterpolator(np.arange(len(maps)), maps[:, start : start + 16])(positions)
    return np.moveaxis(result, 0, axis)


def field_of(mask: np.ndarray, values: Sequence[int], box: Box, grid: Grid, fine: Grid) -> tuple[np.ndarray, Box]:
    """Returns the signed distances to the labels in `box` on the isotropic grid, and their box on that grid."""
    axis = int(np.argmax(grid.spacing))
    box = pad_box(box, [2] * 3, grid.shape)
    positions = (np.arange(fine.shape[axis]) + 0.5) * grid.shape[axis] / fine.shape[axis] - 0.5 - box[axis].start
    levels = np.flatnonzero((positions > -0.5) & (positions < box[axis].stop - box[axis].start - 0.5))
    field = between(inside := np.isin(mask[box], values), grid.spacing, axis, positions[levels])
    # The slices' areas give the volume without bias, and interpolation shrinks what is round. So the level is moved.
    near, count = field[field > -min(grid.spacing)], round(np.count_nonzero(inside) * grid.voxel_ml / fine.voxel_ml)
    if count and len(near):
        place = max(len(near) - count - 1, 0)
        field -= min(np.partition(near, place)[place], min(grid.spacing) / 4)
    return field, (*box[:axis], slice(int(levels[0]), int(levels[-1]) + 1), *box[axis + 1 :])


def rebuild(mask: np.ndarray, grid: Grid, fine: Grid) -> np.ndarray:
    """Returns the mask on its isotropic grid. The labels' union is rebuilt too, so no gap opens between them."""
    result, boxes = np.zeros(fine.shape, mask.dtype), boxes_of(mask)
    if not boxes:
        return result
    best = np.full(fine.shape, -np.inf, np.float16)
    for value, box in boxes.items():
        field, place = field_of(mask, [value], box, grid, fine)
        wins = field > (best[place] if len(boxes) > 1 else 0)
        result[place][wins], best[place][wins] = value, field[wins]
    if len(boxes) > 1:
        union, place = field_of(mask, list(boxes), join_boxes(list(boxes.values())), grid, fine)
        result[place] *= union > 0
    return result
