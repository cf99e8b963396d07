"""What a handover changes in the cost of a step and of a prediction."""

from math import prod
from typing import NamedTuple

import numpy as np

from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.handover import VIEWS, CandidateRegion, Refinement, Saliency
from autoseg.plans.tiles import count_tiles

_ROUNDS = 0.7  # of the most that a saliency stage may take


class Load(NamedTuple):
    running: int  # networks, in one step
    held: int  # networks, in memory
    patches: float  # that they see in all, for each sample


def load_of(configuration: Configuration, fingerprint: Fingerprint) -> Load:
    if saliency := configuration.saliency:
        crop = _crop(configuration, saliency, fingerprint)
        return Load(
            2,
            1 if saliency.shared else 2 * len(VIEWS),
            1 + prod(min(1, crop / side) for side in configuration.patch_size),
        )
    return Load(2, 2, 2) if configuration.is_split else Load(1, 1, 1)  # at most: a batch may lie in one compartment


def rounds_effort(configuration: Configuration, fingerprint: Fingerprint, shape: tuple[int, ...]) -> float:
    """Returns the work of any rounds of iteration on a scan of that shape, relative to one sweep over it."""
    if not (saliency := configuration.saliency):
        return 0
    box = len(VIEWS) * prod(min(size, _crop(configuration, saliency, fingerprint)) for size in shape)
    return _ROUNDS * saliency.rounds * box / (count_tiles(shape, configuration) * prod(configuration.patch_size))


def roi_margin_mm(configuration: Configuration, previous: Configuration | None) -> float | None:
    """Returns how far from the labels the tiles reach, or None if they cover the whole scan."""
    match configuration.handover:
        case CandidateRegion(least_voxels=voxels) if previous:
            margin_mm = voxels * min(previous.spacing)
        case Refinement(margin_mm=margin_mm):
            pass
        case _:
            return None
    tile_mm = float(np.mean(np.multiply(configuration.patch_size, configuration.spacing)))
    return margin_mm + tile_mm * (1 - configuration.window.overlap) / 2


def _crop(configuration: Configuration, saliency: Saliency, fingerprint: Fingerprint) -> float:
    """Returns the side of a saliency stage's typical crop, in voxels."""
    facts = fingerprint.facts_of(saliency.label)
    extent = max((np.mean(label.extent_mm) / min(configuration.spacing) for label in facts), default=np.inf)
    return float(extent + 2 * saliency.margin + max(configuration.network.total_stride) / 2)
