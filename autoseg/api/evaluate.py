"""`autoseg evaluate`."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from autoseg.api.arguments import PathLike, to_path
from autoseg.datasets.description import read_description
from autoseg.datasets.labels import Labels, is_binary
from autoseg.datasets.layouts import find_description
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import by_name, name_of
from autoseg.dicom.tree import read_tree
from autoseg.errors import AutosegError, first_few, several
from autoseg.evaluation.overlap import Confusion, Evaluation, count_pairs, evaluate_counts, merge_values
from autoseg.images.formats import KNOWN_FORMATS, format_of, list_images, read_mask
from autoseg.images.placement import share_outside
from autoseg.images.segments import read_segments
from autoseg.parallel import attempt_each
from autoseg.reports.progress import say
from autoseg.reports.tables import print_scores
from autoseg.storage.files import read_json, write_json
from autoseg.storage.workspace import find_workspace


def evaluate(
    predictions: PathLike,
    references: PathLike,
    *,
    json: PathLike | None = None,
    workspace: PathLike | None = None,
    dataset_json: PathLike | None = None,
) -> Evaluation:
    """Scores each mask against the reference of the same name, and prints a table.

    Names, regions and the ignore label come from the workspace or `dataset_json`, or else from a dataset.json
    beside the references' folder. A mask that cannot be scored is an error, raised once the others are reported.
    """
    source, truth = to_path(predictions), to_path(references)
    pairs, problems = _pairs(source, truth)
    labels = _labels(workspace, dataset_json, truth)
    if json is not None:
        _check_replaceable(to_path(json))
    counts = {}
    for name, result in zip(pairs, attempt_each("Scoring", partial(_count, labels), list(pairs.values())), strict=True):
        if isinstance(result, AutosegError):
            problems.append(str(result))
        else:
            counts[name] = result
    if counts:
        if all(format_of(reference) in ("pictures", "tiff") for _, reference in pairs.values()):
            counts = _unify_binary(counts, labels)
        evaluation = evaluate_counts(counts, labels)
        print_scores(evaluation, cases=True)
        if json is not None:
            write_json(to_path(json), evaluation.to_json())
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


def _pairs(source: Path, truth: Path) -> tuple[dict[str, tuple[Path, Path]], list[str]]:
    predictions = _masks(source)
    references = _masks(truth, predictions)
    if source.is_file() and truth.is_file():
        return {name_of(truth): (source, truth)}, []
    pairs, problems = {}, []
    for name in sorted(predictions.keys() & references.keys()):
        if twins := next((files for files in (predictions[name], references[name]) if len(files) > 1), None):
            problems.append(f"{twins[0]} and {twins[1].name} are both case {name}. Remove one.")
        else:
            pairs[name] = (predictions[name][0], references[name][0])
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


def _labels(workspace: PathLike | None, dataset_json: PathLike | None, references: Path) -> Labels | None:
    if dataset_json is not None:
        return read_description(to_path(dataset_json))[1]
    if workspace is not None:
        return find_workspace(workspace).plan().labels
    folder = references if references.is_dir() else references.parent
    if path := find_description(folder.absolute().parent):
        say(f"Taking the labels' names and regions from {path}.")
        return read_description(path)[1]
    return None


def _check_replaceable(path: Path) -> None:
    """Earlier scores may be replaced. Any other file is the user's."""
    if path.exists() and (not path.is_file() or path.stat().st_size):
        try:
            ours = path.is_file() and {"format_version", "mean", "cases"} <= read_json(path, dict).keys()
        except AutosegError:
            ours = False
        if not ours:
            raise AutosegError(f"{path} exists and does not hold autoseg's scores. Choose another name for --json.")


def _count(labels: Labels | None, pair: tuple[Path, Path]) -> Confusion:
    """On the prediction's grid, which is the scan's: a reference may be cropped, or have lost its header."""
    gridded = [path for path in pair if format_of(path) != "dicom"]
    if not gridded:
        raise AutosegError(f"{pair[0]} and {pair[1]} are both DICOM, with no grid to meet on. Predict as NIfTI.")
    on = read_mask(gridded[0])
    plain = gridded[0] == pair[0] and read_segments(pair[0]) is None
    prediction = on.data[0] if plain else read_reference(pair[:1], on, labels).mask
    reference = read_reference(pair[1:], on, labels)
    if reference.placement == "resampled":
        if share_outside(read_mask(pair[1]), on.grid) > 0:
            raise AutosegError(f"{pair[0]} does not cover the labels of {pair[1]}. Are they of the same scan?")
        say(f"{pair[1]} is on another grid than its prediction, and is placed by world position.")
    return count_pairs(*reference.beside(prediction))


def _unify_binary(counts: dict[str, Confusion], labels: Labels | None) -> dict[str, Confusion]:
    """0/1 and 0/255 pictures are the same mask, under the value that is declared or that the references have."""
    sides = [{pair[side] for pair in confusion} for confusion in counts.values() for side in (0, 1)]
    if not is_binary(sides) or (labels and (labels.ignore is not None or labels.values not in ((1,), (255,)))):
        return counts
    value = labels.values[0] if labels else 255 if any(255 in side for side in sides[::2]) else 1
    return {name: merge_values(confusion, 256 - value, value) for name, confusion in counts.items()}
