"""`autoseg predict`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import Device, Ensembled, Trained, Workspace
from autoseg.cli.check import Channels

Tta = Annotated[bool, Option("--tta/--no-tta", help="Average over mirrorings.")]
Fast = Annotated[
    bool | None,
    Option("--fast/--no-fast", help="Less overlap, no mirroring, no tiles outside the body. Default: as selected."),
]


def predict(
    scans: Annotated[Path, Option("-i", "--input", metavar="IN", help="A scan, a folder of scans, a CSV, or DICOM.")],
    masks: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks.")],
    workspace: Workspace = None,
    model: Annotated[
        Path | None,
        Option(
            "-m",
            "--model",
            metavar="MODEL",
            help="Or an archive, an nnU-Net model, or a public name.",
        ),
    ] = None,
    config: Trained = None,
    folds: Ensembled = None,
    device: Device = "auto",
    tta: Tta = True,
    fast: Fast = None,
    precision: Annotated[str, Option(metavar="P", help="auto, fp32, bf16 or fp16.")] = "auto",
    exact: Annotated[bool, Option("--exact", help="Run every tile and mirroring everywhere.")] = False,
    orientation: Annotated[
        str | None, Option(metavar="CODE", help="That of an nnU-Net model's training scans, such as LPS; or stored.")
    ] = None,
    labels: Annotated[str | None, Option(metavar="A,B", help="Only these labels of a public model.")] = None,
    trust_trainer: Annotated[
        bool, Option("--trust-trainer", help="Run an nnU-Net model from a trainer that autoseg does not know.")
    ] = False,
    images: Channels = None,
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
        bool, Option("--skip-intensity-check", help="Take scans that look like another modality than the model's.")
    ] = False,
) -> None:
    """Write a mask for each scan, on the scan's own grid."""
    autoseg.predict(**locals())
