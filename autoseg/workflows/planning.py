"""Surveying a dataset for the planner, and writing the plan into its workspace."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from autoseg.core.errors import AutosegError
from autoseg.core.files import encode_json, read_json, write_bytes
from autoseg.core.progress import say, warn
from autoseg.core.units import format_bytes, parse_duration, parse_gigabytes
from autoseg.datasets.cases import Patterns
from autoseg.datasets.manifest import is_manifest
from autoseg.datasets.splits import Split, validated_share
from autoseg.planners.nnunet_fingerprint import read_nnunet_fingerprint
from autoseg.planners.planner import Request
from autoseg.plans.budget import Budget
from autoseg.plans.configuration import Level, Loss
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.network import NetworkName
from autoseg.plans.plan import Options, Plan, Preset
from autoseg.plans.preparation import Mask
from autoseg.reports.tables import print_plan
from autoseg.runtime.machine import describe, device_kind
from autoseg.storage.workspace import RUNS, Workspace
from autoseg.workflows.arguments import PathLike, one_of, to_path
from autoseg.workflows.checking import check_dataset, to_patterns


@dataclass(frozen=True)
class Survey:
    """All that a plan is made from, and where it goes."""

    space: Workspace
    fingerprint: Fingerprint
    splits: list[Split]
    request: Request


def _name_of(source: Path) -> str:
    if is_manifest(source):
        return source.resolve().parent.name if source.stem.lower() == "manifest" else source.stem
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
    **options: Any,
) -> Survey:
    """Reads a dataset, or nnU-Net's fingerprint of one. `options` are the fields of `Options`, as users type them."""
    parsed = _parse_options(**options)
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
        earlier, patterns = partial(_earlier_groups, space), Patterns(parsed.images, parsed.label)
        groups = groups or _earlier_groups_file(space)
        checked = check_dataset(source, groups, modalities, folds, earlier, patterns, _earlier_splits(space), space)
        fingerprint, splits, why = checked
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
        options=parsed,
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


def _check_same_dataset(space: Workspace, source: Path) -> None:
    """Two datasets of one name must not share a workspace by accident. One that has moved keeps its own."""
    try:
        other = space.plan().dataset
    except AutosegError:
        return
    if other and Path(other).exists() and not Path(other).samefile(source):
        raise AutosegError(f"{space.root} is the workspace of {other}. Name a workspace for {source} with -w.")


def _earlier_groups_file(space: Workspace) -> str | None:
    """Returns the --groups of the last plan, if the file is still there, since it may place new cases too."""
    with contextlib.suppress(AutosegError):
        if (path := space.fingerprint().groups_file) and Path(path).is_file():
            say(f"Keeping together the patients in {path}, as the last plan did. --groups replaces them.")
            return path
    return None


def _earlier_groups(space: Workspace, names: Sequence[str]) -> dict[str, str]:
    """Planning again without --groups must not split the patients that the workspace already knows."""
    try:
        patients = [patient for patient in space.fingerprint().patients if len(patient) > 1]
    except AutosegError:
        if space.fingerprint_file.exists():
            warn(f"{space.fingerprint_file} cannot be read. If it had patient groups, give --groups again.")
        return {}
    if groups := {name: patient[0] for patient in patients for name in patient if name in names}:
        say(f"Keeping together the patients that {space.root} already knows. --groups replaces them.")
    return groups


def _earlier_splits(space: Workspace) -> list[Split]:
    """Returns the workspace's folds, so that a new case does not move the others and outdate what is trained."""
    with contextlib.suppress(AutosegError):
        return read_json(space.splits_file, list[Split])
    return []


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
        warn(f"The cache needs {format_bytes(needed)}, but only {format_bytes(free)} is free. Free some, or use -w.")
    say(f"Wrote {space.plan_file}. The cache will take {format_bytes(needed)} of {format_bytes(free)} free.")


def _parse_options(**options: Any) -> Options:
    if (cycles := options.get("cycles")) is not None and cycles < 1:
        raise AutosegError(f"--cycles must be 1 or more, not {cycles}.")
    given = {name: value for name, value in options.items() if value is not None}
    given |= {name: one_of(name, given[name], kind) for name, kind in (("loss", Loss), ("mask", Mask)) if name in given}
    if "compartments" in given:
        given["compartments"] = _parse_level(str(given["compartments"]))
    return Options(**given | asdict(to_patterns(given.get("images"), given.get("label"))))


def _parse_level(text: str) -> Level:
    if text.strip().lower() == "auto":
        return "auto"
    with contextlib.suppress(ValueError):
        if 0 < (share := float(text.rstrip("% ")) / (100 if "%" in text else 1)) < 1:
            return share
    raise AutosegError(f"'{text}' is no level. Give a share of the scan's height, such as 0.4 or 40%, or `auto`.")
