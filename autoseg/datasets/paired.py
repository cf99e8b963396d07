"""The layouts that keep images and labels apart: the Decathlon's, nnU-Net's, and images/ beside labels/."""

from collections.abc import Sequence
from pathlib import Path

from autoseg.datasets.cases import Case, Dataset, Patterns
from autoseg.datasets.channels import LABEL_WORDS, split_word
from autoseg.datasets.exports import add_export
from autoseg.datasets.folders import folders_in, labels_in, open_case_folder
from autoseg.datasets.scans import Scan, by_case, by_name, by_named_channels, name_of
from autoseg.io.formats import (
    KNOWN_FORMATS,
    files_of,
    format_of,
    list_images,
    path_of,
)

_FOLDERS = (("imagestr", "labelstr"), ("images", "labels"), ("images", "masks"))
TEST_FOLDERS = (("imagests", "labelsts"),)


def add_listed(dataset: Dataset) -> None:
    """Adds the cases that dataset.json lists."""

    def case_of(name: str | None, *files: str) -> Case:
        *images, label = (dataset.root / file.replace("\\", "/") for file in files)
        return Case(Scan(name or name_of(images[0]), tuple(images)), (label,))

    for name, files in dataset.description.dataset.items():
        if Path(name).name != name:
            dataset.problems.append(f"The case name {name} in dataset.json is not a file name. Rename it.")
        dataset.cases.append(case_of(name, *files.images, files.label))
    listed = [case_of(None, pair.image, pair.label) for pair in dataset.description.training]
    # nnU-Net v1 lists `case.nii.gz` where the files are `case_0000.nii.gz`: the folders tell those better.
    if not dataset.cases and any(case.scan.path.exists() for case in listed):
        dataset.cases = listed


def _entries(folder: Path) -> list[Path]:
    """Returns its images, and its folders that hold a case."""
    return list_images(folder) + [path for path in folders_in(folder) if files_of(path) or labels_in(path, None)]


def in_paired_folders(dataset: Dataset, names: Sequence[tuple[str, str]] = _FOLDERS) -> Dataset:
    """Returns what a pair of the dataset's folders holds, as a dataset of its own."""
    found = Dataset(dataset.root, dataset.patterns, channels=dataset.channels)
    if dataset.root.is_dir():
        add_paired(found, names)
    return found


def add_paired(dataset: Dataset, names: Sequence[tuple[str, str]] = _FOLDERS) -> None:
    """Adds a case for each label that has an image of its name."""
    folders = {folder.name.lower(): folder for folder in folders_in(dataset.root)}
    if not (pairs := [(folders[a], folders[b]) for a, b in names if a in folders and b in folders]):
        return
    image_folder, label_folder = pairs[0]
    images, labels = _entries(image_folder), _entries(label_folder)
    pattern = dataset.patterns.label
    inner = {p: tuple(labels_in(p, pattern)) for p in labels if p.is_dir() and (pattern or not files_of(p))}
    labels = [path for path in labels if inner.get(path, True)]
    whole, in_channels = by_name(images), by_case(images)
    named = by_named_channels([path for path in images if not path.is_dir()], dataset.channels or ())

    def scan_of(name: str) -> Scan | None:
        if (files := whole.get(name)) and files[0].is_dir() and (dataset.patterns.images or not files_of(files[0])):
            return open_case_folder(files[0], Patterns(dataset.patterns.images))[0]
        return Scan(name, tuple(files)) if (files := files or in_channels.get(name)) else named.get(name)

    cases, problems = [], []
    for name, label_files in by_name(labels).items():
        bare, word = split_word(name)
        scan = scan_of(name) or (scan_of(bare) if word.lower() in LABEL_WORDS else None)
        if twins := next((t for t in (label_files, whole.get(scan.name if scan else name, [])) if len(t) > 1), None):
            problems.append(f"{twins[0]} and {twins[1].name} are both case {name}. Remove one.")
        elif not scan:
            problems.append(f"{label_files[0]} has no image named {name} or {name}_0000 in {image_folder}. Add it.")
        else:
            cases.append(Case(scan, inner.get(label_files[0], (label_files[0],))))
    if (problems or not cases) and all(format_of(inner.get(path, [path])[0]) == "dicom" for path in labels):
        add_export(dataset, image_folder, label_folder)
        if dataset.cases:
            return
    dataset.has_case_folders = bool(inner or not pattern) and (
        not dataset.patterns.images or any(map(Path.is_dir, images))
    )
    dataset.cases += cases
    dataset.problems += problems
    dataset.problems += [f"{folder} holds no images: {KNOWN_FORMATS}." for folder in pairs[0] if not _entries(folder)]
    used = {place for case in cases for path in map(path_of, case.scan.sources) for place in (path, path.parent)}
    spare = [path for path in images if path not in used]
    stems = [name for name, files in by_case(spare).items() if name_of(files[0]) == f"{name}_0000"]
    stems += [name for name, scan in named.items() if scan.path in spare and len(scan.sources) > 1]
    scans = list(filter(None, map(scan_of, stems)))
    grouped = {source for scan in scans for source in scan.sources}
    dataset.unlabelled += [*scans, *filter(None, (scan_of(name_of(path)) for path in spare if path not in grouped))]
