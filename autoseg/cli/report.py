"""`autoseg report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import Workspace


def report(
    workspace: Workspace = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Default: report.html in the workspace.")
    ] = None,
    test: Annotated[bool, Option("--test", help="Also predict and score the dataset's test set.")] = False,
) -> None:
    """Write one HTML page on the dataset, the plan, the training and the scores."""
    autoseg.report(**locals())
