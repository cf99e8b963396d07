"""`autoseg plan`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from autoseg.core.errors import AutosegError
from autoseg.core.progress import say
from autoseg.planners.planner import make_plan
from autoseg.plans.configuration import Level, Loss
from autoseg.plans.plan import Options, Plan
from autoseg.plans.preparation import Mask
from autoseg.workflows.arguments import PathLike, one_of, to_path
from autoseg.workflows.planning import (
    publish,
    survey,
    workspace_for,
)


def plan(
    dataset: PathLike | None = None,
    *,
    workspace: PathLike | None = None,
    time: str | float | None = None,
    device: str = "auto",
    gpu_memory: str | float | None = None,
    preset: str = "auto",
    network: str | None = None,
    folds: int = 5,
    groups: PathLike | None = None,
    modality: str | Sequence[str] | None = None,
    init: PathLike | None = None,
    loss: str | None = None,
    cycles: int | None = None,
    early_stopping: bool = False,
    skeleton: bool = True,
    compartments: str | float | None = None,
    bias_correction: bool = False,
    slab_correction: bool = False,
    mask: str | None = None,
    from_fingerprint: PathLike | None = None,
) -> Plan:
    """Reads the dataset, decides how to train on it, and writes the plan and folds into the workspace.

    `time` is the wall clock of one fold, in seconds or as text such as "10m". The workspace is
    `runs/<dataset name>` unless one is given. With `init`, the plan keeps that model's network and fine-tunes it.
    """
    if (given := dataset or from_fingerprint) is None or (dataset and from_fingerprint):
        raise AutosegError("Give a dataset's folder, or --from-fingerprint, but not both.")
    if cycles is not None and cycles < 1:
        raise AutosegError(f"--cycles must be 1 or more, not {cycles}.")
    options = Options(
        loss=None if loss is None else one_of("loss", loss, Loss),
        cycles=cycles,
        early_stopping=early_stopping,
        skeleton=skeleton,
        compartments=None if compartments is None else _parse_level(str(compartments)),
        slab_correction=slab_correction,
        bias_correction=bias_correction,
        mask=None if mask is None else one_of("mask", mask, Mask),
    )
    pretrained = None
    if init is not None:
        if network is not None:
            raise AutosegError("--init brings its own network. Leave out --network.")
        from autoseg.workflows.pretrained import describe_pretrained, open_pretrained, store_pretrained  # with torch

        pretrained = open_pretrained(to_path(init), workspace_for(to_path(given), workspace))
    found = survey(
        to_path(given),
        is_dataset=bool(dataset),
        workspace=workspace,
        time=time,
        device=device,
        gpu_memory=gpu_memory,
        preset=preset,
        network=network,
        folds=folds,
        groups=groups,
        modality=modality,
    )
    result = make_plan(
        found.fingerprint,
        replace(found.request, init=describe_pretrained(pretrained) if pretrained else None, options=options),
    )
    if pretrained:
        store_pretrained(found.space, pretrained)
    publish(found, result)
    if result.dataset:
        say(f"Next: autoseg train --fold {0 if found.splits else 'all'}{found.space.option}")
    return result


def _parse_level(text: str) -> Level:
    if text.strip().lower() == "auto":
        return "auto"
    with contextlib.suppress(ValueError):
        if 0 < (share := float(text.rstrip("% ")) / (100 if "%" in text else 1)) < 1:
            return share
    raise AutosegError(f"'{text}' is no level. Give a share of the scan's height, such as 0.4 or 40%, or `auto`.")
