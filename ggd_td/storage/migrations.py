"""Everything that knows of formats 1 and 2. Files are migrated in memory as they are read."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ggd_td.storage import FORMAT
from ggd_td.storage.arrays import read_array_names, read_arrays
from ggd_td.storage.snapshots import find_snapshots

LATEST_SAMPLE_COUNT = 2048  # of a snapshot. In PPO, earlier samples are from older rollouts

# For each old format: a flag that identifies an algorithm or the loss, and the values of the flags added since.
ADDED_FLAGS: dict[int, dict[str, dict[str, Any]]] = {
    1: {
        "env_id": {"eval_cutoff": 100_000},
        "critic_loss": {"loc_head": False},
        "q_lr": {"bf16": False, "norm_obs": False, "norm_reward": False},
        "gae_lambda": {"clip_critic": True, "norm_adv_over": "minibatch"},
        "start_e": {"layer_norm": False, "shared_argmax": False, "norm_obs": False, "norm_reward": False},
    },
    2: {
        "env_id": {"env_wrappers": [], "eval_envs": 1},
        "q_lr": {"twin_critics": True, "target_entropy_scale": 1.0, "n_step": 1},
        "start_e": {"anneal_lr": False},
    },
}
MIGRATED_FLAG_NAMES = {name for groups in ADDED_FLAGS.values() for group in groups.values() for name in group}


def migrate_flags(flags: dict[str, Any], run_format: int) -> dict[str, Any]:
    """Adds the flags that the run lacks, with the values that it had."""
    migrated = dict(flags)
    for old_format in range(run_format, FORMAT):
        for marker, added in ADDED_FLAGS[old_format].items():
            if marker in flags:
                migrated = added | migrated
    if run_format == 1 and flags.get("min_effective_batch") == 1:
        migrated["min_effective_batch"] = 0  # 1 was one sample, and is now the whole batch
    return migrated


def migrate_agent_state(state: dict[str, Any], agent: Any) -> dict[str, Any]:
    """The state_dict for `agent`, from a file of any format."""
    weights = dict(state["agent"])
    if "format" not in state:  # in format 1, only PPO had normalizers, and it nested their statistics
        for key, initial_value in agent.named_buffers():
            owner, _, statistic = key.rpartition(".")
            if statistic in ("count", "mean", "var"):
                weights.setdefault(key, weights.get(f"{owner}._extra_state", {}).get(statistic, initial_value))
        weights = {key: x for key, x in weights.items() if "normalizer._extra" not in key}
    if state.get("format", 1) < 3:
        for key, initial_value in agent.named_buffers():
            owner, _, name = key.rpartition(".")
            if name == "scale" and f"{owner}.var" in weights:  # the old divisor, so that actions do not change
                weights.setdefault(key, (weights[f"{owner}.var"] + 1e-8).sqrt())
            if key == "error_scale":
                weights.setdefault(key, initial_value)  # estimate_error_scale needs the loaded agent
    return weights


def migrate_buffer_state(state: dict[str, Any], flags: dict[str, Any], buffer: Any) -> dict[str, Any]:
    """The buffer's part of a checkpoint. Before format 3, SAC's rows had no last column for the discount."""
    saved = state["buffer"]
    has_old_rows = state.get("format", 1) < 3 and "rows" in saved and hasattr(buffer, "rows")
    if has_old_rows and saved["rows"].shape[1] + 1 == buffer.rows.shape[1]:
        rows = saved["rows"].new_full((len(saved["rows"]), buffer.rows.shape[1]), flags["gamma"])
        rows[:, :-1] = saved["rows"]
        return saved | {"rows": rows}
    return saved


def estimate_error_scale(run_dir: Path, flags: dict[str, Any], step: int, reward_scale: float) -> float:
    """Formats 1 and 2 saved no error scale, so it comes from the snapshot nearest to `step`. 0 if there is none."""
    if flags.get("reduction") != "stable":
        return 1.0
    snapshots = find_snapshots(run_dir)
    if not snapshots:
        return 0.0
    nearest_step = min(snapshots, key=lambda snapshot_step: abs(snapshot_step - step))
    if nearest_step != step:
        cause = (
            f"{run_dir} saved no error scale at step {step:,}, and its nearest snapshot is from step {nearest_step:,}"
        )
        warnings.warn(f"{cause}, so every aleatoric value may be off by one common factor", stacklevel=1)
    file = snapshots[nearest_step]
    magnitude = float(np.abs(read_arrays(file)["td_error"][..., -LATEST_SAMPLE_COUNT:]).mean(dtype=float))
    return magnitude if has_normalized_errors(flags, file) else magnitude / reward_scale


def has_normalized_errors(flags: dict[str, Any], snapshot_file: Path) -> bool:
    """In format 1, PPO saved TD errors in units of normalized rewards. A resumed run holds both kinds."""
    return bool(flags.get("norm_reward")) and "format" not in read_array_names(snapshot_file)
