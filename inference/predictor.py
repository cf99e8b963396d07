"""A configuration's chain of stages, as a function from a scan to its scores and mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from autoseg.errors import AutosegError
from autoseg.images.preprocessing import Frame, mask_out, preprocess
from autoseg.images.regions import candidate_region
from autoseg.images.resampling import nearest
from autoseg.images.volume import Volume
from autoseg.inference.cascade import coarse_labels, find_in_body
from autoseg.inference.recurrence import rounds
from autoseg.inference.stage import NotFiniteError, OnProgress, Stage
from autoseg.plans.model import Region
from autoseg.plans.preparation import FAT_HU
from autoseg.plans.tiles import lay_tiles


@dataclass(frozen=True)
class Search:
    """Where a candidate stage looked, on its own grid."""

    region: np.ndarray
    found: bool  # whether the coarse stage found anything
    tiles: int
    sweep_tiles: int


@dataclass(frozen=True)
class Prediction:
    """`logits` lie on the frame's grid. A saliency stage also keeps those of its coarse round."""

    stage: Stage
    frame: Frame
    logits: Tensor
    search: Search | None = None
    coarse_logits: Tensor | None = None
    rounds: int = 0


def mask_of(predictions: Sequence[Prediction]) -> np.ndarray:
    """The mask on the scan's canonical grid, with the user's label values. Several predictions are averaged."""
    labels = predictions[0].stage.model.learnt
    scores = Stage.to_resample if len(predictions) == 1 else Stage.shares
    parts = [(scores(prediction.stage, prediction.logits), prediction.frame) for prediction in predictions]
    return mask_out(parts, labels.mask_values, regions=labels.has_regions)


@dataclass(frozen=True)
class Predictor:
    """A cascade has a `coarse` stage, and `region` if that hands on a candidate region rather than its labels."""

    stage: Stage
    coarse: Stage | None = None
    region: Region | None = None

    @torch.inference_mode()
    def __call__(self, scan: Volume, on_progress: OnProgress = None) -> Prediction:
        try:
            return self._predict(scan, on_progress)
        except NotFiniteError as error:
            raise AutosegError(f"{scan.path}: {error}") from error

    def _predict(self, scan: Volume, on_progress: OnProgress) -> Prediction:
        stage, configuration = self.stage, self.stage.model.configuration
        image, frame = prepare(scan, stage)
        empty = Prediction(stage, frame, stage.background().expand(-1, *frame.shape))
        if _is_blank(scan):
            return empty
        if configuration.saliency:
            first = last = next(results := rounds(stage, configuration.saliency, image, on_progress))
            count = 0
            for last in results:  # noqa: B007
                count += 1
            return replace(empty, logits=_logits(last), coarse_logits=_logits(first), rounds=count)
        if self.coarse is None:
            return replace(empty, logits=stage.sweep(image, on_progress=on_progress))
        coarse_image = prepare(scan, self.coarse)[0]
        if self.region is None:
            labels = torch.from_numpy(coarse_labels(self.coarse, coarse_image, frame.shape).astype(np.float32))
            return replace(empty, logits=stage.sweep(torch.cat([image, labels[None]]), on_progress=on_progress))
        found, body = find_in_body(self.coarse, coarse_image, self.region.body_level)
        region = candidate_region(found, body, self.coarse.model.configuration.spacing, self.region.dilation_mm)
        region = nearest(region, frame.shape)
        region |= not region.any()
        window = (frame.shape, configuration.tile, configuration.window.overlap)
        search = Search(region, bool(found.any()), len(lay_tiles(*window, region)), len(lay_tiles(*window)))
        return replace(empty, logits=stage.sweep(image, region=region, on_progress=on_progress), search=search)

    def check_intensities(self, scan: Volume) -> None:
        """Refuses what a CT model would turn into a plausible but wrong mask."""
        for channel, values in zip(self.stage.model.preparation.channels, scan.data, strict=True):
            if channel.expects_negatives and values.min() >= FAT_HU and not _is_blank(scan):
                raise AutosegError(
                    f"{scan.path} has intensities from {values.min():g} to {values.max():g}, but the model "
                    "was trained on CT in Hounsfield units, which go well below zero. Give the original CT, not "
                    "an MR or a windowed copy, or insist with --skip-intensity-check."
                )


def prepare(scan: Volume, stage: Stage) -> tuple[Tensor, Frame]:
    return preprocess(scan, stage.model.preparation, stage.model.configuration, stage.model.learnt.outputs)


def _logits(probabilities: Tensor) -> Tensor:
    return torch.stack([1 - probabilities, probabilities]).clamp_(min=1e-6).log_()


def _is_blank(scan: Volume) -> bool:
    return all(channel.min() == channel.max() for channel in scan.data)
