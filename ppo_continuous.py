"""PPO with a squared TD error: the baseline of ppo_ggd_biev.py.

    python ppo_continuous.py --env-id Hopper-v4
Shapes: B samples, K ensemble members, H heads, T steps, N environments, O observations, A actions.
"""

from __future__ import annotations

import copy
import json
import math
import random
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tyro.constructors import PrimitiveConstructorSpec

SCRIPT = Path(globals().get("__file__", "ppo_continuous"))  # a notebook cell has no file
JSON = PrimitiveConstructorSpec(1, "JSON", lambda x: json.loads(x[0]), lambda _: True, lambda _: ["{}"])


@dataclass
class Args:
    env_id: str = "Hopper-v4"  # a gymnasium id, or my_module:MyEnv-v0 in the working directory
    env_kwargs: Annotated[dict, JSON] = field(default_factory=dict)  # arguments for gym.make
    seed: int = 1  # seeds the networks, the environments and all sampling
    total_timesteps: int = 1_000_000  # environment steps to train for
    num_envs: int = 4  # environments stepped together
    cuda: bool = False  # use a GPU if there is one. Networks this small rarely gain from it
    num_critics: int = 5  # value heads K on the critic's trunk
    hidden_size: int = 64  # width of both hidden layers of every network
    activation: Literal["relu", "tanh"] = "tanh"  # nonlinearity of every network
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalized advantage estimation
    learning_rate: float = 3e-4  # learning rate of the actor and the critic
    anneal_lr: bool = True  # lower the learning rate linearly to zero at --total-timesteps
    num_steps: int = 512  # steps T of each environment per rollout
    num_minibatches: int = 32  # minibatches per epoch
    update_epochs: int = 10  # epochs over each rollout
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    ent_coef: float = 0.0  # coefficient of the entropy bonus
    vf_coef: float = 0.5  # coefficient of the critic's loss
    max_grad_norm: float = 0.5  # limit on the actor's gradient norm
    clip_critic: bool = False  # apply that limit to the actor and the critic together
    norm_adv: bool = True  # standardize the advantages
    norm_adv_over: Literal["rollout", "minibatch"] = "rollout"  # whose statistics that uses
    norm_obs: bool = True  # standardize observations by their running mean and standard deviation
    norm_reward: bool = True  # divide rewards by the discounted return's running standard deviation
    exp_name: str = SCRIPT.stem  # experiment name, used in the run directory's name
    run_dir: str | None = None  # the run directory. With ggd_td, an existing one is resumed
    eval_every: int = 50_000  # steps between evaluations
    eval_episodes: int = 10  # episodes per evaluation, or 0 for no evaluation
    eval_cutoff: int = 100_000  # step limit of an evaluation episode that has no time limit

    # These flags need the package ggd_td.
    env_wrappers: tuple[str, ...] = ()  # wrap every environment in these, each as module:Class
    time_feature: bool = False  # append the elapsed fraction of the time limit to the observation
    init_from: str | None = None  # start from the agent in this run directory
    eval_envs: int = 10  # copies of the environment that evaluation steps together, at most
    checkpoint_minutes: float = 10.0  # minutes between checkpoints
    async_envs: bool = False  # step each environment in a subprocess
    compile: bool | None = None  # torch.compile the update (default: if the run is long enough)
    cuda_graph: bool = True  # on a GPU, capture the update in a CUDA graph
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "ggd-td"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases team


# The networks, the rollout and the update.
class Normalizer(nn.Module):  # a running mean and variance, saved with the agent
    def __init__(self, *shape: int, enabled: bool, clip_outliers: bool = False) -> None:
        super().__init__()
        self.enabled, self.clip_outliers = enabled, clip_outliers
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.var = nn.Buffer(torch.ones(shape, dtype=torch.float64))
        self.scale = nn.Buffer(torch.ones(shape, dtype=torch.float64))

    def update(self, samples: Any) -> None:  # (B, *shape), by Chan's parallel algorithm
        if not (self.enabled and len(samples)):
            return
        x = torch.as_tensor(samples, dtype=torch.float64, device=self.mean.device)
        if self.clip_outliers and self.count:  # or one outlier would inflate the variance for good
            limit = torch.where(self.var > 0, 5 * self.var.sqrt(), torch.inf)
            x = x.clamp(self.mean - limit, self.mean + limit)
        elif self.clip_outliers:  # no statistics yet: clip to the 5th and 95th percentiles, if they differ
            ordered, rank = x.sort(0).values, math.ceil((len(x) - 1) / 20)
            x = x.clamp(ordered[rank], ordered[-1 - rank]).where(ordered[rank] < ordered[-1 - rank], x)
        var, mean = torch.var_mean(x, 0, correction=0)
        weight = 1 - self.count / (self.count + len(x))  # the batch's fraction of all samples
        self.count.add_(len(x))
        self.var.lerp_(var + (1 - weight) * (mean - self.mean).square(), weight)
        self.mean.lerp_(mean, weight)
        self.scale.copy_(self.var.sqrt() + 1e-6 * self.mean.abs() + 1e-12)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.scale).clamp(-10, 10).to(x.dtype) if self.enabled else x


def build_mlp(args: Args, inputs: int, outputs: int, output_gain: float) -> nn.Sequential:
    width, activation = args.hidden_size, {"relu": nn.ReLU, "tanh": nn.Tanh}[args.activation]
    layers = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, output_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], activation(), layers[1], activation(), layers[2])


class Critic(nn.Module):
    def __init__(self, args: Args, inputs: int, outputs: int) -> None:
        super().__init__()
        self.members = args.num_critics
        self.net = build_mlp(args, inputs, self.members * outputs, output_gain=1.0)

    def forward(self, obs: Tensor) -> Tensor:
        """(B, O) -> (K, outputs, B), from one shared trunk. Output 0 is the value."""
        return self.net(obs).T.contiguous().unflatten(0, (self.members, -1))


class Actor(nn.Module):
    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.net = build_mlp(args, obs_size, action_size, output_gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(action_size))

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """(B, O), (B, A) -> the Gaussian policy's log-probabilities (B,), and its entropy."""
        distance = ((action - self.net(obs)) / self.log_std.exp()).square().sum(-1)
        log_normalizer = self.log_std.sum() + len(self.log_std) / 2 * math.log(2 * math.pi)
        return -0.5 * distance - log_normalizer, log_normalizer + len(self.log_std) / 2

    def act(self, obs: Tensor, explore: bool) -> Tensor:
        mean = self.net(obs)
        return mean + self.log_std.exp() * torch.randn_like(mean) if explore else mean


class Rollout(NamedTuple):  # in the environment's own units
    obs: Tensor  # (T, N, O)
    action: Tensor  # (T, N, A)
    reward: Tensor  # (T, N)
    next_obs: Tensor  # (T, N, O)
    terminated: Tensor  # (T, N)
    done: Tensor  # (T, N), terminated or truncated


def standardize(x: Tensor) -> Tensor:
    return (x - x.mean()) / (x.std() + 1e-8) if x.numel() > 1 else x


class Agent(nn.Module):  # takes raw observations. Its values are in units of reward_scale
    def __init__(self, args: Args, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        obs_size, action_size = map(gym.spaces.flatdim, (observation_space, action_space))
        self.obs_normalizer = Normalizer(obs_size, enabled=args.norm_obs, clip_outliers=True)
        self.obs_normalizer.scale.fill_(torch.inf)  # so the first rollout ignores the raw units
        self.return_normalizer = Normalizer(enabled=args.norm_reward)
        self.actor = Actor(args, obs_size, action_size)
        self.critic = Critic(args, obs_size, outputs=1)
        self.to(self.device)
        adam = torch.optim.Adam(self.parameters(), args.learning_rate, eps=1e-5, fused=True)
        self.optimizers = {"agent": adam}

    def forward(self, obs: Tensor, explore: bool = False) -> Tensor:  # (..., O) -> actions
        return self.actor.act(self.obs_normalizer(obs), explore)

    @torch.inference_mode()
    def act(self, obs: np.ndarray, explore: bool = False) -> np.ndarray:
        obs_tensor = torch.as_tensor(obs, dtype=torch.float32, device=self.device)
        return self(obs_tensor, explore).cpu().numpy()

    @property
    def reward_scale(self) -> Tensor:
        returns = self.return_normalizer
        std = returns.var.sqrt().maximum(returns.mean.abs() / 10).float()  # they may all be equal
        return torch.where((std > 0) & self.args.norm_reward, std, 1.0)

    def predict(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.critic(self.obs_normalizer(obs))  # state values do not depend on the action
        return outputs[:, 0], outputs[:, 1:]  # values (K, B), raw heads (K, H, B)

    @torch.no_grad()
    def estimate_advantages(self, rollout: Rollout) -> list[Tensor]:
        """T * N rows of normalized obs, action, log-probability, advantage and targets (K,)."""
        args, reward = self.args, (rollout.reward / self.reward_scale).float()
        obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
        log_prob, _ = self.actor(self.obs_normalizer(obs), action)  # with the rollout's statistics
        self.obs_normalizer.update(obs)
        obs, next_obs = self.obs_normalizer(obs), self.obs_normalizer(rollout.next_obs.flatten(0, 1))
        value = self.critic(obs)[:, 0].unflatten(1, reward.shape)  # (K, T, N)
        next_value = self.critic(next_obs)[:, 0].unflatten(1, reward.shape)

        # GAE, per member. Only a termination stops the bootstrap, but a truncation cuts the sum too.
        advantage = reward + args.gamma * ~rollout.terminated * next_value - value
        decay = args.gamma * args.gae_lambda * ~rollout.done
        for t in reversed(range(len(reward) - 1)):
            advantage[:, t] += decay[t] * advantage[:, t + 1]
        target = (value + advantage).flatten(1).T

        advantage = advantage.mean(0).flatten()
        if args.norm_adv and args.norm_adv_over == "rollout":
            advantage = standardize(advantage)
        return [obs, action, log_prob, advantage, target]

    def update(self, batch: list[Tensor], diagnose: bool = False) -> dict[str, Tensor]:
        """One gradient step on a minibatch. Returns the metrics to log."""
        obs, action, old_log_prob, advantage, target = batch
        args, scale = self.args, self.reward_scale
        log_prob, entropy = self.actor(obs, action)
        log_ratio = log_prob - old_log_prob
        ratio = log_ratio.exp()
        if args.norm_adv and args.norm_adv_over == "minibatch":
            advantage = standardize(advantage)  # here a rare outcome is shrunk by its own magnitude
        clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()

        outputs = self.critic(obs)
        td_error = target.T - outputs[:, 0]  # (K, B)
        loss, diagnostics = td_error.square().mean(), {"td_error": scale * td_error.detach()}

        self.optimizers["agent"].zero_grad()
        (policy_loss - args.ent_coef * entropy + args.vf_coef * loss).backward()
        clipped_module = self if args.clip_critic else self.actor
        nn.utils.clip_grad_norm_(clipped_module.parameters(), args.max_grad_norm)
        self.optimizers["agent"].step()
        return {
            "losses/value_loss": loss.detach(),
            "losses/policy_loss": policy_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/clipfrac": (ratio != clipped).float().mean(),
            **diagnostics,
        }


def train(args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> Path:
    """Trains or resumes a run. on_evaluation(step, mean_return) can stop it by returning True."""
    with Run(args, make_env, on_evaluation) as run:  # saves on exit
        seed_everything(args.seed)
        agent = Agent(args, run.envs.single_observation_space, run.envs.single_action_space)
        act, update = run.start(agent)  # restores a resumed run, and may compile both
        seed = int(np.random.SeedSequence([args.seed, run.step]).generate_state(1)[0])
        obs, _ = run.envs.reset(seed=seed)  # (N, O)
        seed_everything(seed)  # it depends on the step, so a resumed run does not replay its start
        discounted_return = np.zeros(args.num_envs)

        while run.step < args.total_timesteps and not run.stop_requested:
            remaining = args.total_timesteps - run.step
            lr = args.learning_rate * (remaining / args.total_timesteps if args.anneal_lr else 1)
            for group in agent.optimizers["agent"].param_groups:
                group["lr"] = lr
            run.record({"charts/learning_rate": torch.tensor(lr)})

            transitions, discounted_returns = [], []
            for _ in range(min(args.num_steps, math.ceil(remaining / args.num_envs))):
                # Act.
                action = act(obs, explore=True)
                next_obs, reward, terminated, truncated, info = run.envs.step(action)
                run.record_step(next_obs, info)

                # Store. Where an episode has ended, next_obs is already the next episode's.
                real_next_obs, done = next_obs.copy(), terminated | truncated
                for i in np.flatnonzero(done):
                    real_next_obs[i] = info["final_obs"][i]
                transitions.append((obs, action, reward, real_next_obs, terminated, done))
                discounted_returns.append(args.gamma * discounted_return + reward)
                discounted_return = np.where(done, 0, discounted_returns[-1])
                obs = next_obs

            # Learn. A short last rollout gets fewer minibatches, not smaller ones.
            agent.return_normalizer.update(np.concatenate(discounted_returns))
            arrays = map(np.array, zip(*transitions, strict=True))
            rollout = Rollout(*(torch.as_tensor(x, device=agent.device) for x in arrays))
            columns = agent.estimate_advantages(rollout)
            minibatch_count = math.ceil(args.num_minibatches * len(transitions) / args.num_steps)
            for epoch in range(args.update_epochs):
                order = torch.randperm(len(columns[0]), device=agent.device)
                shuffled = [column[order].tensor_split(minibatch_count) for column in columns]
                for batch in zip(*shuffled, strict=True):
                    run.record(update(list(batch)), snapshot=epoch == 0)  # each sample once

            # Log, evaluate and save.
            if run.step >= run.next_log_step:
                run.write_logs()
            if run.step >= run.next_eval_step:
                run.evaluate()
            if time.monotonic() >= run.next_save_time:
                run.save()
    return run.path


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """Observations and actions are flat. Actions in [-1, 1] span the bounds, and are clipped."""
    env = Run.make_flat_env(args, **args.env_kwargs | kwargs)  # gym.make, then FlattenObservation
    space: Any = env.action_space
    if not isinstance(space, gym.spaces.Box):
        raise ValueError(f"{space} is not a Box: use ppo_discrete_noisy.py or dqn_ggd_biev.py")
    low, high = space.low.astype(float), space.high.astype(float)
    is_bounded = np.maximum(-low, high) < 1e10  # an unbounded action keeps its own units
    origin = np.clip(0, low, high)
    low, high = np.where(is_bounded, low, origin - 1), np.where(is_bounded, high, origin + 1)
    center, half_range = (high + low) / 2, (high - low) / 2

    def rescale_action(action: np.ndarray) -> np.ndarray:
        action = center + half_range * action.reshape(space.shape)
        action = np.minimum(np.maximum(action, space.low), space.high)  # faster than np.clip
        return np.asarray(action if space.dtype.kind == "f" else action.round(), space.dtype)

    return gym.wrappers.TransformAction(env, rescale_action, gym.spaces.Box(-1, 1, (low.size,)))


# The rest logs, evaluates and saves a run if the package ggd_td is not installed.
def evaluate(env: Any, policy: Callable, episodes: int, seed: int, cutoff: int = 100_000) -> Any:
    returns = np.zeros(episodes)
    for episode in range(episodes):
        obs, _ = env.reset(seed=seed if episode == 0 else None)
        for _ in range(cutoff):
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            returns[episode] += reward
            if terminated or truncated:
                break
    return returns


def seed_everything(seed: int) -> None:
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed % 2**32)


def make_flat_env(args: Args, /, **kwargs: Any) -> gym.Env:
    names = ("env_wrappers", "time_feature", "init_from", "async_envs", "compile", "track")
    if unsupported := [name for name in names if getattr(args, name)]:
        raise ValueError(f"--{unsupported[0].replace('_', '-')} needs the package ggd_td")
    env: Any = gym.wrappers.FlattenObservation(gym.make(args.env_id, **copy.deepcopy(kwargs)))
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, np.float32, space)


def load_saved_agent(run_dir: Path, make_env: Callable, args_class: Any, agent_class: Any) -> Any:
    flags = json.loads((run_dir / "args.json").read_bytes())["args"] | {"cuda": False}
    env = make_env(args_class(**flags))
    agent = agent_class(args_class(**flags), env.observation_space, env.action_space)
    agent.load_state_dict(torch.load(run_dir / "agent.pt", "cpu")["agent"])
    return env, agent


class StandaloneRun(ExitStack):
    step, next_log_step, next_save_time, stop_requested = 0, 0, math.inf, False
    make_flat_env, load, parse_args, handle_exit = make_flat_env, load_saved_agent, tyro.cli, nullcontext

    def __init__(self, args: Args, make_env: Callable, on_evaluation: Callable | None) -> None:
        super().__init__()
        self.args, self.on_evaluation, self.eval_env = args, on_evaluation, make_env(args)
        self.next_eval_step = min(args.eval_every, args.total_timesteps)
        envs = gym.vector.SyncVectorEnv([lambda: make_env(args)] * args.num_envs, autoreset_mode="SameStep")
        self.envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        self.path = Path(args.run_dir or f"runs/{args.exp_name}__{args.seed}__{time.time_ns()}")
        self.path.mkdir(parents=True)  # raises if it exists, so no run is overwritten
        flags = vars(args)
        metadata = {"format": 3, "script": SCRIPT.stem, "args": flags}
        (self.path / "args.json").write_text(json.dumps(metadata, indent=2, default=str))
        self.writer = self.enter_context(SummaryWriter(self.path))

    def start(self, agent: Agent, buffer: Any = None) -> tuple[Callable, Callable]:
        self.agent, self.metrics = agent, dict[str, Tensor]()
        self.callback(self.save)
        return agent.act, agent.update

    def record_step(self, next_obs: np.ndarray, info: dict[str, Any]) -> None:
        self.step += len(next_obs)
        for i in np.flatnonzero(info.get("_episode", False)):
            self.writer.add_scalar("charts/episodic_return", info["episode"]["r"][i], self.step)

    def record(self, metrics: dict[str, Tensor], snapshot: bool = True) -> None:
        self.metrics |= metrics

    def write_logs(self) -> None:
        for tag, x in self.metrics.items():
            self.writer.add_scalar(tag, x.mean(), self.step)
        self.next_log_step = self.step + 1_000

    def evaluate(self) -> None:
        args = self.args
        self.next_eval_step = min(self.next_eval_step + args.eval_every, args.total_timesteps)
        self.save()
        if args.eval_episodes:
            mean = evaluate(self.eval_env, self.agent.act, args.eval_episodes, args.seed, args.eval_cutoff).mean()
            self.writer.add_scalar("eval/episodic_return", mean, self.step)
            print(f"{self.path}, step {self.step:,}: evaluation return {mean:.4g}")
            self.stop_requested = bool(self.on_evaluation and self.on_evaluation(self.step, mean))

    def save(self) -> None:
        state = {"format": 3, "step": self.step, "agent": self.agent.state_dict()}
        torch.save(state, self.path / "agent.pt.tmp")
        (self.path / "agent.pt.tmp").replace(self.path / "agent.pt")  # atomic


try:  # adds resuming, signal handling, validation, snapshots, compilation and W&B
    from ggd_td.training import Run
except ModuleNotFoundError:
    Run = StandaloneRun  # type: ignore


def load_agent(run_dir: str | Path, explore: bool = False, **env_kwargs: Any) -> tuple[Any, Callable]:
    """A run's environment, and its policy, which is deterministic unless explore is True."""
    env, agent = Run.load(Path(run_dir), partial(make_env, **env_kwargs), Args, Agent)
    return env, partial(agent.act, explore=explore)


def parse_args(argv: list[str] | None = None) -> Args:
    return Run.parse_args(Args, args=argv, description=__doc__, config=(tyro.conf.DisallowNone,))


def main() -> None:
    with Run.handle_exit():
        train(parse_args())


if __name__ == "__main__" and SCRIPT.suffix:  # in a notebook cell, only define the names
    main()
