"""The time-to-return benchmark stops where it should, and does not count a missed goal as reached."""

import pytest
from time_to_return import OUR_SCRIPT, Result, TimeToReturnConfig, format_median_minutes, time_run


@pytest.mark.parametrize(("goal", "reached"), [(1, True), (3000, False)])
def test_result_reports_whether_goal_was_reached(goal, reached):
    """An untrained hopper falls within a few hundred steps, and earns about 1 for each."""
    result = time_run(OUR_SCRIPT, 1, TimeToReturnConfig(goal=goal, most_steps=5000))
    assert (result.reached, result.step) == (reached, 5000)
    assert 1 < result.best_return < 1500


@pytest.mark.parametrize(
    ("reached", "missed", "median"),
    [([1, 2, 9], [], "2.0"), ([1, 2], [50], "2.0"), ([1], [50, 60], "at least 50.0"), ([5, 9], [3], "at least 5.0")],
)
def test_median_is_lower_bound_if_it_depends_on_run_that_missed_goal(reached, missed, median):
    results = [Result(minutes in reached, 0, minutes, 0) for minutes in reached + missed]
    assert format_median_minutes(results) == median
