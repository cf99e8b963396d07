"""Arrays that carry their place in the world."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.limits import MAX_SPACING_MM, MAX_VOXELS
from autoseg.core.units import format_shape

LPS = np.diag([-1.0, -1, 1, 1])  # between the world of DICOM and ITK and that of NIfTI, either way
ANISOTROPY = 3  # an axis this many times coarser than another has thick slices
Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """A file's voxel grid.

    `file_shape` and `file_affine` (voxel to RAS millimetres) have the file's axis order. Everything else is
    canonical: axes z, y, x, along which the index grows towards superior, anterior and right.
    """

    file_shape: tuple[int, ...]
    file_affine: np.ndarray

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The file's axis nearest to each of z, y and x."""
        directions = self.file_affine[:3, :3]
        nearness = np.abs(directions / np.linalg.norm(directions, axis=0))
        return max(itertools.permutations(range(3)), key=lambda axes: nearness[(2, 1, 0), axes].sum())

    @cached_property
    def flipped(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(3) if self.file_affine[2 - axis, self.axes[axis]] < 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file_shape[axis] for axis in self.axes)

    @cached_property
    def affine(self) -> np.ndarray:
        """Canonical index to RAS millimetres."""
        affine = self.file_affine[:, [*self.axes, 3]]
        for axis in self.flipped:
            affine[:, 3] += affine[:, axis] * (self.shape[axis] - 1)
            affine[:, axis] *= -1
        return affine

    @property
    def spacing(self) -> tuple[float, ...]:
        # Headers hold single precision. Rounding to it keeps a rotation's rounding error out of the plan.
        return tuple(float(f"{size:.6g}") for size in np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.file_affine[:3, :3]))) / 1000

    @property
    def corners(self) -> np.ndarray:
        """The eight corner voxels, as columns of (z, y, x, 1)."""
        return np.array([(*corner, 1) for corner in itertools.product(*((0, n - 1) for n in self.shape))]).T

    def to_canonical(self, array: np.ndarray) -> np.ndarray:
        """A view of (channel, *file axes) as (channel, z, y, x)."""
        array = array.transpose(0, *(axis + 1 for axis in self.axes))
        return np.flip(array, tuple(axis + 1 for axis in self.flipped))

    def to_file(self, mask: np.ndarray) -> np.ndarray:
        """A view of (z, y, x) in the file's axes."""
        return np.flip(mask, self.flipped).transpose(np.argsort(self.axes))

    def matches(self, other: "Grid") -> bool:
        """Whether the voxels of both lie in the same places, to a twentieth of a voxel."""
        if self.shape != other.shape:
            return False
        return bool(np.abs(np.linalg.solve(self.affine, other.affine @ self.corners) - self.corners).max() < 0.05)


@dataclass(frozen=True, eq=False)
class Volume:
    """`data` is (channel, z, y, x). A picture has one slice, and no `header`."""

    data: np.ndarray
    grid: Grid
    path: Path
    header: Any = None
    palette: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of a mask whose values are its indices

    @property
    def is_picture(self) -> bool:
        return self.header is None


class Stack:
    """The header of a volume that has a spacing, but no place in the world."""


@dataclass(frozen=True, eq=False)
class Opened:
    """A file whose header has been read. `read` gives (channel, *file axes), and `header` is its format's own."""

    grid: Grid
    channels: int
    read: Callable[[], np.ndarray]
    header: Any = None
    palette: dict[int, tuple[int, ...]] = field(default_factory=dict)


def checked_grid(shape: Sequence[int], affine: np.ndarray, channels: int, what: object) -> Grid:
    """The grid that a header states, unless it is impossible or past a limit."""
    check_size(tuple(shape) if channels == 1 else (*shape, channels), str(what))
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    stacked = np.array(shape) > 1
    if not (np.isfinite(affine).all() and (spacing > 0).all() and (spacing[stacked] <= MAX_SPACING_MM).all()):
        raise AutosegError(
            f"{what} has a spacing of {format_shape(spacing)} mm, or no finite origin. Correct its header."
        )
    if abs(np.linalg.det(affine[:3, :3] / spacing)) < 1e-3:
        raise AutosegError(f"{what} has axes that do not span a volume. Correct the directions in its header.")
    return Grid(tuple(map(int, shape)), affine)


def check_size(shape: tuple[int, ...], what: str) -> None:
    if not 0 < math.prod(shape) <= MAX_VOXELS or min(shape) < 1:
        raise AutosegError(f"{what} has {format_shape(shape)} voxels. autoseg takes 1 to {MAX_VOXELS:,}: crop it.")


def check_resampled(grid: Grid, shape: Sequence[int], channels: int, what: object, old: Sequence[int] = ()) -> None:
    """`shape` is what the scan is resampled to, from `old` if only a part of it is."""
    if channels * math.prod(shape) > MAX_VOXELS:
        raise bad_resampling(grid, shape, what, f"more than the {MAX_VOXELS // channels:,} that autoseg takes")
    if max(shape) < 3 and max(old or grid.shape) > 30:
        raise bad_resampling(grid, shape, what, "too few to segment")


def bad_resampling(grid: Grid, shape: Sequence[int], what: object, cause: str) -> AutosegError:
    return AutosegError(
        f"{what} has a spacing of {format_shape(grid.spacing)} mm, which resamples to {format_shape(shape)} voxels: "
        f"{cause}. Check the spacing and units in its header."
    )


def bounding_box(mask: np.ndarray) -> Box:
    """Returns the smallest box around what is true. That of an empty mask is the whole array."""
    used = (np.ravel(mask.any(axis=tuple(a for a in range(mask.ndim) if a != axis))) for axis in range(mask.ndim))
    return tuple(slice(int(line.argmax()), len(line) - int(line[::-1].argmax())) for line in used)


def join_boxes(boxes: Sequence[Box]) -> Box:
    return tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*boxes, strict=True))


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def grow_box(box: Box, sizes: Sequence[int], shape: Sequence[int]) -> Box:
    """The box at no less than these sizes, about its centre as far as the array's edges allow."""
    grown = []
    for side, size, limit in zip(box, sizes, shape, strict=True):
        length = min(max(size, side.stop - side.start), limit)
        start = min(max((side.start + side.stop - length) // 2, 0), limit - length)
        grown.append(slice(start, start + length))
    return tuple(grown)


def pad_box(box: Box, margins: Sequence[int], shape: Sequence[int]) -> Box:
    sides = zip(box, margins, shape, strict=True)
    return tuple(slice(max(side.start - margin, 0), min(side.stop + margin, limit)) for side, margin, limit in sides)
