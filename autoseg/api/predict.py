"""`autoseg predict`."""

import re
from collections.abc import Sequence
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.datasets.channels import modality_of
from autoseg.datasets.inputs import find_scans
from autoseg.inference.cohort import Cohort
from autoseg.workflows.arguments import Folds, PathLike, one_of, to_path
from autoseg.workflows.destinations import Format, check_not_among_labels, check_not_in_dataset, mask_paths
from autoseg.workflows.foreign import check_one_orientation
from autoseg.workflows.models import ModelRequest
from autoseg.workflows.predicting import predict_cohort
from autoseg.workflows.trained_on import TrainingPatients


def predict(
    scans: PathLike,
    masks: PathLike,
    *,
    workspace: PathLike | None = None,
    model: PathLike | None = None,
    config: str | None = None,
    folds: Folds | None = None,
    device: str = "auto",
    tta: bool = True,
    fast: bool | None = None,
    precision: str = "auto",
    exact: bool = False,
    orientation: str | None = None,
    labels: str | Sequence[str] | None = None,
    trust_trainer: bool = False,
    images: str | Sequence[str] | None = None,
    probabilities: bool = False,
    preview: bool = False,
    format: str | None = None,
    shard: str | None = None,
    overwrite: bool = False,
    skip_intensity_check: bool = False,
) -> dict[str, Path]:
    """Writes a mask for each scan in a file or folder into the folder `masks`, and returns their paths by case.

    `model` is an exported model or a folder or zip of nnU-Net v2, or a public model's name, in place of a workspace.
    `exact` takes no shortcut. `labels` are those of a public model that are wanted. `format` is "nifti",
    "dicom-seg" or "rtstruct"; by default the scan's own. `shard`, as "I/N", takes every Nth scan. `fast` runs fewer
    tiles; by default, if `select` found that to lose nothing.
    `images` are patterns that pick the channels in each case's folder; by default the plan's.
    A scan that fails does not stop the others: the error, which names every such scan, is raised at the end.
    """
    source, target, part = to_path(scans), to_path(masks), _parse_shard(shard or "0/1")
    format_name = None if format is None else one_of("format", format, Format)
    if not source.exists():
        raise AutosegError(f"{source} does not exist. Give a scan, or a folder of scans.")
    options = device, tta, fast, precision, exact, orientation, labels, trust_trainer
    pipeline = ModelRequest(workspace, model, config, folds, *options).load()
    preparation = pipeline.model.preparation
    modality = None if skip_intensity_check else modality_of(preparation.channel_names[0])
    plan = pipeline.space.plan() if pipeline.space else None
    channels, planned = preparation.channel_names, plan.options.images if plan else ()
    inputs = find_scans(source, channels, modality, pictures=preparation.pictures, images=images, planned=planned)
    if orientation is None:
        check_one_orientation(preparation, inputs.scans)
    paths = mask_paths(source, inputs.scans, target, int(pipeline.model.learnt.mask_values.max()), format_name)
    folder, due = paths[0].parent, dict(zip(inputs.scans[part], paths[part], strict=True))
    check_not_in_dataset(folder, plan)
    check_not_among_labels(paths, source, overwrite=overwrite)
    trained = TrainingPatients(pipeline.history, pipeline.space)
    cohort = Cohort(pipeline, overwrite, not skip_intensity_check, format_name, probabilities, preview, trained.include)
    predict_cohort(cohort, inputs, due, folder, reserve=folder == target)
    return {scan.name: path for scan, path in due.items()}


def _parse_shard(text: str) -> slice:
    """Returns the slice of the scans for "I/N". N/N is 0/N, so that counting from 0 and from 1 both cover them all."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not match or not max(int(match[1]), 1) <= int(match[2]):
        raise AutosegError(f"'{text}' is no shard. Give I/N, such as 0/4, with I from 0 to N - 1 or from 1 to N.")
    return slice(int(match[1]) % int(match[2]), None, int(match[2]))
