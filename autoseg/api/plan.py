"""`autoseg plan`."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autoseg.api.arguments import PathLike, one_of, to_path
from autoseg.api.check import check_dataset
from autoseg.core.errors import AutosegError
from autoseg.core.files import encode_json, write_bytes
from autoseg.core.progress import say
from autoseg.core.units import format_bytes, parse_duration, parse_gigabytes
from autoseg.datasets.splits import Split
from autoseg.planners.nnunet_fingerprint import read_nnunet_fingerprint
from autoseg.planners.planner import Request, make_plan
from autoseg.plans.budget import Budget
from autoseg.plans.configuration import Level, Loss, NetworkName
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.plan import Options, Plan, Preset
from autoseg.plans.preparation import Mask
from autoseg.reports.tables import print_plan
from autoseg.runtime.machine import describe, device_kind
from autoseg.storage.workspace import RUNS, Workspace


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
    donor = None
    if init is not None:
        if network is not None:
            raise AutosegError("--init brings its own network. Leave out --network.")
        from autoseg.api.donors import describe_donor, keep_donor, open_donor  # with torch

        donor = open_donor(to_path(init), workspace_for(to_path(given), workspace))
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
        found.fingerprint, replace(found.request, init=describe_donor(donor) if donor else None, options=options)
    )
    if donor:
        keep_donor(found.space, donor)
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


@dataclass(frozen=True)
class Survey:
    """All that a plan is made from, and where it goes."""

    space: Workspace
    fingerprint: Fingerprint
    splits: list[Split]
    request: Request


def _name_of(source: Path) -> str:
    return source.resolve().name if source.name in ("", "..") else source.name


def workspace_for(source: Path, workspace: PathLike | None) -> Workspace:
    return Workspace(RUNS / _name_of(source) if workspace is None else to_path(workspace))


def survey(
    source: Path,
    *,
    is_dataset: bool = True,
    workspace: PathLike | None,
    time: str | float | None = None,
    device: str,
    gpu_memory: str | float | None,
    preset: str,
    network: str | None,
    folds: int = 5,
    groups: PathLike | None,
    modality: str | Sequence[str] | None,
) -> Survey:
    if folds < 2:
        raise AutosegError(f"--folds must be 2 or more, not {folds}. To train on every case, use `train --fold all`.")
    seconds = None if time is None else parse_duration(time)
    memory_gb = None if gpu_memory is None else parse_gigabytes(gpu_memory)
    preset_name = one_of("preset", preset, Preset)
    network_name = None if network is None else one_of("network", network, NetworkName)
    kind = device_kind("cuda" if memory_gb and device == "auto" and device_kind("auto") == "cpu" else device)
    space = workspace_for(source, workspace)

    if is_dataset:
        space.check_outside(source)
        if workspace is None and source.exists():
            _check_same_dataset(space, source)
        modalities = [part.strip() for part in modality.split(",")] if isinstance(modality, str) else modality
        sound = check_dataset(source, groups, modalities, folds, lambda names: _earlier_groups(space, names))
        fingerprint, splits, why = sound.fingerprint, sound.splits, sound.folds_reason
    else:
        fingerprint, splits, why = read_nnunet_fingerprint(source), [], "a fingerprint names no cases"

    request = Request(
        name=_name_of(source),
        dataset=str(source.resolve()) if is_dataset else None,
        preset=preset_name,
        network=network_name,
        budget=Budget(device=describe(kind), seconds=seconds, memory_gb=memory_gb),
        validated=validated_share(splits) if is_dataset else 1 / folds,
        folds_reason=why,
    )
    return Survey(space, fingerprint, splits, request)


def publish(found: Survey, result: Plan) -> None:
    """Writes the plan and its folds into the workspace, and prints it."""
    space, fingerprint, splits = found.space, found.fingerprint, found.splits
    space.tidy()
    with space.lock("plan", wait=True):
        _replace(space, space.fingerprint_file, fingerprint, lambda: bool(space.fingerprint()))
        _replace(space, space.splits_file, splits, lambda: False)
        _replace(space, space.plan_file, result, lambda: not space.plan().edited)
    print_plan(result)
    _report(space, result)


def validated_share(splits: Sequence[Split]) -> float:
    return max((len(split.val) / (len(split.val) + len(split.train)) for split in splits), default=0.0)


def _check_same_dataset(space: Workspace, source: Path) -> None:
    """Two datasets of one name must not share a workspace by accident. One that has moved keeps its own."""
    try:
        other = space.plan().dataset
    except AutosegError:
        return
    if other and Path(other).exists() and not Path(other).samefile(source):
        raise AutosegError(f"{space.root} is the workspace of {other}. Name a workspace for {source} with -w.")


def _earlier_groups(space: Workspace, names: Sequence[str]) -> dict[str, str]:
    """Planning again without --groups must not split the patients that the workspace already knows."""
    try:
        patients = [patient for patient in space.fingerprint().patients if len(patient) > 1]
    except AutosegError:
        if space.fingerprint_file.exists():
            say(f"{space.fingerprint_file} cannot be read. If it had patient groups, give --groups again.")
        return {}
    if groups := {name: patient[0] for patient in patients for name in patient if name in names}:
        say(f"Keeping together the patients that {space.root} already knows. --groups replaces them.")
    return groups


def _replace(space: Workspace, path: Path, value: Any, untouched: Callable[[], bool]) -> None:
    """Writes the file. One that differs is set aside first, unless it is known to hold no work of the user's."""
    content = encode_json(value)
    disposable = not path.exists() or path.read_bytes() == content
    with contextlib.suppress(AutosegError):
        disposable = disposable or untouched()
    if not disposable:
        space.set_aside(path, "is replaced")
    write_bytes(path, content)


def _report(space: Workspace, result: Plan) -> None:
    if result.dataset is None:
        say(f"Wrote {space.plan_file}. To train, plan from the dataset itself.")
        return
    stages = result.stages(result.default)
    needed, free = sum(result.forecasts[name].cache_bytes for name in stages), shutil.disk_usage(space.root).free
    if needed > free:
        say(
            f"The cache needs {format_bytes(needed)}, but the disk has {format_bytes(free)} free. Free some, or use -w."
        )
    say(f"Wrote {space.plan_file}. The cache will take {format_bytes(needed)} of {format_bytes(free)} free.")
