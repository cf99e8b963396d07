"""Where the masks of some scans go."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from autoseg.core.errors import AutosegError
from autoseg.datasets.cases import Dataset, Patterns
from autoseg.datasets.folders import open_case_folder
from autoseg.datasets.layouts import find_cases, match_layout
from autoseg.datasets.manifest import is_manifest
from autoseg.datasets.scans import Scan
from autoseg.io.dicom.series import Series
from autoseg.io.formats import DICOM_SUFFIXES, LabelFile, format_of, list_images, mask_suffix, path_of, suffix_of
from autoseg.plans.plan import Plan
from autoseg.storage.outputs import Output

Format = Literal["nifti", "dicom-seg", "rtstruct"]


def mask_paths(source: Path, scans: Sequence[Scan], target: Path, highest: int, format: Format | None) -> list[Path]:
    """Returns a path for each scan's mask. `highest` is the highest label value."""
    if format in DICOM_SUFFIXES and (other := next((s for s in scans if format_of(s.sources[0]) != "dicom"), None)):
        raise AutosegError(f"--format {format} refers to a DICOM series, and {other.path} is none. Leave it out.")
    stated = format and DICOM_SUFFIXES.get(format, ".nii.gz")
    suffixes = [stated or mask_suffix(scan.sources[0], highest) for scan in scans]
    if suffix_of(target) and not target.is_dir():
        if len(scans) > 1:
            raise AutosegError(f"-o {target} names one file, but {source} holds {len(scans)} scans. Give a folder.")
        if not _can_hold(target, Path(f"mask{suffixes[0]}"), highest, stated=bool(format)):
            raise AutosegError(f"{target} cannot hold the mask of {scans[0].path}. End it in {suffixes[0]}.")
        paths = [target]
    elif target.exists() and not target.is_dir():
        raise AutosegError(f"{target} is a file. Give a folder for the masks with -o.")
    else:
        paths = [target / (scan.name + suffix) for scan, suffix in zip(scans, suffixes, strict=True)]
    existing = {path.resolve() for path in paths if path.exists()}
    overwrites = existing and any(file.resolve() in existing for scan in scans for file in scan.files)
    if overwrites or (target.is_dir() and target.samefile(source)):
        raise AutosegError(f"The masks in {target} would overwrite the scans, or pass for them. Choose another -o.")
    return paths


def _can_hold(target: Path, usual: Path, highest: int, *, stated: bool) -> bool:
    old, new = format_of(usual), format_of(target)
    converts = not stated and ({old, new} == {"nifti", "itk"} or (old, new) == ("pictures", "tiff"))
    return (old == new or converts) and (new == "dicom" or mask_suffix(target, highest) == suffix_of(target))


def check_not_among_labels(paths: Sequence[Path], source: Path, *, overwrite: bool) -> None:
    """Refuses to put masks among the images or true labels of any dataset, whichever model makes them.

    `source` is where the scans come from.
    """
    if not (folder := paths[0].parent).is_dir():
        return
    theirs = ("foreign", "corrected") if overwrite else ("foreign",)
    scan, labels = open_case_folder(folder)
    files = set(paths) & set(map(path_of, labels)) if scan else set()
    for place in {folder.absolute(), folder.resolve()}:
        with contextlib.suppress(OSError):
            siblings = [path.name.lower() for path in place.parent.iterdir()]
            paired = any(name.startswith("images") for name in siblings) or "dataset.json" in siblings
            if paired and place.name.lower().startswith(("images", "labels", "masks")):
                files = set(list_images(folder))
    if any(Output(path, "").state() in theirs for path in list_images(folder)):
        files |= _listed_in(folder, source)
    if held := next((path for path in sorted(files) if Output(path, "").state() in theirs), None):
        raise AutosegError(
            f"{folder} holds the training data of a dataset, such as {held.name}, which autoseg never writes to. "
            "Choose another -o."
        )


def _listed_in(folder: Path, source: Path) -> set[Path]:
    """Returns the folder's files that are cases of a manifest: the source, or one near it or near the folder."""
    folder, manifests, files = folder.resolve(), {source.resolve()}, set()
    for place in {folder, *folder.parents[:2], source.resolve().parent}:
        with contextlib.suppress(OSError):
            manifests |= set(place.iterdir())
    for manifest in filter(is_manifest, manifests):
        with contextlib.suppress(AutosegError, OSError):
            files |= set(map(path_of, _sources_of(match_layout(manifest, dicom=False))))
    return {path for path in files if folder in (path.parent.resolve(), path.resolve().parent)}


def _sources_of(dataset: Dataset) -> list[LabelFile | Series]:
    return [source for case in (*dataset.cases, *dataset.held_out) for source in (*case.scan.sources, *case.labels)]


def check_not_in_dataset(folder: Path, plan: Plan | None) -> None:
    """Refuses a folder of training images or labels, where masks would become part of the dataset."""
    if not plan or not (dataset := plan.dataset) or not (folder.exists() or folder.resolve().is_relative_to(dataset)):
        return
    try:
        sources = _sources_of(find_cases(Path(dataset), Patterns(plan.options.images, plan.options.label)))
    except (AutosegError, OSError):
        return  # prediction does not need the dataset
    # In a hospital's export, a file of labels counts wherever it lies.
    anywhere = any(isinstance(source, Series) for source in sources) and folder.resolve().is_relative_to(dataset)
    if anywhere or folder.resolve() in {path_of(source).parent.resolve() for source in sources}:
        raise AutosegError(f"{folder} holds the training data, which autoseg never writes to. Choose another -o.")
