"""`autoseg cells train`."""

import shlex
from time import monotonic
from typing import Any

from autoseg.cells.dataset import read_cells
from autoseg.cells.model import LEAST_SIZE, MOST_SIZE, BackboneName, check_installed
from autoseg.core.errors import AutosegError
from autoseg.core.progress import say
from autoseg.core.units import parse_duration
from autoseg.datasets.splits import Split
from autoseg.plans.plan import Length
from autoseg.runtime.machine import available_kind, describe
from autoseg.storage.workspace import Workspace
from autoseg.workflows.arguments import Folds, PathLike, one_of, parse_folds, to_path
from autoseg.workflows.planning import workspace_for

_DEFAULT_SECONDS = 600
_SIZES = {"cpu": 128, "mps": 224, "cuda": 224}


def train_cells(
    folder: PathLike,
    *,
    backbone: str = "resnet50",
    workspace: PathLike | None = None,
    weights: PathLike | None = None,
    binary: bool = False,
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
    """Fine-tunes a classifier on a folder a class, and returns its scores over the validated folds, if there are any.

    `weights` is a file in place of ImageNet's, or "random". `crop` is the side of a window around the nucleus.
    """
    started, root = monotonic() if started is None else started, to_path(folder)
    name, kind = one_of("backbone", backbone, BackboneName), available_kind(device)
    size, wanted = _SIZES[kind] if size is None else size, None if fold is None else parse_folds(fold)
    if time is not None and steps is not None:
        raise AutosegError("Give --time or --steps, not both.")
    limits = {"size": (size, LEAST_SIZE, MOST_SIZE), "crop": (crop, 16, 4096), "folds": (folds, 2, 100)}
    for option, (value, least, most) in (limits | {"steps": (steps, 1, 10**9), "seed": (seed, 0, 10**18)}).items():
        if value is not None and not least <= value <= most:
            raise AutosegError(f"--{option} must be from {least} to {most:,}, not {value}.")
    duration = _DEFAULT_SECONDS if time is None else time
    length = Length(steps=steps) if steps else Length(seconds=parse_duration(duration))
    space = Workspace(workspace_for(root, workspace).root / "cells")
    space.check_outside(root)
    check_installed()
    from autoseg.cells.folds import Job, Start, report_on, train_fold
    from autoseg.runtime.devices import Runtime, memory_guard

    start = Start.of(name, None if weights is None else "random" if weights == "random" else to_path(weights))
    cells = read_cells(root, size, crop, binary=binary, groups=None if groups is None else to_path(groups))
    splits, why = cells.splits(folds)
    by_name = {str(number): split for number, split in enumerate(splits)}
    by_name["all"] = Split(train=tuple(cells.names), val=())
    wanted = wanted or [next(iter(by_name))]
    if missing := [key for key in wanted if key not in by_name]:
        raise AutosegError(f"There is no fold {missing[0]}, only {', '.join(by_name)}: {why}.")
    say(f"{len(cells.names)} images of {len(cells.classes)} classes, from {len(cells.slides)} slides: {why}.")
    space.tidy()
    job = Job(space, cells, by_name, name, start, crop, length, seed, Runtime.of(describe(kind)))
    with memory_guard("Give a smaller --size, or another --backbone."):
        for key in wanted:
            train_fold(job, key, started)
            started = monotonic()
    scores = report_on(job)
    say(f"Next: autoseg cells classify -i IMAGES -o classes.csv -w {shlex.quote(str(space.root.parent))}")
    return scores
