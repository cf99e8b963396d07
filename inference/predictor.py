"""A configuration's chain of stages, as a function from a scan to its scores and mask."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from autoseg.core.errors import AutosegError
from autoseg.core.volume import Volume, check_size
from autoseg.images.correction import correct
from autoseg.images.frame import Frame, add_maps, mask_out
from autoseg.images.label_maps import WHOLE
from autoseg.images.logit_stream import LogitStream
from autoseg.images.preprocessing import preprocess
from autoseg.images.resampling import nearest
from autoseg.images.roi import body_mask, candidate_roi, spanned
from autoseg.inference.cascade import coarse_labels, find_in_body
from autoseg.inference.recurrence import rounds
from autoseg.inference.stage import NotFiniteError, OnProgress, Stage
from autoseg.plans.handover import CoarseMask
from autoseg.plans.model import RoiRule
from autoseg.plans.preparation import FAT_HU
from autoseg.plans.tiles import lay_tiles

CERTAIN = 2**16 - 2
_HELD_VALUES = 2**27
_AIR_HU = -1024  # scanners pad with less outside their field of view
_BODY_LEVEL, _BODY_VOXELS = 0.25, 96  # the threshold for a quick look at the body, and that look's side


@dataclass(frozen=True)
class Search:
    """Where a candidate stage looked, on its own grid."""

    roi: np.ndarray
    found: bool  # whether the coarse stage found anything
    tiles: int
    sweep_tiles: int

    def __str__(self) -> str:
        where = "the candidate region" if self.found else "the coarse stage found nothing, so the whole body"
        return f"{where} took {self.tiles:,} of a full sweep's {self.sweep_tiles:,} tiles."


@dataclass(frozen=True)
class Prediction:
    """`logits` lie on the frame's grid, and may be made only when read. A saliency stage has its coarse round's too."""

    path: Path
    stage: Stage
    frame: Frame
    logits: LogitStream
    search: Search | None = None
    coarse_logits: LogitStream | None = None
    rounds: int = 0

    def held(self) -> "Prediction":
        """For reading several times: with its logits in memory, unless they are too many."""
        if math.prod(self.logits.shape) > _HELD_VALUES:
            return self
        with _naming(self.path):
            return replace(self, logits=LogitStream.of(self.logits.whole()))


def mask_of(predictions: Sequence[Prediction]) -> np.ndarray:
    """The mask on the scan's canonical grid, with the user's label values. Several predictions are averaged."""
    labels = predictions[0].stage.model.learnt
    scores = Stage.to_resample if len(predictions) == 1 else Stage.probabilities
    parts = [(scores(prediction.stage, prediction.logits), prediction.frame) for prediction in predictions]
    with _naming(predictions[0].path):
        return mask_out(parts, labels.mask_values, regions=labels.has_regions)


def probabilities_of(predictions: Sequence[Prediction]) -> np.ndarray:
    """(output, z, y, x) on the scan's canonical grid, with `CERTAIN` for 1. Several predictions are averaged."""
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
                block + 0.5 * regions if as_probabilities else block.sigmoid() if regions else block.softmax(0)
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

    def with_speed(self, *, mirror: bool = True, fast: bool = False) -> "CasePredictor":
        coarse = self.coarse and replace(self.coarse, mirror=mirror, fast=fast)
        return replace(self, stage=replace(self.stage, mirror=mirror, fast=fast), coarse=coarse)

    def __call__(self, scan: Volume, on_progress: OnProgress = None) -> Prediction:
        with _naming(scan.path):
            return self._predict(correct(scan, self.stage.model.preparation), on_progress)

    def _predict(self, scan: Volume, on_progress: OnProgress) -> Prediction:
        stage, configuration = self.stage, self.stage.model.configuration
        image, frame = prepare(scan, stage)
        empty = Prediction(scan.path, stage, frame, LogitStream.of(stage.background().expand(-1, *frame.shape)))
        if _is_blank(scan):
            return empty
        if configuration.saliency:
            first = last = next(results := rounds(stage, configuration.saliency, image, on_progress))
            count = 0
            for last in results:  # noqa: B007
                count += 1
            return replace(empty, logits=_logits(last), coarse_logits=_logits(first), rounds=count)
        search = roi = None
        if self.coarse and self.roi:
            search = self._search(scan, frame, self.coarse, self.roi)
            roi = search.roi
        else:
            if self.coarse:
                image = torch.cat([image, torch.from_numpy(self._guide(scan, frame, self.coarse))[None]])
            if stage.fast and not scan.is_picture:
                roi = _body(scan, frame)
        return replace(empty, logits=stage.sweep(image, roi=roi, on_progress=on_progress), search=search)

    def _guide(self, scan: Volume, frame: Frame, coarse: Stage) -> np.ndarray:
        """The coarse stage's label numbers on the frame's grid."""
        if isinstance(self.stage.model.configuration.handover, CoarseMask):
            indices = self.stage.model.labels.to_indices(mask_of([CasePredictor(coarse)(scan)]), scan.path)
            first, second, share = frame.labels_in(indices)
            # nnU-Net settles a tie by the nearest voxel.
            yields = (share >= WHOLE // 2) & (second == nearest(frame.view(indices), frame.shape))
            first[yields] = second[yields]
            return first.astype(np.float32)
        return coarse_labels(coarse, prepare(scan, coarse)[0], frame.shape).astype(np.float32)

    def _search(self, scan: Volume, frame: Frame, coarse: Stage, rule: RoiRule) -> Search:
        found, body = find_in_body(coarse, prepare(scan, coarse)[0], rule.body_level)
        roi = nearest(candidate_roi(found, body, coarse.model.configuration.spacing, rule.dilation_mm), frame.shape)
        roi |= not roi.any()
        window = (frame.shape, self.stage.model.configuration.tile, self.stage.window.overlap)
        return Search(roi, bool(found.any()), len(lay_tiles(*window, roi)), len(lay_tiles(*window)))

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
    return preprocess(scan, stage.model.preparation, stage.model.configuration)


def _body(scan: Volume, frame: Frame) -> np.ndarray | None:
    """From the scan's own values, since a CT model's window may clip fat to the level of air."""
    sparse = tuple(slice((step := math.ceil(size / _BODY_VOXELS)) // 2, None, step) for size in frame.cropped_shape)
    values = np.stack([frame.view(data)[sparse] for data in scan.data], dtype=np.float32)
    body = nearest(spanned(body_mask(np.maximum(values, _AIR_HU), _BODY_LEVEL)), frame.shape)
    return body if body.any() else None


def _logits(probabilities: Tensor) -> LogitStream:
    return LogitStream.of(torch.stack([1 - probabilities, probabilities]).clamp_(min=1e-6).log_())


def _is_blank(scan: Volume) -> bool:
    return all(channel.min() == channel.max() for channel in scan.data)
