"""What the handovers that confine the fine stage to an ROI share in training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from autoseg.datasets.references import Reference
from autoseg.images.resampling import nearest
from autoseg.inference.predictor import Prediction
from autoseg.plans.labels import Labels
from autoseg.plans.model import Searched
from autoseg.plans.tiles import lay_tiles
from autoseg.trainers.cache import CachedCase
from autoseg.trainers.handovers.base import HandoverTraining
from autoseg.trainers.loss import Batch


class RoiTraining(HandoverTraining):
    """Samples and takes the loss in an ROI, which a subclass draws in each training case."""

    def attach(self, batch: Batch, previous: Tensor, labels: Labels) -> Batch:
        loss_mask = previous if batch.loss_mask is None else batch.loss_mask * previous
        return replace(batch, targets=batch.targets * previous, loss_mask=loss_mask)

    def effort(self, cases: Sequence[CachedCase]) -> float:
        rois = [roi[0] > 0 for case in cases[:: 1 + len(cases) // 10] if (roi := case.open().previous) is not None]
        window = self.configuration.tile, self.configuration.window.overlap
        needed = sum(len(lay_tiles(roi.shape, *window, roi)) for roi in rois if roi.any())
        return needed / sum(len(lay_tiles(roi.shape, *window)) for roi in rois)

    def observe(self, prediction: Prediction, reference: Reference) -> tuple[int, ...] | None:
        labelled = (reference.mask != 0) & (reference.mask != (prediction.stage.model.labels.ignore or 0))
        if not (search := prediction.search):
            return None
        return held_by_region(prediction, labelled), labelled.sum(), search.tiles, search.sweep_tiles

    def summarise(self, observed: Sequence[Any], labels: Labels) -> dict[str, Any]:
        held, total, tiles, sweep_tiles = np.sum(observed, axis=0).tolist()
        return {"searched": Searched(recall=held / total if total else None, tiles=tiles, sweep_tiles=sweep_tiles)}


def held_by_region(prediction: Prediction, labelled: np.ndarray) -> int:
    """Returns how many of a canonical mask's voxels lie in the prediction's candidate region."""
    assert prediction.search
    frame = prediction.frame
    return int(np.count_nonzero(frame.view(labelled) & nearest(prediction.search.roi, frame.cropped_shape)))
