"""Reading a whole dataset for its problems, fingerprint and folds."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.progress import warn
from autoseg.datasets.groups import read_groups
from autoseg.datasets.layouts import find_cases
from autoseg.datasets.splits import Split, make_splits, read_splits
from autoseg.planners.checks import examine
from autoseg.planners.fingerprint import patients_of, take_fingerprint
from autoseg.plans.fingerprint import Fingerprint
from autoseg.workflows.arguments import PathLike, to_path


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
) -> CheckedDataset:
    dataset = find_cases(root)
    names, problems = [case.name for case in dataset.cases], []
    try:
        grouped = read_groups(to_path(groups), names) if groups and names else earlier_groups(names)
    except AutosegError as error:
        grouped = {}
        problems.append(str(error))
    findings = examine(dataset)
    patients, splits_file = patients_of(dataset, findings.statistics, grouped), root / "splits_final.json"
    try:
        splits = read_splits(splits_file, patients) if splits_file.exists() else None
    except AutosegError as error:
        problems.append(str(error))
    if problems := findings.problems + problems:
        raise dataset.refusal(problems)
    assert findings.labels
    fingerprint = take_fingerprint(dataset, findings.statistics, findings.labels, patients, modality)
    if splits is None:
        splits, why = make_splits(patients, {case.name: case.labels for case in fingerprint.cases}, folds)
        why = f"{len(splits)} folds: {why}" if splits else why
    else:
        why = f"{len(splits)} folds, from the dataset's {splits_file.name}"
    _warn_of_rare_labels(fingerprint, splits)
    return CheckedDataset(fingerprint, splits, why)


def _warn_of_rare_labels(fingerprint: Fingerprint, splits: Sequence[Split]) -> None:
    if empty := [case.name for case in fingerprint.cases if not case.labels]:
        warn(f"Without foreground, and learnt as such: {first_few(empty)}.")
    for value in fingerprint.labels.values:
        holders = {case.patient for case in fingerprint.cases if value in case.labels}
        name = fingerprint.labels.name_of(value)
        if not holders:
            warn(f"No case has '{name}' ({value}): it can be neither learnt nor validated.")
        elif len(holders) == 1 and splits:
            warn(f"One patient alone has '{name}' ({value}), so it cannot be validated.")
