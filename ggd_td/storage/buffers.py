"""Saves and restores a script's replay buffer, as a part of checkpoint.pt."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggd_td.errors import require
from ggd_td.storage.checkpoints import State, map_state
from ggd_td.storage.migrations import migrate_buffer_state
from ggd_td.storage.run_directory import SavedRun


def get_buffer_state(buffer: Any) -> State:
    """The buffer's own state_dict if it has one, or else its arrays and numbers."""
    if hasattr(buffer, "state_dict"):
        return buffer.state_dict()
    state = {name: x for name, x in vars(buffer).items() if isinstance(x, np.ndarray | Tensor | int | float)}
    if "rows" in state and "added" in state:
        state["rows"] = buffer.rows[: buffer.added]  # the rest is empty
    return {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in state.items()}


def load_buffer_state(buffer: Any, run: SavedRun) -> None:
    """Restores the buffer from checkpoint.pt. Its capacity may differ, as it depends on total_timesteps."""
    file = run.path / "checkpoint.pt"
    require(file.exists(), f"{run.path} has no checkpoint.pt, which holds the replay buffer")
    checkpoint = map_state(file)
    require("buffer" in checkpoint, f"{file} holds no replay buffer")
    state = migrate_buffer_state(checkpoint, run.flags, buffer)
    if hasattr(buffer, "load_state_dict"):
        buffer.load_state_dict(state)
        return
    for name, saved in state.items():
        require(hasattr(buffer, name), f"{file} holds a replay buffer with `{name}`, which this script's lacks")
        current = getattr(buffer, name)
        if isinstance(current, Tensor):
            setattr(buffer, name, saved.to(current.device, copy=True))
        elif not isinstance(current, np.ndarray):
            setattr(buffer, name, saved)
        elif current.ndim and len(saved) <= len(current):
            require(
                saved.shape[1:] == current.shape[1:], f"{file} holds a replay buffer with other columns in `{name}`"
            )
            current[: len(saved)] = saved.numpy()
        else:
            setattr(buffer, name, saved.numpy().copy())
