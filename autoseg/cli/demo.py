"""`autoseg demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import autoseg


def demo(folder: Annotated[Path, Argument(metavar="[DIR]", help="Where its files go.")] = Path("demo")) -> None:
    """Plan, train, predict and evaluate on generated phantoms."""
    autoseg.demo(**locals())
