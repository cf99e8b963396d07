"""Reading a whole dataset for its problems, fingerprint and folds."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.progress import warn
from autoseg.datasets.cases import Patterns
from autoseg.datasets.groups import read_groups
from autoseg.datasets.layouts import find_cases, unused_files
from autoseg.datasets.patients import scan_names
from autoseg.datasets.splits import Split, checked_splits, extend_splits, make_splits, read_splits
from autoseg.planners.checks import examine
from autoseg.planners.fingerprint import patients_of, take_fingerprint
from autoseg.plans.fingerprint import Fingerprint
from autoseg.storage.workspace import Workspace
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.copies import warn_of_leaks
from autoseg.workflows.own_predictions import own_predictions


class CheckedDataset(NamedTuple):
    """A dataset without problems."""

    fingerprint: Fingerprint
    splits: list[Split]
    folds_reason: str


def check_dataset(
    root: Path,
    groups: PathLike | None,
    modality: Sequence[str] | None = None,
    folds: int = 5,
    earlier_groups: Callable[[Sequence[str]], Mapping[str, str]] = lambda names: {},
    patterns: Patterns | None = None,
    earlier_splits: Sequence[Split] = (),
    space: Workspace | None = None,
) -> CheckedDataset:
    dataset = find_cases(root, patterns)
    names, problems = [case.name for case in dataset.cases], []
    if names and (unused := [str(p) for p in unused_files(dataset) if not p.parent.name.lower().endswith("sts")]):
        dataset.notes.append(f"Left out, as they are neither a case's channel nor its labels: {first_few(unused, 3)}.")
    try:
        grouped = (
            read_groups(to_path(groups), names, scan_names(dataset)) if groups and names else earlier_groups(names)
        )
    except AutosegError as error:
        grouped = {}
        problems.append(str(error))
    findings = examine(dataset)
    problems += own_predictions(dataset, findings.statistics, space)
    patients, splits_file = patients_of(dataset, findings.statistics, grouped), root / "splits_final.json"
    try:
        splits = read_splits(splits_file, patients) if splits_file.exists() else dataset.splits
        splits = splits and checked_splits(splits, patients, root)
    except AutosegError as error:
        problems.append(str(error))
    tested = {case.patient: case.name for case in dataset.held_out if case.patient}
    problems += [
        f"{root} has {case.name} for training and {tested[case.patient]}, the same patient, for testing. Move one."
        for case in dataset.cases
        if case.patient in tested
    ]
    if problems := findings.problems + problems:
        raise dataset.refusal(problems)
    assert findings.labels
    fingerprint = take_fingerprint(dataset, findings.statistics, findings.labels, patients, modality)
    if groups:
        fingerprint = fingerprint.replace(groups_file=str(to_path(groups).resolve()))
    if splits is None:
        splits, why = make_splits(patients, {case.name: case.labels for case in fingerprint.cases}, folds)
        kept = extend_splits(earlier_splits, patients) if len(earlier_splits) == len(splits) else None
        if kept and kept != splits:
            splits, why = kept, "each case stays in the fold that the workspace gave it"
        why = f"{len(splits)} folds: {why}" if splits else why
    else:
        why = f"{len(splits)} folds, from the dataset's {splits_file.name if splits_file.exists() else 'manifest'}"
    _warn_of_rare_labels(fingerprint, splits)
    warn_of_leaks(dataset, fingerprint, grouped, None)
    return CheckedDataset(fingerprint, splits, why)


def to_patterns(images: str | Sequence[str] | None, label: str | None) -> Patterns:
    return Patterns((images,) if isinstance(images, str) else tuple(images or ()), label or None)


def _warn_of_rare_labels(fingerprint: Fingerprint, splits: Sequence[Split]) -> None:
    if empty := [case.name for case in fingerprint.cases if not case.labels]:
        warn(f"Without foreground, and learnt as such: {first_few(empty)}.")
    for value in fingerprint.labels.values:
        holders = {case.patient for case in fingerprint.cases if value in case.labels}
        name = fingerprint.labels.called(value)
        if not holders:
            warn(f"No case has '{name}' ({value}): it can be neither learnt nor validated.")
        elif len(holders) == 1 and splits:
            warn(f"One patient alone has '{name}' ({value}), so it cannot be validated.")
