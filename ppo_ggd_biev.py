"""PPO whose critic models its TD errors with a generalized Gaussian (Kim et al., arXiv 2408.02295).

    loss = mean over members of [ sum_b r * nll(delta, beta)  +  lambda * sum_b w * delta^2 ]
    r grows with the learned shape beta, so light-tailed samples count for more (risk-averse weighting)
    w shrinks as the members disagree about delta (batch inverse error variance, BIEV)

    python ppo_ggd_biev.py --env-id Hopper-v4

Shapes: B samples, K ensemble members, T rollout steps, N environments, O observation and A action features.
"""

from __future__ import annotations

import copy
import json
import math
import os
import random
import re
import signal
import sys
import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = "ppo_ggd_biev"


@dataclass
class Args:
    env_id: str = "Hopper-v4"
    """a gymnasium id, or my_module:MyEnv-v0 for one in the working directory"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """keyword arguments for the environment"""
    time_feature: bool = False
    """append the elapsed share of the time limit to the observation"""
    seed: int = 1
    """seeds the networks, the environments and all sampling"""
    total_timesteps: int = 1_000_000
    """environment steps to train for"""
    num_envs: int = 4
    """environments stepped together"""

    loss: tyro.conf.OmitArgPrefixes[CriticLoss] = field(default_factory=lambda: CriticLoss())
    num_critics: int = 5
    """value heads K on the critic's trunk"""
    hidden_size: int = 64
    """width of both hidden layers of the actor and of the critic"""
    activation: Literal["relu", "tanh"] = "tanh"
    """nonlinearity of every network"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.95
    """lambda of generalized advantage estimation"""
    learning_rate: float = 3e-4
    """learning rate of the actor and the critic"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero at --total-timesteps"""
    num_steps: int = 512
    """steps T of each environment per rollout"""
    num_minibatches: int = 32
    """minibatches per pass over a rollout"""
    update_epochs: int = 10
    """passes over each rollout"""
    clip_coef: float = 0.2
    """how far the probability ratio may move from 1"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """limit on the gradient norm of the actor and the critic together"""
    norm_adv: bool = True
    """standardise the advantages in each minibatch"""
    norm_obs: bool = True
    """standardise observations by their running mean and variance"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""

    exp_name: str = SCRIPT
    """name of the experiment, used in the run folder's name"""
    run_dir: str | None = None
    """the run folder (default: a new one under runs/); repeat the command with it to continue the run"""
    eval_every: int = 50_000
    """steps between evaluations and TD-error snapshots"""
    eval_episodes: int = 10
    """episodes per evaluation"""
    checkpoint_minutes: float = 10.0
    """minutes between checkpoints"""
    cuda: bool = True
    """use a GPU if there is one"""
    compile: bool = False
    """compile the update, into a CUDA graph on a GPU; needs a C++ compiler, and up to a minute at the start"""
    track: bool = False
    """mirror the logs to Weights & Biases"""
    wandb_project_name: str = "ggd-td"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""


# The critic loss. This block needs only torch and the standard library: copy it whole.

RiskWeighting = Literal["averse", "seeking", "none"]


@dataclass(frozen=True)
class CriticLoss:
    """The critic's loss (Eq. 4), with the paper's baselines and ablations."""

    critic_loss: Literal["ggd", "gaussian", "mse", "mae"] = "ggd"
    """model of the TD error: a learned shape, a learned variance, or a plain squared or absolute error"""
    risk_weighting: RiskWeighting = "averse"
    """weight the GGD term by beta, by 1 / beta, or uniformly"""
    alpha_head: bool = False
    """learn the GGD's scale too, instead of fixing it at 1"""
    exact_nll: bool = False
    """use the GGD's true likelihood instead of the form that the paper trains with"""
    regularizer: Literal["biev", "biv", "none"] = "biev"
    """weight the second term by the members' agreement on the error (biev) or on the value (biv)"""
    reg_loss: Literal["mse", "mae"] = "mse"
    """the error in the second term"""
    reg_lambda: float = 0.1
    """weight of the second term"""
    min_effective_batch: int = 16
    """the second term's weights are flattened until they are worth this many samples"""
    reduction: Literal["paper", "released"] = "paper"
    """sum the terms as Eq. 4 does, or as the authors' released code does"""

    def __call__(self, target: Tensor, value: Tensor, heads: Tensor, gamma: float) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and its detached diagnostics, from targets and values (..., K, B) and raw heads (..., K, H, B).

        Each member needs its own target: with a shared one, the spread of the errors is only that of the values.
        """
        td_error = target.detach() - value
        head = self.read_heads(heads)
        diagnostics = {name: x.detach() for name, x in {"td_error": td_error, **head}.items()}
        released, (members, batch) = self.reduction == "released", td_error.shape[-2:]

        if self.critic_loss == "ggd":
            nll = ggd_nll(td_error, head["beta"], head.get("alpha", 1.0), self.exact_nll)
            if released:  # normalised over members instead of samples, and not detached
                risk = head["beta"] ** RISK_EXPONENT[self.risk_weighting]
                loss = (risk / risk.sum(-2, keepdim=True) * nll).sum(-2).mean()
            else:
                loss = (risk_weights(head["beta"], self.risk_weighting) * nll).sum(-1).mean()
        elif self.critic_loss == "gaussian":
            loss = gaussian_nll(td_error, head["variance"]).mean() * (members / 2 if released else 1)
        else:
            loss = PLAIN_ERROR[self.critic_loss](td_error).mean() * (members if released else 1)

        if self.regularizer != "none":
            biev = self.regularizer == "biev"
            variance = mbbe_variance(td_error.detach()) if biev else gamma**2 * value.detach().var(-2)
            weights = inverse_variance_weights(variance, self.min_effective_batch)  # (..., B)
            regularizer = (weights.unsqueeze(-2) * PLAIN_ERROR[self.reg_loss](td_error)).sum(-1).mean()
            loss = loss + self.reg_lambda * (members / batch if released else 1) * regularizer
            diagnostics["effective_batch"] = weights.square().sum(-1).reciprocal()
        return loss, diagnostics

    @property
    def head_names(self) -> list[str]:
        """The H outputs that each member needs beside its value."""
        ggd = ["beta", "alpha"] if self.alpha_head else ["beta"]
        return {"ggd": ggd, "gaussian": ["variance"], "mse": [], "mae": []}[self.critic_loss]

    def read_heads(self, heads: Tensor) -> dict[str, Tensor]:
        """Raw outputs (..., K, H, B) as positive parameters (..., K, B), by name."""
        head = {name: F.softplus(heads[..., i, :]) + 1e-3 for i, name in enumerate(self.head_names)}
        if self.exact_nll:  # as an exponent, an unbounded beta overflows
            head["beta"] = 0.1 + 3.9 * heads[..., 0, :].sigmoid()
        return head

    def __post_init__(self) -> None:
        if self.critic_loss != "ggd" and (self.alpha_head or self.exact_nll):
            raise ValueError("--alpha-head and --exact-nll need --critic-loss ggd")


RISK_EXPONENT = {"averse": 1, "seeking": -1, "none": 0}
PLAIN_ERROR = {"mse": torch.square, "mae": torch.abs}


def ggd_nll(td_error: Tensor, beta: Tensor, alpha: Tensor | float = 1.0, exact: bool = False) -> Tensor:
    """Negative log-likelihood (..., K, B) less log 2. Unless exact, beta is a factor, not a power (appendix C)."""
    size = td_error.abs() / alpha
    # The floor keeps the power's gradient finite at zero when beta < 1.
    misfit = size.clamp(min=1e-8) ** beta if exact else size * beta
    return misfit - (beta / alpha).log() + beta.reciprocal().lgamma()


def gaussian_nll(td_error: Tensor, variance: Tensor) -> Tensor:
    """Twice the negative log-likelihood (..., K, B), less a constant (Eq. 3)."""
    return td_error.square() / variance + variance.log()


def risk_weights(beta: Tensor, mode: RiskWeighting) -> Tensor:
    """Weights r (..., K, B), which sum to one over the batch."""
    # With a gradient, the head would learn to hide large errors by giving them small weights.
    weights = beta.detach() ** RISK_EXPONENT[mode]
    return weights / weights.sum(-1, keepdim=True)


def mbbe_variance(td_error: Tensor) -> Tensor:
    """Variance (..., B) of the errors (..., K, B) over members, shrunk by their kurtosis (Eq. 9)."""
    k = td_error.shape[-2]
    if k < 4:
        raise ValueError(f"BIEV needs at least 4 members to estimate a kurtosis, not {k}")
    # Subtracting a member first, and rescaling before the fourth power, keeps float32 accurate at any scale.
    offsets = td_error - td_error[..., :1, :]
    squares = (offsets - offsets.mean(-2, keepdim=True)).square()
    second_moment = squares.mean(-2, keepdim=True)
    fourth_moment = (squares / second_moment).square().mean(-2).nan_to_num(3.0)  # 0 / 0 if the members agree
    kurtosis = ((k + 1) * (fourth_moment - 3) + 6) * ((k - 1) / ((k - 2) * (k - 3)))  # excess, bias-corrected
    return second_moment.squeeze(-2) * (k / (k - 1)) / (kurtosis / k + (k + 1) / (k - 1))


def inverse_variance_weights(variance: Tensor, min_effective_batch: float) -> Tensor:
    """Weights w (..., B) proportional to 1 / (variance + xi), with the least xi that reaches the effective batch."""
    batch = variance.shape[-1]
    variance = variance.detach().clamp(1e-6, torch.finfo(variance.dtype).max)
    least, most = variance.aminmax(dim=-1, keepdim=True)
    # With u = least + xi, a weight relative to the largest is sigmoid(log u - log gap), which cannot overflow.
    log_gap, log_least = (variance - least).log(), least.log()
    log_u = most.log() + math.log(batch)  # high enough for an effective batch of B - 1
    stride, ticks = log_u - log_least, torch.arange(1, 49, device=variance.device)
    for _ in range(2):  # lower u as far as it may go, on a coarse grid and then on a fine one
        stride = stride / len(ticks)
        trials = ((log_u - stride * ticks).unsqueeze(-1) - log_gap.unsqueeze(-2)).sigmoid()  # (..., 48, B)
        enough = trials.sum(-1).square() >= min(min_effective_batch, batch - 1) * trials.square().sum(-1)
        log_u = log_u - stride * enough.sum(-1, keepdim=True)
    weights = (log_u.maximum(log_least) - log_gap).sigmoid()
    return weights / weights.sum(-1, keepdim=True)


# The networks, the rollout and the update.

ACTIVATIONS = {"relu": lambda: nn.ReLU(inplace=True), "tanh": lambda: nn.Tanh()}


def mlp(args: Args, linear: Callable[[int, int], nn.Module], inputs: int, outputs: int) -> nn.Sequential:
    width, activation = args.hidden_size, ACTIVATIONS[args.activation]
    layers = linear(inputs, width), activation(), linear(width, width), activation(), linear(width, outputs)
    return nn.Sequential(*layers)


def orthogonal_mlp(args: Args, inputs: int, outputs: int, output_gain: float) -> nn.Sequential:
    net = mlp(args, nn.Linear, inputs, outputs)
    layers = [layer for layer in net if isinstance(layer, nn.Linear)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return net


class Critic(nn.Module):
    """K value heads on one trunk."""

    def __init__(self, args: Args, inputs: int, outputs: int) -> None:
        super().__init__()
        self.members, self.net = args.num_critics, orthogonal_mlp(args, inputs, args.num_critics * outputs, 1.0)

    def forward(self, obs: Tensor) -> Tensor:
        """(B, O) -> (K, outputs, B). Output 0 is the value."""
        return self.net(obs).T.contiguous().unflatten(0, (self.members, -1))


class Actor(nn.Module):
    """A Gaussian policy whose spread does not depend on the state."""

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.net = orthogonal_mlp(args, obs_size, action_size, 0.01)
        self.log_std = nn.Parameter(torch.zeros(action_size))

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """(B, O), (B, A) -> log-probabilities (B,) and the mean entropy."""
        distance = ((action - self.net(obs)) / self.log_std.exp()).square().sum(-1)
        log_volume = self.log_std.sum() + len(self.log_std) / 2 * math.log(2 * math.pi)
        return -0.5 * distance - log_volume, log_volume + len(self.log_std) / 2

    def act(self, obs: Tensor, explore: bool) -> Tensor:
        mean = self.net(obs)
        return mean + self.log_std.exp() * torch.randn_like(mean) if explore else mean


class Normalizer(nn.Module):
    """A running mean and variance that is saved with the agent, and changes only in `observe`."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.moments = RunningMeanStd(shape=shape)

    def observe(self, batch: np.ndarray) -> None:
        self.moments.update(batch.astype(float))

    def forward(self, x: np.ndarray, center: bool = True) -> np.ndarray:
        x = x - self.moments.mean if center else x
        return (x / np.sqrt(self.moments.var + 1e-8)).clip(-10, 10).astype(np.float32)

    def get_extra_state(self) -> dict[str, Tensor]:
        return {name: torch.tensor(x, dtype=torch.float64) for name, x in vars(self.moments).items()}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        vars(self.moments).update({name: x.numpy().copy() for name, x in state.items()})


class Collector:
    """Steps the environments with the agent's policy, and keeps its normalisers up to date."""

    def __init__(self, agent: Agent, envs: gym.vector.VectorEnv, seed: int) -> None:
        self.agent, self.envs = agent, envs
        self.obs, _ = envs.reset(seed=seed)
        self.discounted_return = np.zeros(envs.num_envs)

    def rollout(self, steps: int, on_step: Callable[[dict[str, Any]], None]) -> list[Tensor]:
        """obs, action, reward, next_obs, terminated and ended, each (T, N, ...) and normalised."""
        agent, rows = self.agent, []
        for _ in range(steps):
            agent.obs_normalizer.observe(self.obs)
            obs, action = agent.normalize(self.obs), agent.act(self.obs, explore=True)
            self.obs, reward, terminated, truncated, info = self.envs.step(action)
            on_step(info)
            next_obs, ended = agent.normalize(true_next_obs(self.obs, info)), terminated | truncated
            if agent.args.norm_reward:
                self.discounted_return = agent.args.gamma * self.discounted_return + reward
                agent.return_normalizer.observe(self.discounted_return)
                self.discounted_return[ended] = 0
                reward = agent.return_normalizer(reward, center=False)
            rows.append((obs, action, reward.astype(np.float32), next_obs, terminated, ended))
        return [torch.as_tensor(np.stack(column), device=agent.device) for column in zip(*rows, strict=True)]


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float
) -> Tensor:
    """Each member's own advantages (K, T, N), from its values (K, T, N). The other tensors are (T, N)."""
    # Only a termination stops the bootstrap, but any end of an episode cuts the sum.
    advantage = reward + gamma * ~terminated * next_value - value
    decay = gamma * lam * ~ended
    for t in reversed(range(len(reward) - 1)):
        advantage[:, t] += decay[t] * advantage[:, t + 1]
    return advantage


class Agent(nn.Module):
    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        self.args, self.device = args, torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        obs_size, action_size = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
        self.actor = Actor(args, obs_size, action_size)
        self.critic = Critic(args, obs_size, outputs=1 + len(args.loss.head_names))
        self.obs_normalizer, self.return_normalizer = Normalizer(obs_size), Normalizer()
        self.to(self.device)
        self.learning_rate = torch.zeros((), device=self.device)  # one tensor, so that a compiled update can follow it
        self.optimizers = {"agent": torch.optim.Adam(self.parameters(), args.learning_rate, eps=1e-5, fused=True)}

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        return self.obs_normalizer(obs) if self.args.norm_obs else obs

    @torch.no_grad()
    def act(self, obs: np.ndarray, explore: bool = False) -> np.ndarray:
        """Actions for raw observations (..., O): sampled, or the likeliest."""
        x = torch.as_tensor(self.normalize(obs), dtype=torch.float32, device=self.device)
        return self.actor.act(x, explore).cpu().numpy()

    @torch.no_grad()
    def prepare(self, rollout: list[Tensor]) -> list[Tensor]:
        """A rollout as T * N rows of obs, action, log-probability, advantage and the members' targets (K,)."""
        obs, action, reward, next_obs, terminated, ended = rollout
        obs, action, next_obs = obs.flatten(0, 1), action.flatten(0, 1), next_obs.flatten(0, 1)
        value, next_value = (self.critic(x)[:, 0].unflatten(1, reward.shape) for x in (obs, next_obs))  # (K, T, N)
        advantage = gae(reward, value, next_value, terminated, ended, self.args.gamma, self.args.gae_lambda)
        return [obs, action, self.actor(obs, action)[0], advantage.mean(0).flatten(), (value + advantage).flatten(1).T]

    def update(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """One step on a minibatch. Never waits for the device."""
        obs, action, old_log_prob, advantage, target = batch
        args = self.args

        log_prob, entropy = self.actor(obs, action)
        log_ratio = log_prob - old_log_prob
        ratio = log_ratio.exp()
        if args.norm_adv and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()

        outputs = self.critic(obs)
        critic_loss, diagnostics = args.loss(target.T, outputs[:, 0], outputs[:, 1:], args.gamma)

        loss = policy_loss - args.ent_coef * entropy + args.vf_coef * critic_loss
        descend(self.optimizers["agent"], loss, args.max_grad_norm)
        return {
            "losses/value_loss": critic_loss.detach(),
            "losses/policy_loss": policy_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (ratio.detach() - 1 - log_ratio.detach()).mean(),
            "losses/clipfrac": (ratio != clipped).float().mean(),
            **diagnostics,
        }

    def learn(self, rollout: list[Tensor], learning_rate: float) -> dict[str, Tensor]:
        """Several passes over a rollout. Reports the updates' mean scalars, and each sample's error once."""
        args, rows, reports = self.args, self.prepare(rollout), []
        self.optimizers["agent"].param_groups[0]["lr"] = self.learning_rate.fill_(learning_rate)
        # A short last rollout gets fewer minibatches, not smaller ones.
        minibatches = math.ceil(args.num_minibatches * len(rollout[0]) / args.num_steps)
        for _ in range(args.update_epochs):
            order = torch.randperm(len(rows[0]), device=self.device)
            for batch in zip(*(column[order].tensor_split(minibatches) for column in rows), strict=True):
                reports.append(self.update(list(batch)))
        history = {name: [report[name] for report in reports] for name in reports[0]}
        return {"charts/learning_rate": torch.tensor(learning_rate)} | {
            name: torch.cat(xs[:minibatches], -1) if xs[0].ndim else torch.stack(xs).mean()
            for name, xs in history.items()
        }


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float | None = None) -> None:
    """One optimiser step. Gradients of other weights, such as the critic's in an actor's step, are never computed."""
    if torch.compiler.is_compiling():
        return descend_in_graph(optimizer, loss, max_grad_norm)
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    if max_grad_norm is not None:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
    optimizer.step()


def train(args: Args) -> Path:
    """Train, or continue the run in args.run_dir. Returns the run folder."""
    check(args)
    envs, eval_env = make_vector_env(args), make_env(args)
    torch.manual_seed(args.seed)
    agent = Agent(args, eval_env)
    if args.compile:
        compile_update(agent)

    with closing(envs), eval_env, Run(args, agent, eval_env).open() as run:
        collector = Collector(agent, envs, run.reseed())
        while run.step < args.total_timesteps:
            remaining = args.total_timesteps - run.step
            rollout = collector.rollout(min(args.num_steps, math.ceil(remaining / args.num_envs)), run.count_step)
            annealing = remaining / args.total_timesteps if args.anneal_lr else 1
            run.record(agent.learn(rollout, args.learning_rate * annealing))
            run.end_iteration()
    return run.dir


# Environments.


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """The task, with flat observations and flat actions. [-1, 1] spans an action's bounds, and beyond it is clipped."""
    env = make_flat_env(args, **kwargs)
    space = continuous_actions(env)
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    bounded, center = np.isfinite(high - low), np.clip(0, low, high)  # an unbounded action keeps its own units
    low, high = np.where(bounded, low, center - 1), np.where(bounded, high, center + 1)
    any_box = gym.spaces.Box(-np.inf, np.inf, low.shape)
    return gym.wrappers.TransformAction(env, lambda a: fit_to_box(low + (a + 1) / 2 * (high - low), space), any_box)


def continuous_actions(env: gym.Env) -> gym.spaces.Box:
    if not isinstance(env.action_space, gym.spaces.Box):
        advice = "For discrete ones, use ppo_discrete_noisy.py or dqn_ggd_biev.py"
        sys.exit(f"error: {SCRIPT}.py needs continuous (Box) actions, not {env.action_space}. {advice}")
    return env.action_space


def fit_to_box(action: np.ndarray, space: gym.spaces.Box) -> np.ndarray:
    """A flat action in the shape, bounds and type of the space."""
    action = finite("loss, and so action", action).reshape(space.shape).clip(space.low, space.high)
    return np.asarray(action if space.dtype.kind == "f" else action.round(), space.dtype)


def make_flat_env(args: Args, **kwargs: Any) -> gym.Env:
    """gym.make, with observations as float32 vectors. A non-finite observation or reward raises."""
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    warnings.filterwarnings("ignore", ".*is out of date")  # the paper's tasks are the v4 ones
    try:
        env = gym.make(args.env_id, **args.env_kwargs | kwargs)
        if args.time_feature:
            env = gym.wrappers.TimeAwareObservation(env, normalize_time=True)
        space = env.observation_space
        vector = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(space),))
    except (gym.error.Error, ImportError, NotImplementedError, OSError, TypeError, ValueError) as error:
        sys.exit(f"error: cannot use {args.env_id}: {error}")

    def flatten(obs: Any) -> np.ndarray:
        return finite("observation", np.asarray(gym.spaces.flatten(space, obs), np.float32))

    env = gym.wrappers.TransformObservation(env, flatten, vector)
    return gym.wrappers.TransformReward(env, lambda reward: finite("reward", reward))


def make_vector_env(args: Args) -> gym.vector.VectorEnv:
    # The default autoreset mode puts a made-up transition after every episode.
    makers = [lambda: gym.wrappers.RecordEpisodeStatistics(make_env(args))] * args.num_envs
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


def true_next_obs(obs: np.ndarray, info: dict[str, Any]) -> np.ndarray:
    """(N, O) with each ended episode's last observation in place of the next episode's first."""
    if "final_obs" not in info:
        return obs
    return np.stack([now if last is None else last for now, last in zip(obs, info["final_obs"], strict=True)])


def evaluate(env: gym.Env, policy: Callable[[np.ndarray], Any], episodes: int, seed: int) -> np.ndarray:
    """Undiscounted returns (episodes,). A task with no time limit is cut off at 10,000 steps."""
    returns = np.zeros(episodes)
    limit = (env.spec and env.spec.max_episode_steps) or 10_000
    for episode in range(episodes):
        obs, _ = env.reset(seed=seed if episode == 0 else None)
        for _ in range(limit):
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            returns[episode] += reward
            if terminated or truncated:
                break
    return returns


# Plumbing: compiling, the run folder and the command line.


def compile_update(agent: Any) -> None:
    """Replace agent.update by one graph, for batches as large as its first. Other sizes stay plain."""
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        sys.exit(f"error: --compile: {error}")
    torch._dynamo.config.trace_autograd_ops = True
    mode = "reduce-overhead" if agent.device.type == "cuda" else None
    options: dict[str, Any] = {"fullgraph": True, "dynamic": False, "mode": mode, "isolate_recompiles": True}
    plain = agent.update
    graphs: dict[int, Callable[[list[Tensor]], dict[str, Tensor]]] = {}

    def update(batch: list[Tensor]) -> dict[str, Tensor]:
        if not graphs:
            graphs[len(batch[0])] = torch.compile(plain, **options)
            return plain(batch)  # the first update makes Adam's state, which the graph needs
        torch.compiler.cudagraph_mark_step_begin()
        report = graphs.get(len(batch[0]), plain)([x.contiguous() for x in batch])
        return {name: x.clone() for name, x in report.items()}  # a CUDA graph overwrites its last outputs

    agent.update = update


def descend_in_graph(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float | None) -> None:
    """descend, with clipping and Adam written out: backward() and step() would each split the graph."""
    group = optimizer.param_groups[0]
    gradients, (beta1, beta2) = torch.autograd.grad(loss, group["params"]), group["betas"]
    if max_grad_norm is not None:
        norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
        gradients = tuple(gradient * (max_grad_norm / (norm + 1e-6)).clamp(max=1) for gradient in gradients)
    with torch.no_grad():
        for parameter, gradient in zip(group["params"], gradients, strict=True):
            state = optimizer.state[parameter]
            step = state["step"].add_(1)
            mean = state["exp_avg"].lerp_(gradient, 1 - beta1) / (1 - beta1**step)
            square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2**step)
            parameter -= group["lr"] * mean / (square.sqrt() + group["eps"])


class Run:
    """Logs, evaluates and checkpoints a run, and continues the one that it finds in its folder."""

    LOG_EVERY, SNAPSHOT_SIZE = 1_000, 8_192
    MAY_CHANGE = "total_timesteps|exp_name|run_dir|eval_.*|checkpoint_minutes|cuda|compile|bf16|track|wandb_.*"

    def __init__(self, args: Args, agent: Agent, eval_env: gym.Env, **saved_with_agent: Any) -> None:
        self.args, self.agent, self.eval_env = args, agent, eval_env
        self.parts = {"agent": agent, **saved_with_agent}
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.run_dir or "runs/" + re.sub(r"[^\w.=+-]", "_", name)).expanduser()
        self.step = self.stop_signal = 0
        self.sums: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0])  # total and count since the last log line
        self.recent: list[dict[str, Tensor]] = []

    @contextmanager
    def open(self) -> Iterator[Run]:
        """Claim the folder, restore its checkpoint if it has one, and start logging."""
        args, about = self.args, self.describe()
        with ExitStack() as cleanup:
            if args.track:  # before the writer, which it patches, and before the folder, as it may fail
                cleanup.enter_context(self.track(about["id"])).config.update(about["args"], allow_val_change=True)
            self.dir.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(filelock.FileLock(self.dir / "run.lock", blocking=False))
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda number, _: setattr(self, "stop_signal", number))
                cleanup.callback(signal.signal, number, previous)
            self.restore()
            say(f"{self.dir}: at step {self.step:,} of {args.total_timesteps:,}, on {self.agent.device}")
            if self.step < args.total_timesteps:
                write_atomically(self.dir / "args.json", lambda file: file.write(json.dumps(about, indent=2).encode()))
                self.save()
                while any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
                    time.sleep(0.1)  # TensorBoard orders a folder's logs by the second in which each began
                # Hide what an interrupted run logged after its last checkpoint: those steps are taken again.
                self.writer = cleanup.enter_context(SummaryWriter(str(self.dir), purge_step=self.step + 1))
                for stale in self.dir.glob("td_errors/*.npz"):
                    if stale.stem.isdigit() and int(stale.stem) > self.step:
                        stale.unlink()
                self.bar = tqdm(initial=self.step, total=args.total_timesteps, unit="step", disable=None)
                cleanup.enter_context(self.bar)
            self.has_snapshot = any(self.dir.glob("td_errors/*.npz"))
            self.previous_step, self.first_step, self.started_at = self.step, self.step, time.monotonic()
            torch.set_flush_denormal(True)  # Adam's moments for dead units decay into denormals, which are slow
            cleanup.callback(torch.set_flush_denormal, False)
            try:
                yield self
            except FloatingPointError as error:
                sys.exit(f"error: non-finite {error} by step {self.step + args.num_envs}. The last checkpoint stands")

    def track(self, run_id: str) -> Any:
        import wandb

        args = self.args
        where: dict[str, Any] = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": self.dir.name}
        try:
            return wandb.init(**where, id=run_id, resume="allow", sync_tensorboard=True)
        except wandb.Error as error:
            sys.exit(f"error: {error}")

    def describe(self) -> dict[str, Any]:
        """The contents of args.json. Refuses a folder that holds anything but this same run."""
        now = flags(self.args)
        libraries = [name for name in ("torch", "gymnasium", "mujoco", "numpy") if name in sys.modules]
        versions = {name: sys.modules[name].__version__ for name in libraries}
        about = {"format": 1, "script": SCRIPT, "args": now, "versions": versions, "id": uuid.uuid4().hex}
        found = {path.name for path in self.dir.glob("*")} - {"run.lock", "args.json.tmp"}
        if found:
            whole = "checkpoint.pt" in found or found <= {"args.json", "checkpoint.pt.tmp"}
            require(whole and "args.json" in found, f"{self.dir} holds no run to continue: choose another --run-dir")
            saved = read_about(self.dir)
            changed = [
                f"--{name.replace('_', '-')} was {old}"
                for name, old in saved["args"].items()
                if old != now.get(name) and not re.fullmatch(self.MAY_CHANGE, name)
            ]
            require(not changed, f"cannot continue {self.dir}: {', '.join(changed)}. Undo that, or change --run-dir")
            about["id"] = saved["id"]
        return about

    def restore(self) -> None:
        if (self.dir / "checkpoint.pt").exists():
            state = read_checkpoint(self.dir)
            self.step = state["step"]
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
            for name, optimizer in self.agent.optimizers.items():
                optimizer.load_state_dict(copy.deepcopy(state["optimizers"][name]))  # or it keeps the file mapped

    def save(self) -> None:
        finite("weight", nn.utils.parameters_to_vector(self.agent.parameters()).numpy(force=True))
        state = {"step": self.step, **{name: part.state_dict() for name, part in self.parts.items()}}
        state["optimizers"] = {name: optimizer.state_dict() for name, optimizer in self.agent.optimizers.items()}
        write_atomically(self.dir / "checkpoint.pt", lambda file: torch.save(state, file))
        self.saved_at = time.monotonic()

    def reseed(self) -> int:
        """Seed every generator from the seed and the step, so that a continued run does not replay its start."""
        seed = int(np.random.SeedSequence([self.args.seed, self.step]).generate_state(1)[0])
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(seed)
        return seed

    def count_step(self, info: dict[str, Any]) -> None:
        """Count a step of the vector environment, and log the episodes that it ended."""
        self.step += self.args.num_envs
        self.bar.update(self.args.num_envs)
        for i in np.flatnonzero(info.get("_final_obs", [])):
            episode = info["final_info"]["episode"]
            self.writer.add_scalar("charts/episodic_return", episode["r"][i], self.step)
            self.writer.add_scalar("charts/episodic_length", episode["l"][i], self.step)
            self.bar.set_postfix_str(f"return={episode['r'][i]:.1f}", refresh=False)

    def record(self, report: dict[str, Tensor]) -> None:
        """Keep an update's scalars for the next log line, and its (K, B) samples for the next snapshot."""
        for name, value in report.items():
            if value.ndim == 0:
                self.sums[name] = [self.sums[name][0] + value, self.sums[name][1] + 1]
        self.recent.append({name: value for name, value in report.items() if value.ndim})
        del self.recent[: -math.ceil(self.SNAPSHOT_SIZE / report["td_error"].shape[-1])]

    def end_iteration(self) -> None:
        """Log, evaluate, save or stop, as each falls due."""
        args, finished, stop_signal = self.args, self.step >= self.args.total_timesteps, self.stop_signal
        eval_due = finished or self.step // args.eval_every > self.previous_step // args.eval_every
        snapshot_due = self.recent and (eval_due or not self.has_snapshot)
        save_due = finished or stop_signal or time.monotonic() - self.saved_at >= 60 * args.checkpoint_minutes
        if eval_due or snapshot_due or save_due or self.step // self.LOG_EVERY > self.previous_step // self.LOG_EVERY:
            self.log()
        if snapshot_due:
            write_atomically(self.dir / f"td_errors/{self.step}.npz", lambda file: np.savez(file, **self.samples()))
            self.has_snapshot = True
        if eval_due:
            returns = evaluate(self.eval_env, self.agent.act, args.eval_episodes, args.seed)
            self.writer.add_scalar("eval/episodic_return", returns.mean(), self.step)
            say(f"step {self.step:,}: evaluation return {returns.mean():.1f} +- {returns.std():.1f}")
        if save_due:
            self.writer.flush()
            self.save()
        if stop_signal:
            say(f"Saved at step {self.step:,}. To continue, repeat the command with --run-dir {self.dir}")
            sys.exit(128 + stop_signal)
        self.previous_step = self.step

    def samples(self) -> dict[str, Any]:
        """The latest TD errors and head outputs, each (K, up to SNAPSHOT_SIZE)."""
        joined = {name: torch.cat([batch[name] for batch in self.recent], -1) for name in self.recent[0]}
        return {name: x[:, -self.SNAPSHOT_SIZE :].numpy(force=True) for name, x in joined.items()}

    def log(self) -> None:
        scalars = {name: finite(name, float(total) / count) for name, (total, count) in self.sums.items()}
        self.sums.clear()
        scalars["charts/SPS"] = (self.step - self.first_step) / (time.monotonic() - self.started_at)
        for name, x in (self.samples() if self.recent else {}).items():
            x = x.astype(float)
            if name != "td_error":
                scalars |= {f"{name}_mean": x.mean(), f"{name}_cv": x.std() / x.mean()}
            elif x.std() > 0:
                scalars["td_error_kurtosis"] = np.mean(((x - x.mean()) / x.std()) ** 4) - 3
        for name, value in scalars.items():
            self.writer.add_scalar(name if "/" in name else f"uncertainty/{name}", value, self.step)


def load_agent(run_dir: str | Path, explore: bool = False, **env_kwargs: Any) -> tuple[gym.Env, Callable[..., Any]]:
    """A run's evaluation environment and its policy, which is deterministic unless told to explore."""
    saved = read_about(Path(run_dir))["args"] | {"cuda": False}
    saved["loss"] = CriticLoss(**{name: saved.pop(name) for name in asdict(CriticLoss())})
    args = Args(**saved)
    env = make_env(args, **env_kwargs)
    agent = Agent(args, env)
    agent.load_state_dict(read_checkpoint(Path(run_dir))["agent"])
    return env, lambda obs: agent.act(obs, explore)


def read_about(run_dir: Path) -> dict[str, Any]:
    with suppress(ValueError):
        match json.loads((run_dir / "args.json").read_bytes()):
            case {"format": 1, "script": script} as about:
                require(script == SCRIPT, f"{run_dir} holds a run of {script}.py, not of {SCRIPT}.py")
                return about
    sys.exit(f"error: {run_dir / 'args.json'} is damaged, or does not describe a run in format 1")


def read_checkpoint(run_dir: Path) -> dict[str, Any]:
    """Memory-mapped, so that only the parts in use are read."""
    try:
        return torch.load(run_dir / "checkpoint.pt", map_location="cpu", mmap=True)
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {run_dir / 'checkpoint.pt'}: {error}")


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """A kill or a full disk leaves the old file whole."""
    draft = path.with_name(path.name + ".tmp")
    try:
        path.parent.mkdir(exist_ok=True)
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save hides the OSError behind a RuntimeError
        draft.unlink(missing_ok=True)
        sys.exit(f"error: cannot write {path}: {error.__context__ or error}")


def flags(args: Args) -> dict[str, Any]:
    """Every flag by name, as JSON holds it."""
    values = json.loads(json.dumps(asdict(args), default=str))
    return values.pop("loss", {}) | values


def say(message: str) -> None:
    with tqdm.external_write_mode():
        print(message, flush=True)


def finite(name: str, value: Any) -> Any:
    if not np.isfinite(value).all():
        raise FloatingPointError(name)
    return value


def require(condition: bool, problem: str) -> None:
    if not condition:
        sys.exit(f"error: {problem}")


def check_numbers(args: Args, may_be_zero: str, at_most_one: str) -> None:
    """Every number must be finite and positive. The two patterns name the flags with other limits."""
    for name, value in flags(args).items():
        if type(value) in (int, float):
            zero_ok, most = re.fullmatch(may_be_zero, name), 1 if re.fullmatch(at_most_one, name) else 1e15
            wanted = ("0 or more" if zero_ok else "above 0") + f", and at most {most:g}"
            in_range = 0 < value <= most or (value == 0 and bool(zero_ok))
            require(in_range, f"--{name.replace('_', '-')} must be {wanted}, not {value}")


def check_members(args: Args) -> None:
    least = {"biev": 4, "biv": 2, "none": 1}[args.loss.regularizer]
    require(args.num_critics >= least, f"--regularizer {args.loss.regularizer} needs --num-critics {least} or more")


def check(args: Args) -> None:
    """Refuse flags that cannot work, before anything is made."""
    check_numbers(args, "seed|gamma|gae_lambda|ent_coef|checkpoint_minutes|reg_lambda", at_most_one="gamma|gae_lambda")
    check_members(args)
    require(args.num_minibatches <= args.num_envs * args.num_steps, "--num-minibatches exceeds the steps in a rollout")


def parse_args(argv: list[str] | None = None) -> Args:
    """tyro, taught to read 1e6 as an int and JSON as a dict."""
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec[Any] | None:
        if (kind := info.type_origin or info.type) not in (int, dict):
            return None

        def parse(words: list[str]) -> Any:
            value = json.loads(words[0]) if kind is dict else float(words[0])
            if not (value.is_integer() if kind is int else isinstance(value, dict)):
                raise ValueError(f"{words[0]} is not a {'whole number' if kind is int else 'JSON object'}")
            return kind(value)

        metavar = "INT" if kind is int else "JSON"
        return tyro.constructors.PrimitiveConstructorSpec(1, metavar, parse, lambda _: True, lambda x: [json.dumps(x)])

    return tyro.cli(Args, args=argv, description=__doc__, registry=registry)


def main() -> None:
    try:
        train(parse_args())
    except (OSError, MemoryError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
