"""One fold from start to finish: preprocess, train, validate."""

import time
from dataclasses import dataclass

from autoseg.datasets.layouts import Case
from autoseg.evaluation.overlap import Evaluation
from autoseg.inference.predictor import Predictor
from autoseg.networks.devices import Runtime
from autoseg.parallel import map_cases
from autoseg.plans.model import Model, Outcome
from autoseg.reports.progress import say
from autoseg.storage.files import write_json
from autoseg.storage.model import WEIGHTS, save_tensors
from autoseg.storage.workspace import Run
from autoseg.trainers.cache import CachedCase, fill
from autoseg.trainers.learner import Learner
from autoseg.trainers.loop import fit
from autoseg.trainers.sampling import Sampler
from autoseg.trainers.validation import rehearse, validate
from autoseg.units import format_duration

_LEAST_TRAINING = 0.05  # of the budget, should the rest take far longer than was foreseen
_EXIT_SECONDS = 0.7  # the interpreter unloading torch


@dataclass(frozen=True)
class Job:
    run: Run
    model: Model
    runtime: Runtime
    training: dict[Case, CachedCase]
    validation: dict[Case, tuple[int, ...]]  # with the shape that each is resampled to
    started: float  # on `time.monotonic`'s clock


def train_fold(job: Job) -> tuple[Outcome, Evaluation | None]:
    """Takes up the run's checkpoint if it has one. The caller holds the fold's lock."""
    run, model = job.run, job.model
    for leftover in run.folder.rglob(".partial-*"):
        leftover.unlink()
    if missing := [case for case, entry in job.training.items() if not entry.is_whole]:
        map_cases("Preprocessing", lambda case: fill(job.training[case], case, model), missing)
    write_json(run.model_file, model)

    learner = Learner(model, job.runtime, run.checkpoint_file)
    predictor = Predictor(model, [learner.network], job.runtime)
    origin = job.started - learner.start.seconds
    if learner.start.steps:
        say(f"Resuming fold {run.fold} at step {learner.start.steps}, {learner.start.done:.0%} done.")
    sampler = Sampler(list(job.training.values()), model.configuration, model.seed)
    deadline = _deadline(job, predictor, origin, learner.start.done)
    position = fit(
        learner, sampler, model, job.runtime, title=f"Training fold {run.fold}", origin=origin, deadline=deadline
    )
    save_tensors(run.folder / WEIGHTS, learner.network.state_dict(), {"format_version": "1"})

    evaluation = None
    if job.validation:
        learner.network.eval()
        evaluation = validate(predictor, list(job.validation), run.folder / "validation")
        write_json(run.folder / "validation.json", evaluation.to_json())
    outcome = Outcome(
        steps=position.steps,
        seconds=round(time.monotonic() - origin, 1),
        loading_share=round(position.loading_seconds / position.step_seconds, 3),
        dice=evaluation.mean["dice"] if evaluation else None,
    )
    write_json(run.outcome_file, outcome)
    run.checkpoint_file.unlink()
    return outcome, evaluation


def _deadline(job: Job, predictor: Predictor, origin: float, done: float) -> float:
    """When training must stop for validation to end with the budget."""
    if (budget := job.model.length.seconds) is None or done >= 1:
        return float("inf")
    reserve = rehearse(predictor, list(job.validation), list(job.validation.values())) if job.validation else 0
    deadline = origin + budget - reserve - _EXIT_SECONDS
    earliest = time.monotonic() + _LEAST_TRAINING * budget * (1 - done)
    if earliest > deadline + 0.1 * budget:
        say(
            f"Preprocessing and validation are slower than foreseen, so this fold will take about "
            f"{format_duration(budget + earliest - deadline)} and hardly train. Give it a longer --time."
        )
    return max(deadline, earliest)
