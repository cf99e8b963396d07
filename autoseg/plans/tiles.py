"""Where a sliding window lays its tiles. The planner counts them, and inference runs them."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from autoseg.core.volume import bounding_box, grow_box
from autoseg.plans.configuration import InferenceConfig

_STRETCH = 1.5
_SCOUTED_PASSES = 1.5  # a tile, on average, where few tiles get their mirrorings


def tile_starts(size: int, side: int, overlap: float) -> list[int]:
    """Returns where tiles start, evenly spread from edge to edge, overlapping by at least that share."""
    if size <= side:
        return [0]
    gaps = math.ceil((size - side) / max(1, side * (1 - overlap)))
    return [round((size - side) / gaps * number) for number in range(gaps + 1)]


def tile_borders(starts: Sequence[int], side: int) -> list[int]:
    """Returns the places along an axis from which the next tile's centre is the nearest."""
    return [(first + second + side) // 2 for first, second in itertools.pairwise(starts)]


def mirrorings(axes: Sequence[int]) -> list[tuple[int, ...]]:
    return [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]


def lay_tiles(
    shape: Sequence[int], tile: Sequence[int], overlap: float, roi: np.ndarray | None = None
) -> list[tuple[int, ...]]:
    """Returns the tiles' corners. With a `roi` they span its box, and only those nearest to some of it stay."""
    if roi is None:
        return list(itertools.product(*(tile_starts(*axis, overlap) for axis in zip(shape, tile, strict=True))))
    starts, needed = [], roi
    for axis, (side, length) in enumerate(zip(grow_box(bounding_box(roi), tile, shape), tile, strict=True)):
        starts.append([side.start + start for start in tile_starts(side.stop - side.start, length, overlap)])
        needed = np.logical_or.reduceat(needed, [0, *tile_borders(starts[-1], length)], axis)
    return list(itertools.compress(itertools.product(*starts), needed.ravel()))


def whole_patch(plane: Sequence[int], configuration: InferenceConfig) -> tuple[int, ...]:
    """Returns the plane's size as the network can take it, but the patch's side where the plane is far larger."""
    sides = zip(plane, configuration.patch_size, configuration.network.total_stride, strict=True)
    return tuple(
        side if size > _STRETCH * side else max(2, math.ceil(size / step)) * step for size, side, step in sides
    )


def count_tiles(shape: Sequence[int], configuration: InferenceConfig) -> float:
    """Returns the patches' worth of forward passes that one network makes over a whole resampled scan."""
    window = configuration.window
    passes = min(2 ** len(window.mirror_axes), _SCOUTED_PASSES if window.scouted else math.inf)

    def count(sizes: Sequence[int], tile: Sequence[int]) -> float:
        tiles = math.prod(len(tile_starts(*axis, window.overlap)) for axis in zip(sizes, tile, strict=True))
        return tiles * passes * math.prod(tile) / math.prod(configuration.tile)

    if len(views := configuration.method.views) == 1:
        return count(shape, configuration.tile)
    planes = {view: [size for axis, size in enumerate(shape) if axis != view] for view in views}
    return sum(count((shape[view], *plane), (1, *whole_patch(plane, configuration))) for view, plane in planes.items())
