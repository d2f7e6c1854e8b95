import cProfile
import pstats
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    build_args,
    read_scalars,
    train,
)
from study_helpers import (
    format_tables,
    make_curve,
    parse_rows,
    read_comparisons,
    read_curves,
    write_report,
)

import ppo_continuous
import ppo_ggd_biev
from ggd_td.errors import InputError
from ggd_td.formatting import format_return
from ggd_td.report.comparisons import build_comparisons
from ggd_td.report.csv_file import write_csv
from ggd_td.report.curves import RETURN


def test_unplanned_runs_are_labelled_by_flags_and_round_trip_through_csv():
    train(ppo_continuous, env="Cue")
    for flags in ("--reg-lambda 0.1", "--reg-lambda 0.1 --seed 2", "--reg-lambda 0.5"):
        last = train(ppo_ggd_biev, flags, "Cue")
    write_report(Path("runs"), last)
    result = parse_rows(Path("report/tables.md").read_text())
    assert result["ppo_continuous"][2] == "baseline"
    assert result["ppo_ggd_biev reg-lambda=0.1"][0] == "2 of 2"
    assert result["ppo_ggd_biev reg-lambda=0.5"][:2] == ["1 of 1", format_return(read_scalars(last)[RETURN][-1][1])]
    assert read_curves(["report/curves.csv"], RETURN) == read_curves(["runs"], RETURN)
    with pytest.raises(InputError, match="would be overwritten"):
        write_report("report/curves.csv")

    text = format_tables(build_comparisons(read_curves(["runs"], "uncertainty/beta_mean")))
    _, last_beta = read_scalars(last)["uncertainty/beta_mean"][-1]
    assert "Excluded as without this metric: ppo_continuous, seed 1" in text
    assert parse_rows(text)["ppo_ggd_biev reg-lambda=0.5"][1] == format_return(last_beta)
    with pytest.raises(InputError, match=r"no run logs beta\. Tags: .*uncertainty/beta_mean"):
        read_curves(["runs"], "beta")
    (last / "checkpoint.pt").write_bytes(b"truncated")
    assert [c.status for c in read_curves([last], RETURN)] == ["damaged"]


def test_variants_option_filters_curves():
    write_csv(Path("in.csv"), [make_curve(name, 1, 1, 2) for name in ("baseline", "a", "b c")], RETURN)
    write_report(Path("in.csv"), variants=("baseline", "b c"))
    assert [run.variant for run in read_curves(["report/curves.csv"], RETURN)] == ["baseline", "b c"]
    with pytest.raises(InputError, match="--variants b is none of: baseline; a; b c"):
        write_report(Path("in.csv"), variants=("b",))


def test_episodes_that_end_at_one_step_are_all_scored():
    metric = "charts/episodic_return"
    run = train(ppo_ggd_biev, "--num-envs 4 --total-timesteps 80", "Pendulum-v1", max_episode_steps=10)
    write_report(run, metric=metric)
    [result], logged = read_curves(["report/curves.csv"], metric), read_scalars(run)[metric]
    assert (len(result.points), result.points) == (8, sorted(logged))
    final = np.mean([value for step, value in logged if step == 80])
    assert parse_rows(Path("report/tables.md").read_text())["ppo_ggd_biev"][1] == format_return(final)


def test_damaged_runs_are_listed_and_resumed_run_logs_no_warning(caplog):
    ppo_ggd_biev.train(build_args(ppo_ggd_biev, "--run-dir runs/1 --eval-every 16"), lambda step, _: step == 32)
    for seed in (1, 2, 3):
        train(ppo_ggd_biev, f"--run-dir runs/{seed} --seed {seed} --eval-every 16")
    Path("runs/2/args.json").write_text("{")
    log = next(Path("runs/3").glob("events.*"))
    log.write_bytes(log.read_bytes()[: log.stat().st_size // 2])
    write_report("runs")
    text = Path("report/tables.md").read_text()
    assert parse_rows(text)["ppo_ggd_biev"][0] == "1 of 2"
    assert re.search(r"(?s)Excluded as damaged: ppo_ggd_biev, seed 3.*unreadable.*2.+args.json is damaged", text)
    assert not [record for record in caplog.records if record.name == "tensorboard"]


@pytest.mark.parametrize("dimension", ["seeds", "variants", "envs"])
def test_call_count_is_linear_in_run_count(dimension):
    def count_calls(runs):
        keys = [{"seeds": ("a", i, "A"), "variants": (f"v{i}", 1, "A"), "envs": ("a", 1, f"T{i}")} for i in runs]
        keys = [x[dimension] for x in keys]
        curves = [make_curve(name, seed, 1, 2, env_id=env_id, gamma=0.9) for name, seed, env_id in keys]
        curves += [
            make_curve(run.variant, run.seed, 3, 4, env_id="B", gamma=0.9) for run in curves if run.env_id == "A"
        ]
        write_csv(Path("in.csv"), curves, RETURN)
        with cProfile.Profile() as profile:
            format_tables(read_comparisons("in.csv"))
        return pstats.Stats(profile).total_calls

    assert count_calls(range(400)) < 4.2 * count_calls(range(100))


def test_standalone_runs_are_reported(monkeypatch):
    monkeypatch.setattr(ppo_ggd_biev, "Run", ppo_ggd_biev.StandaloneRun)
    runs = [train(ppo_ggd_biev, f"--seed {seed} --run-dir runs/{seed}") for seed in (1, 2)]
    assert not (runs[0] / "checkpoint.pt").exists()
    (runs[1] / "agent.pt").unlink()  # as after a kill before the first evaluation
    text = write_report("runs")
    assert parse_rows(text)["ppo_ggd_biev"][:2] == ["1 of 2", format_return(read_scalars(runs[0])[RETURN][-1][1])]
    assert "Excluded as unfinished: ppo_ggd_biev, seed 2" in text
