"""Charts as coordinates, which the pages' template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.reports.colours import colour_of

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 390, 10, 190


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[tuple[str, str, list[tuple[float, float]]]]  # name, colour and points
    dots: bool


def ink(index: int) -> str:
    """A label's colour, dark enough for white paper."""
    return "#" + "".join(f"{round(0.8 * part):02x}" for part in colour_of(index))


def chart(
    title: str,
    x_label: str,
    y_label: str,
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    *,
    dots: bool = False,
) -> Chart:
    xs, ys = (_ticks(np.concatenate([own[side] for own in series.values()])) for side in (0, 1))

    def place(values: Sequence[float], ticks: Sequence[float], start: int, end: int) -> list[float]:
        return np.interp(values, (ticks[0], ticks[-1]), (start, end)).round(1).tolist()

    drawn = [
        (name, ink(n), list(zip(place(x, xs, _LEFT, _RIGHT), place(y, ys, _BOTTOM, _TOP), strict=True)))
        for n, (name, (x, y)) in enumerate(series.items())
    ]
    x_ticks = list(zip(place(xs, xs, _LEFT, _RIGHT), (f"{tick:g}" for tick in xs), strict=True))
    y_ticks = list(zip(place(ys, ys, _BOTTOM, _TOP), (f"{tick:g}" for tick in ys), strict=True))
    return Chart(title, x_label, y_label, x_ticks, y_ticks, drawn, dots)


def _ticks(values: np.ndarray) -> list[float]:
    """Round numbers that span the values."""
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-4 * abs(high):
        low, high = low - (abs(low) / 2 or 1), high + (abs(high) / 2 or 1)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
