"""What a run prints as it starts."""

from collections.abc import Iterator
from typing import Any

import torch

from ggd_td.storage.run_directory import SavedRun
from ggd_td.training.updates import estimate_workload

NOISY_ENVIRONMENTS = ("CartPole", "MountainCar", "LunarLander")


def describe_start(run: SavedRun, step: int, agent: Any) -> Iterator[str]:
    flags = run.flags
    parts = [f"{run.path}: at step {step:,} of {flags['total_timesteps']:,}", f"on {agent.device}"]
    uses_bf16 = getattr(getattr(agent, "critic", None), "bf16", None)
    if uses_bf16 is not None:
        parts.append(f"with the critics in {'bfloat16' if uses_bf16 else 'float32'}")
    parts.append(f"{estimate_workload(flags).updates_per_step:.3g} updates per environment step")
    yield ", ".join(parts)
    cpu_has_bf16 = any(x for name, x in torch.cpu.get_capabilities().items() if "bf16" in name)
    if uses_bf16 and agent.device.type == "cpu" and not cpu_has_bf16:
        yield "torch finds no bfloat16 instructions here, so --bf16 may slow the run down"
    if flags.get("noise") and flags["env_id"].split("-v")[0] not in NOISY_ENVIRONMENTS:
        yield f"No noise is defined for {flags['env_id']}: it runs unchanged"
