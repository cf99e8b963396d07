"""A configuration's chain of stages, as a function from a scan to its scores and mask."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from autoseg.core.errors import AutosegError
from autoseg.core.volume import Volume, check_size
from autoseg.images.correction import correct
from autoseg.images.frame import Frame, add_maps, mask_out
from autoseg.images.logit_stream import LogitStream
from autoseg.inference.handovers import PREDICT_BY_KIND
from autoseg.inference.handovers.base import Inputs, Outputs, background, prepare
from autoseg.inference.stage import NotFiniteError, OnProgress, Stage
from autoseg.plans.model import RoiRule

CERTAIN = 2**16 - 2
_HELD_VALUES = 2**27


@dataclass(frozen=True, kw_only=True)
class Prediction(Outputs):
    """A stage's outputs for one scan, with the way back to that scan's grid."""

    path: Path
    stage: Stage
    frame: Frame

    def held(self) -> "Prediction":
        """Returns it with its logits in memory, for reading several times, unless they are too many."""
        if math.prod(self.logits.shape) > _HELD_VALUES:
            return self
        with _naming(self.path):
            return replace(self, logits=LogitStream.of(self.logits.whole()))


def mask_of(predictions: Sequence[Prediction]) -> np.ndarray:
    """Returns the mask on the scan's canonical grid, with the user's label values. Several predictions are averaged."""
    labels = predictions[0].stage.model.learnt
    scores = Stage.to_resample if len(predictions) == 1 else Stage.probabilities
    parts = [(scores(prediction.stage, prediction.logits), prediction.frame) for prediction in predictions]
    with _naming(predictions[0].path):
        return mask_out(parts, labels.mask_values, regions=labels.has_regions)


def probabilities_of(predictions: Sequence[Prediction]) -> np.ndarray:
    """Returns the mean probabilities, (output, z, y, x) on the scan's canonical grid, with `CERTAIN` for 1."""
    first, regions = predictions[0], predictions[0].stage.model.learnt.has_regions
    check_size(shape := (first.logits.shape[0], *first.frame.scan_shape), f"{first.path}, with a map for each label,")
    maps = np.zeros(shape, np.uint16)
    if not regions:
        maps[0] = CERTAIN
        maps[0][first.frame.crop] = 0
    for prediction in predictions:
        stage, as_probabilities = (
            prediction.stage,
            len(predictions) > 1 or prediction.stage.model.configuration.soft_labels,
        )

        def finish(block: Tensor, as_probabilities: bool = as_probabilities) -> Tensor:
            probabilities = (
                block + (0.5 if regions else 0)
                if as_probabilities
                else block.sigmoid()
                if regions
                else block.softmax(0)
            )
            return probabilities.clamp(0, 1).mul_(CERTAIN // len(predictions)).round_()

        with _naming(prediction.path):
            add_maps(
                maps,
                stage.probabilities(prediction.logits) if as_probabilities else prediction.logits,
                prediction.frame,
                finish,
            )
    return maps


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except NotFiniteError as error:
        raise AutosegError(f"{path}: {error}") from error


@dataclass(frozen=True)
class CasePredictor:
    """A cascade has a `coarse` stage, and `roi` if that hands on a candidate region rather than its labels."""

    stage: Stage
    coarse: Stage | None = None
    roi: RoiRule | None = None

    def with_speed(self, **settings: Any) -> "CasePredictor":
        """Returns this predictor with those fields of its stages replaced, such as `mirror` and `fast`."""
        coarse = self.coarse and replace(self.coarse, **settings)
        return replace(self, stage=replace(self.stage, **settings), coarse=coarse)

    def __call__(self, scan: Volume, on_progress: OnProgress = None) -> Prediction:
        stage, handover = self.stage, self.stage.model.configuration.handover
        with _naming(scan.path):
            image, frame = prepare(scan := correct(scan, stage.model.preparation), stage)
            inputs = Inputs(scan, image, frame, stage, self.coarse, self.roi, on_progress)
            predict = PREDICT_BY_KIND[handover.kind if handover else None]
            outputs = Outputs(background(inputs)) if _is_blank(scan) else predict(inputs)
        return Prediction(**vars(outputs), path=scan.path, stage=stage, frame=frame)


def _is_blank(scan: Volume) -> bool:
    return all(channel.min() == channel.max() for channel in scan.data)
