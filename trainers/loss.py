"""Dice plus cross-entropy, with deep supervision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from autoseg.networks.blocks import average_pool
from autoseg.plans.configuration import Loss
from autoseg.plans.model import TrainingSpec
from autoseg.trainers.distributed import SINGLE_PROCESS, DistributedContext

_SMOOTH = 1e-5
_NEVER = -60.0  # the logit of what cannot be. Far below this, exp() is several times slower on a CPU.


@dataclass(frozen=True)
class Batch:
    """`targets` is (batch, output, *patch). `loss_mask` is the share of each voxel that is not ignored."""

    images: Tensor
    targets: Tensor
    loss_mask: Tensor | None
    view: int = 0
    seed: int = 0  # for what a loss draws
    unknown: Tensor | None = None  # (batch, output, 1, ...): the labels that a sample's case is not annotated for
    skeletons: Tensor | None = None  # (batch, 1, *patch)
    label_extent: tuple[int, ...] = ()  # as in `Crops`

    def judged(self, logits: list[Tensor]) -> list[Tensor]:
        """Masks the unknown labels' logits, so that they are taught neither as present nor as background."""
        return logits if self.unknown is None else [level.masked_fill(self.unknown, _NEVER) for level in logits]


def dice_and_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    loss_mask: Tensor | None,
    *,
    regions: bool,
    batch_dice: bool,
    weights: Tensor | None = None,
    dist: DistributedContext = SINGLE_PROCESS,
    kind: Loss = "dice-ce",
    sum_regions: bool = False,
    lesion_dice: bool = False,
) -> Tensor:
    """Returns cross-entropy minus Dice, so -1 is perfect. `targets` leave out the ignored share of a voxel.

    With `weights` for the outputs, the cross-entropy is a weighted mean. Sums are over the batches of all processes.
    `sum_regions` adds the regions' cross-entropies up, where otherwise they are averaged.
    """
    logits, targets = logits.flatten(2), targets.flatten(2)
    loss_mask = None if loss_mask is None else loss_mask.flatten(2)
    weights = logits.new_ones(logits.shape[1]) if weights is None else weights
    sum_gt = targets.sum(2)
    if regions:
        probabilities = logits.sigmoid()
        softplus = functional.softplus(logits)
        entropies = ((softplus if loss_mask is None else softplus * loss_mask) - logits * targets).sum((0, 2))
        voxels = logits[:, 0].numel() if loss_mask is None else loss_mask.sum()
        total = (weights.mean() if sum_regions else weights.sum()) * voxels
    else:
        logarithms = logits.log_softmax(1)
        entropies, total = -(logarithms * targets).sum((0, 2)), sum_gt.sum(0) @ weights
        probabilities = logarithms.exp()
    intersect = (probabilities * targets).sum(2)
    sum_pred = (probabilities if loss_mask is None else probabilities * loss_mask).sum(2)
    overlaps = torch.stack([intersect, sum_pred, sum_gt])[:, :, 0 if regions else 1 :]  # no background
    dice = _lesion_dice(overlaps, dist) if lesion_dice else _dice(overlaps, dist, batch_dice=batch_dice)
    entropy, weight = dist.all_reduce_sum(torch.stack([entropies @ weights, total]))
    entropy = entropy / weight.clamp(min=1e-8)
    return entropy if kind == "ce" else -dice if kind == "dice" else entropy - dice


def _dice(overlaps: Tensor, dist: DistributedContext, *, batch_dice: bool) -> Tensor:
    """Takes (3, batch, output): the voxels in both, in the prediction and in the reference."""
    intersect, sum_pred, sum_gt = dist.all_reduce_sum(overlaps.sum(1)) if batch_dice else overlaps
    dice = (2 * intersect + _SMOOTH) / (sum_pred + sum_gt + _SMOOTH)
    if batch_dice:
        return dice.mean()
    total, count = dist.all_reduce_sum(torch.stack([dice.sum(), torch.ones_like(dice).sum()]))
    return total / count


def _lesion_dice(overlaps: Tensor, dist: DistributedContext) -> Tensor:
    """Returns the mean Dice of the patches that hold a label, which share the whole batch's false positives.

    Over the batch, a large lesion would drown a small one. Per patch, a false one in an empty patch would be free.
    """
    intersect, sum_pred, sum_gt = overlaps
    holds = (sum_gt > 0.5).float()
    holders, false = dist.all_reduce_sum(torch.stack([holds, sum_pred - intersect]).sum(1))
    holders = holders.clamp(min=1)
    dice = 2 * intersect / (intersect + sum_gt + false / holders + _SMOOTH)
    return (dist.all_reduce_sum((holds * dice).sum(0)) / holders).mean()


def skeleton_recall(
    logits: Tensor, skeletons: Tensor, model: TrainingSpec, dist: DistributedContext = SINGLE_PROCESS
) -> Tensor:
    """Returns the mean probability on the tubular labels' skeletons (Kirchhoff et al. 2024), by output."""
    labels, tubular = model.learnt, set(model.configuration.recipe.skeleton_labels)
    members = labels.targets.values() if labels.has_regions else [(value,) for value in (0, *labels.values)]
    outputs = [number for number, values in enumerate(members) if set(values) & tubular]
    if not outputs:
        return logits.new_ones(())
    probabilities, axes = logits.sigmoid() if labels.has_regions else logits.softmax(1), [0, *range(2, logits.ndim)]
    sums = torch.stack([(probabilities * skeletons).sum(axes), skeletons.sum(axes)])
    sums = torch.stack([sums[:, number] for number in outputs], 1)  # a list as an index would make a GPU wait
    found, total = dist.all_reduce_sum(sums) + _SMOOTH
    return (found / total).mean()


def supervised_loss(
    logits: Sequence[Tensor],
    targets: Tensor,
    loss_mask: Tensor | None,
    model: TrainingSpec,
    weights: Tensor | None = None,
    dist: DistributedContext = SINGLE_PROCESS,
) -> Tensor:
    """Returns the weighted mean over the levels, finest first, each counting half as much as the one before."""
    recipe, strides = model.configuration.recipe, model.configuration.network.strides

    def shrink(maps: Tensor, level: int) -> Tensor:
        stride = [math.prod(steps) for steps in zip(*strides[: level + 1], strict=True)]
        if recipe.soft_labels and level:
            return average_pool(maps, stride)
        return maps[(slice(None), slice(None), *(slice(step // 2, None, step) for step in stride))]

    total = logits[0].new_zeros(())
    for level, output in enumerate(logits):
        total = total + 0.5**level * dice_and_cross_entropy(
            output,
            shrink(targets, level),
            None if loss_mask is None else shrink(loss_mask, level),
            regions=model.learnt.has_regions,
            batch_dice=recipe.batch_dice,
            lesion_dice=recipe.lesion_dice,
            weights=weights,
            dist=dist,
            kind=recipe.loss,
            sum_regions=recipe.conventions == "nnunet" and model.learnt.ignore is not None,
        )
    return total / (2 - 0.5 ** (len(logits) - 1))
