"""`autoseg download`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import autoseg
from autoseg.datasets.decathlon import URL


def download(
    task: Annotated[str, Argument(metavar="TASK", help="Such as Task04_Hippocampus, or liver.")],
    folder: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where its folder goes.")] = Path(),
    mirror: Annotated[str, Option(metavar="URL", help="Where the archives are.")] = URL,
) -> None:
    """Fetch a task of the Medical Segmentation Decathlon. The same command resumes."""
    autoseg.download(**locals())
