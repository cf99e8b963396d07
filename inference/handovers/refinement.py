"""A fine stage that runs near the coarse foreground, and whose probabilities are averaged with the coarse ones.

The coarse stage sees enough of the scan to know which organ is which. The fine one sees where it ends.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.images.components import connected_components
from autoseg.images.label_maps import decide
from autoseg.images.resampling import nearest
from autoseg.images.roi import dilated
from autoseg.inference.handovers.base import Inputs, Outputs, prepare, sweep_roi
from autoseg.inference.stage import Stage
from autoseg.plans.handover import Refinement
from autoseg.plans.labels import Labels

_SUSPECTED = 0.02  # the coarse probability below which an anchored label's fine one is scaled down
_LARGE, _CRUMB = 0.5, 0.05  # of the smallest that an organ is in the training cases
_SURE = 0.95  # the coarse probability that the tip of an organ reaches somewhere
_LEAST_THRESHOLD = 0.15
_LEAST = 1e-6  # of a probability, so that its logit is finite


def roi_of(coarse: Stage, probabilities: Tensor, rule: Refinement, shape: Sequence[int]) -> np.ndarray:
    """Returns the dilated foreground of the coarse probabilities, on a fine grid of that shape."""
    regions = coarse.model.labels.has_regions
    found = decide(probabilities - 0.5 if regions else probabilities, regions=regions) > 0
    return nearest(dilated(found, coarse.model.configuration.spacing, rule.margin_mm), shape)


def coarse_probabilities(coarse: Stage, image: Tensor) -> Tensor:
    return _probabilities(coarse.sweep(image).whole(), coarse.model.labels)


def drop_strays(probabilities: Tensor, rule: Refinement, labels: Labels, spacing: Sequence[float]) -> None:
    """Gives the background an organ's probabilities far from the organ, if its training cases show it as one piece."""
    for output, name in enumerate(_names(labels)):
        if name in rule.least_mm3 and probabilities[output].max() > 0.5:
            organ = _organ_in(probabilities[output].numpy(), rule.least_mm3[name] / math.prod(spacing))
            far = torch.from_numpy(~dilated(organ, spacing, rule.margin_mm))
            if not labels.has_regions:
                probabilities[0] += probabilities[output] * far
            probabilities[output].masked_fill_(far, 0)


def _organ_in(probabilities: np.ndarray, least_voxels: float) -> np.ndarray:
    """Returns the large components, and the largest. A crumb must be a sure tip that the scan's edge cuts off."""
    numbers, counts = connected_components(probabilities > 0.5)
    kept, largest = counts >= _LARGE * least_voxels, counts.argmax()
    is_cut = any((numbers.take([0, -1], axis) == largest + 1).any() for axis in range(3))
    is_tip = is_cut and probabilities[numbers == largest + 1].max() >= _SURE
    kept[largest] = is_tip or counts[largest] >= _CRUMB * least_voxels
    return np.append(False, kept)[numbers]


def _names(labels: Labels) -> list[str]:
    return list(labels.targets) if labels.has_regions else ["", *map(labels.name_of, labels.values)]


def fuse(fine_logits: Tensor, coarse: Tensor, rule: Refinement, labels: Labels) -> Tensor:
    """Returns the logits, (output, voxel), of the weighted mean of the fine and the `coarse` probabilities."""
    anchored = torch.tensor([name in rule.anchored for name in _names(labels)])[:, None]
    fine_logits = fine_logits + anchored * (coarse / _SUSPECTED).clamp_(_LEAST, 1).log_()
    mean = (fine := _probabilities(fine_logits, labels)).lerp(coarse, rule.coarse_weight)
    # The coarse stage knows where an organ is, but most of its lesions are a voxel or two to it.
    for host in set(rule.hosts.values()):
        lesions = {lesion for lesion, organ in rule.hosts.items() if organ == host}
        if labels.has_regions:
            rows = [row for row, values in enumerate(labels.targets.values()) if set(values) <= lesions]
        else:
            rows = [row for row, value in enumerate(labels.values, 1) if value in {host, *lesions}]
        shares = fine[rows].lerp_(coarse[rows], rule.lesion_weight)
        mean[rows] = shares if labels.has_regions else shares * (mean[rows].sum(0) / shares.sum(0).clamp_(min=_LEAST))
    return mean.logit_(_LEAST) if labels.has_regions else mean.clamp_(min=_LEAST).log_()


def leniency(probabilities: Tensor, rule: Refinement, labels: Labels) -> Tensor:
    """Returns what to add to each output's logit, as (output, 1), from the coarse probabilities of a whole scan.

    Dice is highest at a threshold of half the Dice that can be expected (Lipton et al. 2014), so an organ that the
    coarse stage is unsure of needs less than a half. One that it does not find gains nothing, and nor does a lesion.
    """
    shifts = torch.zeros(len(probabilities), 1)
    for output, name in enumerate(_names(labels)):
        if name in rule.anchored:
            suspected = probabilities[output][probabilities[output] > _SUSPECTED]
            if len(found := suspected[suspected > 0.5]):
                threshold = found.sum() / (len(found) + suspected.sum())
                shifts[output] = -threshold.clamp(min=_LEAST_THRESHOLD).logit()
    return shifts


def grown(logits: Tensor, shifts: Tensor, labels: Labels) -> Tensor:
    """Adds the shifts to the voxels that would be background, so that no label loses any."""
    is_background = logits.amax(0) <= (0 if labels.has_regions else logits[0])
    return logits + shifts * is_background


def predict(inputs: Inputs) -> Outputs:
    coarse, rule, labels = inputs.coarse, inputs.stage.model.configuration.handover, inputs.stage.model.labels
    assert coarse and isinstance(rule, Refinement)
    probabilities = coarse_probabilities(coarse, prepare(inputs.scan, coarse)[0])
    drop_strays(probabilities, rule, labels, coarse.model.configuration.spacing)
    roi = roi_of(coarse, probabilities, rule, inputs.frame.shape)
    outputs, shifts = sweep_roi(inputs, roi), leniency(probabilities, rule, labels)

    def chunks(axis: int) -> Iterator[Tensor]:
        start = 0
        for chunk in outputs.logits.chunks(axis):
            voxels = torch.from_numpy(roi).narrow(axis, start, chunk.shape[axis + 1]).nonzero()
            if len(voxels):
                chunk, inside = chunk.clone(), (slice(None), *voxels.T.clone())
                voxels[:, axis] += start
                fused = fuse(chunk[inside], _sample(probabilities, voxels, roi.shape), rule, labels)
                chunk[inside] = grown(fused, shifts, labels)
            start += chunk.shape[axis + 1]
            yield chunk

    return replace(outputs, logits=replace(outputs.logits, chunks=chunks))


def _probabilities(logits: Tensor, labels: Labels) -> Tensor:
    return logits.sigmoid() if labels.has_regions else logits.softmax(0)


def _sample(maps: Tensor, voxels: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolates coarse maps at those voxels of a finer grid between the same outer edges."""
    places = ((2 * voxels + 1) / torch.tensor(shape) - 1).flip(1).view(1, 1, 1, -1, 3)
    return functional.grid_sample(maps[None], places, padding_mode="border", align_corners=False).view(len(maps), -1)
