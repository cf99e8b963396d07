"""A fine stage that sees the coarse stage's segmentation as further input channels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from autoseg.images import label_maps, resampling
from autoseg.images.frame import mask_out
from autoseg.images.label_maps import WHOLE
from autoseg.images.resampling import nearest
from autoseg.inference.handovers.base import Inputs, Outputs, prepare, sweep
from autoseg.inference.stage import Stage


def coarse_labels(coarse: Stage, image: Tensor, shape: Sequence[int]) -> np.ndarray:
    """Returns the coarse stage's label indices for its own image, on a fine grid of that shape."""
    weights = resampling.matrices(image.shape[1:], shape, "linear", None)
    scores = coarse.to_resample(coarse.sweep(image))
    return label_maps.decide_resampled((scores, weights), regions=coarse.model.labels.has_regions)


def predict(inputs: Inputs) -> Outputs:
    assert inputs.coarse
    return _sweep_with(inputs, coarse_labels(inputs.coarse, prepare(inputs.scan, inputs.coarse)[0], inputs.frame.shape))


def predict_as_nnunet(inputs: Inputs) -> Outputs:
    """Makes the coarse mask on the scan's own grid first, and resamples that, as nnU-Net does."""
    coarse = inputs.coarse
    assert coarse
    labels, frame = coarse.model.labels, inputs.frame
    image, coarse_frame = prepare(inputs.scan, coarse)
    logits = sweep(replace(inputs, image=image, frame=coarse_frame, stage=coarse, on_progress=None)).logits
    mask = mask_out([(logits, coarse_frame)], labels.mask_values, regions=labels.has_regions)
    first, second, share = frame.labels_in(indices := labels.to_indices(mask, inputs.scan.path))
    # nnU-Net settles a tie by the nearest voxel.
    yields = (share >= WHOLE // 2) & (second == nearest(frame.view(indices), frame.shape))
    first[yields] = second[yields]
    return _sweep_with(inputs, first)


def _sweep_with(inputs: Inputs, previous_segmentation: np.ndarray) -> Outputs:
    channel = torch.from_numpy(previous_segmentation.astype(np.float32))[None]
    return sweep(replace(inputs, image=torch.cat([inputs.image, channel])))
