"""Stable-Baselines3's usual methods, on both subclasses."""

from pathlib import Path

import pytest
import torch
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from examples.sb3_ppo import GGDPPO
from examples.sb3_sac import GGDSAC

OPTIONS = {
    GGDSAC: {"learning_starts": 56, "batch_size": 16, "buffer_size": 200},
    GGDPPO: {"n_steps": 32, "batch_size": 16, "n_epochs": 1},
}


@pytest.mark.parametrize("model_class", OPTIONS)
@pytest.mark.parametrize("loss_kwargs", [{}, {"exact_nll": True, "alpha_head": True}], ids=str)
def test_learn_callbacks_save_load_and_resume(model_class, loss_kwargs):
    env, eval_env = (make_vec_env("Pendulum-v1", env_kwargs={"max_episode_steps": 10}) for _ in range(2))
    policy_kwargs = {"net_arch": [8], "n_critics": 8, "loss_kwargs": loss_kwargs}
    model = model_class("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=1, device="cpu", **OPTIONS[model_class])
    evaluation = EvalCallback(eval_env, n_eval_episodes=1, eval_freq=32, best_model_save_path="best", log_path="log")
    model.learn(64, [CheckpointCallback(32, "checkpoints"), evaluation])
    assert evaluation.evaluations_timesteps == [32, 64]
    assert len(list(Path("checkpoints").iterdir())) == 2
    assert model_class.load("best/best_model").num_timesteps in (32, 64)
    assert model.logger.name_to_value["train/beta"] > 0

    model.save("model")
    model.policy.save("policy.pt")
    loaded = model_class.load("model", env, device="cpu")
    weights = model.policy.state_dict()
    for policy in (loaded.policy, type(model.policy).load("policy.pt", "cpu")):
        assert policy.loss.settings == model.policy.loss.settings
        torch.testing.assert_close(policy.state_dict(), weights, atol=0, rtol=0)

    loaded.learn(64, reset_num_timesteps=False)
    assert loaded.num_timesteps == 128
    assert not any(torch.equal(x, weights[name]) for name, x in loaded.policy.state_dict().items())
