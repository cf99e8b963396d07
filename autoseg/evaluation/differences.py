"""How two models' Dice differ on the same cases, with intervals and Wilcoxon's test over patients."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from autoseg.evaluation.intervals import interval, number_patients
from autoseg.evaluation.overlap import Scores

TargetScores = Mapping[str, Mapping[str, Scores]]  # by case, and then by the name of a label or region
_MOST_ENUMERATED = 13  # patients


@dataclass(frozen=True)
class Difference:
    """The Dice of two models on one label, or their means over the labels. Without a case, the numbers are None."""

    cases: int = 0  # in which the reference or either mask has the label
    patients: int = 0
    a: float | None = None  # the first model's mean Dice
    b: float | None = None
    difference: float | None = None  # b less a
    interval: tuple[float, float] | None = None  # its 95% bootstrap interval over patients, if there are two
    p: float | None = None  # of Wilcoxon's two-sided test over patients; a label's has Holm's correction
    p_uncorrected: float | None = None
    by_patient: list[tuple[float, float]] = field(default_factory=list, repr=False)  # the pairs that are tested

    def to_json(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "by_patient"}


@dataclass(frozen=True)
class Comparison:
    """Two models on the cases that all compared models share."""

    a: str  # the path, as it was given
    b: str
    mean: Difference  # over cases per label and then over labels, as in every command
    labels: dict[str, Difference]  # by the name of the label or region
    spared: int  # the Dice scores that count as 1: a label is rightly absent, where the other model has it

    def to_json(self) -> dict[str, Any]:
        labels = {name: difference.to_json() for name, difference in self.labels.items()}
        return {"a": self.a, "b": self.b, "mean": self.mean.to_json(), "labels": labels}


def compare_scores(
    names: tuple[str, str],
    scores: tuple[TargetScores, TargetScores],
    cases: Sequence[str],
    labels: Sequence[str],
    patients: Mapping[str, Hashable],
) -> Comparison:
    """Compares two models' scores against the same references."""
    dice, recall = (
        np.array(
            [[[side[case].get(name, {}).get(metric) for name in labels] for case in cases] for side in scores], float
        )
        for metric in ("dice", "recall")
    )
    # A label that neither the reference nor the mask has is without a Dice. If the other mask has it, leaving the
    # pair out would hide that false positive.
    spared = np.isnan(dice) & ~np.isnan(dice[::-1]) & np.isnan(recall[::-1])
    dice[spared] = 1
    dice[:, np.isnan(dice).any(0)] = np.nan
    by_label = {name: _difference(dice[..., [n]], cases, patients) for n, name in enumerate(labels)}
    tested = {name: row.p for name, row in by_label.items() if row.p is not None}
    for name, p in zip(tested, holm(list(tested.values())), strict=True):
        by_label[name] = replace(by_label[name], p=p)
    return Comparison(*names, _difference(dice, cases, patients), by_label, int(spared.sum()))


def _difference(dice: np.ndarray, cases: Sequence[str], patients: Mapping[str, Hashable]) -> Difference:
    """Returns the difference in the mean of `dice`, which is (model, case, label) and NaN where it is undefined."""
    known = ~np.isnan(dice[0])
    if not known.any():
        return Difference()
    dice = dice[:, known.any(1)][..., known.any(0)]
    cases = [case for case, row in zip(cases, known, strict=True) if row.any()]
    a, b = np.nanmean(dice, 1).mean(1).tolist()
    patient_of = number_patients(cases, patients)
    first, second = (np.bincount(patient_of, side) / np.bincount(patient_of) for side in np.nanmean(dice, 2))
    ends = interval(dict(zip(cases, (dice[1] - dice[0]).tolist(), strict=True)), patients)
    p, pairs = signed_rank_p(second - first), list(zip(first.tolist(), second.tolist(), strict=True))
    return Difference(len(cases), len(pairs), a, b, b - a, ends, p, p, pairs)


def signed_rank_p(differences: np.ndarray) -> float:
    """Returns the two-sided p of Wilcoxon's test with SciPy's defaults, and 1 if nothing differs."""
    from scipy.stats import rankdata, wilcoxon

    if len(differences) > _MOST_ENUMERATED:
        return float(wilcoxon(differences).pvalue) if differences.any() else 1.0
    # With a tie or a zero among so few, SciPy tries every choice of signs too, but ranks each anew, for seconds.
    differences = differences[differences != 0]
    ranks = rankdata(np.abs(differences))
    sums = (np.arange(2 ** len(ranks))[:, None] >> np.arange(len(ranks)) & 1) @ ranks
    observed = ranks[differences > 0].sum()
    return min(1.0, 2 * float(min(np.mean(sums <= observed), np.mean(sums >= observed))))


def holm(values: Sequence[float]) -> list[float]:
    """Returns p-values with Holm's step-down correction, in their order."""
    order, corrected = np.argsort(values), np.empty(len(values))
    corrected[order] = np.maximum.accumulate(np.sort(values) * np.arange(len(values), 0, -1))
    return corrected.clip(max=1).tolist()


def underpowered(comparison: Comparison) -> list[str]:
    """Returns the rows with a difference whose exact p would be over 0.05 even if all patients agreed on it."""

    def least_p(row: Difference) -> float:
        return 2.0 ** (1 - sum(a != b for a, b in row.by_patient))

    tested = {name: row for name, row in comparison.labels.items() if row.p is not None}
    least = [least_p(comparison.mean), *holm(list(map(least_p, tested.values())))]
    rows = zip(("the mean", *tested), (comparison.mean, *tested.values()), least, strict=True)
    return [name for name, row, p in rows if row.difference and p > 0.05]
