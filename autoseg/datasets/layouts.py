"""Finding the cases of a dataset, which is read in place and never written to."""

from dataclasses import dataclass
from pathlib import Path

from autoseg.datasets.description import Description, read_description
from autoseg.datasets.labels import Labels
from autoseg.datasets.scans import Scan, by_case, by_name, name_of
from autoseg.errors import AutosegError, first_few, several
from autoseg.images.formats import KNOWN_FORMATS, list_images
from autoseg.reports.progress import say

_FOLDERS = (("imagestr", "labelstr"), ("images", "labels"), ("images", "masks"))


@dataclass(frozen=True)
class Case:
    scan: Scan
    label: Path

    @property
    def name(self) -> str:
        return self.scan.name


@dataclass(frozen=True)
class Dataset:
    """`channels` and `labels` are what dataset.json declares, if it does."""

    root: Path
    cases: tuple[Case, ...]
    channels: tuple[str, ...] | None
    labels: Labels | None


def find_description(root: Path) -> Path | None:
    return next((path for path in root.iterdir() if path.name.lower() == "dataset.json"), None)


def open_dataset(root: Path) -> Dataset:
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise AutosegError(f"{root} {cause}. Give the folder that holds imagesTr/ or images/.")
    path = find_description(root)
    description, labels = read_description(path) if path else (Description.model_validate({}), None)
    cases = _listed_cases(root, description) or _paired_cases(root)
    names = [case.name for case in cases]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise AutosegError(f"{path} lists two cases named {twice}. Rename or remove one.")
    return Dataset(root, tuple(sorted(cases, key=lambda c: c.name)), description.channels or None, labels)


def _listed_cases(root: Path, description: Description) -> list[Case]:
    def resolve(text: str) -> Path:
        return root / text.replace("\\", "/")

    cases = [
        Case(Scan(name, tuple(map(resolve, files.images))), resolve(files.label))
        for name, files in description.dataset.items()
    ]
    if wrong := [case.name for case in cases if Path(case.name).name != case.name]:
        raise AutosegError(f"The case name {wrong[0]} in {root / 'dataset.json'} is not a file name.")
    listed = [
        Case(Scan(name_of(resolve(pair.image)), (resolve(pair.image),)), resolve(pair.label))
        for pair in description.training
    ]
    # nnU-Net v1 lists `case.nii.gz` where the files are `case_0000.nii.gz`: the folders tell those better.
    return cases or (listed if any(case.scan.files[0].exists() for case in listed) else [])


def _paired_cases(root: Path) -> list[Case]:
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    pair = next(((folders[a], folders[b]) for a, b in _FOLDERS if a in folders and b in folders), None)
    if pair is None:
        raise AutosegError(
            f"{root} is not a dataset. It needs the folders imagesTr/ and labelsTr/, or images/ and labels/."
        )
    images, labels = map(list_images, pair)
    for folder, files in zip(pair, (images, labels), strict=True):
        if not files:
            raise AutosegError(f"{folder} holds no images: {KNOWN_FORMATS}.")
    whole, in_channels = by_name(images), by_case(images)
    cases, problems = [], []
    for name, label_files in by_name(labels).items():
        files = whole.get(name) or in_channels.get(name, [])
        if twins := next((t for t in (label_files, whole.get(name, [])) if len(t) > 1), None):
            problems.append(f"{twins[0]} and {twins[1].name} are both case {name}. Remove one.")
        elif not files:
            problems.append(f"{label_files[0]} has no image named {name} or {name}_0000 in {pair[0]}.")
        else:
            cases.append(Case(Scan(name, tuple(files)), label_files[0]))
    if problems:
        raise several(f"The images and labels of {root} do not pair up:", problems)
    if spare := sorted(set(images) - {path for case in cases for path in case.scan.files}):
        shown = first_few([path.name for path in spare])
        say(f"Left out, as they have no label in {pair[1]}: {len(spare)} of the images ({shown}).")
    return cases
