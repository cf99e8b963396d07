"""Putting a label map, or a further channel, on the grid of its image."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.units import format_shape
from autoseg.core.volume import Grid, Opened, Stack, Volume

_LEAST_OVERLAP = 0.25  # of the smaller of two channels
Placement = Literal["same", "lost header", "resampled"]


def place(mask: Volume, image: Volume) -> tuple[np.ndarray, Placement]:
    """The mask as (z, y, x) on the image's grid, and how it got there."""
    if image.grid.matches(mask.grid):
        return mask.data[0], "same"
    # A header is lost whole, or all but its spacing.
    spacings = ((1, 1, 1), np.linalg.norm(image.grid.file_affine[:3, :3], axis=0))
    lost = isinstance(mask.header, Stack) or isinstance(image.header, Stack)  # these have no origin
    if mask.grid.file_shape == image.grid.file_shape and (
        lost or any(is_bare(mask.grid, spacing) for spacing in spacings)
    ):
        return image.grid.to_canonical(mask.grid.to_file(mask.data[0])[None])[0], "lost header"
    if mask.is_picture or image.is_picture or (is_bare(mask.grid) and not is_bare(image.grid)):
        raise AutosegError(
            f"{mask.path} is {format_shape(mask.grid.file_shape)} but {image.path.name} is "
            f"{format_shape(image.grid.file_shape)}, and no geometry says how they align. Give them one size."
        )
    # On grids of one size, labels that fall off the image mean a wrong header rather than a wider view.
    most = 0.01 if mask.grid.shape == image.grid.shape else 0.5
    if not _overlap(mask.grid, image.grid) or share_outside(mask, image.grid) > most:
        raise AutosegError(
            f"{mask.path} lies outside {image.path}, wholly or in part, by their headers. "
            "Check that they belong together, and that both kept their origin."
        )
    from scipy import ndimage  # slow to import, and few datasets need it

    to_mask = np.linalg.solve(mask.grid.affine, image.grid.affine)
    placed = ndimage.affine_transform(mask.data[0], to_mask, 0, image.grid.shape, order=0, mode="grid-constant")
    return placed, "resampled"


def check_overlap(channel: Opened, path: Path, first: Opened, first_path: Path) -> None:
    """Refuses a channel on another grid than the first, unless both have a place in the world and they meet there."""
    unplaced = any(file.header is None or isinstance(file.header, Stack) for file in (channel, first))
    if unplaced or is_bare(channel.grid) != is_bare(first.grid):
        raise AutosegError(
            f"{path} is on another grid than {first_path.name}, and no geometry says how they align. "
            "Register and resample a scan's channels to one grid."
        )
    if max(_share_covered(first.grid, channel.grid), _share_covered(channel.grid, first.grid)) < _LEAST_OVERLAP:
        raise AutosegError(
            f"{path} lies outside {first_path.name}, by their headers. "
            "Check that they belong together, and register them."
        )


def _share_covered(grid: Grid, other: Grid) -> float:
    steps = [np.linspace(0, size - 1, min(size, 12)) for size in grid.shape]
    points = np.linalg.solve(other.affine, grid.affine @ np.reshape(np.meshgrid(*steps, [1]), (4, -1)))[:3].T
    return float(((points >= -0.5) & (points <= np.array(other.shape) - 0.5)).all(axis=1).mean())


def place_channel(data: np.ndarray, grid: Grid, target: Grid) -> np.ndarray:
    """Interpolates (channel, z, y, x) linearly onto another grid. Where it has no voxels, it has its lowest value."""
    from scipy import ndimage

    resample = partial(ndimage.affine_transform, matrix=np.linalg.solve(grid.affine, target.affine))
    covered = resample(np.ones(grid.shape, bool), output_shape=target.shape, order=0, mode="grid-constant")
    placed = (
        resample(values, output_shape=target.shape, output=np.float32, order=1, mode="nearest") for values in data
    )
    return np.stack([np.where(covered, new, np.float32(old.min())) for new, old in zip(placed, data, strict=True)])


def share_outside(mask: Volume, grid: Grid) -> float:
    """The share of the mask's labelled voxels that lie more than a voxel outside the grid."""
    to_grid = np.linalg.solve(grid.affine, mask.grid.affine)
    voxels = np.argwhere(mask.data[0]) @ to_grid[:3, :3].T + to_grid[:3, 3]
    outside = ((voxels < -1.5) | (voxels > np.array(grid.shape) + 0.5)).any(axis=1)
    return float(outside.sum() / max(len(outside), 1))


def _overlap(first: Grid, second: Grid) -> bool:
    corners = np.linalg.solve(second.affine, first.affine @ first.corners)[:3]
    return bool(((corners.max(axis=1) > -1) & (corners.min(axis=1) < second.shape)).all())


def is_bare(grid: Grid, spacing: Iterable[float] = (1, 1, 1)) -> bool:
    """No origin and no direction: the identity, in RAS as nibabel writes it or in LPS as ITK does."""
    x, y, z = spacing
    return any(np.allclose(grid.file_affine, np.diag([sign * x, sign * y, z, 1]), rtol=1e-4) for sign in (1, -1))
