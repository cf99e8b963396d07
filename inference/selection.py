"""Choosing among models and postprocessings by their validation masks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from autoseg.evaluation.overlap import Confusion, count_pairs, evaluate_counts
from autoseg.inference.postprocessing import removals
from autoseg.plans.labels import Labels
from autoseg.plans.selection import ComponentFilter

_ENSEMBLE_GAIN = 0.001  # two models take twice the time, and must earn it
_NO_LOSS = 0.001
_FILTER_GAIN = 1e-4  # in the label's Dice


def _dice(counts: Mapping[str, Confusion], labels: Labels) -> dict[object, float]:
    """By label, or by region if those are what is learnt."""
    evaluation = evaluate_counts(counts, labels)
    means = (evaluation.region_means or evaluation.label_means).items()
    return {key: dice for key, scores in means if (dice := scores["dice"]) is not None}


def mean_dice(counts: Mapping[str, Confusion], labels: Labels) -> float:
    return fmean(_dice(counts, labels).values() or [0])


def loses_nothing(before: Mapping[str, Confusion], after: Mapping[str, Confusion], labels: Labels) -> bool:
    """Whether every label keeps its Dice. A label that no mask holds has a perfect one."""
    old, new = _dice(before, labels), _dice(after, labels)
    return all(new.get(key, 1) >= old.get(key, 1) - _NO_LOSS for key in old | new)


def best_of(scores: Mapping[tuple[str, ...], float]) -> tuple[str, ...]:
    return max(scores, key=lambda members: scores[members] - _ENSEMBLE_GAIN * (len(members) - 1))


@dataclass(frozen=True)
class Trial:
    """One case's counts as they are, and under each rule. A rule that removes a true component has none."""

    before: Confusion
    after: dict[ComponentFilter, Confusion | None]


def try_filters(
    mask: np.ndarray, reference: np.ndarray, spacing: Sequence[float], rules: Sequence[Sequence[ComponentFilter]]
) -> Trial:
    """`rules` are by label."""
    before = count_pairs(reference, mask)
    after: dict[ComponentFilter, Confusion | None] = {}
    for candidates in rules:
        for rule, components in zip(candidates, removals(mask, spacing, candidates), strict=True):
            counts, harms = Counter(before), False
            for voxels, value in components:
                truth = reference[voxels]
                harms |= bool(np.mean(truth == rule.value) > 0.5) and len(truth) >= 8
                counts.subtract(count_pairs(truth, mask[voxels]))
                counts.update(count_pairs(truth, np.full(len(truth), value)))
            after[rule] = None if harms else +counts
    return Trial(before, after)


def choose_filters(
    trials: Mapping[str, Trial], rules: Sequence[Sequence[ComponentFilter]], labels: Labels
) -> list[ComponentFilter]:
    """For each label the mildest of the rules that help most, if any helps."""
    chosen = []
    for candidates in rules:
        best, best_dice = None, mean_dice({case: trial.before for case, trial in trials.items()}, labels)
        for rule in candidates:
            counts = {case: after for case, trial in trials.items() if (after := trial.after[rule]) is not None}
            if len(counts) < len(trials):
                break
            if (dice := mean_dice(counts, labels)) > best_dice + _FILTER_GAIN / len(labels.targets):
                best, best_dice = rule, dice
        chosen += [best] if best else []
    return chosen
