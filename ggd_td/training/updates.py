"""Chooses the fast forms of an agent's act and update, and asks for slow diagnostics at intervals."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from ggd_td.errors import InputError
from ggd_td.fast import FastUpdate
from ggd_td.storage.flags import Flags
from ggd_td.training.acting import FastAct

DIAGNOSE_EVERY = 250  # updates


class Workload(NamedTuple):
    updates_per_step: float
    batch_size: float


def estimate_workload(flags: Flags) -> Workload:
    if flags.keys() >= {"num_steps", "num_minibatches", "update_epochs"}:
        batch_size = flags["num_envs"] * flags["num_steps"] / flags["num_minibatches"]
        return Workload(flags["update_epochs"] / batch_size, batch_size)
    steps_per_round = flags.get("train_frequency", flags["num_envs"])
    return Workload(flags.get("gradient_steps", 1) / steps_per_round, flags.get("batch_size", 1))


def build_fast_methods(
    agent: Any, workload: Workload, remaining_steps: int, stack: ExitStack
) -> tuple[Callable, Callable]:
    """The equivalents of agent.act and agent.update."""
    update_count = workload.updates_per_step * remaining_steps
    fast_update = stack.enter_context(FastUpdate(agent, update_count, workload.batch_size, InputError))
    call_counter = itertools.count()

    def update(batch: Any) -> dict[str, Tensor]:
        # The first call is eager too, which creates the optimizers' state.
        return fast_update(batch) if next(call_counter) % DIAGNOSE_EVERY else agent.update(batch, diagnose=True)

    return (FastAct(agent) if fast_update.compiled else agent.act), update
