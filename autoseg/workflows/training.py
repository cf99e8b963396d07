"""Training some folds of a workspace in turn."""

import contextlib
from dataclasses import replace
from time import monotonic

from autoseg.plans.budget import DeviceKind
from autoseg.plans.model import Outcome
from autoseg.storage.workspace import Run, Workspace
from autoseg.trainers.distributed import DistributedContext
from autoseg.workflows.continuing import Continued, begin_continuing, end_continuing
from autoseg.workflows.project import open_project
from autoseg.workflows.replanning import TrainingRequest, settle_plan
from autoseg.workflows.stages import FoldTraining


def train_folds(
    space: Workspace, request: TrainingRequest, kind: DeviceKind, dist: DistributedContext, seed: int, started: float
) -> dict[str, Outcome]:
    """Returns the outcomes by fold. The first fold's time counts from `started`."""
    outcomes = {}
    with contextlib.ExitStack() as stack:
        with space.lock("plan", wait=True):
            planned = space.fingerprint().patient_of.keys()
            project = open_project(space, "new" if request.continues else "changed")
            project, machine, pretrained = settle_plan(project, request, kind, dist)
            name, configuration = request.choose(project.plan)
            runs = [space.run(name, fold) for fold in request.folds]
            earlier = begin_continuing(project, runs, planned) if request.continues else {}
            # From here the plan is in use, and a fold that starts on another machine must not replace it.
            stack.enter_context(runs[0].claimed())
        length = request.length or project.plan.length.share(configuration.time_share)
        for fold in request.folds:
            training = FoldTraining(project, fold, machine, seed, dist, pretrained, pretrained)
            if request.continues:
                training = _going_on(training, name, earlier)
                configuration = training.project.plan.configurations[name]
            outcomes[fold] = training.train(name, configuration, length, started)
            started = monotonic()
    if request.continues:
        end_continuing(space, earlier)
    return outcomes


def _going_on(training: FoldTraining, name: str, earlier: dict[Run, Continued]) -> FoldTraining:
    """Returns the fold's training with each stage as it was trained, whatever has been planned since."""
    project = training.project
    stages = {run.configuration: stage for run, stage in earlier.items() if run.fold == training.fold}
    model, start = stages[name]
    configurations = project.plan.configurations | {stage: spec.configuration for stage, (spec, _) in stages.items()}
    plan = project.plan.model_copy(update={"preparation": model.preparation, "configurations": configurations})
    coarse = stages[previous][1] if (previous := model.configuration.previous_stage) else None
    return replace(training, project=replace(project, plan=plan), pretrained=start, coarse_pretrained=coarse)
