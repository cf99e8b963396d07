"""Charts as coordinates, which the pages' template draws as SVG, and as pictures."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from autoseg.core.colours import colour_of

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
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    *,
    dots: bool = False,
    order: Sequence[str] = (),
) -> Chart:
    """Returns a chart of the series. Charts with one `order` of names give a name one colour."""
    colours = {name: ink(number) for number, name in enumerate(order or series)}
    xs, ys = (round_ticks(np.concatenate([points[side] for points in series.values()])) for side in (0, 1))

    def place(values: Any, ticks: Sequence[float], start: int, end: int) -> list[float]:
        return np.interp(values, (ticks[0], ticks[-1]), (start, end)).round(1).tolist()

    drawn = [
        (name, colours[name], list(zip(place(x, xs, _LEFT, _RIGHT), place(y, ys, _BOTTOM, _TOP), strict=True)))
        for name, (x, y) in series.items()
    ]
    x_ticks = list(zip(place(xs, xs, _LEFT, _RIGHT), (f"{tick:g}" for tick in xs), strict=True))
    y_ticks = list(zip(place(ys, ys, _BOTTOM, _TOP), (f"{tick:g}" for tick in ys), strict=True))
    return Chart(title, x_label, y_label, x_ticks, y_ticks, drawn, dots)


def round_ticks(values: np.ndarray) -> list[float]:
    """Returns round numbers that span the values."""
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-4 * abs(high):
        low, high = low - (abs(low) / 2 or 1), high + (abs(high) / 2 or 1)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]


def draw_chart(drawn: Chart) -> bytes:
    """Returns the chart as a PNG, with lines."""
    zoom, font = 2.5, ImageFont.load_default(20)
    picture = Image.new("RGB", (1000, 660), "white")
    pen = ImageDraw.Draw(picture)

    def at(x: float, y: float) -> tuple[float, float]:
        return zoom * x, zoom * (y + 16)

    for x, text in drawn.x_ticks:
        pen.line([at(x, _TOP), at(x, _BOTTOM)], "#e3e7eb")
        pen.text(at(x, _BOTTOM + 4), text, "black", font, "ma")
    for y, text in drawn.y_ticks:
        pen.line([at(_LEFT, y), at(_RIGHT, y)], "#e3e7eb")
        pen.text(at(_LEFT - 4, y), text, "black", font, "rm")
    pen.text(at(_LEFT, -8), f"{drawn.title}: {drawn.y_label} by {drawn.x_label}", "black", font)
    left = float(_LEFT)
    for name, colour, points in drawn.series:
        pen.line([at(*point) for point in points], colour, 3)
        pen.text(at(left, _BOTTOM + 26), name, colour, font)
        left += pen.textlength(name, font) / zoom + 12
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
