"""Confidence intervals of a mean score."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

_RESAMPLES = 2000


def number_patients(cases: Iterable[str], patients: Mapping[str, Hashable]) -> np.ndarray:
    """Returns each case's patient as a number from 0 up. A case not in `patients` is a patient itself."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(patients.get(case, case), len(numbers)) for case in cases], int)


def interval(
    scores: Mapping[str, float] | Mapping[str, Sequence[float | None]], patients: Mapping[str, Hashable]
) -> tuple[float, float] | None:
    """Returns the 95% percentile bootstrap interval over patients of the mean over cases.

    A case may have a score for each label, or None for some. It is then of the mean of the labels' means.
    """
    patient_of = number_patients(scores, patients)
    if not patient_of.any():
        return None
    table = np.array(list(scores.values()), float).reshape(len(scores), -1)
    weights = _draws(int(patient_of.max()) + 1)[:, patient_of]
    sums, counts = weights @ np.nan_to_num(table), weights @ ~np.isnan(table)
    low, high = np.percentile((sums / np.maximum(counts, 1)).sum(1) / (counts > 0).sum(1), (2.5, 97.5))
    return float(low), float(high)


@lru_cache(8)
def _draws(patients: int) -> np.ndarray:
    """Returns (resample, patient): how often each is drawn. It takes far longer than a label's interval."""
    return np.random.default_rng(0).multinomial(patients, [1 / patients] * patients, _RESAMPLES).astype(float)
