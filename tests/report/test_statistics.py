import itertools

import numpy as np
import pytest

from ggd_td.report import statistics


def test_scores_of_one_curve():
    assert statistics.compute_area_under_curve([(10, 0), (20, 3), (20, 5), (50, 2)]) == (10 * 2 + 30 * 3) / 40
    assert statistics.compute_area_under_curve([(10, 7)]) == 7
    assert statistics.compute_final_value([(50, 100), (90, 100), (95, 2), (100, 4)]) == 3


def test_iqm_trims_a_quarter_at_each_end():
    assert statistics.compute_iqm(np.array([-900, 1, 2, 3]), np.array([4, 6, 7, 900])) == (2 + 3 + 4 + 6) / 4


def test_interval_matches_enumeration_of_resamples():
    sample = np.array([1.0, 2, 4, 8, 16, 32])
    means = [np.mean(sorted(draw)[1:-1]) for draw in itertools.product(sample, repeat=6)]
    expected = pytest.approx(np.quantile(means, [0.025, 0.975]), rel=0.08)
    assert statistics.compute_bootstrap_interval([sample]) == expected
    assert statistics.compute_bootstrap_interval([sample[:2]]) is None
    assert statistics.compute_bootstrap_interval([np.zeros(3), np.ones(3)]) == (0.5, 0.5)  # stratified


def test_probability_of_improvement_counts_pairs_and_averages_environments():
    sample, baseline, ties = np.array([1, 3, 3, 7, 9]), np.array([0, 3, 8]), np.ones(3)
    expected = (1 + 1.5 + 1.5 + 2 + 3) / 15
    assert statistics.compute_probability_of_improvement([sample], [baseline]) == pytest.approx(expected)
    averaged = statistics.compute_probability_of_improvement([sample, ties], [baseline, ties])
    assert averaged == pytest.approx((expected + 0.5) / 2)
