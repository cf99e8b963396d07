"""`autoseg evaluate`."""

import math
from pathlib import Path

from autoseg.core.errors import AutosegError, several
from autoseg.core.files import write_bytes, write_json
from autoseg.core.progress import say
from autoseg.datasets.inputs import find_scans
from autoseg.datasets.layouts import find_cases
from autoseg.datasets.scans import Scan
from autoseg.evaluation.overlap import Evaluation
from autoseg.evaluation.pairs import find_pairs
from autoseg.evaluation.scoring import score_pairs
from autoseg.io.formats import format_of
from autoseg.reports.page import evaluation_page, view_of_pair
from autoseg.reports.sheets import scores_csv
from autoseg.reports.tables import print_scores
from autoseg.storage.outputs import save_result
from autoseg.storage.results import check_replaceable
from autoseg.storage.workspace import find_workspace
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.naming import known_labels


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
    pairs, problems = find_pairs(source, truth)
    labels = known_labels(workspace, dataset_json, truth)
    if labels is None and any(format_of(path) == "dicom" for pair in pairs.values() for path in (pair[0], *pair[1])):
        try:
            labels = find_workspace(None).plan().labels
        except AutosegError:
            raise AutosegError("DICOM has its labels by name. Give their values with -w or --dataset-json.") from None
    files = {kind: to_path(path) for kind, path in (("json", json), ("csv", csv), ("html", html)) if path is not None}
    for kind, path in files.items():
        check_replaceable(path, kind)
    evaluation, unscored = score_pairs(pairs, labels, tolerance)
    if evaluation:
        print_scores(evaluation, cases=True)
        if "json" in files:
            write_json(files["json"], evaluation.to_json())
        if "csv" in files:
            save_result(files["csv"], scores_csv(evaluation))
        if "html" in files:
            images = _scans(truth, scans)
            images = {name.removesuffix("_0000"): scan for name, scan in images.items()} | images
            page = evaluation_page(evaluation, lambda name: view_of_pair(pairs[name], images.get(name), labels))
            write_bytes(files["html"], page)
    if (problems := problems + unscored) or not evaluation:
        raise several(f"{len(problems)} masks could not be scored:", problems)
    return evaluation


def _scans(references: Path, given: PathLike | None) -> dict[str, Scan]:
    """To draw on: those given, or else the images of the dataset that the references belong to."""
    if given is not None:
        return {scan.name: scan for scan in find_scans(to_path(given), ["any"]).scans}
    folder = (references if references.is_dir() else references.parent).absolute()
    if not any(path.name.lower() in ("images", "imagestr") for path in folder.parent.iterdir()):
        say("The page draws the masks on grey. --scans names the scans to draw them on.")
        return {}
    return {case.name: case.scan for case in find_cases(folder.parent).cases if case.label.parent == folder}
