import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_contents
from study_helpers import plan_runs, read_comparisons, read_curves, train_study, write_report, write_study

from ggd_td.errors import InputError
from ggd_td.plans import write_plan
from ggd_td.sweep.command import Args, run_sweep
from ggd_td.sweep.study_filter import StudyFilter
from ggd_td.sweep.summary import count_evaluations

SECOND_TASK = """[[tasks]]
name = "Endless clock"
script = "ppo_ggd_biev"
env_id = "toy_envs:Clock-v0"
flags = "--total-timesteps 32 --env-kwargs '{\\"terminates\\": false}'"
seeds = [2, 3]
[[tasks]]"""


def write_two_task_study(*changes):
    grid = ("[1]", "[1, 2]"), ("[variants]", "[variants]\nmine = ''"), ("[[tasks]]", SECOND_TASK)
    return write_study(*grid, *changes)


def test_filter_selects_unmodified_runs():
    whole = plan_runs(write_two_task_study())
    assert plan_runs(write_two_task_study(), StudyFilter(seeds=(1, 3))) == [
        run for run in whole if run.flags["seed"] != 2
    ]
    assert plan_runs(write_two_task_study(), StudyFilter(tasks=("toy_envs:Clock-v0",))) == whole
    [run] = plan_runs(write_two_task_study(), StudyFilter(seeds=(2,), variants=("mine",), tasks=("Endless clock",)))
    assert run in whole
    assert (run.env_title, run.variant, run.flags["seed"]) == ("Endless clock", "mine", 2)


def test_unselected_environment_need_not_be_installed():
    file = write_two_task_study(('env_id = "toy_envs:Clock-v0"\nflags', 'env_id = "absent:Task-v0"\nflags'))
    assert len(plan_runs(file, StudyFilter(tasks=("toy_envs:Clock-v0",)))) == 4


def test_only_longer_runs_are_shortened():
    runs = plan_runs(write_two_task_study(), StudyFilter(total_timesteps=40))
    lengths = {(run.env_title, run.flags["total_timesteps"], run.flags["eval_every"]) for run in runs}
    assert lengths == {("Endless clock", 32, 32), ("toy_envs:Clock-v0", 40, 4)}


@pytest.mark.parametrize(("total", "learning_starts"), [(2000, 1000), (200_000, 50_000)])
def test_shortened_run_starts_learning_by_half_way(total, learning_starts):
    study_filter = StudyFilter(seeds=(1,), variants=("baseline",), tasks=("CartPole-v1",), total_timesteps=total)
    [run] = plan_runs(ROOT / "benchmarks/studies/paper/dqn.toml", study_filter)
    assert run.flags["learning_starts"] == learning_starts


@pytest.mark.parametrize("total", [400, 4096, 10_000, 20_479])
def test_shortened_ppo_run_has_ten_evaluations(total):
    for run in plan_runs(ROOT / "benchmarks/studies/quick.toml", StudyFilter(seeds=(1,), total_timesteps=total)):
        assert count_evaluations(run.flags) >= 10


def test_shortened_runs_have_own_output_directory():
    argv = ["--seeds", "1", "--variants", "mine", "--tasks", "toy_envs:Clock-v0", "--total-timesteps", "4.8e1"]
    subprocess.run([sys.executable, ROOT / "benchmarks/sweep.py", write_two_task_study(), *argv], check=True)
    [curve] = read_curves([Path("runs/study-48-steps")])
    assert (curve.variant, curve.status, [step for step, _ in curve.points]) == ("mine", "finished", [*range(4, 49, 4)])
    assert {run.read_status() for run in plan_runs(write_two_task_study())} == {"missing"}


def test_full_sweep_neither_extends_nor_pools_shortened_runs_in_same_directory():
    file = write_study(("--eval-every 32", "--eval-every 4"), ("--num-steps 8", "--num-steps 2"))
    [shortened] = train_study(file, StudyFilter(total_timesteps=40))  # differs in total_timesteps alone
    contents = read_contents(shortened.directory)
    assert [run.read_status() for run in plan_runs(file)] == ["missing"]
    train_study(file)
    assert read_contents(shortened.directory) == contents
    tables = [(x.total_timesteps, list(x.variants), len(x.finished_curves)) for x in read_comparisons("runs")]
    assert tables == [(40, ["baseline"], 1), (64, ["baseline"], 1)]


def test_filtered_sweep_keeps_missing_runs_in_plan():
    file = write_study(("[1]", "[1, 2]"))
    train_study(file, StudyFilter(seeds=(1,)))
    write_plan(Path("runs/study"), plan_runs(file))
    run_sweep(Args(file, study_filter=StudyFilter(seeds=(1,))))
    [result] = read_comparisons("runs")
    assert [run.status for run in result.variants["baseline"]] == ["finished", "missing"]


@pytest.mark.parametrize(
    ("study_filter", "message"),
    [
        (StudyFilter(seeds=(9,)), "--seeds 9 is none of the study's: 2, 3, 1"),
        (StudyFilter(variants=("mien",)), "unknown variant in --variants: mien. Did you mean mine"),
        (StudyFilter(tasks=("Endless",)), "unknown task in --tasks: Endless. Did you mean Endless clock"),
        (StudyFilter(seeds=(1,), tasks=("Endless clock",)), "no run matches"),
        (StudyFilter(total_timesteps=65), "can only shorten runs, and the longest has 64 steps"),
        *[(StudyFilter(total_timesteps=x), "must be a positive integer") for x in (0, 2.5, float("nan"), float("inf"))],
    ],
)
def test_invalid_filter_is_rejected(study_filter, message):
    with pytest.raises(InputError, match=message):
        run_sweep(Args(write_two_task_study(), study_filter=study_filter))
    assert not Path("runs").exists()


def test_tasks_that_differ_only_in_env_kwargs_need_names():
    with pytest.raises(InputError, match=r"seed 2 is listed twice\. Give each of these tasks its own name"):
        plan_runs(write_two_task_study(('name = "Endless clock"', "")))
    train_study(write_two_task_study(), StudyFilter(seeds=(2,), variants=("mine",)))
    write_report("runs")
    for source in ("runs", "report/curves.csv"):
        titles = [result.title for result in read_comparisons(source)]
        assert titles == ["PPO on Endless clock, 32 steps", "PPO on toy_envs:Clock-v0, 64 steps"]
