"""One stage of one fold from start to finish: preprocess, train, validate."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.files import write_json
from autoseg.core.parallel import map_cases
from autoseg.core.progress import say
from autoseg.core.units import format_duration
from autoseg.datasets.layouts import Case
from autoseg.evaluation.overlap import Evaluation
from autoseg.inference.loading import load_stage
from autoseg.inference.predictor import CasePredictor
from autoseg.inference.stage import Stage
from autoseg.networks.backbone import Backbone
from autoseg.plans.configuration import Configuration
from autoseg.plans.handover import CandidateRegion
from autoseg.plans.model import Outcome, RoiRule, TrainingSpec, TrainState
from autoseg.plans.tiles import lay_tiles
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import save_tensors
from autoseg.storage.workspace import Run
from autoseg.trainers.assignment import Assignment
from autoseg.trainers.cache import CachedCase, cached_cases, fill
from autoseg.trainers.distributed import DistributedContext
from autoseg.trainers.guides import Pair, write_coarse_labels, write_regions
from autoseg.trainers.loop import fit
from autoseg.trainers.trainer import Trainer
from autoseg.trainers.transfer import PretrainedWeights, transfer
from autoseg.trainers.validation import rehearse, try_one, validate

_LEAST_TRAINING = 0.05  # of the budget, should the rest take far longer than was foreseen
_EXIT_SECONDS = 0.7  # the interpreter unloading torch


@dataclass(frozen=True)
class Job:
    run: Run
    model: TrainingSpec
    runtime: Runtime
    cache: Path
    training: dict[Case, str]  # with the digest of each one's files
    validation: dict[Case, tuple[int, ...]]  # with the shape that each is resampled to
    held_out: Sequence[str]  # of the training cases, for early stopping
    effort: float  # the expected work of predicting, relative to one sweep
    started: float  # on `time.monotonic`'s clock
    trained_for: str | None
    dist: DistributedContext
    pretrained: PretrainedWeights | None


def train_fold(job: Job) -> tuple[Outcome, Evaluation | None]:
    """Takes up the run's checkpoint if it has one. The caller holds the fold's lock."""
    run, model = job.run, job.model
    for leftover in run.folder.rglob(".partial-*"):  # also of other machines, which the lock keeps out
        leftover.unlink()
    cases = _preprocess(job, model)
    write_json(run.model_file, model)
    run.request_file.unlink(missing_ok=True)
    coarse = roi = None
    if previous := run.previous():
        coarse = load_stage([previous], job.runtime)
        cases = [CachedCase(case.path, run.guides / case.path.name) for case in cases]
        roi = _guide(job, coarse, previous.model(), cases)

    if job.pretrained and not run.checkpoint_file.exists():
        # As a checkpoint of step 0, it is also where the other processes start, and where a diverging run returns.
        first = Trainer(model, job.runtime, run)
        say(f"Starting from the weights of --init: {transfer(job.pretrained, model, first.network)}.")
        first.save(TrainState())
        del first
    weights = roi.class_weights if roi else None
    held = [entry for case, entry in zip(job.training, cases, strict=True) if case.name in job.held_out]
    assignment = Assignment(
        folder=run.folder,
        model=model,
        runtime=job.runtime,
        cases=[entry for entry in cases if entry not in held],
        held_out=held,
        class_weights=weights,
    )
    trainer, sampler, held_out = assignment.hand_out(job.dist)

    def predictor() -> CasePredictor:
        """With the weights as they are now."""
        return CasePredictor(Stage(model, [trainer.network.eval()], job.runtime), coarse, roi)

    origin = job.started - trainer.start.seconds
    title = f"{run.configuration}, fold {run.fold}"
    if trainer.start.steps:
        say(f"Resuming {title} at step {trainer.start.steps}, {trainer.start.done:.0%} done.")
    effort = _share_of_tiles(cases, model.configuration) if roi else job.effort
    deadline = _deadline(job, predictor(), effort, origin, trainer.start.done)

    def revise() -> float:
        return origin + (model.length.seconds or 0) - try_one(predictor(), job.validation) - _EXIT_SECONDS

    state = fit(
        trainer,
        sampler,
        held_out,
        title=f"Training {title}",
        origin=origin,
        deadline=deadline,
        # How many rounds a saliency stage takes, and in how large a box, shows only once it has learnt.
        revise=revise if model.configuration.saliency and job.validation else None,
    )
    trainer.keeper.finish()
    if roi and roi.class_weights and not model.labels.has_regions and model.configuration.recipe.loss != "dice":
        # The weights are to balance the labels. They also favour every label over the background, which this undoes.
        assert isinstance(trainer.network, Backbone)
        trainer.network.raise_background(math.log(min(roi.class_weights[1:]) / roi.class_weights[0]))
    save_tensors(run.weights_file, trainer.network.state_dict(), {"format_version": "1"})

    result = None
    if job.validation:
        result = validate(predictor(), list(job.validation), run.masks)
        write_json(run.scores_file, result.evaluation.to_json())
    outcome = Outcome(
        steps=state.steps,
        seconds=round(time.monotonic() - origin, 1),
        loading_share=round(state.loading_seconds / state.step_seconds, 3),
        dice=result.evaluation.mean["dice"] if result else None,
        searched=result.searched if result else None,
        iterated=result.iterated if result else None,
        trained_for=job.trained_for,
    )
    write_json(run.outcome_file, outcome)
    run.clear()
    return outcome, result.evaluation if result else None


def _preprocess(job: Job, model: TrainingSpec) -> list[CachedCase]:
    entries = dict(zip(job.training, cached_cases(job.cache, model, job.training.values()), strict=True))
    if missing := [case for case, entry in entries.items() if not entry.is_whole]:
        map_cases("Preprocessing", lambda case: fill(entries[case], case, model), missing)
    return list(entries.values())


def _guide(job: Job, coarse: Stage, coarse_model: TrainingSpec, cases: Sequence[CachedCase]) -> RoiRule | None:
    """Writes the guides that the cases lack."""
    handover = job.model.configuration.handover
    if not isinstance(handover, CandidateRegion):
        write_coarse_labels(coarse, list(map(Pair, _preprocess(job, coarse_model), cases)))
        return None
    if not (job.run.region_file.exists() and all(case.is_whole for case in cases)):
        pairs = list(map(Pair, _preprocess(job, coarse_model), cases))
        write_json(job.run.region_file, write_regions(coarse, pairs, job.model, handover))
    return job.run.roi_rule()


def _share_of_tiles(cases: Sequence[CachedCase], configuration: Configuration) -> float:
    """Of a full sweep, what the regions of some training cases need."""
    regions = [guide[0] > 0 for case in cases[:: 1 + len(cases) // 10] if (guide := case.open().guide) is not None]
    window = configuration.tile, configuration.window.overlap
    needed = sum(len(lay_tiles(roi.shape, *window, roi)) for roi in regions)
    return needed / sum(len(lay_tiles(roi.shape, *window)) for roi in regions)


def _deadline(job: Job, predictor: CasePredictor, effort: float, origin: float, done: float) -> float:
    """When training must stop for validation to end with the budget."""
    if (budget := job.model.length.seconds) is None or done >= 1:
        return float("inf")
    reserve = rehearse(predictor, list(job.validation), list(job.validation.values()), effort) if job.validation else 0
    deadline = origin + budget - reserve - _EXIT_SECONDS
    earliest = time.monotonic() + _LEAST_TRAINING * budget * (1 - done)
    if earliest > deadline + 0.1 * budget:
        say(
            f"Preprocessing and validation are slower than foreseen, so this fold will take about "
            f"{format_duration(budget + earliest - deadline)} and hardly train. Give it a longer --time."
        )
    return max(deadline, earliest)
