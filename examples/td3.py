"""TD3 with the GGD critic loss, in a plain torch loop.

    python examples/td3.py --env-id Pendulum-v1

Shapes: B samples, K ensemble members, H heads, O observation features, A action dimensions.
"""

import copy
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

from sac_ggd_biev import CriticLoss


@dataclass
class Args:
    env_id: str = "Pendulum-v1"  # a gymnasium id, with a bounded Box of actions
    seed: int = 1  # seeds the networks, the environment and all sampling
    total_timesteps: int = 20_000  # environment steps, all of which are kept for replay
    learning_starts: int = 1_000  # steps of random actions before the first update
    batch_size: int = 256  # samples B per update
    num_critics: int = 5  # members K in each twin's ensemble
    hidden_size: int = 64  # width of both hidden layers of every network
    learning_rate: float = 1e-3  # of the actor and the critics
    gamma: float = 0.99  # discount factor
    tau: float = 0.005  # Polyak averaging coefficient of the target networks
    exploration_noise: float = 0.1  # standard deviation of the noise on the environment's actions
    policy_noise: float = 0.2  # standard deviation of the noise on the target's actions


def build_mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Critic(nn.Module):
    """An ensemble of K Q-networks, each with H heads beside its value."""

    def __init__(self, args: Args, inputs: int, head_count: int) -> None:
        super().__init__()
        networks = [build_mlp(inputs, args.hidden_size, 1 + head_count) for _ in range(args.num_critics)]
        self.members = nn.ModuleList(networks)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """(B, O), (B, A) -> (K, 1 + H, B). Output 0 is the value."""
        inputs = torch.cat([obs, action], -1)
        return torch.stack([member(inputs).T for member in self.members])


class TD3:
    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        self.args = args
        self.loss = CriticLoss()
        head_count = len(self.loss.head_names)
        self.actor = nn.Sequential(build_mlp(obs_size, args.hidden_size, action_size), nn.Tanh())
        self.critics = nn.ModuleList(Critic(args, obs_size + action_size, head_count) for _ in range(2))  # twins
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.learning_rate, fused=True)

    def update_critics(self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminated: Tensor) -> None:
        """`reward` and `terminated` are (B, 1)."""
        with torch.no_grad():
            noise = (self.args.policy_noise * torch.randn_like(action)).clamp(-0.5, 0.5)
            next_action = (self.target_actor(next_obs) + noise).clamp(-1, 1)
            next_outputs = torch.stack([critic(next_obs, next_action) for critic in self.target_critics])
            next_value = next_outputs[:, :, 0].amin(0)  # over twins only, so each member has its own target
            target = reward.T + self.args.gamma * (1 - terminated.T) * next_value  # (K, B)

        outputs = torch.stack([critic(obs, action) for critic in self.critics])  # (2, K, 1 + H, B)
        critic_loss, _ = self.loss(target, outputs[:, :, 0], outputs[:, :, 1:], self.args.gamma)
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        if self.loss.max_grad_norm:
            nn.utils.clip_grad_norm_(self.critics.parameters(), self.loss.max_grad_norm)
        self.critic_optimizer.step()

    def update_actor(self, obs: Tensor) -> None:
        value = self.critics[0](obs, self.actor(obs))[:, 0]  # (K, B): the value alone, without the heads
        self.actor_optimizer.zero_grad()
        (-value.mean()).backward(inputs=list(self.actor.parameters()))
        self.actor_optimizer.step()

    def update_targets(self) -> None:
        for target, online in ((self.target_actor, self.actor), (self.target_critics, self.critics)):
            for target_parameter, parameter in zip(target.parameters(), online.parameters(), strict=True):
                target_parameter.lerp_(parameter.detach(), self.args.tau)


def train(args: Args) -> TD3:
    torch.manual_seed(args.seed)
    env: gym.Env = gym.wrappers.FlattenObservation(gym.make(args.env_id))
    env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    env = gym.wrappers.RecordEpisodeStatistics(env)
    obs_size, action_size = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
    agent = TD3(args, obs_size, action_size)
    column_widths = [obs_size, action_size, 1, obs_size, 1]
    buffer = torch.zeros(args.total_timesteps, sum(column_widths))

    obs, _ = env.reset(seed=args.seed)
    for step in range(args.total_timesteps):
        if step < args.learning_starts:
            action = 2 * torch.rand(action_size) - 1
        else:
            action = agent.actor(torch.tensor(obs, dtype=torch.float32)).detach()
            action = (action + args.exploration_noise * torch.randn(action_size)).clamp(-1, 1)
        next_obs, reward, terminated, truncated, info = env.step(action.numpy())
        buffer[step] = torch.from_numpy(np.hstack([obs, action.numpy(), float(reward), next_obs, terminated]))
        obs = next_obs
        if terminated or truncated:
            print(f"step {step + 1}: return {info['episode']['r']:.4g}")
            obs, _ = env.reset()

        if step >= args.learning_starts:
            batch = buffer[torch.randint(step + 1, (args.batch_size,))].split(column_widths, -1)
            agent.update_critics(*batch)
            if step % 2 == 0:
                agent.update_actor(batch[0])
                agent.update_targets()
    env.close()
    return agent


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
