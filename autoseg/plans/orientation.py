"""Orientation codes, such as RAS: the direction in which the index grows along each of a file's three axes."""

import itertools

from autoseg.core.volume import Grid

_ENDS = ("SI", "AP", "RL")  # of the canonical z, y and x: where the index grows, and where it falls
CODES = frozenset("".join(code) for order in itertools.permutations(_ENDS) for code in itertools.product(*order))


def code_of(grid: Grid) -> str:
    return "".join(_ENDS[axis][1 if axis in grid.flipped else 0] for axis in map(grid.axes.index, range(3)))


def file_axes(code: str) -> tuple[int, ...]:
    """Returns what `Grid.axes` is for a file of that orientation."""
    return tuple(next(axis for axis, letter in enumerate(code) if letter in ends) for ends in _ENDS)


def flipped_axes(code: str) -> tuple[int, ...]:
    """Returns what `Grid.flipped` is for a file of that orientation."""
    return tuple(axis for axis, (_, falling) in enumerate(map(tuple, _ENDS)) if falling in code)
