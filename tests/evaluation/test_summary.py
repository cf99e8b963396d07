import numpy as np
import pytest
from scipy import stats

from autoseg.evaluation.intervals import interval
from autoseg.evaluation.overlap import Evaluation
from autoseg.evaluation.summary import summarise
from autoseg.reports.curves import smoothed


def test_the_spread_of_the_mean_is_that_of_the_headline():
    dices = np.random.default_rng(0).uniform((0.8, 0.1), (1, 0.7), (40, 2))
    dices[::2, 1] = np.nan  # a rare label, which still counts for half
    rows = [{str(n): {"dice": None if np.isnan(d) else d} for n, d in enumerate(case)} for case in dices]
    cases = dict(zip(map(str, range(40)), rows, strict=True))
    mean = summarise(Evaluation(cases, {case: {} for case in cases}, {"0": "a", "1": "b"}), {}).mean["dice"]

    def headline(drawn):
        return np.nanmean(dices[drawn], 0).mean()

    expected = stats.bootstrap((np.arange(40),), headline, n_resamples=2000, method="percentile", random_state=0)
    assert mean.mean == pytest.approx(headline(np.arange(40)))
    assert mean.interval == pytest.approx(tuple(expected.confidence_interval), abs=0.005)
    assert mean.deviation == pytest.approx(np.nanmean(dices, 1).std(ddof=1))


def test_copies_of_a_patients_case_do_not_narrow_an_interval():
    scores = {f"{number}": number / 10 for number in range(8)}
    copies = {f"{case}-{copy}": score for case, score in scores.items() for copy in range(5)}
    assert interval(copies, {name: name[0] for name in copies}) == pytest.approx(interval(scores, {}))
    assert interval(copies, dict.fromkeys(copies, 0)) is None


def test_smoothing_takes_out_noise_and_does_not_lag():
    line = np.linspace(1, -1, 250)
    assert smoothed(line + 0.3 * (-1) ** np.arange(250))[10:-10] == pytest.approx(line[10:-10], abs=0.03)
