"""Training on the coarse stage's segmentation, perturbed: it is too good on training cases, and would be copied."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from autoseg.images.components import connected_components
from autoseg.images.label_maps import one_hot_last
from autoseg.inference.handovers.labels import coarse_labels
from autoseg.inference.stage import Stage
from autoseg.plans.handover import CoarseLabels
from autoseg.plans.labels import Labels
from autoseg.plans.model import TrainingSpec
from autoseg.storage.workspace import Run
from autoseg.trainers.handovers.base import HandoverTraining, Pair, each_pair
from autoseg.trainers.loss import Batch

_ERODE, _DILATE = ndimage.minimum_filter, ndimage.maximum_filter
_OPERATIONS = ((_ERODE,), (_DILATE,), (_ERODE, _DILATE), (_DILATE, _ERODE))
_LARGEST_REMOVED = 0.15  # of the block
_LABELS_AT_ONCE = 4


class CoarseLabelsTraining(HandoverTraining):
    def prepare(self, coarse: Stage, pairs: Sequence[Pair], model: TrainingSpec, run: Run) -> None:
        for pair, image, fine in each_pair("Running the coarse stage", [p for p in pairs if not p.fine.is_whole]):
            pair.fine.save_previous(coarse_labels(coarse, image, fine.image.shape[1:]), fine.locations)

    def perturb(self, rng: np.random.Generator, previous: np.ndarray) -> np.ndarray:
        assert isinstance(self.configuration.handover, CoarseLabels)
        return perturb(rng, previous[0], self.configuration.handover, self.configuration.spacing)[None]

    def attach(self, batch: Batch, previous: Tensor, labels: Labels) -> Batch:
        count = self.configuration.method.previous_channels(labels)
        return replace(batch, images=one_hot_last(torch.cat([batch.images, previous], 1), count))


def perturb(rng: np.random.Generator, mask: np.ndarray, rule: CoarseLabels, spacing: Sequence[float]) -> np.ndarray:
    """Returns a block of a label map with some labels eroded, dilated, opened or closed, or less a component.

    Those leave most boundaries in place, and copying them would still pay. So it may also be shifted, or blank.
    """
    morphs, removes, shifts, blanks = rng.random(4) < (rule.morphology, rule.removal, rule.shift, rule.blank)
    if blanks:
        return np.zeros_like(mask)
    if shifts:
        offsets = np.round(rng.uniform(-0.5, 0.5, len(spacing)) * rule.radius_mm / spacing).astype(int)
        for axis, offset in enumerate(offsets):
            mask = mask.take(np.arange(mask.shape[axis]) + offset, axis, mode="clip")
    if not (morphs or removes):
        return mask
    mask = mask.copy()
    present = rng.permutation(np.flatnonzero(np.bincount(mask.ravel())[1:]) + 1)
    for number in present[:_LABELS_AT_ONCE] if morphs else ():
        sizes = 1 + 2 * np.round(rng.uniform(0, rule.radius_mm, len(spacing)) / spacing).astype(int)
        before = after = mask == number
        for operation in _OPERATIONS[rng.integers(len(_OPERATIONS))]:
            after = operation(after, sizes)
        mask[before] = 0
        mask[after] = number
    if removes and len(present):
        components, counts = connected_components(mask == present[-1])
        if len(small := np.flatnonzero(counts < _LARGEST_REMOVED * mask.size)):
            mask[components == 1 + rng.choice(small)] = 0
    return mask
