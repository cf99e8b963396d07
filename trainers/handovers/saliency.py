"""The joint loss of one view's coarse and fine network, in the three phases of Yu et al."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoseg.datasets.references import Reference
from autoseg.evaluation.overlap import Confusion, count_case, evaluate_counts
from autoseg.inference.predictor import Prediction, mask_of
from autoseg.plans.configuration import Configuration
from autoseg.plans.handover import Saliency
from autoseg.plans.labels import Labels
from autoseg.plans.model import Iterated
from autoseg.runtime.devices import to_device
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
        return count_case(reference, first), prediction.rounds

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
    guesses, truths = predicted.detach()[:, 0], true[:, 0] > 0.5
    # A slice without the label is cropped to the coarse network's best guess, which the fine one must refute.
    masks = guesses >= guesses.amax((1, 2), keepdim=True).clamp(max=0.5)
    if phase < 2:
        masks = torch.where(truths.flatten(1).any(1)[:, None, None], truths, masks)
    rng = np.random.default_rng(batch.seed)
    shape = draw_shape(rng, batch.label_extent or masks.shape[1:], model.configuration)
    chances = to_device(rng.random((size, 2), np.float32)[dist.shard(size)], masks.device)
    pixels = pixels_around(masks, shape, chances)

    def crop(maps: Tensor) -> Tensor:
        return maps.flatten(2).gather(2, pixels[:, None].expand(-1, maps.shape[1], -1)).unflatten(2, shape)

    inputs = crop(torch.cat([batch.images, predicted if phase else true], 1))
    fine = runtime.run(network.get_submodule(f"fine.{batch.view}"), inputs, levels)
    coarse_loss = supervised_loss(batch.judged(coarse), batch.targets, batch.loss_mask, model, dist=dist)
    loss_mask = None if batch.loss_mask is None else crop(batch.loss_mask)
    fine_loss = supervised_loss(batch.judged(fine), crop(batch.targets), loss_mask, model, dist=dist)
    return saliency.coarse_weight * coarse_loss + (1 - saliency.coarse_weight) * fine_loss


def draw_shape(rng: np.random.Generator, extent: Sequence[int], configuration: Configuration) -> tuple[int, ...]:
    """Returns a shape for a batch's crops: the extent of a whole label and a margin at each end, as in prediction.

    It does not depend on the network's output, so the host need not wait for the device.
    """
    assert configuration.saliency
    margins = rng.integers(2 * configuration.saliency.margin + 1, size=(2, 2)).sum(1)
    sides = zip(extent + margins, configuration.network.total_stride, configuration.patch_size, strict=True)
    return tuple(min(max(2, math.ceil(size / step)) * step, side) for size, step, side in sides)


def pixels_around(masks: Tensor, shape: Sequence[int], chances: Tensor) -> Tensor:
    """Returns, as flat indices, a crop that holds each mask, or else lies in its box. `chances` is (sample, axis)."""
    lines = []
    for axis, size in enumerate(shape):
        held = masks.any(2 - axis).byte()
        length = held.shape[1]
        first, end = held.argmax(1), length - held.flip(1).argmax(1)
        start = torch.lerp((end - size).float(), first.float(), chances[:, axis]).round().clamp(0, length - size)
        lines.append(start.long()[:, None] + torch.arange(size, device=masks.device))
    return (lines[0][:, :, None] * masks.shape[2] + lines[1][:, None]).flatten(1)
