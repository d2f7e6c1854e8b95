"""Run directories in formats 1 and 2 keep their results, and resume."""

import importlib
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import OLD_RUNS, read_agent_file, read_checkpoint, read_metadata, read_scalars, train

import dqn_ggd_biev as dqn
import ggd_td
from ggd_td.agents import evaluation
from ggd_td.report.command import read_curves
from ggd_td.scripts import import_script
from ggd_td.storage.run_directory import SavedRun
from ggd_td.td_errors import analysis
from ggd_td.td_errors.terminations import has_replay_buffer, measure_terminations

RETURN_TAG = "eval/episodic_return"


class Expected(NamedTuple):
    mean_return: float
    actions: list[float]
    value: list[float]
    aleatoric: list[float]
    epistemic: list[float]


# Computed by release 0.5.0, for the observations of build_observations.
EXPECTED = {
    (1, "sac"): Expected(
        mean_return=-87.0302,
        actions=[-0.114135, -0.115794, -0.105361, -0.113717],
        value=[-0.0098138, -0.01414, 0.000649361, -0.0118884],
        aleatoric=[10.4714, 10.1609, 10.4615, 10.4427],
        epistemic=[0.352009, 0.352247, 0.361353, 0.35078],
    ),
    (1, "ppo"): Expected(
        mean_return=-95.8026,
        actions=[0.00287161, -0.00375472, 0.00644918, 0.00212125],
        value=[-1.52517, -0.0695823, -3.2924, -1.1117],
        aleatoric=[187.04, 95.0018, 242.575, 178.372],
        epistemic=[3.91396, 14.809, 3.70709, 4.38187],
    ),
    (1, "dqn"): Expected(
        mean_return=9,
        actions=[1, 1, 1, 1],
        value=[0.120531, 0.13548, 0.0939941, 0.123375],
        aleatoric=[2.35748, 2.3517, 2.34477, 2.35876],
        epistemic=[0.152184, 0.150116, 0.179742, 0.14781],
    ),
    (2, "sac"): Expected(
        mean_return=-87.5868,
        actions=[-0.111648, -0.11645, -0.109903, -0.111474],
        value=[-0.276781, -0.298696, -0.363375, -0.268758],
        aleatoric=[9.91665, 10.297, 9.9159, 9.90942],
        epistemic=[1.69288, 1.46937, 1.814, 1.67948],
    ),
    (2, "ppo"): Expected(
        mean_return=14,
        actions=[0, 0, 0, 0],
        value=[-0.606238, -0.302684, 1.202, -0.833486],
        aleatoric=[7.91563, 7.04063, 9.05052, 8.68979],
        epistemic=[2.12639, 2.56497, 1.21884, 2.26105],
    ),
    (2, "dqn"): Expected(
        mean_return=9,
        actions=[0, 0, 1, 1],
        value=[0.0219868, 0.040555, 0.0605825, 0.00245911],
        aleatoric=[3.93104, 3.95491, 2.86498, 2.81184],
        epistemic=[0.462299, 0.480843, 0.577202, 0.360152],
    ),
}
parametrize_old_runs = pytest.mark.parametrize("key", OLD_RUNS, ids=lambda key: f"format{key[0]}-{key[1]}")


def build_observations(agent):
    [size] = agent.observation_space.shape
    return np.linspace(-1, 1, 4 * size, dtype=np.float32).reshape(4, size) * np.float32([[0.05], [1], [1], [-0.1]])


def evaluate_saved_run(run, **options):
    return evaluation.evaluate_run(evaluation.Args(run, **options)).mean()


def resume_copy(source, total_timesteps=80):
    run, script = Path(shutil.copytree(source, "run")), importlib.import_module(source.name)
    return script.train(script.parse_args(["--run-dir", str(run), "--total-timesteps", str(total_timesteps)]))


@parametrize_old_runs
def test_results_match_release_0_5_0(key):
    agent, expected = ggd_td.load(OLD_RUNS[key]), EXPECTED[key]
    obs = build_observations(agent)
    assert evaluate_saved_run(OLD_RUNS[key]) == pytest.approx(expected.mean_return, rel=1e-4)
    assert agent.module.act(obs).ravel() == pytest.approx(expected.actions, rel=1e-4)
    for name, values in agent.uncertainty(obs)._asdict().items():
        assert values == pytest.approx(getattr(expected, name), rel=1e-4), name


@pytest.mark.parametrize("algorithm", ["sac", "ppo", "dqn"])
def test_format_2_best_agent_has_uncertainty(algorithm):
    """Its only evaluation was at the last step, so the best agent is also the latest."""
    agent = ggd_td.load(OLD_RUNS[2, algorithm], best=True)
    aleatoric = agent.uncertainty(build_observations(agent)).aleatoric
    assert aleatoric == pytest.approx(EXPECTED[2, algorithm].aleatoric, rel=1e-4)


@parametrize_old_runs
def test_report_and_termination_check_read_old_run(key):
    run = SavedRun.read(OLD_RUNS[key])
    [curve], _ = read_curves([run.path], RETURN_TAG)
    assert (curve.status, curve.points) == ("finished", [(64, pytest.approx(EXPECTED[key].mean_return, rel=1e-3))])
    if has_replay_buffer(run):
        assert measure_terminations(run, batch_count=2)["step"] == 64


@parametrize_old_runs
def test_resuming_keeps_flags_and_writes_format_3(key):
    old_flags, run = SavedRun.read(OLD_RUNS[key]).flags, resume_copy(OLD_RUNS[key])
    metadata = read_metadata(run)
    assert (metadata["format"], metadata["previous_total_timesteps"]) == (3, [64])
    assert metadata["id"] == read_metadata(OLD_RUNS[key])["id"]
    assert read_checkpoint(run)["step"] == read_agent_file(run)["step"] == 80
    assert {name for name, x in old_flags.items() if metadata["args"][name] != x} == {"run_dir", "total_timesteps"}
    assert evaluate_saved_run(run) == pytest.approx(read_scalars(run)[RETURN_TAG][-1][1])


@parametrize_old_runs
def test_migrated_files_give_same_actions_and_uncertainty(key, monkeypatch):
    monkeypatch.setattr("ggd_td.training.Run.stop_requested", True)  # it saves before the first step
    run = resume_copy(OLD_RUNS[key])
    shutil.rmtree(run / "td_errors")
    agent = ggd_td.load(run)
    obs = build_observations(agent)
    assert (read_agent_file(run)["format"], agent.step) == (3, 64)
    assert agent.module.act(obs).ravel() == pytest.approx(EXPECTED[key].actions, rel=1e-4)
    assert agent.uncertainty(obs).aleatoric == pytest.approx(EXPECTED[key].aleatoric, rel=1e-4)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ((1, "sac"), {"loc_head": False, "bf16": False, "norm_obs": False, "norm_reward": False, "n_step": 1}),
        ((1, "ppo"), {"loc_head": False, "clip_critic": True, "norm_adv_over": "minibatch"}),
        ((1, "dqn"), {"layer_norm": False, "shared_argmax": False, "norm_obs": False, "anneal_lr": False}),
        ((2, "sac"), {"twin_critics": True, "target_entropy_scale": 1, "n_step": 1, "eval_envs": 1}),
        ((2, "dqn"), {"anneal_lr": False, "eval_envs": 1}),
    ],
)
def test_added_flags_have_values_of_old_release(key, expected):
    assert SavedRun.read(OLD_RUNS[key]).flags.items() >= expected.items()


@pytest.mark.parametrize("run_format", [1, 2])
def test_sac_buffer_gains_discount_column(run_format):
    source = OLD_RUNS[run_format, "sac"]
    rows = read_checkpoint(resume_copy(source))["buffer"]["rows"]
    assert torch.equal(rows[:64, :-1], read_checkpoint(source)["buffer"]["rows"])
    assert rows[:, -1].tolist() == pytest.approx([read_metadata(source)["args"]["gamma"]] * 80)


def test_nested_normalizers_of_format_1_are_read():
    agent, saved = ggd_td.load(OLD_RUNS[1, "ppo"]).module, read_checkpoint(OLD_RUNS[1, "ppo"])["agent"]
    for name in ("obs_normalizer", "return_normalizer"):
        expected = saved[f"{name}._extra_state"]
        actual = {statistic: agent.get_buffer(f"{name}.{statistic}") for statistic in ("count", "mean", "var")}
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_effective_batch_of_one_sample_keeps_its_meaning():
    run = Path(shutil.copytree(OLD_RUNS[1, "dqn"], "run"))
    metadata = read_metadata(run)
    metadata["args"]["min_effective_batch"] = 1
    (run / "args.json").write_text(json.dumps(metadata))
    minimum = SavedRun.read(run).build_args(dqn.Args).loss.min_effective_batch
    assert dqn.inverse_variance_weights(torch.tensor([1.0, 1e3, 1e3]), minimum)[0] == pytest.approx(1 / 1.002)


def test_edited_copy_of_release_0_5_0_trains_and_tools_take_its_runs():
    source = (OLD_RUNS[2, "sac"] / "sac_ggd_biev.py").read_text(encoding="utf-8")
    assert source.count('"relu": nn.ReLU') == 1
    Path("sac_mine.py").write_text(source.replace('"relu": nn.ReLU', '"relu": nn.SiLU'), encoding="utf-8")
    script = import_script(Path("sac_mine.py"))
    for total_timesteps in (64, 80):
        run = train(script, f"--run-dir run --total-timesteps {total_timesteps}", "Pendulum-v1", max_episode_steps=20)
    points = read_scalars(run)[RETURN_TAG]
    assert (read_metadata(run)["format"], [step for step, _ in points]) == (2, [64, 80])

    assert evaluate_saved_run(run) == pytest.approx(points[-1][1])
    assert ggd_td.load(run).uncertainty(np.zeros(3)).aleatoric > 0
    assert measure_terminations(SavedRun.read(run), batch_count=2)["step"] == 80
    assert analysis.analyze_inputs(analysis.Args([run]))[-1]["step"] == 80
    assert read_curves([run], RETURN_TAG)[0][0].points == points
