import dataclasses
from pathlib import Path

import pytest
from helpers import ROOT
from study_helpers import format_tables, make_curve, parse_rows, read_comparisons, read_curves

from ggd_td.report.comparisons import build_comparisons
from ggd_td.report.curves import DEFAULT_METRIC, TRUE_RETURN

HOPPER = ROOT / "benchmarks/results/main-job.csv"


def test_truncated_curve_is_excluded_and_changes_no_other_score():
    lines = HOPPER.read_text(encoding="utf-8").splitlines(keepends=True)
    Path("cut.csv").write_text("".join(lines[:-4]), encoding="utf-8")
    Path("without.csv").write_text("".join(lines[:-100]), encoding="utf-8")
    cut, without = (format_tables(read_comparisons(Path(name))) for name in ("cut.csv", "without.csv"))
    last = read_curves([HOPPER])[-1]
    assert f"Excluded as incomplete: {last.variant}, seed {last.seed}" in cut
    assert parse_rows(cut)[last.variant][0] == "4 of 5"
    assert [row[1:] for row in parse_rows(cut).values()] == [row[1:] for row in parse_rows(without).values()]


@pytest.mark.parametrize(
    ("kept", "flags", "metric", "status"),
    [
        (range(19), {"total_timesteps": 2000}, DEFAULT_METRIC, "incomplete"),
        (range(19), {"total_timesteps": 2000}, "eval/is_success", "incomplete"),
        (range(19), {}, DEFAULT_METRIC, "incomplete"),
        (range(5, 20), {"eval_every": 100}, DEFAULT_METRIC, "incomplete"),
        ([0, 1, *range(8, 20)], {"eval_every": 100}, DEFAULT_METRIC, "incomplete"),
        (range(20), {"total_timesteps": 2010}, DEFAULT_METRIC, "finished"),
        (range(18), {"total_timesteps": 2000}, "charts/episodic_return", "finished"),
        (range(12), {"total_timesteps": 2000}, "charts/episodic_return", "incomplete"),
    ],
)
def test_curve_with_missing_points_is_incomplete(kept, flags, metric, status):
    whole = make_curve("a", 1, *range(20), **flags)
    partial = dataclasses.replace(whole, seed=2, points=[whole.points[i] for i in kept])
    [result] = build_comparisons([whole, partial], metric=metric)
    assert [run.status for run in result.variants["a"]] == ["finished", status]
    assert result.get_scored_points(whole) == whole.points


def test_complete_duplicate_of_incomplete_run_is_scored():
    [result] = build_comparisons(
        [make_curve("a", 1, 1, total_timesteps=200), make_curve("a", 1, 1, 2, total_timesteps=200)]
    )
    assert [run.status for run in result.variants["a"]] == ["incomplete", "finished"]


def test_noisy_return_is_not_scored_with_true_returns():
    true = dataclasses.replace(make_curve("a", 1, 5), tag=TRUE_RETURN)
    assert "Excluded as without the true return: b, seed 1" in format_tables(
        build_comparisons([true, make_curve("b", 1, 900)])
    )
