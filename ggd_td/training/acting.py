"""A compiled agent.act for the training loop's observations (N, O)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from tqdm import tqdm

from ggd_td.seeding import fork_rng

VERIFY_EVERY = 1_024  # calls. Before that, at each power of two


class FastAct:
    """Traces agent.forward once, since torch.compile's guards cost more than a small network.

    Without guards, it is compared with agent.act at intervals. If they differ, acting is eager from then on.
    """

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.state = {name: x.detach() for name, x in (*agent.named_parameters(), *agent.named_buffers())}
        self.python_scalars = get_python_scalars(agent)
        self.compiled: dict[tuple[Any, ...], Callable] = {}  # by the shape of obs, and explore
        self.call_count, self.is_eager = 0, False

    def __call__(self, obs: np.ndarray, explore: bool = False, *args: Any, **kwargs: Any) -> np.ndarray:
        if self.is_eager or args or kwargs:  # an edited act may take more arguments
            return self.agent.act(obs, explore, *args, **kwargs)
        self.call_count += 1
        is_due = self.call_count.bit_count() == 1 or self.call_count % VERIFY_EVERY == 0
        if (is_due or (obs.shape, explore) not in self.compiled) and not self.verify(obs, explore):
            tqdm.write("Acting eagerly, since Agent.act is not a fixed function of the observation and the weights")
            self.is_eager = True
            return self.agent.act(obs, explore)
        return self.run_compiled(obs, explore)

    def run_compiled(self, obs: np.ndarray, explore: bool) -> np.ndarray:
        obs_tensor = torch.from_numpy(np.ascontiguousarray(obs, np.float32)).to(self.agent.device)
        if (obs.shape, explore) not in self.compiled:
            self.compiled[obs.shape, explore] = self.compile_forward(obs_tensor, explore)
        [action] = self.compiled[obs.shape, explore](obs_tensor, *self.state.values())
        return action.numpy(force=True)

    def compile_forward(self, obs: Tensor, explore: bool) -> Callable:
        from ggd_td.kernels import get_compiler_options  # here, since loading the compiler takes seconds

        def forward(obs: Tensor, *state: Tensor) -> list[Tensor]:
            return [torch.func.functional_call(self.agent, dict(zip(self.state, state, strict=True)), (obs, explore))]

        inputs: list[Any] = [obs, *self.state.values()]
        graph = make_fx(forward, tracing_mode="fake")(*inputs)
        options = get_compiler_options() | {"fallback_random": True}  # the same noise as agent.act
        return torch._inductor.compile(graph, inputs, options)

    def verify(self, obs: np.ndarray, explore: bool) -> bool:
        try:
            with fork_rng(self.call_count):
                actual = self.run_compiled(obs, explore)
        except Exception:  # an edited forward can fail to trace in any way, and agent.act raises a real error again
            return False
        with fork_rng(self.call_count):
            expected = self.agent.act(obs, explore)
        is_close = actual.shape == np.shape(expected) and np.allclose(actual, expected, atol=1e-3, equal_nan=True)
        return is_close and get_python_scalars(self.agent) == self.python_scalars


def get_python_scalars(agent: Any) -> list[Any]:
    """Counters and schedules, which a trace holds as constants."""
    owners = (*agent.modules(), agent.args)
    return [x for owner in owners for x in vars(owner).values() if isinstance(x, int | float | np.generic)]
