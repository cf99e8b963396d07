"""The joint loss of one view's coarse and fine network, in the three phases of Yu et al."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from autoseg.core.volume import Box, bounding_box, box_shape, grow_box
from autoseg.plans.handover import Saliency
from autoseg.plans.model import TrainingSpec
from autoseg.runtime.devices import Runtime
from autoseg.trainers.batches import Batch
from autoseg.trainers.distributed import SINGLE_PROCESS, DistributedContext
from autoseg.trainers.loss import supervised_loss


def phase_at(done: float, saliency: Saliency) -> int:
    """0: saliency and box come from the labels. 1: the box alone does. 2: both come from the prediction."""
    return int(np.searchsorted(np.cumsum(saliency.phases[:2]), done * sum(saliency.phases), side="right"))


def saliency_loss(
    network: nn.Module,
    batch: Batch,
    done: float,
    model: TrainingSpec,
    runtime: Runtime,
    dist: DistributedContext = SINGLE_PROCESS,
) -> Tensor:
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
    """Each mask's box with its margins (sample, axis, end), grown to one shape that the network can take."""
    boxes = [
        tuple(slice(side.start - before, side.stop + after) for side, (before, after) in zip(box, own, strict=True))
        for box, own in zip(map(bounding_box, masks), margins, strict=False)
    ]
    largest = dist.all_reduce_max(np.max([box_shape(box) for box in boxes], axis=0).tolist())
    sizes = [max(2, math.ceil(size / step)) * step for size, step in zip(largest, stride, strict=True)]
    return [grow_box(box, sizes, masks[0].shape) for box in boxes]
