"""The statistics of `compare`, beside SciPy's."""

import numpy as np
import pytest
from scipy import stats

from autoseg.evaluation.differences import compare_scores, holm, underpowered


def compared(a, b, patients=None, absent=()):
    """Compares two (case, label) tables of Dice. The references of the `absent` cases have no label."""
    cases, labels = [f"c{n}" for n in range(len(a))], [f"l{n}" for n in range(len(a[0]))]
    scores = [
        {
            case: {name: {"dice": d, "recall": None if n in absent else d} for name, d in zip(labels, row, strict=True)}
            for n, (case, row) in enumerate(zip(cases, table, strict=True))
        }
        for table in (a, b)
    ]
    return compare_scores(("a", "b"), scores, cases, labels, dict(zip(cases, patients or (), strict=False)))


@pytest.mark.parametrize(("cases", "decimals"), [(3, 9), (7, 1), (13, 9), (14, 1), (30, 9), (30, 2), (80, 9)])
def test_p_is_scipys_with_and_without_ties(cases, decimals):
    a, b = np.random.default_rng(cases).uniform(0.5, [[[0.9]], [[1]]], (2, cases, 3)).round(decimals)
    found = compared(a, b)
    assert found.mean.p == pytest.approx(stats.wilcoxon(b.mean(1), a.mean(1)).pvalue)
    assert found.mean.difference == pytest.approx((b - a).mean())
    raw = [stats.wilcoxon(b[:, n], a[:, n]).pvalue for n in range(3)]
    assert [row.p_uncorrected for row in found.labels.values()] == pytest.approx(raw)
    assert [row.p for row in found.labels.values()] == pytest.approx(holm(raw))


def test_holms_correction_steps_down_and_never_passes_one():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.7, 0.6]) == [1, 1]


def test_a_patient_counts_once():
    a, b = np.random.default_rng(0).uniform(0.5, 1, (2, 24, 1))
    found = compared(a, b, patients=[n // 3 for n in range(24)])
    assert (found.mean.cases, found.mean.patients) == (24, 8)
    assert found.mean.p == pytest.approx(stats.wilcoxon((b - a).reshape(8, 3).mean(1)).pvalue)


@pytest.mark.parametrize("cases", [5, 20])
def test_equal_models_one_patient_and_a_label_that_nobody_has(cases):
    same = compared(*[[[0.9, None]] * cases] * 2)
    assert (same.mean.difference, same.mean.interval, same.mean.p) == (0, (0, 0), 1)
    assert (same.labels["l1"].cases, same.labels["l1"].p) == (0, None)
    one = compared([[0.5]], [[0.75]]).mean
    assert (one.difference, one.interval, one.p) == (0.25, None, 1)


def test_a_label_without_cases_is_no_test_to_correct_for():
    found = compared([[0.5, None]] * 6, [[0.6 + n / 100, None] for n in range(6)])
    assert found.labels["l0"].p == 2 / 2**6


def test_rows_that_cannot_reach_a_small_p_are_named():
    assert underpowered(compared([[0.5, 0.5]] * 6, [[0.6, 0.7]] * 6)) == ["l0", "l1"]
    assert underpowered(compared([[0.5, 0.5]] * 7, [[0.6, 0.7]] * 7)) == []
    assert underpowered(compared([[0.5]] * 20, [[0.5]] * 15 + [[0.9]] * 5)) == ["the mean", "l0"]


def test_false_positives_in_healthy_cases_are_not_hidden():
    a, b = [[0.8], [None], [None], [None]], [[0.8], [0.0], [0.0], [None]]
    found = compared(a, b, absent=(1, 2, 3))
    assert (found.mean.cases, found.spared) == (3, 2)
    assert found.mean.difference == pytest.approx(-2 / 3)
