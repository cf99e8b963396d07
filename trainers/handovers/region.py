"""Training in the candidate region alone: measuring how to draw it, and sampling and taking the loss there."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

from autoseg.core.files import write_bytes, write_json
from autoseg.core.progress import say, warn
from autoseg.images.resampling import nearest
from autoseg.images.roi import body_mask, candidate_roi, distance_from
from autoseg.inference.handovers.region import find_in_body
from autoseg.inference.stage import Stage
from autoseg.networks.backbone import Backbone
from autoseg.plans.handover import CandidateRegion
from autoseg.plans.labels import Labels
from autoseg.plans.model import RoiRule, TrainingSpec
from autoseg.storage.workspace import Run
from autoseg.trainers.cache import Arrays, locations_in
from autoseg.trainers.handovers.base import Pair, each_pair
from autoseg.trainers.handovers.roi import RoiTraining

_BODY_LEVELS = (1.0, 0.5, 0.25, 0.125, 0.0625)


class CandidateRegionTraining(RoiTraining):
    def prepare(self, coarse: Stage, pairs: Sequence[Pair], model: TrainingSpec, run: Run) -> RoiRule:
        assert isinstance(self.configuration.handover, CandidateRegion)
        if not (run.region_file.exists() and all(pair.fine.is_whole for pair in pairs)):
            write_json(run.region_file, _write_rois(coarse, pairs, model, self.configuration.handover))
        return run.roi_rule()

    def prepare_unseen(self, coarse: Stage, pairs: Sequence[Pair], model: TrainingSpec, run: Run) -> None:
        rule, spacing = run.roi_rule(), coarse.model.configuration.spacing
        for pair, image, fine in each_pair("Running the coarse stage", [p for p in pairs if not p.fine.is_whole]):
            roi = candidate_roi(*find_in_body(coarse, image, rule.body_level), spacing, rule.dilation_mm)
            roi = nearest(roi, fine.image.shape[1:])
            pair.fine.save_previous(roi.view(np.uint8), locations_in(fine.labels, model.labels, roi))

    def finish(self, network: nn.Module, labels: Labels, rule: RoiRule | None) -> None:
        """The class weights are to balance the labels. They also favour all over the background, which this undoes."""
        self._shift_background(network, labels, rule, 1)

    def reopen(self, network: nn.Module, labels: Labels, rule: RoiRule | None) -> None:
        self._shift_background(network, labels, rule, -1)

    def _shift_background(self, network: nn.Module, labels: Labels, rule: RoiRule | None, sign: int) -> None:
        if rule and rule.class_weights and not labels.has_regions and self.configuration.recipe.loss != "dice":
            assert isinstance(network, Backbone)
            network.raise_background(sign * math.log(min(rule.class_weights[1:]) / rule.class_weights[0]))


def _write_rois(coarse: Stage, pairs: Sequence[Pair], model: TrainingSpec, rule: CandidateRegion) -> RoiRule:
    """Measures how the region must be drawn to hold the labels, and draws it so in each case."""
    spacing, labels = coarse.model.configuration.spacing, model.labels
    count = len(labels.values) + 1
    body_level = _body_level(pairs, count)
    radii = min(spacing) * np.arange(rule.most_voxels + 1, dtype=np.float32)
    voxels = np.zeros((count, len(radii) + 1), np.int64)  # by label index, and by the least radius that holds them
    for pair, image, fine in each_pair("Running the coarse stage", pairs):
        found, body = find_in_body(coarse, image, body_level)
        write_bytes(_finding(pair), np.packbits([found, body]).tobytes())
        steps = np.searchsorted(radii, distance_from(found, spacing, radii[-1])).astype(np.uint8)
        labelled = _labelled(fine, count)
        np.add.at(voxels, (fine.labels[0][labelled], nearest(steps, labelled.shape)[labelled]), 1)
    dilation = choose_dilation(voxels, rule)
    dilation_mm = None if dilation is None else round(dilation * min(spacing) * 1.001, 6)

    inside = np.zeros(count + 1, np.int64)
    for pair, image, fine in each_pair("Drawing the regions", pairs):
        packed = np.fromfile(_finding(pair), np.uint8)
        found, body = np.unpackbits(packed, count=2 * image[0].numel()).view(bool).reshape(2, *image.shape[1:])
        roi = nearest(candidate_roi(found, body, spacing, dilation_mm), fine.image.shape[1:])
        inside += np.bincount(fine.labels[0][roi], minlength=count + 1)
        pair.fine.save_previous(roi.view(np.uint8), locations_in(fine.labels, labels, roi))
    per_output = inside[:count] @ labels.membership()[:count] if labels.has_regions else inside[:count]
    weights = class_weights(per_output, inside[:count].sum()) if rule.class_weights else None
    if dilation_mm is None:
        warn(f"No dilation of the coarse masks holds {rule.recall:.1%} of every label, so the whole body is searched.")
    else:
        say(f"The region is the coarse foreground and {dilation_mm:.3g} mm around it.")
    return RoiRule(body_level=body_level, dilation_mm=dilation_mm, class_weights=weights)


def _finding(pair: Pair) -> Path:
    """Returns the file that holds the coarse foreground and the body until the dilation is known."""
    assert pair.fine.previous_path
    return pair.fine.previous_path.with_suffix(".bits")


def _labelled(case: Arrays, count: int) -> np.ndarray:
    return (case.labels[0] > 0) & (case.labels[0] < count)


def _body_level(pairs: Sequence[Pair], count: int) -> float | None:
    """Returns half of the highest threshold that loses no labelled voxel, so that other scans may differ."""
    levels = list(_BODY_LEVELS)
    for _, image, fine in each_pair("Finding the body", pairs):
        labelled = _labelled(fine, count)
        while levels and not nearest(body_mask(image.numpy(), levels[0]), labelled.shape)[labelled].all():
            levels.pop(0)
    return levels[0] / 2 if levels else None


def choose_dilation(voxels: np.ndarray, rule: CandidateRegion) -> int | None:
    """Returns the radius that reaches the recall. `voxels` counts each label by the least radius that holds it."""
    held = voxels.cumsum(axis=1)
    enough = np.flatnonzero((held[:, :-1] >= rule.recall * held[:, -1:]).all(axis=0))
    return max(int(enough[0]) + rule.spare_voxels, rule.least_voxels) if len(enough) else None


def class_weights(voxels: np.ndarray, total: int) -> tuple[float, ...] | None:
    """Returns Roth's (1 - N_i / N) / (K - 1), which sum to 1. Overlapping regions are scaled to that sum too."""
    weights = 1 - voxels / max(total, 1)
    return tuple((weights / weights.sum()).round(6).tolist()) if weights.all() else None
