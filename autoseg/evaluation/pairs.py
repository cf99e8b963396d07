"""Which reference a mask is scored against, and the two on one grid."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.progress import warn
from autoseg.core.volume import Volume
from autoseg.datasets.channels import LABEL_WORDS, split_word
from autoseg.datasets.layouts import match_layout
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import by_name, name_of
from autoseg.io.dicom.tree import read_tree
from autoseg.io.formats import KNOWN_FORMATS, format_of, list_images, open_grid, read_mask
from autoseg.io.placement import share_outside
from autoseg.io.segments import read_segments
from autoseg.plans.labels import Labels

Pair = tuple[Path, Sequence[Path]]  # a prediction, and its reference, which in DICOM may be several files


def find_masks(path: Path, partners: Collection[str] = ()) -> dict[str, list[Path]]:
    """Returns the files of labels by case: of a file, a folder of masks, or a dataset in any layout."""
    if not path.exists():
        raise AutosegError(f"{path} does not exist. Give a mask, or a folder of masks.")
    if partners and path.is_dir() and (cases := match_layout(path, dicom=False).cases):
        return {case.name: list(case.labels) for case in cases}
    named = by_name(list_images(path) if path.is_dir() else [path])
    if path.is_dir() and all(format_of(files[0]) == "dicom" for files in named.values()):
        named = {}
        for file in read_tree(path).labels:  # by its series, as that one's mask is named, unless its own name pairs
            by_series = name_of(file.path) not in partners and file.refers_to
            named.setdefault(file.refers_to[0] if by_series else name_of(file.path), []).append(file.path)
    if not named:
        raise AutosegError(f"{path} holds no masks: {KNOWN_FORMATS}.")
    return named


def find_pairs(source: Path, truth: Path) -> tuple[dict[str, Pair], list[str]]:
    predictions = find_masks(source)
    references = find_masks(truth, predictions)
    if source.is_file() and truth.is_file():
        return {name_of(truth): (source, [truth])}, []
    for name in references.keys() - predictions:
        bare, word = split_word(name)
        if word.lower() in LABEL_WORDS and bare in predictions and bare not in references:
            references[bare] = references.pop(name)
    pairs: dict[str, Pair] = {}
    problems = []
    for name in sorted(predictions.keys() & references.keys()):
        plain = [] if all(format_of(path) == "dicom" for path in references[name]) else references[name]
        if twins := next((files for files in (predictions[name], plain) if len(files) > 1), None):
            problems.append(f"{twins[0]} and {twins[1].name} are both case {name}. Remove one.")
        else:
            pairs[name] = (predictions[name][0], references[name])
    if not pairs and not problems:
        raise AutosegError(
            f"No mask in {source} ({next(iter(predictions))}, ...) has the name of a reference in {truth} "
            f"({next(iter(references))}, ...). Give them the same names."
        )
    for lack, names in (("reference", {*predictions} - {*references}), ("prediction", {*references} - {*predictions})):
        if names:
            warn(f"Not scored, for lack of a {lack}: {first_few(sorted(names))}.")
    return pairs, problems


def read_pair(pair: Pair, labels: Labels | None) -> tuple[Volume, np.ndarray, np.ndarray]:
    """Returns a volume on the prediction's grid, which is the scan's, with the reference and the prediction on it."""
    predicted, (true, *_) = pair
    if format_of(first := true if format_of(predicted) == "dicom" else predicted) == "dicom":
        raise AutosegError(f"{predicted} and {true} are both DICOM, with no grid to meet on. Predict as NIfTI.")
    on = read_mask(first) if read_segments(first) is None else open_grid(first)
    prediction = on.data[0] if first == predicted and on.data.size else read_reference([predicted], on, labels).mask
    reference = read_reference(pair[1], on, labels)
    if reference.placement == "resampled":
        if share_outside(read_mask(true), on.grid) > 0:
            raise AutosegError(f"{predicted} does not cover the labels of {true}. Are they of the same scan?")
        warn(f"{true} is on another grid than its prediction, and is placed by world position.")
    return on, *reference.beside(prediction)
