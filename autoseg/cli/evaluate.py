"""`autoseg evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import DatasetJson, Names
from autoseg.cli.check import Label


def evaluate(
    predictions: Annotated[Path, Option("-p", "--predictions", metavar="PATH", help="A mask, or a folder of masks.")],
    references: Annotated[
        Path, Option("-r", "--references", metavar="PATH", help="The true labels, or their dataset.")
    ],
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the scores as JSON.")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write each case's scores as CSV.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page, with the worst cases.")] = None,
    scans: Annotated[Path | None, Option(metavar="PATH", help="The scans that the page draws the masks on.")] = None,
    tolerance: Annotated[float, Option(metavar="MM", help="Of the normalised surface Dice.")] = 2.0,
    workspace: Names = None,
    dataset_json: DatasetJson = None,
    label: Label = None,
    subset: Annotated[bool, Option("--subset", help="References without a prediction are no error.")] = False,
) -> None:
    """Score masks against references: overlap, surface distances, volumes and lesions."""
    autoseg.evaluate(**locals())
