"""Ensemble DQN on noisy discrete tasks, with generalized Gaussian TD errors (Kim et al., arXiv 2408.02295).

    loss = mean over members of [ sum_b r * nll(delta, beta)  +  lambda * sum_b w * delta^2 ]
    r grows with the learned shape beta, so light-tailed samples count for more (risk-averse weighting)
    w shrinks as the members disagree about delta (batch inverse error variance, BIEV)

    python dqn_ggd_biev.py --env-id CartPole-v1

Shapes: B samples, K ensemble members, N environments, O observation features, A actions.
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
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = "dqn_ggd_biev"


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    """a gymnasium id, or my_module:MyEnv-v0 for one in the working directory"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """keyword arguments for the environment"""
    noise: bool = True
    """random forces in CartPole and MountainCar, and wind in LunarLander"""
    force_range: tuple[float, float] = (0.7, 1.3)
    """each step's force is multiplied by a uniform draw from this range"""
    time_feature: bool = False
    """append the elapsed share of the time limit to the observation"""
    seed: int = 1
    """seeds the networks, the environments and all sampling"""
    total_timesteps: int = 200_000
    """environment steps to train for"""
    num_envs: int = 1
    """environments stepped together"""

    loss: tyro.conf.OmitArgPrefixes[CriticLoss] = field(
        # The paper has 0.1 and 16. Unless w spans the whole batch, it drops the ends of episodes and Q diverges.
        # So by default w is nearly uniform, and BIEV has little effect.
        default_factory=lambda: CriticLoss(reg_lambda=1.0, min_effective_batch=10_000)
    )
    num_critics: int = 5
    """members K of the ensemble"""
    hidden_size: int = 64
    """width of both hidden layers of every network"""
    activation: Literal["relu", "tanh"] = "relu"
    """nonlinearity of every network"""
    gamma: float = 0.99
    """discount factor"""
    learning_rate: float = 1e-3
    """learning rate of the Q-networks"""
    max_grad_norm: float = 10.0
    """limit on the ensemble's gradient norm"""
    batch_size: int = 128
    """samples B per update"""
    buffer_size: int = 50_000
    """transitions kept for replay"""
    learning_starts: int = 1_000
    """steps before the first update"""
    train_frequency: int = 10
    """steps between rounds of updates"""
    gradient_steps: int = 1
    """updates per round"""
    target_network_frequency: int = 100
    """steps between updates of the target networks"""
    tau: float = 1.0
    """share of the Q-networks that is then mixed into their targets"""
    start_e: float = 1.0
    """chance of a random action at the start"""
    end_e: float = 0.05
    """chance of a random action once it has stopped falling"""
    exploration_fraction: float = 0.2
    """share of --total-timesteps over which that chance falls"""

    exp_name: str = SCRIPT
    """name of the experiment, used in the run folder's name"""
    run_dir: str | None = None
    """the run folder (default: a new one under runs/); repeat the command with it to continue the run"""
    eval_every: int = 10_000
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


# The networks, the replay buffer and the update.

ACTIVATIONS = {"relu": lambda: nn.ReLU(inplace=True), "tanh": lambda: nn.Tanh()}


class EnsembleLinear(nn.Module):
    """Independent linear layers as one batched product: (members, inputs, B) -> (members, outputs, B)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear; torch's initialisers miscount the fan-in of stacked weights
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, outputs, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x.expand(len(self.weight), -1, -1))


def mlp(args: Args, linear: Callable[[int, int], nn.Module], inputs: int, outputs: int) -> nn.Sequential:
    width, activation = args.hidden_size, ACTIVATIONS[args.activation]
    layers = linear(inputs, width), activation(), linear(width, width), activation(), linear(width, outputs)
    return nn.Sequential(*layers)


class Critic(nn.Module):
    """K independent Q-networks."""

    def __init__(self, args: Args, inputs: int, actions: int, outputs: int) -> None:
        super().__init__()
        self.actions = actions
        self.net = mlp(args, lambda i, o: EnsembleLinear(args.num_critics, i, o), inputs, outputs * actions)

    def forward(self, obs: Tensor) -> Tensor:
        """(B, O) -> (K, outputs, A, B). Output 0 is the value."""
        return self.net(obs.T).unflatten(1, (-1, self.actions))


class ReplayBuffer:
    """The latest transitions, as float32 rows of (obs, action, reward, next_obs, terminated)."""

    def __init__(self, capacity: int, obs_size: int, action_size: int) -> None:
        self.widths = [obs_size, action_size, 1, obs_size, 1]
        self.rows = np.zeros((capacity, sum(self.widths)), np.float32)
        self.added = 0

    def add(self, *transitions: np.ndarray) -> None:
        rows = np.column_stack(transitions)  # one per environment
        self.rows[(self.added + np.arange(len(rows))) % len(self.rows)] = rows
        self.added += len(rows)

    def sample(self, batch_size: int, device: torch.device) -> list[Tensor]:
        """The five parts, each (B, its width)."""
        picked = torch.randint(min(self.added, len(self.rows)), (batch_size,)).numpy()
        return list(torch.from_numpy(self.rows[picked]).to(device).split(self.widths, -1))

    def state_dict(self) -> dict[str, Any]:
        # Sliced in numpy, because saving a slice of a tensor writes the empty rows too.
        return {"rows": torch.from_numpy(self.rows[: self.added]), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.rows[: self.added] = state["rows"].numpy()


class Agent(nn.Module):
    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        self.args, self.device = args, torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.obs_size, self.actions = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
        self.critic = Critic(args, self.obs_size, self.actions, outputs=1 + len(args.loss.head_names))
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.epsilon = args.end_e
        self.to(self.device)
        self.optimizers = {"critic": torch.optim.Adam(self.critic.parameters(), args.learning_rate, fused=True)}

    @torch.no_grad()
    def act(self, obs: np.ndarray, explore: bool = False) -> np.ndarray:
        """(..., O) -> (...), the best action by the members' mean or, exploring, a random one with chance epsilon."""
        x = torch.as_tensor(obs, dtype=torch.float32, device=self.device).reshape(-1, self.obs_size)
        action = self.critic(x)[:, 0].mean(0).argmax(0).cpu()
        if explore:
            action = torch.randint_like(action, self.actions).where(torch.rand(len(action)) < self.epsilon, action)
        return action.numpy().reshape(obs.shape[:-1])

    @torch.no_grad()
    def td_target(self, reward: Tensor, next_obs: Tensor, terminated: Tensor) -> Tensor:
        """(B, 1), (B, O), (B, 1) -> (K, B). Each member bootstraps from the best action of its own target network."""
        return reward.T + self.args.gamma * (1 - terminated.T) * self.target_critic(next_obs)[:, 0].amax(1)

    def update(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """One step for all members. Never waits for the device."""
        obs, action, reward, next_obs, terminated = batch
        target = self.td_target(reward, next_obs, terminated)
        outputs = self.critic(obs).take_along_dim(action.long().view(1, 1, 1, -1), 2)[:, :, 0]  # (K, outputs, B)
        loss, diagnostics = self.args.loss(target, outputs[:, 0], outputs[:, 1:], self.args.gamma)
        descend(self.optimizers["critic"], loss, self.args.max_grad_norm)
        return {"losses/td_loss": loss.detach(), "losses/q_values": outputs[:, 0].detach().mean(), **diagnostics}

    @torch.no_grad()
    def update_target(self) -> None:
        torch._foreach_lerp_(list(self.target_critic.parameters()), list(self.critic.parameters()), self.args.tau)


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


def epsilon_at(step: int, args: Args) -> float:
    return float(np.interp(step / args.total_timesteps, [0, args.exploration_fraction], [args.start_e, args.end_e]))


def train(args: Args) -> Path:
    """Train, or continue the run in args.run_dir. Returns the run folder."""
    check(args)
    envs, eval_env = make_vector_env(args), make_env(args)
    if args.noise and not noisy_task(args):
        say(f"No noise is defined for {args.env_id}: it runs unchanged")
    torch.manual_seed(args.seed)
    agent = Agent(args, eval_env)
    if args.compile:
        compile_update(agent)
    buffer = ReplayBuffer(args.buffer_size, agent.obs_size, action_size=1)

    with closing(envs), eval_env, Run(args, agent, eval_env, buffer=buffer).open() as run:
        obs, _ = envs.reset(seed=run.reseed())
        while run.step < args.total_timesteps:
            agent.epsilon = epsilon_at(run.step, args)
            action = agent.act(obs, explore=True)
            new_obs, reward, terminated, _, info = envs.step(action)
            run.count_step(info)
            # Only a termination stops the bootstrap. A time limit does not.
            buffer.add(obs, action, reward, true_next_obs(new_obs, info), terminated)
            obs = new_obs

            for step in range(run.step - args.num_envs + 1, run.step + 1):  # the periods count single steps
                if step >= args.learning_starts and step % args.train_frequency == 0:
                    for _ in range(args.gradient_steps):
                        report = agent.update(buffer.sample(args.batch_size, agent.device))
                        run.record(report | {"charts/epsilon": torch.tensor(agent.epsilon)})
                if step >= args.learning_starts and step % args.target_network_frequency == 0:
                    agent.update_target()
            run.end_iteration()
    return run.dir


# Environments.


FORCE_ATTRIBUTES = {"CartPole": "force_mag", "MountainCar": "force"}


class NoisyForce(gym.Wrapper):
    """Multiplies each step's force by a uniform draw from the task's own seeded generator (appendix C)."""

    def __init__(self, env: gym.Env, attribute: str, force_range: tuple[float, float]) -> None:
        super().__init__(env)
        self.attribute, self.force_range = attribute, force_range
        self.stock_force = getattr(env.unwrapped, attribute)

    def step(self, action: Any) -> Any:
        setattr(self.unwrapped, self.attribute, self.stock_force * self.np_random.uniform(*self.force_range))
        return self.env.step(action)


def noisy_task(args: Args) -> str | None:
    """The task's name without its version, if it is to have noise."""
    name = args.env_id.split("-v")[0]
    return name if args.noise and name in (*FORCE_ATTRIBUTES, "LunarLander") else None


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    """The task with its noise, with flat observations and with actions numbered from 0."""
    task = noisy_task(args)
    if task == "LunarLander":
        kwargs = {"enable_wind": True} | args.env_kwargs | kwargs
    env = make_flat_env(args, **kwargs)
    if task in FORCE_ATTRIBUTES:
        env = NoisyForce(env, FORCE_ATTRIBUTES[task], args.force_range)
    actions = list_actions(env.action_space)
    return gym.wrappers.TransformAction(env, lambda i: copy.copy(actions[i]), gym.spaces.Discrete(len(actions)))


def list_actions(space: gym.Space) -> list[Any]:
    """Every action of a discrete space. Each combination of several choices is one action."""
    if isinstance(space, gym.spaces.Discrete):
        return list(range(space.start, space.start + space.n))
    if isinstance(space, gym.spaces.MultiBinary):
        space = gym.spaces.MultiDiscrete(np.full(space.shape, 2), space.dtype)
    if not isinstance(space, gym.spaces.MultiDiscrete):
        advice = "For continuous (Box) ones, use sac_ggd_biev.py or ppo_ggd_biev.py"
        sys.exit(f"error: {SCRIPT}.py needs discrete actions, not {space}. {advice}")
    require(space.nvec.prod(dtype=float) <= 4096, f"{space} has over 4,096 combinations, and each needs an output")
    return [(space.start + np.reshape(a, space.shape)).astype(space.dtype) for a in np.ndindex(*space.nvec.flat)]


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
    fractions = "gamma|start_e|end_e|exploration_fraction"
    check_numbers(args, f"{fractions}|seed|learning_starts|checkpoint_minutes|reg_lambda", f"{fractions}|tau")
    check_members(args)
    require(args.buffer_size >= args.batch_size, "--buffer-size must be at least --batch-size")
    last_update = args.total_timesteps - args.total_timesteps % args.train_frequency
    require(max(args.learning_starts, 1) <= last_update, "no update fits: lower --learning-starts or --train-frequency")
    require(0 <= args.force_range[0] <= args.force_range[1] < math.inf, "--force-range needs 0 <= LOW <= HIGH")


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
