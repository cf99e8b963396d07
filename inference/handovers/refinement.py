"""A fine stage that runs near the coarse foreground, and whose probabilities are averaged with the coarse ones.

The coarse stage sees enough of the scan to know which organ is which. The fine one sees where it ends.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.images.label_maps import decide
from autoseg.images.resampling import nearest
from autoseg.images.roi import dilated
from autoseg.inference.handovers.base import Inputs, Outputs, prepare, sweep_roi
from autoseg.inference.stage import Stage
from autoseg.plans.handover import Refinement
from autoseg.plans.labels import Labels

_SUSPECTED = 0.02  # the coarse probability below which an anchored label's fine one is scaled down
_LEAST = 1e-6  # of a probability, so that its logit is finite


def roi_of(coarse: Stage, logits: Tensor, rule: Refinement, shape: Sequence[int]) -> np.ndarray:
    """Returns the dilated foreground of the coarse logits, on a fine grid of that shape."""
    found = decide(logits, regions=coarse.model.labels.has_regions) > 0
    return nearest(dilated(found, coarse.model.configuration.spacing, rule.margin_mm), shape)


def fuse(fine_logits: Tensor, coarse: Tensor, rule: Refinement, labels: Labels) -> Tensor:
    """Returns the logits, (output, voxel), of the weighted mean of the fine and the `coarse` probabilities."""
    names = list(labels.targets) if labels.has_regions else ["", *map(labels.name_of, labels.values)]
    anchored = torch.tensor([name in rule.anchored for name in names])[:, None]
    fine_logits = fine_logits + anchored * (coarse / _SUSPECTED).clamp_(_LEAST, 1).log_()
    mean = _probabilities(fine_logits, labels).lerp_(coarse, rule.coarse_weight)
    return mean.logit_(_LEAST) if labels.has_regions else mean.clamp_(min=_LEAST).log_()


def predict(inputs: Inputs) -> Outputs:
    coarse, rule, labels = inputs.coarse, inputs.stage.model.configuration.handover, inputs.stage.model.labels
    assert coarse and isinstance(rule, Refinement)
    coarse_logits = coarse.sweep(prepare(inputs.scan, coarse)[0]).whole()
    roi = roi_of(coarse, coarse_logits, rule, inputs.frame.shape)
    outputs, probabilities = sweep_roi(inputs, roi), _probabilities(coarse_logits, labels)

    def chunks(axis: int) -> Iterator[Tensor]:
        start = 0
        for chunk in outputs.logits.chunks(axis):
            voxels = torch.from_numpy(roi).narrow(axis, start, chunk.shape[axis + 1]).nonzero()
            if len(voxels):
                chunk, inside = chunk.clone(), (slice(None), *voxels.T.clone())
                voxels[:, axis] += start
                chunk[inside] = fuse(chunk[inside], _sample(probabilities, voxels, roi.shape), rule, labels)
            start += chunk.shape[axis + 1]
            yield chunk

    return replace(outputs, logits=replace(outputs.logits, chunks=chunks))


def _probabilities(logits: Tensor, labels: Labels) -> Tensor:
    return logits.sigmoid() if labels.has_regions else logits.softmax(0)


def _sample(maps: Tensor, voxels: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolates coarse maps at those voxels of a finer grid between the same outer edges."""
    places = ((2 * voxels + 1) / torch.tensor(shape) - 1).flip(1).view(1, 1, 1, -1, 3)
    return functional.grid_sample(maps[None], places, padding_mode="border", align_corners=False).view(len(maps), -1)
