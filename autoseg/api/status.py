"""`autoseg status`."""

from typing import Any

from autoseg.core.files import read_json
from autoseg.plans.selection import Selection
from autoseg.reports.status import FoldStatus, Status, print_status
from autoseg.storage.runs import current_runs, current_selection, has_seen_all
from autoseg.storage.workspace import Run, Workspace, find_workspace
from autoseg.workflows.arguments import PathLike


def status(*, workspace: PathLike | None = None) -> Status:
    """Prints and returns what is trained, its scores, and the next command."""
    space = find_workspace(workspace)
    plan, selection = space.plan(), current_selection(space)
    folds = [_describe(space, run) for run in space.runs()]
    begun = {fold.configuration for fold in folds}
    untrained = [name for name in plan.configurations if name not in begun]
    result = Status(folds, untrained, selection, _next_command(space, folds, selection))
    print_status(result, plan)
    return result


def _describe(space: Workspace, run: Run) -> FoldStatus:
    length = run.model().length
    if not run.finished:
        state: Any = "training" if space.is_locked(run.lock_name) else "stale" if run.stale else "stopped"
        return FoldStatus(run.configuration, run.fold, state, length, run.train_state().done, None, {})
    dice, by_label = run.outcome().dice, {}
    if dice is not None:
        scores = read_json(run.scores_file, dict)
        by_label = {scores["names"][value]: label["dice"] for value, label in scores["labels"].items()}
    return FoldStatus(run.configuration, run.fold, "stale" if run.stale else "finished", length, 1, dice, by_label)


def _next_command(space: Workspace, folds: list[FoldStatus], selection: Selection | None) -> str:
    plan = space.plan()
    if plan.dataset is None:
        return f"autoseg plan DATASET{space.option}"
    waiting = (space.is_locked(run.lock_name) for run in space.pending())
    if any(fold.state == "training" for fold in folds) or any(waiting):
        return f"autoseg status{space.option}"
    # A cascade's command also resumes its coarse stage, so it comes first.
    requests = [(run.configuration, run.fold) for run in space.pending()]
    due = requests + [(fold.configuration, fold.fold) for fold in folds if fold.state != "finished"]
    if due := [(name, fold) for name, fold in due if name in plan.configurations]:
        return space.train_command(*due[0])
    if not any(fold.state == "finished" for fold in folds):
        return space.train_command(plan.default, "0" if read_json(space.splits_file, list) else "all")
    validated = any(fold.dice is not None and fold.state == "finished" for fold in folds)
    outdated = {run.fold for run in current_runs(space)} == {"all"}  # whatever was validated is of an earlier plan
    if validated and not outdated and not (selection and has_seen_all(space, selection)):
        return f"autoseg select{space.option}"
    return f"autoseg predict -i SCANS -o MASKS{space.option}"
