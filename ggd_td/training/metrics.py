"""The progress bar, TensorBoard's scalars and the snapshots of TD errors."""

import math
import time
from collections import defaultdict, deque
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ggd_td.formatting import format_return
from ggd_td.storage.snapshots import delete_snapshots_after, find_snapshots, write_snapshot

LOG_EVERY = 1_000  # steps
SNAPSHOT_SIZE = 8_192  # samples


class MetricLogger:
    def __init__(self, run_dir: Path, step: int, total_timesteps: int, stack: ExitStack) -> None:
        while any(run_dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.1)  # TensorBoard orders a directory's logs by the second in which each began
        # Drop what an interrupted run logged after its last checkpoint: those steps are repeated.
        self.writer = stack.enter_context(SummaryWriter(str(run_dir), purge_step=step + 1)).file_writer
        delete_snapshots_after(run_dir, step)
        self.progress_bar = stack.enter_context(tqdm(initial=step, total=total_timesteps, unit="step", disable=None))
        self.run_dir, self.has_snapshot = run_dir, bool(find_snapshots(run_dir))
        self.logged_step, self.first_step, self.start_time = step, step, time.perf_counter()
        self.next_log_step = (step // LOG_EVERY + 1) * LOG_EVERY
        self.scalars: dict[str, list[Tensor]] = defaultdict(list)
        self.batches: dict[str, deque[Tensor]] = {}

    def add_scalars(self, tags: dict[str, Any], step: int) -> None:
        """As one event, since each costs as much as a step of a simple environment."""
        values = [{"tag": tag, "simple_value": x} for tag, x in tags.items()]
        self.writer.add_summary(Summary(value=values), step)

    def write_episode(self, scalars: dict[str, float], step: int) -> None:
        self.add_scalars({f"charts/{name}": x for name, x in scalars.items()}, step)
        self.progress_bar.set_postfix_str(f"return={format_return(scalars['episodic_return'])}", refresh=False)

    def record(self, metrics: dict[str, Tensor], snapshot: bool) -> None:
        """Keeps scalars until the next write, and the latest per-sample values (..., B) for a snapshot."""
        for name, x in metrics.items():
            x = x.detach() if x.requires_grad else x
            if x.ndim == 0:
                self.scalars[name].append(x)
            elif snapshot:
                if name not in self.batches:
                    self.batches[name] = deque(maxlen=math.ceil(SNAPSHOT_SIZE / x.shape[-1]))
                self.batches[name].append(x)
        if self.batches and not self.has_snapshot:
            self.next_log_step = 0  # the first update gets a snapshot

    def write(self, step: int, snapshot: bool = False) -> None:
        joined = {name: torch.cat(list(x), -1).float() for name, x in self.batches.items()}
        samples = {name: x[..., -SNAPSHOT_SIZE:].numpy(force=True) for name, x in joined.items()}
        self.next_log_step = (step // LOG_EVERY + 1) * LOG_EVERY
        if step > self.logged_step:
            self.write_scalars(step, samples)
        if samples and (snapshot or not self.has_snapshot):
            write_snapshot(self.run_dir, step, samples)
            self.has_snapshot = True

    def write_scalars(self, step: int, samples: dict[str, np.ndarray]) -> None:
        scalars = {name: torch.stack(x).float().mean().item() for name, x in self.scalars.items()}
        self.scalars.clear()
        self.logged_step = step
        for name, mean in scalars.items():
            if not math.isfinite(mean):
                raise FloatingPointError(f"non-finite {name}")
        scalars["charts/SPS"] = (step - self.first_step) / (time.perf_counter() - self.start_time)
        scalars |= summarize_samples(samples)
        self.add_scalars({name if "/" in name else f"uncertainty/{name}": x for name, x in scalars.items()}, step)


def summarize_samples(samples: dict[str, np.ndarray]) -> dict[str, float]:
    """The TD errors' excess kurtosis. For the rest, the mean and the coefficient of variation."""
    scalars: dict[str, float] = {}
    for name, x in samples.items():
        mean, std = x.mean(dtype=float), x.std(dtype=float)
        if name != "td_error":
            scalars |= {f"{name}_mean": mean, f"{name}_cv": std / (abs(mean) or math.inf)}
        elif std > 0:
            scalars["td_error_kurtosis"] = np.square(np.square((x - mean) / std)).mean() - 3
    return scalars
