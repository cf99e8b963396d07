"""The commands from a dataset to a model."""

from pathlib import Path
from time import monotonic
from typing import Annotated

import typer
from typer import Argument, Option

import autoseg
from autoseg.cli.options import (
    Config,
    Device,
    Ensembled,
    GpuMemory,
    Groups,
    Init,
    Mask,
    Modality,
    Network,
    NewWorkspace,
    Preset,
    Slabs,
    Time,
    Trained,
    Workspace,
)
from autoseg.datasets.decathlon import URL

app = typer.Typer()


@app.command()
def demo(folder: Annotated[Path, Argument(metavar="[DIR]", help="Where its files go.")] = Path("demo")) -> None:
    """Plan, train, predict and evaluate on generated phantoms."""
    autoseg.demo(folder)


@app.command()
def download(
    task: Annotated[str, Argument(metavar="TASK", help="Such as Task04_Hippocampus, or liver.")],
    folder: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where its folder goes.")] = Path(),
    mirror: Annotated[str, Option(metavar="URL", help="Where the archives are.")] = URL,
) -> None:
    """Fetch a task of the Medical Segmentation Decathlon. The same command resumes."""
    autoseg.download(task, folder, mirror=mirror)


@app.command()
def check(
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A folder of labelled scans.")], groups: Groups = None
) -> None:
    """List all of a dataset's problems, each with its cause and remedy."""
    autoseg.check(dataset, groups=groups)


@app.command()
def plan(
    dataset: Annotated[Path | None, Argument(metavar="DATASET", help="A folder of labelled scans.")] = None,
    workspace: NewWorkspace = None,
    time: Time = None,
    device: Device = "auto",
    gpu_memory: GpuMemory = None,
    preset: Preset = "auto",
    network: Network = None,
    folds: Annotated[int, Option(metavar="N", help="The number of folds.")] = 5,
    groups: Groups = None,
    modality: Modality = None,
    init: Init = None,
    loss: Annotated[str | None, Option(metavar="NAME", help="dice-ce, ce or dice.")] = None,
    cycles: Annotated[
        int | None, Option(metavar="N", help="Of the learning rate, with their weights averaged.")
    ] = None,
    early_stopping: Annotated[bool, Option("--early-stopping", help="By held-out training cases.")] = False,
    no_skeleton: Annotated[bool, Option("--no-skeleton", help="No skeleton recall loss for tubular labels.")] = False,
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
    autoseg.plan(
        dataset,
        workspace=workspace,
        time=time,
        device=device,
        gpu_memory=gpu_memory,
        preset=preset,
        network=network,
        folds=folds,
        groups=groups,
        modality=modality,
        init=init,
        loss=loss,
        cycles=cycles,
        early_stopping=early_stopping,
        skeleton=not no_skeleton,
        compartments=compartments,
        bias_correction=bias_correction,
        slab_correction=slab_correction,
        mask=mask,
        from_fingerprint=from_fingerprint,
    )


@app.command()
def train(
    fold: Annotated[str, Option(metavar="N[,N...]|all", help="The folds to train, or `all` for every case.")],
    workspace: Workspace = None,
    config: Config = None,
    label: Annotated[
        str | None, Option(metavar="NAME", help="The label that rstn serves. Default: the smallest.")
    ] = None,
    device: Device = "auto",
    time: Time = None,
    steps: Annotated[int | None, Option(metavar="N", help="Train for this many steps, not for a time.")] = None,
    seed: Annotated[int, Option(metavar="N", help="With --steps, a run repeats bit for bit on one CPU.")] = 0,
    init: Init = None,
) -> None:
    """Train and validate folds. The same command resumes a run that was stopped."""
    started = monotonic()  # before torch is imported, which is part of the user's time
    autoseg.train(
        fold,
        workspace=workspace,
        config=config,
        label=label,
        device=device,
        time=time,
        steps=steps,
        init=init,
        seed=seed,
        started=started,
    )


@app.command()
def select(workspace: Workspace = None, device: Device = "auto") -> None:
    """Choose the best model, or pair of models, and its postprocessing by the validation folds."""
    autoseg.select(workspace=workspace, device=device)


@app.command()
def run(
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A folder of labelled scans.")],
    workspace: NewWorkspace = None,
    time: Annotated[str | None, Option(metavar="T", help="The wall clock of it all: 90s, 10m or 6h.")] = None,
    fold: Annotated[
        str | None, Option(metavar="N[,N...]|all", help="The folds that share the time. Default: 0.")
    ] = None,
    device: Device = "auto",
    gpu_memory: GpuMemory = None,
    preset: Preset = "auto",
    network: Network = None,
    groups: Groups = None,
    modality: Modality = None,
    seed: Annotated[int, Option(metavar="N", help="For the weights and the sampling.")] = 0,
) -> None:
    """Plan, train and select in one go. The same command resumes a run that was stopped."""
    started = monotonic()
    autoseg.run(
        dataset,
        workspace=workspace,
        time=time,
        fold=fold,
        device=device,
        gpu_memory=gpu_memory,
        preset=preset,
        network=network,
        groups=groups,
        modality=modality,
        seed=seed,
        started=started,
    )


@app.command()
def status(workspace: Workspace = None) -> None:
    """Show what is trained, its scores, and the next command."""
    autoseg.status(workspace=workspace)


@app.command()
def report(
    workspace: Workspace = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Default: report.html in the workspace.")
    ] = None,
) -> None:
    """Write one HTML page on the dataset, the plan, the training and the scores."""
    autoseg.report(output, workspace=workspace)


@app.command()
def export(
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="Such as model.zip.")],
    workspace: Workspace = None,
    config: Trained = None,
    folds: Ensembled = None,
    onnx: Annotated[bool, Option("--onnx", help="Add the networks as ONNX, with their recipe.")] = False,
) -> None:
    """Write the model as one archive with its card, for `predict -m`."""
    autoseg.export(output, workspace=workspace, config=config, folds=folds, onnx=onnx)
