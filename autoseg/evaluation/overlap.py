"""Dice, IoU, precision and recall, all from one count of how a mask's values meet its reference's."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from autoseg.plans.labels import Labels, default_name

METRICS = ("dice", "iou", "precision", "recall")
GEOMETRIC = ("hd95", "assd", "nsd", "volume_error", "lesion_precision", "lesion_recall", "cldice", "mse", "ssim")
Scores = dict[str, float | None]
Confusion = Counter[tuple[int, int]]  # voxels, by (reference value, predicted value)


def count_pairs(reference: np.ndarray, prediction: np.ndarray) -> Confusion:
    """Voxels that are background in both are left out: they count towards no metric."""
    either = (reference != 0) | (prediction != 0)
    pairs = reference[either].astype(np.int64) << 32 | prediction[either].astype(np.int64)
    codes, counts = np.unique(pairs, return_counts=True)
    return Counter({divmod(int(code), 2**32): int(count) for code, count in zip(codes, counts, strict=True)})


def score(confusion: Confusion, values: Iterable[int], ignore: int | None = None) -> Scores:
    """The metrics of the voxels that hold any of `values`. One whose divisor is 0 is None."""
    inside = set(values)
    counts: Counter[tuple[bool, bool]] = Counter()
    for (truth, guess), voxels in confusion.items():
        if truth != ignore:
            counts[truth in inside, guess in inside] += voxels
    hit, missed, extra = counts[True, True], counts[True, False], counts[False, True]
    divisors = (hit + (missed + extra) / 2, hit + missed + extra, hit + extra, hit + missed)
    return {name: hit / divisor if divisor else None for name, divisor in zip(METRICS, divisors, strict=True)}


def _mean(scores: Iterable[Scores]) -> Scores:
    rows = list(scores)
    names = rows[0] if rows else METRICS
    known = {name: [value for row in rows if (value := row[name]) is not None] for name in names}
    return {name: fmean(values) if values else None for name, values in known.items()}


@dataclass(frozen=True)
class Evaluation:
    """Scores by case, then by label value (as text) or by region name."""

    labels: dict[str, dict[str, Scores]]
    regions: dict[str, dict[str, Scores]]
    names: dict[str, str]
    tolerance_mm: float | None = None  # of the normalised surface Dice, if that is among the scores

    @property
    def label_means(self) -> dict[str, Scores]:
        return _over_cases(self.labels)

    @property
    def region_means(self) -> dict[str, Scores]:
        return _over_cases(self.regions)

    @property
    def mean(self) -> Scores:
        """Over cases per label, then over labels."""
        return _mean(self.label_means.values())

    def to_json(self) -> dict[str, Any]:
        def section(labels: dict[str, Scores], regions: dict[str, Scores]) -> dict[str, Any]:
            return {"mean": _mean(labels.values()), "labels": labels} | ({"regions": regions} if regions else {})

        return {
            "format_version": 1,
            **section(self.label_means, self.region_means),
            "names": self.names,
            **({} if self.tolerance_mm is None else {"tolerance_mm": self.tolerance_mm}),
            "cases": {case: section(labels, self.regions[case]) for case, labels in self.labels.items()},
        }


def _over_cases(cases: dict[str, dict[str, Scores]]) -> dict[str, Scores]:
    return {key: _mean(case[key] for case in cases.values()) for key in next(iter(cases.values()))}


def evaluate_counts(cases: Mapping[str, Confusion], labels: Labels | None) -> Evaluation:
    ignore = labels.ignore if labels else None
    found = {value for confusion in cases.values() for pair in confusion for value in pair}
    values = sorted((found | set(labels.values if labels else ())) - {0, ignore})
    regions = labels.targets if labels and labels.has_regions else {}
    return Evaluation(
        labels={case: {str(v): score(c, [v], ignore) for v in values} for case, c in cases.items()},
        regions={case: {n: score(c, v, ignore) for n, v in regions.items()} for case, c in cases.items()},
        names={str(value): labels.name_of(value) if labels else default_name(value) for value in values},
    )


def merge_values(confusion: Confusion, old: int, new: int) -> Confusion:
    merged: Confusion = Counter()
    for (truth, guess), voxels in confusion.items():
        merged[new if truth == old else truth, new if guess == old else guess] += voxels
    return merged
