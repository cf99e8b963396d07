"""Dice plus cross-entropy, with deep supervision."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from autoseg.networks.blocks import average_pool
from autoseg.plans.model import Model

_SMOOTH = 1e-5


def dice_and_cross_entropy(
    logits: Tensor, targets: Tensor, counted: Tensor | None, *, regions: bool, batch_dice: bool
) -> Tensor:
    """Cross-entropy minus Dice, so -1 is perfect. `targets` already leave out the ignored share of a voxel."""
    if regions:
        probabilities = logits.sigmoid()
        softplus = functional.softplus(logits)
        entropy = ((softplus if counted is None else softplus * counted) - logits * targets).mean()
    else:
        logarithms = logits.log_softmax(1)
        entropy = -(logarithms * targets).mean() * logits.shape[1]
        probabilities, targets = logarithms[:, 1:].exp(), targets[:, 1:]
    axes = [0] * batch_dice + list(range(2, logits.ndim))
    shared = (probabilities * targets).sum(axes)
    if counted is not None:
        probabilities = probabilities * counted
        entropy = entropy / counted.mean().clamp(min=1e-8)
    dice = (2 * shared + _SMOOTH) / (probabilities.sum(axes) + targets.sum(axes) + _SMOOTH)
    return entropy - dice.mean()


def supervised_loss(logits: Sequence[Tensor], targets: Tensor, counted: Tensor | None, model: Model) -> Tensor:
    """The weighted mean over the levels, finest first, each counting half as much as the one before."""
    recipe, strides = model.configuration.recipe, model.configuration.network.strides

    def shrink(maps: Tensor, stride: Sequence[int]) -> Tensor:
        if recipe.soft_labels:
            return average_pool(maps, stride)
        return maps[(slice(None), slice(None), *(slice(step // 2, None, step) for step in stride))]

    total = logits[0].new_zeros(())
    for level, output in enumerate(logits):
        if level:
            targets = shrink(targets, strides[level])
            counted = None if counted is None else shrink(counted, strides[level])
        total = total + 0.5**level * dice_and_cross_entropy(
            output, targets, counted, regions=model.labels.has_regions, batch_dice=recipe.batch_dice
        )
    return total / (2 - 0.5 ** (len(logits) - 1))
