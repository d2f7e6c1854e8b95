"""Soft actor-critic with generalized Gaussian TD errors (Kim et al., arXiv 2408.02295).

The paper's Eq. 4 is the loss below. The default makes three changes to it, marked in CriticLoss.
    loss = mean over members of [ sum_b r * nll(delta, beta)  +  lambda * sum_b w * delta^2 ]
    r grows with the learned shape beta, so light-tailed samples count for more
    w shrinks as the members disagree about delta (batch inverse error variance, BIEV)

    python sac_ggd_biev.py --env-id Hopper-v4
Shapes: B samples, K ensemble members, H heads, N environments, O observations, A actions.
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
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tyro.constructors import PrimitiveConstructorSpec

SCRIPT = Path(globals().get("__file__", "sac_ggd_biev"))  # a notebook cell has no file
JSON = PrimitiveConstructorSpec(1, "JSON", lambda x: json.loads(x[0]), lambda _: True, lambda _: ["{}"])


@dataclass
class Args:
    env_id: str = "Hopper-v4"  # a gymnasium id, or my_module:MyEnv-v0 in the working directory
    env_kwargs: Annotated[dict, JSON] = field(default_factory=dict)  # arguments for gym.make
    seed: int = 1  # seeds the networks, the environments and all sampling
    total_timesteps: int = 1_000_000  # environment steps to train for
    num_envs: int = 5  # environments stepped together
    cuda: bool = True  # use a GPU if there is one
    loss: tyro.conf.OmitArgPrefixes[CriticLoss] = field(default_factory=lambda: CriticLoss())
    risk_aversion: float = 0.0  # lower each target by this times its expected |TD error|
    num_critics: int = 5  # members K of the ensemble
    twin_critics: bool = True  # give each member a twin, which makes 2K networks
    hidden_size: int = 256  # width of both hidden layers of every network
    activation: Literal["relu", "tanh"] = "relu"  # nonlinearity of every network
    bf16: bool | None = None  # the critics' hidden layers in bfloat16 (default: if the CPU has it)
    gamma: float = 0.995  # discount factor
    n_step: int = 1  # rewards per target. More is faster, but biased towards old behavior
    tau: float = 0.005  # Polyak averaging coefficient of the target critics
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 1e-3  # learning rate of the critics and of the entropy coefficient
    ent_coef: float = 1.0  # entropy coefficient: its initial value if tuned, else its fixed value
    autotune: bool = True  # tune the entropy coefficient towards the target entropy
    target_entropy_scale: float = 1.0  # the target entropy is -A times this
    batch_size: int = 256  # samples B per update
    buffer_size: int = 1_000_000  # capacity of the replay buffer, in transitions
    learning_starts: int = 5_000  # steps of random actions before the first update
    gradient_steps: int = 1  # updates per step of the vector environment
    norm_obs: bool = True  # standardize observations by their running mean and standard deviation
    norm_reward: bool = True  # divide rewards by the running mean magnitude of the nonzero ones
    exp_name: str = SCRIPT.stem  # experiment name, used in the run directory's name
    run_dir: str | None = None  # the run directory. With ggd_td, an existing one is resumed
    eval_every: int = 10_000  # steps between evaluations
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


# The critic loss. This block needs only torch and the standard library: copy it whole.
RISK_EXPONENTS = {"averse": 1, "seeking": -1, "none": 0}
ERROR_FUNCTIONS: dict[str, Callable] = {"mse": torch.square, "mae": torch.abs}
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class CriticLoss:
    critic_loss: Literal["ggd", "gaussian", "mse", "mae"] = "ggd"  # the NLL term's error model
    # weights the samples by beta, 1 / beta or 1. It does not change the policy's attitude to risk
    risk_weighting: Literal["averse", "seeking", "none"] = "averse"
    alpha_head: bool = False  # learn the GGD's scale too
    exact_nll: bool = False  # use the GGD's true likelihood, not the form the paper trains with
    regularizer: Literal["biev", "biv", "none"] = "biev"  # the regularizer's weights w
    reg_loss: Literal["mse", "mae"] = "mse"  # the regularizer's error function
    reg_lambda: float | None = None  # the regularizer's coefficient (stable: 1, else 0.1)
    min_effective_batch: float | None = None  # sets xi; a fraction if <= 1 (stable: none, else 16)
    reduction: Literal["stable", "paper", "released"] = "stable"  # ours, Eq. 4, the authors' code
    loc_head: bool | None = None  # learn the GGD's location (stable: on, else off)

    def __call__(
        self,
        target: Tensor,  # (..., K, B)
        value: Tensor,  # (..., K, B)
        heads: Tensor,  # (..., K, H, B), before their activations
        gamma: float,
        diagnose: bool = False,  # add the diagnostics that are slow to compute
        weights: Tensor | None = None,  # (B,), multiply both terms, as in prioritized replay
        reward_scale: Tensor | float = 1.0,  # the rewards' divisor, which the diagnostics undo
    ) -> tuple[Tensor, Tensors]:
        self.check_shapes(target, value, heads, weights)
        td_error, params = target.detach() - value, self.read_heads(heads)
        w = self.sample_weights(target, value, gamma)
        formulas = {"paper": self.equation_4, "stable": self.stable, "released": self.as_released}
        nll_term, regularizer_term = formulas[self.reduction](td_error, params, w)  # (..., K, B)
        if weights is not None:
            nll_term, regularizer_term = weights * nll_term, weights * regularizer_term
        diagnostics = self.get_diagnostics(td_error, params, w, reward_scale)
        if diagnose:
            diagnostics["second_term_share"] = gradient_fraction(regularizer_term, nll_term, value)
        return (nll_term + regularizer_term).sum(-1).mean(), diagnostics

    def equation_4(self, td_error: Tensor, params: Tensors, w: Tensor) -> tuple[Tensor, Tensor]:
        r: Tensor | float = 1 / td_error.size(-1)
        if "beta" in params:
            r = risk_weights(params["beta"], self.risk_weighting)
        return r * self.nll(td_error, params), self.regularize(td_error, w)

    def stable(self, td_error: Tensor, params: Tensors, w: Tensor) -> tuple[Tensor, Tensor]:
        """Change 1: s^2 * Eq. 4(delta / s), so every gradient is proportional to the rewards."""
        if not params:
            return self.equation_4(td_error, params, w)
        s = self.get_error_scale(td_error)
        # The heads keep their values, and only their gradients are divided by s.
        scaled = {name: x.detach() + (x - x.detach()) / s for name, x in params.items()}
        if "loc" in params:
            scaled["loc"] = (params["loc"] / s).clamp(-1e8, 1e8)  # s can be almost zero
        nll_term, regularizer_term = self.equation_4(td_error / s, scaled, w)
        return s**2 * nll_term, s**2 * regularizer_term

    def as_released(self, td_error: Tensor, params: Tensors, w: Tensor) -> tuple[Tensor, Tensor]:
        factor = td_error.size(-2) / td_error.size(-1)  # a sum over members, a mean over samples
        nll = self.nll(td_error, params) / (2 if "variance" in params else 1)
        if "beta" in params:
            r = params["beta"] ** RISK_EXPONENTS[self.risk_weighting]  # not detached
            nll = r / r.sum(-2, keepdim=True) * nll
        return factor * nll, factor * self.regularize(td_error, w)

    def nll(self, td_error: Tensor, params: Tensors) -> Tensor:
        if "loc" in params:  # Change 2: value + loc fits the median, so value can fit the mean.
            td_error = td_error - params["loc"]
        if self.critic_loss == "ggd":
            return ggd_nll(td_error, params["beta"], params.get("alpha", 1.0), self.exact_nll)
        if self.critic_loss == "gaussian":
            return gaussian_nll(td_error, params["variance"])
        return ERROR_FUNCTIONS[self.critic_loss](td_error)

    def regularize(self, td_error: Tensor, w: Tensor) -> Tensor:
        return ERROR_FUNCTIONS[self.reg_loss](td_error) * w * self.settings["reg_lambda"]

    @torch.no_grad()
    def sample_weights(self, target: Tensor, value: Tensor, gamma: float) -> Tensor:
        """The regularizer's weights w (..., 1, B), proportional to 1 / (variance + xi)."""
        if self.regularizer == "none":
            return torch.zeros_like(value[..., :1, :])
        td_error, biev = target - value, self.regularizer == "biev"
        variance = mbbe_variance(td_error) if biev else gamma**2 * value.var(-2)  # (..., B)
        if self.reduction == "stable":
            # Change 3: only an uncertain target lowers a weight. The errors vary most at a
            # termination, whose target is exact, and without those samples the values diverge.
            variance = variance.minimum(mbbe_variance(target) if biev else target.var(-2))
        s = self.get_error_scale(td_error)
        variance = variance.unsqueeze(-2) / s**2
        if self.settings["min_effective_batch"] is not None:
            return inverse_variance_weights(variance, self.settings["min_effective_batch"])
        xi = (td_error / s).square().mean((-2, -1), keepdim=True)  # error that no ensemble removes
        w = 1 / (variance + xi.clamp(min=1e-8))
        return w / w.sum(-1, keepdim=True)

    def get_error_scale(self, td_error: Tensor) -> Tensor:
        """The errors' unit s (..., 1, 1): their mean magnitude, or 1 as in the paper."""
        magnitude = td_error.detach().abs().mean((-2, -1), keepdim=True).clamp(min=1e-8)
        return magnitude if self.reduction == "stable" else torch.ones_like(magnitude)

    def read_heads(self, raw_heads: Tensor) -> Tensors:
        raw = dict(zip(self.head_names, raw_heads.unbind(-2), strict=True))
        params = {name: x if name == "loc" else F.softplus(x) + 1e-3 for name, x in raw.items()}
        if self.exact_nll:  # as an exponent, an unbounded beta overflows
            params["beta"] = 0.1 + 3.9 * raw["beta"].sigmoid()
        return params

    def expected_abs_error(self, params: Tensors) -> Tensor:
        """The mean |delta - loc| (..., K, B) that the heads imply, in units of s."""
        if self.critic_loss == "gaussian":
            return (2 / torch.pi * params["variance"]).sqrt()
        if self.critic_loss != "ggd":
            raise ValueError(f"--critic-loss {self.critic_loss} has no head to predict its error")
        beta, alpha = params["beta"], params.get("alpha", 1.0)
        if self.exact_nll:
            return alpha * ((2 / beta).lgamma() - (1 / beta).lgamma()).exp()
        return alpha * (1 / beta + (1 / beta).digamma() / beta**2).clamp(min=1e-3)  # d nll / d beta = 0

    @torch.no_grad()
    def get_diagnostics(self, td_error: Tensor, params: Tensors, w: Tensor, scale: Any) -> Tensors:
        unit = (scale * self.get_error_scale(td_error)).expand_as(td_error)
        units = {"beta": 1, "alpha": unit, "loc": scale, "variance": unit**2}
        diagnostics = {"td_error": scale * td_error} | ({"alpha": unit} if "beta" in params else {})
        diagnostics |= {name: units[name] * x for name, x in params.items()}
        if self.regularizer != "none":
            diagnostics["effective_batch"] = 1 / w.square().sum((-2, -1))
        return diagnostics

    @property
    def head_names(self) -> list[str]:
        """The H outputs that each member needs beside its value."""
        ggd = ["beta"] + ["alpha"] * self.alpha_head + ["loc"] * self.settings["loc_head"]
        return {"ggd": ggd, "gaussian": ["variance"], "mse": [], "mae": []}[self.critic_loss]

    @property
    def max_grad_norm(self) -> float | None:
        return 10.0 if self.exact_nll else None  # unclipped, that NLL overflows Adam's state

    @property
    def settings(self) -> dict[str, Any]:
        """Every field by name, with the reduction's default in place of None."""
        defaults = {"reg_lambda": 0.1, "min_effective_batch": 16, "loc_head": False}
        if self.reduction == "stable":
            defaults = {"reg_lambda": 1.0, "loc_head": self.supports_loc()}
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: defaults.get(name) if x is None else x for name, x in fields.items()}

    def supports_loc(self) -> bool:  # only the regularizer separates the value from loc
        return self.critic_loss == "ggd" and self.regularizer != "none" and self.reg_lambda != 0

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(CriticLoss, globals()).items():
            if get_origin(hint) is Literal and vars(self)[name] not in get_args(hint):
                raise ValueError(f"{name} must be one of {get_args(hint)}, not {vars(self)[name]!r}")
        if self.critic_loss != "ggd" and (self.alpha_head or self.exact_nll):
            raise ValueError("--alpha-head and --exact-nll need --critic-loss ggd")
        if self.loc_head and not self.supports_loc():
            raise ValueError("--loc-head needs --critic-loss ggd, and a regularizer")

    def check_shapes(self, target: Tensor, value: Tensor, heads: Tensor, weights: Any) -> None:
        shape, names = value.shape, self.head_names
        if target.ndim < 2 or target.shape != shape[-target.ndim :]:
            raise ValueError(f"each member needs its own target: {target.shape} is not {shape}")
        if heads.shape != (*shape[:-1], len(names), shape[-1]):
            raise ValueError(f"{heads.shape} does not fit the heads {names} of values {shape}")
        if weights is not None and weights.shape != shape[-1:]:
            raise ValueError(f"each sample needs one weight: {weights.shape} is not {shape[-1:]}")


def ggd_nll(td_error: Tensor, beta: Tensor, alpha: Any = 1.0, exact: bool = False) -> Tensor:
    """Negative log-likelihood (..., K, B) minus log 2. Appendix C makes the power a product."""
    magnitude = td_error.abs() / alpha
    penalty = magnitude.clamp(min=1e-8) ** beta if exact else magnitude * beta  # 0 ** beta: NaN
    return penalty - (beta / alpha).log() + beta.reciprocal().lgamma()


def gaussian_nll(td_error: Tensor, variance: Tensor) -> Tensor:
    return td_error.square() / variance + variance.log()  # twice the NLL, minus a constant (Eq. 3)


def risk_weights(beta: Tensor, mode: str) -> Tensor:
    weights = beta.detach() ** RISK_EXPONENTS[mode]  # detached, or beta would mask large errors
    return weights / weights.sum(-1, keepdim=True)


def mbbe_variance(td_error: Tensor) -> Tensor:
    """Variance (..., B) of the errors (..., K, B) over members, shrunk by kurtosis (Eq. 9)."""
    k = td_error.shape[-2]
    if k < 4:
        raise ValueError(f"BIEV needs at least 4 members to estimate a kurtosis, not {k}")
    offsets = td_error - td_error[..., :1, :]  # keeps float32 accurate
    squares = (offsets - offsets.mean(-2, keepdim=True)).square()
    second_moment = squares.mean(-2, keepdim=True)
    fourth_moment = (squares / second_moment).square().mean(-2).nan_to_num(3.0)  # 0 / 0 if equal
    kurtosis = ((k + 1) * fourth_moment - 3 * (k - 1)) * ((k - 1) / ((k - 2) * (k - 3)))  # excess
    sample_variance = second_moment.squeeze(-2) * (k / (k - 1))
    return sample_variance / (kurtosis / k + (k + 1) / (k - 1))


def inverse_variance_weights(variance: Tensor, min_effective_batch: float) -> Tensor:
    """The paper's w (..., B), for the smallest xi at which sum(w)^2 / sum(w^2) is large enough."""
    dtype, batch_size = variance.dtype, variance.shape[-1]
    variance = variance.detach().double().clamp(1e-6, 1e100)  # float32 would overflow
    goal = min(min_effective_batch * (batch_size if min_effective_batch <= 1 else 1), batch_size - 1)
    smallest, largest = variance.aminmax(dim=-1, keepdim=True)
    offset = largest * batch_size  # smallest + xi, at first high enough for any goal
    ratio, powers = smallest / offset, torch.arange(1, 49, device=variance.device)
    for _ in range(2):  # a coarse log grid down to xi = 0, then a fine one within its next step
        ratio = ratio ** (1 / len(powers))
        w = 1 / ((variance - smallest).unsqueeze(-2) + (offset * ratio**powers).unsqueeze(-1))
        reaches_goal = w.sum(-1).square() >= goal * w.square().sum(-1)  # (..., 48)
        offset = offset * ratio ** reaches_goal.sum(-1, keepdim=True)
    w = 1 / (variance + (offset - smallest).clamp(min=0))
    return (w / w.sum(-1, keepdim=True)).to(dtype)


def gradient_fraction(term: Tensor, other_term: Tensor, value: Tensor) -> Tensor:
    grads = [torch.autograd.grad(x.sum(), value, retain_graph=True)[0] for x in (term, other_term)]
    return grads[0].abs().sum() / (grads[0].abs().sum() + grads[1].abs().sum() + 1e-30)


# The networks, the replay buffer and the update.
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


class EnsembleLinear(nn.Module):
    """Independent linear layers as one matmul: (members, B, inputs) -> (members, B, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear; torch's initializers miscount stacked weights
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, outputs, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x.mT.expand(len(self.weight), -1, -1)).mT


def build_mlp(args: Args, linear: Callable, inputs: int, outputs: int) -> nn.Sequential:
    width, activation = args.hidden_size, {"relu": nn.ReLU, "tanh": nn.Tanh}[args.activation]
    hidden = [linear(inputs, width), activation(), linear(width, width), activation()]
    return nn.Sequential(*hidden, linear(width, outputs))


class Critic(nn.Module):
    def __init__(self, args: Args, inputs: int, device: torch.device) -> None:
        super().__init__()
        outputs = 1 + len(args.loss.head_names)
        self.shape = (2 if args.twin_critics else 1, args.num_critics)
        self.net = build_mlp(args, partial(EnsembleLinear, math.prod(self.shape)), inputs, outputs)
        cpu_has_bf16 = any(x for name, x in torch.cpu.get_capabilities().items() if "bf16" in name)
        self.bf16 = (device.type == "cpu" and cpu_has_bf16) if args.bf16 is None else args.bf16

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """(B, O), (B, A) -> (twins, K, outputs, B). Output 0 is the value."""
        with torch.autocast(obs.device.type, torch.bfloat16, enabled=self.bf16):
            features = self.net[:-1](torch.cat([obs, action], -1))  # (twins * K, B, width)
        # bfloat16 would round a value of 300 to the nearest 2, which is more than most TD errors.
        return self.net[-1](features.to(obs.dtype)).mT.unflatten(0, self.shape)


class Actor(nn.Module):
    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.net = build_mlp(args, nn.Linear, obs_size, 2 * action_size)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """(B, O) -> samples (B, A) of a tanh-squashed Gaussian, and their log-probabilities (B,)."""
        mean, log_std = self.net(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-20, 2), torch.randn_like(mean)
        unsquashed = mean + log_std.exp() * noise
        log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        log_jacobian = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # log(1 - tanh^2)
        return unsquashed.tanh(), (log_density - log_jacobian).sum(-1)


class Batch(NamedTuple):  # in the environment's own units
    obs: Tensor  # (B, O)
    action: Tensor  # (B, A)
    reward: Tensor  # (B, 1), the discounted sum over the n steps from obs to next_obs
    next_obs: Tensor  # (B, O)
    terminated: Tensor  # (B, 1). A truncation is not one, so it bootstraps
    discount: Tensor  # (B, 1), gamma ** n


class ReplayBuffer:  # the latest transitions, as float32 rows with the columns of a Batch
    def __init__(self, args: Args, agent: Agent) -> None:
        self.widths = [agent.obs_size, agent.action_size, 1, agent.obs_size, 1, 1]
        self.args, self.device, self.added = args, agent.device, 0
        capacity = min(args.buffer_size, args.total_timesteps + args.num_envs)
        self.rows = np.zeros((capacity, sum(self.widths)), np.float32)

    def add(self, *transitions: np.ndarray, episode_steps: np.ndarray) -> None:
        gamma, num_envs, column = self.args.gamma, len(episode_steps), sum(self.widths[:2])  # the reward's
        indices = (self.added + np.arange(num_envs)) % len(self.rows)
        self.rows[indices] = np.column_stack([*transitions, np.full(num_envs, gamma)])
        self.added += num_envs
        for k in range(1, self.args.n_step):  # extend the row from k steps earlier in each episode
            new = indices[episode_steps >= k]
            old = (new - k * num_envs) % len(self.rows)
            self.rows[old, column] += gamma**k * self.rows[new, column]
            self.rows[old, column + 1 : -1] = self.rows[new, column + 1 : -1]  # next_obs, terminated
            self.rows[old, -1] = gamma ** (k + 1)

    def sample(self, batch_size: int) -> Batch:
        indices = torch.randint(min(self.added, len(self.rows)), (batch_size,)).numpy()
        return Batch(*torch.from_numpy(self.rows[indices]).to(self.device).split(self.widths, -1))


class Agent(nn.Module):  # takes raw observations. Its values are in units of reward_scale
    def __init__(self, args: Args, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.obs_size, self.action_size = map(gym.spaces.flatdim, (observation_space, action_space))
        self.obs_normalizer = Normalizer(self.obs_size, enabled=args.norm_obs, clip_outliers=True)
        self.reward_normalizer = Normalizer(enabled=args.norm_reward)
        self.actor = Actor(args, self.obs_size, self.action_size)
        self.critic = Critic(args, self.obs_size + self.action_size, self.device)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_ent_coef = nn.Parameter(torch.tensor(max(args.ent_coef, 1e-30)).log())
        self.error_scale = nn.Buffer(torch.zeros(()))  # the running mean of the loss's s
        self.to(self.device)
        self.optimizers = {
            "critic": torch.optim.Adam(self.critic.parameters(), args.q_lr, fused=True),
            "actor": torch.optim.Adam(self.actor.parameters(), args.policy_lr, fused=True),
            "entropy": torch.optim.Adam([self.log_ent_coef], args.q_lr, fused=True),
        }

    def forward(self, obs: Tensor, explore: bool = False) -> Tensor:  # (..., O) -> (..., A)
        obs = self.obs_normalizer(obs)
        return self.actor(obs)[0] if explore else self.actor.net(obs)[..., : self.action_size].tanh()

    @torch.inference_mode()
    def act(self, obs: np.ndarray, explore: bool = False) -> np.ndarray:
        obs_tensor = torch.as_tensor(obs, dtype=torch.float32, device=self.device)
        return self(obs_tensor, explore).cpu().numpy()

    def update_normalizers(self, steps: list[tuple[np.ndarray, np.ndarray]]) -> None:
        obs, reward = map(np.concatenate, zip(*steps, strict=True))
        self.obs_normalizer.update(obs)
        self.reward_normalizer.update(np.abs(reward[reward != 0]))  # zeros would inflate sparse rewards

    @property
    def reward_scale(self) -> Tensor:
        magnitude = self.reward_normalizer.mean.float()
        return torch.where((magnitude > 0) & self.args.norm_reward, magnitude, 1.0)

    def predict(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.critic(self.obs_normalizer(obs), action)
        return outputs[:, :, 0], outputs[:, :, 1:]  # values (twins, K, B), heads (twins, K, H, B)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """(K, B). Member k bootstraps from the smaller of its twins, or else of networks k and k - 1."""
        next_obs = self.obs_normalizer(batch.next_obs)
        next_action, log_prob = self.actor(next_obs)
        next_q = self.target_critic(next_obs, next_action)[:, :, 0]
        next_q = next_q.amin(0) if self.args.twin_critics else next_q[0].minimum(next_q[0].roll(1, 0))
        next_value = next_q - self.log_ent_coef.exp() * log_prob
        reward = batch.reward.T / self.reward_scale
        if self.args.risk_aversion:  # a penalty at each step, which bootstrapping carries back
            params = self.args.loss.read_heads(self.predict(batch.obs, batch.action)[1])
            aleatoric = self.args.loss.expected_abs_error(params).flatten(0, -2).mean(0)  # (B,)
            reward = reward - self.args.risk_aversion * self.error_scale * aleatoric
        return reward + batch.discount.T * (1 - batch.terminated.T) * next_value

    def update(self, batch: Batch, diagnose: bool = False) -> dict[str, Tensor]:
        """One step of each optimizer. Returns the metrics to log."""
        args, ent_coef, scale = self.args, self.log_ent_coef.detach().exp(), self.reward_scale
        target = self.td_target(batch)
        value, heads = self.predict(batch.obs, batch.action)
        loss, diagnostics = args.loss(target, value, heads, args.gamma, diagnose, reward_scale=scale)
        error_scale = args.loss.get_error_scale(target - value).mean()
        self.error_scale.lerp_(error_scale, torch.where(self.error_scale > 0, 0.01, 1.0))  # moving average
        step_optimizer(self.optimizers["critic"], loss, args.loss.max_grad_norm)

        new_action, log_prob = self.actor(self.obs_normalizer(batch.obs))
        new_value, _ = self.predict(batch.obs, new_action)
        min_q = new_value.mean(1).amin(0)  # the mean over members, then the minimum over twins
        actor_loss = (ent_coef * log_prob - min_q).mean()
        step_optimizer(self.optimizers["actor"], actor_loss)
        if args.autotune:
            excess_entropy = args.target_entropy_scale * self.action_size - log_prob.detach().mean()
            step_optimizer(self.optimizers["entropy"], self.log_ent_coef * excess_entropy)

        for old, new in zip(self.target_critic.parameters(), self.critic.parameters(), strict=True):
            old.lerp_(new.detach(), args.tau)  # Polyak averaging
        return {
            "losses/qf_loss": loss.detach(),
            "losses/qf1_values": scale * value[0].detach().mean(),
            "losses/actor_loss": actor_loss.detach(),
            "losses/alpha": ent_coef,  # CleanRL's tag for the entropy coefficient
            **{name: x[0] if x.ndim else x for name, x in diagnostics.items()},  # of the first twin
        }


def step_optimizer(optimizer: Any, loss: Tensor, max_grad_norm: float | None = None) -> None:
    parameters = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)  # skips the gradients of the other optimizers' parameters
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    optimizer.step()


def train(args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> Path:
    """Trains or resumes a run. on_evaluation(step, mean_return) can stop it by returning True."""
    with Run(args, make_env, on_evaluation) as run:  # saves on exit
        seed_everything(args.seed)
        agent = Agent(args, run.envs.single_observation_space, run.envs.single_action_space)
        buffer = ReplayBuffer(args, agent)
        act, update = run.start(agent, buffer)  # restores a resumed run, and may compile both
        seed = int(np.random.SeedSequence([args.seed, run.step]).generate_state(1)[0])
        obs, _ = run.envs.reset(seed=seed)  # (N, O)
        seed_everything(seed)  # it depends on the step, so a resumed run does not replay its start
        episode_steps, pending_steps = np.zeros(args.num_envs, int), []

        while run.step < args.total_timesteps and not run.stop_requested:
            # Act.
            if run.step < args.learning_starts and not args.init_from:
                action = torch.empty(args.num_envs, agent.action_size).uniform_(-1, 1).numpy()
            else:
                action = act(obs, explore=True)
            next_obs, reward, terminated, truncated, info = run.envs.step(action)
            run.record_step(next_obs, info)

            # Store. Where an episode has ended, next_obs is already the next episode's.
            real_next_obs = next_obs.copy()
            for i in np.flatnonzero(terminated | truncated):
                real_next_obs[i] = info["final_obs"][i]
            buffer.add(obs, action, reward, real_next_obs, terminated, episode_steps=episode_steps)
            episode_steps = np.where(terminated | truncated, 0, episode_steps + 1)
            pending_steps.append((obs, reward))
            obs = next_obs

            # Learn.
            if run.step >= args.learning_starts:
                agent.update_normalizers(pending_steps)
                pending_steps.clear()
                for _ in range(args.gradient_steps):
                    run.record(update(buffer.sample(args.batch_size)))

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
    if np.maximum(-low, high).max() >= 1e10:
        raise ValueError(f"SAC needs finite action bounds, not {space}. PPO does not")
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
    flags["loss"] = CriticLoss(**{name: flags.pop(name) for name in CriticLoss().settings})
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
        flags = {name: x for name, x in vars(args).items() if name != "loss"} | args.loss.settings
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
