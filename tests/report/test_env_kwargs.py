import dataclasses
import re
import shutil
from pathlib import Path

import pytest
from helpers import train
from study_helpers import make_curve, read_comparisons, write_report

import ppo_ggd_biev
from ggd_td.report.csv_file import write_csv
from ggd_td.report.curves import DEFAULT_METRIC
from ggd_td.variants import build_labels


def test_output_is_independent_of_env_kwargs_values(capsys):
    written = []
    for keys in ((123456, 777777), (999999, 111111)):
        for index, key in enumerate(keys):
            train(ppo_ggd_biev, f"--run-dir runs/{index}", nan_observation_at=key)
        write_report("runs")
        written.append([Path("report", name).read_bytes() for name in ("curves.csv", "tables.md", "tables.tex")])
        assert f"env-kwargs=#2 is the environment of {Path('runs/1').resolve()}" in capsys.readouterr().err
        shutil.rmtree("runs")
    assert written[0] == written[1]


def test_digests_in_older_csv_distinguish_environments_and_are_not_written():
    for name, digests in {"a": ["0badc0de", "feedf00d"], "b": ["feedf00d"]}.items():
        write_csv(Path(f"{name}.csv"), [make_curve(name, 1, 1, env_kwargs=x) for x in digests], DEFAULT_METRIC)
    write_report(Path("a.csv"), Path("b.csv"))
    assert [list(x.variants) for x in read_comparisons("report/curves.csv")] == [["a"], ["a", "b"]]
    assert not [file for file in Path("report").iterdir() if re.search(b"0badc0de|feedf00d", file.read_bytes())]
    assert build_labels([("a", {"env_kwargs": "0badc0de"}), ("a", {"env_kwargs": "feedf00d"})])[1] == "a env-kwargs=#2"


@pytest.mark.parametrize(
    ("name", "numbers", "expected"),
    [
        ("", ["#1"], ["Toy-v0 env-kwargs=#1", "Toy-v0 env-kwargs=#2"]),
        ("Windy", ["#1"], ["Windy"]),
        ("Windy", ["#1", "#2"], ["Windy env-kwargs=#1", "Windy env-kwargs=#2", "Windy env-kwargs=#3"]),
    ],
)
def test_only_task_name_matches_env_kwargs_across_files(name, numbers, expected):
    for seed, in_file in enumerate((["#1"], numbers)):
        curves = [dataclasses.replace(make_curve("a", seed, 1, env_kwargs=x), task_name=name) for x in in_file]
        write_csv(Path(f"{seed}.csv"), curves, DEFAULT_METRIC)
    assert [result.environment for result in read_comparisons(Path("0.csv"), Path("1.csv"))] == expected
