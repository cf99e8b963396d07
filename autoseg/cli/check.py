"""`autoseg check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import autoseg
from autoseg.cli import Groups


def check(
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A folder of labelled scans.")], groups: Groups = None
) -> None:
    """List all of a dataset's problems, each with its cause and remedy."""
    autoseg.check(**locals())
