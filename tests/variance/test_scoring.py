import numpy as np

from ggd_td.variance import scoring


def test_summary_counts_close_states_and_warns_of_inaccurate_estimator():
    table = {
        "step": np.array([0, 5, 0, 5]),
        "variance": np.array([100.0, 10, 0, 40]),
        "standard_error": np.array([9, 1, 0, 30]),
        "direct": np.array([199, 5.1, 0.9, 19]),
        "indirect": np.array([201, -10, 1.1, 40]),
    }
    _, direct, indirect, warning, constant, noise_warning = scoring.format_summary(table)
    assert direct == "direct: close at 3 of 4 states (2 within a factor of two), and at 2 of 2 start states."
    assert indirect == "indirect: close at 1 of 4 states (1 within a factor of two), and at 0 of 2 start states."
    assert "too high at 2 and too low at 1" in warning
    assert "absolute error is 20." in warning
    assert constant.endswith("close at 1.")
    assert noise_warning.startswith("At 1 of the states")
    assert "reach 2e+02 direct" in scoring.format_summary(table | {"variance": np.zeros(4)})[1]


def test_table_prints_returns_with_four_significant_digits():
    row = {"episode": 0, "step": 3, "value": 0.0212345, "mean": 12345.6, "variance": 2, "standard_error": 0.5}
    table = {name: np.array([value]) for name, value in (row | {"direct": 1, "indirect": -1}).items()}
    cells = scoring.format_table(table).splitlines()[1].split()
    assert cells == ["0", "3", "0.02123", "12346", "2", "+-", "0.5", "1", "-1"]
