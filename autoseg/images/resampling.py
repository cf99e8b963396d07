"""Resampling as one matrix product per axis.

Grids share their outer edges, not their outer voxels' centres, and repeat their edge values beyond them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from autoseg.plans.interpolation import Kernel, Method

_CHUNK_VALUES = 2**22
_BLOCK, _LEAST_BLOCK = 48, 16  # rows of a matrix that are multiplied at once, by only the columns that they reach
_SPLINE_MARGIN = 16  # the spline's filter falls by 0.27 a voxel, so nothing beyond counts


class _Band:
    """A matrix whose rows each hold a short run of weights, in ever later columns. It grows with its rows alone."""

    def __init__(self, columns: np.ndarray, weights: np.ndarray, old: int) -> None:
        """Takes each row's weights with their columns, which ascend and may repeat."""
        new, width = weights.shape
        self._offsets = columns[:, :1]
        places = np.arange(new)[:, None] * width + columns - self._offsets
        values = np.bincount(places.ravel(), weights.ravel(), new * width).reshape(new, width)
        # A spline's far weights would be denormal in single precision, and those are very slow to multiply.
        used = np.abs(values) > 1e-8
        self._values = np.pad(np.where(used, values, 0).astype(np.float32), ((0, 0), (1, 1)))
        self.starts = columns[:, 0] + used.argmax(axis=1)
        self.stops = columns[:, 0] + width - used[:, ::-1].argmax(axis=1)
        self.is_identity = old == new and bool((self.stops - self.starts == 1).all())
        self.dense = lru_cache(maxsize=256)(self._dense)

    def _dense(self, rows: range, columns: range) -> Tensor:
        part = slice(rows.start, rows.stop)
        places = np.arange(columns.start, columns.stop) - self._offsets[part] + 1
        return torch.from_numpy(np.take_along_axis(self._values[part], places.clip(0, self._values.shape[1] - 1), 1))


@dataclass(frozen=True)
class Weights:
    """The (new, old) matrix of one axis, or a part of it. Only small blocks of it are ever made dense."""

    band: _Band
    rows: range
    columns: range
    transposed: bool = False  # for asking what draws on some old voxels; it cannot be applied

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def T(self) -> "Weights":
        return Weights(self.band, self.columns, self.rows, not self.transposed)

    def __getitem__(self, part: tuple[slice, slice]) -> "Weights":
        return Weights(self.band, self.rows[part[0]], self.columns[part[1]], self.transposed)


@lru_cache(maxsize=32)
def axis_matrix(old: int, new: int, kernel: Kernel) -> Weights:
    """Returns an axis's weights. `area` averages all that a larger voxel covers, and is linear for a smaller one."""
    step = old / new
    positions = ((np.arange(new) + 0.5) * step - 0.5)[:, None]

    def around(centres: np.ndarray, radius: int) -> np.ndarray:
        return np.floor(centres).astype(int) + np.arange(1 - radius, radius + 1)

    if kernel == "nearest":
        columns, weights = np.floor(positions + 0.5).astype(int), np.ones((new, 1))
    elif kernel == "cubic":
        columns = around(positions, 2 * _SPLINE_MARGIN + 2)
        weights = _spline_weights(positions, around(positions, 2), columns)
        weights[(columns < -_SPLINE_MARGIN) | (columns >= old + _SPLINE_MARGIN)] = 0
    elif kernel == "area" and step > 1:
        columns = around(positions, math.ceil(step / 2) + 1)
        weights = np.clip((step + 1) / 2 - np.abs(positions - columns), 0, 1) / step
        weights[(columns < 0) | (columns >= old)] = 0
    else:
        columns = around(inside := positions.clip(0, old - 1), 1)
        weights = 1 - np.abs(inside - columns)
    return Weights(_Band(columns.clip(0, old - 1), weights, old), range(new), range(old))


def _spline_weights(positions: np.ndarray, knots: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Returns the interpolating cubic B-spline: its basis at the positions, times the filter that fits it."""
    fit = np.sqrt(3) * (np.sqrt(3) - 2) ** np.abs(knots[0, :, None] - samples[0])  # the same in every row
    distance = np.abs(positions - knots)
    basis = (np.clip(2 - distance, 0, None) ** 3 - 4 * np.clip(1 - distance, 0, None) ** 3) / 6
    return basis @ fit


def matrices(
    old: Sequence[int], new: Sequence[int], kernel: Kernel, thick: int | None, thick_kernel: Kernel = "nearest"
) -> list[Weights]:
    sizes = enumerate(zip(old, new, strict=True))
    return [axis_matrix(a, b, "nearest" if a == b else thick_kernel if n == thick else kernel) for n, (a, b) in sizes]


def dense(weights: Weights) -> Tensor:
    """Returns the weights as a matrix, which must not be changed: it is kept for the next call."""
    return weights.band.dense(weights.rows, weights.columns)


def apply(volume: Tensor, weights: Sequence[Weights | None]) -> Tensor:
    """Multiplies the last axes of `volume` by their matrices, shrinking first and growing last."""
    pending = [(m, axis - len(weights)) for axis, m in enumerate(weights) if m is not None]
    for matrix, axis in sorted(pending, key=lambda item: item[0].shape[0] / item[0].shape[1]):
        if not (matrix.band.is_identity and matrix.rows == matrix.columns):
            volume = _multiply(volume, matrix, axis)
    return volume


def _multiply(volume: Tensor, matrix: Weights, axis: int) -> Tensor:
    shape, (new, old) = list(volume.shape), matrix.shape
    shape[axis] = new
    source = volume.reshape(math.prod(shape[:axis]), old, -1)
    size = len(source), new, source.shape[2]
    result = empty(size) if volume.is_cpu else source.new_empty(size)
    step = (_LEAST_BLOCK if new < old else _BLOCK) if old > 2 * _BLOCK else new
    for rows in (slice(start, start + step) for start in range(0, new, step)):
        columns = columns_of(matrix, rows) if step < new else slice(None)
        block = dense(matrix[rows, columns]).to(volume.device)
        if axis == -1:
            torch.mm(source[:, columns, 0], block.T, out=result[:, rows, 0])
        else:
            torch.bmm(block.expand(len(source), -1, -1), source[:, columns], out=result[:, rows])
    return result.view(shape)


def empty(shape: Sequence[int]) -> Tensor:
    """Returns a tensor from numpy, whose huge pages make its first writing several times quicker."""
    return torch.from_numpy(np.empty(shape, np.float32))


def columns_of(matrix: Weights, rows: slice) -> slice:
    """Returns the part of the old axis that those voxels of the new one draw on."""
    band, wanted, columns = matrix.band, matrix.rows[rows], matrix.columns
    if not wanted:
        return slice(0, 0)
    part = slice(columns.start, columns.stop) if matrix.transposed else slice(wanted.start, wanted.stop)
    starts, stops = band.starts[part], band.stops[part]
    if matrix.transposed:
        used = np.flatnonzero((starts < wanted.stop) & (stops > wanted.start))
        return slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 0)
    start, stop = max(int(starts.min()) - columns.start, 0), min(int(stops.max()) - columns.start, len(columns))
    return slice(start, stop) if start < stop else slice(0, 0)


def chunks(shape: Sequence[int]) -> list[slice]:
    """Returns runs of slices that are small enough to stay in a cache."""
    step = max(1, _CHUNK_VALUES // math.prod(shape[1:]))
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def resample_image(
    read: Callable[[slice], Tensor], old: Sequence[int], new: Sequence[int], method: Method, thick: int | None
) -> Tensor:
    """Resamples a (z, y, x) image, of which `read` gives some slices at a time.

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


def reach(weights: Sequence[Weights], box: Sequence[slice]) -> tuple[slice, ...]:
    """Returns the box of the new grid whose voxels draw on anything in `box` of the old one."""
    return tuple(columns_of(matrix.T, side) for matrix, side in zip(weights, box, strict=True))


def nearest(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns an array of any type on a new grid."""
    for axis in sorted(range(array.ndim), key=lambda axis: shape[axis] / array.shape[axis]):
        array = array.take(((np.arange(shape[axis]) + 0.5) * array.shape[axis] / shape[axis]).astype(int), axis)
    return array
