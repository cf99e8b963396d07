"""`autoseg cells segment`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import Images


def segment_cells(
    images: Images,
    output: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks and cells.csv.")],
    pixel_size: Annotated[float | None, Option(metavar="MICRONS", help="Herlev's is 0.201.")] = None,
    preview: Annotated[bool, Option("--preview", help="Also save a picture of each mask on its image.")] = False,
) -> None:
    """Find each cell's nucleus and cytoplasm without labels, and measure them."""
    autoseg.segment_cells(**locals())
