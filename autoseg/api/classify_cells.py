"""`autoseg cells classify`."""

import shlex

from autoseg.cells.images import find_images
from autoseg.cells.model import BackboneName, Classifier, check_installed
from autoseg.core.errors import AutosegError, several
from autoseg.core.files import read_json
from autoseg.core.progress import say
from autoseg.reports.sheets import encode_csv
from autoseg.runtime.machine import available_kind, describe
from autoseg.storage.outputs import save_result
from autoseg.storage.workspace import RUNS, Run, Workspace
from autoseg.workflows.arguments import PathLike, one_of, to_path


def classify_cells(
    images: PathLike,
    output: PathLike,
    *,
    workspace: PathLike | None = None,
    backbone: str | None = None,
    device: str = "auto",
) -> dict[str, dict[str, float]]:
    """Writes each image's class and probabilities as CSV, and returns the probabilities by image and class."""
    source, target, kind = to_path(images), to_path(output), available_kind(device)
    if target.is_dir():
        raise AutosegError(f"{target} is a folder. Give a file for the table with -o, such as classes.csv.")
    paths, root = find_images(source), source if source.is_dir() else source.parent
    model, runs = _choose(workspace, None if backbone is None else one_of("backbone", backbone, BackboneName))
    check_installed()
    from autoseg.cells import fine_tuning, frozen
    from autoseg.runtime.devices import Runtime, memory_guard

    say(f"Classifying with {model.backbone}, fold {', '.join(run.fold for run in runs)}.")
    classify = fine_tuning.classify if model.length else frozen.classify
    with memory_guard("Use another --device."):
        means, failed = classify(model, runs, paths, Runtime.of(describe(kind)))
    found = {
        path.relative_to(root).as_posix(): dict(zip(model.classes, row.tolist(), strict=True))
        for path, row in means.items()
    }
    if found:
        rows = [(name, max(row, key=row.__getitem__), *row.values()) for name, row in found.items()]
        headings = ("image", "class", *(f"p({name})" for name in model.classes))
        say(f"Wrote {save_result(target, encode_csv([headings, *rows]))}.")
    if problems := list(failed.values()):
        raise several(f"{len(problems)} of {len(paths)} images have no class:", problems, most=len(problems))
    return found


def _choose(workspace: PathLike | None, backbone: str | None) -> tuple[Classifier, list[Run]]:
    """Returns the classifier that was trained last, and the folds of its ensemble."""
    roots = sorted(path.parent for path in RUNS.glob("*/cells")) if workspace is None else [to_path(workspace)]
    if roots[1:]:
        raise several("There are several workspaces. Choose one with -w:", [f"-w {shlex.quote(str(p))}" for p in roots])
    runs = [run for root in roots for run in Workspace(root / "cells").runs() if run.finished]
    if not (runs := [run for run in runs if backbone in (None, run.configuration)]):
        raise AutosegError(
            f"{roots[0] if roots else RUNS} holds no finished {backbone or 'classifier'}. Run `autoseg cells train`."
        )
    last = max(runs, key=lambda run: run.outcome_file.stat().st_mtime_ns)
    model = read_json(last.model_file, Classifier)
    alike = (run for run in runs if run.fold != "all" and read_json(run.model_file, Classifier).family == model.family)
    return model, [last] if last.fold == "all" else list(alike)
