"""`autoseg status`."""

import contextlib
from typing import Any

from autoseg.core.errors import AutosegError
from autoseg.core.progress import warn
from autoseg.plans.selection import Selection
from autoseg.reports.status import FoldStatus, Status, print_status
from autoseg.storage.drafts import Drafts
from autoseg.storage.runs import choose_model, continue_command, current_runs, current_selection, has_seen_all
from autoseg.storage.scores import known_scores, validation_of, with_headline
from autoseg.storage.validity import NO_RECORD, Validity
from autoseg.storage.workspace import Run, find_workspace
from autoseg.workflows.arguments import PathLike


def status(*, workspace: PathLike | None = None) -> Status:
    """Prints and returns what is trained, its scores, and the next command."""
    space = find_workspace(workspace)
    validity = Validity(space)
    plan, selection = validity.plan, current_selection(validity)
    folds = [_describe(validity, run) for run in space.runs()]
    begun = {fold.configuration for fold in folds}
    untrained = [name for name in plan.configurations if name not in begun]
    model = scores = None
    with contextlib.suppress(AutosegError):  # nothing is trained, or `select` has yet to choose
        chosen = choose_model(validity, selection)
        model, scores = str(chosen), known_scores(validity, chosen)
        selection = selection and with_headline(selection, chosen, scores)
    if any(run.validated() and run.has_unknown_start for run in space.runs()):
        warn(f"Training started from a model that has no record of its cases. {NO_RECORD}")
    drafts = _waiting_drafts(validity)
    command = _next_command(validity, folds, selection, has_edits=any(drafts.values()))
    result = Status(folds, untrained, selection, command, model, scores, drafts)
    print_status(result, plan, validity.fingerprint.patient_of)
    return result


def _describe(validity: Validity, run: Run) -> FoldStatus:
    title = run.configuration, run.fold
    length = run.model().length
    if not run.finished:
        state: Any = "training" if validity.space.is_locked(run.lock_name) else "stale" if run.stale else "stopped"
        return FoldStatus(*title, state, length, run.train_state().done, None, {})
    if objection := validity.objection(run):
        return FoldStatus(*title, "stale" if run.stale else "outdated", length, 1, None, {}, objection)
    means = validation_of([run]).target_means if run.validated() else {}
    return FoldStatus(*title, "finished", length, 1, run.outcome().dice, {n: row["dice"] for n, row in means.items()})


def _waiting_drafts(validity: Validity) -> dict[str, bool]:
    drafts, labelled = (
        Drafts(validity.space),
        {case.name for case in validity.dataset.cases} if validity.dataset else (),
    )
    return {name: drafts.is_edited(name) for name in drafts.files if name in drafts.records and name not in labelled}


def _next_command(validity: Validity, folds: list[FoldStatus], selection: Selection | None, *, has_edits: bool) -> str:
    space, plan = validity.space, validity.plan
    if plan.dataset is None or validity.needs_plan:
        return f"autoseg plan DATASET{space.option}"
    waiting = (space.is_locked(run.lock_name) for run in space.pending())
    if any(fold.state == "training" for fold in folds) or any(waiting):
        return f"autoseg status{space.option}"
    # A cascade's command also resumes its coarse stage, so it comes first.
    requests = [(run.configuration, run.fold) for run in space.pending()]
    due = requests + [(fold.configuration, fold.fold) for fold in folds if fold.state != "finished"]
    if due := [(name, fold) for name, fold in due if name in plan.configurations and validity.split(fold)]:
        return space.train_command(*due[0])
    if not any(fold.state == "finished" for fold in folds):
        return space.train_command(plan.default, "0" if validity.splits else "all")
    if has_edits:
        return f"autoseg accept{space.option}"
    if command := continue_command(validity):
        return command
    validated = any(fold.dice is not None and fold.state == "finished" for fold in folds)
    outdated = {run.fold for run in current_runs(space)} == {"all"}  # whatever was validated is of an earlier plan
    if validated and not outdated and not (selection and selection.dice is not None and has_seen_all(space, selection)):
        return f"autoseg select{space.option}"
    return f"autoseg predict -i SCANS -o MASKS{space.option}"
