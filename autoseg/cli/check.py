"""`autoseg check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import autoseg
from autoseg.cli import Groups

Channels = Annotated[
    list[str] | None,
    Option("--images", metavar="PATTERN", help="Picks a channel in each case's folder. Repeat it for more."),
]
Label = Annotated[str | None, Option(metavar="PATTERN", help="Picks the labels there: one map, or a file per organ.")]


def check(
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A folder of labelled scans, or a CSV of them.")],
    groups: Groups = None,
    images: Channels = None,
    label: Label = None,
) -> None:
    """List all of a dataset's problems, each with its cause and remedy."""
    autoseg.check(**locals())
