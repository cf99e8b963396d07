"""`train --continue`: a finished fold goes on from its own weights, on the dataset as it is now."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import read_json, write_json
from autoseg.core.record import Record
from autoseg.plans.model import TrainingSpec
from autoseg.plans.provenance import History
from autoseg.storage.validity import known_to, same_channels
from autoseg.storage.workspace import Run, Workspace
from autoseg.workflows.pretrained import Start, start_from, store_pretrained, stored_pretrained
from autoseg.workflows.project import Project
from autoseg.workflows.provenance import seen_of


class _Earlier(Record):
    weights: str  # their digest, which names their copy in the workspace
    model: TrainingSpec


class _Continuing(Record):
    """continuing.json: where each fold of an unfinished command started, so that the same command resumes."""

    format_version: Literal[1] = 1
    folds: dict[str, _Earlier]


def _pending(space: Workspace) -> dict[str, _Earlier]:
    return dict(read_json(space.continuing_file, _Continuing).folds) if space.continuing_file.exists() else {}


def begin_continuing(
    project: Project, runs: Sequence[Run], planned: Collection[str]
) -> dict[str, tuple[TrainingSpec, Start]]:
    """Returns each fold's earlier model and its weights, or refuses before any fold has begun.

    `planned` names the cases that the workspace knew before this command.
    """
    space, pending, starts = project.space, _pending(project.space), {}
    for run in runs:
        earlier = pending.get(run.lock_name)
        # Another `train` may have replaced the fold since a command was stopped.
        if earlier and (not run.finished or run.model().init == earlier.weights):
            model, start = earlier.model, stored_pretrained(space, earlier.weights)
        else:
            model, start = _finished_model(project, run), start_from(run)
            if not run.provenance_file.exists():
                start = replace(start, history=_presumed_history(project, run, planned))
            store_pretrained(space, start)
        if not same_channels(model.preparation.channel_names, project.plan.preparation.channel_names):
            raise AutosegError(
                f"{run.folder} was trained on other channels. Fine-tune it in a new workspace, with --init."
            )
        if seen := sorted(known_to(start.history, project.fingerprint) & set(project.split(run.fold).val)):
            raise AutosegError(
                f"Fold {run.fold} would now be validated on {first_few(seen)}, and has trained on their patients. "
                f"Move them to its training cases in {space.splits_file}, or train it anew without --continue."
            )
        pending[run.lock_name] = _Earlier(weights=start.digest, model=model)
        starts[run.fold] = model, replace(start, continues=model.family)
    write_json(space.continuing_file, _Continuing(folds=pending))
    return starts


def _finished_model(project: Project, run: Run) -> TrainingSpec:
    title = f"{run.fold} of {run.configuration}"
    if not run.finished:
        command = project.space.train_command(run.configuration, run.fold)
        raise AutosegError(f"There is no finished fold {title} to go on from. Run `{command}` to its end.")
    model = run.model()
    if model.configuration.previous_stage or not model.configuration.is_single_network:
        raise AutosegError(f"Fold {title} is several networks, and --continue is for one. Train it anew.")
    return model


def _presumed_history(project: Project, run: Run, planned: Collection[str]) -> History:
    """A fold of the first release has no record. It may have trained on any planned case that it was not scored on."""
    trained = set(planned) - set(run.validated())
    cases, model = [case for case in project.fingerprint.cases if case.name in trained], run.model()
    return History(trainings=(seen_of(cases, model),), complete=model.init is None)


def end_continuing(space: Workspace, runs: Sequence[Run]) -> None:
    """Forgets those folds' starts, so that the next --continue goes on from where they are now."""
    with space.lock("plan", wait=True):
        done = {run.lock_name for run in runs}
        if pending := {name: earlier for name, earlier in _pending(space).items() if name not in done}:
            write_json(space.continuing_file, _Continuing(folds=pending))
        else:
            space.continuing_file.unlink(missing_ok=True)
