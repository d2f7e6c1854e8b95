"""Stable-Baselines3's SAC with a critic ensemble and the GGD critic loss.

    python examples/sb3_sac.py --env-id Pendulum-v1

Shapes: B samples, K ensemble members, H heads.
"""

from pathlib import Path
from typing import Any, ClassVar

import torch
import tyro
from stable_baselines3 import SAC
from stable_baselines3.common.policies import BasePolicy, ContinuousCritic
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.sac.policies import SACPolicy
from torch import Tensor, nn

from sac_ggd_biev import CriticLoss


class GGDSACPolicy(SACPolicy):
    """`n_critics` is 2 twins times K members. `loss_kwargs` are the arguments of CriticLoss."""

    def __init__(self, *args: Any, n_critics: int = 10, loss_kwargs: dict | None = None, **kwargs: Any) -> None:
        if n_critics % 2:
            raise ValueError(f"n_critics counts both twins of each member, so it must be even, not {n_critics}")
        self.loss = CriticLoss(**(loss_kwargs or {}))
        kwargs["n_critics"] = n_critics
        super().__init__(*args, **kwargs)

    def make_critic(self, features_extractor: Any = None) -> ContinuousCritic:
        """Each Q-network gets H heads beside its value."""
        critic: Any = super().make_critic(features_extractor)
        for q_network in critic.q_networks:
            q_network[-1] = nn.Linear(q_network[-1].in_features, 1 + len(self.loss.head_names))
        return critic.to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"loss_kwargs": self.loss.settings}


def predict_outputs(critic: ContinuousCritic, obs: Any, action: Tensor) -> tuple[Tensor, Tensor]:
    """The values (2, K, B) and the raw heads (2, K, H, B)."""
    outputs = torch.stack(critic(obs, action)).mT.unflatten(0, (2, -1))
    return outputs[:, :, 0], outputs[:, :, 1:]


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float | None = None) -> None:
    parameters = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)  # skips the gradients of the other optimizers' parameters
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    optimizer.step()


class GGDSAC(SAC):
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": GGDSACPolicy}
    policy: GGDSACPolicy

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        assert self.replay_buffer is not None
        self.policy.set_training_mode(True)
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer])

        for gradient_step in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            if self.use_sde:
                self.actor.reset_noise()
            ent_coef = self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef.detach().exp()
            self.update_critic(batch, ent_coef)
            self.update_actor(batch.observations, ent_coef)
            if gradient_step % self.target_update_interval == 0:
                polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
            self.logger.record_mean("train/ent_coef", ent_coef.item())

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def update_critic(self, batch: Any, ent_coef: Tensor) -> None:
        with torch.no_grad():
            next_action, next_log_prob = self.actor.action_log_prob(batch.next_observations)
            next_q, _ = predict_outputs(self.critic_target, batch.next_observations, next_action)
            next_value = next_q.amin(0) - ent_coef * next_log_prob  # over twins only, so each member has its own target
            discount = self.gamma if batch.discounts is None else batch.discounts.T  # set if n_steps > 1
            target = batch.rewards.T + discount * (1 - batch.dones.T) * next_value  # (K, B)

        value, heads = predict_outputs(self.critic, batch.observations, batch.actions)
        critic_loss, diagnostics = self.policy.loss(target, value, heads, self.gamma)
        step_optimizer(self.critic.optimizer, critic_loss, self.policy.loss.max_grad_norm)
        self.logger.record_mean("train/critic_loss", critic_loss.item())
        for name in self.policy.loss.head_names:
            self.logger.record_mean(f"train/{name}", diagnostics[name].mean().item())

    def update_actor(self, obs: Any, ent_coef: Tensor) -> None:
        action, log_prob = self.actor.action_log_prob(obs)
        value, _ = predict_outputs(self.critic, obs, action)  # the value alone, without the heads
        actor_loss = (ent_coef * log_prob - value.mean(1).amin(0)).mean()  # mean over members, minimum over twins
        step_optimizer(self.actor.optimizer, actor_loss)
        self.logger.record_mean("train/actor_loss", actor_loss.item())
        if self.ent_coef_optimizer and self.log_ent_coef is not None:
            entropy_excess = -log_prob.detach().mean() - float(self.target_entropy)
            step_optimizer(self.ent_coef_optimizer, (self.log_ent_coef * entropy_excess).sum())


def main(
    env_id: str = "Pendulum-v1", total_timesteps: int = 20_000, seed: int = 1, save_path: Path | None = None
) -> None:
    """Trains, and saves the model to `save_path` if it is given."""
    model = GGDSAC("MlpPolicy", env_id, learning_rate=1e-3, policy_kwargs={"net_arch": [64, 64]}, seed=seed, verbose=1)
    model.learn(total_timesteps)
    if save_path:
        model.save(save_path)


if __name__ == "__main__":
    tyro.cli(main)
