"""Resampling as one matrix product per axis.

Grids share their outer edges, not their outer voxels' centres, and repeat their edge values beyond them.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from autoseg.plans.interpolation import Kernel, Method

Weights = Tensor  # (new, old), of one axis
_CHUNK_VALUES = 2**22
_BLOCK = 48  # rows of a matrix that are multiplied at once, by only the columns that they reach


@lru_cache(maxsize=32)
def axis_matrix(old: int, new: int, kernel: Kernel) -> Tensor:
    """(new, old) weights. `area` averages all that a larger voxel covers, and is linear for a smaller one."""
    step = old / new
    positions = (np.arange(new) + 0.5) * step - 0.5
    offsets = np.abs(np.clip(positions, 0, old - 1)[:, None] - np.arange(old))
    if kernel == "nearest":
        weights = np.arange(old) == np.floor(positions + 0.5)[:, None]
    elif kernel == "cubic":
        weights = _spline_weights(positions, old)
    elif kernel == "area" and step > 1:
        weights = np.clip((step + 1) / 2 - np.abs(positions[:, None] - np.arange(old)), 0, 1) / step
    else:
        weights = np.clip(1 - offsets, 0, None)
    # A spline's far weights would be denormal in single precision, and those are very slow to multiply.
    return torch.from_numpy(np.where(np.abs(weights) > 1e-8, weights, 0).astype(np.float32))


def _spline_weights(positions: np.ndarray, size: int) -> np.ndarray:
    """The interpolating cubic B-spline: its basis at the positions, times the filter that fits it."""
    margin = 16  # the filter falls by 0.27 a voxel, so nothing beyond counts
    knots = np.arange(-2, size + 2)
    samples = np.arange(-margin, size + margin)
    fit = np.sqrt(3) * (np.sqrt(3) - 2) ** np.minimum(np.abs(knots[:, None] - samples), 4 * margin)
    fit[:, margin] += fit[:, :margin].sum(axis=1)
    fit[:, -margin - 1] += fit[:, -margin:].sum(axis=1)
    distance = np.abs(positions[:, None] - knots)
    basis = (np.clip(2 - distance, 0, None) ** 3 - 4 * np.clip(1 - distance, 0, None) ** 3) / 6
    return basis @ fit[:, margin:-margin]


def matrices(
    old: Sequence[int], new: Sequence[int], kernel: Kernel, thick: int | None, thick_kernel: Kernel = "nearest"
) -> list[Tensor]:
    sizes = enumerate(zip(old, new, strict=True))
    return [axis_matrix(a, b, "nearest" if a == b else thick_kernel if n == thick else kernel) for n, (a, b) in sizes]


def dense(weights: Weights) -> Tensor:
    """Returns the weights as a matrix, for multiplying a small axis by hand."""
    return weights


def apply(volume: Tensor, weights: Sequence[Tensor | None]) -> Tensor:
    """Multiplies the last axes of `volume` by their matrices, shrinking first and growing last."""
    pending = [(m, axis - len(weights)) for axis, m in enumerate(weights) if m is not None]
    for matrix, axis in sorted(pending, key=lambda item: item[0].shape[0] / item[0].shape[1]):
        if matrix.shape[0] != matrix.shape[1] or not bool((matrix.diagonal() == 1).all()):
            volume = _multiply(volume, matrix, axis)
    return volume


def _multiply(volume: Tensor, matrix: Tensor, axis: int) -> Tensor:
    shape, (new, old) = list(volume.shape), matrix.shape
    shape[axis] = new
    source = volume.reshape(math.prod(shape[:axis]), old, -1)
    size = len(source), new, source.shape[2]
    result = empty(size) if volume.is_cpu else source.new_empty(size)
    step = _BLOCK if old > 2 * _BLOCK else new
    for rows in (slice(start, start + step) for start in range(0, new, step)):
        columns = columns_of(matrix, rows) if step < new else slice(None)
        block = matrix[rows, columns].to(volume.device)
        if axis == -1:
            torch.mm(source[:, columns, 0], block.T, out=result[:, rows, 0])
        else:
            torch.bmm(block.expand(len(source), -1, -1), source[:, columns], out=result[:, rows])
    return result.view(shape)


def empty(shape: Sequence[int]) -> Tensor:
    """numpy asks for huge pages, which makes the first writing of a large array several times quicker."""
    return torch.from_numpy(np.empty(shape, np.float32))


def columns_of(matrix: Tensor, rows: slice) -> slice:
    """The part of the old axis that those voxels of the new one draw on."""
    used = np.flatnonzero(matrix.numpy(force=True)[rows].any(0))
    return slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 0)


def chunks(shape: Sequence[int]) -> list[slice]:
    """Runs of slices that are small enough to stay in a cache."""
    step = max(1, _CHUNK_VALUES // math.prod(shape[1:]))
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def resample_image(
    read: Callable[[slice], Tensor], old: Sequence[int], new: Sequence[int], method: Method, thick: int | None
) -> Tensor:
    """A (z, y, x) image, of which `read` gives some slices at a time.

    A spline's overshoot is clipped to the image's range, or a thick slice's own.
    """
    weights = matrices(old, new, method.kernel, thick, method.thick_kernel)
    axes = [axis for axis in range(3) if axis != thick]
    thin = [matrix if axis in axes else None for axis, matrix in enumerate(weights)]
    clips = method.kernel == "cubic" and tuple(old) != tuple(new)
    result = empty([old[axis] if axis in (0, thick) else new[axis] for axis in range(3)])
    ranges = []
    for rows in chunks(np.maximum(old, result.shape).tolist()):
        chunk = read(rows)
        result[rows] = apply(chunk, thin[1:])
        ranges += [chunk.amin(axes, keepdim=True), chunk.amax(axes, keepdim=True)] if clips else []
    result = apply(result, [thin[0], None, None])
    if clips:
        low, high = torch.cat(ranges[::2]), torch.cat(ranges[1::2])
        result.clamp_(low.amin(axes, keepdim=True), high.amax(axes, keepdim=True))
    return apply(result, [None if axis in axes else matrix for axis, matrix in enumerate(weights)])


def reach(weights: Sequence[Tensor], box: Sequence[slice]) -> tuple[slice, ...]:
    """The box of the new grid whose voxels draw on anything in `box` of the old one."""
    return tuple(columns_of(matrix.T, side) for matrix, side in zip(weights, box, strict=True))


def nearest(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """An array of any type on a new grid."""
    for axis in sorted(range(array.ndim), key=lambda axis: shape[axis] / array.shape[axis]):
        array = array.take(((np.arange(shape[axis]) + 0.5) * array.shape[axis] / shape[axis]).astype(int), axis)
    return array
