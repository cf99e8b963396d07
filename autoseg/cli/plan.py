"""`autoseg plan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import autoseg
from autoseg.cli import Device, GpuMemory, Groups, Init, Mask, Modality, Network, NewWorkspace, Preset, Slabs, Time
from autoseg.cli.check import Channels, Label


def plan(
    dataset: Annotated[
        Path | None, Argument(metavar="DATASET", help="A folder of labelled scans, or a CSV of them.")
    ] = None,
    workspace: NewWorkspace = None,
    time: Time = None,
    device: Device = "auto",
    gpu_memory: GpuMemory = None,
    preset: Preset = "auto",
    network: Network = None,
    folds: Annotated[int, Option(metavar="N", help="The number of folds.")] = 5,
    groups: Groups = None,
    modality: Modality = None,
    images: Channels = None,
    label: Label = None,
    init: Init = None,
    loss: Annotated[str | None, Option(metavar="NAME", help="dice-ce, ce or dice.")] = None,
    cycles: Annotated[
        int | None, Option(metavar="N", help="Of the learning rate, with their weights averaged.")
    ] = None,
    early_stopping: Annotated[bool, Option("--early-stopping", help="By held-out training cases.")] = False,
    skeleton: Annotated[
        bool, Option("--skeleton/--no-skeleton", help="The skeleton recall loss for tubular labels.")
    ] = True,
    compartments: Annotated[
        str | None, Option(metavar="LEVEL", help="A network below and one above a share of the height, or `auto`.")
    ] = None,
    bias_correction: Annotated[bool, Option("--bias-correction", help="Remove MR's bias field, by N4.")] = False,
    slab_correction: Slabs = False,
    mask: Mask = None,
    from_fingerprint: Annotated[
        Path | None, Option(metavar="DIR", help="Plan from nnU-Net's dataset_fingerprint.json and dataset.json.")
    ] = None,
) -> None:
    """Read a dataset and decide how to train on it."""
    autoseg.plan(**locals())
