"""A workspace together with its dataset: what `train` and `select` start from."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import write_json
from autoseg.core.progress import say, warn
from autoseg.core.units import counted
from autoseg.datasets.layouts import Case, Dataset, open_planned
from autoseg.datasets.patients import groups_in
from autoseg.datasets.splits import Split, extend_splits, join_patients, read_splits
from autoseg.planners.checks import examine
from autoseg.planners.fingerprint import patients_of, take_fingerprint
from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.labels import Labels
from autoseg.plans.model import TrainingSpec
from autoseg.plans.plan import Length, Plan
from autoseg.storage.contents import Contents
from autoseg.storage.runs import continue_command
from autoseg.storage.validity import Validity, redeclared_channels, same_labels, with_current_patients
from autoseg.storage.workspace import Workspace
from autoseg.workflows.copies import warn_of_leaks
from autoseg.workflows.own_predictions import own_predictions


@dataclass(frozen=True)
class Project:
    space: Workspace
    plan: Plan
    fingerprint: Fingerprint
    cases: dict[str, Case]
    splits: list[Split]
    dataset: Dataset

    def split(self, fold: str) -> Split:
        if fold == "all":
            return Split(train=tuple(self.cases), val=())
        if not self.splits:
            raise AutosegError(
                f"There are too few cases or patients for folds ({len(self.cases)} cases). Use --fold all."
            )
        if int(fold) >= len(self.splits):
            raise AutosegError(f"There is no fold {fold}: the folds are 0 to {len(self.splits) - 1}, and `all`.")
        return self.splits[int(fold)]

    def spec(self, configuration: Configuration, length: Length) -> TrainingSpec:
        """Returns the plan's spec of a configuration, as yet without a seed and data."""
        planned = {"labels": self.plan.labels, "preparation": self.plan.preparation, "seed": 0, "data": ""}
        return TrainingSpec.model_validate(planned | {"configuration": configuration, "length": length})

    def keys(self, split: Split) -> dict[str, str]:
        """Returns the digests of a fold's cases."""
        return Contents(self.space.cache).of(self.cases[name] for name in (*split.train, *split.val))


def open_project(space: Workspace, update: Literal["changed", "new"] | None = None) -> Project:
    """Opens a workspace with its dataset, and refuses one whose labels or channels are no longer the planned ones.

    With `update`, a dataset whose files have changed is checked and measured again, and with "new" its new cases
    join the folds too. The caller then holds the plan's lock.
    """
    plan, fingerprint = space.plan(), space.fingerprint()
    space.tidy()
    dataset = open_dataset_of(space)
    _check_meaning(space, fingerprint, dataset.labels, dataset)
    _check_patients(space, fingerprint, dataset)
    cases = {case.name: case for case in dataset.cases}
    if update != "new":
        if gone := [case.name for case in fingerprint.cases if case.name not in cases]:
            raise _outgrown(space, f"The case {gone[0]} is no longer in {plan.dataset}.")
        if added := len(cases) - len(fingerprint.cases):
            newer = f"{plan.dataset} has {counted(added, 'case')} newer than the plan, which no fold uses."
            command = None if update else continue_command(Validity(space, dataset))
            warn(f"{newer} To train on, run `{command}`." if command else str(_outgrown(space, newer)))
        cases = {case.name: cases[case.name] for case in fingerprint.cases}
    project = Project(space, plan, fingerprint, cases, read_splits(space.splits_file, fingerprint.patients), dataset)
    planned = {case.name: case.record and case.record.files for case in fingerprint.cases}
    return _updated(project) if update and Contents(space.cache).of(cases.values()) != planned else project


def open_dataset_of(space: Workspace) -> Dataset:
    """Returns the workspace's dataset as it is now."""
    if (plan := space.plan()).dataset is None:
        raise AutosegError(f"{space.plan_file} was made from a fingerprint alone. Run `autoseg plan DATASET`.")
    if not Path(plan.dataset).exists():
        raise _outgrown(space, f"The dataset is no longer at {plan.dataset}.")
    return open_planned(plan)


def _outgrown(space: Workspace, cause: str) -> AutosegError:
    return AutosegError(f"{cause} Run `autoseg plan DATASET{space.option}` again: trained folds are kept.")


def _check_meaning(space: Workspace, planned: Fingerprint, labels: Labels | None, dataset: Dataset) -> None:
    if labels and not same_labels(labels, planned.labels):
        raise _outgrown(space, "The dataset's labels have other names, values or regions than when it was planned.")
    if channels := redeclared_channels(planned, dataset):
        raise _outgrown(space, f"The dataset's channels are now {', '.join(channels)}, which is not as planned.")


def _check_patients(space: Workspace, planned: Fingerprint, dataset: Dataset) -> None:
    try:
        patients = with_current_patients(planned, dataset).patients
    except AutosegError as error:
        raise _outgrown(space, str(error)) from error
    if joined := sorted(set(patients) - set(planned.patients)):
        raise _outgrown(space, f"These cases are now one patient, which is not as planned: {first_few(joined[0])}.")


def _updated(project: Project) -> Project:
    """Checks and measures the cases as `plan` does, and stores that. The plan's decisions stay."""
    space, old = project.space, project.fingerprint
    say("Checking the dataset again, as its files are not known to be those that were planned.")
    dataset = replace(project.dataset, cases=list(project.cases.values()))
    findings = examine(dataset)
    if (problems := findings.problems + own_predictions(dataset, findings.statistics, space)) or not findings.labels:
        raise dataset.refusal(problems)
    _check_meaning(space, old, findings.labels, dataset)
    groups = {name: patient[0] for patient in old.patients for name in patient if name in project.cases}
    stated = {}
    if old.groups_file and project.cases.keys() - old.patient_of.keys():
        if not Path(old.groups_file).is_file():
            raise _outgrown(space, f"{old.groups_file} has gone, and the new cases need their patients from --groups.")
        joined = join_patients(list(project.cases), groups, stated := groups_in(dataset, old.groups_file))
        groups = {name: patient[0] for patient in joined for name in patient}
    patients = patients_of(dataset, findings.statistics, groups)
    new = take_fingerprint(dataset, findings.statistics, findings.labels, patients, None)
    if len(new.channels) != len(old.channels) or new.pictures != old.pictures:
        raise _outgrown(space, "The scans have other channels than when they were planned.")
    new = new.replace(channels=old.channels, groups_file=old.groups_file)
    patient_of, splits = new.patient_of, project.splits
    for number, split in enumerate(splits):
        trained = {patient_of[name]: name for name in split.train if name in patient_of}
        if leak := next((name for name in split.val if patient_of.get(name) in trained), None):
            twins = f"{leak} and {trained[patient_of[leak]]} are now the same patient or scan"
            raise _outgrown(space, f"{twins}, and fold {number} would validate on one and train on the other.")
    if splits and patient_of.keys() != old.patient_of.keys():
        if not (extended := extend_splits(_with_stated(splits, dataset, old.patient_of), patients)):
            raise _outgrown(space, "The new cases cannot join the folds as they are.")
        write_json(space.splits_file, splits := extended)
    write_json(space.fingerprint_file, new)
    warn_of_leaks(dataset, new, stated, space.cache)
    return replace(project, fingerprint=new, splits=splits)


def _with_stated(splits: list[Split], dataset: Dataset, planned: Collection[str]) -> list[Split]:
    """Returns the folds with the new cases on the sides that a manifest states for them."""
    if not dataset.splits or len(dataset.splits) != len(splits):
        return splits
    return [
        Split(**{side: (*names, *(n for n in getattr(stated, side) if n not in planned)) for side, names in split})
        for split, stated in zip(splits, dataset.splits, strict=True)
    ]
