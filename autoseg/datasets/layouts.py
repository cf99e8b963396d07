"""Finding the cases of a dataset, which is read in place."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.datasets import bids, case_folders, exports, manifest, paired
from autoseg.datasets.cases import Case, Dataset, Patterns
from autoseg.datasets.channels import channel_key
from autoseg.datasets.decathlon import find_task
from autoseg.datasets.description import read_description
from autoseg.datasets.folders import is_one_map
from autoseg.datasets.scans import by_position, pick_channels
from autoseg.datasets.statements import add_annotations
from autoseg.io.dicom.series import Series
from autoseg.io.formats import (
    passed_over,
)
from autoseg.plans.plan import Plan

__all__ = ["Case", "find_cases", "find_description", "match_layout", "open_dataset", "open_planned"]

# Each layout adds the cases that it finds to a dataset, and says here what it needs. The first that fits counts.
LAYOUTS = {
    manifest.add_cases: "a manifest.csv that lists its files",
    paired.add_listed: "a dataset.json that does",
    paired.add_paired: "the folders imagesTr/ and labelsTr/, or images/ and labels/",
    bids.add_cases: "BIDS with derivatives/",
    case_folders.add_frames: "files such as a.nii.gz beside a_gt.nii.gz",
    case_folders.add_case_folders: "a folder a case with its _seg file, its segmentations/, or what --label picks",
    exports.add_export: "DICOM series with their SEG or RTSTRUCT",
}


def find_description(root: Path) -> Path | None:
    folder = root if root.is_dir() else root.parent
    return next((path for path in folder.iterdir() if path.name.lower() == "dataset.json"), None)


def open_dataset(root: Path, patterns: Patterns | None = None, channels: Sequence[str] | None = None) -> Dataset:
    dataset = find_cases(root, patterns, channels)
    if dataset.problems:
        raise dataset.refusal(dataset.problems)
    return dataset


def open_planned(plan: Plan) -> Dataset:
    """Returns a plan's dataset, with the files that were picked for it."""
    patterns = Patterns(plan.options.images, plan.options.label)
    return open_dataset(Path(str(plan.dataset)), patterns, plan.preparation.channel_names)


def find_cases(root: Path, patterns: Patterns | None = None, channels: Sequence[str] | None = None) -> Dataset:
    """Returns the dataset with its problems listed, not raised."""
    if not root.exists() and root.name.lower().startswith("task") and (task := find_task(root.name)):
        raise AutosegError(f"{root} does not exist. `autoseg download {task}` fetches it from the Decathlon.")
    if not (root.is_dir() or manifest.is_manifest(root)):
        cause = "is not a folder" if root.exists() else "does not exist"
        raise AutosegError(f"{root} {cause}. Give the dataset's folder, or a CSV file that lists its cases.")
    dataset = match_layout(root, patterns, channels)
    if not dataset.cases and not dataset.problems:
        picked = f"--label {patterns.label} picks no file in it" if patterns and patterns.label else None
        unlabelled = "None of its scans has labels, or all are for testing" if dataset.scans else None
        why = picked or unlabelled or f"It needs {'; or '.join(LAYOUTS.values())}"
        dataset.problems.append(f"{root} is not a dataset. {why}.")
    if patterns and patterns != Patterns() and dataset.cases and not dataset.has_case_folders:
        dataset.problems.append(
            f"--images and --label pick files in a case's folder, and {root} has none. Leave them out."
        )
    for scans, why in ((dataset.unlabelled, "have no label"), (dataset.held_out, "are for testing")):
        if dataset.cases and (names := [scan.name for scan in scans]):
            dataset.notes.append(f"Left out, as they {why}: {len(names)} of the scans ({first_few(names)}).")
    return dataset


def match_layout(
    root: Path,
    patterns: Patterns | None = None,
    channels: Sequence[str] | None = None,
    *,
    dicom: bool = True,
    needs_labels: bool = True,
) -> Dataset:
    """Returns what the first layout that fits finds, for a model of these `channels` if there is one.

    Without `dicom`, a tree is not searched for series. Without `needs_labels`, any folder of images is a case.
    """
    dataset = Dataset(
        root, patterns or Patterns(), channels_are_chosen=bool(patterns and patterns.images), needs_labels=needs_labels
    )
    if path := find_description(root):
        try:
            dataset.description, dataset.labels = read_description(path)
        except AutosegError as error:
            dataset.problems.append(str(error))
    declared, before = dataset.description.channels, len(dataset.problems)
    dataset.channels = tuple(declared or channels or ()) or None
    for add_cases in LAYOUTS:
        if not dataset.scans and len(dataset.problems) == before and (dicom or add_cases is not exports.add_export):
            add_cases(dataset)
    _settle_channels(dataset, tuple(channels or declared), chosen=bool(declared))
    dataset.channels_are_chosen |= bool(channels or declared)
    if is_one_map([case.labels for case in (*dataset.cases, *dataset.held_out)], picked=bool(dataset.patterns.label)):
        for cases in (dataset.cases, dataset.held_out):
            cases[:] = [replace(case, labels=(case.label,)) for case in cases]
    twice = [name for name, count in Counter(c.name for c in (*dataset.cases, *dataset.held_out)).items() if count > 1]
    dataset.problems += [f"{path or root} has two cases named {name}. Rename or remove one." for name in twice]
    dataset.cases = sorted({case.name: case for case in dataset.cases}.values(), key=lambda case: case.name)
    add_annotations(dataset)
    return dataset


def _settle_channels(dataset: Dataset, wanted: tuple[str, ...], *, chosen: bool) -> None:
    """Keeps each scan's files that are channels, and names the dataset's channels after most cases' files."""
    if dataset.channels_are_chosen:
        scans = [by_position(scan, wanted) for scan in dataset.scans]
        scans = pick_channels(scans, wanted, chosen=True) if wanted else scans
    else:
        scans = pick_channels(dataset.scans, wanted, chosen=chosen)
    picked = dict(zip(dataset.scans, scans, strict=True))
    for cases in (dataset.cases, dataset.held_out):
        cases[:] = [replace(case, scan=picked[case.scan]) for case in cases]
    dataset.unlabelled = [picked[scan] for scan in dataset.unlabelled]
    if not dataset.channels and (named := [case.scan.channels for case in dataset.cases if case.scan.channels]):
        counts = Counter(tuple(map(channel_key, names)) for names in named)
        dataset.channels = max(named, key=lambda names: (counts[tuple(map(channel_key, names))], len(names)))


def unused_files(dataset: Dataset) -> list[Path]:
    """Returns the files under a dataset's folder that look like scans or labels, and are part of no scan or case."""
    cases = (*dataset.cases, *dataset.held_out)
    if any(isinstance(case.scan.sources[0], Series) for case in cases):
        return passed_over(dataset.root, {case.label for case in cases}, dicom=False)
    used = {*(file for scan in dataset.scans for file in scan.files), *(file for case in cases for file in case.files)}
    return passed_over(dataset.root, used) if dataset.root.is_dir() else []
