"""Rotation, scaling and mirroring as one matrix, and elastic deformation, all applied as one resampling."""

import itertools
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.images import resampling
from autoseg.images.label_maps import WHOLE
from autoseg.plans.configuration import Augmentation
from autoseg.runtime.devices import to_device


def _free_axes(augmentation: Augmentation, ndim: int) -> range:
    return range(1 if augmentation.in_plane and ndim == 3 else 0, ndim)


def draw_pose(rng: np.random.Generator, augmentation: Augmentation, ndim: int) -> list[float]:
    """Returns a factor for each axis, negative to mirror it, and then the degrees of rotation in each plane."""
    axes = _free_axes(augmentation, ndim)
    factors, degrees = [1.0] * ndim, [0.0] * math.comb(len(axes), 2)
    if rng.random() < augmentation.rotation:
        degrees = [rng.uniform(-1, 1) * augmentation.rotation_degrees for _ in degrees]
    if rng.random() < augmentation.scaling:
        factors[axes.start :] = [rng.uniform(*augmentation.scaling_range)] * len(axes)
    for axis in augmentation.mirror_axes:
        factors[axis] *= (-1, 1)[rng.integers(2)]
    return factors + degrees


def pose_matrices(poses: np.ndarray, augmentation: Augmentation, spacing: Sequence[float]) -> np.ndarray:
    """Returns each pose's map from an offset in the patch to one in the case, in voxels. It turns rigidly in mm."""
    ndim = len(spacing)
    matrices = poses[:, None, :ndim] * np.eye(ndim)
    planes = itertools.combinations(_free_axes(augmentation, ndim), 2)
    for (a, b), angles in zip(planes, np.radians(poses[:, ndim:].T[..., None]), strict=True):
        cos, sin, rows = np.cos(angles), np.sin(angles), matrices.copy()
        matrices[:, a], matrices[:, b] = cos * rows[:, a] - sin * rows[:, b], sin * rows[:, a] + cos * rows[:, b]
    return matrices * np.array(spacing) / np.array(spacing)[:, None]


def draw_knots(
    rng: np.random.Generator, augmentation: Augmentation, spacing: Sequence[float], patch: Sequence[int]
) -> np.ndarray | None:
    """(axis, *knots): displacements in voxels, on a grid over the patch. They are isotropic in millimetres."""
    if not augmentation.elastic or rng.random() >= augmentation.elastic:
        return None
    scale = min(spacing) / np.array(spacing)
    counts = np.ceil(patch / scale / augmentation.elastic_grid).astype(int)
    if augmentation.in_plane and len(patch) == 3:
        scale[0] = 0
    knots = rng.normal(0, augmentation.elastic_sigma, (len(patch), *counts))
    return (knots * scale.reshape(-1, *[1] * len(patch))).astype(np.float32)


def sampling_grid(affines: Tensor, patch: Sequence[int], knots: Tensor | None = None) -> Tensor:
    """Returns (batch, axis, *patch): where each voxel of a patch lies in its block, in voxels.

    `affines`, (batch, n, n + 1), map an offset from the patch's centre. The cubic spline through `knots` is added.
    """
    ones = [1] * len(patch)
    grid = affines[:, :, -1].reshape(len(affines), -1, *ones)
    for axis, side in enumerate(patch):
        offsets = torch.arange(side, device=affines.device) - (side - 1) / 2
        grid = grid + (affines[:, :, axis, None] * offsets).unflatten(2, [*ones[:axis], side, *ones[axis + 1 :]])
    if knots is None:
        return grid
    for side in patch:  # each product takes the first axis of knots, and puts that of the patch last
        knots = torch.tensordot(knots, _spline(knots.shape[2], side, knots.device), ([2], [1]))
    return grid.add_(knots)


@cache
def _spline(knots: int, side: int, device: torch.device) -> Tensor:
    return to_device(resampling.dense(resampling.matrices([knots], [side], "cubic", None)[0]), device)


def warp(maps: Tensor, grid: Tensor) -> Tensor:
    """Interpolates linearly, with 0 beyond the edges."""
    scaled = [
        (places * (2 / size)).add_(1 / size - 1) for places, size in zip(grid.unbind(1), maps.shape[2:], strict=True)
    ]
    return functional.grid_sample(maps, torch.stack(scaled[::-1], 1).movedim(1, -1), align_corners=False)


def warp_nearest(maps: Tensor, grid: Tensor) -> Tensor:
    """Takes the nearest voxel, with 0 beyond the edges. `grid_sample` lacks this mode in 3D on MPS."""
    values, _, cells, _ = _cells(maps, grid.round())
    return values[:, cells].unflatten(1, (len(maps), *grid.shape[2:])).transpose(0, 1)


def warp_labels(labels: Tensor, grid: Tensor, count: int, *, soft: bool) -> Tensor:
    """Returns (batch, `count`, *patch): the share of each voxel that each label index fills, or 1 for the largest.

    It equals the linear interpolation of each label's own map, but costs the same for any number of labels.
    """
    (first, *runner_up), strides, cells, fractions = _cells(labels, grid)
    voxels = math.prod(grid.shape[2:])
    result = grid.new_zeros(len(labels), count, voxels)
    if grid.is_cpu:  # most cells lie within one label. A GPU would stall to learn how many do not.
        borders = runner_up[1] if runner_up else torch.zeros_like(first)
        for stride in strides:
            borders = borders | borders.roll(-stride) | (first ^ first.roll(-stride))
        mixed = borders.index_select(0, cells).bool()
        inner = first.index_select(0, cells).long().view(-1, 1, voxels)
        result.scatter_(1, inner, (~mixed).float().view_as(inner))
        places = mixed.nonzero()[:, 0]
        cells, fractions = cells[places], [fraction[places] for fraction in fractions]
    else:
        places = torch.arange(len(cells), device=grid.device)
    places = places + places // voxels * (voxels * (count - 1))  # of label 0, in the flat result

    corners, weights = cells[None], grid.new_ones(1, 1)
    for stride, fraction in zip(strides, fractions, strict=True):
        corners = torch.cat([corners, corners + stride])
        weights = torch.cat([weights * (1 - fraction), weights * fraction])

    def at_corners(values: Tensor) -> Tensor:
        return values.index_select(0, corners.flatten()).view_as(corners)

    shares = [(first, weights)]
    if runner_up:
        lesser = weights * at_corners(runner_up[1]) / WHOLE
        shares = [(first, weights - lesser), (runner_up[0], lesser)]
    for indices, share in shares:
        result.view(-1).scatter_add_(0, places.add(at_corners(indices), alpha=voxels).flatten(), share.flatten())
    result = result.unflatten(2, grid.shape[2:])
    if soft:
        return result
    largest = (result == result.amax(1, keepdim=True)).float()
    return largest.div_(largest.sum(1, keepdim=True))


def _cells(maps: Tensor, grid: Tensor) -> tuple[Tensor, list[int], Tensor, list[Tensor]]:
    """Locates a grid in maps that are padded with 0 and flattened to (channel, voxel).

    Returns those maps, their stride along each axis, the flat index of the voxel that precedes each place on every
    axis, and how far beyond it the place lies on each.
    """
    padded = functional.pad(maps.transpose(0, 1), [1, 2] * grid.shape[1]).contiguous()
    sample_stride, *strides = (math.prod(padded.shape[axis:]) for axis in range(2, padded.ndim + 1))
    cells = torch.arange(len(maps), device=maps.device).view(-1, 1) * sample_stride
    fractions = []
    for places, size, stride in zip(grid.flatten(2).unbind(1), maps.shape[2:], strides, strict=True):
        places = (places + 1).clamp_(0, size + 1)
        cells = cells.add(places.long(), alpha=stride)
        fractions.append(places.frac_().flatten())
    return padded.flatten(1), strides, cells.flatten(), fractions
