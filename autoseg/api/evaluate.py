"""`autoseg evaluate`."""

import math
from collections.abc import Sequence
from typing import Any

from autoseg.core.errors import AutosegError, first_few, several
from autoseg.core.files import write_bytes, write_json
from autoseg.core.progress import say, warn
from autoseg.core.units import counted
from autoseg.datasets.inputs import find_scans
from autoseg.datasets.scans import Scan
from autoseg.evaluation.overlap import Evaluation
from autoseg.evaluation.pairs import Pairing
from autoseg.evaluation.scoring import score_pairs
from autoseg.reports.page import evaluation_page, view_of_pair
from autoseg.reports.sheets import scores_csv
from autoseg.reports.tables import print_scores
from autoseg.storage.outputs import save_result
from autoseg.storage.results import check_replaceable
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.evaluating import are_whole_folds, as_path, pair_up, planned_label, settle_labels
from autoseg.workflows.trained_on import trained_on


def evaluate(
    predictions: Any,
    references: Any,
    *,
    json: PathLike | None = None,
    csv: PathLike | None = None,
    html: PathLike | None = None,
    scans: PathLike | None = None,
    tolerance: float = 2.0,
    workspace: PathLike | None = None,
    dataset_json: PathLike | None = None,
    label: str | None = None,
    subset: bool = False,
    spacing: Sequence[float] | None = None,
) -> Evaluation:
    """Scores each mask against the reference of the same name, and prints a table.

    Each side is a path, or an image as `Predictor` takes it, or a list or a mapping by name of those. Arrays of three
    axes need their `spacing`. The references may be a dataset in any layout, whose labels `label` picks.
    Names, regions and the ignore label come from the workspace or `dataset_json`, or else from the references'
    dataset.json. `tolerance` is the surface Dice's, in millimetres. The `html` page draws the masks on `scans`.
    A mask that cannot be scored is an error, raised once the others are reported. So is a reference without a mask,
    unless `subset`, or the masks are one file or whole folds of validation.
    """
    if not 0 <= tolerance < math.inf:
        raise AutosegError(f"--tolerance must be 0 or more millimetres, not {tolerance}.")
    label = label or planned_label(as_path(references), workspace)
    source, found = as_path(predictions), pair_up(predictions, references, label, spacing)
    labels = settle_labels(found, as_path(references), workspace, dataset_json)
    files = {kind: to_path(path) for kind, path in (("json", json), ("csv", csv), ("html", html)) if path is not None}
    for kind, path in files.items():
        check_replaceable(path, kind)
    evaluation, failed = score_pairs(found.pairs, labels, tolerance)
    failed = found.problems | failed
    if evaluation:
        unscored = {"no_prediction": found.no_prediction, "no_reference": found.no_reference, "failed": failed}
        seen = [name for name in trained_on(found) if name not in failed]
        if "json" in files:  # before any printing, which a closed pipe would end
            write_json(files["json"], evaluation.to_json() | {"unscored": unscored, "trained_on": seen})
        if "csv" in files:
            save_result(files["csv"], scores_csv(evaluation))
        if "html" in files:
            images = _scans(found, scans)
            page = evaluation_page(evaluation, lambda name: view_of_pair(found.pairs[name], images.get(name), labels))
            write_bytes(files["html"], page)
        print_scores(evaluation, cases=True)
        if seen:
            warn(
                f"These scores show the model's fit and are no test, as it was trained on the patients of "
                f"{first_few(seen)}. `autoseg report` gives its scores on patients that it has not seen."
            )
    for lack, names in (("reference", found.no_reference), ("prediction", found.no_prediction)):
        if names:
            warn(f"Not scored, for lack of a {lack}: {first_few(names)}.")
    problems = list(failed.values())
    is_partial = subset or (source and source.is_file()) or are_whole_folds([*found.pairs], source, workspace)
    if found.no_prediction and not is_partial:
        problems.append(
            f"The scores leave out {counted(len(found.no_prediction), 'reference')} for lack of a prediction. "
            "Predict those too, or give --subset if that is meant."
        )
    if problems or not evaluation:
        raise several("Not every case could be scored:", problems)
    return evaluation


def _scans(found: Pairing, given: PathLike | None) -> dict[str, Scan]:
    """Returns the scans to draw on: those given, or else those of the dataset that the references belong to."""
    if given is not None:
        scans = {scan.name: scan for scan in find_scans(to_path(given), ["any"]).scans}
        return {name.removesuffix("_0000"): scan for name, scan in scans.items()} | scans
    if not found.cases:
        say("The page draws the masks on grey. --scans names the scans to draw them on.")
    return {name: case.scan for name, case in found.cases.items()}
