"""A validation Dice along the run, from a few fixed patches. It is there to be plotted, and decides nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from autoseg.datasets.layouts import Case
from autoseg.plans.fingerprint import CaseFacts
from autoseg.plans.handover import CoarseLabels
from autoseg.plans.model import TrainingSpec
from autoseg.plans.plan import Forecast
from autoseg.trainers.batches import augment
from autoseg.trainers.cache import CachedCase
from autoseg.trainers.loss import Batch
from autoseg.trainers.sampling import Sampler
from autoseg.trainers.trainer import Trainer

_SHARE = 0.025  # of the forecast time, for preprocessing the cases and scoring their patches
_CASES_SHARE, _FIRST_CASE_SHARE = 0.005, 0.02  # the most of that which preprocessing takes, and for a single case
_BATCH_STEPS = 0.4  # the time to score a batch, in training steps
_MOST_CASES = _MOST_BATCHES = 8
_FEWEST_POINTS, _MOST_POINTS = 10, 100
_ROUND_STEPS = 20  # a GPU's loss is read this often, so the host is waiting for it then anyway


@dataclass(frozen=True)
class PatchSchedule:
    """What is scored, and how often. It follows from the forecast and not the clock, so a resumed run keeps it."""

    cases: dict[Case, str]  # with the digest of each one's files
    batches: int
    interval: int  # steps


def covering_cases(cases: Sequence[CaseFacts], model: TrainingSpec) -> list[str]:
    """Returns a few cases with the model's labels. Each adds the most labels yet, or else is the quickest to read."""
    learnt = {value for name in model.learnt.targets for value in model.labels.targets[name]}
    rest = sorted((case for case in cases if learnt.intersection(case.labels)), key=lambda case: math.prod(case.shape))
    names: list[str] = []
    while rest and len(names) < _MOST_CASES:
        rest.remove(best := max(rest, key=lambda case: len(learnt.intersection(case.labels))))
        learnt.difference_update(best.labels)
        names.append(best.name)
    return names


def schedule_patches(
    candidates: Mapping[Case, str], forecast: Forecast, spent: float, case_seconds: float
) -> PatchSchedule | None:
    """Returns what a stage can afford, if that is a point at least. Earlier stages have `spent` some of its seconds.

    It takes the first candidates, each of which takes `case_seconds` to preprocess.
    """
    case_share = case_seconds / forecast.total_seconds
    if not candidates or case_share > _FIRST_CASE_SHARE:
        return None
    first, *others = candidates.items()
    cases = dict([first, *(item for count, item in enumerate(others, 2) if count * case_share <= _CASES_SHARE)])
    per_step = (_SHARE - len(cases) * case_share) / _BATCH_STEPS  # the batches that one step pays for
    steps = forecast.steps * (1 - spent / forecast.total_seconds)
    batches = min(max(1, int(steps * per_step / _FEWEST_POINTS)), _MOST_BATCHES)
    interval = _ROUND_STEPS * math.ceil(max(batches / per_step, steps / _MOST_POINTS) / _ROUND_STEPS)
    return PatchSchedule(cases, batches, interval) if interval <= steps else None


class PatchValidator:
    """Scores the same unaugmented patches each time, on one process, without touching the state of training."""

    def __init__(self, trainer: Trainer, cases: Sequence[CachedCase], schedule: PatchSchedule) -> None:
        self._trainer, self.interval = trainer, schedule.interval
        configuration = trainer.model.configuration
        recipe, handover = configuration.recipe, configuration.handover
        recipe = recipe.replace(augmentation=recipe.augmentation.none(), foreground_share=1, conventions="autoseg")
        if isinstance(handover, CoarseLabels):
            handover = handover.replace(morphology=0, removal=0, shift=0, blank=0)
        share = trainer.dist.shard(configuration.batch_size)
        sampler = Sampler(cases, configuration.replace(recipe=recipe, handover=handover), 0, share)
        # Views take turns in the steps, and the first one's network is the one that is scored.
        self._crops = [sampler.crops(number * len(configuration.method.views)) for number in range(schedule.batches)]

    @torch.no_grad()
    def dice(self) -> float | None:
        """Returns the mean, over the labels that the patches hold, of the Dice of all patches together."""
        model, device = self._trainer.model, self._trainer.runtime.kind
        self._trainer.network.eval()
        counts = torch.stack([self._count(augment(crops, model, device)) for crops in self._crops]).sum(0).tolist()
        dices = [2 * intersect / (sum_pred + sum_gt) for intersect, sum_pred, sum_gt in counts if sum_gt]
        return fmean(dices) if dices else None

    def _count(self, batch: Batch) -> Tensor:
        """Returns (label, 3): the voxels in both masks, in the prediction and in the reference."""
        trainer, model = self._trainer, self._trainer.model
        network = trainer.network.get_submodule(model.configuration.method.first_part)
        logits = trainer.runtime.run(network, batch.images)[0]
        predicted = logits > 0 if model.learnt.has_regions else logits == logits.amax(1, keepdim=True)
        if batch.unknown is not None:
            predicted &= ~batch.unknown
        if batch.loss_mask is not None:
            predicted &= batch.loss_mask > 0.5
        true, axes = batch.targets > 0.5, [0, *range(2, logits.ndim)]
        counts = torch.stack([mask.sum(axes) for mask in (predicted & true, predicted, true)], 1)
        return counts if model.learnt.has_regions else counts[1:]
