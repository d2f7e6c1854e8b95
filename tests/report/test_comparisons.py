import re
from pathlib import Path

from helpers import import_edited_copy, train
from study_helpers import format_tables, make_curve, parse_rows, read_comparisons, write_report

import ppo_continuous
import ppo_ggd_biev
from ggd_td.report.comparisons import build_comparisons
from ggd_td.report.csv_file import write_csv
from ggd_td.report.curves import RETURN, Curve
from ggd_td.variants import build_labels, get_comparable_flags


def test_runs_with_other_flags_or_length_are_not_pooled():
    settings = [(0.9, 100), (0.5, 100), (0.9, 200)]
    curves = [make_curve("a", i, 1, gamma=gamma, total_timesteps=total) for i, (gamma, total) in enumerate(settings)]
    assert [list(comparison.variants) for comparison in build_comparisons(curves)] == [
        ["a gamma=0.9", "a gamma=0.5"],
        ["a"],
    ]


def test_runs_are_scored_at_common_steps():
    dense, sparse = make_curve("baseline", 1, *range(1, 11)), make_curve("same", 1, 5, 10, interval=500)
    text = format_tables(build_comparisons([dense, sparse]))
    assert parse_rows(text)["same"][1:] == ["10", "-", "7.5", "-"]
    assert parse_rows(text)["baseline"][3] == "7.5"
    assert "All are scored at the same 2 steps, from 500 to 1,000" in text

    rollouts = [(1024 * i, 1.024 * i) for i in range(1, 10)] + [(10_000, 10)]  # PPO evaluates between rollouts
    offset = Curve("ppo_ggd_biev", "Toy-v0", "same", 1, {}, "finished", rollouts)
    result = parse_rows(
        format_tables(build_comparisons([make_curve("baseline", 1, *range(1, 11), interval=1000), offset]))
    )
    assert result["same"][3] == result["baseline"][3] == "5.512"


def test_runs_without_total_are_grouped_by_last_step():
    curves = [make_curve("a", 1, 1, 2), make_curve("a", 2, 1, 2, interval=102), make_curve("b", 1, 1, 2, interval=1000)]
    result = build_comparisons([*curves, make_curve("b", 2, 1, interval=1000, status="unfinished")])
    assert [(x.title, [len(runs) for runs in x.variants.values()]) for x in result] == [
        ("PPO on Toy-v0, 204 steps", [2]),
        ("PPO on Toy-v0, 2,000 steps", [2]),
    ]


def test_other_environment_gets_own_table_and_other_flags_label_variants():
    train(ppo_continuous, "--gamma 0.5 --run-dir runs/1", terminates=False)
    train(ppo_ggd_biev, "--run-dir runs/2", terminates=False)
    train(ppo_ggd_biev, "--run-dir runs/3", terminates="/home/me/secret-key")
    write_report("runs")
    result = read_comparisons("report/curves.csv")
    assert [list(x.variants) for x in result] == [
        ["ppo_continuous gamma=0.5", "ppo_ggd_biev gamma=0.99"],
        ["ppo_ggd_biev"],
    ]
    assert [x.environment for x in result] == [f"toy_envs:Clock-v0 env-kwargs=#{number}" for number in (1, 2)]
    assert not [file for file in Path("report").iterdir() if b"secret" in file.read_bytes()]
    assert len(build_comparisons([make_curve("a", 1, 1, noise=True), make_curve("b", 1, 1, noise=False)])) == 2


def test_unplanned_runs_with_other_name_or_source_are_other_variants():
    copy = import_edited_copy("ppo_ggd_biev", ("def train(", "# Edited.\ndef train("), source="ppo_ggd_biev")
    for script, flags in ((ppo_ggd_biev, ""), (copy, ""), (ppo_ggd_biev, "--exp-name mine")):
        train(script, flags)
    [result] = read_comparisons("runs")
    assert sorted(re.sub(r"=\w{8}", "", label) for label in result.variants) == ["mine", *["ppo_ggd_biev source"] * 2]
    assert len(result.finished_curves) == 3


def test_run_without_source_is_pooled_only_with_equal_flag_names():
    old, same = make_curve("a", 1, 1, gamma=0.9), make_curve("a", 2, 1, gamma=0.9, source="s")
    rewritten = make_curve("a", 2, 1, gamma=0.9, norm_adv_over="rollout", source="s")
    assert list(build_comparisons([old, same])[0].variants) == ["a"]
    assert list(build_comparisons([old, rewritten])[0].variants) == ["a source=unknown", "a source=s"]


def test_init_from_run_is_own_variant_and_path_is_not_written():
    first = train(ppo_ggd_biev, "--run-dir runs/secret-home")
    train(ppo_ggd_biev, f"--run-dir runs/tuned --init-from {first}")
    write_report("runs")
    [result] = read_comparisons("report/curves.csv")
    assert list(result.variants) == ["ppo_ggd_biev init-from=False", "ppo_ggd_biev init-from=True"]
    assert not [file for file in Path("report").iterdir() if b"secret" in file.read_bytes()]


def test_extended_run_is_not_pooled_with_fresh_runs():
    for seed, total in ((1, 32), (1, 64), (2, 64), (3, 64)):
        train(ppo_ggd_biev, f"--run-dir runs/{seed} --seed {seed} --total-timesteps {total} --exp-name baseline")
    assert "Baseline: baseline\n" in write_report("runs")
    for source in ("runs", "report/curves.csv"):
        [comparison] = read_comparisons(source)
        seeds = {label: [curve.seed for curve in curves] for label, curves in comparison.variants.items()}
        assert seeds == {"baseline extended-from=32": [1], "baseline": [2, 3]}


def test_env_wrappers_identify_the_environment_and_eval_envs_is_ignored():
    flags = [{}, {"env_wrappers": [], "eval_envs": 4}, {"eval_envs": 1}, {"env_wrappers": ["a:A", "b:B"]}]
    write_csv(Path("in.csv"), [make_curve("a", seed, 1, **x) for seed, x in enumerate(flags)], RETURN)
    comparisons = read_comparisons("in.csv")
    assert [x.environment for x in comparisons] == ["Toy-v0 env-wrappers=none", "Toy-v0 env-wrappers=a:A,b:B"]
    assert [len(x.variants["a"]) for x in comparisons] == [3, 1]
    labels = build_labels([("a", get_comparable_flags(x)) for x in flags])
    assert labels == [*["a env-wrappers=none"] * 3, "a env-wrappers=a:A,b:B"]
