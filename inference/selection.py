"""Choosing among models and postprocessings by their validation masks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from autoseg.datasets.references import Reference
from autoseg.evaluation.overlap import Confusion, count_case, evaluate_counts, tally
from autoseg.inference.postprocessing import removals
from autoseg.plans.labels import Labels, boxes_of
from autoseg.plans.selection import ComponentFilter

_ENSEMBLE_GAIN = 0.001  # two models take twice the time, and must earn it
_NO_LOSS = 0.001
_FILTER_GAIN = 1e-4  # in the label's Dice


def _dice(counts: Mapping[str, Confusion], labels: Labels) -> dict[object, float]:
    """Returns the mean Dice by label, or by region if those are what is learnt."""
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
    """One case's counts as they are, and how each rule changes them. A rule that removes a true component has None."""

    before: Confusion
    changes: dict[ComponentFilter, Confusion | None]


def try_filters(
    mask: np.ndarray, reference: Reference, spacing: Sequence[float], rules: Sequence[Sequence[ComponentFilter]]
) -> Trial:
    """Tries each rule by itself on one case. `rules` are by label."""
    changes: dict[ComponentFilter, Confusion | None] = {}
    boxes, ignore = boxes_of(mask), reference.labels and reference.labels.ignore
    annotated = np.broadcast_to(reference.slices.voxels if reference.slices else True, mask.shape)
    for candidates in rules:
        removed = removals(mask, boxes.get(candidates[0].value), spacing, candidates)
        for rule, components in zip(candidates, removed, strict=True):
            change = Confusion()
            harms = False
            for voxels, value in components:
                truth = reference.mask[voxels]
                truth = truth[annotated[voxels] & (truth != ignore)]
                harms |= bool(2 * np.sum(truth == rule.value) > len(truth)) and len(voxels[0]) >= 8
                for true, count in zip(*(part.tolist() for part in np.unique(truth, return_counts=True)), strict=True):
                    change[true, rule.value] -= count
                    change[true, value] += count
            changes[rule] = None if harms else change
    return Trial(count_case(reference, mask), changes)


def choose_filters(
    trials: Mapping[str, Trial], rules: Sequence[Sequence[ComponentFilter]], labels: Labels
) -> list[ComponentFilter]:
    """Returns for each label the mildest of the rules that help most, if any helps."""
    targets = list(labels.targets.values())
    before = np.stack([tally(trial.before, targets, labels.ignore) for trial in trials.values()])
    painted = list(labels.painted.values())
    unknown = np.array([np.isin(painted, trial.before.unknown) for trial in trials.values()])
    before[unknown] = 0
    holders = defaultdict[int, list[int]](list)
    for number, values in enumerate(targets):
        for value in values:
            holders[value].append(number)

    def gain(changes: Sequence[Confusion]) -> float:
        """Returns the gain in Dice, summed over the few labels or regions that a rule touches."""
        touched = sorted({number for change in changes for _, guess in change for number in holders[guess]})
        old = before[:, touched]
        new = old + np.stack([tally(change, [targets[n] for n in touched], labels.ignore) for change in changes])
        new[unknown[:, touched]] = 0
        return _summed_dice(new) - _summed_dice(old)

    chosen = []
    for candidates in rules:
        best, best_gain = None, 0.0
        for rule in candidates:
            changes = [change for trial in trials.values() if (change := trial.changes[rule]) is not None]
            if len(changes) < len(trials):
                break
            if (gained := gain(changes)) > best_gain + _FILTER_GAIN:
                best, best_gain = rule, gained
        chosen += [best] if best else []
    return chosen


def _summed_dice(counts: np.ndarray) -> float:
    """Sums each target's mean Dice, from tallies (case, target, 3). One that no mask holds has a perfect one."""
    hits, sizes = 2 * counts[..., 0], counts.sum(axis=-1) + counts[..., 0]
    cases = np.count_nonzero(sizes, axis=0)
    return float(np.where(cases, (hits / np.maximum(sizes, 1)).sum(axis=0) / np.maximum(cases, 1), 1).sum())
