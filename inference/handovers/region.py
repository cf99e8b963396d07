"""A fine stage that runs only in the candidate region: the coarse foreground, dilated."""

import numpy as np
from torch import Tensor

from autoseg.images import label_maps
from autoseg.images.resampling import nearest
from autoseg.images.roi import body_mask, candidate_roi
from autoseg.inference.handovers.base import Inputs, Outputs, prepare, sweep_roi
from autoseg.inference.stage import Stage


def find_in_body(coarse: Stage, image: Tensor, body_level: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the foreground that the coarse stage finds inside the body, and that body, on the coarse grid."""
    body = body_mask(image.numpy(), body_level)
    logits, regions = coarse.sweep(image, roi=body), coarse.model.labels.has_regions
    found = [label_maps.decide(chunk, regions=regions) > 0 for chunk in logits.chunks(logits.axis)]
    return np.concatenate(found, logits.axis), body


def predict(inputs: Inputs) -> Outputs:
    coarse, rule = inputs.coarse, inputs.rule
    assert coarse and rule
    found, body = find_in_body(coarse, prepare(inputs.scan, coarse)[0], rule.body_level)
    roi = candidate_roi(found, body, coarse.model.configuration.spacing, rule.dilation_mm)
    return sweep_roi(inputs, nearest(roi, inputs.frame.shape))
