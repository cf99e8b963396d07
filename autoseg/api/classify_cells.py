"""`autoseg cells classify`."""

import shlex

import numpy as np

from autoseg.cells.images import find_images, read_image
from autoseg.cells.model import BackboneName, Classifier, check_installed, to_input
from autoseg.core.errors import AutosegError, several
from autoseg.core.files import read_json
from autoseg.core.parallel import sort_out
from autoseg.core.progress import Progress, say
from autoseg.reports.sheets import encode_csv
from autoseg.runtime.machine import available_kind, describe
from autoseg.storage.outputs import save_result
from autoseg.storage.workspace import RUNS, Run, Workspace
from autoseg.workflows.arguments import PathLike, one_of, to_path

_AT_ONCE = 64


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
    from autoseg.cells.backbones import build
    from autoseg.cells.training import probabilities_of
    from autoseg.runtime.devices import Runtime, memory_guard
    from autoseg.storage.model import load_weights

    say(f"Classifying with {model.backbone}, fold {', '.join(run.fold for run in runs)}.")
    inputs, failed = sort_out("Reading the images", lambda p: to_input(read_image(p), model.size, model.crop), paths)
    names, arrays = [path.relative_to(root).as_posix() for path in inputs], list(inputs.values())
    total, runtime = np.zeros((len(names), len(model.classes))), Runtime.of(describe(kind))
    with memory_guard("Use another --device."), Progress("Classifying") as progress:
        for number, run in enumerate(runs):
            runtime.place(network := load_weights(build(model.backbone, len(model.classes)), run))
            for start in range(0, len(names), _AT_ONCE):
                progress.update((number + start / len(names)) / len(runs), f"fold {run.fold}")
                part = slice(start, start + _AT_ONCE)
                total[part] += probabilities_of(network, np.stack(arrays[part]), runtime)
    means = (total / len(runs)).tolist()
    found = {name: dict(zip(model.classes, row, strict=True)) for name, row in zip(names, means, strict=True)}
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
