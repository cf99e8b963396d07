"""Pairing what `evaluate` is given, and finding what its labels mean."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import read_json
from autoseg.core.progress import warn
from autoseg.core.volume import Volume
from autoseg.datasets.cases import Patterns
from autoseg.datasets.description import read_description
from autoseg.datasets.folders import matching
from autoseg.datasets.layouts import match_layout
from autoseg.datasets.names import values_of
from autoseg.datasets.splits import Split
from autoseg.datasets.statements import Statements
from autoseg.evaluation.pairs import Pair, Pairing, find_pairs
from autoseg.io.formats import SEGMENTS_SUFFIX, LabelFile, OrganFile, format_of, path_of, suffix_of, whole_numbers
from autoseg.io.memory import open_image
from autoseg.io.segments import is_unnamed
from autoseg.plans.labels import Labels
from autoseg.storage.workspace import Workspace, find_workspace
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.naming import Targets, description_near, known_labels, labels_in_receipt, renumbering
from autoseg.workflows.own_predictions import is_own_prediction


def as_path(given: Any) -> Path | None:
    return to_path(given) if isinstance(given, PathLike) else None


def pair_up(predictions: Any, references: Any, label: str | None, spacing: Sequence[float] | None) -> Pairing:
    """Pairs two paths, two images in memory, two lists of them, or two mappings of them by name."""
    if (source := as_path(predictions)) and (truth := as_path(references)):
        return find_pairs(source, truth, label)
    masks, truths = _by_name(predictions), _by_name(references)
    found = Pairing(no_prediction=sorted(truths.keys() - masks), no_reference=sorted(masks.keys() - truths))
    for name in (name for name in masks if name in truths):
        mask = as_path(masks[name]) or _in_memory(masks[name], f"The prediction {name}", spacing)
        path = as_path(truths[name])
        found.pairs[name] = Pair(mask, [path] if path else _in_memory(truths[name], f"The reference {name}", spacing))
    if not found.pairs:
        raise AutosegError("No prediction has the name of a reference. Give two images, or two mappings by name.")
    return found


def planned_label(truth: Path | None, workspace: PathLike | None) -> str | None:
    """Returns the --label that the workspace was planned with, if it picks files in the references."""
    with contextlib.suppress(AutosegError):
        if truth and truth.is_dir() and (label := find_workspace(workspace).plan().options.label):
            dataset = match_layout(truth, Patterns(label=label), dicom=False)
            return label if dataset.has_case_folders or matching(truth, label) else None
    return None


def _by_name(images: Any) -> dict[str, Any]:
    if isinstance(images, Mapping):
        return {str(name): image for name, image in images.items()}
    return {str(number): image for number, image in enumerate(images if isinstance(images, list | tuple) else [images])}


def _in_memory(image: Any, what: str, spacing: Sequence[float] | None) -> Volume:
    if getattr(image, "ndim", 0) == 3 and not hasattr(image, "affine") and spacing is None:
        raise AutosegError(f"{what} is an array, which has no spacing. Give spacing=, or an image that has one.")
    data, grid, header = open_image(image, None, spacing, what)
    data = data.astype("u1") if data.dtype == bool else data
    return whole_numbers(Volume(grid.to_canonical(data), grid, Path(what), header))


def settle_labels(
    found: Pairing, truth: Path | None, workspace: PathLike | None, dataset_json: PathLike | None
) -> Labels | None:
    """Returns the labels to score, and tells each pair how its values become those, where their names say so."""
    labels = known_labels(workspace, dataset_json, truth) or found.labels
    receipts = {n: labels_in_receipt(p.prediction) for n, p in found.pairs.items() if isinstance(p.prediction, Path)}
    if labels is None and any(map(_has_names, found.pairs.values())):
        labels = _labels_of_the_model(receipts.values())
    model = find_workspace(workspace).plan().labels.targets if workspace is not None else None
    is_models = workspace is not None and dataset_json is None  # the labels, and so not the references' own
    beside = description_near(truth) if truth and is_models else None
    declared = (read_description(beside)[1] if beside else None) or (found.labels if is_models else None)
    for given in (declared.targets if declared else None, *(receipts.get(name) or model for name in found.pairs)):
        _check_comparable(given, labels)
    _warn_of_own_references(found)
    _annotate(found, to_path(dataset_json) if dataset_json is not None else truth and description_near(truth))
    for_references = renumbering(declared.targets if declared else None, labels)
    for name, pair in found.pairs.items():
        by_name = isinstance(pair.prediction, Path) and _is_named(pair.prediction)
        found.pairs[name] = pair._replace(
            prediction_values={} if by_name else renumbering(receipts.get(name) or model, labels),
            reference_values=for_references,
            is_whole_scan=receipts.get(name) is not None,
        )
    if dataset_json is None and (theirs := declared if is_models else labels):
        _spare_undeclared(found, theirs, {name: receipts.get(name) or model for name in found.pairs})
    for side, changes in (
        ("predictions", {item for pair in found.pairs.values() for item in pair.prediction_values.items()}),
        ("references", set(for_references.items())),
    ):
        if changes:
            told = ", ".join(f"{old} as {new or 'background'}" for old, new in sorted(changes))
            warn(f"Going by the labels' names, the {side}' values are scored so: {told}.")
    return labels


def _annotate(found: Pairing, path: Path | None) -> None:
    """Gives the pairs that have no annotation from a dataset the one in that dataset.json, as for its labelsTs/."""
    if not path or not (described := read_description(path))[0].has_annotations:
        return
    statements = Statements(*described, path.parent)
    for name, pair in found.pairs.items():
        if not pair.annotation:
            files = [] if isinstance(pair.reference, Volume) else [path_of(pair.reference[0])]
            found.pairs[name] = pair._replace(annotation=statements.of(name, files))


def _spare_undeclared(found: Pairing, declared: Labels, predicted: Mapping[str, Targets | None]) -> None:
    """Leaves unscored a model's named labels that the references' dataset does not declare, and so never drew."""
    spared: set[str] = set()
    for name, pair in found.pairs.items():
        targets, is_map = predicted[name] or {}, isinstance(pair.reference, Volume) or not _is_named(pair.reference[0])
        if pair.annotation.labels or not is_map or declared.has_regions or any(map(is_unnamed, declared.targets)):
            continue
        drawn = {0, *(pair.reference_values.get(value, value) for value in declared.values)}
        values = {label: pair.prediction_values.get(first, first) for label, (first, *_) in targets.items()}
        is_plain = all(len(members) == 1 and not is_unnamed(label) for label, members in targets.items())
        if is_plain and (others := {label for label, value in values.items() if value not in drawn}):
            found.pairs[name] = pair._replace(annotation=replace(pair.annotation, labels=declared.values))
            spared |= others
    if spared:
        warn(f"Not scored, as the references' dataset has no such label: {first_few(sorted(spared))}.")


def _is_named(file: LabelFile) -> bool:
    """Whether a file holds its labels by name, and not as a plain map of values."""
    return isinstance(file, OrganFile) or format_of(file) == "dicom" or suffix_of(file).lower() == SEGMENTS_SUFFIX


def _check_comparable(given: Targets | None, scored: Labels | None) -> None:
    """Refuses two sides that both name their labels and share no name: their values would meet by chance."""
    names = [name for name in given or () if not is_unnamed(name) and not name.startswith("#")]
    others = [name for name in (scored.targets if scored else ()) if not is_unnamed(name) and not name.startswith("#")]
    if scored and names and others and not any(values_of(names, scored)):
        raise AutosegError(
            f"One side's labels are {first_few(names)}, and the other's {first_few(others)}: they share no name. "
            "If they are the same, give a --dataset-json with the predictions' names and the references' values."
        )


def _warn_of_own_references(found: Pairing) -> None:
    files = {name: pair.reference for name, pair in found.pairs.items() if not isinstance(pair.reference, Volume)}
    if ours := [name for name, paths in files.items() if any(is_own_prediction(path_of(path)) for path in paths)]:
        warn(
            f"The references of {first_few(ours)} are autoseg's own unedited predictions: "
            "these scores tell how two models agree, not whether either is right."
        )


def _has_names(pair: Pair) -> bool:
    files = [pair.prediction, *([] if isinstance(pair.reference, Volume) else pair.reference)]
    return any(isinstance(f, OrganFile) or (isinstance(f, Path) and format_of(f) == "dicom") for f in files)


def _labels_of_the_model(receipts: Collection[Targets | None]) -> Labels:
    """Returns the labels that the masks' receipts name, or else those of the only workspace."""
    with contextlib.suppress(ValueError):  # regions, or the masks of several models
        if all(receipts) and receipts:
            return Labels(targets={name: values for targets in receipts for name, values in (targets or {}).items()})
    try:
        return find_workspace(None).plan().labels
    except AutosegError:
        raise AutosegError(
            "These files have their labels by name. Give their values with -w or --dataset-json."
        ) from None


def are_whole_folds(names: Collection[str], masks: Path | None, workspace: PathLike | None) -> bool:
    """Whether the cases are just those that some folds validate on, so that the others were trained on."""
    with contextlib.suppress(AutosegError):
        inside = [Workspace(folder) for folder in (masks.absolute().parents if masks else ())]
        space = next((space for space in inside if space.splits_file.is_file()), None) or find_workspace(workspace)
        folds = [set(split.val) for split in read_json(space.splits_file, list[Split])]
        return set().union(*(fold for fold in folds if fold <= {*names})) == {*names}
    return False
