"""`autoseg accept`."""

from typing import Annotated

from typer import Argument, Option

import autoseg
from autoseg.cli import Workspace


def accept(
    cases: Annotated[
        list[str] | None, Argument(metavar="[CASE]...", help="Default: every draft that you have corrected.")
    ] = None,
    workspace: Workspace = None,
    unchanged: Annotated[
        bool, Option("--unchanged", help="The named cases' drafts are right as they are: take them.")
    ] = False,
) -> None:
    """Add the corrected drafts to the dataset, as labels."""
    autoseg.accept(**locals())
