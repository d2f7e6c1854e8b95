import pytest
import torch
from example_envs import GAMMA, OBSERVATIONS, OPTIMAL_VALUES

from examples.sb3_sac import GGDSAC, predict_outputs

ENV_ID = "example_envs:SignTracking-v0"
pytestmark = pytest.mark.filterwarnings("ignore:.*render_mode")


@pytest.mark.parametrize("seed", [1, 2])
def test_sac_learns_optimal_action_and_value(seed):
    """The entropy bonus is about 0.01 per step."""
    model = GGDSAC(
        "MlpPolicy",
        ENV_ID,
        learning_rate=lambda remaining_fraction: 5e-3 * min(1, 10 * remaining_fraction),
        learning_starts=1500,
        batch_size=128,
        tau=0.2,
        gamma=GAMMA,
        ent_coef="auto_0.02",
        policy_kwargs={"net_arch": [32, 32], "n_critics": 8},
        seed=seed,
        device="cpu",
    ).learn(1800)
    action, _ = model.predict(OBSERVATIONS, deterministic=True)
    values, _ = predict_outputs(model.critic, torch.tensor(OBSERVATIONS), torch.tensor(action))
    assert action.flatten() == pytest.approx([-0.5, 0.5], abs=0.12)
    assert values.mean((0, 1)).tolist() == pytest.approx(OPTIMAL_VALUES, abs=0.15)


@pytest.mark.parametrize("options", [{"n_steps": 3}, {"ent_coef": 0.1}, {"use_sde": True}], ids=str)
def test_each_member_has_its_own_target(options, monkeypatch):
    model = GGDSAC("MlpPolicy", ENV_ID, batch_size=32, policy_kwargs={"net_arch": [8]}, seed=1, **options)
    loss_class, targets = type(model.policy.loss), []
    compute_loss = loss_class.__call__
    monkeypatch.setattr(loss_class, "__call__", lambda *args: targets.append(args[1]) or compute_loss(*args))
    model.learn(101)
    [target] = targets
    assert target.shape == (5, 32)
    assert target.std(0).max() > 0.01


def test_odd_critic_count_is_rejected():
    with pytest.raises(ValueError, match="must be even, not 5"):
        GGDSAC("MlpPolicy", ENV_ID, policy_kwargs={"n_critics": 5})
