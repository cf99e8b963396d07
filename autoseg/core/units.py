"""Durations, sizes and shapes, as users type and read them."""

import math
import re
from collections.abc import Iterable

from autoseg.core.errors import AutosegError

GB = 2**30
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_MILLIMETRES = {
    **dict.fromkeys(("mm", "", "pixel", "pixels"), 1.0),
    **dict.fromkeys(("um", "un", "uns"), 1e-3),
    "m": 1e3,
    "cm": 10.0,
    "nm": 1e-6,
    "inch": 25.4,
}


def parse_duration(value: str | float) -> float:
    """Seconds, from a number of seconds or from text such as `90s`, `10m` or `1h30m`."""
    seconds = 0.0
    if isinstance(value, str):
        text = value.lower().replace(" ", "")
        parts = re.findall(rf"{_NUMBER}([a-z]+)", text)
        if "".join(map("".join, parts)) == text and all(unit in _SECONDS for _, unit in parts):
            seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    else:
        seconds = float(value)
    if not 0 < seconds < math.inf:
        raise AutosegError(f"'{value}' is not a time. Give a number above 0 and a unit: 90s, 10m or 6h.")
    return seconds


def parse_gigabytes(value: str | float) -> float:
    """Gigabytes, from a number of gigabytes or from text such as `24GB` or `8000MB`."""
    match = re.fullmatch(rf"{_NUMBER}(?:([gm])i?b?)?", str(value).lower().replace(" ", ""))
    size = float(match[1]) / (1024 if match[2] == "m" else 1) if match else 0
    if not 1 <= size <= 1024:
        raise AutosegError(f"'{value}' is not a GPU's memory. Give a size from 1GB to 1024GB, such as 24GB.")
    return size


def format_duration(seconds: float) -> str:
    """Text that `parse_duration` reads back, to the second or, from an hour on, to the minute."""
    whole = round(seconds)
    if whole >= 3600:
        parts = zip(divmod(round(whole / 60), 60), "hm", strict=True)
    else:
        parts = zip(divmod(whole, 60), "ms", strict=True)
    return "".join(f"{number}{unit}" for number, unit in parts if number) or "0s"


def format_bytes(size: float) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{math.ceil(size / 2**20)} MB"


def format_shape(values: Iterable[float]) -> str:
    return "x".join(f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values)


def millimetres_in(unit: str, source: object) -> float:
    """Of a unit of length as headers name it. Pixels count as millimetres."""
    name = re.sub(r"\\u00b5|[\u00b5\u03bc]|micro", "u", unit.strip().lower())
    name = re.sub(r"met(er|re)s?$", "m", name).replace("milli", "m").replace("centi", "c").replace("nano", "n")
    if name not in _MILLIMETRES:
        raise AutosegError(f"{source} gives its spacing in '{unit}'. Save it in millimetres or microns.")
    return _MILLIMETRES[name]


def plural(noun: str, number: int) -> str:
    return noun if number == 1 else f"{noun}s"


def counted(number: int, noun: str) -> str:
    """Returns text such as "1 case" or "1,200 cases"."""
    return f"{number:,} {plural(noun, number)}"
