"""`autoseg suggest`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import Device, Ensembled, Trained, Workspace
from autoseg.cli.predict import Fast, Tta


def suggest(
    scans: Annotated[
        Path | None, Option("-i", "--input", metavar="IN", help="Other scans than the dataset's unlabelled ones.")
    ] = None,
    workspace: Workspace = None,
    count: Annotated[int, Option("-n", "--count", metavar="N", help="How many to print.")] = 5,
    config: Trained = None,
    folds: Ensembled = None,
    device: Device = "auto",
    tta: Tta = True,
    fast: Fast = None,
) -> None:
    """Rank the unlabelled scans by what they would teach, and write drafts to correct."""
    autoseg.suggest(**locals())
