"""--init-from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    OLD_RUNS,
    ONE_PER_ALGORITHM,
    get_script_name,
    parametrize_scripts,
    read_agent_file,
    read_checkpoint,
    read_contents,
    read_scalars,
    run_main,
    train,
)

import dqn_ggd_biev as dqn
import ppo_ggd_biev as ppo
import sac_ggd_biev as sac

TARGET = "known_answer_envs:Target-v0"
LEARNING_FLAGS = {
    sac: "--total-timesteps 1600 --num-envs 4 --learning-starts 200 --hidden-size 32 --batch-size 64 --buffer-size 1e4"
    " --policy-lr 3e-3 --q-lr 1e-2 --no-compile",
    ppo: "--total-timesteps 8192 --num-envs 16 --num-steps 8 --update-epochs 4 --hidden-size 32 --learning-rate 1e-2"
    " --no-compile",
}


def get_frozen_flags(script):
    return "--q-lr 1e-30 --policy-lr 1e-30 --tau 1e-30" if script is sac else "--learning-rate 1e-30"


def compute_target_actions(script, run, offset=0):
    return script.load_agent(run)[1](np.float32([[offset - 1], [offset + 1]])).ravel()


@pytest.fixture(scope="module", params=[sac, ppo], ids=get_script_name)
def target_source(request, tmp_path_factory):
    """A script, and its run on Target with rewards of about 1e4."""
    script, run = request.param, tmp_path_factory.mktemp("source")
    train(script, f"{LEARNING_FLAGS[script]} --run-dir {run}", TARGET, scale=1e4)
    assert compute_target_actions(script, run) == pytest.approx([-0.5, 0.5], abs=0.15)
    return script, run


@pytest.mark.parametrize("env_kwargs", [{"scale": 1}, {"scale": 1e4, "offset": 1000}], ids=["rewards", "offset"])
def test_new_target_is_learned_in_new_units(target_source, env_kwargs, capsys):
    script, source = target_source
    run = train(script, f"{LEARNING_FLAGS[script]} --init-from {source}", TARGET, target=-0.5, **env_kwargs)
    assert compute_target_actions(script, run, env_kwargs.get("offset", 0)) == pytest.approx([0.5, -0.5], abs=0.15)
    assert capsys.readouterr().out.count("resetting their statistics") == 1


def test_same_units_keep_policy_and_statistics(target_source, capsys):
    script, source = target_source
    run = train(script, f"--hidden-size 32 --init-from {source}", TARGET, scale=1e4)
    assert compute_target_actions(script, run) == pytest.approx(compute_target_actions(script, source), abs=0.05)
    before, after = (read_agent_file(x)["agent"] for x in (source, run))
    assert [after[key] - before[key] for key in before if key.endswith(".count")] == [64, 64]
    assert "resetting" not in capsys.readouterr().out


def test_shrunk_observations_keep_policy(target_source, capsys):
    script, source = target_source
    run = train(
        script, f"--hidden-size 32 --init-from {source} --env-wrappers toy_envs:ShrinkObservation", TARGET, scale=1e4
    )
    assert "1 observation features have changed" in capsys.readouterr().out
    assert script.load_agent(run)[1](np.float32([[-1e-3], [1e-3]])).ravel() == pytest.approx([-0.5, 0.5], abs=0.2)


def test_improved_rewards_are_not_mistaken_for_new_units(monkeypatch, capsys):
    """As with a cost that training has reduced, the source's latest rewards are far below their running mean."""
    monkeypatch.setattr(toy_envs, "on_step", lambda step: -1000.0 if step < 100 else -1.0)
    source = train(dqn, "--total-timesteps 1200 --train-frequency 100")
    monkeypatch.setattr(toy_envs, "on_step", lambda step: -1.0)
    run = train(dqn, f"--init-from {source}")
    assert "resetting" not in capsys.readouterr().out
    assert read_agent_file(run)["agent"]["reward_normalizer.count"] == 1264


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_new_run_has_source_weights_and_its_own_flags(script):
    contents = read_contents(train(script, "--run-dir source"))
    run = train(
        script, f"--run-dir new --init-from source --seed 2 --gamma 0.5 {get_frozen_flags(script)}", terminates=False
    )
    expected, actual = (read_checkpoint(x)["agent"] for x in ("source", run))
    for name in (name for name in expected if "normalizer" not in name and name != "error_scale"):
        torch.testing.assert_close(actual[name], expected[name])
    assert (read_checkpoint(run)["step"], actual["obs_normalizer.count"]) == (64, 128)
    assert read_contents("source") == contents

    shutil.rmtree("source")  # resuming does not read it
    assert (
        read_checkpoint(script.train(script.parse_args(["--run-dir", "new", "--total-timesteps", "80"])))["step"] == 80
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hidden-size 6", "actor.net.0.weight"),
        ("--no-loc-head", "critic.net.4"),
        ("--activation tanh", "--activation"),
        ("--no-norm-obs", "--norm-obs"),
    ],
)
def test_incompatible_network_is_rejected(flags, cause):
    train(sac, "--run-dir source")
    assert cause in run_main(sac, f"--run-dir new --init-from source {flags}")
    assert not Path("new").exists()


def test_sac_starts_from_format_1_policy_with_fixed_entropy_coefficient():
    source = shutil.copytree(OLD_RUNS[1, "sac"], "source")
    checkpoint = read_checkpoint(source)
    del checkpoint["probes"]
    checkpoint["agent"]["actor.net.4.bias"][:] = torch.tensor([20.0, -20])  # always the largest action
    torch.save(checkpoint, "source/checkpoint.pt")
    flags = (
        "--init-from source --hidden-size 4 --twin-critics --no-loc-head --no-norm-obs --no-autotune --ent-coef 0.25"
    )
    run = train(sac, flags, "Pendulum-v1")
    assert (read_checkpoint(run)["buffer"]["rows"][:, 3] == 1).all()
    assert read_scalars(run)["losses/alpha"][-1][1] == 0.25
