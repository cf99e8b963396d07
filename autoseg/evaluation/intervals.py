"""Confidence intervals of a mean score."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

_RESAMPLES = 2000


def interval(scores: Mapping[str, float], patients: Mapping[str, Hashable]) -> tuple[float, float] | None:
    """Returns the 95% percentile bootstrap interval over patients. A case not in `patients` is a patient itself."""
    groups = defaultdict(list)
    for case, score in scores.items():
        groups[patients.get(case, case)].append(score)
    if len(groups) < 2:
        return None
    sums, counts = (np.array(list(map(measure, groups.values()))) for measure in (sum, len))
    draws = np.random.default_rng(0).multinomial(len(groups), [1 / len(groups)] * len(groups), _RESAMPLES)
    low, high = np.percentile(draws @ sums / (draws @ counts), (2.5, 97.5))
    return float(low), float(high)
