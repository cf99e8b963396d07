"""Rotation, scaling and mirroring as one matrix, and elastic deformation, all applied as one resampling."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.images import resampling
from autoseg.images.label_maps import WHOLE
from autoseg.plans.configuration import Augmentation

_LABELS_AT_ONCE = 8


def draw_matrix(rng: np.random.Generator, augmentation: Augmentation, spacing: Sequence[float]) -> np.ndarray:
    """Maps an offset in the patch to one in the case, both in voxels. Rotations are rigid in millimetres."""
    ndim = len(spacing)
    axes = list(range(int(augmentation.in_plane and ndim == 3), ndim))
    matrix = np.eye(ndim)
    if rng.random() < augmentation.rotation:
        for plane in ((a, b) for a in axes for b in axes if a < b):
            angle = math.radians(rng.uniform(-1, 1) * augmentation.rotation_degrees)
            turn = np.eye(ndim)
            turn[np.ix_(plane, plane)] = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
            matrix = turn @ matrix
    if rng.random() < augmentation.scaling:
        matrix[:, axes] *= rng.uniform(*augmentation.scaling_range)
    for axis in augmentation.mirror_axes:
        matrix[:, axis] *= rng.choice((-1, 1))
    return matrix * np.array(spacing) / np.array(spacing)[:, None]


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


def deform(grid: Tensor, knots: np.ndarray, source: Sequence[int]) -> None:
    """Moves one sample's grid, in place, by the cubic spline through the knots."""
    weights = [m.to(grid.device) for m in resampling.matrices(knots.shape[1:], grid.shape[:-1], "cubic", None)]
    field = resampling.apply(torch.from_numpy(knots).to(grid.device), weights)
    grid += (field.movedim(0, -1) * 2 / grid.new_tensor(source)).flip(-1)


def sampling_grid(affines: Tensor, patch: Sequence[int], source: Sequence[int]) -> Tensor:
    """`grid_sample`'s grid, from (batch, n, n + 1) maps of an offset from the patch's centre to a voxel."""
    size = affines.new_tensor(source)
    linear = (2 * affines[:, :, :-1] / size[:, None]).flip(1)
    centre = ((2 * affines[:, :, -1] + 1) / size - 1).flip(1)
    grid = centre.view(len(affines), *[1] * len(patch), -1)
    for axis, side in enumerate(patch):
        offsets = torch.arange(side, device=affines.device) - (side - 1) / 2
        shape = [side if other == axis else 1 for other in range(len(patch))]
        grid = grid + (offsets[:, None] * linear[:, None, :, axis]).view(len(affines), *shape, -1)
    return grid


def warp(maps: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """Linear or `nearest` interpolation, with 0 beyond the edges."""
    return functional.grid_sample(maps, grid, mode, align_corners=False)


def warp_labels(labels: Tensor, grid: Tensor, present: Sequence[int], count: int, *, soft: bool) -> Tensor:
    """(batch, `count`, *patch): the share of each voxel that each label index fills, or 1 for the largest."""
    probabilities = grid.new_zeros(len(labels), count, *grid.shape[1:-1])
    for start in range(0, len(present), _LABELS_AT_ONCE):
        indices = list(present[start : start + _LABELS_AT_ONCE])
        wanted = labels.new_tensor(indices).view(1, -1, *[1] * (labels.ndim - 2))
        maps = (labels[:, :1] == wanted).float()
        if labels.shape[1] > 1:
            maps.lerp_((labels[:, 1:2] == wanted).float(), labels[:, 2:] / WHOLE)
        probabilities[:, indices] = warp(maps, grid)
    probabilities[:, 0] = (1 - probabilities.sum(1)).clamp_(min=0)
    if soft:
        return probabilities
    largest = (probabilities == probabilities.amax(1, keepdim=True)).float()
    return largest.div_(largest.sum(1, keepdim=True))
