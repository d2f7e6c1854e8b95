import numpy as np
import pytest
from helpers import SCRIPTS, parametrize_scripts, train
from variance_helpers import build_rugged_simulator, compute_rugged_variance, run_tool

import dqn_ggd_biev
import ppo_discrete_noisy
from ggd_td.storage.run_directory import SavedRun
from ggd_td.variance.agent import AgentVariance
from ggd_td.variance.networks import ReturnNetworks


def test_direct_estimate_excludes_value_error():
    """At the start the value is off by about 20, so the squared TD error is about 450, for a variance of 0.7 to 3."""
    networks = AgentVariance(None, None, steps=30_000, rounds=12).fit_estimators(build_rugged_simulator(0.99))
    obs = np.array([[x, time, 0, 0] for x in (0.2, 0.5, 0.8) for time in (0, 40, 80)])
    np.testing.assert_allclose(np.log2(networks.predict(obs)["direct"] / compute_rugged_variance(obs, 0.99)), 0, atol=1)


def test_single_instance_env_is_supported(monkeypatch):
    run = train(dqn_ggd_biev, "--gamma 0.5 --eval-episodes 0", "Habit", habit="one copy")
    results = run_tool(monkeypatch, f"agent --run-dir {run} --steps 200 --rounds 2")
    assert results["value"] == pytest.approx([2] * 5, abs=0.05)
    assert results["direct"] == pytest.approx([0] * 5, abs=1e-3)


def test_missing_or_damaged_file_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"networks\.pt is damaged or missing"):
        ReturnNetworks.load(tmp_path)
    (tmp_path / "networks.pt").write_text("invalid")
    with pytest.raises(ValueError, match=r"networks\.pt is damaged or missing"):
        ReturnNetworks.load(tmp_path)


def test_networks_learn_known_variance(monkeypatch, capsys):
    run = train(dqn_ggd_biev, "--gamma 0.9", "toy_envs:Gamble-v0")
    results = run_tool(monkeypatch, f"agent --run-dir {run} --steps 16000 --rounds 5")
    assert results["value"] == pytest.approx([3.439, 2.71, 1.9, 1], abs=0.1)
    assert results["direct"] == pytest.approx([2.9975, 2.4661, 1.81, 1], rel=0.1)
    assert results["indirect"] == pytest.approx([2.9975, 2.4661, 1.81, 1], abs=0.5)
    assert results["monte_carlo"] is None
    output = capsys.readouterr().out
    assert "cannot be restored" in output
    assert f"{run} at step 64\n" in output

    saved = ReturnNetworks.load("out")
    for name, estimates in saved.predict(np.eye(5)[:4]).items():
        assert estimates == pytest.approx(results[name])
    assert saved.predict(np.eye(5)[3])["direct"] == pytest.approx(1, rel=0.1)
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 5\), not \(4,\)"):
        saved.predict(np.zeros(4))


@parametrize_scripts(SCRIPTS)
def test_policy_is_stochastic_unless_deterministic_is_set(script):
    run = train(script, env="Cue")
    for deterministic in (False, True):
        with AgentVariance(run, None, deterministic=deterministic).open_simulator(SavedRun.read(run)) as simulator:
            obs, _ = simulator.envs[0].reset(seed=0)
            assert (len({str(simulator.policy(obs)) for _ in range(300)}) == 1) == deterministic


@pytest.mark.parametrize(("flags", "remaining_steps"), [("", [10, 10]), ("--time-feature", [6, 3])])
def test_monte_carlo_ignores_time_limit_without_time_feature(flags, remaining_steps, monkeypatch):
    run = train(ppo_discrete_noisy, f"--gamma 0.5 {flags}", "MountainCar-v0", max_episode_steps=6)
    flags = "--steps 60 --rounds 1 --states 2 --rollouts 3 --num-envs 4"
    results = run_tool(monkeypatch, f"agent --run-dir {run} {flags}")
    monte_carlo = results["monte_carlo"]
    assert monte_carlo["mean"] == pytest.approx([-2 * (1 - 0.5**steps) for steps in remaining_steps])
    assert monte_carlo["variance"] == [0, 0]
    assert results["scored"]["episode"] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert results["scored"]["mean"] == 4 * monte_carlo["mean"]
    assert results["scored"]["direct"][:2] == pytest.approx([results["direct"][step] for step in monte_carlo["step"]])
