"""`autoseg cells`."""

from pathlib import Path
from time import monotonic
from typing import Annotated

import typer
from typer import Argument, Option

import autoseg
from autoseg.cli.options import (
    Device,
    Groups,
    NewWorkspace,
    Time,
    Workspace,
)

app = typer.Typer(help="Pap images of single cells: segment and classify them.", no_args_is_help=True)
Images = Annotated[Path, Option("-i", "--input", metavar="IN", help="An image, or a folder of images at any depth.")]


@app.command("segment")
def segment_cells(
    images: Images,
    output: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks and cells.csv.")],
    pixel_size: Annotated[float | None, Option(metavar="MICRONS", help="Herlev's is 0.201.")] = None,
    preview: Annotated[bool, Option("--preview", help="Also save a picture of each mask on its image.")] = False,
) -> None:
    """Find each cell's nucleus and cytoplasm without labels, and measure them."""
    autoseg.segment_cells(images, output, pixel_size=pixel_size, preview=preview)


@app.command("train")
def train_cells(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="With a folder of images for each class.")],
    backbone: Annotated[str, Option(metavar="NAME", help="vgg16, resnet50 or alexnet.")] = "resnet50",
    workspace: NewWorkspace = None,
    weights: Annotated[str | None, Option(metavar="FILE|random", help="In place of ImageNet's.")] = None,
    binary: Annotated[bool, Option("--binary", help="The folders named normal... against all others.")] = False,
    crop: Annotated[int | None, Option(metavar="PIXELS", help="Learn from a window around the nucleus.")] = None,
    size: Annotated[
        int | None, Option(metavar="PIXELS", help="The network's input. Default: 224; on a CPU 128.")
    ] = None,
    fold: Annotated[str | None, Option(metavar="N[,N...]|all", help="The folds to train. Default: 0.")] = None,
    folds: Annotated[int, Option(metavar="N", help="The number of folds.")] = 5,
    groups: Groups = None,
    time: Time = None,
    steps: Annotated[int | None, Option(metavar="N", help="Train for this many steps, not for a time.")] = None,
    seed: Annotated[int, Option(metavar="N", help="For the sampling.")] = 0,
    device: Device = "auto",
) -> None:
    """Fine-tune an ImageNet network to classify cells, and score it. The same command resumes."""
    started = monotonic()
    autoseg.train_cells(
        folder,
        backbone=backbone,
        workspace=workspace,
        weights=weights,
        binary=binary,
        crop=crop,
        size=size,
        fold=fold,
        folds=folds,
        groups=groups,
        time=time,
        steps=steps,
        seed=seed,
        device=device,
        started=started,
    )


@app.command("classify")
def classify_cells(
    images: Images,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="Such as classes.csv.")],
    workspace: Workspace = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="Default: the one that was trained last.")] = None,
    device: Device = "auto",
) -> None:
    """Write each image's class and probabilities."""
    autoseg.classify_cells(images, output, workspace=workspace, backbone=backbone, device=device)
