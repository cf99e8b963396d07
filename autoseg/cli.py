"""The commands. Each calls the function of the same name, which is imported only then."""

import atexit
import gc
import signal
import sys
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer
from typer import Argument, Option

import autoseg
from autoseg.datasets.decathlon import URL

app = typer.Typer(
    help="Self-configuring segmentation of medical images: plan, train, predict.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Workspace = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="The workspace. Default: the only one under runs/.")
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or mps.")]
Config = Annotated[str | None, Option(metavar="NAME", help="A configuration of the plan. Default: the plan's own.")]
Time = Annotated[str | None, Option(metavar="T", help="The wall clock of one fold's training: 90s, 10m or 6h.")]
NewWorkspace = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="The workspace. Default: runs/<dataset name>.")
]
GpuMemory = Annotated[str | None, Option(metavar="SIZE", help="The GPU memory to plan for, such as 24GB.")]
Preset = Annotated[str, Option(metavar="NAME", help="auto, nnunet, resenc-m, resenc-l or resenc-xl.")]
Network = Annotated[
    str | None, Option(metavar="NAME", help="unet, resenc, attention-unet, uception, dual-path or triplanar.")
]
Mask = Annotated[str | None, Option(metavar="PART", help="brain or body: blank what lies outside it.")]
Slabs = Annotated[bool, Option("--slab-correction", help="Even out the slices where MR slabs meet.")]
Groups = Annotated[Path | None, Option(metavar="CSV", help="Rows of case and patient, kept in one fold.")]
Modality = Annotated[str | None, Option(metavar="NAME", help="CT, MR, ...: one name, or one a channel.")]
Init = Annotated[Path | None, Option(metavar="MODEL", help="Fine-tune an exported model, a workspace's or nnU-Net's.")]
Names = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="Take names, regions and the ignore label from here.")
]
DatasetJson = Annotated[Path | None, Option(metavar="FILE", help="Or from this dataset.json.")]
Trained = Annotated[str | None, Option(metavar="NAME", help="A trained configuration. Default: what `select` chose.")]
Ensembled = Annotated[
    str | None, Option(metavar="N,...", help="The folds to ensemble. Default: all that are finished.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"autoseg {version('autoseg')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo(folder: Annotated[Path, Argument(metavar="[DIR]", help="Where its files go.")] = Path("demo")) -> None:
    """Plan, train, predict and evaluate on generated phantoms."""
    autoseg.demo(folder)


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
def check(
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A folder of labelled scans.")], groups: Groups = None
) -> None:
    """List all of a dataset's problems, each with its cause and remedy."""
    autoseg.check(dataset, groups=groups)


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
def predict(
    scans: Annotated[Path, Option("-i", "--input", metavar="IN", help="A scan, a folder of scans, or DICOM.")],
    masks: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks.")],
    workspace: Workspace = None,
    model: Annotated[
        Path | None, Option("-m", "--model", metavar="MODEL", help="Or an exported model, or a folder of nnU-Net v2.")
    ] = None,
    config: Trained = None,
    folds: Ensembled = None,
    device: Device = "auto",
    no_tta: Annotated[bool, Option("--no-tta", help="Do not average over mirrorings.")] = False,
    fast: Annotated[
        bool | None,
        Option("--fast/--no-fast", help="Less overlap, no mirroring, no tiles outside the body. Default: as selected."),
    ] = None,
    precision: Annotated[str, Option(metavar="P", help="auto, fp32, bf16 or fp16.")] = "auto",
    probabilities: Annotated[bool, Option("--probabilities", help="Also save each label's probabilities.")] = False,
    preview: Annotated[bool, Option("--preview", help="Also save a picture of each mask on its scan.")] = False,
    format: Annotated[
        str | None, Option(metavar="F", help="nifti, dicom-seg or rtstruct. Default: the scan's own.")
    ] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Take only the Ith of N parts of the scans.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Predict every scan again. Files of yours move into OUT/replaced/.")
    ] = False,
    skip_intensity_check: Annotated[
        bool, Option("--skip-intensity-check", help="Let a CT model take scans that are not in Hounsfield units.")
    ] = False,
) -> None:
    """Write a mask for each scan, on the scan's own grid."""
    autoseg.predict(
        scans,
        masks,
        workspace=workspace,
        model=model,
        config=config,
        folds=folds,
        device=device,
        tta=not no_tta,
        fast=fast,
        precision=precision,
        probabilities=probabilities,
        preview=preview,
        format=format,
        shard=shard,
        overwrite=overwrite,
        skip_intensity_check=skip_intensity_check,
    )


@app.command()
def evaluate(
    predictions: Annotated[Path, Option("-p", "--predictions", metavar="PATH", help="A mask, or a folder of masks.")],
    references: Annotated[
        Path, Option("-r", "--references", metavar="PATH", help="The true labels, by the same names.")
    ],
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the scores as JSON.")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write each case's scores as CSV.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page, with the worst cases.")] = None,
    scans: Annotated[Path | None, Option(metavar="PATH", help="The scans that the page draws the masks on.")] = None,
    tolerance: Annotated[float, Option(metavar="MM", help="Of the normalised surface Dice.")] = 2.0,
    workspace: Names = None,
    dataset_json: DatasetJson = None,
) -> None:
    """Score masks against references: overlap, surface distances, volumes and lesions."""
    autoseg.evaluate(
        predictions,
        references,
        json=json,
        csv=csv,
        html=html,
        scans=scans,
        tolerance=tolerance,
        workspace=workspace,
        dataset_json=dataset_json,
    )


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
def mesh(
    masks: Annotated[Path, Option("-i", "--input", metavar="MASKS", help="A mask, or a folder of masks.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder for the surfaces.")],
    format: Annotated[str, Option(metavar="F", help="stl, obj or glb.")] = "stl",
    save_volume: Annotated[bool, Option("--save-volume", help="Also save each mask with cubic voxels.")] = False,
    workspace: Names = None,
    dataset_json: DatasetJson = None,
) -> None:
    """Make a smooth, closed surface of each label, in patient coordinates."""
    autoseg.mesh(masks, output, format=format, save_volume=save_volume, workspace=workspace, dataset_json=dataset_json)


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


@app.command()
def vessels(
    scans: Annotated[Path, Option("-i", "--input", metavar="IN", help="A scan, a folder of scans, or DICOM.")],
    masks: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks.")],
    slab_correction: Slabs = False,
    mask: Mask = None,
) -> None:
    """Segment bright vessels in MR angiography from its histogram, with no labels and no model."""
    autoseg.vessels(scans, masks, slab_correction=slab_correction, mask=mask)


@app.command()
def download(
    task: Annotated[str, Argument(metavar="TASK", help="Such as Task04_Hippocampus, or liver.")],
    folder: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where its folder goes.")] = Path(),
    mirror: Annotated[str, Option(metavar="URL", help="Where the archives are.")] = URL,
) -> None:
    """Fetch a task of the Medical Segmentation Decathlon. The same command resumes."""
    autoseg.download(task, folder, mirror=mirror)


cells = typer.Typer(help="Pap images of single cells: segment and classify them.", no_args_is_help=True)
app.add_typer(cells, name="cells")
Images = Annotated[Path, Option("-i", "--input", metavar="IN", help="An image, or a folder of images at any depth.")]


@cells.command("segment")
def segment_cells(
    images: Images,
    output: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks and cells.csv.")],
    pixel_size: Annotated[float | None, Option(metavar="MICRONS", help="Herlev's is 0.201.")] = None,
    preview: Annotated[bool, Option("--preview", help="Also save a picture of each mask on its image.")] = False,
) -> None:
    """Find each cell's nucleus and cytoplasm without labels, and measure them."""
    autoseg.segment_cells(images, output, pixel_size=pixel_size, preview=preview)


@cells.command("train")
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


@cells.command("classify")
def classify_cells(
    images: Images,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="Such as classes.csv.")],
    workspace: Workspace = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="Default: the one that was trained last.")] = None,
    device: Device = "auto",
) -> None:
    """Write each image's class and probabilities."""
    autoseg.classify_cells(images, output, workspace=workspace, backbone=backbone, device=device)


def main(arguments: list[str] | None = None) -> None:
    # Importing torch makes a million objects that all live on. Sweeping them, then and at exit, takes a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too leaves nothing half written
    try:
        app(arguments, prog_name="autoseg")
    except autoseg.AutosegError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: This machine ran out of memory. Crop the scans, or use a larger one.")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {place}{error.strerror or error}. Check the path, its permissions and the free disk space.")
