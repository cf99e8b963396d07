"""The commands that make masks, and those that take them."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import autoseg
from autoseg.cli.options import (
    DatasetJson,
    Device,
    Ensembled,
    Mask,
    Names,
    Slabs,
    Trained,
    Workspace,
)

app = typer.Typer()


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
def vessels(
    scans: Annotated[Path, Option("-i", "--input", metavar="IN", help="A scan, a folder of scans, or DICOM.")],
    masks: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks.")],
    slab_correction: Slabs = False,
    mask: Mask = None,
) -> None:
    """Segment bright vessels in MR angiography from its histogram, with no labels and no model."""
    autoseg.vessels(scans, masks, slab_correction=slab_correction, mask=mask)
