"""`train --continue`: a finished fold goes on from its own weights, on the dataset as it is now."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import file_digest, read_json, write_json
from autoseg.core.record import Record
from autoseg.plans.model import TrainingSpec
from autoseg.plans.provenance import History, Round
from autoseg.storage.model import load_network
from autoseg.storage.validity import known_to, same_channels
from autoseg.storage.workspace import Run, Workspace
from autoseg.trainers.handovers import training_for
from autoseg.workflows.pretrained import Start, store_pretrained, stored_pretrained
from autoseg.workflows.project import Project
from autoseg.workflows.provenance import seen_of

Continued = tuple[TrainingSpec, Start]


class _Earlier(Record):
    weights: str  # their digest, which names their copy in the workspace
    model: TrainingSpec
    rounds: tuple[Round, ...] = ()


class _Continuing(Record):
    """continuing.json: where each fold of an unfinished command started, so that the same command resumes."""

    format_version: Literal[1] = 1
    folds: dict[str, _Earlier]


def _pending(space: Workspace) -> dict[str, _Earlier]:
    return dict(read_json(space.continuing_file, _Continuing).folds) if space.continuing_file.exists() else {}


def begin_continuing(project: Project, runs: Sequence[Run], planned: Collection[str]) -> dict[Run, Continued]:
    """Returns the earlier model and weights of each fold and of its coarse stage, or refuses before any has begun.

    `planned` names the cases that the workspace knew before this command.
    """
    pending, starts = _pending(project.space), {}
    for run in runs:
        starts[run] = model, start = _continued(project, run, pending, planned)
        if name := model.configuration.previous_stage:
            coarse = project.space.run(name, run.fold)
            starts[coarse] = _, coarse_start = _continued(project, coarse, pending, planned)
            starts[run] = model, replace(start, history=_joined(coarse_start.history, start.history))
    write_json(project.space.continuing_file, _Continuing(folds=pending))
    return starts


def _continued(project: Project, run: Run, pending: dict[str, _Earlier], planned: Collection[str]) -> Continued:
    """Returns where one stage starts, and notes that in `pending`."""
    space, earlier = project.space, pending.get(run.lock_name)
    # Another `train` may have replaced the fold since a command was stopped.
    if earlier and (not run.finished or run.model().init == earlier.weights):
        model, start = earlier.model, replace(stored_pretrained(space, earlier.weights), rounds=earlier.rounds)
    else:
        model, start = _finished(project, run)
        if not run.provenance_file.exists():
            start = replace(start, history=_presumed_history(project, run, planned))
        store_pretrained(space, start)
    if not same_channels(model.preparation.channel_names, project.plan.preparation.channel_names):
        raise AutosegError(f"{run.folder} was trained on other channels. Fine-tune it in a new workspace, with --init.")
    if not model.configuration.is_single_network and model.labels != project.plan.labels:
        raise AutosegError(f"{run.folder} is several networks, which cannot take on other labels. Train it anew.")
    if seen := sorted(known_to(start.history, project.fingerprint) & set(project.split(run.fold).val)):
        raise AutosegError(
            f"Fold {run.fold} would now be validated on {first_few(seen)}, and has trained on their patients. "
            f"Move them to its training cases in {space.splits_file}, or train it anew without --continue."
        )
    pending[run.lock_name] = _Earlier(weights=start.digest, model=model, rounds=start.rounds)
    return model, replace(start, continues=model.family)


def _finished(project: Project, run: Run) -> Continued:
    if not run.finished:
        command = project.space.train_command(run.configuration, run.fold)
        raise AutosegError(
            f"There is no finished fold {run.fold} of {run.configuration} to go on from. Run `{command}` to its end."
        )
    network = load_network(model := run.model(), run)
    training_for(model.configuration).reopen(
        network, model.labels, run.roi_rule() if run.region_file.exists() else None
    )
    rounds = (*run.earlier_rounds(), Round(family=model.family, steps=run.outcome().steps))
    return model, Start(model, network.state_dict(), file_digest(run.weights_file), run.history(), rounds=rounds)


def _joined(coarse: History, fine: History) -> History:
    """Returns all that a cascade has seen, since its coarse stage may have gone on alone."""
    trainings = dict.fromkeys((*coarse.trainings, *fine.trainings))
    return History(trainings=tuple(trainings), complete=coarse.complete and fine.complete)


def _presumed_history(project: Project, run: Run, planned: Collection[str]) -> History:
    """A fold of the first release has no record. It may have trained on any planned case that it was not scored on."""
    trained = set(planned) - set(run.validated())
    cases, model = [case for case in project.fingerprint.cases if case.name in trained], run.model()
    return History(trainings=(seen_of(cases, model),), complete=model.init is None)


def end_continuing(space: Workspace, runs: Collection[Run]) -> None:
    """Forgets those folds' starts, so that the next --continue goes on from where they are now."""
    with space.lock("plan", wait=True):
        done = {run.lock_name for run in runs}
        if pending := {name: earlier for name, earlier in _pending(space).items() if name not in done}:
            write_json(space.continuing_file, _Continuing(folds=pending))
        else:
            space.continuing_file.unlink(missing_ok=True)
