"""All scans of a dataset, with labels or without, for training or for testing, and whose they are."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from autoseg.datasets.cases import Dataset
from autoseg.datasets.folders import folders_in
from autoseg.datasets.groups import read_groups
from autoseg.datasets.paired import TEST_FOLDERS, in_paired_folders
from autoseg.datasets.scans import Scan, name_of
from autoseg.datasets.splits import join_patients
from autoseg.io.dicom.series import Series
from autoseg.io.formats import list_images, path_of


def held_out_scans(dataset: Dataset) -> list[Scan]:
    """Returns the scans of the test set: those in imagesTs/ beside labelsTs/, or those that the layout marks."""
    unlabelled = [scan for scan in dataset.unlabelled if scan.name in dataset.unlabelled_test]
    return [*(case.scan for case in dataset.held_out), *unlabelled, *in_paired_folders(dataset, TEST_FOLDERS).scans]


def scan_names(dataset: Dataset) -> set[str]:
    """Returns the name of every scan that lies in the dataset, whether or not its layout uses that."""
    scans = (*dataset.scans, *held_out_scans(dataset))
    names, used = {scan.name for scan in scans}, {path_of(source) for scan in scans for source in scan.sources}
    for folder in folders_in(dataset.root) if dataset.root.is_dir() else ():
        if folder.name.lower() in ("images", "imagestr", "imagests"):
            names |= {name_of(path).removesuffix("_0000") for path in list_images(folder) if path not in used}
    return names


def groups_in(dataset: Dataset, groups_file: str | None, more: Sequence[Scan] = ()) -> dict[str, str]:
    """Returns the groups of the dataset's scans and of `more`, if the workspace's CSV of --groups is still there."""
    if not groups_file or not Path(groups_file).is_file():
        return {}
    others = scan_names(dataset) | {scan.name for scan in more}
    return read_groups(Path(groups_file), [case.name for case in dataset.cases], others)


def patients_in(dataset: Dataset, scans: Sequence[Scan], groups: Mapping[str, str]) -> dict[str, str]:
    """Returns the patient of the dataset's scans and of these, by the layout, DICOM's headers and the groups."""
    scans = [*dataset.scans, *scans]
    shown = {case.name: case.patient for case in (*dataset.cases, *dataset.held_out)} | dataset.unlabelled_patients
    stated = {scan.name: series.first.patient for scan in scans if isinstance(series := scan.sources[0], Series)}
    keys = ({name: key for name, key in part.items() if key} for part in (shown, stated, groups))
    return {name: patient[0] for patient in join_patients([scan.name for scan in scans], *keys) for name in patient}
