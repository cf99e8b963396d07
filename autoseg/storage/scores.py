"""The out-of-fold scores of a model: each case by the fold that left it out, with the model's postprocessing."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, file_digest, read_json, write_json
from autoseg.datasets.scans import name_of
from autoseg.evaluation.overlap import Evaluation
from autoseg.evaluation.summary import summarise
from autoseg.io.formats import list_images
from autoseg.plans.selection import Selection
from autoseg.storage.runs import Chosen
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import Run


def validation_of(runs: Sequence[Run]) -> Evaluation:
    """Returns the pooled scores of some validated folds as they were trained. A case counts once, by its first fold."""
    stored = [read_json(run.scores_file, dict) for run in runs]
    cases = {name: case for scores in reversed(stored) for name, case in scores["cases"].items()}
    return _evaluation(stored[0], dict(sorted(cases.items())))


def _evaluation(stored: Mapping[str, Any], cases: Mapping[str, Any]) -> Evaluation:
    labels, regions = ({name: case.get(part, {}) for name, case in cases.items()} for part in ("labels", "regions"))
    return Evaluation(labels, regions, stored["names"], stored.get("tolerance_mm"))


def shared_cases(members: Sequence[Sequence[Run]]) -> dict[str, str]:
    """Returns the fold of each case that every configuration was validated on."""
    scored = [{(run.fold, name) for run in runs for name in run.validated()} for runs in members]
    pairs = sorted(set.intersection(*scored), key=lambda pair: (int(pair[0]), pair[1]))
    first = {name: fold for fold, name in reversed(pairs)}
    return {name: fold for fold, name in pairs if first[name] == fold}


def scored_cases(validity: Validity, chosen: Chosen) -> dict[str, str]:
    """Returns the fold of each case whose score counts for a model."""
    return shared_cases([validity.valid(runs) for runs in chosen.members])


def _origins(chosen: Chosen, cases: Mapping[str, str]) -> dict[str, str]:
    """Returns a digest of all that decides each case's mask and score."""
    runs = [run for member in chosen.members for run in member if run.fold in cases.values()]
    made = {run: (file_digest(run.weights_file), run.model().data) for run in runs}
    return {
        name: digest([made[run] for run in runs if run.fold == fold], chosen.postprocessing, chosen.fast)
        for name, fold in cases.items()
    }


def stored_scores(validity: Validity, chosen: Chosen) -> Evaluation | None:
    """Returns a model's scores from cross-validation.json, if that holds them all."""
    cases = scored_cases(validity, chosen)
    with contextlib.suppress(AutosegError, KeyError):
        stored = read_json(validity.space.scores_file, dict)
        if cases and _origins(chosen, cases).items() <= stored["made_from"].items():
            return _evaluation(stored, {name: stored["cases"][name] for name in cases})
    return None


def known_scores(validity: Validity, chosen: Chosen) -> Evaluation | None:
    """Returns a model's scores if they can be had without making any mask."""
    if stored := stored_scores(validity, chosen):
        return stored
    runs = [run for run in validity.valid(chosen.members[0]) if run.validated()]
    return validation_of(runs) if runs and chosen.is_as_trained else None


def mask_files(validity: Validity, chosen: Chosen) -> dict[str, Path]:
    """Returns the masks that `known_scores` are of, by case, as far as they are still there."""
    cases = scored_cases(validity, chosen)
    if stored_scores(validity, chosen):
        folders = dict.fromkeys(cases.values(), validity.space.masks)
    else:
        folders = {run.fold: run.masks for run in chosen.members[0]}
    found = {f: {name_of(mask): mask for mask in list_images(f)} for f in set(folders.values()) if f.is_dir()}
    return {name: mask for name, fold in cases.items() if (mask := found.get(folders[fold], {}).get(name))}


def store_scores(validity: Validity, chosen: Chosen, evaluation: Evaluation) -> None:
    cases = scored_cases(validity, chosen)
    more = {"model": str(chosen), **summarise(evaluation, validity.fingerprint.patient_of).to_json(), "folds": cases}
    write_json(validity.space.scores_file, evaluation.to_json() | more | {"made_from": _origins(chosen, cases)})


def with_headline(selection: Selection, chosen: Chosen, scores: Evaluation | None) -> Selection:
    """Returns the selection with the Dice of its model as it is now, which later folds may have joined."""
    if scores:
        dice = scores.mean["dice"]
        return selection.replace(dice=dice and round(dice, 6))
    joined = sum(map(len, chosen.members)) > sum(len(member.weights) for member in selection.members.values())
    return selection.replace(dice=None) if joined else selection
