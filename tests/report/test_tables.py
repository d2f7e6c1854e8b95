import re

import pytest
from helpers import ROOT
from study_helpers import PUBLISHED, format_tables, make_curve, make_seeds, parse_rows, read_comparisons

from ggd_td.errors import InputError
from ggd_td.report.comparisons import build_comparisons
from ggd_td.report.tables import format_iqm


def test_table_scores_finished_runs_and_lists_excluded_ones():
    curves = [make_curve("new", seed, first, 10) for seed, first in enumerate([0, 40, 20], 1)]
    curves += [make_curve("baseline", seed, 2, last) for seed, last in enumerate([20, 0, 10], 1)]
    curves += [make_curve("new", 4, 999, status="failed"), make_curve("new", 5, status="missing")]
    curves.append(make_curve("new", 1, 999, 999))
    text = format_tables(build_comparisons(curves))
    assert parse_rows(text)["new"] == ["3 of 6", "10 [10, 10]", "0.50", "15 [5, 25]", "0.78"]
    assert parse_rows(text)["baseline"] == ["3 of 3", "10 [0, 20]", "baseline", "6 [1, 11]", "baseline"]
    for status, seed in {"failed": 4, "missing": 5, "repeated": 1}.items():
        assert f"Excluded as {status}: new, seed {seed}" in text
    assert parse_rows(format_tables(build_comparisons(curves, baseline="new")))["baseline"][4] == "0.22"
    with pytest.raises(InputError, match="--baseline old is none of: new; baseline"):
        build_comparisons(curves, baseline="old")


@pytest.mark.parametrize(
    ("seed_count", "baseline_seed_count", "expected"),
    [(1, 1, ["5", "-"]), (2, 3, ["5", "-"]), (3, 2, ["5 [5, 5]", "-"]), (3, 3, ["5 [5, 5]", "1.00"])],
)
def test_interval_and_probability_need_three_seeds(seed_count, baseline_seed_count, expected):
    curves = make_seeds("new", 5)[:seed_count] + make_seeds("baseline", 1)[:baseline_seed_count]
    text = format_tables(build_comparisons(curves))
    assert parse_rows(text)["new"][1:] == expected * 2
    assert ("needs 3 seeds" in text) == ("-" in expected)


def test_aggregate_table_needs_three_seeds_in_every_environment():
    curves = make_seeds("baseline", 0) + make_seeds("new", 5)
    curves += make_seeds("baseline", 0, env_id="B") + make_seeds("new", 5, env_id="B")[:2]
    aggregate = format_tables(build_comparisons(curves)).split("on all 2 environments")[1]
    assert parse_rows(aggregate)["new"] == ["5 of 5", "1", "-", "1", "-"]


@pytest.mark.parametrize(("value", "expected"), [(0.020014, "0.02001"), (-123.46, "-123.5"), (12345.6, "12346")])
def test_returns_have_four_significant_digits(value, expected):
    rows = parse_rows(format_tables(build_comparisons(make_seeds("a", value))))
    assert rows["a"][1] == f"{expected} [{expected}, {expected}]"


def test_numeric_names_stay_text():
    names = ["007", "1e3", "0.10", "nan"]
    assert list(parse_rows(format_tables(build_comparisons([make_curve(x, 1, 1) for x in names]))))[1:] == names


def test_environments_are_normalized_before_aggregation():
    curves = make_seeds("baseline", 0, env_id="A") + make_seeds("new", 1000, env_id="A")
    curves += make_seeds("baseline", -1, env_id="B") + make_seeds("new", -2, env_id="B")
    aggregate = format_tables(build_comparisons(curves)).split("on all 2 environments")[1]
    assert parse_rows(aggregate)["new"] == ["6 of 6", *["0.5 [0.5, 0.5]", "0.50"] * 2]


def test_environment_with_two_lengths_is_aggregated_at_the_longest():
    short = make_seeds("baseline", 5, total_timesteps=100) + make_seeds("new", 0, total_timesteps=100)
    long = make_seeds("baseline", 0, 0, total_timesteps=200) + make_seeds("new", 5, 5, total_timesteps=200)
    other = make_seeds("baseline", 0, env_id="B") + make_seeds("new", 5, env_id="B")
    assert " on all " not in format_tables(build_comparisons(long + short))
    aggregate = format_tables(build_comparisons(long + short + other)).split("on all 2 environments")[1]
    assert parse_rows(aggregate)["new"] == ["6 of 6", *["1 [1, 1]", "1.00"] * 2]


def test_extended_runs_are_not_aggregated_with_fresh_runs_of_another_environment():
    curves = make_seeds("a", 1, env_id="A") + make_seeds("a", 1, env_id="B", extended_from=[50])
    assert " on all " not in format_tables(build_comparisons(curves))


def test_variant_named_baseline_is_the_default_baseline():
    squared_error = {"critic_loss": "mse", "regularizer": "none"}
    curves = make_seeds("big", 1, **squared_error, q_lr=0.1) + make_seeds("baseline", 2, **squared_error, q_lr=0.001)
    text = format_tables(build_comparisons(curves))
    assert "Baseline: baseline q-lr=0.001" in text
    assert parse_rows(text)["big q-lr=0.1"][2] == "0.00"


def test_requested_baseline_has_no_fallback():
    curves = [x for i, name in enumerate(["baseline", "mine", "MAE"]) for x in make_seeds(name, i, env_id="A")]
    curves += [x for i, name in enumerate(["baseline", "mine"]) for x in make_seeds(name, i, env_id="B")]
    with_baseline, without_baseline, aggregate = format_tables(build_comparisons(curves, "MAE")).split("###")[1:]
    assert ("Baseline: MAE" in with_baseline, parse_rows(with_baseline)["mine"][2]) == (True, "0.00")
    for text in (without_baseline, aggregate):
        assert ("Baseline: none" in text, parse_rows(text)["mine"][2]) == (True, "-")


def test_readme_table_matches_published_curves():
    lines = []
    for comparison in read_comparisons(*PUBLISHED):
        cells = [
            format_iqm([comparison], label, "Final") if comparison.get_finished_curves(label) else "not run"
            for label in ("baseline", "default")
        ]
        lines.append(f"| {comparison.title} | {' | '.join(cells)} |")
    expected = "\n".join(["| Baseline | Default |", "|---|---|---|", *lines]) + "\n\n"
    assert expected in (ROOT / "README.md").read_text(encoding="utf-8")


def test_results_page_matches_published_curves():
    def find_tables(markdown):
        return sorted(re.findall(r"^(\| Variant.*)\n.*\n((?:\|.*\n)+)", markdown, re.M))  # without the separator row

    expected = find_tables("\n".join(format_tables([comparison]) for comparison in read_comparisons(*PUBLISHED)))
    assert expected and find_tables((ROOT / "docs/results.md").read_text(encoding="utf-8")) == expected
