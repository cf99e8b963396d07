"""Arguments that several commands share."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from autoseg.core.errors import AutosegError, unknown

PathLike = str | Path
Folds = int | str | Iterable[int | str]


def to_path(value: PathLike) -> Path:
    return Path(value).expanduser()


def one_of(kind: str, value: str, literal: Any) -> Any:
    """`value` as a member of a Literal type."""
    if (name := value.strip().lower()) not in get_args(literal):
        raise unknown(kind, value, get_args(literal))
    return name


def parse_folds(folds: Folds) -> list[str]:
    """Fold names, from `0`, `"0,2"`, `[0, 2]` or `"all"`."""
    text = str(folds) if isinstance(folds, int | str) else ",".join(map(str, folds))
    names = text.lower().replace(",", " ").split()
    if not names or not all(re.fullmatch(r"all|[0-9]{1,6}", name) for name in names):
        raise AutosegError(f"'{text}' names no folds. Give numbers such as 0 or 0,1,2, or `all`.")
    return list(dict.fromkeys(name if name == "all" else str(int(name)) for name in names))
