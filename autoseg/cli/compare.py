"""`autoseg compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import autoseg
from autoseg.cli.check import Label


def compare(
    models: Annotated[
        list[Path] | None, Argument(metavar="A B [C ...]", help="Workspaces, or folders of masks with -r.")
    ] = None,
    workspaces: Annotated[
        list[Path] | None, Option("-w", "--workspace", metavar="DIR", help="One more to compare. It may be repeated.")
    ] = None,
    references: Annotated[
        Path | None, Option("-r", "--references", metavar="PATH", help="The true labels, or their dataset.")
    ] = None,
    groups: Annotated[Path | None, Option(metavar="CSV", help="Rows of case and patient.")] = None,
    dataset_json: Annotated[Path | None, Option(metavar="FILE", help="The references' names and regions.")] = None,
    label: Label = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the differences as JSON.")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write the table as CSV.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Also write the table as Markdown.")] = None,
    latex: Annotated[Path | None, Option(metavar="FILE", help="Also write the table as LaTeX.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw a paired plot, as .png or .svg.")] = None,
) -> None:
    """Test how models differ in Dice on the cases that they share."""
    options = dict(locals())
    autoseg.compare(options.pop("models") or (), options.pop("workspaces") or (), **options)
