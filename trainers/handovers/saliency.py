"""The joint loss of one view's coarse and fine network, in the three phases of Yu et al."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoseg.core.volume import Box, bounding_box, box_shape, grow_box
from autoseg.datasets.references import Reference
from autoseg.evaluation.overlap import Confusion, count_pairs, evaluate_counts
from autoseg.inference.predictor import Prediction, mask_of
from autoseg.plans.handover import Saliency
from autoseg.plans.labels import Labels
from autoseg.plans.model import Iterated
from autoseg.trainers.distributed import SINGLE_PROCESS, DistributedContext
from autoseg.trainers.handovers.base import HandoverTraining, Step
from autoseg.trainers.loss import Batch, supervised_loss


class SaliencyTraining(HandoverTraining):
    predictable = False  # how many rounds it takes, and in how large a box, shows only once it has learnt

    def loss(self, step: Step, batch: Batch, done: float) -> Tensor:
        return saliency_loss(step, batch, done)

    def observe(self, prediction: Prediction, reference: Reference) -> tuple[Confusion, int] | None:
        if prediction.first_logits is None:
            return None
        first = mask_of([replace(prediction, logits=prediction.first_logits)])
        return count_pairs(*reference.beside(first)), prediction.rounds

    def summarise(self, observed: Sequence[Any], labels: Labels) -> dict[str, Any]:
        evaluation = evaluate_counts({str(number): counts for number, (counts, _) in enumerate(observed)}, labels)
        return {"iterated": Iterated(coarse_dice=evaluation.mean["dice"], rounds=fmean(n for _, n in observed))}


def phase_at(done: float, saliency: Saliency) -> int:
    """Returns 0 while saliency and box come from the labels, 1 while the box alone does, and then 2."""
    return int(np.searchsorted(np.cumsum(saliency.phases[:2]), done * sum(saliency.phases), side="right"))


def saliency_loss(step: Step, batch: Batch, done: float) -> Tensor:
    model, network, runtime, dist = step.model, step.network, step.runtime, step.dist
    saliency, size = model.configuration.saliency, model.configuration.batch_size
    assert saliency
    levels, phase = model.configuration.recipe.supervised_levels, phase_at(done, saliency)
    coarse = runtime.run(network.get_submodule(f"coarse.{batch.view}"), batch.images, levels)
    predicted, true = coarse[0].softmax(1)[:, 1:], batch.targets[:, 1:]
    rng, stride = np.random.default_rng(batch.seed), model.configuration.network.total_stride
    guesses, truths = (maps.detach()[:, 0].cpu().numpy() for maps in (predicted, true))
    # A slice without the label is cropped to the coarse network's best guess, which the fine one must refute.
    masks = [
        truth > 0.5 if phase < 2 and truth.max() > 0.5 else guess >= min(0.5, guess.max())
        for guess, truth in zip(guesses, truths, strict=True)
    ]
    margins = rng.integers(2 * saliency.margin + 1, size=(size, 2, 2))[dist.shard(size)]
    boxes = draw_boxes(masks, margins, stride, dist)

    def crop(maps: Tensor) -> Tensor:
        return torch.stack([sample[(slice(None), *box)] for sample, box in zip(maps, boxes, strict=True)])

    inputs = crop(torch.cat([batch.images, predicted if phase else true], 1))
    fine = runtime.run(network.get_submodule(f"fine.{batch.view}"), inputs, levels)
    coarse_loss = supervised_loss(batch.judged(coarse), batch.targets, batch.loss_mask, model, dist=dist)
    loss_mask = None if batch.loss_mask is None else crop(batch.loss_mask)
    fine_loss = supervised_loss(batch.judged(fine), crop(batch.targets), loss_mask, model, dist=dist)
    return saliency.coarse_weight * coarse_loss + (1 - saliency.coarse_weight) * fine_loss


def draw_boxes(
    masks: Sequence[np.ndarray], margins: np.ndarray, stride: Sequence[int], dist: DistributedContext = SINGLE_PROCESS
) -> list[Box]:
    """Returns each mask's box with its margins (sample, axis, end), grown to one shape that the network can take."""
    boxes = [
        tuple(slice(side.start - before, side.stop + after) for side, (before, after) in zip(box, ends, strict=True))
        for box, ends in zip(map(bounding_box, masks), margins, strict=False)
    ]
    largest = dist.all_reduce_max(np.max([box_shape(box) for box in boxes], axis=0).tolist())
    sizes = [max(2, math.ceil(size / step)) * step for size, step in zip(largest, stride, strict=True)]
    return [grow_box(box, sizes, masks[0].shape) for box in boxes]
