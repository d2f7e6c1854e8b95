"""What a script's `train` asks of its run. Run and each script's StandaloneRun both implement it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
from torch import Tensor


@runtime_checkable
class RunInterface(Protocol):
    """A context manager, constructed from (args, make_env, on_evaluation). It saves on exit."""

    make_flat_env: ClassVar[Callable]  # (args, **kwargs) -> an environment with float32 observations (O,)
    load: ClassVar[Callable]  # (run_dir, make_env, Args, Agent) -> the run's environment and agent
    parse_args: ClassVar[Callable]  # as tyro.cli
    handle_exit: ClassVar[Callable]  # () -> the context manager around the script's main

    path: Path
    envs: Any  # a vector environment with same-step autoreset
    step: int  # environment steps so far
    stop_requested: bool
    next_log_step: int
    next_eval_step: int
    next_save_time: float  # by time.monotonic

    def start(self, agent: Any, buffer: Any = None) -> tuple[Callable, Callable]:
        """Restores any saved state. Returns agent.act and agent.update, or faster equivalents."""

    def record_step(self, next_obs: np.ndarray, info: dict[str, Any]) -> None:
        """Counts one step of every environment, and logs the episodes that ended."""

    def record(self, metrics: dict[str, Tensor], snapshot: bool = True) -> None:
        """Keeps an update's metrics for write_logs. Per-sample ones (..., B) are kept only if `snapshot`."""

    def write_logs(self) -> None: ...

    def evaluate(self) -> None: ...

    def save(self) -> None: ...
