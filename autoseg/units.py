"""Durations, sizes and shapes, as users type and read them."""

import math
import re
from collections.abc import Iterable

from autoseg.errors import AutosegError

GB = 2**30
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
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
