"""A fine stage that runs only in the candidate region: the coarse foreground, dilated."""

import numpy as np
from torch import Tensor

from autoseg.images import label_maps
from autoseg.images.resampling import nearest
from autoseg.images.roi import body_mask, candidate_roi
from autoseg.inference.handovers.base import Inputs, Outputs, Search, background, prepare
from autoseg.inference.stage import Stage
from autoseg.plans.tiles import lay_tiles


def find_in_body(coarse: Stage, image: Tensor, body_level: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the foreground that the coarse stage finds inside the body, and that body, on the coarse grid."""
    body = body_mask(image.numpy(), body_level)
    logits, regions = coarse.sweep(image, roi=body), coarse.model.labels.has_regions
    found = [label_maps.decide(chunk, regions=regions) > 0 for chunk in logits.chunks(logits.axis)]
    return np.concatenate(found, logits.axis), body


def predict(inputs: Inputs) -> Outputs:
    stage, coarse, rule, shape = inputs.stage, inputs.coarse, inputs.rule, inputs.frame.shape
    assert coarse and rule
    found, body = find_in_body(coarse, prepare(inputs.scan, coarse)[0], rule.body_level)
    roi = nearest(candidate_roi(found, body, coarse.model.configuration.spacing, rule.dilation_mm), shape)
    window = shape, stage.model.configuration.tile, stage.window.overlap
    search = Search(roi, len(lay_tiles(*window, roi)) if roi.any() else 0, len(lay_tiles(*window)))
    if not search.tiles:  # the fine stage has only seen the labels' surroundings, and would find them anywhere
        return Outputs(background(inputs), search)
    return Outputs(stage.sweep(inputs.image, roi=roi, on_progress=inputs.on_progress), search)
