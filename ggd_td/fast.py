"""Makes any script's update fast: compilation, CUDA graphs and the allocator.

It asks of an agent only `update(batch)`, `optimizers`, `device`, and `compile` and `cuda_graph` in its `args`.
"""

import ctypes
import gc
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from tqdm import tqdm

Metrics = dict[str, Tensor]

# From docs/performance.md: what compiling costs, and the seconds that it saves per update and per weight and sample.
COMPILE_SECONDS, SAVED_PER_UPDATE, SAVED_PER_MULTIPLICATION = 20, 1e-3, 2.5e-11
WARMUP_CALLS = 2  # before a CUDA graph is captured


class FastUpdate:
    """Does what agent.update does. Call that once first, since it creates the optimizers' state."""

    def __init__(self, agent: Any, updates: float, batch_size: float, error_type: type[Exception] = ValueError) -> None:
        self.agent, self.error_type = agent, error_type
        self.groups = [group for optimizer in agent.optimizers.values() for group in optimizer.param_groups]
        # As tensors, the learning rates can follow a schedule inside a graph.
        self.learning_rates = [torch.zeros((), device=agent.device) for _ in self.groups]
        self.layout: list[Any] = []  # of the first batch. Any other, such as PPO's short last one, runs eagerly
        self.call_count = 0
        self.compiled: Callable | None = None
        self.graph: CudaGraph | None = None
        if agent.args.compile or (agent.args.compile is None and should_compile(agent, updates, batch_size)):
            self.compile()

    def __enter__(self) -> Self:
        retain_freed_memory()
        torch.set_flush_denormal(True)  # Adam's moments for dead units become denormal, and slow
        return self

    def __exit__(self, *_: object) -> None:
        torch.set_flush_denormal(False)
        self.graph = None  # freed now, and not in the middle of a later run's capture

    def __call__(self, batch: Sequence[Tensor]) -> Metrics:
        uses_graph = self.agent.device.type == "cuda" and self.agent.args.cuda_graph
        layout = [(x.shape, x.stride()) for x in batch]
        self.layout = self.layout or layout
        if not (self.compiled or uses_graph) or layout != self.layout:
            return self.agent.update(batch)
        for learning_rate, group in zip(self.learning_rates, self.groups, strict=True):
            learning_rate.fill_(group["lr"])
        if uses_graph and self.call_count == WARMUP_CALLS:
            self.capture(batch)
        self.call_count += 1
        if self.graph:
            if self.get_python_scalars() != self.captured_scalars:
                raise self.error_type("a counter or schedule needs --no-cuda-graph")
            return self.graph.replay(batch)
        return self.run_update(batch)

    def run_update(self, batch: Sequence[Tensor]) -> Metrics:
        if self.compiled:
            optimizers, self.agent.optimizers = self.agent.optimizers, self.traceable_optimizers
            for optimizer in self.traceable_optimizers.values():
                optimizer.zero_grad()  # an eager update leaves gradients, which the tracer would guard on
            try:
                return self.compiled(batch)
            except get_compiler_error_types() as error:  # raised before the graph runs, so nothing has changed
                self.fall_back_to_eager(describe_compiler_error(error))
            finally:
                self.agent.optimizers = optimizers
        return self.agent.update(batch)

    def compile(self) -> None:
        if reason := get_compile_error(self.agent):
            return self.fall_back_to_eager(reason)
        from ggd_td.kernels import get_compiler_options  # here, since loading the compiler takes seconds

        tqdm.write("Compiling the update, which takes up to a minute. --no-compile skips it")
        learning_rates = iter(self.learning_rates)
        optimizers = self.agent.optimizers
        self.traceable_optimizers = {name: TraceableAdam(x, learning_rates) for name, x in optimizers.items()}
        torch.compiler.reset()  # or earlier runs in this process count towards the recompile limit
        compiled = torch.compile(self.agent.update, fullgraph=True, dynamic=False, options=get_compiler_options())
        # One graph only: an update that counts its calls would need a new one at every step.
        self.compiled = torch._dynamo.config.patch(trace_autograd_ops=True, recompile_limit=1)(compiled)

    def fall_back_to_eager(self, reason: str) -> None:
        if self.agent.args.compile:
            raise self.error_type(f"--compile {reason}")
        tqdm.write(f"Using eager updates, since compiling {reason}")
        self.compiled = None

    def capture(self, batch: Sequence[Tensor]) -> None:
        try:
            with make_capturable([] if self.compiled else self.groups, self.learning_rates):
                self.graph = CudaGraph(self.run_update, batch)
        except Exception as error:
            raise self.error_type(f"this update needs --no-cuda-graph: {error}") from error
        self.captured_scalars = self.get_python_scalars()

    def get_python_scalars(self) -> list[Any]:
        """Those of the agent and its optimizers, but for the learning rates. A replay would not see them change."""
        options = [x for group in self.groups for name, x in group.items() if name != "lr"]
        return [x for x in (*vars(self.agent).values(), *options) if isinstance(x, int | float | str | np.generic)]


def should_compile(agent: Any, update_count: float, batch_size: float) -> bool:
    """From sizes, and not from a timing, so that one seed always gives the same weights."""
    weight_count = sum(x.numel() for x in agent.parameters() if x.requires_grad)
    saved_per_update = SAVED_PER_UPDATE + SAVED_PER_MULTIPLICATION * weight_count * batch_size
    return update_count * saved_per_update > COMPILE_SECONDS


def get_compile_error(agent: Any) -> str | None:
    if any(type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) for optimizer in agent.optimizers.values()):
        return "needs Adam or AdamW"
    try:
        torch.compile(torch.sin)(torch.zeros(1, device=agent.device))
    except RuntimeError as error:  # such as a missing C++ compiler
        return describe_compiler_error(error)
    return None


def get_compiler_error_types() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def describe_compiler_error(error: Exception) -> str:
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return "needs an update that is the same at every call, with no counter or schedule"
    return "failed: " + str(error).strip().partition("\n")[0]


class TraceableAdam:
    """Steps an Adam's state with the functional Adam, since the optimizer's own methods break the compiled graph."""

    def __init__(self, optimizer: torch.optim.Adam, learning_rates: Iterator[Tensor]) -> None:
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        self.learning_rates = [next(learning_rates) for _ in self.param_groups]

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group, learning_rate in zip(self.param_groups, self.learning_rates, strict=True):
            parameters = [x for x in group["params"] if x.grad is not None]
            states = [self.state[x] for x in parameters]
            adam(
                params=parameters,
                grads=[x.grad for x in parameters],
                exp_avgs=[state["exp_avg"] for state in states],
                exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                max_exp_avg_sqs=[state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
                state_steps=[state["step"] for state in states],
                foreach=False,
                capturable=True,  # keeps the bias correction in tensors
                lr=learning_rate,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{
                    name: group[name]
                    for name in ("amsgrad", "eps", "maximize", "weight_decay", "decoupled_weight_decay")
                },
            )
        self.zero_grad()  # so that the graph need not write the gradients out


class CudaGraph:
    """The kernels that one update launches, captured once."""

    def __init__(self, update: Callable, batch: Sequence[Tensor]) -> None:
        # The same strides, or a compiled update would need a second graph.
        self.inputs = [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in batch]
        self.graph = torch.cuda.CUDAGraph()
        gc.collect()  # freeing an older graph during this capture would break it
        with torch.cuda.graph(self.graph):
            self.outputs = update(batch._make(self.inputs) if hasattr(batch, "_make") else self.inputs)

    def replay(self, batch: Sequence[Tensor]) -> Metrics:
        torch._foreach_copy_(self.inputs, list(batch))
        self.graph.replay()
        return {name: x.clone() for name, x in self.outputs.items()}


@contextmanager
def make_capturable(groups: list[dict[str, Any]], learning_rates: list[Tensor]) -> Iterator[None]:
    """Lets torch's optimizers be captured. Their options are restored, so that checkpoints load on any device."""
    originals = [dict(group) for group in groups]
    for group, learning_rate in zip(groups, learning_rates, strict=False):
        group.update(capturable=True, lr=learning_rate)
    try:
        yield
    finally:
        for group, original in zip(groups, originals, strict=True):
            group.update(original)


def retain_freed_memory() -> None:
    """glibc returns each large tensor to the system, and the next update then pays for every page again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)  # the most that it accepts
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
