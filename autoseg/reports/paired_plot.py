"""The paired plot of comparisons, as SVG or PNG: a line for each patient, from one model's Dice to the other's."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from autoseg.evaluation.differences import Comparison, Difference
from autoseg.reports.charts import round_ticks
from autoseg.reports.comparison import format_p, rows_of, short_names
from autoseg.reports.html import fill_template

_WIDTH, _HEIGHT, _COLUMNS = 200, 270, 5  # a panel's size, and the panels in a row
_A, _B, _TOP, _BOTTOM = 66, 166, 44, 234  # within a panel
_HIGHER, _LOWER, _SAME, _GRID = "#0072b2", "#d55e00", "#999999", "#e3e7eb"
_FONT_SIZE, _ZOOM = 12, 2
_SIDE_LETTERS = 10  # a model's name that is longer does not fit below its side of a panel


class _Line(NamedTuple):
    ends: tuple[float, float, float, float]
    colour: str
    width: float = 1


class _Text(NamedTuple):
    x: float
    y: float  # of the baseline
    text: str
    anchor: str = "middle"


def _panel(name: str, row: Difference, sides: Sequence[str], left: int, top: int) -> Iterator[_Line | _Text]:
    assert row.p is not None and row.a is not None and row.b is not None
    ticks = [tick for tick in round_ticks(np.array([*row.by_patient, (row.a, row.b)])) if 0 <= tick < 1.001]

    def height(dice: float) -> float:
        return round(top + _BOTTOM - (_BOTTOM - _TOP) * (dice - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    middle = left + (_A + _B) / 2
    yield _Text(middle, top + 14, name if len(name) < 30 else f"{name[:13]}...{name[-13:]}")
    yield _Text(middle, top + 30, f"{row.difference:+.4f}, p {format_p(row.p)}")
    for tick in ticks:
        yield _Line((left + _A - 14, height(tick), left + _B + 14, height(tick)), _GRID)
        yield _Text(left + _A - 18, height(tick) + 4, f"{tick:g}", "end")
    for a, b in row.by_patient:
        yield _Line((left + _A, height(a), left + _B, height(b)), _HIGHER if b > a else _LOWER if b < a else _SAME)
    yield _Line((left + _A, height(row.a), left + _B, height(row.b)), "#000000", 3)
    yield _Text(left + _A, top + _BOTTOM + 18, sides[0])
    yield _Text(left + _B, top + _BOTTOM + 18, sides[1])


def _lay_out(comparisons: Sequence[Comparison]) -> tuple[int, int, list[_Line | _Text]]:
    """Returns the plot's width and height, and all that is drawn in it."""
    names, top, marks = short_names(comparisons), 0, list[_Line | _Text]()
    width = _WIDTH * min(max(len(comparisons[0].labels) + 1, 3), _COLUMNS)
    key = "Each line is a patient's Dice: blue if it rises, orange if it falls. Black is the mean."
    for comparison in comparisons:
        sides = a, b = names[comparison.a], names[comparison.b]
        title = f"From {a} to {b}"
        if max(map(len, sides)) > _SIDE_LETTERS:
            sides, title = ("a", "b"), f"From {a} (a) to {b} (b)"
        for line in (*textwrap.wrap(title, width // 7), key):
            top += 18
            marks.append(_Text(12, top, line, "start"))
        *labels, mean = [(name, row) for name, row in rows_of(comparison) if row.by_patient]
        for number, (name, row) in enumerate([mean, *labels]):
            marks += _panel(name, row, sides, number % _COLUMNS * _WIDTH, top + 12 + number // _COLUMNS * _HEIGHT)
        top += 12 + math.ceil((len(labels) + 1) / _COLUMNS) * _HEIGHT
    return width, top, marks


def paired_svg(comparisons: Sequence[Comparison]) -> bytes:
    width, height, marks = _lay_out(comparisons)
    lines, texts = ([mark for mark in marks if isinstance(mark, kind)] for kind in (_Line, _Text))
    return fill_template("plot.svg", width=width, height=height, font_size=_FONT_SIZE, lines=lines, texts=texts)


def paired_png(comparisons: Sequence[Comparison]) -> bytes:
    width, height, marks = _lay_out(comparisons)
    picture = Image.new("RGB", (_ZOOM * width, _ZOOM * height), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(_ZOOM * _FONT_SIZE)
    for mark in marks:
        if isinstance(mark, _Line):
            pen.line([_ZOOM * value for value in mark.ends], mark.colour, round(_ZOOM * mark.width))
        else:
            anchor = {"start": "ls", "middle": "ms", "end": "rs"}[mark.anchor]
            pen.text((_ZOOM * mark.x, _ZOOM * mark.y), " ".join(mark.text.split()), "black", font, anchor)
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
