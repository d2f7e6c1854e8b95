"""Each example runs as a command."""

import runpy
import sys

import pytest
from helpers import ROOT

from examples.sb3_ppo import GGDPPO
from examples.sb3_sac import GGDSAC


def run_example(monkeypatch, name, flags):
    monkeypatch.setattr(sys, "argv", [name, *flags.split()])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", ["td3", "prioritized_replay"])
def test_command_prints_returns(name, monkeypatch, capsys):
    run_example(monkeypatch, name, "--total-timesteps 200 --learning-starts 196")
    assert ": return " in capsys.readouterr().out


@pytest.mark.parametrize(("name", "model_class", "step_count"), [("sb3_sac", GGDSAC, 104), ("sb3_ppo", GGDPPO, 2048)])
def test_command_saves_loadable_model(name, model_class, step_count, monkeypatch):
    run_example(monkeypatch, name, f"--total-timesteps {step_count} --save-path model.zip")
    assert model_class.load("model.zip", device="cpu").num_timesteps == step_count
