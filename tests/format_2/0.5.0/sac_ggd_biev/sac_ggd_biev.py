"""Soft actor-critic with generalized Gaussian TD errors (Kim et al., arXiv 2408.02295).

    loss = mean over members of [ sum_b r * nll(delta, beta)  +  lambda * sum_b w * delta^2 ]
    r grows with the learned shape beta, so light-tailed samples count for more
    w shrinks as the members disagree about delta (batch inverse error variance, BIEV)
    That is the paper's Eq. 4. The default makes three changes to it, marked in CriticLoss.

    python sac_ggd_biev.py --env-id Hopper-v4

Shapes: B samples, K ensemble members, H heads, N environments, O observations, A actions.
"""

from __future__ import annotations

import copy
import io
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import time
import traceback
import uuid
import warnings
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import accumulate, count
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.conf import DisallowNone, OmitArgPrefixes

FILE = Path(globals().get("__file__", "sac_ggd_biev"))  # a notebook's cell has no file
SCRIPT, SOURCE = FILE.stem, FILE.read_bytes() if "__file__" in globals() else None
Switch = DisallowNone[bool | None]  # --flag, --no-flag, or left to the run to decide


@dataclass
class Args:
    env_id: str = "Hopper-v4"  # a gymnasium id, or my_module:MyEnv-v0 in the working directory
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # keyword arguments for the task
    time_feature: bool = False  # append the elapsed share of the time limit to the observation
    seed: int = 1  # seeds the networks, the environments and all sampling
    total_timesteps: int = 1_000_000  # environment steps to train for
    num_envs: int = 5  # environments stepped together

    loss: Annotated[CriticLoss, OmitArgPrefixes, DisallowNone] = field(default_factory=lambda: CriticLoss())
    num_critics: int = 5  # members K in each twin's ensemble
    hidden_size: int = 256  # width of both hidden layers of every network
    activation: Literal["relu", "tanh"] = "relu"  # nonlinearity of every network
    bf16: Switch = None  # the critics' hidden layers in bfloat16 (default: on a CPU that has it)
    gamma: float = 0.995  # discount factor
    tau: float = 0.005  # share of the critics that is mixed into their targets at each update
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 1e-3  # learning rate of the critics and of the entropy coefficient
    ent_coef: float = 1.0  # entropy coefficient: where tuning starts, or its fixed value
    autotune: bool = True  # tune the entropy coefficient towards an entropy of -A
    batch_size: int = 256  # samples B per update
    buffer_size: int = 1_000_000  # transitions kept for replay
    learning_starts: int = 5_000  # steps of random actions before the first update
    gradient_steps: int = 1  # updates per step of the vector environment
    norm_obs: bool = True  # standardise observations by their running mean and spread
    norm_reward: bool = True  # divide rewards by the running mean size of those that are not zero

    exp_name: str = SCRIPT  # name of the experiment, used in the run folder's name
    run_dir: str | None = None  # the run's folder. Name an existing one to continue its run
    init_from: str | None = None  # start from the networks and normalisers in this run folder
    eval_every: int = 10_000  # steps between evaluations and TD-error snapshots
    eval_episodes: int = 10  # episodes per evaluation, or 0 for no evaluation
    eval_cutoff: int = 100_000  # steps at which evaluation cuts an episode that has no time limit
    checkpoint_minutes: float = 10.0  # minutes between checkpoints
    async_envs: bool = False  # step each environment in a process of its own
    cuda: bool = True  # use a GPU if there is one
    cuda_graph: bool = True  # on a GPU, record the update's kernels once, and replay them
    compile: Switch = None  # compile the update (default: if the run is long enough to repay it)
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "ggd-td"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases team


# The flags that may change when a run is continued.
MAY_CHANGE = """total_timesteps exp_name run_dir eval_every eval_episodes eval_cutoff async_envs
checkpoint_minutes cuda cuda_graph compile track wandb_project_name wandb_entity bf16"""

# The flags that a run folder in format 1 may lack, with the values that its run had.
FORMAT_1: dict[str, Any] = {"bf16": False, "norm_obs": False, "norm_reward": False}
FORMAT_1 |= {"loc_head": False}


# The critic loss. This block needs only torch and the standard library: copy it whole.

RiskWeighting = Literal["averse", "seeking", "none"]
RISK_EXPONENT = {"averse": 1, "seeking": -1, "none": 0}
PLAIN_ERROR: dict[str, Callable] = {"mse": torch.square, "mae": torch.abs}
Named = dict[str, Tensor]


@dataclass(frozen=True)
class CriticLoss:
    critic_loss: Literal["ggd", "gaussian", "mse", "mae"] = "ggd"  # the first term's error model
    risk_weighting: RiskWeighting = "averse"  # weight the GGD term by beta, 1 / beta or uniformly
    alpha_head: bool = False  # learn the GGD's scale too
    exact_nll: bool = False  # use the GGD's true likelihood, not the form the paper trains with
    regularizer: Literal["biev", "biv", "none"] = "biev"  # the second term's weights w
    reg_loss: Literal["mse", "mae"] = "mse"  # the error in the second term
    reg_lambda: float | None = None  # weight of the second term (stable: 1, else 0.1)
    min_effective_batch: float | None = None  # for xi; up to 1, a share (stable: none, else 16)
    reduction: Literal["stable", "paper", "released"] = "stable"  # ours, Eq. 4, or the authors' code
    loc_head: bool | None = None  # learn the GGD's location (stable: on, else off)

    def __call__(
        self,
        target: Tensor,  # (..., K, B)
        value: Tensor,  # (..., K, B)
        heads: Tensor,  # (..., K, H, B), raw
        gamma: float,
        diagnose: bool = False,  # also give the diagnostics that are slow
        weights: Tensor | None = None,  # (B,), which multiply both terms, as in prioritised replay
        reward_scale: Tensor | float = 1.0,  # what rewards were divided by. Diagnostics undo it
    ) -> tuple[Tensor, Named]:
        """The loss, and diagnostics."""
        self.check_shapes(target, value, heads, weights)
        td_error = target.detach() - value
        head = self.read_heads(heads)
        w = self.sample_weights(target, value, gamma)

        formulas = {"paper": self.equation_4, "stable": self.stable, "released": self.as_released}
        first, second = formulas[self.reduction](td_error, head, w)
        if weights is not None:
            first, second = weights * first, weights * second

        diagnostics = self.diagnostics(td_error, head, w, reward_scale)
        if diagnose:
            diagnostics["second_term_share"] = gradient_share(second, first, value)
        return (first + second).sum(-1).mean(), diagnostics

    def equation_4(self, td_error: Tensor, head: Named, w: Tensor) -> tuple[Tensor, Tensor]:
        """Both terms (..., K, B), before the sum over samples and the mean over members."""
        r: Tensor | float = 1 / td_error.size(-1)
        if "beta" in head:
            r = risk_weights(head["beta"], self.risk_weighting)
        first = r * self.nll(td_error, head)
        second = PLAIN_ERROR[self.reg_loss](td_error) * w * self.settings["reg_lambda"]
        return first, second

    def stable(self, td_error: Tensor, head: Named, w: Tensor) -> tuple[Tensor, Tensor]:
        """Change 1: s^2 * Eq. 4(delta / s). Every gradient is then in proportion to the rewards."""
        if not head:
            return self.equation_4(td_error, head, w)
        s = self.unit(td_error)
        scaled = {name: divide_gradient(x, s) for name, x in head.items()}
        if "loc" in head:
            scaled["loc"] = (head["loc"] / s).clamp(-1e8, 1e8)  # s can be all but zero
        first, second = self.equation_4(td_error / s, scaled, w)
        return s**2 * first, s**2 * second

    def as_released(self, td_error: Tensor, head: Named, w: Tensor) -> tuple[Tensor, Tensor]:
        """The authors' code sums over the members, and takes the mean over the samples."""
        members, samples = td_error.shape[-2:]
        first = self.nll(td_error, head) / (2 if "variance" in head else 1)
        if "beta" in head:
            r = head["beta"] ** RISK_EXPONENT[self.risk_weighting]  # it keeps its gradient
            first = r / r.sum(-2, keepdim=True) * first
        second = PLAIN_ERROR[self.reg_loss](td_error) * w * self.settings["reg_lambda"]
        return members / samples * first, members / samples * second

    def nll(self, td_error: Tensor, head: Named) -> Tensor:
        if "loc" in head:  # Change 2: value + loc goes to the median, so value can go to the mean.
            td_error = td_error - head["loc"]
        if self.critic_loss == "ggd":
            return ggd_nll(td_error, head["beta"], head.get("alpha", 1.0), self.exact_nll)
        if self.critic_loss == "gaussian":
            return gaussian_nll(td_error, head["variance"])
        return PLAIN_ERROR[self.critic_loss](td_error)

    @torch.no_grad()
    def sample_weights(self, target: Tensor, value: Tensor, gamma: float) -> Tensor:
        """The second term's weights w (..., 1, B), in proportion to 1 / (variance + xi)."""
        if self.regularizer == "none":
            return torch.zeros_like(value[..., :1, :])
        td_error, biev = target - value, self.regularizer == "biev"
        variance = mbbe_variance(td_error) if biev else gamma**2 * value.var(-2)  # (..., B)
        if self.reduction == "stable":
            # Change 3: only a doubtful target may cost a sample its weight. Errors differ most at
            # a termination, whose target is certain, and without those samples the values diverge.
            variance = variance.minimum(mbbe_variance(target) if biev else target.var(-2))
        s = self.unit(td_error)
        variance = variance.unsqueeze(-2) / s**2
        if self.settings["min_effective_batch"] is not None:
            return inverse_variance_weights(variance, self.settings["min_effective_batch"])
        xi = (td_error / s).square().mean((-2, -1), keepdim=True)  # error that no ensemble removes
        w = 1 / (variance + xi.clamp(min=1e-8))
        return w / w.sum(-1, keepdim=True)

    def unit(self, td_error: Tensor) -> Tensor:
        """The unit s (..., 1, 1) in which errors are measured: their mean size, or the paper's 1."""
        if self.reduction != "stable":
            return td_error.new_ones(1, 1)
        return td_error.detach().abs().mean((-2, -1), keepdim=True).clamp(min=1e-8)

    def read_heads(self, heads: Tensor) -> Named:
        raw = dict(zip(self.head_names, heads.unbind(-2), strict=True))
        head = {name: x if name == "loc" else F.softplus(x) + 1e-3 for name, x in raw.items()}
        if self.exact_nll:  # as an exponent, an unbounded beta overflows
            head["beta"] = 0.1 + 3.9 * raw["beta"].sigmoid()
        return head

    @torch.no_grad()
    def diagnostics(self, td_error: Tensor, head: Named, w: Tensor, scale: Tensor | float) -> Named:
        unit = (scale * self.unit(td_error)).expand_as(td_error)
        found = {"td_error": scale * td_error}
        if "beta" in head:
            found |= {"beta": head["beta"].detach(), "alpha": unit * head.get("alpha", 1.0)}
        if "loc" in head:
            found["loc"] = scale * head["loc"]
        if "variance" in head:
            found["variance"] = unit**2 * head["variance"]
        if self.regularizer != "none":
            found["effective_batch"] = 1 / w.square().sum((-2, -1))
        return found

    @property
    def head_names(self) -> list[str]:
        """The H outputs that each member needs beside its value."""
        ggd = ["beta"] + ["alpha"] * self.alpha_head + ["loc"] * self.settings["loc_head"]
        return {"ggd": ggd, "gaussian": ["variance"], "mse": [], "mae": []}[self.critic_loss]

    @property
    def max_grad_norm(self) -> float | None:
        return 10.0 if self.exact_nll else None  # unclipped, that nll overflows Adam's state

    @property
    def settings(self) -> dict[str, Any]:
        """Every field by name. One that is None follows the reduction."""
        usual = {"reg_lambda": 0.1, "min_effective_batch": 16, "loc_head": False}
        if self.reduction == "stable":
            usual = {"reg_lambda": 1.0, "loc_head": self.can_have_loc}
        # Not vars(self), which torch 2.11 cannot compile.
        given = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: usual.get(name) if x is None else x for name, x in given.items()}

    @property
    def can_have_loc(self) -> bool:
        """With no second term, nothing would decide between the value and loc."""
        return self.critic_loss == "ggd" and self.regularizer != "none" and self.reg_lambda != 0

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(CriticLoss, globals()).items():
            if get_origin(kind) is Literal and vars(self)[name] not in get_args(kind):
                raise ValueError(f"{name} must be one of {get_args(kind)}, not {vars(self)[name]!r}")
        if self.critic_loss != "ggd" and (self.alpha_head or self.exact_nll):
            raise ValueError("--alpha-head and --exact-nll need --critic-loss ggd")
        if self.loc_head and not self.can_have_loc:
            raise ValueError("--loc-head needs --critic-loss ggd, and a second term")

    def check_shapes(self, target: Tensor, value: Tensor, heads: Tensor, weights: Any) -> None:
        shape, names = value.shape, self.head_names
        if target.ndim < 2 or target.shape != shape[-target.ndim :]:
            raise ValueError(f"each member needs its own target: {target.shape} is not {shape}")
        if heads.shape != (*shape[:-1], len(names), shape[-1]):
            raise ValueError(f"{heads.shape} does not fit the heads {names} of values {shape}")
        if weights is not None and weights.shape != shape[-1:]:
            raise ValueError(f"each sample needs one weight: {weights.shape} is not {shape[-1:]}")


def ggd_nll(td_error: Tensor, beta: Tensor, alpha: Tensor | float = 1.0, exact: bool = False) -> Tensor:
    """Negative log-likelihood (..., K, B) less log 2. Appendix C makes the power a product."""
    size = td_error.abs() / alpha
    misfit = size.clamp(min=1e-8) ** beta if exact else size * beta  # 0 ** beta has no gradient
    return misfit - (beta / alpha).log() + beta.reciprocal().lgamma()


def gaussian_nll(td_error: Tensor, variance: Tensor) -> Tensor:
    """Twice the negative log-likelihood (..., K, B), less a constant (Eq. 3)."""
    return td_error.square() / variance + variance.log()


def risk_weights(beta: Tensor, mode: RiskWeighting) -> Tensor:
    """Weights r (..., K, B). Detached, or the head would hide large errors behind small weights."""
    weights = beta.detach() ** RISK_EXPONENT[mode]
    return weights / weights.sum(-1, keepdim=True)


def mbbe_variance(td_error: Tensor) -> Tensor:
    """Variance (..., B) of the errors (..., K, B) over members, shrunk by kurtosis (Eq. 9)."""
    k = td_error.shape[-2]
    if k < 4:
        raise ValueError(f"BIEV needs at least 4 members to estimate a kurtosis, not {k}")
    offsets = td_error - td_error[..., :1, :]  # this keeps float32 accurate
    squares = (offsets - offsets.mean(-2, keepdim=True)).square()
    second_moment = squares.mean(-2, keepdim=True)
    fourth_moment = (squares / second_moment).square().mean(-2).nan_to_num(3.0)  # 0 / 0 if equal
    kurtosis = ((k + 1) * fourth_moment - 3 * (k - 1)) * ((k - 1) / ((k - 2) * (k - 3)))  # excess
    sample_variance = second_moment.squeeze(-2) * (k / (k - 1))
    return sample_variance / (kurtosis / k + (k + 1) / (k - 1))


def inverse_variance_weights(variance: Tensor, min_effective_batch: float) -> Tensor:
    """The paper's w (..., B), which sum to one. They are found in float64, where none overflows."""
    dtype, variance = variance.dtype, variance.detach().double().clamp(1e-6, 1e100)
    batch = variance.shape[-1]
    goal = min_effective_batch * batch if min_effective_batch <= 1 else min_effective_batch
    xi = find_xi(variance, goal=min(goal, batch - 1))
    weights = 1 / (variance + xi)
    return (weights / weights.sum(-1, keepdim=True)).to(dtype)


def find_xi(variance: Tensor, goal: float) -> Tensor:
    """The least xi (..., 1) at which the effective batch, sum(w)^2 / sum(w^2), reaches the goal."""
    least, most = variance.aminmax(dim=-1, keepdim=True)
    gaps = (variance - least).unsqueeze(-2)
    floor = most * variance.shape[-1]  # this is least + xi, and starts high enough for any goal
    ratio, ticks = least / floor, torch.arange(1, 49, device=variance.device)
    for _ in range(2):  # a coarse log grid down to xi = 0, then a fine one within its next step
        ratio = ratio ** (1 / len(ticks))
        lower_floors = floor * ratio**ticks  # (..., 48)
        w = (gaps + lower_floors.unsqueeze(-1)).reciprocal()  # (..., 48, B)
        enough = w.sum(-1).square() >= goal * w.square().sum(-1)
        floor = floor * ratio ** enough.sum(-1, keepdim=True)
    return (floor - least).clamp(min=0)


def divide_gradient(x: Tensor, divisor: Tensor) -> Tensor:
    """Equal to x, but the gradient that flows back through it is divided."""
    return x.detach() + (x - x.detach()) / divisor


def gradient_share(term: Tensor, other: Tensor, value: Tensor) -> Tensor:
    """The term's share of the pull that the two have on the values."""
    slopes = [torch.autograd.grad(x.sum(), value, retain_graph=True)[0] for x in (term, other)]
    pull, other_pull = (slope.abs().sum() for slope in slopes)
    return pull / (pull + other_pull + 1e-30)


# The networks, the replay buffer and the update.

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


class Normalizer(nn.Module):
    """A running mean and variance, which are saved with the agent."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, *shape: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))

    def update(self, samples: Any) -> None:
        """Takes in (N, *shape) by Welford's method."""
        if self.enabled and len(samples):
            mean, var, count = self.mean, self.var, self.count.add_(len(samples))
            x = torch.as_tensor(samples, dtype=mean.dtype, device=mean.device)
            from_old_mean = x - mean
            mean.addcdiv_(from_old_mean.sum(0), count)  # mean += sum / count
            squares = (from_old_mean * (x - mean)).sum(0)
            var.addcdiv_(squares.sub_(var, alpha=len(samples)), count)

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        standardized = (x - self.mean) / (self.var + 1e-8).sqrt()
        return standardized.clamp(-10, 10).to(x.dtype)  # a feature may be constant, and then move


class EnsembleLinear(nn.Module):
    """Independent linear layers as one product: (members, B, inputs) -> (members, B, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear; torch's initialisers miscount stacked weights
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, outputs, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x.mT.expand(len(self.weight), -1, -1)).mT


def mlp(args: Args, linear: Callable, inputs: int, outputs: int) -> nn.Sequential:
    width, activation = args.hidden_size, ACTIVATIONS[args.activation]
    hidden = [linear(inputs, width), activation(), linear(width, width), activation()]
    return nn.Sequential(*hidden, linear(width, outputs))


class Critic(nn.Module):
    """Twin ensembles of K Q-networks."""

    def __init__(self, args: Args, inputs: int, outputs: int, bf16: bool) -> None:
        super().__init__()
        self.net = mlp(args, partial(EnsembleLinear, 2 * args.num_critics), inputs, outputs)
        self.bf16 = bf16

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """(B, O), (B, A) -> (2, K, outputs, B). Output 0 is the value."""
        with torch.autocast(obs.device.type, torch.bfloat16, enabled=self.bf16):
            features = self.net[:-1](torch.cat([obs, action], -1))  # (2K, B, width)
        # bfloat16 would round a value of 300 to the nearest 2, which is more than most TD errors.
        return self.net[-1](features.to(obs.dtype)).mT.unflatten(0, (2, -1))


def cpu_has_bf16() -> bool:
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # absent from old torch
    return any(present for name, present in features.items() if name.endswith("bf16"))


class Actor(nn.Module):
    """A Gaussian policy squashed into [-1, 1]."""

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.net = mlp(args, nn.Linear, obs_size, 2 * action_size)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """(B, O) -> sampled actions (B, A) and their log-probabilities (B,)."""
        mean, log_std = self.net(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-20, 2), torch.randn_like(mean)
        unsquashed = mean + log_std.exp() * noise
        log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # log(1 - tanh^2)
        return unsquashed.tanh(), (log_density - log_slope).sum(-1)


class Batch(NamedTuple):
    """Transitions in the task's own units."""

    obs: Tensor  # (B, O)
    action: Tensor  # (B, A)
    reward: Tensor  # (B, 1)
    next_obs: Tensor  # (B, O)
    terminated: Tensor  # (B, 1)


class ReplayBuffer:
    """The latest transitions, as float32 rows with the columns of a Batch."""

    def __init__(self, args: Args, agent: Agent) -> None:
        self.widths = [agent.obs_size, agent.action_size, 1, agent.obs_size, 1]
        self.device, self.added = agent.device, 0
        capacity = min(args.buffer_size, args.total_timesteps + args.num_envs)
        with refusing("lower --buffer-size, or give features in place of images", MemoryError):
            self.rows = np.zeros((capacity, sum(self.widths)), np.float32)

    def add(self, *transitions: np.ndarray) -> None:
        rows = np.column_stack(transitions)  # one per environment
        self.rows[(self.added + np.arange(len(rows))) % len(self.rows)] = rows
        self.added += len(rows)

    def sample(self, batch_size: int) -> Batch:
        picked = torch.randint(min(self.added, len(self.rows)), (batch_size,)).numpy()
        return Batch(*torch.from_numpy(self.rows[picked]).to(self.device).split(self.widths, -1))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": torch.from_numpy(self.rows[: self.added]), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["rows"]) > len(self.rows):
            self.rows = np.zeros(state["rows"].shape, np.float32)
        self.rows[: state["added"]], self.added = state["rows"].numpy(), state["added"]


class Agent(nn.Module):
    """From raw observations to actions. Its values are in units of reward_scale."""

    def __init__(self, args: Args, observations: gym.Space, actions: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.bf16 = self.device.type == "cpu" and cpu_has_bf16() if args.bf16 is None else args.bf16
        self.obs_size, self.action_size = map(gym.spaces.flatdim, (observations, actions))
        self.obs_normalizer = Normalizer(self.obs_size, enabled=args.norm_obs)
        self.reward_normalizer = Normalizer(enabled=args.norm_reward)
        outputs = 1 + len(args.loss.head_names)
        self.actor = Actor(args, self.obs_size, self.action_size)
        self.critic = Critic(args, self.obs_size + self.action_size, outputs, self.bf16)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_ent_coef = nn.Parameter(torch.tensor(float(args.ent_coef)).log())
        self.to(self.device)
        self.optimizers = {
            "critic": torch.optim.Adam(self.critic.parameters(), args.q_lr, fused=True),
            "actor": torch.optim.Adam(self.actor.parameters(), args.policy_lr, fused=True),
            "entropy": torch.optim.Adam([self.log_ent_coef], args.q_lr, fused=True),
        }

    def forward(self, obs: Tensor, explore: bool = False) -> Tensor:
        """(..., O) -> (..., A): sampled, or the likeliest."""
        obs = self.obs_normalizer(obs)
        if explore:
            return self.actor(obs)[0]
        return self.actor.net(obs)[..., : self.action_size].tanh()

    @torch.inference_mode()
    def act(self, obs: np.ndarray, explore: bool = False) -> np.ndarray:
        x = torch.as_tensor(obs, dtype=torch.float32, device=self.device)
        return self(x, explore).cpu().numpy()

    def observe(self, obs: np.ndarray, reward: np.ndarray) -> None:
        """Updates the normalisers. Zeros are left out, or a sparse reward would be blown up."""
        self.obs_normalizer.update(obs)
        self.reward_normalizer.update(np.abs(reward[reward != 0]))

    @property
    def reward_scale(self) -> Tensor:
        size = self.reward_normalizer.mean.float()
        return torch.where((size > 0) & self.args.norm_reward, size, 1.0)

    def predict(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """(B, O), (B, A) -> values (2, K, B), and any further outputs (2, K, outputs - 1, B)."""
        outputs = self.critic(self.obs_normalizer(obs), action)
        return outputs[:, :, 0], outputs[:, :, 1:]

    @property
    def ent_coef(self) -> Tensor:
        tuned = self.log_ent_coef.detach().exp()
        return tuned if self.args.autotune else torch.full_like(tuned, self.args.ent_coef)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """(K, B). A member bootstraps from the smaller of its own twins."""
        next_obs = self.obs_normalizer(batch.next_obs)
        next_action, log_prob = self.actor(next_obs)
        next_q = self.target_critic(next_obs, next_action)[:, :, 0].amin(0)
        next_value = next_q - self.ent_coef * log_prob
        reward = batch.reward.T / self.reward_scale
        return reward + self.args.gamma * (1 - batch.terminated.T) * next_value

    def update(self, batch: Batch, diagnose: bool = False) -> dict[str, Tensor]:
        """One step for each optimiser. Gives what to log. Now and then, diagnose asks for more."""
        args, ent_coef, scale = self.args, self.ent_coef, self.reward_scale

        target = self.td_target(batch)
        value, heads = self.predict(batch.obs, batch.action)
        loss, diagnostics = args.loss(target, value, heads, args.gamma, diagnose, reward_scale=scale)
        descend(self.optimizers["critic"], loss, args.loss.max_grad_norm)

        new_action, log_prob = self.actor(self.obs_normalizer(batch.obs))
        new_value, _ = self.predict(batch.obs, new_action)
        smaller_mean = new_value.mean(1).amin(0)  # over members, then over twins
        actor_loss = (ent_coef * log_prob - smaller_mean).mean()
        descend(self.optimizers["actor"], actor_loss)
        if args.autotune:
            entropy, target_entropy = -log_prob.detach().mean(), -self.action_size
            descend(self.optimizers["entropy"], self.log_ent_coef * (entropy - target_entropy))

        for old, new in zip(self.target_critic.parameters(), self.critic.parameters(), strict=True):
            old.lerp_(new.detach(), args.tau)
        first_twins = {name: x[0] if x.ndim else x for name, x in diagnostics.items()}
        return {
            "losses/qf_loss": loss.detach(),
            "losses/qf1_values": scale * value[0].detach().mean(),
            "losses/actor_loss": actor_loss.detach(),
            "losses/alpha": ent_coef,  # CleanRL's tag for the entropy coefficient
            **first_twins,
        }


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
    """One step. No gradient is computed for weights that are not this optimiser's."""
    weights = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    if max_norm:
        nn.utils.clip_grad_norm_(weights, max_norm)
    optimizer.step()


def train(args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> Path:
    """Trains, or continues args.run_dir. on_evaluation(step, mean_return) can stop it with True."""
    check(args)
    with ExitStack() as cleanup:  # on the way out, it saves the run and closes what was opened
        envs, eval_env = open_envs(args, cleanup)
        seed_everything(args.seed)
        agent = Agent(args, envs.single_observation_space, envs.single_action_space)
        buffer = ReplayBuffer(args, agent)
        run = Run(args, agent, cleanup, on_evaluation, buffer=buffer)  # restores a saved run
        if run.evaluated_at >= args.total_timesteps:
            tqdm.write(f"{run.path}: finished at step {run.step:,}")
            return run.path
        precision = f"with the critics in {'bfloat16' if agent.bf16 else 'float32'}"
        update = make_update(run, args.gradient_steps / args.num_envs, args.batch_size, precision)
        if args.bf16 and agent.device.type == "cpu" and not cpu_has_bf16():
            tqdm.write("torch finds no bfloat16 instructions here, so --bf16 may slow the run down")
        logs, seed = run.begin()
        obs, _ = envs.reset(seed=seed)  # (N, O)
        seed_everything(seed)

        while run.step < args.total_timesteps and not run.stop_requested:
            # Act.
            if run.step < args.learning_starts and not args.init_from:
                action = torch.empty(args.num_envs, agent.action_size).uniform_(-1, 1).numpy()
            else:
                action = agent.act(obs, explore=True)
            next_obs, reward, terminated, truncated, info = envs.step(action)
            run.count_steps(next_obs)

            # Store. Where an episode has ended, next_obs is already the next one's.
            real_next_obs = next_obs.copy()
            for i in np.flatnonzero(terminated | truncated):
                real_next_obs[i] = info["final_obs"][i]
                logs.write_episode(info["final_info"]["numbers"][i], run.step)
            buffer.add(obs, action, reward, real_next_obs, terminated)  # a time limit bootstraps
            agent.observe(obs, reward)
            obs = next_obs

            # Learn.
            if run.step >= args.learning_starts:
                for _ in range(args.gradient_steps):
                    logs.record(update(buffer.sample(args.batch_size)))

            # Log, evaluate and save.
            if logs.are_due(run.step):
                logs.write(run.step)
            if run.step // args.eval_every > run.evaluated_at // args.eval_every:
                run.evaluate(eval_env)
            if time.monotonic() - run.saved_at >= 60 * args.checkpoint_minutes:
                run.save()

        if run.evaluated_at < args.total_timesteps <= run.step:
            run.evaluate(eval_env)
    return run.path


def check(args: Args) -> None:
    check_range(args, 1, "total_timesteps eval_every eval_cutoff")
    check_range(args, 1, "num_envs num_critics", most=1_024)
    check_range(args, 1, "hidden_size", most=8_192)
    check_range(args, 0, "eval_episodes", most=1e6)
    check_range(args, 1, "batch_size gradient_steps", most=1e5)
    check_range(args, 0, "seed ent_coef learning_starts checkpoint_minutes")
    check_range(args, 0, "gamma", most=1)
    check_range(args, 1e-30, "tau policy_lr q_lr", most=1)
    check_range(args, 0, "reg_lambda min_effective_batch")
    name = args.loss.regularizer
    least = {"biev": 4, "biv": 2, "none": 1}[name]
    require(args.num_critics >= least, f"--regularizer {name} needs --num-critics {least} or more")
    require(args.ent_coef > 0 or not args.autotune, "--ent-coef 0 needs --no-autotune")
    require(args.buffer_size >= args.batch_size, "--buffer-size must be at least --batch-size")
    require(args.learning_starts <= args.total_timesteps, "--learning-starts is past the last step")


# The harness: environments, the run folder, logs and the command line.
# A change to the algorithm above needs none below.

FORMAT, LOG_EVERY, DIAGNOSE_EVERY, SNAPSHOT_SIZE = 2, 1_000, 250, 8_192
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
STOP_SIGNALS: list[int] = []


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """The task, with flat actions. [-1, 1] spans an action's bounds, and beyond it is clipped."""
    env = make_flat_env(args, **kwargs)
    space: Any = env.action_space
    advice = "For discrete ones, use ppo_discrete_noisy.py or dqn_ggd_biev.py"
    require(isinstance(space, gym.spaces.Box), f"actions must be a Box, not {space}. {advice}")
    low, high = space.low.astype(float), space.high.astype(float)
    bounded = np.maximum(-low, high) < 1e10  # a larger bound stands for none
    require(bounded.all(), f"SAC needs finite action bounds, not {space}. PPO does not")
    middle, half_range = (high + low) / 2, (high - low) / 2

    def to_task(action: np.ndarray) -> np.ndarray:
        action = middle + half_range * finite("loss, and so action", action).reshape(space.shape)
        action = np.minimum(np.maximum(action, space.low), space.high)  # faster than clip
        return np.asarray(action if space.dtype.kind == "f" else action.round(), space.dtype)

    return gym.wrappers.TransformAction(env, to_task, gym.spaces.Box(-1, 1, (low.size,)))


def make_flat_env(args: Args, **kwargs: Any) -> gym.Env:
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    warnings.filterwarnings("ignore", ".*is out of date")  # the paper's tasks are the v4 ones
    try:
        with own_randomness(args.seed):
            env = gym.make(args.env_id, **args.env_kwargs | kwargs)
        if args.time_feature:
            env = gym.wrappers.TimeAwareObservation(env, normalize_time=True)
    except Exception as error:
        if came_from_the_task(error):
            raise
        raise Refusal(f"cannot use {args.env_id}: {error}") from error
    with refusing(f"cannot flatten the observations {env.observation_space}", Exception):
        return FlatTask(env)


def came_from_the_task(error: BaseException | None) -> bool:
    """Whether the user's own code, called by gymnasium, raised it. Then it needs its traceback."""
    if error is None:
        return False
    modules = [x.f_globals.get("__name__", "") for x, _ in traceback.walk_tb(error.__traceback__)]
    packages = [name.partition(".")[0] for name in modules]
    called = packages[packages.index("gymnasium") :] if "gymnasium" in packages else []
    known = {"gymnasium", "mujoco", "ggd_td", *sys.stdlib_module_names}
    return bool(set(called) - known) or came_from_the_task(error.__context__)


class FlatTask(gym.Wrapper):
    """Gives float32 vectors as observations, and floats as rewards. Its seed reaches the spaces."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.flatten = partial(gym.spaces.flatten, env.observation_space)
        size = gym.spaces.flatdim(env.observation_space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        for name in ("observation_space", "action_space"):  # copies of a task may share theirs
            vars(env.unwrapped)[name] = copy.deepcopy(getattr(env.unwrapped, name))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:  # offset, or the spaces would repeat the task's own draws
            self.unwrapped.observation_space.seed(seed + 2**32)
            self.unwrapped.action_space.seed(seed + 2**33)
        obs, info = self.env.reset(seed=seed, options=options)
        return finite("observation", np.array(self.flatten(obs), np.float32)), info

    def step(self, action: Any) -> Any:
        obs, any_reward, *rest = self.env.step(action)
        obs, reward = np.array(self.flatten(obs), np.float32), np.asarray(any_reward, float)
        require(reward.size == 1, "the task's reward must be one number, not several")
        return finite("observation", obs), finite("reward", reward).item(), *rest


def numbers_in(info: dict[Any, Any]) -> dict[str, float]:
    found: Any = {name: x for name, x in info.items() if isinstance(x, Real | np.bool_)}
    return {name: float(x) for name, x in found.items() if isinstance(name, str) and abs(x) < 1e38}


class Episodes(gym.Wrapper):
    """Replaces info, which a vector environment may fail to batch, by each episode's numbers."""

    in_worker = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            seed_everything(seed)  # a subprocess has global generators of its own
        self.totals: dict[str, Any] = {"episodic_return": 0.0, "episodic_length": 0}
        return self.call(self.env.reset, seed=seed, options=options)[0], {}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.call(self.env.step, action)
        self.totals["episodic_return"] += reward
        self.totals["episodic_length"] += 1
        if not (terminated or truncated):
            return obs, reward, terminated, truncated, {}
        numbers = numbers_in(info) | self.totals
        return obs, reward, terminated, truncated, {"numbers": list(numbers.items())}

    def call(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if self.in_worker and type(error).__module__ != "builtins":
                # If its class could not be sent to the parent, that would wait for ever.
                raise ChildProcessError(str(error)) from error
            raise


def open_envs(args: Args, cleanup: ExitStack) -> tuple[gym.vector.VectorEnv, gym.Env | None]:
    """The environments for training, and one more for evaluation."""
    parent, catches_signals = os.getpid(), signal.getsignal(signal.SIGTERM) is stop_soon

    def make(seed: int) -> gym.Env:
        env = Episodes(make_env(replace(args, seed=seed)))
        env.in_worker = os.getpid() != parent
        if env.in_worker and catches_signals:
            catch_signals()  # so that it lives until the parent has saved
        refuse_own_normalizers(env)
        return env

    kind = gym.vector.AsyncVectorEnv if args.async_envs else gym.vector.SyncVectorEnv
    makers = [partial(make, args.seed + i) for i in range(args.num_envs)]
    envs = kind(makers, autoreset_mode="SameStep")  # the default mode makes up transitions
    cleanup.callback(envs.close, timeout=5)
    with refusing("evaluation needs a second copy, unless --eval-episodes is 0", Exception):
        return envs, cleanup.enter_context(make_env(args)) if args.eval_episodes else None


def refuse_own_normalizers(env: gym.Env) -> None:
    while isinstance(env, gym.Wrapper):
        problem = "would have other statistics in evaluation. Use --norm-obs and --norm-reward"
        require(not vars(env).get("_update_running_mean"), f"{env.class_name()} {problem}")
        env = env.env


def evaluate(
    env: gym.Env,
    policy: Callable,
    episodes: int,
    seed: int,
    cutoff: int = Args.eval_cutoff,
    on_last_info: Callable = lambda info: None,
) -> np.ndarray:
    returns = np.zeros(episodes)
    limit = (env.spec and env.spec.max_episode_steps) or cutoff
    with own_randomness(seed):
        for episode in range(episodes):
            obs, _ = env.reset(seed=seed if episode == 0 else None)
            for _ in range(limit):
                obs, reward, terminated, truncated, info = env.step(policy(obs))
                returns[episode] += reward
                if terminated or truncated:
                    break
            else:
                tqdm.write(f"An evaluation episode was cut off at {limit:,} steps (--eval-cutoff)")
            on_last_info(info)
    return returns


def seed_everything(seed: int) -> None:
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed % 2**32)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seeds the global generators, which a task may use, and then puts them back as they were."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as undo, torch.random.fork_rng(gpus):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        seed_everything(seed)
        yield


def make_update(run: Run, updates_per_step: float, batch_size: float, *remarks: str) -> Callable:
    """agent.update, made faster if ggd_td is installed. Prints the run's first line."""
    args, agent, calls = run.args, run.agent, count()
    line = [f"{run.path}: at step {run.step:,} of {args.total_timesteps:,}", f"on {agent.device}"]
    line += [*remarks, f"{updates_per_step:.3g} updates per environment step"]
    try:
        from ggd_td.fast import FastUpdate
    except ImportError:
        require(not args.compile, "--compile needs the package ggd-td to be installed")
        tqdm.write(", ".join(line) + ". Installing ggd-td would compile them, for more speed")
        fast: Callable = agent.update
    else:
        tqdm.write(", ".join(line))
        updates = updates_per_step * (args.total_timesteps - run.step)
        fast = run.cleanup.enter_context(FastUpdate(agent, updates, batch_size, Refusal))

    def update(batch: Any) -> dict[str, Tensor]:
        return fast(batch) if next(calls) % DIAGNOSE_EVERY else agent.update(batch, diagnose=True)

    return update


class Run:
    """A run's folder and its step. Refuses a folder that holds anything but this run."""

    def __init__(self, args: Args, agent: Agent, cleanup: ExitStack, callback: Any, **parts: Any):
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.path = Path(args.run_dir or "runs/" + re.sub(r"[^\w.=+-]", "_", name)).expanduser()
        self.args, self.agent, self.cleanup, self.callback = args, agent, cleanup, callback
        self.parts = parts  # saved with the agent
        self.id, self.step, self.evaluated_at = uuid.uuid4().hex, 0, 0
        self.best_return, self.stopped_by_callback = -math.inf, False
        self.probes: deque[np.ndarray] = deque(maxlen=64)  # recent observations
        self.lock = FileLock(self.path / "run.lock", blocking=False, fallback_to_soft=False)

        found = {file.name for file in self.path.glob("*")} - {"run.lock", "args.json.tmp"}
        if found:
            self.refuse_another_run(found)
            self.claim()
        if "checkpoint.pt" in found:
            self.restore()
        elif args.init_from:
            load_checkpoint(Path(args.init_from).expanduser(), agent)

    def refuse_another_run(self, files: set[str]) -> None:
        just_begun = files - {"checkpoint.pt.tmp"} == {"args.json"}
        is_a_run = just_begun or files >= {"args.json", "checkpoint.pt"}
        require(is_a_run, f"{self.path} holds no run to continue: choose another --run-dir")
        about, saved = read_run(self.path)
        require(about["script"] == SCRIPT, f"{self.path} holds a run of {about['script']}.py")
        old, new = flags(saved), flags(self.args)
        changed = [name for name in old if old[name] != new[name] and name not in MAY_CHANGE.split()]
        changes = ", ".join(f"--{name.replace('_', '-')} was {old[name]}" for name in changed)
        require(not changed, f"cannot continue {self.path}: {changes}")
        self.id = about["id"]

    def claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.cleanup.enter_context(self.lock)
        except OSError as error:
            require(not isinstance(error, Timeout), f"another process is training in {self.path}")
            tqdm.write(f"{self.path} cannot be locked, so take care not to start it twice: {error}")

    def restore(self) -> None:
        file = self.path / "checkpoint.pt"
        with refusing(f"{file} is damaged", zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            require(not archive.testzip(), f"{file} is damaged: a checksum is wrong")
        state = load_checkpoint(self.path, self.agent)
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        for name, optimizer in self.agent.optimizers.items():  # copied, or it keeps the file mapped
            optimizer.load_state_dict(copy.deepcopy(state["optimizers"][name]))
        self.probes.extend(state.get("probes", torch.empty(0)).numpy().copy())
        self.step, self.evaluated_at = state["step"], state.get("evaluated_at", state["step"])
        if (self.path / "best.pt").exists():
            self.best_return = read_saved(self.path / "best.pt")["mean_return"]

    def begin(self) -> tuple[Logs, int]:
        """Writes the folder. Gives the logs, and a seed with which a continued run is no replay."""
        if self.args.track:  # before the folder, as it may fail, and the writer, which it patches
            track(self)
        self.claim()
        libraries = sorted({"torch", "gymnasium", "mujoco", "numpy"} & set(sys.modules))
        versions = {name: sys.modules[name].__version__ for name in libraries}
        about = {"format": FORMAT, "script": SCRIPT, "args": flags(self.args), "versions": versions}
        with replacing(self.path / "args.json") as file:
            file.write(json.dumps(about | {"id": self.id}, indent=2).encode())
        self.write_checkpoint()
        if SOURCE:
            since = f".from-step-{self.step}" if self.step else ""
            (self.path / f"{SCRIPT}{since}.py").write_bytes(SOURCE)
        self.logs = Logs(self.path, self.step, self.args.total_timesteps, self.cleanup)
        self.cleanup.push(self.save_at_exit)
        seed = np.random.SeedSequence([self.args.seed, self.step]).generate_state(1)[0]
        return self.logs, int(seed)

    def count_steps(self, obs: np.ndarray) -> None:
        self.step += len(obs)
        self.logs.bar.update(len(obs))
        self.probes.append(obs[0])

    @property
    def stop_requested(self) -> bool:
        return bool(STOP_SIGNALS) or self.stopped_by_callback

    def evaluate(self, env: gym.Env | None) -> None:
        """Also writes a snapshot of TD errors, and keeps the agent if it is the best so far."""
        self.logs.write(self.step, snapshot=True)
        if env is None:
            self.evaluated_at = self.step
            return
        args, numbers = self.args, defaultdict(list)

        def keep(info: dict[Any, Any]) -> None:
            for name, x in numbers_in(info).items():
                numbers[name].append(x)

        returns = evaluate(env, self.agent.act, args.eval_episodes, args.seed, args.eval_cutoff, keep)
        self.evaluated_at, mean = self.step, float(returns.mean())
        tags = {f"eval/{name}": np.mean(x) for name, x in numbers.items()}
        self.logs.add_scalars(tags | {"eval/episodic_return": mean}, self.step)
        tqdm.write(f"step {self.step:,}: evaluation return {mean:.1f} +- {returns.std():.1f}")
        if mean >= self.best_return:
            self.write_agent("best.pt", mean_return=mean)
            self.best_return = mean
        self.stopped_by_callback = bool(self.callback and self.callback(self.step, mean))

    def save(self) -> None:
        self.logs.write(self.step)  # which checks the losses
        self.logs.writer.flush()
        self.write_checkpoint()

    def write_checkpoint(self) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state["optimizers"] = {name: x.state_dict() for name, x in self.agent.optimizers.items()}
        self.write_agent("checkpoint.pt", evaluated_at=self.evaluated_at, **state)
        self.saved_at = time.monotonic()

    def write_agent(self, name: str, **state: Any) -> None:
        finite("weight", nn.utils.parameters_to_vector(self.agent.parameters()).numpy(force=True))
        state |= {"format": FORMAT, "step": self.step, "agent": self.agent.state_dict()}
        if self.probes:
            state["probes"] = torch.tensor(np.stack(self.probes))
            state["probe_actions"] = probe(self.agent, state["probes"])
        with replacing(self.path / name) as file:
            torch.save(state, file)

    def save_at_exit(self, _: Any, error: BaseException | None, __: Any) -> None:
        if isinstance(error, FloatingPointError):
            step = self.step + self.args.num_envs
            raise FloatingPointError(f"{error} by step {step}. The last checkpoint stands") from None
        self.save()
        if self.evaluated_at < self.args.total_timesteps:
            self.logs.write(self.step, snapshot=True)  # the tools read the heads' unit from it
            flag = shlex.join(["--run-dir", str(self.path)])
            tqdm.write(f"Saved at step {self.step:,}. To continue, repeat the command with {flag}")


class Logs:
    """The progress bar, TensorBoard's scalars and the snapshots of TD errors."""

    def __init__(self, folder: Path, step: int, total: int, cleanup: ExitStack) -> None:
        while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.1)  # TensorBoard orders a folder's logs by the second in which each began
        # Drop what an interrupted run logged after its last checkpoint: those steps come again.
        logger = cleanup.enter_context(SummaryWriter(str(folder), purge_step=step + 1))
        self.writer = logger.file_writer
        for file in folder.glob("td_errors/*.npz"):
            if file.stem.isdigit() and int(file.stem) > step:
                file.unlink()
        self.bar = cleanup.enter_context(tqdm(initial=step, total=total, unit="step", disable=None))
        self.folder, self.has_snapshot = folder, any(folder.glob("td_errors/*.npz"))
        self.written_at, self.first_step, self.started_at = step, step, time.perf_counter()
        self.scalars: dict[str, list[Tensor]] = defaultdict(list)
        self.batches: dict[str, deque[Tensor]] = {}

    def add_scalars(self, tags: dict[str, Any], step: int) -> None:
        """As one event, since each costs as much as a step of a simple task."""
        values = [{"tag": tag, "simple_value": x} for tag, x in tags.items()]
        self.writer.add_summary(Summary(value=values), step)

    def write_episode(self, numbers: list[tuple[str, float]], step: int) -> None:
        self.add_scalars({f"charts/{name}": x for name, x in numbers}, step)
        self.bar.set_postfix_str(f"return={dict(numbers)['episodic_return']:.1f}", refresh=False)

    def record(self, report: dict[str, Tensor], snapshot: bool = True) -> None:
        """Keeps scalars for the next log line, and the latest of the rest (..., B) as a snapshot."""
        for name, x in report.items():
            if x.ndim == 0:
                self.scalars[name].append(x.detach())
            elif snapshot:
                latest: deque[Tensor] = deque(maxlen=math.ceil(SNAPSHOT_SIZE / x.shape[-1]))
                self.batches.setdefault(name, latest).append(x.detach())

    def are_due(self, step: int) -> bool:
        after_first_update = bool(self.batches) and not self.has_snapshot
        return after_first_update or step // LOG_EVERY > self.written_at // LOG_EVERY

    def write(self, step: int, snapshot: bool = False) -> None:
        joined = {name: torch.cat(list(x), -1).float() for name, x in self.batches.items()}
        samples: Any = {name: x[..., -SNAPSHOT_SIZE:].numpy(force=True) for name, x in joined.items()}
        if step > self.written_at:
            self.write_scalars(step, samples)
        if samples and (snapshot or not self.has_snapshot):
            with replacing(self.folder / f"td_errors/{step}.npz") as file:
                np.savez(file, format=FORMAT, **samples)
            self.has_snapshot = True

    def write_scalars(self, step: int, samples: dict[str, np.ndarray]) -> None:
        means = {name: torch.stack(x).float().mean().item() for name, x in self.scalars.items()}
        self.scalars.clear()
        self.written_at = step
        scalars = {name: finite(name, mean) for name, mean in means.items()}
        scalars["charts/SPS"] = (step - self.first_step) / (time.perf_counter() - self.started_at)
        for name, x in samples.items():
            mean, std = x.mean(dtype=float), x.std(dtype=float)
            if name != "td_error":
                scalars |= {f"{name}_mean": mean, f"{name}_cv": std / (abs(mean) or math.inf)}
            elif std > 0:
                scalars["td_error_kurtosis"] = np.square(np.square((x - mean) / std)).mean() - 3
        tags = {name if "/" in name else f"uncertainty/{name}": x for name, x in scalars.items()}
        self.add_scalars(tags, step)


def track(run: Run) -> None:
    import wandb

    where: Any = {"project": run.args.wandb_project_name, "entity": run.args.wandb_entity}
    with refusing("--track", wandb.Error):
        page = wandb.init(**where, id=run.id, name=run.path.name, resume="allow", sync_tensorboard=True)
    run.cleanup.push(lambda _, error, __: page.finish(exit_code=int(isinstance(error, Exception))))
    page.config.update(flags(run.args), allow_val_change=True)


def load_agent(run_dir: str | Path, explore: bool = False, **env_kwargs: Any) -> tuple[gym.Env, Any]:
    """A run's evaluation environment, and its policy: deterministic, unless told to explore."""
    args = replace(read_run(Path(run_dir))[1], cuda=False)
    env = make_env(args, **env_kwargs)
    agent = Agent(args, env.observation_space, env.action_space)
    load_checkpoint(Path(run_dir), agent)
    return env, partial(agent.act, explore=explore)


def read_run(run_dir: Path) -> tuple[dict[str, Any], Args]:
    """args.json, and the flags in it. One that it lacks has its default."""
    problem = f"{run_dir / 'args.json'} is damaged, or not from {SCRIPT}.py"
    with refusing(problem, ValueError, TypeError, KeyError, RecursionError):
        about = json.loads((run_dir / "args.json").read_bytes())
        require(about["format"] in (1, FORMAT), f"its format is {about['format']}")
        saved = (FORMAT_1 if about["format"] == 1 else {}) | about["args"]
        for name, default in vars(Args()).items():
            if name in saved and isinstance(default, tuple | Path):  # JSON has neither
                saved[name] = type(default)(saved[name])
        if about["format"] == 1 and saved.get("min_effective_batch") == 1:
            saved["min_effective_batch"] = 0  # 1 was one sample, and is now the whole batch
        loss = {name: saved.pop(name) for name in vars(CriticLoss()) if name in saved}
        saved["loss"] = CriticLoss(**loss)
        return about, Args(**saved)


def read_saved(file: Path) -> dict[str, Any]:
    """The file is mapped, so only the parts in use are read."""
    with refusing(f"{file} is damaged or missing", Exception):
        return torch.load(file, "cpu", weights_only=True, mmap=True)


def load_checkpoint(run_dir: Path, agent: Agent, name: str = "checkpoint.pt") -> dict[str, Any]:
    """Gives the agent its weights and statistics, if they fit it."""
    state = read_saved(run_dir / name)
    problem = f"{run_dir} was trained by other code than {FILE}, or with other networks"
    with refusing(problem, RuntimeError, KeyError, Refusal):
        weights = state["agent"]
        if "format" not in state:  # in format 1, only PPO had normalisers, and it nested them
            for key, fresh in agent.named_buffers():
                owner, _, statistic = key.rpartition(".")
                nested = weights.get(f"{owner}._extra_state", {})
                weights.setdefault(key, nested.get(statistic, fresh))
            weights = {key: x for key, x in weights.items() if "normalizer._extra" not in key}
        agent.load_state_dict(weights)
        if "probes" in state:  # a near tie may fall the other way on another device
            same = probe(agent, state["probes"]).isclose(state["probe_actions"], 1e-3, 1e-4)
            cause = "the same weights give other actions, as with another --activation or --norm-obs"
            require(same.float().mean() > 0.98, cause)
    return state


def probe(agent: Agent, obs: Tensor) -> Tensor:
    with own_randomness(0):
        return torch.tensor(agent.act(obs.numpy()))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write. A kill or a full disk leaves the old one whole."""
    draft = path.with_name(path.name + ".tmp")
    path.parent.mkdir(exist_ok=True)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save hides the OSError behind a RuntimeError
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: {error.__context__ or error}") from error


class Refusal(ValueError):
    """Input that cannot work. The message names the cause."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Refusal(problem)


@contextmanager
def refusing(problem: str, *causes: type[Exception]) -> Iterator[None]:
    try:
        yield
    except causes as error:
        raise Refusal(f"{problem}: {str(error) or type(error).__name__}") from error


def finite(name: str, value: Any) -> Any:
    if np.count_nonzero(np.isfinite(value)) < np.size(value):  # faster than .all() on a few numbers
        raise FloatingPointError(f"non-finite {name}")
    return value


def flags(args: Args) -> dict[str, Any]:
    """Every flag by name, as JSON holds it."""
    values = dict(vars(args))
    values = values.pop("loss").settings | values
    with refusing("flags and env_kwargs must be JSON values, to be saved", TypeError, RecursionError):
        return json.loads(json.dumps(values, default=os.fspath))


def check_range(args: Args, least: float, names: str, most: float = 1e15) -> None:
    for name in names.split():
        x, flag = flags(args)[name], "--" + name.replace("_", "-")
        require(x is None or least <= x <= most, f"{flag} must be from {least:g} to {most:g}, not {x}")


def read_int(words: list[str]) -> int:
    require(float(words[0]).is_integer(), f"{words[0]} is not a whole number")
    return int(float(words[0]))


def read_dict(words: list[str]) -> dict[str, Any]:
    depths = accumulate((letter in "[{") - (letter in "]}") for letter in words[0])
    require(max(depths, default=0) <= 50, "JSON may be nested 50 deep at most")
    require(isinstance(json.loads(words[0]), dict), f"{words[0]} is not a JSON object")
    return json.loads(words[0])


def read_our_way(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """Tells tyro to read 1e6 as an int, and JSON as a dict."""
    kind = info.type_origin or info.type
    if kind in (int, dict):
        metavar, read = ("INT", read_int) if kind is int else ("JSON", read_dict)
        spec = tyro.constructors.PrimitiveConstructorSpec
        return spec(1, metavar, read, lambda _: True, lambda x: [json.dumps(x)])


def parse_args(argv: list[str] | None = None) -> Args:
    """If --run-dir holds a run, the flags that are left out keep its values."""
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(read_our_way)
    args = tyro.cli(Args, args=argv, description=__doc__, registry=registry)
    folder = Path(args.run_dir or "").expanduser()
    if args.run_dir and (folder / "args.json").exists():
        args = tyro.cli(Args, args=argv, default=read_run(folder)[1], registry=registry)
    return args


def stop_soon(number: int, _: Any) -> None:
    STOP_SIGNALS.append(number)
    if number == signal.SIGINT:
        signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C ends the process at once


def catch_signals() -> None:
    for name in SIGNALS:
        number = getattr(signal, name, 0)  # no system has them all
        under_nohup = name == "SIGHUP" and number and signal.getsignal(number) == signal.SIG_IGN
        if number and not under_nohup:
            signal.signal(number, stop_soon)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    catch_signals()
    try:
        with suppress(KeyboardInterrupt):  # which --async-envs may pass on, after the save
            train(parse_args())
    except (Refusal, FloatingPointError, OSError) as error:
        if isinstance(error, OSError) and came_from_the_task(error):
            raise
        sys.exit(f"error: {error}")
    if STOP_SIGNALS:
        sys.exit(128 + STOP_SIGNALS[0])


if __name__ == "__main__" and SOURCE:  # a notebook's cell only defines the names
    main()
