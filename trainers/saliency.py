"""The joint loss of one view's coarse and fine network, in the three phases of Yu et al."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from autoseg.images.volume import Box, bounding_box, box_shape, grow_box
from autoseg.networks.devices import Runtime
from autoseg.plans.handover import Saliency
from autoseg.plans.model import Model
from autoseg.trainers.batches import Batch
from autoseg.trainers.loss import supervised_loss


def phase_at(done: float, saliency: Saliency) -> int:
    """0: saliency and box come from the labels. 1: the box alone does. 2: both come from the prediction."""
    return int(np.searchsorted(np.cumsum(saliency.phases[:2]), done * sum(saliency.phases), side="right"))


def saliency_loss(
    network: nn.Module, batch: Batch, done: float, model: Model, saliency: Saliency, runtime: Runtime
) -> Tensor:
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
    boxes = draw_boxes(rng, masks, saliency.margin, stride)

    def crop(maps: Tensor) -> Tensor:
        return torch.stack([sample[(slice(None), *box)] for sample, box in zip(maps, boxes, strict=True)])

    inputs = crop(torch.cat([batch.images, predicted if phase else true], 1))
    fine = runtime.run(network.get_submodule(f"fine.{batch.view}"), inputs, levels)
    coarse_loss = supervised_loss(coarse, batch.targets, batch.counted, model)
    fine_loss = supervised_loss(
        fine, crop(batch.targets), None if batch.counted is None else crop(batch.counted), model
    )
    return saliency.coarse_weight * coarse_loss + (1 - saliency.coarse_weight) * fine_loss


def draw_boxes(rng: np.random.Generator, masks: Sequence[np.ndarray], margin: int, stride: Sequence[int]) -> list[Box]:
    """Each mask's box with random margins, grown to one shape that the network can take."""
    boxes = [
        tuple(slice(s.start - rng.integers(2 * margin + 1), s.stop + rng.integers(2 * margin + 1)) for s in box)
        for box in map(bounding_box, masks)
    ]
    largest = np.max([box_shape(box) for box in boxes], axis=0)
    sizes = [max(2, math.ceil(size / step)) * step for size, step in zip(largest, stride, strict=True)]
    return [grow_box(box, sizes, masks[0].shape) for box in boxes]
