import pytest
import torch
from example_envs import GAMMA, OBSERVATIONS, OPTIMAL_VALUES

from examples import td3


@pytest.mark.parametrize("seed", [1, 2])
def test_td3_learns_optimal_action_and_value(seed):
    args = td3.Args(
        "example_envs:SignTracking-v0",
        seed,
        total_timesteps=2500,
        learning_starts=2000,
        batch_size=128,
        num_critics=4,
        hidden_size=32,
        learning_rate=5e-3,
        gamma=GAMMA,
        tau=0.2,
        policy_noise=0.05,
    )
    agent = td3.train(args)
    obs = torch.tensor(OBSERVATIONS)
    action = agent.actor(obs)
    assert action.flatten().tolist() == pytest.approx([-0.5, 0.5], abs=0.12)
    assert agent.critics[0](obs, action)[:, 0].mean(0).tolist() == pytest.approx(OPTIMAL_VALUES, abs=0.15)
