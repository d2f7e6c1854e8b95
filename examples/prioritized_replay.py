"""DQN with prioritized replay (Schaul et al., ICLR 2016) and the GGD critic loss.

The importance weights go into the loss as `weights=`, and the new priorities come from its diagnostics.

    python examples/prioritized_replay.py --env-id CartPole-v1

Shapes: B samples, K ensemble members, H heads, O observation features, A actions.
"""

import copy
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

from dqn_ggd_biev import CriticLoss


@dataclass
class Args:
    env_id: str = "CartPole-v1"  # a gymnasium id, with Discrete actions
    seed: int = 1  # seeds the networks, the environment and all sampling
    total_timesteps: int = 30_000  # environment steps, all of which are kept for replay
    learning_starts: int = 1_000  # steps of random actions before the first update
    batch_size: int = 128  # samples B per update
    num_critics: int = 5  # members K in the ensemble
    hidden_size: int = 64  # width of both hidden layers
    learning_rate: float = 1e-3  # Adam's learning rate
    gamma: float = 0.99  # discount factor
    target_network_frequency: int = 100  # steps between copies to the target network
    epsilon: float = 0.1  # probability of a random action
    priority_exponent: float = 0.6  # 0 is uniform sampling
    importance_exponent: float = 1.0  # 1 removes the sampling bias, and 0 keeps all of it


class PrioritizedReplayBuffer:
    def __init__(self, args: Args, obs_size: int) -> None:
        self.args = args
        self.column_widths = [obs_size, 1, 1, obs_size, 1]  # obs, action, reward, next_obs, terminated
        self.rows = torch.zeros(args.total_timesteps, sum(self.column_widths))
        self.priorities = torch.zeros(args.total_timesteps)
        self.row_count = 0

    def add(self, row: np.ndarray) -> None:
        self.rows[self.row_count] = torch.from_numpy(row)
        self.priorities[self.row_count] = self.priorities.max() if self.row_count else 1.0
        self.row_count += 1

    def sample(self) -> tuple[Tensor, Tensor]:
        """Row indices (B,) and their importance weights (B,). A sum tree would be faster for a large buffer."""
        probabilities = self.priorities[: self.row_count] ** self.args.priority_exponent  # not normalized
        indices = torch.multinomial(probabilities, self.args.batch_size, replacement=True)
        weights = probabilities[indices] ** -self.args.importance_exponent
        return indices, weights / weights.mean()


class Critic(nn.Module):
    """An ensemble of K Q-networks, each with a value and H heads for every action."""

    def __init__(self, args: Args, obs_size: int, action_count: int, head_count: int) -> None:
        super().__init__()
        width = args.hidden_size
        self.members = nn.ModuleList(
            nn.Sequential(
                nn.Linear(obs_size, width),
                nn.ReLU(),
                nn.Linear(width, width),
                nn.ReLU(),
                nn.Linear(width, (1 + head_count) * action_count),
                nn.Unflatten(-1, (1 + head_count, action_count)),
            )
            for _ in range(args.num_critics)
        )

    def forward(self, obs: Tensor) -> Tensor:
        """(B, O) -> (K, 1 + H, B, A). Output 0 is the value."""
        return torch.stack([member(obs) for member in self.members]).transpose(1, 2)


class DQN:
    def __init__(self, args: Args, obs_size: int, action_count: int) -> None:
        self.args = args
        self.loss = CriticLoss()
        self.critic = Critic(args, obs_size, action_count, len(self.loss.head_names))
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), args.learning_rate, fused=True)

    @torch.no_grad()
    def predict_values(self, obs: np.ndarray) -> Tensor:
        """(O,) -> (A,): the members' mean of the value alone, without the heads."""
        return self.critic(torch.tensor(obs, dtype=torch.float32)[None])[:, 0, 0].mean(0)

    def update(self, buffer: PrioritizedReplayBuffer) -> None:
        indices, weights = buffer.sample()
        obs, action, reward, next_obs, terminated = buffer.rows[indices].split(buffer.column_widths, -1)
        next_value = self.target_critic(next_obs)[:, 0].amax(-1)  # (K, B): each member has its own target
        target = reward.T + self.args.gamma * (1 - terminated.T) * next_value

        outputs = self.critic(obs).take_along_dim(action.long()[None, None], -1)[..., 0]  # (K, 1 + H, B)
        critic_loss, diagnostics = self.loss(target, outputs[:, 0], outputs[:, 1:], self.args.gamma, weights=weights)
        self.optimizer.zero_grad()
        critic_loss.backward()
        if self.loss.max_grad_norm:
            nn.utils.clip_grad_norm_(self.critic.parameters(), self.loss.max_grad_norm)
        self.optimizer.step()

        buffer.priorities[indices] = diagnostics["td_error"].abs().mean(0) + 1e-6  # (K, B) -> (B,), never 0


def train(args: Args) -> tuple[DQN, PrioritizedReplayBuffer]:
    torch.manual_seed(args.seed)
    env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.FlattenObservation(gym.make(args.env_id)))
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise ValueError(f"DQN needs Discrete actions, not {env.action_space}")
    obs_size, action_count = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
    agent = DQN(args, obs_size, action_count)
    buffer = PrioritizedReplayBuffer(args, obs_size)

    obs, _ = env.reset(seed=args.seed)
    for step in range(args.total_timesteps):
        if step < args.learning_starts or torch.rand(()) < args.epsilon:
            action = int(torch.randint(action_count, ()))
        else:
            action = int(agent.predict_values(obs).argmax())
        next_obs, reward, terminated, truncated, info = env.step(env.action_space.start + action)
        buffer.add(np.hstack([obs, action, float(reward), next_obs, terminated]))
        obs = next_obs
        if terminated or truncated:
            print(f"step {step + 1}: return {info['episode']['r']:.4g}")
            obs, _ = env.reset()

        if step >= args.learning_starts:
            agent.update(buffer)
        if step % args.target_network_frequency == 0:
            agent.target_critic.load_state_dict(agent.critic.state_dict())
    env.close()
    return agent, buffer


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
