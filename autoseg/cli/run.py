"""`autoseg run`."""

from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Argument, Option

import autoseg
from autoseg.cli import Device, GpuMemory, Groups, Modality, Network, NewWorkspace, Preset
from autoseg.cli.check import Channels, Label


def run(
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A folder of labelled scans, or a CSV of them.")],
    workspace: NewWorkspace = None,
    time: Annotated[str | None, Option(metavar="T", help="The wall clock of it all: 90s, 10m or 6h.")] = None,
    fold: Annotated[str | None, Option(metavar="N[,N...]|all", help="Folds to share the time. Default: 0.")] = None,
    device: Device = "auto",
    gpu_memory: GpuMemory = None,
    preset: Preset = "auto",
    network: Network = None,
    groups: Groups = None,
    modality: Modality = None,
    images: Channels = None,
    label: Label = None,
    seed: Annotated[int, Option(metavar="N", help="For the weights and the sampling.")] = 0,
) -> None:
    """Plan, train and select in one go. The same command resumes a run that was stopped."""
    started = monotonic()  # before torch is imported, which is part of the user's time
    autoseg.run(**locals())
