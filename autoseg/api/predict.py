"""`autoseg predict`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from autoseg.api.arguments import Folds, PathLike, one_of, parse_folds, to_path
from autoseg.datasets.layouts import open_dataset
from autoseg.datasets.scans import Scan, find_scans, load_scan
from autoseg.errors import AutosegError, several
from autoseg.images.formats import encode_mask, is_nifti, mask_suffix, suffix_of
from autoseg.inference.ensemble import choose_runs, current_selection, selected_runs
from autoseg.inference.loading import load_predictor
from autoseg.inference.outputs import Output
from autoseg.inference.postprocessing import postprocess
from autoseg.inference.predictor import Prediction, mask_of
from autoseg.networks.devices import Runtime, memory_guard
from autoseg.networks.machine import available_kind, describe
from autoseg.plans.configuration import Precision
from autoseg.plans.selection import Pruning
from autoseg.reports.progress import Progress, say
from autoseg.storage.files import digest, file_digest
from autoseg.storage.workspace import Run, Workspace, find_workspace


def predict(
    scans: PathLike,
    masks: PathLike,
    *,
    workspace: PathLike | None = None,
    config: str | None = None,
    folds: Folds | None = None,
    device: str = "auto",
    tta: bool = True,
    precision: str = "auto",
    overwrite: bool = False,
    skip_intensity_check: bool = False,
) -> dict[str, Path]:
    """Writes a mask for each scan in a file or folder into the folder `masks`, and returns their paths by case.

    A scan that fails does not stop the others: the error, which names every such scan, is raised at the end.
    """
    source, target = to_path(scans), to_path(masks)
    wanted = one_of("precision", precision, Literal["auto", Precision])
    kind = available_kind(device)
    space = find_workspace(workspace)
    members, postprocessing = _choose(space, config, None if folds is None else parse_folds(folds))
    model = members[0][0].model()
    found = find_scans(source, len(model.preparation.channels))
    paths = _mask_paths(source, found, target, int(model.learnt.mask_values.max()))
    _check_not_in_dataset(paths[0].parent, space.plan().dataset)

    machine = describe(kind)
    runtime = Runtime(kind, machine.precision if wanted == "auto" else wanted, machine.channels_last)
    predictors = [load_predictor(runs, runtime, mirror=tta) for runs in members]
    stages = [stage for predictor in predictors for stage in (predictor.stage, predictor.coarse) if stage]
    mirrors = tta and any(stage.model.configuration.window.mirror_axes for stage in stages)
    weights = [(run.model().family, file_digest(run.weights_file)) for runs in members for run in runs]
    maker = digest(weights, [predictor.region for predictor in predictors], postprocessing, mirrors, wanted)

    sharing = Counter(scan.name for scan in found)
    written: dict[str, Path] = {}
    problems = []
    made = 0
    with Progress("Predicting") as progress:
        for number, (scan, path) in enumerate(zip(found, paths, strict=True)):
            try:
                if sharing[scan.name] > 1:
                    raise AutosegError(
                        f"{scan.files[0]} would share the mask {scan.name} with another scan. Rename one."
                    )
                output = Output(path, digest(maker, [file_digest(file) for file in scan.files]))
                if overwrite or _is_due(output):
                    with memory_guard(f"Crop {scan.files[0]}, or predict it on a larger machine."):
                        volume = load_scan(scan, model.preparation.channel_names)
                        if not skip_intensity_check:
                            predictors[0].check_intensities(volume)
                        steps = enumerate(predictors, number * len(predictors))
                        count = len(found) * len(predictors)
                        predictions = [each(volume, progress.part(n, count, scan.name)) for n, each in steps]
                        mask = postprocess(mask_of(predictions), volume.grid.spacing, postprocessing)
                    _report_searches(scan.name, predictions)
                    if moved := output.write(encode_mask(mask, volume, suffix_of(path))):
                        say(f"{path} was yours: it is kept as {moved}.")
                    made += 1
                written[scan.name] = path
            except AutosegError as error:
                problems.append(str(error))
    kept = f", and kept {len(written) - made} that were finished" * (len(written) > made)
    say(f"Wrote {made} mask{'s' * (made != 1)} to {paths[0].parent}{kept}.")
    if problems:
        raise several(f"{len(problems)} of {len(found)} scans have no mask:", problems, most=len(problems))
    return written


def _choose(space: Workspace, config: str | None, folds: list[str] | None) -> tuple[list[list[Run]], Sequence[Pruning]]:
    """The folds of each configuration that predicts, and the postprocessing."""
    selection = None if config else current_selection(space)
    members = selected_runs(space, selection, folds) if selection else [choose_runs(space, config, folds)]
    names = (
        f"{runs[0].configuration}, fold{'s' * (len(runs) > 1)} {', '.join(r.fold for r in runs)}" for runs in members
    )
    chosen = ", as selected" + ", with postprocessing" * bool(selection.postprocessing) if selection else ""
    say(f"Predicting with {', and '.join(names)}{chosen}.")
    if saliency := members[0][0].model().configuration.saliency:
        say(f"Its masks hold '{saliency.label}' alone.")
    return members, selection.postprocessing if selection else ()


def _report_searches(name: str, predictions: Sequence[Prediction]) -> None:
    for search in filter(None, (prediction.search for prediction in predictions)):
        where = "the candidate region" if search.found else "the coarse stage found nothing, so the whole body"
        say(f"{name}: {where} took {search.tiles:,} of a full sweep's {search.sweep_tiles:,} tiles.")


def _is_due(output: Output) -> bool:
    state = output.state()
    if state == "foreign":
        raise AutosegError(
            f"{output.path} exists and autoseg did not make it. Choose another -o, or use --overwrite, "
            "which moves it into replaced/."
        )
    if state == "corrected":
        say(f"{output.path} has been changed since autoseg made it, so it is left as it is.")
    return state in ("absent", "outdated")


def _mask_paths(source: Path, scans: list[Scan], target: Path, highest_label: int) -> list[Path]:
    if suffix_of(target) and not target.is_dir():
        file = scans[0].files[0]
        if len(scans) > 1:
            raise AutosegError(f"-o {target} names one file, but {source} holds {len(scans)} scans. Give a folder.")
        if is_nifti(target) != is_nifti(file) or mask_suffix(target, highest_label) != suffix_of(target):
            raise AutosegError(
                f"{target} cannot hold the mask of {file}. End it in {mask_suffix(file, highest_label)}."
            )
        paths = [target]
    elif target.exists() and not target.is_dir():
        raise AutosegError(f"{target} is a file. Give a folder for the masks with -o.")
    else:
        paths = [target / (scan.name + mask_suffix(scan.files[0], highest_label)) for scan in scans]
    inputs = {file.resolve() for scan in scans for file in scan.files}
    if (target.is_dir() and target.samefile(source)) or any(path.resolve() in inputs for path in paths):
        raise AutosegError(f"The masks in {target} would overwrite the scans, or pass for them. Choose another -o.")
    return paths


def _check_not_in_dataset(folder: Path, dataset: str | None) -> None:
    """Masks among the training images or labels would become part of the dataset."""
    try:
        cases = open_dataset(Path(dataset)).cases if dataset and folder.exists() else ()
    except (AutosegError, OSError):
        return  # prediction does not need the dataset
    if folder.resolve() in {path.parent.resolve() for case in cases for path in (*case.scan.files, case.label)}:
        raise AutosegError(f"{folder} holds the training data, which autoseg never writes to. Choose another -o.")
