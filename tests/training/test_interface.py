"""Run and each script's StandaloneRun implement one interface, and train the same agent."""

import inspect
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    SCRIPTS,
    build_args,
    call_at_step,
    get_script_name,
    import_edited_copy,
    parametrize_scripts,
    read_agent_file,
    read_contents,
    read_scalars,
    train,
)

import dqn_ggd_biev as dqn
import ggd_td
from ggd_td.agents import evaluation
from ggd_td.report.command import read_curves
from ggd_td.training.interface import RunInterface

RETURN_TAG = "eval/episodic_return"


def import_standalone_copy(script):
    name = get_script_name(script)
    with pytest.MonkeyPatch.context() as patch:
        for module_name in ("ggd_td", "ggd_td.training"):
            patch.setitem(sys.modules, module_name, None)
        copy = import_edited_copy(name, source=name)
    Path(f"{name}.py").unlink()  # or the tools would prefer it to ours
    assert copy.Run is copy.StandaloneRun
    return copy


@pytest.mark.parametrize("is_standalone", [False, True], ids=["Run", "StandaloneRun"])
def test_run_implements_interface(is_standalone):
    script = import_standalone_copy(dqn) if is_standalone else dqn
    args, evaluations = build_args(script, "--num-envs 2 --eval-every 6"), []

    def on_evaluation(step, mean_return):
        evaluations.append((step, mean_return))
        return True

    with script.Run(args, script.make_env, on_evaluation) as run:
        agent = script.Agent(args, run.envs.single_observation_space, run.envs.single_action_space)
        act, _ = run.start(agent, script.ReplayBuffer(args, agent))
        assert isinstance(run, RunInterface)
        for name in ("start", "record_step", "record", "write_logs", "evaluate", "save"):
            actual, expected = (inspect.signature(getattr(x, name)) for x in (script.Run, RunInterface))
            assert list(actual.parameters) == list(expected.parameters)
        assert (run.step, run.next_eval_step, run.stop_requested) == (0, 6, False)

        obs, _ = run.envs.reset(seed=0)
        for _ in range(3):
            obs, _, _, truncated, info = run.envs.step(act(obs))
            run.record_step(obs, info)
        assert (obs.dtype, obs.tolist(), truncated.all()) == (np.float32, [[0], [0]], True)
        assert info["final_obs"][0].tolist() == [3]  # same-step autoreset

        run.record({"losses/example": torch.tensor(2.0)})
        run.write_logs()
        assert run.next_log_step > run.step == 6
        run.evaluate()
        assert (evaluations, run.next_eval_step, run.stop_requested) == ([(6, 3)], 12, True)
        assert read_agent_file(run.path)["step"] == 6
        obs, *_, info = run.envs.step(act(obs))
        run.record_step(obs, info)
    assert read_agent_file(run.path)["step"] == 8
    scalars = read_scalars(run.path)
    assert (scalars["losses/example"], scalars[RETURN_TAG]) == ([(6, 2)], [(6, 3)])
    assert scalars["charts/episodic_return"] == [(6, 3), (6, 3)]


@parametrize_scripts(SCRIPTS)
def test_standalone_run_has_same_weights_and_opens_everywhere(script):
    copy = import_standalone_copy(script)
    env_id = "CartPole-v1" if hasattr(script.Args, "force_range") else "Pendulum-v1"
    flags = "--total-timesteps 96 --eval-every 32 --eval-episodes 2 --eval-envs 1"
    run, expected_run = (train(x, flags, env_id, max_episode_steps=20) for x in (copy, script))
    torch.testing.assert_close(read_agent_file(run)["agent"], read_agent_file(expected_run)["agent"], rtol=0, atol=0)
    points = read_scalars(run)[RETURN_TAG]
    assert np.array(points) == pytest.approx(np.array(read_scalars(expected_run)[RETURN_TAG]))

    expected_return = pytest.approx(points[-1][1])
    for loader in (copy, script):
        assert loader.evaluate(*loader.load_agent(run), episodes=2, seed=1).mean() == expected_return
    assert evaluation.evaluate_run(evaluation.Args(run)).mean() == expected_return
    obs = ggd_td.load(run).observation_space.sample()
    assert ggd_td.load(run).uncertainty(obs) == ggd_td.load(expected_run).uncertainty(obs)
    [curve], _ = read_curves([run], RETURN_TAG)
    assert (curve.status, curve.points) == ("finished", points)


@pytest.mark.parametrize(
    "flags",
    [
        "--env-wrappers toy_envs:DoubleReward",
        "--time-feature",
        "--init-from run",
        "--async-envs",
        "--compile",
        "--track",
    ],
)
def test_standalone_run_rejects_package_flag(flags):
    with pytest.raises(ValueError, match=f"^{flags.split()[0]} needs the package ggd_td$"):
        train(import_standalone_copy(dqn), flags)
    assert not Path("runs").exists()


def test_standalone_run_rejects_existing_directory():
    copy = import_standalone_copy(dqn)
    contents = read_contents(train(copy, "--run-dir run"))
    with pytest.raises(FileExistsError):
        train(copy, "--run-dir run --total-timesteps 80")
    with pytest.raises(ValueError, match=r"needs args\.json and checkpoint\.pt"):
        train(dqn, "--run-dir run --total-timesteps 80")
    assert read_contents("run") == contents


@pytest.mark.parametrize("is_standalone", [False, True], ids=["Run", "StandaloneRun"])
def test_load_agent_overrides_env_kwargs(is_standalone):
    script = import_standalone_copy(dqn) if is_standalone else dqn
    env, policy = script.load_agent(train(script, "", "Habit", length=5), length=7)
    assert script.evaluate(env, policy, episodes=1, seed=0).tolist() == [7]


def test_standalone_run_saves_on_interrupt(monkeypatch):
    call_at_step(monkeypatch, 41, mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(import_standalone_copy(dqn), "--run-dir run")
    assert ggd_td.load("run").step == 40


def test_standalone_run_is_source_for_init_from():
    source = train(import_standalone_copy(dqn))
    run = train(dqn, f"--init-from {source} --learning-rate 1e-30")
    torch.testing.assert_close(*(read_agent_file(x)["agent"]["critic.net.0.weight"] for x in (run, source)))
