"""`autoseg cells train`."""

import shlex
from time import monotonic
from typing import Any

from autoseg.cells.dataset import read_cells
from autoseg.cells.model import LEAST_SIZE, MOST_SIZE, BackboneName, Classifier, check_installed
from autoseg.cells.windows import usual_window
from autoseg.core.errors import AutosegError
from autoseg.core.files import digest
from autoseg.core.progress import say
from autoseg.core.units import parse_duration
from autoseg.datasets.splits import Split
from autoseg.plans.plan import Length
from autoseg.runtime.machine import available_kind, describe
from autoseg.storage.workspace import Workspace
from autoseg.workflows.arguments import Folds, PathLike, one_of, parse_folds, to_path
from autoseg.workflows.planning import workspace_for

_FINE_TUNING_SECONDS = 600
_SIZE, _GPU_FINE_TUNING_SIZE = 128, 224


def train_cells(
    folder: PathLike,
    *,
    backbone: str = "resnet50",
    workspace: PathLike | None = None,
    weights: PathLike | None = None,
    binary: bool = False,
    fine_tune: bool = False,
    crop: int | None = None,
    size: int | None = None,
    fold: Folds | None = None,
    folds: int = 5,
    groups: PathLike | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str = "auto",
    started: float | None = None,
) -> dict[str, Any] | None:
    """Trains a classifier on a folder a class, and returns its scores over the validated folds, if there are any.

    The network stays frozen, unless `fine_tune`, `steps` or random weights are given. `weights` is a file in place of
    ImageNet's, or "random". `crop` is the side of a window around the nucleus.
    """
    started, root = monotonic() if started is None else started, to_path(folder)
    name, kind = one_of("backbone", backbone, BackboneName), available_kind(device)
    fine_tune = fine_tune or steps is not None or weights == "random"
    wanted = None if fold is None else parse_folds(fold)
    if size is None:
        size = _GPU_FINE_TUNING_SIZE if fine_tune and kind != "cpu" else _SIZE
    if time is not None and steps is not None:
        raise AutosegError("Give --time or --steps, not both.")
    limits = {"size": (size, LEAST_SIZE, MOST_SIZE), "crop": (crop, 16, 4096), "folds": (folds, 2, 100)}
    for option, (value, least, most) in (limits | {"steps": (steps, 1, 10**9), "seed": (seed, 0, 10**18)}).items():
        if value is not None and not least <= value <= most:
            raise AutosegError(f"--{option} must be from {least} to {most:,}, not {value}.")
    seconds = None if time is None else parse_duration(time)
    length = Length(steps=steps) if steps else Length(seconds=seconds or _FINE_TUNING_SECONDS)
    space = Workspace(workspace_for(root, workspace).root / "cells")
    space.check_outside(root)
    check_installed()
    from autoseg.cells.backbones import PretrainedWeights
    from autoseg.cells.fine_tuning import FineTuning
    from autoseg.cells.folds import Job, Method, report_on, train_fold
    from autoseg.cells.frozen import Frozen
    from autoseg.runtime.devices import Runtime, memory_guard

    start = PretrainedWeights.of(
        name, None if weights is None else "random" if weights == "random" else to_path(weights)
    )
    cells = read_cells(root, binary=binary, groups=None if groups is None else to_path(groups))
    splits, why = cells.splits(folds)
    by_name = {str(number): split for number, split in enumerate(splits)}
    by_name["all"] = Split(train=tuple(cells.names), val=())
    limit = seconds and seconds * len(wanted or [0])  # a frozen network's folds pool their time
    wanted = wanted or list(by_name)[: 1 if fine_tune else max(len(splits), 1)]
    if missing := [key for key in wanted if key not in by_name]:
        raise AutosegError(f"There is no fold {missing[0]}, only {', '.join(by_name)}: {why}.")
    say(f"{len(cells.names)} images of {len(cells.classes)} classes, from {len(cells.slides)} slides: {why}.")
    space.tidy()
    settings = Classifier(
        format_version=1 if fine_tune and not crop else 2,
        backbone=name,
        classes=cells.classes,
        size=size,
        crop=crop if fine_tune else crop or usual_window(cells.sides),
        start=start.key,
        length=length if fine_tune else None,
        seed=seed,
        cells=digest(cells.contents, cells.labels.tolist(), cells.slides),
        validated="",
    )
    runtime = Runtime.of(describe(kind))
    method: Method = (
        FineTuning(cells, settings, start, runtime)
        if fine_tune
        else Frozen(cells, settings, start, runtime, space.cache, limit)
    )
    job = Job(space, cells, by_name, settings, method)
    with memory_guard("Give a smaller --size, or another --backbone."):
        for key in wanted:
            train_fold(job, key, started)
            started = monotonic()
    scores = report_on(job)
    say(f"Next: autoseg cells classify -i IMAGES -o classes.csv -w {shlex.quote(str(space.root.parent))}")
    return scores
