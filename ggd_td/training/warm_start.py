"""--init-from: starts from another run's agent, and resets the normalizers whose units have changed.

Shapes: T steps, N environments, O observations.
"""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ggd_td.seeding import fork_rng
from ggd_td.storage.checkpoints import get_agent_file, load_agent_state
from ggd_td.storage.run_directory import SavedRun

SAMPLE_COUNT = 1_000  # environment steps that measure the units
MAX_MEDIAN_Z_SCORE = 5  # past this, a feature's typical value is an outlier to the inherited statistics
MAX_STD_RATIO = 30  # by which a feature may shrink. A trained policy varies less than its history
MAX_REWARD_RATIO = 5


def initialize_from_run(agent: Any, envs: Any, args: Any) -> None:
    source = SavedRun.read(Path(args.init_from).expanduser())
    state = load_agent_state(agent, source, get_agent_file(source))
    tqdm.write(f"Starting from the agent of {source.path}, at step {state['step']:,}")
    step_count = math.ceil(min(SAMPLE_COUNT, args.total_timesteps) / args.num_envs)
    obs, rewards, dones = collect_rollout(agent, envs, step_count, args.seed)
    if getattr(args, "norm_obs", False):
        reset_changed_features(agent.obs_normalizer, torch.tensor(obs).flatten(0, 1), state.get("probes"))
    source_rewards = np.asarray(state.get("recent_rewards", []))
    if getattr(args, "norm_reward", False) and not has_same_magnitude(rewards, source_rewards):
        reset_changed_reward_scale(agent, rewards, dones, args.gamma)


def collect_rollout(agent: Any, envs: Any, step_count: int, seed: int) -> list[np.ndarray]:
    """Observations (T, N, O), rewards (T, N) and episode ends (T, N) under the inherited policy."""
    transitions = []
    with fork_rng(seed):
        obs, _ = envs.reset(seed=seed)
        for _ in range(step_count):
            next_obs, reward, terminated, truncated, _ = envs.step(agent.act(obs, explore=True))
            transitions.append((obs, reward, terminated | truncated))
            obs = next_obs
    return [np.stack(column) for column in zip(*transitions, strict=True)]


def reset_changed_features(normalizer: Any, obs: torch.Tensor, source_obs: torch.Tensor | None) -> None:
    """`obs` (T * N, O) is from the new environment, and `source_obs` holds the source's latest observations."""
    obs = obs.to(normalizer.mean)
    std, old_std = obs.std(0, correction=0), normalizer.var.sqrt()
    old_z_score = torch.ones_like(std)
    if source_obs is not None:
        old_std = old_std.minimum(source_obs.to(obs).std(0, correction=0))
        old_z_score = old_z_score.maximum(compute_median_z_score(normalizer, source_obs.to(obs)))
    has_moved = compute_median_z_score(normalizer, obs) > MAX_MEDIAN_Z_SCORE * old_z_score
    has_shrunk = (std > 0) & (std * MAX_STD_RATIO < old_std)
    has_changed = has_moved | has_shrunk
    if not has_changed.any():
        return
    tqdm.write(f"The units of {int(has_changed.sum())} observation features have changed: resetting their statistics")
    measured = copy.deepcopy(normalizer)
    measured.count.zero_()
    measured.update(obs)
    for statistic, new_statistic in zip(normalizer.buffers(), measured.buffers(), strict=True):
        statistic.copy_(new_statistic.where(has_changed, statistic) if statistic.ndim else new_statistic)


def compute_median_z_score(normalizer: Any, obs: torch.Tensor) -> torch.Tensor:
    """(B, O) -> (O,). Unlike the normalizer's output, it is not clipped."""
    return ((obs - normalizer.mean) / normalizer.scale).abs().median(0).values


def has_same_magnitude(rewards: np.ndarray, source_rewards: np.ndarray) -> bool:
    """Both are from the trained policy, whose rewards may be far from the statistics of its whole history."""
    if not (rewards.any() and source_rewards.any()):
        return False
    magnitude, source_magnitude = (np.abs(x[x != 0]).mean() for x in (rewards, source_rewards))
    return 1 / MAX_REWARD_RATIO < magnitude / source_magnitude < MAX_REWARD_RATIO


def reset_changed_reward_scale(agent: Any, rewards: np.ndarray, dones: np.ndarray, gamma: float) -> None:
    if hasattr(agent, "return_normalizer"):
        normalizer, samples = agent.return_normalizer, compute_running_returns(rewards, dones, gamma)
    else:
        normalizer, samples = agent.reward_normalizer, np.abs(rewards[rewards != 0])
    inherited_state, inherited_scale = copy.deepcopy(normalizer.state_dict()), float(agent.reward_scale)
    normalizer.count.zero_()
    if not rewards.any():
        return  # the units are unknown, so the first rewards set them, as in a new run
    normalizer.update(samples)
    if 1 / MAX_REWARD_RATIO < float(agent.reward_scale) / inherited_scale < MAX_REWARD_RATIO:
        normalizer.load_state_dict(inherited_state)
    else:
        tqdm.write("The units of the rewards have changed: resetting their statistics")
        normalizer.count.zero_()


def compute_running_returns(rewards: np.ndarray, dones: np.ndarray, gamma: float) -> np.ndarray:
    """The discounted sums (T * N,) by which PPO scales its rewards."""
    returns = rewards.copy()
    for t in range(1, len(returns)):
        returns[t] += gamma * ~dones[t - 1] * returns[t - 1]
    return returns.ravel()
