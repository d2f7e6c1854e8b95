import pytest
import torch
from example_envs import GAMMA, OBSERVATIONS, OPTIMAL_VALUES
from stable_baselines3.common.env_util import make_vec_env

from examples.sb3_ppo import GGDPPO

ENV_ID = "example_envs:DiscreteSignTracking-v0"
pytestmark = pytest.mark.filterwarnings("ignore:.*render_mode")


@pytest.mark.parametrize("seed", [1, 2])
def test_ppo_learns_optimal_action_and_value(seed):
    model = GGDPPO(
        "MlpPolicy",
        make_vec_env(ENV_ID, 4),
        learning_rate=lambda remaining_fraction: 1e-2 * remaining_fraction,
        n_steps=32,
        batch_size=128,
        gamma=GAMMA,
        policy_kwargs={"net_arch": [16]},
        seed=seed,
        device="cpu",
    ).learn(2048)
    action, _ = model.predict(OBSERVATIONS, deterministic=True)
    values = model.policy.predict_values(torch.tensor(OBSERVATIONS))
    assert action.tolist() == [0, 1]
    assert values.flatten().tolist() == pytest.approx(OPTIMAL_VALUES, abs=0.15)


def test_member_targets_differ_and_average_to_rollout_returns(monkeypatch):
    """A lambda-return is linear in the values, and the rollout buffer holds the members' mean."""
    model = GGDPPO("MlpPolicy", make_vec_env("CartPole-v1", 2), n_steps=32, gae_lambda=0.5, seed=1, device="cpu")
    monkeypatch.setattr(model, "train", lambda: None)
    buffer = model.learn(64).rollout_buffer
    advantages = buffer.advantages.copy()
    targets = model.compute_targets(torch.tensor(buffer.observations).flatten(0, 1))
    assert targets.shape == (5, 64)
    assert targets.std(0).median() > 0.01
    assert targets.mean(0).numpy() == pytest.approx(buffer.returns.flatten(), abs=1e-5)
    assert (buffer.advantages == advantages).all()
