"""Resampling as one matrix product per axis.

Grids share their outer edges, not their outer voxels' centres, and repeat their edge values beyond them.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from autoseg.images.volume import ANISOTROPY

Kernel = Literal["nearest", "linear", "cubic", "area"]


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
    return torch.from_numpy(np.where(np.abs(weights) > 1e-9, weights, 0).astype(np.float32))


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


def thick_axis(*spacings: Sequence[float]) -> int | None:
    """The one axis that is too coarse to interpolate along, in the first spacing that is anisotropic."""
    for spacing in spacings:
        if max(spacing) > ANISOTROPY * min(spacing):
            return spacing.index(max(spacing)) if spacing.count(max(spacing)) == 1 else None
    return None


def matrices(old: Sequence[int], new: Sequence[int], kernel: Kernel, thick: int | None) -> list[Tensor]:
    sizes = enumerate(zip(old, new, strict=True))
    return [axis_matrix(a, b, "nearest" if axis == thick or a == b else kernel) for axis, (a, b) in sizes]


def apply(volume: Tensor, weights: Sequence[Tensor | None]) -> Tensor:
    """Multiplies the last axes of `volume` by their matrices, shrinking first and growing last."""
    pending = [(m, axis - len(weights)) for axis, m in enumerate(weights) if m is not None]
    for matrix, axis in sorted(pending, key=lambda item: item[0].shape[0] / item[0].shape[1]):
        shape = list(volume.shape)
        shape[axis] = len(matrix)
        if matrix.shape[0] == matrix.shape[1] and bool((matrix.diagonal() == 1).all()):
            continue
        volume = volume @ matrix.T if axis == -1 else (matrix @ volume.flatten(axis + 1)).view(shape)
    return volume


def resample_image(channel: Tensor, shape: Sequence[int], kernel: Kernel, thick: int | None) -> Tensor:
    """A (z, y, x) image. A spline's overshoot is clipped to the image's range, or a thick slice's own."""
    if tuple(channel.shape) == tuple(shape):
        return channel
    weights = matrices(channel.shape, shape, kernel, thick)
    if kernel != "cubic":
        return apply(channel, weights)
    axes = [axis for axis in range(3) if axis != thick]
    result = apply(channel, [weights[axis] if axis in axes else None for axis in range(3)])
    result = result.clamp_(channel.amin(axes, keepdim=True), channel.amax(axes, keepdim=True))
    return apply(result, [None if axis in axes else weights[axis] for axis in range(3)])


def reach(weights: Sequence[Tensor], box: Sequence[slice]) -> tuple[slice, ...]:
    """The box of the new grid whose voxels draw on anything in `box` of the old one."""
    rows = [torch.nonzero(matrix[:, side].any(1))[:, 0] for matrix, side in zip(weights, box, strict=True)]
    return tuple(slice(int(r[0]), int(r[-1]) + 1) if len(r) else slice(0, 0) for r in rows)


def nearest(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """An array of any type on a new grid."""
    for axis in sorted(range(array.ndim), key=lambda axis: shape[axis] / array.shape[axis]):
        array = array.take(((np.arange(shape[axis]) + 0.5) * array.shape[axis] / shape[axis]).astype(int), axis)
    return array
