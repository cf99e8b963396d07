"""`autoseg models`."""

from typing import Annotated

from typer import Argument, Option

import autoseg


def models(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Show this one, with its labels.")] = None,
    download: Annotated[bool, Option("--download", help="Fetch its weights now, for use without a network.")] = False,
) -> None:
    """List the public models that `predict -m` knows by name."""
    autoseg.models(**locals())
