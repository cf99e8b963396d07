"""The files that make a scan one more case of a dataset. They are named and stored as its other cases' are."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.files import encode_json, read_limited
from autoseg.core.volume import Volume
from autoseg.datasets import manifest
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.layouts import find_description
from autoseg.datasets.names import values_of
from autoseg.datasets.scans import Scan, in_channel_order
from autoseg.io.dicom.series import Series
from autoseg.io.editors import encode_segmentation
from autoseg.io.formats import (
    DICOM_SUFFIXES,
    SEGMENTS_SUFFIX,
    LabelFile,
    OrganFile,
    encode_mask,
    format_of,
    mask_suffix,
    path_of,
    stem_of,
    suffix_of,
)
from autoseg.io.segments import read_segments
from autoseg.plans.labels import Labels


@dataclass(frozen=True)
class Addition:
    case: Case
    files: dict[Path, bytes | Path]  # the content of each new file, or the file that it is a copy of


def addition_of(
    dataset: Dataset, scan: Scan, volume: Volume, mask: np.ndarray, labels: Labels, *, is_whole: bool, is_inside: bool
) -> Addition:
    """Returns the new case and its files. Unless `is_whole`, `labels` are only those that the mask was drawn for.

    A scan that is not `is_inside` the dataset is copied into it.
    """
    example = max(dataset.cases, key=lambda case: (len(case.labels), len(case.scan.path.parts) == len(scan.path.parts)))
    files: dict[Path, bytes | Path] = {}
    if not is_inside:
        copies = _copies(dataset, example, scan)
        files, scan = dict(copies), Scan(scan.name, tuple(copies))
    if isinstance(scan.sources[0], Series):
        from autoseg.io.dicom import writing

        # An export either keeps its labels in a folder of their own, or anywhere.
        top = dataset.root / example.label.relative_to(dataset.root).parts[0]
        beside = scan.path if scan.path.is_dir() else scan.path.parent
        folder = top if top.name.lower() in ("labels", "labelstr", "masks") else beside
        path = folder / f"{scan.name}{DICOM_SUFFIXES['dicom-seg']}"
        content = writing.encode(mask, volume, labels, contours=False, is_prediction=False)
        return Addition(Case(scan, (path,)), {path: content})

    plain = mask_suffix(scan.sources[0], max(labels.values))
    label_files: list[LabelFile] = []
    if organs := [file for file in example.labels if isinstance(file, OrganFile)]:
        names = {value: name for name, value in labels.painted.items()}
        for organ, value in zip(organs, values_of([organ.name for organ in organs], labels), strict=True):
            if value in names:
                path = _like(dataset, organ.path, example.scan, scan, plain)
                inside = np.isin(mask, labels.targets[names[value]]).view(np.uint8)
                files[path] = encode_mask(inside, volume, plain, is_prediction=False)
                label_files.append(OrganFile(path, organ.name))
        if not label_files:
            raise AutosegError(f"No file of {example.name} is named after a label of {scan.name}. Add it yourself.")
    elif is_whole and read_segments(example.labels[0]) is None:
        label_files = [path := _like(dataset, example.label, example.scan, scan, plain)]
        files[path] = encode_mask(mask, volume, plain, is_prediction=False)
    else:
        label_files = [path := _like(dataset, example.label, example.scan, scan, SEGMENTS_SUFFIX)]
        files[path] = encode_segmentation(mask, volume, labels)
    return Addition(Case(scan, tuple(label_files)), files)


def _copies(dataset: Dataset, example: Case, scan: Scan) -> dict[Path, Path]:
    """Returns a place for each of the scan's files. A layout that tells patients by place leaves that to the user."""
    sources, examples = in_channel_order(scan, dataset.channels), in_channel_order(example.scan, dataset.channels)
    is_plain = len(scan.files) == len(sources) == len(examples) and format_of(sources[0]) != "dicom"
    if dataset.is_listed or example.patient or format_of(examples[0]) == "dicom" or not is_plain:
        how = "Add a row for it to the manifest" if dataset.is_listed else "Put it there as the others are"
        raise AutosegError(f"{scan.path} is not in {dataset.root}. {how}, under the name {scan.name}, and try again.")
    names = {example.name: scan.name}
    return {
        _renamed(dataset.root, path_of(like), names, suffix_of(path_of(source))): path_of(source)
        for like, source in zip(examples, sources, strict=True)
    }


def _like(dataset: Dataset, label: Path, example: Scan, scan: Scan, suffix: str) -> Path:
    """Returns the path that is to `scan` what `label` is to `example`."""
    folders = zip(reversed(example.path.parent.parts), reversed(scan.path.parent.parts), strict=False)
    names = {old: new for old, new in folders if old != new}
    names |= {stem_of(example.path): stem_of(scan.path), example.name: scan.name}
    root = dataset.root if dataset.root.is_dir() else dataset.root.parent
    path = _renamed(root, label, names, suffix)
    if path.parent / stem_of(path) == label.parent / stem_of(label):  # a list may pair files of any names
        return path.with_name(f"{scan.name}_{path.name.removesuffix(suffix)}{suffix}")
    return path


def _renamed(root: Path, path: Path, names: Mapping[str, str], suffix: str) -> Path:
    """Replaces whole words in the part of a path that lies below `root`."""
    root = root if path.is_relative_to(root) else path.parents[1]
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    old = (path.parent / stem_of(path)).relative_to(root).as_posix()
    return root / (re.sub(rf"(?<![^\W_])({words})(?![^\W_])", lambda found: names[found[0]], old) + suffix)


def listing(dataset: Dataset, case: Case, same_patient: Sequence[Scan]) -> tuple[Path, bytes] | None:
    """Returns the file that lists the dataset's cases, if there is one, and its content with this case too."""
    if dataset.is_listed:
        return manifest.with_labels(dataset.root, case, same_patient)
    description, path = dataset.description, find_description(dataset.root)
    if not path or not (description.dataset or description.training):
        return None
    *images, label = (
        f"./{file.relative_to(dataset.root).as_posix()}" if file.is_relative_to(dataset.root) else str(file)
        for file in (*map(path_of, case.scan.sources), case.label)
    )
    content = json.loads(read_limited(path))
    keys = {key.strip().lower(): key for key in content}
    if description.dataset:
        content[keys["dataset"]][case.name] = {"images": images, "label": label}
    else:
        # nnU-Net v1 lists `case.nii.gz` where the files are `case_0000.nii.gz`, and then the folders are read.
        is_read = any((dataset.root / pair.image.replace("\\", "/")).exists() for pair in description.training)
        image = images[0] if is_read else images[0].replace(f"{case.name}_0000", case.name)
        content[keys["training"]].append({"image": image, "label": label})
    if isinstance(content.get(keys.get("numtraining")), int):
        content[keys["numtraining"]] += 1
    return path, encode_json(content)
