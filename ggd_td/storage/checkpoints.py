"""Reads and writes agent.pt, best.pt and checkpoint.pt."""

import copy
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ggd_td.errors import InputError, require, reraise_as_input_error
from ggd_td.seeding import fork_rng
from ggd_td.storage import FORMAT
from ggd_td.storage.atomic import open_atomic
from ggd_td.storage.migrations import estimate_error_scale, migrate_agent_state
from ggd_td.storage.run_directory import SavedRun

State = dict[str, Any]


class Progress(NamedTuple):
    step: int  # from which the run would resume
    is_finished: bool  # its last evaluation included


def map_state(file: Path) -> State:
    """Memory-mapped. Keep no tensor of it: Windows cannot replace a file that is mapped."""
    with reraise_as_input_error(f"{file} is damaged or missing", Exception):  # damage surfaces as almost any error
        state = torch.load(file, "cpu", weights_only=True, mmap=True)
        require(isinstance(state["step"], int), "its step is not an integer")
        return state


def read_state(file: Path) -> State:
    """A copy of everything but the replay buffer."""
    return copy.deepcopy({key: value for key, value in map_state(file).items() if key != "buffer"})


def read_progress(run: SavedRun) -> Progress:
    file = run.path / "checkpoint.pt"
    state = map_state(file if file.exists() else get_agent_file(run))  # a standalone script writes no checkpoint
    return Progress(state["step"], get_evaluated_step(state) >= run.flags["total_timesteps"])


def get_evaluated_step(state: State) -> int:
    """The step of the latest evaluation. A standalone run and one from 0.3.0 do not record it."""
    return state["evaluated_at" if "evaluated_at" in state else "step"]


def get_agent_file(run: SavedRun, best: bool = False) -> Path:
    if best:
        require((run.path / "best.pt").is_file(), f"{run.path} has no best.pt, which a run writes when it evaluates")
        return run.path / "best.pt"
    file = run.path / "agent.pt"
    return file if file.exists() else run.path / "checkpoint.pt"  # formats 1 and 2 have no agent.pt


def verify_checksums(file: Path) -> None:
    with reraise_as_input_error(f"{file} is damaged", zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        require(not archive.testzip(), f"{file} is damaged: a checksum is wrong")


def load_agent_state(agent: Any, run: SavedRun, file: Path) -> State:
    """Loads the weights and statistics in `file` into `agent`, if they fit it. Returns the rest of read_state."""
    state = read_state(file)
    prefix = f"{run.path} was trained by other code, or with other networks"
    with reraise_as_input_error(prefix, RuntimeError, KeyError, InputError):
        weights = migrate_agent_state(state, agent)
        if "log_ent_coef" in weights and not getattr(agent.args, "autotune", True):
            weights["log_ent_coef"] = agent.log_ent_coef  # --ent-coef fixes it, whatever another run tuned it to
        agent.load_state_dict(weights)
        if "probes" in state:
            is_close = compute_probe_actions(agent, state["probes"]).isclose(state["probe_actions"], 1e-3, 1e-4)
            cause = "the same weights give other actions, as with another --activation or --norm-obs"
            require(is_close.float().mean() > 0.98, cause)  # a near tie may break the other way on another device
    if hasattr(agent, "error_scale") and "error_scale" not in state["agent"]:
        agent.error_scale.fill_(get_error_scale(agent, run, state))
    return state


def get_error_scale(agent: Any, run: SavedRun, state: State) -> float:
    """The loss's s, in units of agent.reward_scale, for the result of load_agent_state. 0 before the first update."""
    if "error_scale" in state["agent"]:
        return float(state["agent"]["error_scale"])
    return estimate_error_scale(run.path, run.flags, state["step"], float(agent.reward_scale))


def write_agent_state(file: Path, agent: Any, step: int, probes: list[np.ndarray], **extra_state: Any) -> None:
    """`probes` are observations (O,). Their actions are saved, so that a change of the code is detected."""
    if not all(parameter.isfinite().all() for parameter in agent.parameters()):
        raise FloatingPointError("non-finite weight")
    state: State = extra_state | {"format": FORMAT, "step": step, "agent": agent.state_dict()}
    if probes:
        state["probes"] = torch.tensor(np.stack(probes))
        state["probe_actions"] = compute_probe_actions(agent, state["probes"])
    with open_atomic(file) as stream:
        torch.save(state, stream)


def compute_probe_actions(agent: Any, obs: Tensor) -> Tensor:
    with fork_rng(0):
        return torch.tensor(agent.act(obs.numpy()))
