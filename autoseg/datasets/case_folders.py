"""The layouts with a folder for each case or patient: BraTS, KiTS, TotalSegmentator and ACDC."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.channels import LABEL_WORDS, split_word
from autoseg.datasets.folders import folders_in, open_case_folder, volumes_in
from autoseg.datasets.scans import Scan, name_of
from autoseg.datasets.tables import read_tables
from autoseg.io.formats import OrganFile, path_of

_FRAME = re.compile(r".+_frame[0-9]+")
_BRATS_VISIT = re.compile(r"(BraTS-[A-Z]+-[0-9]+)-[0-9]{3}")


def add_frames(dataset: Dataset) -> None:
    """Adds a case for each `X` beside its `X_gt`, where a folder holds several. That folder is their patient."""
    if dataset.patterns.images or dataset.patterns.label:
        return
    folders = [dataset.root, *itertools.chain(*_folders_by_depth(dataset.root))]
    frames = {folder: found for folder in folders if (found := _frames(folder))}
    counts = (sum(bool(gt or _FRAME.fullmatch(name_of(image))) for image, gt in found) for found in frames.values())
    if max(counts, default=0) < 2:
        return
    for folder, found in frames.items():
        patient = None if folder == dataset.root and not _FRAME.fullmatch(name_of(found[0][0])) else name_of(folder)
        is_test = any(part.lower() in ("test", "testing") for part in folder.relative_to(dataset.root).parts)
        for image, label in found:
            name = name_of(image)
            scan = Scan(name if folder == dataset.root or str(patient) in name else f"{patient}_{name}", (image,))
            if label:
                (dataset.held_out if is_test else dataset.cases).append(Case(scan, (label,), patient))
            else:
                dataset.add_unlabelled(scan, patient, is_test=is_test)


def _frames(folder: Path) -> list[tuple[Path, Path | None]]:
    """Returns a folder's images with the labels named after them, unless its labels are named otherwise.

    Beside ACDC's frames, the film that they are taken from is no case.
    """
    files = {name_of(path): path for path in volumes_in(folder)}
    words = {name: word for name in files if (word := (split_word(name)[1] or name).lower()) in LABEL_WORDS}
    best = min(words.values(), key=LABEL_WORDS.index, default=None)
    labels = {split_word(name)[0]: files[name] for name, word in words.items() if word == best}
    images = [name for name in files if name not in words]
    frames = [name for name in images if _FRAME.fullmatch(name)]
    is_acdc = frames and all(name in frames or name.endswith("_4d") for name in images)
    if not (labels or is_acdc) or not labels.keys() <= {*images}:
        return []
    return [(files[name], labels.get(name)) for name in images if not is_acdc or name in frames]


def _folders_by_depth(root: Path) -> Iterator[list[Path]]:
    """Yields the folders one, two and three levels down."""
    folders = [root]
    for _ in range(3):
        yield (folders := [inner for outer in folders for inner in folders_in(outer)])


def add_case_folders(dataset: Dataset) -> None:
    """Adds a case for each folder, perhaps under folders such as BraTS's HGG and LGG, or a patient's."""
    cases: dict[Path, Case] = {}
    unlabelled: dict[Path, Scan] = {}
    for depth, folders in enumerate(_folders_by_depth(dataset.root), 1):
        for folder in folders if depth < 3 or not cases else ():
            scan, labels = open_case_folder(folder, dataset.patterns)
            is_part = any(parent in cases or parent in unlabelled for parent in folder.parents)
            if len(plain := [label for label in labels if isinstance(label, Path)]) > 1:
                dataset.problems.append(
                    f"{plain[0]} and {plain[1].name} are both labels of {folder.name}. Remove one, or give --label: "
                    "a pattern that picks one of them, or that picks all if each holds one organ."
                )
            if scan and labels:
                cases[folder] = Case(scan, tuple(plain[:1] or labels))
            elif labels and not is_part:
                dataset.problems.append(f"{path_of(labels[0])} has no image beside it. Add it.")
            elif scan and not is_part:
                unlabelled[folder] = scan
    dataset.has_case_folders, tested = bool(cases), _test_cases(dataset.root / "meta.csv") if cases else set()
    names = _names([*cases, *unlabelled], dataset.root)
    for folder, case in cases.items():
        patient = _patient(folder, dataset.root, shared_name=names[folder] != case.name)
        group = dataset.held_out if folder.name in tested and isinstance(case.labels[0], OrganFile) else dataset.cases
        group.append(Case(replace(case.scan, name=names[folder]), case.labels, patient))
    if cases or dataset.patterns.images or not dataset.needs_labels:
        for folder, scan in unlabelled.items():
            patient = _patient(folder, dataset.root, shared_name=names[folder] != scan.name)
            dataset.add_unlabelled(replace(scan, name=names[folder]), patient, is_test=folder.name in tested)


def _test_cases(path: Path) -> set[str]:
    """Returns the cases that TotalSegmentator's meta.csv keeps for testing."""
    with contextlib.suppress(AutosegError):
        for headings, *rows in read_tables(path):
            if {"image_id", "split"} <= {*headings}:
                return {row[headings.index("image_id")] for row in rows if row[headings.index("split")] == "test"}
    return set()


def _names(folders: Sequence[Path], root: Path) -> dict[Path, str]:
    """Returns the cases' names. `baseline` is no name if every patient has one: `patient1_baseline` is."""
    counts = Counter(map(name_of, folders))
    shared = any(count > 1 and not re.search(r"[0-9]{3}", name) for name, count in counts.items())
    return {
        folder: "_".join(name_of(Path(part)) for part in folder.relative_to(root).parts) if shared else name_of(folder)
        for folder in folders
    }


def _patient(folder: Path, root: Path, *, shared_name: bool) -> str | None:
    if visit := _BRATS_VISIT.fullmatch(folder.name):
        return visit[1]
    parent = folder.parent
    is_patients = shared_name or folder.name.startswith(parent.name) or re.match(r"(?i)(pat|sub)\D*\d", parent.name)
    return str(parent.relative_to(root)) if parent != root and is_patients else None
