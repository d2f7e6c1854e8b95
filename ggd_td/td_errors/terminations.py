"""Checks a saved SAC or DQN critic where its true value is known: at a termination, Q should equal the last reward.

    python benchmarks/terminations.py runs/hopper

The statistics are over batches from the saved replay buffer, and over all members (of the first twin, if any).
"""

import math
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import tyro

from ggd_td.errors import exit_on_input_error, require, reraise_as_input_error
from ggd_td.formatting import format_return
from ggd_td.parsing import Count, check_count
from ggd_td.scripts import import_run_script, restore_agent
from ggd_td.storage.run_directory import SavedRun

MAX_SAMPLES = 2**18
REQUIRED_BATCH_FIELDS = ("obs", "action", "terminated")
LABELS = {
    "share_of_samples": "terminations' fraction of the samples",
    "share_of_weight": "terminations' fraction of the regularizer's weights w",
    "median_error": "median absolute error of Q at a termination",
    "median_q": "median Q",
    "largest_error": "largest absolute TD error",
}


@dataclass
class Args:
    run_dirs: tyro.conf.Positional[list[Path]]
    """run directories"""
    batches: Count = 200
    """batches to sample from each replay buffer, of the run's --batch-size, up to 262,144 samples in total"""
    script: Path | None = None
    """the runs' script (default: the file of its name in the working directory, or else the built-in one)"""


def has_replay_buffer(run: SavedRun) -> bool:
    return "buffer_size" in run.flags


def measure_terminations(run: SavedRun, batch_count: int = 200, script_file: Path | None = None) -> dict[str, Any]:
    """The checkpoint's step, and the statistics in LABELS. One that does not apply is None."""
    require(has_replay_buffer(run), f"{run.path} has no replay buffer to check: it is a run of {run.script}.py")
    checkpoint_file = run.path / "checkpoint.pt"  # agent.pt may be newer than the buffer
    cause = "A script that runs without ggd_td writes none"
    require(checkpoint_file.is_file(), f"{run.path} has no checkpoint.pt, which holds the replay buffer. {cause}")
    script = import_run_script(run, script_file)
    batch_fields = getattr(getattr(script, "Batch", None), "_fields", ())
    for name in REQUIRED_BATCH_FIELDS:
        require(name in batch_fields, f"{script.__file__} has no Batch with the field `{name}`")
    env, agent, state = restore_agent(script, run, file=checkpoint_file)
    env.close()
    errors, values, weights, terminated = evaluate_batches(agent, restore_buffer(script, run, agent), batch_count)
    return {
        "source": str(run.path),
        "step": state["step"],
        "share_of_samples": terminated.float().mean().item(),
        "share_of_weight": (weights[terminated].sum() / weights.sum()).item() if weights.any() else None,
        "median_error": errors[:, terminated].median().item() if terminated.any() else None,
        "median_q": values.median().item(),
        "largest_error": errors.max().item(),
    }


def restore_buffer(script: ModuleType, run: SavedRun, agent: Any) -> Any:
    """Rejects a buffer of another layout, which may be empty or sample non-uniformly."""
    from ggd_td.storage.buffers import get_buffer_state, load_buffer_state  # here, since it imports torch

    require(hasattr(script, "ReplayBuffer"), f"{script.__file__} has no ReplayBuffer")
    buffer = script.ReplayBuffer(agent.args, agent)
    with reraise_as_input_error(f"the replay buffer of {run.path} lacks a key that {script.__file__} reads", KeyError):
        load_buffer_state(buffer, run)
    state = get_buffer_state(buffer)
    require("rows" in state, f"the replay buffer of {run.path} has the keys {sorted(state)}, and no `rows`")
    require(len(state["rows"]), f"{run.path} has saved no transitions yet")
    return buffer


def evaluate_batches(agent: Any, buffer: Any, batch_count: int) -> tuple[Any, Any, Any, Any]:
    """Absolute TD errors (K, N) and values (K, N), in the environment's units. Then w (N,) and terminated (N,)."""
    import torch  # here, so that an array file is analyzed without waiting for it

    from ggd_td.seeding import fork_rng

    args = agent.args
    batch_count = min(batch_count, math.ceil(MAX_SAMPLES / args.batch_size))
    # Preallocated: small tensors allocated between the networks' large activations would fragment the heap.
    errors, values = torch.zeros(2, args.num_critics, batch_count, args.batch_size)
    weights, terminated = torch.zeros(2, batch_count, args.batch_size)
    with torch.no_grad(), fork_rng(0):
        for index in range(batch_count):
            batch = buffer.sample(args.batch_size)
            target = agent.td_target(batch)
            value, _ = agent.predict(batch.obs, batch.action)
            value = value.reshape(-1, *target.shape)[0]  # the first twin, if there are twins
            errors[:, index] = agent.reward_scale * (target - value).abs()
            values[:, index] = agent.reward_scale * value
            terminated[index] = batch.terminated.flatten()
            if hasattr(args, "loss"):
                weights[index] = args.loss.sample_weights(target, value, args.gamma).flatten()
    return errors.flatten(1), values.flatten(1), weights.flatten(), terminated.flatten().bool()


def format_terminations(statistics: dict[str, Any]) -> str:
    lines = [f"{statistics['source']}, at step {statistics['step']:,}"]
    for key, label in LABELS.items():
        if (value := statistics[key]) is not None:
            text = f"{100 * value:.3g}%" if key.startswith("share") else format_return(value)
            lines.append(f"  {label}: {text}")
    return "\n".join(lines)


def main() -> None:
    with exit_on_input_error():
        args = tyro.cli(Args, description=__doc__)
        require(args.run_dirs, "name at least one run directory")
        check_count("--batches", args.batches, 1, 1e9)
        for path in args.run_dirs:
            run = SavedRun.read(path.expanduser())
            print(format_terminations(measure_terminations(run, args.batches, args.script)))
