"""Compiled acting gives agent.act's actions, or gives way to it."""

import numpy as np
import pytest
import torch
from helpers import ONE_PER_ALGORITHM, import_edited_copy, make_agent, parametrize_scripts

from ggd_td.training.acting import FastAct


@pytest.fixture(autouse=True)
def skip_code_generation(monkeypatch):
    """Runs the traced graph as it is. tests/test_fast.py trains with generated code."""
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph)


@parametrize_scripts(ONE_PER_ALGORITHM)
@pytest.mark.parametrize("explore", [False, True])
def test_fast_act_follows_the_weights_and_statistics(script, explore):
    agent, rng = make_agent(script), np.random.default_rng(0)
    act = FastAct(agent)
    for seed in range(7):
        obs = rng.normal(size=(16, 1)).astype(np.float32)
        agent.obs_normalizer.update(obs + seed)
        for parameter in agent.parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))
        torch.manual_seed(seed)
        actual = act(obs, explore)
        torch.manual_seed(seed)
        np.testing.assert_allclose(actual, agent.act(obs, explore), atol=1e-6)
    assert not act.is_eager


FORWARD = "        return self.actor.act(self.obs_normalizer(obs), explore)"


@pytest.mark.parametrize(
    "change",
    [
        ("explore).cpu().numpy()", "explore).cpu().numpy() + 1"),
        (FORWARD, f"{FORWARD} + np.random.rand()"),
        (FORWARD, f"        self.calls = getattr(self, 'calls', 0) + 1\n{FORWARD}"),
        (FORWARD, f"{FORWARD} if obs.sum() > 0 else obs"),
    ],
    ids=["edited act", "numpy noise", "counter", "branch"],
)
def test_edited_policy_falls_back_to_eager(change, capsys):
    act = FastAct(make_agent(import_edited_copy("ppo_changed", change, source="ppo_ggd_biev")))
    for _ in range(2):
        act(np.ones((2, 1), np.float32), explore=True)
    assert act.is_eager
    assert "Acting eagerly" in capsys.readouterr().out
