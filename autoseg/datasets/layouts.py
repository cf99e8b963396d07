"""Finding the cases of a dataset, which is read in place and never written to."""

from collections import Counter, defaultdict
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.channels import LABEL_WORDS, channel_key, split_word
from autoseg.datasets.decathlon import find_task
from autoseg.datasets.description import read_description
from autoseg.datasets.scans import Scan, by_case, by_name, by_named_channels, name_of, open_case_folder
from autoseg.io.dicom.headers import referenced_images
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.tree import read_tree
from autoseg.io.formats import KNOWN_FORMATS, files_of, format_of, list_images, path_of

__all__ = ["Case", "find_cases", "find_description", "match_layout", "open_dataset"]
_FOLDERS = (("imagestr", "labelstr"), ("images", "labels"), ("images", "masks"))


def find_description(root: Path) -> Path | None:
    return next((path for path in root.iterdir() if path.name.lower() == "dataset.json"), None)


def open_dataset(root: Path) -> Dataset:
    dataset = find_cases(root)
    if dataset.problems:
        raise dataset.refusal(dataset.problems)
    return dataset


def find_cases(root: Path) -> Dataset:
    """Returns the dataset with its problems listed, not raised."""
    if not root.exists() and root.name.lower().startswith("task") and (task := find_task(root.name)):
        raise AutosegError(f"{root} does not exist. `autoseg download {task}` fetches it from the Decathlon.")
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise AutosegError(f"{root} {cause}. Give the folder that holds imagesTr/ or images/.")
    dataset = match_layout(root)
    if not dataset.cases and not dataset.problems:
        known = "; or ".join(LAYOUTS.values())
        dataset.problems.append(f"{root} is not a dataset. It needs {known}.")
    return dataset


def match_layout(root: Path, *, dicom: bool = True) -> Dataset:
    """Returns what the first layout that fits the folder finds there. Without `dicom` no headers are read."""
    dataset = Dataset(root)
    if path := find_description(root):
        try:
            dataset.description, dataset.labels = read_description(path)
        except AutosegError as error:
            dataset.problems.append(str(error))
    dataset.channels, before = dataset.description.channels or None, len(dataset.problems)
    for add_cases in LAYOUTS:
        if not dataset.cases and len(dataset.problems) == before and (dicom or add_cases is not _add_export):
            add_cases(dataset)
    twice = [name for name, count in Counter(case.name for case in dataset.cases).items() if count > 1]
    dataset.problems += [f"{path or root} has two cases named {name}. Rename or remove one." for name in twice]
    dataset.cases = sorted({case.name: case for case in dataset.cases}.values(), key=lambda case: case.name)
    named = [case.scan.channels for case in dataset.cases if case.scan.channels]
    if named and not dataset.channels:
        counts = Counter(tuple(map(channel_key, names)) for names in named)
        dataset.channels = max(named, key=lambda names: (counts[tuple(map(channel_key, names))], len(names)))
    return dataset


def folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))


def _add_listed(dataset: Dataset) -> None:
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
    return list_images(folder) + [path for path in folders_in(folder) if files_of(path) or list_images(path)]


def _add_paired(dataset: Dataset) -> None:
    folders = {folder.name.lower(): folder for folder in folders_in(dataset.root)}
    if not (pairs := [(folders[a], folders[b]) for a, b in _FOLDERS if a in folders and b in folders]):
        return
    image_folder, label_folder = pairs[0]
    images, labels = _entries(image_folder), _entries(label_folder)
    labels = [path for path in labels if not path.is_dir() or files_of(path)]
    whole, in_channels = by_name(images), by_case(images)
    named = by_named_channels([path for path in images if not path.is_dir()], dataset.channels or ())

    def scan_of(name: str) -> Scan | None:
        if (files := whole.get(name)) and files[0].is_dir() and not files_of(files[0]):
            return open_case_folder(files[0])[0]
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
            cases.append(Case(scan, (label_files[0],)))
    if (problems or not cases) and all(format_of(path) == "dicom" for path in labels):
        _add_export(dataset, image_folder, label_folder)
        if dataset.cases:
            return
    dataset.cases += cases
    dataset.problems += problems
    dataset.problems += [f"{folder} holds no images: {KNOWN_FORMATS}." for folder in pairs[0] if not _entries(folder)]
    used = {place for case in cases for path in map(path_of, case.scan.sources) for place in (path, path.parent)}
    if labels and (spare := [path.name for path in images if path not in used]):
        dataset.notes.append(
            f"Left out, as they have no label in {label_folder}: {len(spare)} of the images ({first_few(spare)})."
        )


def _add_case_folders(dataset: Dataset) -> None:
    """Adds a case for each folder, perhaps under folders such as BraTS's HGG and LGG."""
    outer = folders_in(dataset.root)
    for folder in (*outer, *(inner for parent in outer for inner in folders_in(parent))):
        scan, labels = open_case_folder(folder)
        if len(labels) > 1:
            dataset.problems.append(f"{labels[0]} and {labels[1].name} are both labels of {folder.name}. Remove one.")
        if scan and labels:
            dataset.cases.append(Case(scan, (labels[0],)))
        elif labels:
            dataset.problems.append(f"{labels[0]} has no image beside it. Add it.")
        elif scan:
            dataset.unlabelled.append(scan)
    if dataset.cases and (spare := [scan.name for scan in dataset.unlabelled]):
        dataset.notes.append(f"Left out, as they have no file named seg: {len(spare)} folders ({first_few(spare)}).")


def _add_export(dataset: Dataset, *roots: Path) -> None:
    """Each file of labels goes with the series that it refers to, or else the only one of its frame of reference."""
    tree, labels = read_tree(*roots or [dataset.root]), defaultdict[Series, list[Path]](list)
    by_uid, by_frame = defaultdict[str, list[Series]](list), defaultdict[str, list[Series]](list)
    for volume in tree.volumes:
        by_uid[volume.first.series].append(volume)
        by_frame[volume.first.frame_of_reference].append(volume)
    for file in tree.labels:
        found = [volume for uid in file.refers_to for volume in by_uid[uid]]
        if found[1:]:  # echoes or phases
            images = Counter(referenced_images(file.path))
            counts = [sum(images[plane.uid] for plane in volume.planes) for volume in found]
            found = [volume for volume, count in zip(found, counts, strict=True) if count == max(counts)]
        if len(found := found if file.refers_to else by_frame[file.frame_of_reference]) == 1:
            labels[found[0]].append(file.path)
        else:
            named = ", ".join(file.refers_to) or "it names none"
            dataset.problems.append(
                f"{file.path} refers to {len(found)} of the dataset's volumes ({named}). "
                "Export it with the one series that it was drawn on."
            )
    dataset.cases += [Case(Scan(volume.name, (volume,)), tuple(files)) for volume, files in labels.items()]
    dataset.problems += tree.problems
    if labels and (spare := [volume.name for volume in tree.volumes if volume not in labels]):
        dataset.notes.append(f"Left out, as no labels refer to them: {len(spare)} series ({first_few(spare)}).")


# Each layout adds the cases that it finds to a dataset, and says here what it needs. The first that fits counts.
LAYOUTS = {
    _add_listed: "a dataset.json that lists its files",
    _add_paired: "the folders imagesTr/ and labelsTr/, or images/ and labels/",
    _add_case_folders: "a folder a case with its _seg file",
    _add_export: "DICOM series with their SEG or RTSTRUCT",
}
