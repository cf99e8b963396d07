"""`autoseg evaluate`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from autoseg.api.arguments import PathLike, to_path
from autoseg.api.naming import known_labels
from autoseg.datasets.channels import LABEL_WORDS, split_word
from autoseg.datasets.inputs import find_scans
from autoseg.datasets.labels import Labels, is_binary, values_in
from autoseg.datasets.layouts import find_cases
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import Scan, by_name, load_scan, name_of
from autoseg.dicom.tree import read_tree
from autoseg.errors import AutosegError, first_few, several
from autoseg.evaluation.geometry import measure_case
from autoseg.evaluation.overlap import (
    GEOMETRIC,
    Confusion,
    Evaluation,
    Scores,
    count_pairs,
    evaluate_counts,
    merge_values,
)
from autoseg.images.formats import KNOWN_FORMATS, format_of, list_images, open_source, read_mask
from autoseg.images.placement import share_outside
from autoseg.images.segments import read_segments
from autoseg.images.volume import Volume
from autoseg.parallel import attempt_each
from autoseg.reports.overlay import View
from autoseg.reports.progress import say
from autoseg.reports.sheets import scores_csv
from autoseg.reports.tables import print_scores
from autoseg.storage.files import write_bytes, write_json
from autoseg.storage.outputs import save_result
from autoseg.storage.results import check_replaceable
from autoseg.storage.workspace import find_workspace

Pair = tuple[Path, Sequence[Path]]  # a prediction, and its reference, which in DICOM may be several files


def evaluate(
    predictions: PathLike,
    references: PathLike,
    *,
    json: PathLike | None = None,
    csv: PathLike | None = None,
    html: PathLike | None = None,
    scans: PathLike | None = None,
    tolerance: float = 2.0,
    workspace: PathLike | None = None,
    dataset_json: PathLike | None = None,
) -> Evaluation:
    """Scores each mask against the reference of the same name, and prints a table.

    Names, regions and the ignore label come from the workspace or `dataset_json`, or else from a dataset.json
    beside the references' folder. `tolerance` is the surface Dice's, in millimetres. The `html` page draws the masks
    on `scans`. A mask that cannot be scored is an error, raised once the others are reported.
    """
    if not 0 <= tolerance < math.inf:
        raise AutosegError(f"--tolerance must be 0 or more millimetres, not {tolerance}.")
    source, truth = to_path(predictions), to_path(references)
    pairs, problems = _pairs(source, truth)
    labels = known_labels(workspace, dataset_json, truth)
    if labels is None and any(format_of(path) == "dicom" for pair in pairs.values() for path in (pair[0], *pair[1])):
        try:
            labels = find_workspace(None).plan().labels
        except AutosegError:
            raise AutosegError("DICOM has its labels by name. Give their values with -w or --dataset-json.") from None
    files = {kind: to_path(path) for kind, path in (("json", json), ("csv", csv), ("html", html)) if path is not None}
    for kind, path in files.items():
        check_replaceable(path, kind)

    def score_all(*, unify: bool) -> dict[str, _Scored | AutosegError]:
        results = attempt_each("Scoring", partial(_score, labels, tolerance, unify), list(pairs.values()))
        return dict(zip(pairs, results, strict=True))

    results = score_all(unify=True)
    if {result.binary for result in results.values() if isinstance(result, _Scored)} == {True, False}:
        results = score_all(unify=False)  # other pictures have more labels, so 1 and 255 are two
    problems += [str(result) for result in results.values() if isinstance(result, AutosegError)]
    scored = {name: result for name, result in results.items() if isinstance(result, _Scored)}
    if scored:
        evaluation = _join(scored, labels, tolerance)
        print_scores(evaluation, cases=True)
        if "json" in files:
            write_json(files["json"], evaluation.to_json())
        if "csv" in files:
            files["csv"].unlink(missing_ok=True)
            save_result(files["csv"], scores_csv(evaluation))
        if "html" in files:
            from autoseg.reports.page import evaluation_page

            images = _scans(truth, scans)
            page = evaluation_page(
                evaluation, lambda name: _view(pairs[name], images.get(name) or images.get(f"{name}_0000"), labels)
            )
            write_bytes(files["html"], page)
    if problems:
        raise several(f"{len(problems)} masks could not be scored:", problems)
    return evaluation


def _masks(path: Path, partners: Collection[str] = ()) -> dict[str, list[Path]]:
    if not path.exists():
        raise AutosegError(f"{path} does not exist. Give a mask, or a folder of masks.")
    named = by_name(list_images(path) if path.is_dir() else [path])
    if path.is_dir() and all(format_of(files[0]) == "dicom" for files in named.values()):
        named = {}
        for file in read_tree(path).labels:  # by its series, as that one's mask is named, unless its own name pairs
            name = name_of(file.path)
            named.setdefault(name if name in partners or not file.refers_to else file.refers_to[0], []).append(
                file.path
            )
    if not named:
        raise AutosegError(f"{path} holds no masks: {KNOWN_FORMATS}.")
    return named


def _pairs(source: Path, truth: Path) -> tuple[dict[str, Pair], list[str]]:
    predictions = _masks(source)
    references = _masks(truth, predictions)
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
    for names, lack in (
        (predictions.keys() - references, "a reference"),
        (references.keys() - predictions, "a prediction"),
    ):
        if names:
            say(f"Not scored, for lack of {lack}: {first_few(sorted(names))}.")
    return pairs, problems


def _read_pair(pair: Pair, labels: Labels | None) -> tuple[Volume, np.ndarray, np.ndarray]:
    """A volume on the prediction's grid, which is the scan's, and the reference and the prediction on that."""
    predicted, (true, *_) = pair
    if format_of(first := true if format_of(predicted) == "dicom" else predicted) == "dicom":
        raise AutosegError(f"{predicted} and {true} are both DICOM, with no grid to meet on. Predict as NIfTI.")
    if read_segments(first) is None:
        on = read_mask(first)
    else:
        on = Volume(np.empty(0), (opened := open_source(first)).grid, first, opened.header)
    prediction = on.data[0] if first == predicted and on.data.size else read_reference([predicted], on, labels).mask
    reference = read_reference(pair[1], on, labels)
    if reference.placement == "resampled":
        if share_outside(read_mask(true), on.grid) > 0:
            raise AutosegError(f"{predicted} does not cover the labels of {true}. Are they of the same scan?")
        say(f"{true} is on another grid than its prediction, and is placed by world position.")
    return on, *reference.beside(prediction)


def _is_binary(on: Volume, labels: Labels | None, *masks: np.ndarray) -> bool:
    """0/1 and 0/255 pictures are the same mask, unless the labels say otherwise."""
    plain = not labels or (labels.ignore is None and labels.values in ((1,), (255,)))
    return on.is_picture and plain and is_binary(map(values_in, masks))


@dataclass(frozen=True)
class _Scored:
    counts: Confusion
    labels: dict[str, Scores]
    regions: dict[str, Scores]
    binary: bool


def _score(labels: Labels | None, tolerance: float, unify: bool, pair: Pair) -> _Scored:
    on, reference, prediction = _read_pair(pair, labels)
    counts, binary = count_pairs(reference, prediction), unify and _is_binary(on, labels, reference, prediction)
    if binary:
        reference, prediction = np.minimum(reference, 1), np.minimum(prediction, 1)
    elif labels:
        reference, prediction = labels.without_ignored(reference, prediction)
    regions = labels.targets if labels and labels.has_regions else {}
    return _Scored(
        counts, *measure_case(reference, prediction, on.grid, regions, tolerance, picture=on.is_picture), binary
    )


def _join(scored: dict[str, _Scored], labels: Labels | None, tolerance: float) -> Evaluation:
    """Binary pictures go under the value that is declared, or that the references have."""
    values = {truth for case in scored.values() for truth, _ in case.counts}
    value = labels.values[0] if labels else 255 if 255 in values else 1
    counts = {n: merge_values(c.counts, 256 - value, value) if c.binary else c.counts for n, c in scored.items()}
    evaluation = evaluate_counts(counts, labels)
    for name, case in scored.items():
        measured = {str(value): own for own in case.labels.values()} if case.binary else case.labels
        for table, more in ((evaluation.labels[name], measured), (evaluation.regions[name], case.regions)):
            for key, scores in table.items():
                scores |= more.get(key) or dict.fromkeys(GEOMETRIC)
    return replace(evaluation, tolerance_mm=tolerance)


def _scans(references: Path, given: PathLike | None) -> dict[str, Scan]:
    """To draw on: those given, or else the images of the dataset that the references belong to."""
    if given is not None:
        return {scan.name: scan for scan in find_scans(to_path(given), ["any"]).scans}
    folder = (references if references.is_dir() else references.parent).absolute()
    if not any(path.name.lower() in ("images", "imagestr") for path in folder.parent.iterdir()):
        say("The page draws the masks on grey. --scans names the scans to draw them on.")
        return {}
    return {case.name: case.scan for case in find_cases(folder.parent).cases if case.label.parent == folder}


def _view(pair: Pair, scan: Scan | None, labels: Labels | None) -> View:
    on, reference, prediction = _read_pair(pair, labels)
    image = load_scan(scan, None) if scan else None
    background = image.data if image and image.grid.matches(on.grid) else None
    if _is_binary(on, labels, reference, prediction):
        reference, prediction = np.minimum(reference, 1), np.minimum(prediction, 1)
    elif labels:
        reference, prediction = labels.without_ignored(reference, prediction)
    return View(on.grid, background, prediction, reference, on.is_picture)
