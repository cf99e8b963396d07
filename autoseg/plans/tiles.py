"""Where a sliding window lays its tiles. The planner counts them, and inference runs them."""

import itertools
import math
from collections.abc import Sequence

from autoseg.plans.configuration import Configuration


def tile_starts(size: int, side: int, overlap: float) -> list[int]:
    """Evenly spread from edge to edge, overlapping by at least that share."""
    if size <= side:
        return [0]
    gaps = math.ceil((size - side) / max(1, side * (1 - overlap)))
    return [round((size - side) / gaps * number) for number in range(gaps + 1)]


def mirrorings(axes: Sequence[int]) -> list[tuple[int, ...]]:
    return [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]


def count_tiles(shape: Sequence[int], configuration: Configuration) -> int:
    """Forward passes of one network over a resampled scan."""
    window = configuration.window
    per_axis = (tile_starts(*axis, window.overlap) for axis in zip(shape, configuration.tile, strict=True))
    return math.prod(map(len, per_axis)) * 2 ** len(window.mirror_axes)
