"""The order in which unlabelled scans should teach a model the most: uncertain first, and unlike each other."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch.nn import functional

from autoseg.core.volume import Volume

_SIDE = 8  # of a thumbnail
_SAMPLES = 64  # along each axis
_LEAST_UNCERTAINTY = 1e-3  # so that variety still orders the scans that the model is sure of


def thumbnail_of(scan: Volume) -> tuple[float, ...]:
    """Returns the first channel in a few standardised voxels. Those of one patient's frames or repeats lie close."""
    sample = scan.data[0][tuple(slice(None, None, 1 + size // _SAMPLES) for size in scan.grid.shape)].astype(np.float32)
    sample = sample.clip(*np.percentile(sample, (2, 98)).astype(np.float32))
    small = functional.adaptive_avg_pool3d(torch.from_numpy(sample)[None], _SIDE).double().numpy().ravel()
    return tuple(np.round((small - small.mean()) / (small.std() or 1), 2).tolist())


def rank(
    uncertainties: Sequence[float],
    thumbnails: Sequence[Sequence[float]],
    patients: Sequence[Hashable],
    *,
    labelled_thumbnails: Sequence[Sequence[float]] = (),
    labelled_patients: Sequence[Hashable] = (),
) -> list[tuple[int, float]]:
    """Returns the scans' indices, the best first, each with its novelty.

    Each pick has the highest uncertainty times novelty among the patients with the fewest scans labelled or picked.
    Novelty is the distance to the nearest such scan, as a share of the usual distance between two scans, up to 1.
    """
    if not uncertainties:
        return []
    points = np.array([*thumbnails, *labelled_thumbnails], np.float32)
    points -= points.mean(0)
    squares, count = (points**2).sum(1), len(uncertainties)
    usual = 2 * squares.sum() / max(len(points) - 1, 1) or 1.0  # the mean square of the distances

    def distances_to(index: int) -> np.ndarray:
        return np.sqrt((squares[:count] + squares[index] - 2 * points[:count] @ points[index]).clip(0) / usual)

    novelty, weights = np.ones(count), np.maximum(uncertainties, _LEAST_UNCERTAINTY)
    for index in range(count, len(points)):
        novelty = np.minimum(novelty, distances_to(index))
    known, numbers = Counter(labelled_patients), {patient: number for number, patient in enumerate(patients)}
    patient_of = np.array([numbers[patient] for patient in patients])
    taken, order = np.array([known[patient] for patient in patients], float), []
    for _ in range(count):
        best = int(np.where(taken == taken.min(), weights * novelty, -1).argmax())
        order.append((best, float(novelty[best])))
        taken[patient_of == patient_of[best]] += 1
        taken[best] = np.inf
        novelty = np.minimum(novelty, distances_to(best))
    return order
