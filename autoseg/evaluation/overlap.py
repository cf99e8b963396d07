"""Dice, IoU, precision and recall, all from one count of how a mask's values meet its reference's."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from autoseg.datasets.references import Reference
from autoseg.plans.labels import Labels, default_name

METRICS = ("dice", "iou", "precision", "recall")
GEOMETRIC = ("hd95", "assd", "nsd", "volume_error", "lesion_precision", "lesion_recall", "cldice", "mse", "ssim")
Scores = dict[str, float | None]
Targets = Collection[Iterable[int]]  # the values of each label or region


class Confusion(Counter[tuple[int, int]]):
    """A case's voxels, by (reference value, predicted value). `unknown` is as in its `Reference`."""

    unknown: tuple[int, ...] = ()


def count_case(reference: Reference, prediction: np.ndarray) -> Confusion:
    """Counts the annotated slices, and remembers the labels that must not be scored."""
    counts = count_pairs(reference.mask, reference.on_slices(prediction))
    counts.unknown = reference.unknown
    return counts


def count_pairs(reference: np.ndarray, prediction: np.ndarray) -> Confusion:
    """Voxels that are background in both are left out: they count towards no metric."""
    either = (reference != 0) | (prediction != 0)
    pairs = reference[either].astype(np.int64) << 32 | prediction[either].astype(np.int64)
    codes, counts = np.unique(pairs, return_counts=True)
    return Confusion({divmod(int(code), 2**32): int(count) for code, count in zip(codes, counts, strict=True)})


def tally(confusion: Confusion, targets: Targets, ignore: int | None = None) -> np.ndarray:
    """Returns (target, 3): the true positives, false negatives and false positives of each label or region."""
    holders = defaultdict[int, set[int]](set)
    for number, values in enumerate(targets):
        for value in values:
            holders[value].add(number)
    counts = [[0, 0, 0] for _ in targets]
    for (truth, guess), voxels in confusion.items():
        if truth != ignore:
            true, predicted = holders[truth], holders[guess]
            for number in true | predicted:
                counts[number][2 if number not in true else 1 if number not in predicted else 0] += voxels
    return np.array(counts, np.int64).reshape(-1, 3)


def score(confusion: Confusion, targets: Mapping[str, Iterable[int]], ignore: int | None = None) -> dict[str, Scores]:
    """Returns the metrics of the voxels that hold any of each target's values. One whose divisor is 0 is None."""
    scores = {}
    for key, (hit, missed, extra) in zip(targets, tally(confusion, targets.values(), ignore).tolist(), strict=True):
        divisors = (hit + (missed + extra) / 2, hit + missed + extra, hit + extra, hit + missed)
        scores[key] = {name: hit / by if by else None for name, by in zip(METRICS, divisors, strict=True)}
    return scores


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
    def has_regions(self) -> bool:
        """Whether the score is that of regions. Their labels are not: a model of regions may never write some."""
        return any(self.regions.values())

    @property
    def targets(self) -> dict[str, dict[str, Scores]]:
        """By case and then by name, the scores of the regions if there are any, and else of the labels."""
        if self.has_regions:
            return self.regions
        return {case: {self.names[key]: row for key, row in rows.items()} for case, rows in self.labels.items()}

    @property
    def target_means(self) -> dict[str, Scores]:
        """The means of `targets` over the cases."""
        return _over_cases(self.targets)

    @property
    def mean(self) -> Scores:
        """The headline: the mean over cases per label, then over labels. With regions it is theirs."""
        return _mean((self.region_means or self.label_means).values())

    def to_json(self) -> dict[str, Any]:
        def section(labels: dict[str, Scores], regions: dict[str, Scores]) -> dict[str, Any]:
            return {"mean": _mean((regions or labels).values()), "labels": labels} | (
                {"regions": regions} if regions else {}
            )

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
    names = {str(value): labels.name_of(value) if labels else default_name(value) for value in values}
    evaluation = Evaluation({}, {}, names)
    for case, counts in cases.items():
        by_value, by_region = judged_targets(values, labels, counts.unknown)
        evaluation.labels[case] = score(counts, by_value, ignore)
        evaluation.regions[case] = score(counts, by_region, ignore)
    return evaluation


def judged_targets(
    values: Iterable[int], labels: Labels | None, unknown: Collection[int]
) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Returns the values of each label and of each region. One that a case cannot judge has none, and so no score."""
    no_values, no_regions = labels.unjudged(unknown) if labels else (unknown, ())
    regions = labels.targets if labels and labels.has_regions else {}
    return (
        {str(value): () if value in no_values else (value,) for value in values},
        {name: () if name in no_regions else members for name, members in regions.items()},
    )


def merge_values(confusion: Confusion, old: int, new: int) -> Confusion:
    merged = Confusion()
    for (truth, guess), voxels in confusion.items():
        merged[new if truth == old else truth, new if guess == old else guess] += voxels
    return merged
