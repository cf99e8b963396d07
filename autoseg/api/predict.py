"""`autoseg predict`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autoseg.api.arguments import Folds, PathLike, one_of, parse_folds, to_path
from autoseg.api.destinations import Format, check_not_in_dataset, mask_paths
from autoseg.datasets.channels import modality_of
from autoseg.datasets.inputs import find_scans
from autoseg.dicom.series import Series
from autoseg.errors import AutosegError, several
from autoseg.inference.cohort import Cohort
from autoseg.inference.ensemble import choose_runs, current_selection, selected_runs
from autoseg.inference.loading import load_predictor, nnunet_predictor
from autoseg.inference.predictor import Predictor
from autoseg.networks.devices import Runtime, memory_guard
from autoseg.networks.machine import available_kind, describe
from autoseg.nnunet.folder import open_stages
from autoseg.plans.configuration import Precision
from autoseg.plans.selection import Pruning
from autoseg.reports.progress import say
from autoseg.storage.files import digest, file_digest, sweep
from autoseg.storage.workspace import Workspace, find_workspace


@dataclass(frozen=True)
class _Choice:
    predictors: list[Predictor]
    files: list[Path]  # of the weights
    postprocessing: Sequence[Pruning] = ()
    fast: bool = False
    dataset: str | None = None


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
    format: str | None = None,
    shard: str | None = None,
    overwrite: bool = False,
    skip_intensity_check: bool = False,
) -> dict[str, Path]:
    """Writes a mask for each scan in a file or folder into the folder `masks`, and returns their paths by case.

    `model` is a model folder of nnU-Net v2, in place of a workspace. `shard`, as "I/N", takes every Nth scan.
    `format` is "nifti", "dicom-seg" or "rtstruct"; by default the scan's own.
    `fast` runs fewer tiles; by default, if `select` found that to lose nothing.
    A scan that fails does not stop the others: the error, which names every such scan, is raised at the end.
    """
    source, target, part = to_path(scans), to_path(masks), _parse_shard(shard or "0/1")
    wanted = one_of("precision", precision, Literal["auto", Precision])
    format_name = None if format is None else one_of("format", format, Format)
    if not source.exists():
        raise AutosegError(f"{source} does not exist. Give a scan, or a folder of scans.")
    names = None if folds is None else parse_folds(folds)
    if model is not None and (workspace is not None or config is not None):
        raise AutosegError("-m names the model by itself. Leave out -w and --config.")
    origin = find_workspace(workspace) if model is None else to_path(model)
    machine = describe(available_kind(device))
    runtime = Runtime.of(machine if wanted == "auto" else machine.but(precision=wanted))
    with memory_guard("Use fewer --folds, or another --device."):
        choice = _nnunets(origin, names, runtime) if isinstance(origin, Path) else _own(origin, config, names, runtime)
    first = choice.predictors[0].stage.model
    channels = first.preparation.channel_names
    modality = None if skip_intensity_check else modality_of(channels[0])
    inputs = find_scans(source, channels, modality, pictures=first.preparation.pictures)
    paths = mask_paths(source, found := inputs.scans, target, int(first.learnt.mask_values.max()), format_name)
    check_not_in_dataset(paths[0].parent, choice.dataset)
    for pattern in ("", ".autoseg/"):
        sweep(paths[0].parent, pattern)
    for line in inputs.skipped:
        say(f"Skipped {line}.")
    for scan, path in zip(found[part], paths[part], strict=True):
        if isinstance(scan.sources[0], Series):
            say(f"The series in {scan.path} gets the mask {path.name}.")

    fast = choice.fast if fast is None else fast
    if fast and choice.fast:
        say("It runs fewer tiles, which lost no Dice in validation. --no-fast runs them all.")
    predictors = [predictor.but(mirror=tta, fast=fast) for predictor in choice.predictors]
    stages = [stage for predictor in predictors for stage in (predictor.stage, predictor.coarse) if stage]
    settings = [(stage.model, stage.window) for stage in stages], [predictor.region for predictor in predictors]
    maker = digest(list(map(file_digest, choice.files)), settings, choice.postprocessing, fast, wanted, format_name)
    cohort = Cohort(predictors, choice.postprocessing, maker, overwrite, not skip_intensity_check, format_name)
    sharing, own = Counter(scan.name for scan in found), dict(zip(found[part], paths[part], strict=True))
    results = cohort.predict({scan: path for scan, path in own.items() if sharing[scan.name] == 1})
    for scan in own.keys() - results.keys():
        results[scan] = f"{scan.path} would share the mask {scan.name} with another scan. Rename one."

    made, kept = (sum(result is value for result in results.values()) for value in (True, False))
    also = f", and kept {kept} that were finished" * (kept > 0)
    say(f"Wrote {made} mask{'s' * (made != 1)} to {paths[0].parent}{also}.")
    if problems := [str(results[scan]) for scan in own if isinstance(results[scan], str)] + inputs.problems:
        total = len(own) + len(inputs.problems)
        raise several(f"{len(problems)} of {total} scans have no mask:", problems, most=len(problems))
    return {scan.name: path for scan, path in own.items()}


def _parse_shard(text: str) -> slice:
    """N/N is 0/N, so that counting from 0 and counting from 1 both cover every scan once."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not match or not max(int(match[1]), 1) <= int(match[2]):
        raise AutosegError(f"'{text}' is no shard. Give I/N, such as 0/4, with I from 0 to N - 1 or from 1 to N.")
    return slice(int(match[1]) % int(match[2]), None, int(match[2]))


def _nnunets(folder: Path, folds: list[str] | None, runtime: Runtime) -> _Choice:
    stages = open_stages(folder, folds)
    say(f"Predicting with {', after '.join(map(str, stages))}.")
    return _Choice([nnunet_predictor(stages, runtime)], [file for stage in stages for file in stage.files])


def _own(space: Workspace, config: str | None, folds: list[str] | None, runtime: Runtime) -> _Choice:
    selection = None if config else current_selection(space)
    members = selected_runs(space, selection, folds) if selection else [choose_runs(space, config, folds)]
    names = (
        f"{runs[0].configuration}, fold{'s' * (len(runs) > 1)} {', '.join(r.fold for r in runs)}" for runs in members
    )
    postprocessing, fast = (selection.postprocessing, selection.fast) if selection else ((), False)
    chosen = ", as selected" * bool(selection) + ", with postprocessing" * bool(postprocessing)
    say(f"Predicting with {', and '.join(names)}{chosen}.")
    if saliency := members[0][0].model().configuration.saliency:
        say(f"Its masks hold '{saliency.label}' alone.")
    files = [run.weights_file for runs in members for run in runs]
    return _Choice(
        [load_predictor(runs, runtime) for runs in members], files, postprocessing, fast, space.plan().dataset
    )
