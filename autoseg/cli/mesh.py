"""`autoseg mesh`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import DatasetJson, Names


def mesh(
    masks: Annotated[Path, Option("-i", "--input", metavar="MASKS", help="A mask, or a folder of masks.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder for the surfaces.")],
    format: Annotated[str, Option(metavar="F", help="stl, obj or glb.")] = "stl",
    save_volume: Annotated[bool, Option("--save-volume", help="Also save each mask with cubic voxels.")] = False,
    workspace: Names = None,
    dataset_json: DatasetJson = None,
) -> None:
    """Make a smooth, closed surface of each label, in patient coordinates."""
    autoseg.mesh(**locals())
