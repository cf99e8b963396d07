"""The interface of a handover in prediction, and the sweep of a stage that works alone."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from autoseg.core.volume import Volume
from autoseg.images.frame import Frame
from autoseg.images.logit_stream import LogitStream
from autoseg.images.preprocessing import preprocess
from autoseg.images.resampling import nearest
from autoseg.images.roi import body_mask, spanned
from autoseg.inference.stage import OnProgress, Stage
from autoseg.plans.model import RoiRule
from autoseg.plans.tiles import lay_tiles

_AIR_HU = -1024  # scanners pad with less outside their field of view


_BODY_LEVEL, _BODY_VOXELS = 0.25, 96  # the threshold for a quick look at the body, and that look's side


@dataclass(frozen=True)
class Search:
    """Where a candidate stage looked, on its own grid."""

    roi: np.ndarray
    tiles: int
    sweep_tiles: int

    def __str__(self) -> str:
        if not self.tiles:
            return "the coarse stage found nothing, so the mask is empty."
        return f"the candidate region took {self.tiles:,} of a full sweep's {self.sweep_tiles:,} tiles."


def prepare(scan: Volume, stage: Stage) -> tuple[Tensor, Frame]:
    return preprocess(scan, stage.model.preparation, stage.model.configuration)


def _body(scan: Volume, frame: Frame) -> np.ndarray | None:
    """Returns the body, from the scan's own values, since a CT model's window may clip fat to air's level."""
    sparse = tuple(slice((step := math.ceil(size / _BODY_VOXELS)) // 2, None, step) for size in frame.cropped_shape)
    values = np.stack([frame.view(data)[sparse] for data in scan.data], dtype=np.float32)
    body = nearest(spanned(body_mask(np.maximum(values, _AIR_HU), _BODY_LEVEL)), frame.shape)
    return body if body.any() else None


@dataclass(frozen=True)
class Inputs:
    """A corrected scan, what it is preprocessed to for the last stage, and the stages that are to run on it."""

    scan: Volume
    image: Tensor
    frame: Frame
    stage: Stage
    coarse: Stage | None
    rule: RoiRule | None
    on_progress: OnProgress


@dataclass(frozen=True)
class Outputs:
    """`logits` lie on the frame's grid, and may be made only when read. The rest is for reports."""

    logits: LogitStream
    search: Search | None = None
    first_logits: LogitStream | None = None  # before any of the `rounds` of iteration
    rounds: int = 0


def background(inputs: Inputs) -> LogitStream:
    return LogitStream.of(inputs.stage.background().expand(-1, *inputs.frame.shape))


def sweep(inputs: Inputs) -> Outputs:
    """Runs the sliding window over the whole image, or with --fast over the body."""
    roi = _body(inputs.scan, inputs.frame) if inputs.stage.fast and not inputs.scan.is_picture else None
    return Outputs(inputs.stage.sweep(inputs.image, roi=roi, on_progress=inputs.on_progress))


def sweep_roi(inputs: Inputs, roi: np.ndarray) -> Outputs:
    """Runs the tiles that the ROI needs. A fine stage has seen nothing else, so an empty ROI gives an empty mask."""
    stage = inputs.stage
    window = inputs.frame.shape, stage.model.configuration.tile, stage.window.overlap
    search = Search(roi, len(lay_tiles(*window, roi)) if roi.any() else 0, len(lay_tiles(*window)))
    logits = stage.sweep(inputs.image, roi=roi, on_progress=inputs.on_progress) if search.tiles else background(inputs)
    return Outputs(logits, search)
