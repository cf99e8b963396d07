"""Guides: what a fold's own coarse stage makes of its training cases, on the fine stage's grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from autoseg.core.files import write_bytes
from autoseg.core.progress import Progress, say
from autoseg.images.resampling import nearest
from autoseg.images.roi import body_mask, candidate_roi, distance_from
from autoseg.inference.cascade import coarse_labels, find_in_body
from autoseg.inference.stage import Stage
from autoseg.plans.handover import CandidateRegion
from autoseg.plans.model import RoiRule, TrainingSpec
from autoseg.trainers.cache import Arrays, CachedCase, locations_in

_BODY_LEVELS = (1.0, 0.5, 0.25, 0.125, 0.0625)


@dataclass(frozen=True)
class Pair:
    """One training case, as the coarse and as the fine stage see it."""

    coarse: CachedCase
    fine: CachedCase


def _each(title: str, pairs: Sequence[Pair]) -> Iterator[tuple[Pair, torch.Tensor, Arrays]]:
    with Progress(title) as progress:
        for number, pair in enumerate(pairs):
            progress.update(number / len(pairs), f"{number}/{len(pairs)}")
            yield pair, torch.from_numpy(pair.coarse.open().image), pair.fine.unguided.open()


def write_coarse_labels(coarse: Stage, pairs: Sequence[Pair]) -> None:
    for pair, image, fine in _each("Running the coarse stage", [pair for pair in pairs if not pair.fine.is_whole]):
        pair.fine.save_guide(coarse_labels(coarse, image, fine.image.shape[1:]), fine.locations)


def write_regions(coarse: Stage, pairs: Sequence[Pair], model: TrainingSpec, rule: CandidateRegion) -> RoiRule:
    """Measures how the region must be drawn to hold the labels, and draws it so in each case."""
    spacing, labels = coarse.model.configuration.spacing, model.labels
    count = len(labels.values) + 1
    body_level = _body_level(pairs, count)
    radii = min(spacing) * np.arange(rule.most_voxels + 1, dtype=np.float32)
    voxels = np.zeros((count, len(radii) + 1), np.int64)  # by label index, and by the least radius that holds them
    for pair, image, fine in _each("Running the coarse stage", pairs):
        found, body = find_in_body(coarse, image, body_level)
        write_bytes(_finding(pair), np.packbits([found, body]).tobytes())
        if found.any():  # else the whole body is searched, which holds every label
            steps = np.searchsorted(radii, distance_from(found, spacing, radii[-1])).astype(np.uint8)
            labelled = _labelled(fine, count)
            np.add.at(voxels, (fine.labels[0][labelled], nearest(steps, labelled.shape)[labelled]), 1)
    dilation = choose_dilation(voxels, rule)
    dilation_mm = None if dilation is None else round(dilation * min(spacing) * 1.001, 6)

    inside = np.zeros(count + 1, np.int64)
    for pair, image, fine in _each("Drawing the regions", pairs):
        packed = np.fromfile(_finding(pair), np.uint8)
        found, body = np.unpackbits(packed, count=2 * image[0].numel()).view(bool).reshape(2, *image.shape[1:])
        roi = nearest(candidate_roi(found, body, spacing, dilation_mm), fine.image.shape[1:])
        inside += np.bincount(fine.labels[0][roi], minlength=count + 1)
        pair.fine.save_guide(roi.view(np.uint8), locations_in(fine.labels, labels, roi))
    per_output = inside[:count] @ labels.membership()[:count] if labels.has_regions else inside[:count]
    weights = class_weights(per_output, inside[:count].sum()) if rule.class_weights else None
    if dilation_mm is None:
        say(f"No dilation of the coarse masks holds {rule.recall:.1%} of every label, so the whole body is searched.")
    else:
        say(f"The region is the coarse foreground and {dilation_mm:.3g} mm around it.")
    return RoiRule(body_level=body_level, dilation_mm=dilation_mm, class_weights=weights)


def _finding(pair: Pair) -> Path:
    """Where the coarse stage's foreground and the body wait until the dilation is known."""
    assert pair.fine.guide_path
    return pair.fine.guide_path.with_suffix(".bits")


def _labelled(case: Arrays, count: int) -> np.ndarray:
    return (case.labels[0] > 0) & (case.labels[0] < count)


def _body_level(pairs: Sequence[Pair], count: int) -> float | None:
    """Half of the highest threshold that loses no labelled voxel, so that other scans have room to differ."""
    levels = list(_BODY_LEVELS)
    for _, image, fine in _each("Finding the body", pairs):
        labelled = _labelled(fine, count)
        while levels and not nearest(body_mask(image.numpy(), levels[0]), labelled.shape)[labelled].all():
            levels.pop(0)
    return levels[0] / 2 if levels else None


def choose_dilation(voxels: np.ndarray, rule: CandidateRegion) -> int | None:
    """From (label, radius) counts of voxels by the least radius that holds them. No radius holds the last column."""
    held = voxels.cumsum(axis=1)
    enough = np.flatnonzero((held[:, :-1] >= rule.recall * held[:, -1:]).all(axis=0))
    return max(int(enough[0]) + rule.spare_voxels, rule.least_voxels) if len(enough) else None


def class_weights(voxels: np.ndarray, total: int) -> tuple[float, ...] | None:
    """Roth's (1 - N_i / N) / (K - 1), which sum to 1. Overlapping regions are scaled to that sum too."""
    weights = 1 - voxels / max(total, 1)
    return tuple((weights / weights.sum()).round(6).tolist()) if weights.all() else None
