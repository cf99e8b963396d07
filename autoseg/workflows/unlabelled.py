"""The scans that may be labelled next, and whose they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.progress import say, warn
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.channels import modality_of
from autoseg.datasets.groups import read_groups
from autoseg.datasets.inputs import Inputs, find_scans
from autoseg.datasets.paired import TEST_FOLDERS, add_paired
from autoseg.datasets.scans import Scan
from autoseg.datasets.splits import join_patients
from autoseg.io.dicom.series import Series
from autoseg.plans.plan import Plan
from autoseg.storage.contents import Contents


@dataclass(frozen=True)
class Unlabelled:
    scans: list[Scan]
    patient_of: dict[str, str]  # also of the labelled cases
    problems: list[str]


def find_unlabelled(dataset: Dataset, plan: Plan, source: Path | None, groups_file: str | None) -> Unlabelled:
    """Returns the scans of `source`, or else of the dataset, that have no labels and are of no test patient."""
    found, labelled, tested = _scans_of(dataset, plan, source), [case.scan for case in dataset.cases], _tested(dataset)
    for line in found.skipped if source else ():
        warn(f"Skipped {line}.")
    names = {scan.name for scan in (*labelled, *tested)}
    labelled_files, test_files = (
        {file.resolve() for scan in part for file in scan.files} for part in (labelled, tested)
    )
    scans, left_out, problems = {}, [], list(found.problems)
    for scan in found.scans:
        if (file := scan.files[0].resolve()) in labelled_files:
            continue
        if file in test_files:
            left_out.append(scan.name)
        elif scan.name in names or scan.name in scans:
            problems.append(f"{scan.path} has the name of another case, {scan.name}. Rename it.")
        else:
            scans[scan.name] = scan
    patient_of = _patients(dataset, [*labelled, *tested, *scans.values()], groups_file)
    test_patients = {patient_of[scan.name] for scan in tested}
    if left_out := left_out + [name for name in scans if patient_of[name] in test_patients]:
        say(f"Left out, as they or their patients are for testing: {first_few(left_out)}.")
    kept = [scan for name, scan in scans.items() if patient_of[name] not in test_patients]
    return Unlabelled(kept, patient_of, problems)


def _scans_of(dataset: Dataset, plan: Plan, source: Path | None) -> Inputs:
    """Returns the scans of `source`, or else the dataset's. Some may have labels, but none without is missing."""
    preparation = plan.preparation
    is_export = isinstance(dataset.cases[0].scan.sources[0], Series)  # of whose series only some suit the model
    if source or is_export:
        channels, pictures = preparation.channel_names, preparation.pictures
        modality, planned = modality_of(channels[0]), plan.options.images
        return find_scans(source or dataset.root, channels, modality, pictures=pictures, planned=planned)
    if not (dataset.description.training or dataset.description.dataset) or dataset.is_listed:
        return Inputs(dataset.unlabelled)
    folders = _paired(dataset)  # since dataset.json lists only what has labels
    listed = {case.name for case in dataset.cases}
    if unlisted := [case.name for case in folders.cases if case.name not in listed]:
        warn(
            f"These have labels, but dataset.json does not list them, so nothing trains on them: {first_few(unlisted)}."
        )
    return Inputs(folders.unlabelled)


def scan_key(contents: Contents, scan: Scan) -> str:
    """Returns a digest of the scan's files."""
    return contents.of([Case(scan, ())])[scan.name]


def _paired(dataset: Dataset, *names: Sequence[tuple[str, str]]) -> Dataset:
    found = Dataset(dataset.root, dataset.patterns, channels=dataset.channels)
    add_paired(found, *names)
    return found


def _tested(dataset: Dataset) -> list[Scan]:
    unlabelled = [scan for scan in dataset.unlabelled if scan.name in dataset.unlabelled_test]
    return [*(case.scan for case in dataset.held_out), *unlabelled, *_paired(dataset, TEST_FOLDERS).scans]


def _patients(dataset: Dataset, scans: Sequence[Scan], groups_file: str | None) -> dict[str, str]:
    """Returns each scan's patient, by the layout, DICOM's headers and the CSV of --groups."""
    names = list(dict.fromkeys(scan.name for scan in scans))
    shown = {case.name: case.patient for case in (*dataset.cases, *dataset.held_out)} | dataset.unlabelled_patients
    stated = {scan.name: series.first.patient for scan in scans if isinstance(series := scan.sources[0], Series)}
    groups = {}
    try:
        groups = read_groups(Path(groups_file), names) if groups_file else {}
    except AutosegError as error:
        warn(f"The patients in the CSV of --groups play no part in the ranking. {error}")
    known = set(names)
    keys = ({name: key for name, key in part.items() if key and name in known} for part in (shown, stated, groups))
    return {name: patient[0] for patient in join_patients(names, *keys) for name in patient}
