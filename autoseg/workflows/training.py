"""Training some folds of a workspace in turn."""

import contextlib
from dataclasses import replace
from time import monotonic

from autoseg.plans.budget import DeviceKind
from autoseg.plans.model import Outcome
from autoseg.storage.workspace import Workspace
from autoseg.trainers.distributed import DistributedContext
from autoseg.workflows.continuing import begin_continuing, end_continuing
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
            if request.continues:  # as it was trained, whatever has been planned since
                model, pretrained = earlier[fold]
                project = replace(project, plan=project.plan.replace(preparation=model.preparation))
                configuration = model.configuration
            training = FoldTraining(project, fold, machine, seed, dist, pretrained)
            outcomes[fold] = training.train(name, configuration, length, started)
            started = monotonic()
    if request.continues:
        end_continuing(space, runs)
    return outcomes
