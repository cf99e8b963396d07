"""What a coarse stage hands to a fine one. Training and prediction share this."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from autoseg.images import label_maps, resampling
from autoseg.images.roi import body_mask
from autoseg.inference.stage import Stage


def coarse_labels(coarse: Stage, image: Tensor, shape: Sequence[int]) -> np.ndarray:
    """The coarse stage's mask of its own image, on a fine grid of that shape, numbered as `decide` does."""
    weights = resampling.matrices(image.shape[1:], shape, "linear", None)
    scores = coarse.to_resample(coarse.sweep(image))
    return label_maps.decide_resampled((scores, weights), regions=coarse.model.labels.has_regions)


def find_in_body(coarse: Stage, image: Tensor, body_level: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The foreground that the coarse stage finds inside the body, and that body, on the coarse grid."""
    body = body_mask(image.numpy(), body_level)
    logits, regions = coarse.sweep(image, roi=body), coarse.model.labels.has_regions
    found = [label_maps.decide(chunk, regions=regions) > 0 for chunk in logits.chunks(logits.axis)]
    return np.concatenate(found, logits.axis), body
