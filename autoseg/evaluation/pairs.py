"""Which reference a mask is scored against, and the two on one grid."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.progress import warn
from autoseg.core.volume import Grid, Stack, Volume, check_size
from autoseg.datasets.annotation import Annotation
from autoseg.datasets.cases import Case, Dataset, Patterns
from autoseg.datasets.channels import LABEL_WORDS, split_word
from autoseg.datasets.folders import folders_in, is_one_map, labels_in, open_case_folder
from autoseg.datasets.layouts import match_layout
from autoseg.datasets.manifest import is_manifest
from autoseg.datasets.references import Reference, as_series, place_map, read_reference
from autoseg.datasets.scans import Scan, by_name, name_of
from autoseg.datasets.statements import paired_test_set
from autoseg.io.dicom.series import Series
from autoseg.io.dicom.tree import read_tree
from autoseg.io.faults import reading
from autoseg.io.formats import (
    KNOWN_FORMATS,
    LabelFile,
    OrganFile,
    files_of,
    format_of,
    list_images,
    open_grid,
    open_source,
    path_of,
    read_mask,
)
from autoseg.io.placement import is_bare, share_outside
from autoseg.io.segments import read_segments
from autoseg.plans.labels import Labels, values_in

Renumbering = Mapping[int, int]


class Pair(NamedTuple):
    """A prediction and its reference, as files or in memory, with what turns their values into those scored."""

    prediction: Path | Volume
    reference: Sequence[LabelFile] | Volume  # in DICOM, or by organ, it may be several files
    prediction_values: Renumbering = MappingProxyType({})
    reference_values: Renumbering = MappingProxyType({})
    is_whole_scan: bool = False  # whether the prediction is known to cover all of its scan
    scan: Scan | None = None  # where the reference is a dataset's
    annotation: Annotation = Annotation()


@dataclass
class Pairing:
    pairs: dict[str, Pair] = field(default_factory=dict)
    no_prediction: list[str] = field(default_factory=list)
    no_reference: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # by case
    cases: dict[str, Case] = field(default_factory=dict)  # where the references are a dataset's
    labels: Labels | None = None  # that this dataset declares
    dataset: Dataset | None = None


def find_masks(path: Path, partners: Collection[str] = ()) -> dict[str, list[Path]]:
    """Returns the masks in a file or folder by case. DICOM goes by its series, unless its own name is a partner's."""
    if not path.exists():
        raise AutosegError(f"{path} does not exist. Give a mask, or a folder of masks.")
    named = by_name(list_images(path) if path.is_dir() else [path])
    if path.is_dir() and all(format_of(files[0]) == "dicom" for files in named.values()):
        named = {}
        for file in read_tree(path).labels:
            by_series = name_of(file.path) not in partners and file.refers_to
            named.setdefault(file.refers_to[0] if by_series else name_of(file.path), []).append(file.path)
    if not named:
        raise AutosegError(f"{path} holds no masks: {KNOWN_FORMATS}. In a folder a case, pick them with --label.")
    return named


def _cases_of(truth: Path, label: str | None, predictions: Collection[str]) -> tuple[list[Case], Dataset | None]:
    """Returns the cases among the references, and the dataset that they are, or are the labels of."""
    if is_manifest(truth) or truth.is_dir():
        is_flat = truth.is_dir() and list_images(truth, dicom=False)  # which saves searching it for DICOM
        dataset = match_layout(truth, Patterns(label=label), dicom=not is_flat)
        if (cases := _predicted_parts(dataset, predictions)) or is_manifest(truth):
            return cases, dataset
        tree = None if is_flat else read_tree(truth)
        if tree and tree.volumes and tree.labels and all(file.is_prediction for file in tree.labels):
            raise dataset.refusal(dataset.problems)  # an export whose only labels are autoseg's own
    if truth.is_dir() and truth.absolute().name.lower() in ("labels", "labelstr", "masks", "derivatives"):
        folder = truth.absolute()
        dataset = match_layout(folder.parent, Patterns(label=label), dicom=False)
        cases = [case for case in (*dataset.cases, *dataset.held_out) if case.label.is_relative_to(folder)]
        if not dataset.problems or dataset.description.has_annotations or any(case.annotation for case in cases):
            return cases, dataset
    return [], None


def _predicted_parts(dataset: Dataset, predictions: Collection[str]) -> list[Case]:
    """Returns a dataset's training cases, its test cases or both. A part that has no mask at all is not meant."""
    parts = [dataset.cases, dataset.held_out]
    if dataset.cases and not dataset.held_out and not dataset.problems:
        parts[1] = (test := paired_test_set(dataset)).cases
        if any(scan.name in predictions for scan in test.scans):
            dataset.problems += test.problems
    names = [
        {name for case in part for name in (case.name, name_of(case.label)) if name in predictions} for part in parts
    ]
    if twice := [case.name for case in parts[1] if case.name in names[0] and not dataset.held_out]:
        raise AutosegError(
            f"{twice[0]} is both a training and a test case of {dataset.root}. Give -r a folder of its labels."
        )
    predicted = [part for part, found in zip(parts, names, strict=True) if found]
    return [case for part in predicted or parts for case in part]


def _references(
    truth: Path, predictions: Collection[str], label: str | None, found: Pairing
) -> dict[str, list[LabelFile]]:
    cases, dataset = _cases_of(truth, label, predictions)
    problems, found.labels = (dataset.problems, dataset.labels) if dataset else ([], None)
    found.problems |= {problem: problem for problem in problems}
    found.dataset = dataset
    references: dict[str, list[LabelFile]] = {}
    if not cases and truth.is_dir() and name_of(truth.resolve()) in predictions:  # one case's own folder
        scan, labels = open_case_folder(truth.resolve(), Patterns(label=label))
        if scan and labels:
            is_map = is_one_map([labels], picked=bool(label))
            cases = [Case(scan, (path_of(labels[0]),) if is_map else tuple(labels))]
    if cases and not label and len(cases[0].scan.channels) > 1 and cases[0].label.parent == cases[0].scan.path.parent:
        warn(f"The references are the files such as {cases[0].label}. --label picks others.")
    for case in cases:
        names = [case.name, name_of(case.label)]
        if (
            not any(name in predictions for name in names)
            and format_of(case.scan.path) == "dicom"
            and not case.scan.origin
        ):
            names += [volume.name for volume in read_tree(case.scan.path).volumes]  # as `predict` names a series
        name = next((name for name in names if name in predictions), case.name)
        references[name], found.cases[name] = list(case.labels), case
    if not cases and not problems:
        references = {
            name: [*files]
            for name, files in (_organ_folders(truth, predictions, label) or find_masks(truth, predictions)).items()
        }
    for name in references.keys() - predictions:
        bare, word = split_word(name)
        if word.lower() in LABEL_WORDS and bare in predictions and bare not in references:
            references[bare] = references.pop(name)
    return references


def _organ_folders(truth: Path, predictions: Collection[str], label: str | None) -> dict[str, list[LabelFile]]:
    """Returns the labels in a folder a case, where no images lie beside them."""
    folders = folders_in(truth) if truth.is_dir() and not list_images(truth) else []
    found = {name_of(folder): labels_in(folder, label) for folder in folders}
    files = {name: labels for name, labels in found.items() if labels}
    if files.keys().isdisjoint(predictions):
        return {}
    if is_one_map(list(files.values()), picked=bool(label)):
        return {name: [path_of(labels[0])] for name, labels in files.items()}
    return files


def find_pairs(source: Path, truth: Path, label: str | None = None) -> Pairing:
    """Pairs the masks with the references of their names, in a folder or in a dataset of any layout."""
    predictions, found = find_masks(source), Pairing()
    references = _references(truth, predictions, label, found)
    if source.is_file() and truth.is_file() and not is_manifest(truth):
        return Pairing({name_of(truth): Pair(source, [truth])})
    for name in sorted(predictions.keys() & references.keys()):
        plain = [file for file in references[name] if isinstance(file, Path) and format_of(file) != "dicom"]
        if twins := next((files for files in (predictions[name], plain) if len(files) > 1), None):
            found.problems[name] = f"{twins[0]} and {twins[1].name} are both case {name}. Remove one."
        elif case := found.cases.get(name):
            found.pairs[name] = Pair(predictions[name][0], references[name], scan=case.scan, annotation=case.annotation)
        else:
            found.pairs[name] = Pair(predictions[name][0], references[name])
    if not found.pairs and not found.problems:
        raise AutosegError(
            f"No mask in {source} ({next(iter(predictions))}, ...) has the name of a reference in {truth} "
            f"({next(iter(references), 'none')}, ...). Give them the same names."
        )
    found.no_prediction = sorted(references.keys() - predictions)
    found.no_reference = sorted(predictions.keys() - references)
    return found


def read_pair(pair: Pair, labels: Labels | None) -> tuple[Volume, Reference, np.ndarray]:
    """Returns a volume on a grid that holds all of both masks, with the reference and the prediction on it."""
    on, prediction = _read_prediction(pair, labels)
    true, values = pair.reference, pair.reference_values
    if isinstance(true, Volume) or read_segments(true[0]) is None:
        label = true if isinstance(true, Volume) else read_mask(path_of(true[0]))
        path, reference = label.path, place_map(label, on, labels)
        is_cut = reference.placement == "resampled" and share_outside(label, on.grid) > 0
    else:
        path, values, on = path_of(true[0]), {}, as_series(on, pair.scan) if pair.scan else on
        reference = read_reference(true, on, labels)
        if labels and len(reference.unknown) == len(labels.targets) and isinstance(true[0], OrganFile):
            raise AutosegError(f"No file in {path.parent} is named after a label. Pick the labels with --label.")
        # What reaches beyond the scan itself, such as a couch, is no miss.
        wide = on if pair.is_whole_scan or isinstance(on.header, Series) else _widened(on, list(map(path_of, true)))
        whole = None if wide is on else replace(wide, data=read_reference(true, wide, labels).mask[None])
        is_cut = whole is not None and share_outside(whole, on.grid) > 0
    if is_cut:
        raise AutosegError(f"{on.path} does not cover the labels of {path}. Are they of the same scan?")
    if reference.placement == "resampled":
        warn(f"{path} is on another grid than its prediction, and is placed by world position.")
    reference = replace(reference, mask=_renumbered(reference.mask, values))
    prediction = _renumbered(prediction, pair.prediction_values)
    return on, _as_stated(reference, prediction, pair, on, path) if pair.annotation else reference, prediction


def _as_stated(reference: Reference, prediction: np.ndarray, pair: Pair, on: Volume, path: Path) -> Reference:
    """Applies the pair's annotation, which has the values of the references' dataset and the slices of its scan."""
    annotation, grid = pair.annotation, on.grid
    if stated := annotation.labels:
        values = [pair.reference_values.get(word, word) if isinstance(word, int) else word for word in stated]
        annotation = replace(annotation, labels=tuple(values))
    if stated and not reference.labels:  # with no names at all, the labels are the values
        numbers = [int(word) for word in re.findall(r"\b[0-9]{1,7}\b", " ".join(map(str, stated)))]
        found = {*values_in(reference.mask), *values_in(prediction), *numbers}
        reference = replace(reference, labels=Labels.from_values(found or [1]))
    if annotation.slices:
        if isinstance(pair.reference, Volume):
            grids = [pair.reference.grid]
        else:
            sources = pair.scan.sources if pair.scan else [path] if format_of(path) != "dicom" else []
            grids = [open_source(source).grid for source in sources] or [grid]
        if not (same := [other for other in grids if other.matches(grid)]):
            raise AutosegError(
                f"{path} is annotated on some slices only, and {on.path} has other slices. Predict on its scan's grid."
            )
        grid = same[0]
    reference = reference.as_stated(annotation, grid, path)
    if stated and (labels := reference.labels):  # a model may know more labels than the references' dataset
        foreign = set(values_in(prediction)) - {*labels.values, *labels.painted.values(), *values_in(reference.mask)}
        is_binary = on.is_picture and labels.values in ((1,), (255,))
        reference = replace(reference, unknown=(*reference.unknown, *sorted(() if is_binary else foreign)))
    return reference


def _read_prediction(pair: Pair, labels: Labels | None) -> tuple[Volume, np.ndarray]:
    """Returns the prediction's grid and its values. DICOM has no grid: it takes its series', or the reference's."""
    predicted, true = pair.prediction, pair.reference
    if isinstance(predicted, Volume) or read_segments(predicted) is None:
        on = predicted if isinstance(predicted, Volume) else read_mask(predicted)
        return on, on.data[0]
    if format_of(predicted) != "dicom":
        on = open_grid(predicted)
    elif pair.scan and format_of(pair.scan.sources[0]) == "dicom":
        on = open_grid(pair.scan.sources[0])
    elif isinstance(true, Volume) or format_of(true[0]) != "dicom":
        on = _widened(true if isinstance(true, Volume) else open_grid(true[0]), [predicted])
    else:
        raise AutosegError(
            f"{predicted} and {path_of(true[0])} are both DICOM, with no grid to meet on. "
            "Give -r the export with its series, or predict as NIfTI."
        )
    return on, read_reference([predicted], on, labels).mask


def _renumbered(mask: np.ndarray, values: Renumbering) -> np.ndarray:
    if not values:
        return mask
    result = mask.astype(np.promote_types(mask.dtype, np.min_scalar_type(max(values.values()))))
    for old, new in values.items():
        result[mask == old] = new
    return result


def _widened(on: Volume, paths: Sequence[Path]) -> Volume:
    """Returns `on` with its grid grown by whole voxels until it holds all that these files of labels may hold."""
    if on.is_picture or isinstance(on.header, Stack):
        return on
    grids = [open_grid(path).grid for path in paths if format_of(path) != "dicom"]
    points = [(grid.affine @ grid.corners)[:3].T for grid in grids if not is_bare(grid)]
    for file in (file for path in paths if format_of(path) == "dicom" for file in files_of(path)):
        from autoseg.io.dicom.labels import extent_of

        with reading(file):
            points.append(extent_of(file))
    to_grid, shape = np.linalg.inv(on.grid.file_affine), np.array(on.grid.file_shape)
    if not len(places := np.concatenate([np.empty((0, 3)), *points]) @ to_grid[:3, :3].T + to_grid[:3, 3]):
        return on
    low, high = np.ceil(places.min(axis=0) - 0.01), np.floor(places.max(axis=0) + 0.01) + 1
    if (high <= 0).any() or (low >= shape).any() or ((low >= 0) & (high <= shape)).all():
        return on  # it holds them already, or they are of another scan
    low, high, affine = np.minimum(low, 0), np.maximum(high, shape), on.grid.file_affine.copy()
    affine[:, 3] = affine @ (*low, 1)
    check_size(wider := tuple((high - low).astype(int).tolist()), f"A grid around {on.path} and {paths[0]}")
    return Volume(np.empty(0), Grid(wider, affine), on.path, on.header)
