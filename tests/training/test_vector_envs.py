"""Training environments in subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    build_argv,
    posix_only,
    read_checkpoint,
    read_scalars,
    read_weights,
    train,
)

import dqn_ggd_biev as dqn

MAIN_GUARD_PROGRAM = """
import multiprocessing

import gymnasium as gym
import toy_envs
from dqn_ggd_biev import Args, train

if __name__ == "__main__":
    class Local(toy_envs.Corridor):
        pass

    multiprocessing.set_start_method("forkserver")
    gym.register("ByClass-v0", Local)
    gym.register("ByName-v0", "__main__:Local")
    flags = dict(total_timesteps=64, learning_starts=16, hidden_size=8, eval_episodes=1, async_envs=True)
    train(Args("ByClass-v0", run_dir="by_class", **flags))
    train(Args("ggd_td.tasks:NoisyRewards-v0", dict(env_id="ByName-v0", noise_scale=0), run_dir="by_name", **flags))
"""


def run_with_spawned_workers(env, **env_kwargs):
    program = "import multiprocessing, dqn_ggd_biev; multiprocessing.set_start_method('spawn'); dqn_ggd_biev.main()"
    argv = build_argv(dqn, "--run-dir run --async-envs", env, **env_kwargs)
    return subprocess.run([sys.executable, "-c", program, *argv], capture_output=True, text=True, timeout=300)


def test_async_envs_give_same_weights():
    sync_run, async_run = (train(dqn, f"--num-envs 2 {flag}", "Cue") for flag in ("", "--async-envs"))
    assert torch.equal(read_weights(sync_run), read_weights(async_run))


def test_async_envs_step_in_subprocesses():
    train(dqn, "--num-envs 2 --async-envs --eval-episodes 0", "Habit", habit="writes pid")
    assert len({file.name for file in Path().glob("process-*")} - {f"process-{os.getpid()}"}) == 2


def test_global_generators_differ_between_workers_and_are_seeded():
    runs = [train(dqn, "--num-envs 2 --async-envs", "Habit", habit="draws") for _ in range(2)]
    first_rewards, second_rewards = read_checkpoint(runs[0])["buffer"]["rows"][:, 2].view(-1, 2).T
    assert (first_rewards - second_rewards).std() > 0.1
    assert torch.equal(read_weights(runs[0]), read_weights(runs[1]))


@posix_only
def test_env_registered_under_main_guard_reaches_workers():
    Path("program.py").write_text(MAIN_GUARD_PROGRAM)
    subprocess.run([sys.executable, "program.py"], check=True, timeout=300)
    for run in ("by_class", "by_name"):
        assert read_scalars(run)["charts/episodic_return"] == [(25, 25), (50, 25)]


def test_input_error_in_worker_gives_one_line():
    result = run_with_spawned_workers("Habit", habit="two rewards")
    assert (result.returncode, result.stderr) == (
        1,
        "error: the environment's reward must be one number, not several\n",
    )


def test_non_finite_observation_in_worker_saves_and_gives_one_line():
    result = run_with_spawned_workers("Clock", nan_observation_at=41)
    assert (result.returncode, result.stderr) == (1, "error: non-finite observation from the environment by step 41\n")
    assert read_checkpoint("run")["step"] == 40


def test_non_finite_reward_in_worker_saves():
    with pytest.raises(FloatingPointError, match="non-finite reward from the environment by step 42"):
        train(dqn, "--run-dir run --async-envs --num-envs 2", nan_reward_at=21)
    assert read_checkpoint("run")["step"] == 40


def test_unpicklable_error_in_worker_ends_run_with_its_traceback():
    result = run_with_spawned_workers("Habit", habit="own error")
    assert result.returncode == 1
    assert "toy_envs.py" in result.stderr
    assert "simulator fault" in result.stderr.splitlines()[-1]
