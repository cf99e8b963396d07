"""The scans that may be labelled next, and whose they are."""

from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import first_few
from autoseg.core.progress import warn
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.channels import modality_of
from autoseg.datasets.inputs import Inputs, find_scans
from autoseg.datasets.paired import in_paired_folders
from autoseg.datasets.patients import groups_in, held_out_scans, patients_in
from autoseg.datasets.scans import Scan
from autoseg.io.dicom.series import Series
from autoseg.plans.plan import Plan
from autoseg.storage.contents import Contents


@dataclass(frozen=True)
class Unlabelled:
    scans: list[Scan]
    patient_of: dict[str, str]  # also of the labelled cases
    problems: list[str]
    tested: list[Scan]  # the test set, and the dataset's other scans of its patients
    left_out: list[str]  # the names of those that were found, and are of a test patient


def find_unlabelled(dataset: Dataset, plan: Plan, source: Path | None, groups_file: str | None) -> Unlabelled:
    """Returns the scans of `source`, or else of the dataset, that have no labels and are of no test patient."""
    found, labelled, tested = (
        _scans_of(dataset, plan, source),
        [case.scan for case in dataset.cases],
        held_out_scans(dataset),
    )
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
    patient_of = patients_in(dataset, [*tested, *scans.values()], groups_in(dataset, groups_file, found.scans))
    test_patients = {patient_of[scan.name] for scan in tested}
    left_out += [name for name in scans if patient_of[name] in test_patients]
    tested += [scan for scan in dataset.unlabelled if patient_of[scan.name] in test_patients and scan not in tested]
    kept = [scan for name, scan in scans.items() if patient_of[name] not in test_patients]
    return Unlabelled(kept, patient_of, problems, tested, left_out)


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
    folders = in_paired_folders(dataset)  # since dataset.json lists only what has labels
    listed = {case.name for case in dataset.cases}
    if unlisted := [case.name for case in folders.cases if case.name not in listed]:
        warn(
            f"These have labels, but dataset.json does not list them, so nothing trains on them: {first_few(unlisted)}."
        )
    return Inputs(folders.unlabelled)


def scan_key(contents: Contents, scan: Scan) -> str:
    """Returns a digest of the scan's files."""
    return contents.of([Case(scan, ())])[scan.name]
