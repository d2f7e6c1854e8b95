"""Stable-Baselines3's PPO with a critic ensemble and the GGD critic loss.

    python examples/sb3_ppo.py --env-id CartPole-v1

PPO.train updates the actor as usual, from the members' mean value. The critic has its own epochs after it.

Shapes: T steps, N environments, B samples, K ensemble members, H heads, F features.
"""

import copy
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import MlpExtractor, create_mlp
from torch import Tensor, nn

from ppo_ggd_biev import CriticLoss


class EnsembleCritic(nn.Module):
    """Replaces the policy's value_net."""

    def __init__(self, members: list[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def predict_outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """(B, F) -> the values (K, B) and the raw heads (K, H, B)."""
        outputs = torch.stack([member(features).T for member in self.members])
        return outputs[:, 0], outputs[:, 1:]

    @torch.no_grad()
    def forward(self, features: Tensor) -> Tensor:
        """The mean value (B, 1). It has no gradient, so PPO.train's squared error does not train the critic."""
        values, _ = self.predict_outputs(features)
        return values.mean(0)[:, None]


class GGDPPOPolicy(ActorCriticPolicy):
    """`n_critics` is K. `loss_kwargs` are the arguments of CriticLoss."""

    value_net: Any

    def __init__(self, *args: Any, n_critics: int = 5, loss_kwargs: dict | None = None, **kwargs: Any) -> None:
        self.n_critics = n_critics
        self.loss = CriticLoss(**(loss_kwargs or {}))
        super().__init__(*args, **kwargs)

    def get_hidden_sizes(self, network: str) -> list[int]:
        return self.net_arch.get(network, []) if isinstance(self.net_arch, dict) else self.net_arch

    def _build_mlp_extractor(self) -> None:
        net_arch = {"pi": self.get_hidden_sizes("pi"), "vf": []}  # members share no hidden layers
        self.mlp_extractor = MlpExtractor(self.features_dim, net_arch, self.activation_fn, self.device)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)
        mlp_args = self.features_dim, 1 + len(self.loss.head_names), self.get_hidden_sizes("vf"), self.activation_fn
        self.value_net = EnsembleCritic([nn.Sequential(*create_mlp(*mlp_args)) for _ in range(self.n_critics)])
        self.optimizer = self.optimizer_class(self.parameters(), **self.optimizer_kwargs | {"lr": lr_schedule(1)})

    def predict_outputs(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The values (K, B) and the raw heads (K, H, B)."""
        return self.value_net.predict_outputs(BasePolicy.extract_features(self, obs, self.vf_features_extractor))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"n_critics": self.n_critics, "loss_kwargs": self.loss.settings}


class GGDPPO(PPO):
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": GGDPPOPolicy}
    policy: GGDPPOPolicy

    def train(self) -> None:
        obs = self.rollout_buffer.to_torch(self.rollout_buffer.observations).flatten(0, 1)  # (T * N, ...)
        targets = self.compute_targets(obs)  # before PPO.train, which reshapes the buffer
        super().train()
        for _ in range(self.n_epochs):
            for indices in torch.randperm(len(obs), device=self.device).split(self.batch_size or len(obs)):
                self.update_critic(obs[indices], targets[:, indices])

    @torch.no_grad()
    def compute_targets(self, obs: Tensor) -> Tensor:
        """Each member's own lambda-returns (K, T * N). At a time limit, the reward includes the mean value."""
        values, _ = self.policy.predict_outputs(obs)
        last_values, _ = self.policy.predict_outputs(torch.as_tensor(self._last_obs, device=self.device))
        targets = []
        for member_values, member_last_values in zip(values, last_values, strict=True):
            buffer = copy.copy(self.rollout_buffer)
            buffer.values = member_values.cpu().numpy().reshape(buffer.values.shape)
            buffer.advantages = np.zeros_like(buffer.advantages)  # the shallow copy shares the actor's
            buffer.compute_returns_and_advantage(member_last_values, np.asarray(self._last_episode_starts))
            targets.append(buffer.to_torch(buffer.returns).flatten())
        return torch.stack(targets)

    def update_critic(self, obs: Tensor, target: Tensor) -> None:
        loss = self.policy.loss
        value, heads = self.policy.predict_outputs(obs)
        critic_loss, diagnostics = loss(target, value, heads, self.gamma)
        self.policy.optimizer.zero_grad()  # the actor's gradients become None, so the step skips its parameters
        critic_loss.backward()
        if loss.max_grad_norm:
            nn.utils.clip_grad_norm_(self.policy.parameters(), loss.max_grad_norm)
        self.policy.optimizer.step()
        self.logger.record_mean("train/critic_loss", critic_loss.item())
        for name in loss.head_names:
            self.logger.record_mean(f"train/{name}", diagnostics[name].mean().item())


def main(
    env_id: str = "CartPole-v1", total_timesteps: int = 50_000, seed: int = 1, save_path: Path | None = None
) -> None:
    """Trains, and saves the model to `save_path` if it is given."""
    model = GGDPPO("MlpPolicy", env_id, seed=seed, device="cpu", verbose=1)
    model.learn(total_timesteps)
    if save_path:
        model.save(save_path)


if __name__ == "__main__":
    tyro.cli(main)
