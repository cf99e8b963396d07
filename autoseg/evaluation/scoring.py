"""All scores of some pairs of masks."""

from dataclasses import dataclass, replace

import numpy as np

from autoseg.core.parallel import sort_out
from autoseg.core.volume import Volume
from autoseg.datasets.references import Reference
from autoseg.evaluation.geometry import measure_case
from autoseg.evaluation.overlap import (
    GEOMETRIC,
    Confusion,
    Evaluation,
    Scores,
    count_case,
    evaluate_counts,
    judged_targets,
    merge_values,
)
from autoseg.evaluation.pairs import Pair, read_pair
from autoseg.plans.labels import Labels, is_binary, values_in


def score_pairs(
    pairs: dict[str, Pair], labels: Labels | None, tolerance: float | None
) -> tuple[Evaluation | None, dict[str, str]]:
    """Returns the scores of the pairs that can be scored, and why the others cannot.

    Without a `tolerance` for the surface Dice, they are those of overlap alone.
    """

    def score_all(*, unify: bool) -> tuple[dict[str, _Scored], dict[str, str]]:
        return sort_out("Scoring", lambda name: _score(labels, tolerance, unify, pairs[name]), list(pairs))

    scored, failed = score_all(unify=True)
    if {result.binary for result in scored.values()} == {True, False}:
        scored, failed = score_all(unify=False)  # other pictures have more labels, so 1 and 255 are two
    return _join(scored, labels, tolerance) if scored else None, failed


def is_binary_pair(on: Volume, labels: Labels | None, *masks: np.ndarray) -> bool:
    """0/1 and 0/255 pictures are the same mask, unless the labels say otherwise."""
    plain = not labels or (labels.ignore is None and labels.values in ((1,), (255,)))
    return on.is_picture and plain and is_binary(map(values_in, masks))


def as_scored(
    reference: np.ndarray, prediction: np.ndarray, labels: Labels | None, *, binary: bool
) -> tuple[np.ndarray, np.ndarray]:
    if binary:
        return np.minimum(reference, 1), np.minimum(prediction, 1)
    return labels.without_ignored(reference, prediction) if labels else (reference, prediction)


@dataclass(frozen=True)
class _Scored:
    counts: Confusion
    labels: dict[str, Scores]
    regions: dict[str, Scores]
    binary: bool


def _score(labels: Labels | None, tolerance: float | None, unify: bool, pair: Pair) -> _Scored:
    on, reference, prediction = read_pair(pair, labels)
    binary = unify and is_binary_pair(on, labels, reference.mask, prediction)
    counts = count_case(reference, prediction)
    if tolerance is None:
        return _Scored(counts, {}, {}, binary)
    return _Scored(counts, *measure_judged(reference, prediction, on, labels, tolerance, binary=binary), binary)


def measure_judged(
    reference: Reference,
    prediction: np.ndarray,
    on: Volume,
    labels: Labels | None,
    tolerance: float,
    *,
    binary: bool = False,
) -> tuple[dict[str, Scores], dict[str, Scores]]:
    """Returns `measure_case` of what the reference was annotated for. A few slices have no surface or volume."""
    if reference.slices:
        return {}, {}
    masks = as_scored(reference.mask, prediction, labels, binary=binary)
    values, regions = judged_targets({*values_in(masks[0]), *values_in(masks[1])}, labels, reference.unknown)
    by_value, by_region = measure_case(*masks, on.grid, regions, tolerance, picture=on.is_picture)
    return {key: scores for key, scores in by_value.items() if values[key]}, by_region


def _join(scored: dict[str, _Scored], labels: Labels | None, tolerance: float | None) -> Evaluation:
    """Binary pictures go under the value that is declared, or that the references have."""
    values = {truth for case in scored.values() for truth, _ in case.counts}
    value = labels.values[0] if labels else 255 if 255 in values else 1
    counts = {n: merge_values(c.counts, 256 - value, value) if c.binary else c.counts for n, c in scored.items()}
    evaluation = evaluate_counts(counts, labels)
    if tolerance is None:
        return evaluation
    for name, case in scored.items():
        measured = {str(value): scores for scores in case.labels.values()} if case.binary else case.labels
        for table, more in ((evaluation.labels[name], measured), (evaluation.regions[name], case.regions)):
            for key, scores in table.items():
                scores |= more.get(key) or dict.fromkeys(GEOMETRIC)
    return replace(evaluation, tolerance_mm=tolerance)
