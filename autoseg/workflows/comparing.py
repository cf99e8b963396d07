"""The scores that `compare` sets side by side: of the same cases and labels, against the same references."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few, several
from autoseg.core.progress import say, warn
from autoseg.core.units import counted
from autoseg.datasets.cases import Dataset
from autoseg.datasets.groups import read_groups
from autoseg.datasets.patients import scan_names
from autoseg.datasets.splits import join_patients
from autoseg.evaluation.differences import TargetScores
from autoseg.evaluation.pairs import Pairing, find_pairs
from autoseg.evaluation.scoring import score_pairs
from autoseg.io.segments import is_unnamed
from autoseg.plans.labels import Labels
from autoseg.storage.workspace import Workspace
from autoseg.workflows.evaluating import planned_label, settle_labels
from autoseg.workflows.naming import description_near, known_labels, labels_in_receipt
from autoseg.workflows.trained_on import leave_out_trained_on
from autoseg.workflows.validated import ValidatedModel, check_same_references, matching_targets, open_validated

_NAME_THEM = "Give the references' names and values with --dataset-json."


@dataclass(frozen=True)
class SharedScores:
    scores: list[TargetScores]  # a model each, in the order given
    cases: list[str]
    labels: list[str]
    patients: dict[str, str]  # by case


def _is_workspace(path: Path) -> bool:
    return Workspace(path).plan_file.is_file()


def scores_of_workspaces(paths: Sequence[Path], groups: Path | None) -> SharedScores:
    """Returns the out-of-fold scores of the model that `predict` uses in each workspace."""
    if folders := [path for path in paths if not _is_workspace(path)]:
        raise AutosegError(f"{folders[0]} holds no plan.json. If it holds masks, name their references with -r.")
    models = [open_validated(Workspace(path)) for path in paths]
    cases = _shared_cases(paths, [model.scores.labels for model in models])
    matches = [matching_targets(models[0], model) for model in models]
    labels = [name for name in models[0].scores.target_means if all(name in match for match in matches)]
    if not labels:
        names = [f"{model.root}: {first_few(list(model.labels.targets))}" for model in models]
        raise several("The workspaces share no label's name:", names)
    for model, match in zip(models, matches, strict=True):
        if others := sorted(model.labels.targets.keys() - {match[name] for name in labels}):
            warn(f"These labels of {model.root} are left out, as not every model has them: {first_few(others)}.")
        if model is not models[0]:
            check_same_references(models[0], model, cases, {name: match[name] for name in labels})
    scores = [
        {case: {name: rows[match[name]] for name in labels} for case, rows in model.scores.targets.items()}
        for model, match in zip(models, matches, strict=True)
    ]
    patients = _patients(cases, groups, [model.patients for model in models], (m.validity.dataset for m in models))
    return SharedScores([*scores], cases, labels, patients)


def scores_of_masks(
    paths: Sequence[Path], truth: Path, groups: Path | None, dataset_json: Path | None, label: str | None
) -> SharedScores:
    """Scores folders of masks against the references. A workspace stands for its out-of-fold masks."""
    models = {path: open_validated(Workspace(path)) for path in paths if _is_workspace(path)}
    workspace = next(iter(models), None)
    label = label or (planned_label(truth, workspace) if workspace else None)
    pairings = [
        _pair_validation(models[path], truth, label) if path in models else find_pairs(path, truth, label)
        for path in paths
    ]
    _refuse_failed([problem for found in pairings for problem in found.problems.values()])
    for path, found in zip(paths, pairings, strict=True):
        leave_out_trained_on(found, path)
        if found.no_reference:
            warn(f"These masks of {path} have no reference, and are left out: {first_few(found.no_reference)}.")
    cases = _shared_cases(paths, [found.pairs for found in pairings])
    if unpredicted := sorted(set.intersection(*(set(found.no_prediction) for found in pairings))):
        warn(f"No model has a mask of {counted(len(unpredicted), 'reference')}: {first_few(unpredicted)}.")
    shown = {name: case.patient for name, case in pairings[0].cases.items() if case.patient}
    patients = _patients(cases, groups, [shown, *(model.patients for model in models.values())], [pairings[0].dataset])

    for found in pairings:
        found.pairs = {case: found.pairs[case] for case in cases}
    labels = _settle_labels(pairings, truth, workspace, dataset_json)
    # They are scored as one, so that all have the same labels, also where those are read off the masks.
    pairs = {f"{n} {case}": pair for n, found in enumerate(pairings) for case, pair in found.pairs.items()}
    evaluation, failed = score_pairs(pairs, labels, tolerance=None)
    _refuse_failed(list(failed.values()))
    assert evaluation
    targets = evaluation.targets
    scores = [{case: targets[f"{n} {case}"] for case in cases} for n in range(len(paths))]
    return SharedScores([*scores], cases, list(next(iter(targets.values()))), patients)


def _pair_validation(model: ValidatedModel, truth: Path, label: str | None) -> Pairing:
    """Pairs a workspace's out-of-fold masks, which may lie in a folder a fold, with the references."""
    masks = model.masks()
    parts = [find_pairs(folder, truth, label) for folder in dict.fromkeys(mask.parent for mask in masks.values())]
    pairs = {name: pair for part in parts for name, pair in part.pairs.items() if pair.prediction == masks.get(name)}
    return Pairing(
        pairs,
        no_prediction=sorted({name for part in parts for name in (*part.no_prediction, *part.pairs)} - pairs.keys()),
        no_reference=sorted(masks.keys() - pairs.keys()),
        problems={name: problem for part in parts for name, problem in part.problems.items()},
        cases={name: case for part in parts for name, case in part.cases.items()},
        dataset=parts[0].dataset,
    )


def _settle_labels(
    pairings: Sequence[Pairing], truth: Path, workspace: Path | None, dataset_json: Path | None
) -> Labels | None:
    """Returns the references' labels. Where nothing names those, all masks must number their labels alike."""
    if known_labels(None, dataset_json, truth):
        workspace, dataset_json = None, dataset_json or description_near(truth)
    else:
        masks = [pair.prediction for found in pairings for pair in found.pairs.values()]
        _check_values_agree([mask for mask in masks if isinstance(mask, Path)])
    first, *others = (settle_labels(found, truth, workspace, dataset_json) for found in pairings)
    if any(labels != first for labels in others):
        raise AutosegError(f"The models have different labels. {_NAME_THEM}")
    return first


def _check_values_agree(masks: Sequence[Path]) -> None:
    values_of, name_of = dict[str, tuple[int, ...]](), dict[tuple[int, ...], str]()
    for mask in masks:
        for name, values in (labels_in_receipt(mask) or {}).items():
            if not is_unnamed(name) and (
                values_of.setdefault(name, values) != values or name_of.setdefault(values, name) != name
            ):
                raise AutosegError(
                    f"{mask} has '{name}' as {'+'.join(map(str, values))}, unlike other masks here. {_NAME_THEM}"
                )


def _refuse_failed(problems: Sequence[str]) -> None:
    """Refuses to go on without the cases that fail, which could flatter the model whose masks they are."""
    if problems:
        raise several("Not every case could be scored:", list(dict.fromkeys(problems)))


def _shared_cases(paths: Sequence[Path], cases: Sequence[Collection[str]]) -> list[str]:
    shared = set.intersection(*map(set, cases))
    if not shared:
        lines = [f"{path}: {first_few(sorted(names), 3)}" for path, names in zip(paths, cases, strict=True)]
        raise several("The models share no case. Train the same folds, or predict the same scans:", lines)
    for path, names in zip(paths, cases, strict=True):
        if others := sorted(set(names) - shared):
            warn(f"These cases of {path} are left out, as not every model has them: {first_few(others)}.")
    return sorted(shared)


def _patients(
    cases: Sequence[str], groups: Path | None, known: Sequence[Mapping[str, object]], datasets: Iterable[Dataset | None]
) -> dict[str, str]:
    """Returns each case's patient. Cases are one patient if the CSV, the layout or any workspace says so."""
    others = {name for dataset in datasets if dataset for name in scan_names(dataset)}
    keys = [*known, *([read_groups(groups, cases, others)] if groups else [])]
    names = sorted({*cases, *(name for key in keys for name in key)})
    patients = join_patients(names, *keys)
    if not groups and len(patients) == len(names):
        say("Each case counts as a patient. If some are of one patient, give --groups, or p will be too small.")
    return {name: patient[0] for patient in patients for name in patient}
