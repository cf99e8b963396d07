"""`autoseg vessels`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import Mask, Slabs


def vessels(
    scans: Annotated[Path, Option("-i", "--input", metavar="IN", help="A scan, a folder of scans, or DICOM.")],
    masks: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks.")],
    slab_correction: Slabs = False,
    mask: Mask = None,
) -> None:
    """Segment bright vessels in MR angiography from its histogram, with no labels and no model."""
    autoseg.vessels(**locals())
