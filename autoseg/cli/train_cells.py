"""`autoseg cells train`."""

from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Argument, Option

import autoseg
from autoseg.cli import Device, Groups, NewWorkspace, Time


def train_cells(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="With a folder of images for each class.")],
    backbone: Annotated[str, Option(metavar="NAME", help="vgg16, resnet50 or alexnet.")] = "resnet50",
    workspace: NewWorkspace = None,
    weights: Annotated[str | None, Option(metavar="FILE|random", help="In place of ImageNet's.")] = None,
    binary: Annotated[bool, Option("--binary", help="The folders named normal... against all others.")] = False,
    fine_tune: Annotated[bool, Option("--fine-tune", help="Train the whole network, not a head on it.")] = False,
    crop: Annotated[int | None, Option(metavar="PIXELS", help="The side of a window around the nucleus.")] = None,
    size: Annotated[
        int | None, Option(metavar="PIXELS", help="The network's input. Default: 128; 224 to fine-tune on a GPU.")
    ] = None,
    fold: Annotated[str | None, Option(metavar="N[,N...]|all", help="Default: every number; to fine-tune, 0.")] = None,
    folds: Annotated[int, Option(metavar="N", help="The number of folds.")] = 5,
    groups: Groups = None,
    time: Time = None,
    steps: Annotated[int | None, Option(metavar="N", help="Fine-tune for this many steps, not for a time.")] = None,
    seed: Annotated[int, Option(metavar="N", help="For the sampling.")] = 0,
    device: Device = "auto",
) -> None:
    """Train a classifier of cells on an ImageNet network, and score it. The same command resumes."""
    started = monotonic()  # before torch is imported, which is part of the user's time
    autoseg.train_cells(**locals())
