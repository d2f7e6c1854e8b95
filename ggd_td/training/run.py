"""Run: one training run's environments, directory, logs and evaluations. interface.py states its contract."""

import functools
import math
import re
import shlex
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ggd_td.episodes import evaluate_policy
from ggd_td.errors import InputError
from ggd_td.formatting import format_return
from ggd_td.scripts import load_run
from ggd_td.storage.buffers import get_buffer_state
from ggd_td.storage.checkpoints import get_evaluated_step, read_state, write_agent_state
from ggd_td.storage.flags import get_flags
from ggd_td.storage.run_directory import SavedRun
from ggd_td.training import command_line, environments, resuming, signals
from ggd_td.training.metrics import MetricLogger
from ggd_td.training.notices import describe_start
from ggd_td.training.tracking import start_tracking
from ggd_td.training.updates import build_fast_methods, estimate_workload
from ggd_td.training.validation import validate_args
from ggd_td.training.vector_envs import open_eval_envs, open_training_envs
from ggd_td.training.warm_start import initialize_from_run

PROBE_COUNT = 64  # recent observations that are saved with their actions
LIBRARIES = ("gymnasium", "mujoco", "numpy", "torch")


class Run:
    make_flat_env = staticmethod(environments.make_flat_env)
    load = staticmethod(load_run)
    parse_args = staticmethod(command_line.parse_args)
    handle_exit = staticmethod(command_line.handle_exit)

    def __init__(self, args: Any, make_env: Callable, on_evaluation: Callable | None = None) -> None:
        """Writes nothing: until `start`, invalid input leaves no directory behind."""
        validate_args(args)
        self.args, self.on_evaluation = args, on_evaluation
        self.script, self.source = read_script(make_env)
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.path = Path(args.run_dir or "runs/" + re.sub(r"[^\w.=+-]", "_", name)).expanduser()
        self.step, self.evaluated_at, self.next_save_time = 0, 0, math.inf
        self.is_started, self.is_stopped_by_callback = False, False
        self.best: dict[str, float] = {}  # the returns in best.pt
        self.probes: deque[np.ndarray] = deque(maxlen=PROBE_COUNT)
        with ExitStack() as stack:
            self.previous_run = resuming.find_previous_run(self.path, self.script, args)
            if self.previous_run:
                resuming.acquire_lock(self.path, stack)
            self.envs = open_training_envs(args, make_env, stack)
            self.eval_envs = open_eval_envs(args, make_env, stack)
            self.stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        self.stack.__exit__(error_type, error, traceback)
        if isinstance(error, MemoryError) and not self.is_started:
            raise InputError(f"lower --buffer-size, or give features in place of images: {error}") from error

    def start(self, agent: Any, buffer: Any = None) -> tuple[Callable, Callable]:
        args, self.agent, self.buffer = self.args, agent, buffer
        if self.previous_run and (self.path / "checkpoint.pt").exists():
            self.restore(self.previous_run)
        elif args.init_from:
            initialize_from_run(agent, self.envs, args)
        if self.evaluated_at >= args.total_timesteps:
            tqdm.write(f"{self.path}: finished at step {self.step:,}")
            return agent.act, agent.update

        run = self.describe_run()
        for line in describe_start(run, self.step, agent):
            tqdm.write(line)
        if self.previous_run:
            resuming.report_source_change(self.previous_run, self.source)
        act, update = build_fast_methods(
            agent, estimate_workload(run.flags), args.total_timesteps - self.step, self.stack
        )
        if args.track:  # before the directory is written, as it may fail
            start_tracking(run, self.stack)
        self.write_directory(run)
        self.logger = MetricLogger(self.path, self.step, args.total_timesteps, self.stack)
        self.stack.push(self.save_on_exit)
        self.is_started = True
        if self.step >= args.total_timesteps:  # it was interrupted in its last evaluation
            self.evaluate()
        return act, update

    def restore(self, run: SavedRun) -> None:
        state = resuming.restore_checkpoint(run, self.agent, self.buffer)
        self.step, self.evaluated_at = state["step"], get_evaluated_step(state)
        self.probes.extend(np.asarray(state.get("probes", [])))
        self.envs.recent_rewards.extend(np.asarray(state.get("recent_rewards", [])).tolist())
        if (self.path / "best.pt").exists():
            best_state = read_state(self.path / "best.pt")
            self.best = {name: x for name, x in best_state.items() if name.endswith("_return")}

    def describe_run(self) -> SavedRun:
        previous, run_id, totals = self.previous_run, uuid.uuid4().hex, []
        if previous:
            run_id, totals = previous.id or run_id, list(previous.previous_total_timesteps)
            if self.step and previous.flags["total_timesteps"] != self.args.total_timesteps:
                totals.append(previous.flags["total_timesteps"])
        return SavedRun(self.path, self.script, get_flags(self.args), run_id, totals, max(len(self.eval_envs), 1))

    def write_directory(self, run: SavedRun) -> None:
        if not self.previous_run:
            resuming.acquire_lock(self.path, self.stack)
        run.write(versions={name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules})
        self.write_checkpoint()
        if not (self.path / "agent.pt").exists():  # after a kill, it may be newer than the checkpoint
            self.write_agent("agent.pt")
        if self.source:
            run.write_source(self.source, self.step)

    @property
    def stop_requested(self) -> bool:
        return bool(signals.received_signals) or self.is_stopped_by_callback

    @property
    def next_log_step(self) -> int:
        return self.logger.next_log_step

    @property
    def next_eval_step(self) -> int:
        return min((self.evaluated_at // self.args.eval_every + 1) * self.args.eval_every, self.args.total_timesteps)

    def record_step(self, next_obs: np.ndarray, info: dict[str, Any]) -> None:
        self.step += len(next_obs)
        self.logger.progress_bar.update(len(next_obs))
        self.probes.append(next_obs[0])
        if "final_info" in info:
            for scalars in info["final_info"]["scalars"][info["_final_info"]]:
                self.logger.write_episode(dict(scalars), self.step)

    def record(self, metrics: dict[str, Tensor], snapshot: bool = True) -> None:
        self.logger.record(metrics, snapshot)

    def write_logs(self) -> None:
        self.logger.write(self.step)

    def evaluate(self) -> None:
        """Also writes agent.pt and a snapshot of TD errors, and best.pt if this is the best agent so far."""
        args = self.args
        self.logger.write(self.step, snapshot=True)
        self.write_agent("agent.pt")
        if not self.eval_envs:
            self.evaluated_at = self.step
            return
        returns, scalars = evaluate_policy(
            self.eval_envs, self.agent.act, args.eval_episodes, args.seed, args.eval_cutoff
        )
        self.evaluated_at = self.step
        means = {name: float(np.mean(x)) for name, x in scalars.items()} | {"episodic_return": float(returns.mean())}
        self.logger.add_scalars({f"eval/{name}": x for name, x in means.items()}, self.step)
        self.update_best(means)
        mean, std = format_return(returns.mean()), format_return(returns.std())
        line = f"step {self.step:,}: evaluation return {mean} +- {std}"
        others = [f"{name} {format_return(means[name])}" for name in ("true_return", "raw_return") if name in means]
        tqdm.write(", ".join([line, *others]))
        self.is_stopped_by_callback = bool(
            self.on_evaluation and self.on_evaluation(self.step, means["episodic_return"])
        )

    def update_best(self, means: dict[str, float]) -> None:
        returns = {"mean_return": means["episodic_return"]}
        if "true_return" in means:
            returns["true_return"] = means["true_return"]
        criterion = "true_return" if "true_return" in returns else "mean_return"  # the latter includes reward noise
        if returns[criterion] >= self.best.get(criterion, -math.inf):
            self.write_agent("best.pt", **returns)
            self.best = returns

    def save(self) -> None:
        self.logger.write(self.step)  # which raises if a loss is not finite
        self.logger.writer.flush()
        self.write_checkpoint()
        self.write_agent("agent.pt")

    def write_checkpoint(self) -> None:
        state = {"optimizers": {name: optimizer.state_dict() for name, optimizer in self.agent.optimizers.items()}}
        if self.buffer is not None:
            state["buffer"] = get_buffer_state(self.buffer)
        self.write_agent("checkpoint.pt", evaluated_at=self.evaluated_at, **state)
        self.next_save_time = time.monotonic() + 60 * self.args.checkpoint_minutes

    def write_agent(self, file_name: str, **extra_state: Any) -> None:
        extra_state["recent_rewards"] = torch.tensor(list(self.envs.recent_rewards))
        write_agent_state(self.path / file_name, self.agent, self.step, list(self.probes), **extra_state)

    def save_on_exit(self, _: Any, error: BaseException | None, __: Any) -> None:
        failed_step = self.step + self.args.num_envs
        is_env_error = isinstance(error, environments.NonFiniteEnvError)
        if isinstance(error, FloatingPointError) and not is_env_error:
            raise FloatingPointError(f"{error} by step {failed_step}. The last checkpoint is unchanged") from None
        self.save()
        if self.evaluated_at < self.args.total_timesteps:
            self.logger.write(self.step, snapshot=True)
            flag = shlex.join(["--run-dir", str(self.path)])
            tqdm.write(f"Saved at step {self.step:,}. To resume, repeat the command with {flag}")
        if is_env_error:
            raise FloatingPointError(f"{error} from the environment by step {failed_step}") from None


@functools.cache  # a later run in this process executes the same code, even if the file has been edited
def read_script(make_env: Callable) -> tuple[str, bytes | None]:
    """The name and source of the script that defines `make_env`. A notebook cell has no source."""
    path = make_env.__globals__["SCRIPT"]
    return path.stem, path.read_bytes() if path.suffix else None
