"""A histogram as a linear combination of discrete Gaussians (El-Baz et al. 2006).

A dominant Gaussian stands for each class. Small positive and negative ones take up what those leave.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

_SUBORDINATE = 4  # of each sign
_LEAST_DEVIATION = 0.5  # bins


@dataclass(frozen=True)
class Gaussians:
    """Gaussians over a histogram, with their means and deviations in bins."""

    weights: np.ndarray
    means: np.ndarray
    deviations: np.ndarray

    def densities(self, bins: int) -> np.ndarray:
        """Returns the weighted densities as (Gaussian, bin)."""
        edges = (np.arange(bins + 1) - 0.5 - self.means[:, None]) / self.deviations[:, None]
        return self.weights[:, None] * np.diff(ndtr(edges))


def fit(
    histogram: np.ndarray, means: np.ndarray, deviations: np.ndarray, rounds: int, allowed: np.ndarray | bool = True
) -> Gaussians:
    """Fits Gaussians by expectation maximisation. `allowed` is (Gaussian, bin): the bins that each may explain."""
    bins = np.arange(len(histogram))
    found = Gaussians(np.full(len(means), histogram.sum() / len(means)), means, deviations)
    for _ in range(rounds):
        densities = (found.densities(len(bins)) + 1e-200) * allowed
        posteriors = densities / densities.sum(axis=0) * histogram + 1e-300
        weights = posteriors.sum(axis=1)
        means = posteriors @ bins / weights
        deviations = np.sqrt((posteriors * (bins - means[:, None]) ** 2).sum(axis=1) / weights)
        found = Gaussians(weights, means, np.maximum(deviations, _LEAST_DEVIATION))
    return found


def class_densities(histogram: np.ndarray, dominant: Gaussians) -> np.ndarray:
    """Returns (class, bin): each dominant Gaussian plus the subordinate ones that lie where it is the likeliest."""
    bins, classes = len(histogram), dominant.densities(len(histogram))
    residual, owners = histogram - classes.sum(axis=0), classes.argmax(axis=0)
    for sign in (1, -1):
        if (part := np.maximum(sign * residual, 0)).sum() > 0:
            means = np.searchsorted(part.cumsum(), (np.arange(_SUBORDINATE) + 0.5) / _SUBORDINATE * part.sum())
            small = fit(part, means.astype(float), np.full(_SUBORDINATE, bins / 50), 50)
            np.add.at(classes, owners[small.means.round().astype(int)], sign * small.densities(bins))
    return np.maximum(classes, 0)
