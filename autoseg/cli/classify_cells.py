"""`autoseg cells classify`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import Device, Images, Workspace


def classify_cells(
    images: Images,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="Such as classes.csv.")],
    workspace: Workspace = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="Default: the one that was trained last.")] = None,
    device: Device = "auto",
) -> None:
    """Write each image's class and probabilities."""
    autoseg.classify_cells(**locals())
