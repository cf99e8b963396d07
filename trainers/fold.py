"""One stage of one fold from start to finish: preprocess, train, validate."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.files import write_json
from autoseg.core.parallel import map_cases
from autoseg.core.progress import say, warn
from autoseg.core.units import format_duration
from autoseg.datasets.layouts import Case
from autoseg.evaluation.overlap import Evaluation
from autoseg.inference.loading import load_stage
from autoseg.inference.predictor import CasePredictor
from autoseg.inference.stage import Stage
from autoseg.plans.model import Outcome, RoiRule, TrainingSpec, TrainState
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import save_tensors
from autoseg.storage.workspace import Run
from autoseg.trainers.assignment import Assignment
from autoseg.trainers.cache import CachedCase, cached_cases, fill
from autoseg.trainers.distributed import DistributedContext
from autoseg.trainers.handovers import training_for
from autoseg.trainers.handovers.base import Pair
from autoseg.trainers.loop import Clock, fit
from autoseg.trainers.patch_validation import PatchSchedule, PatchValidator
from autoseg.trainers.trainer import Trainer
from autoseg.trainers.transfer import PretrainedWeights, copy_shared_levels, transfer
from autoseg.trainers.validation import rehearse, try_one, validate

_LEAST_TRAINING = 0.05  # of the budget, should the rest take far longer than was foreseen
_EXIT_SECONDS = {"cpu": 0.7, "mps": 0.7, "cuda": 2.0}  # to unload torch, and with CUDA to end the loading processes


@dataclass(frozen=True)
class Job:
    run: Run
    model: TrainingSpec
    runtime: Runtime
    cache: Path
    training: dict[Case, str]  # with the digest of each one's files
    validation: dict[Case, tuple[int, ...]]  # with the shape that each is resampled to
    patches: PatchSchedule | None  # for the validation Dice along the run
    held_out: Sequence[str]  # of the training cases, for early stopping
    effort: float  # the expected work of predicting, relative to one sweep
    started: float  # on `time.monotonic`'s clock
    trained_for: str | None
    dist: DistributedContext
    pretrained: PretrainedWeights | None


def train_fold(job: Job) -> tuple[Outcome, Evaluation | None]:
    """Trains and validates, from the run's checkpoint if it has one. The caller holds the fold's lock."""
    run, model, handover = job.run, job.model, training_for(job.model.configuration)
    cases, coarse, rule = _prepare(job)
    held = [entry for case, entry in zip(job.training, cases, strict=True) if case.name in job.held_out]
    training, weights = [entry for entry in cases if entry not in held], rule.class_weights if rule else None
    assignment = Assignment(
        folder=run.folder, model=model, runtime=job.runtime, cases=training, held_out=held, class_weights=weights
    )
    trainer, sampler, held_out = assignment.hand_out(job.dist)
    origin, title = job.started - trainer.start.seconds, f"{run.configuration}, fold {run.fold}"
    if trainer.start.steps:
        say(f"Resuming {title} at step {trainer.start.steps}, {trainer.start.done:.0%} done.")

    def predictor() -> CasePredictor:
        """Returns a predictor with the weights as they are now."""
        return CasePredictor(Stage(model, [trainer.network.eval()], job.runtime), coarse, rule)

    def revise() -> float:
        return _end(job, origin) - try_one(predictor(), job.validation)

    validator = _patch_validator(job, trainer, coarse)
    deadline = _deadline(job, predictor(), handover.effort(cases) or job.effort, origin, trainer.start.done)
    predictable = handover.predictable and not model.configuration.window.scouted
    clock = Clock(origin, deadline, revise if job.validation and not predictable else None)
    state = fit(trainer, sampler, held_out, clock, f"Training {title}", validator)
    trainer.final_weights.finish()
    handover.finish(trainer.network, model.labels, rule)
    save_tensors(run.weights_file, trainer.network.state_dict(), {"format_version": "1"})

    evaluation, observed = validate(predictor(), list(job.validation), run.masks) if job.validation else (None, {})
    if evaluation:
        write_json(run.scores_file, evaluation.to_json())
    outcome = Outcome(
        steps=state.steps,
        seconds=round(time.monotonic() - origin, 1),
        loading_share=round(state.loading_seconds / state.step_seconds, 3),
        dice=evaluation.mean["dice"] if evaluation else None,
        trained_for=job.trained_for,
        **observed,
    )
    write_json(run.outcome_file, outcome)
    run.clear()
    return outcome, evaluation


def _prepare(job: Job) -> tuple[list[CachedCase], Stage | None, RoiRule | None]:
    """Preprocesses the training cases, runs any coarse stage on them, and stores any pretrained start."""
    run, model = job.run, job.model
    for leftover in run.folder.rglob(".partial-*"):  # also of other machines, which the lock keeps out
        leftover.unlink()
    cases = _preprocess(job.training, job.cache, model)
    write_json(run.model_file, model)
    run.request_file.unlink(missing_ok=True)
    previous = run.previous()
    coarse = load_stage([previous], job.runtime) if previous else None
    if (job.pretrained or model.configuration.method.warm_start) and not run.checkpoint_file.exists():
        # As a checkpoint of step 0, it is also where the other processes start, and where a diverging run returns.
        first = Trainer(model, job.runtime, run)
        if job.pretrained:
            whose = "its own weights" if model.continues else "the weights of --init"
            say(f"Starting from {whose}: {transfer(job.pretrained, model, first.network)}.")
        elif coarse:
            copy_shared_levels(coarse.networks[0], first.network)
        first.save(TrainState())
    if not (previous and coarse):
        return cases, None, None
    pairs = _pair_up(job, job.training, cases, previous.model())
    return [pair.fine for pair in pairs], coarse, training_for(model.configuration).prepare(coarse, pairs, model, run)


def _patch_validator(job: Job, trainer: Trainer, coarse: Stage | None) -> PatchValidator | None:
    """Prepares a few validation cases as the training cases were. A fault in one stops no training."""
    if not job.patches:
        return None
    try:
        cases = _preprocess(job.patches.cases, job.cache, job.model)
    except AutosegError as error:
        warn(f"The run will have no curve of its validation Dice. {error}")
        return None
    if coarse and (previous := job.run.previous()):
        pairs = _pair_up(job, job.patches.cases, cases, previous.model())
        training_for(job.model.configuration).prepare_unseen(coarse, pairs, job.model, job.run)
        cases = [pair.fine for pair in pairs]
    return PatchValidator(trainer, cases, job.patches)


def _pair_up(job: Job, keys: Mapping[Case, str], fine: Sequence[CachedCase], coarse: TrainingSpec) -> list[Pair]:
    """Preprocesses the cases for the coarse stage too, and gives each a place for that stage's result."""
    guided = (CachedCase(case.path, job.run.guides / case.path.name) for case in fine)
    return list(map(Pair, _preprocess(keys, job.cache, coarse), guided))


def _preprocess(keys: Mapping[Case, str], cache: Path, model: TrainingSpec) -> list[CachedCase]:
    entries = dict(zip(keys, cached_cases(cache, model, keys.values()), strict=True))
    if missing := [case for case, entry in entries.items() if not entry.is_whole]:
        map_cases("Preprocessing", lambda case: fill(entries[case], case, model), missing)
    return list(entries.values())


def _end(job: Job, origin: float) -> float:
    """Returns when validation must be done for the command to end with the budget."""
    return origin + (job.model.length.seconds or 0) - _EXIT_SECONDS[job.runtime.kind]


def _deadline(job: Job, predictor: CasePredictor, effort: float, origin: float, done: float) -> float:
    """Returns when training must stop for validation to end with the budget."""
    if (budget := job.model.length.seconds) is None or done >= 1:
        return float("inf")
    reserve = rehearse(predictor, list(job.validation), list(job.validation.values()), effort) if job.validation else 0
    deadline = _end(job, origin) - reserve
    earliest = time.monotonic() + _LEAST_TRAINING * budget * (1 - done)
    if earliest > deadline + 0.1 * budget:
        warn(
            f"Preprocessing and validation are slower than foreseen, so this fold will take about "
            f"{format_duration(budget + earliest - deadline)} and hardly train. Give it a longer --time."
        )
    return max(deadline, earliest)
