"""A saliency stage at test time: fuse the views, feed the result back, and repeat until two rounds agree."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from autoseg.core.volume import Box, bounding_box, box_shape, grow_box, pad_box
from autoseg.images.components import connected_components
from autoseg.images.logit_stream import LogitStream
from autoseg.inference.handovers.base import Inputs, Outputs
from autoseg.inference.stage import OnProgress, Stage
from autoseg.plans.handover import VIEWS, Saliency
from autoseg.plans.organs import names_single_organ
from autoseg.plans.tiles import whole_patch

_LARGE = 0.25  # of the largest connected component


def predict(inputs: Inputs) -> Outputs:
    saliency = inputs.stage.model.configuration.saliency
    assert saliency
    first = next(results := _rounds(inputs.stage, saliency, inputs.image, inputs.on_progress))
    count, last = deque(enumerate(results, 1), maxlen=1).pop()
    return Outputs(_logits(last, saliency), first_logits=_logits(first, saliency), rounds=count)


def _rounds(stage: Stage, saliency: Saliency, image: Tensor, on_progress: OnProgress = None) -> Iterator[Tensor]:
    """Yields the label's probabilities (z, y, x): those of the coarse networks, and then of each fine round."""
    shape = image.shape[1:]
    stride = max(stage.model.configuration.network.total_stride)
    probabilities = coarse = _fuse(stage, image, tuple(slice(0, size) for size in shape), None, on_progress)
    yield probabilities
    # Where the coarse networks are sure of nothing, the fine ones still look at their best guess.
    mask = probabilities >= min(saliency.threshold, float(probabilities.max()) / 2)
    for _ in range(saliency.rounds):
        box = pad_box(_box_around(mask, saliency), [saliency.margin] * 3, shape)
        box = grow_box(box, [max(2, -(-size // stride)) * stride for size in box_shape(box)], shape)
        refined = torch.zeros(shape)
        refined[box] = _fuse(stage, image, box, probabilities, None).lerp(coarse[box], saliency.anchor)
        probabilities, before, mask = refined, mask, refined > saliency.threshold
        yield probabilities
        if not mask.any() or 2 * (mask & before).sum() >= saliency.agreement * (mask.sum() + before.sum()):
            return


def _box_around(mask: Tensor, saliency: Saliency) -> Box:
    """Leaves out what lies beyond an organ's reach. That would stretch each round over most of the scan."""
    found = mask.numpy()
    if saliency.reach and names_single_organ(saliency.label):
        numbers, counts = connected_components(found)
        large = np.append(False, counts >= _LARGE * counts.max())[numbers]
        near, found = pad_box(bounding_box(large), [saliency.reach] * 3, found.shape), np.zeros_like(found)
        found[near] = mask.numpy()[near]
    return bounding_box(found)


def _fuse(stage: Stage, image: Tensor, box: Box, probabilities: Tensor | None, on_progress: OnProgress) -> Tensor:
    """Returns the views' mean in the box, by the fine networks if there are probabilities to refine."""
    total = torch.zeros(box_shape(box))
    for view in VIEWS:
        chunk = image[(slice(None), *box[:view], slice(None), *box[view + 1 :])].movedim(view + 1, 1)
        levels = torch.arange(box[view].start, box[view].stop) + torch.tensor(Saliency.neighbours)[:, None]
        slices = chunk[:, levels.clamp(0, chunk.shape[1] - 1)].flatten(0, 1)
        if probabilities is not None:
            slices = torch.cat([slices, probabilities[box].movedim(view, 0)[None]])
        part = f"{'coarse' if probabilities is None else 'fine'}.{view}"
        logits = stage.sweep(slices, part=part, patch=whole_patch(slices.shape[2:], stage.model.configuration)).whole()
        total += (logits[1] - logits[0]).sigmoid().movedim(0, view)
        if on_progress:
            on_progress((view + 1) / (len(VIEWS) + 1))
    return total / len(VIEWS)


def _logits(probabilities: Tensor, saliency: Saliency) -> LogitStream:
    """Returns logits that are level at the threshold."""
    odds = torch.stack([(1 - probabilities) / (1 - saliency.threshold), probabilities / saliency.threshold])
    return LogitStream.of(odds.div_(odds.sum(0)).clamp_(min=1e-6).log_())
