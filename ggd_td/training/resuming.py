"""Decides whether a directory holds this run, locks it, and restores its state."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from ggd_td.errors import require
from ggd_td.storage.buffers import load_buffer_state
from ggd_td.storage.checkpoints import State, load_agent_state, verify_checksums
from ggd_td.storage.flags import format_flag, get_flags
from ggd_td.storage.run_directory import SavedRun, normalize_newlines

# The flags that may change when a run is resumed. So may a field with metadata={"resumable": True}.
RESUMABLE_FLAGS = {"total_timesteps", "exp_name", "run_dir", "checkpoint_minutes"}
RESUMABLE_FLAGS |= {"eval_every", "eval_episodes", "eval_envs", "eval_cutoff"}
RESUMABLE_FLAGS |= {"async_envs", "cuda", "cuda_graph", "compile", "bf16"}
RESUMABLE_FLAGS |= {"track", "wandb_project_name", "wandb_entity"}


def find_previous_run(path: Path, script: str, args: Any) -> SavedRun | None:
    """The run in `path`, or None if `path` is empty or absent. Rejects a directory that holds anything else."""
    files = {file.name for file in path.glob("*")} - {"run.lock", "args.json.tmp"}
    if not files:
        return None
    was_killed_at_start = files - {"checkpoint.pt.tmp"} == {"args.json"}
    is_resumable = was_killed_at_start or files >= {"args.json", "checkpoint.pt"}
    require(
        is_resumable,
        f"{path} holds no run to resume, which needs args.json and checkpoint.pt: choose another --run-dir",
    )
    run = SavedRun.read(path)
    require(run.script == script, f"{path} holds a run of {run.script}.py")
    changes = describe_changes(run.build_args(type(args)), args)
    require(not changes, f"cannot resume {path}: {', '.join(changes)}")
    return run


def describe_changes(old_args: Any, new_args: Any) -> list[str]:
    resumable = RESUMABLE_FLAGS | {x.name for x in dataclasses.fields(new_args) if x.metadata.get("resumable")}
    old, new = get_flags(old_args), get_flags(new_args)
    changes = []
    for name in (name for name in old if old[name] != new[name] and name not in resumable):
        if name == "env_kwargs":  # its values may be credentials
            keys = [key for key in old[name] | new[name] if old[name].get(key, ...) != new[name].get(key, ...)]
            changes.append(f"--env-kwargs differs in {', '.join(keys)}")
        else:
            changes.append(f"{format_flag(name)} was {old[name]}")
    return changes


def acquire_lock(path: Path, stack: ExitStack) -> None:
    path.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(path / "run.lock", blocking=False, fallback_to_soft=False))
    except OSError as error:
        require(not isinstance(error, Timeout), f"another process is training in {path}")
        tqdm.write(f"{path} cannot be locked, so take care not to start it twice: {error}")


def restore_checkpoint(run: SavedRun, agent: Any, buffer: Any) -> State:
    """Loads checkpoint.pt into the agent, its optimizers and the buffer. Returns all of it but the buffer."""
    file = run.path / "checkpoint.pt"
    verify_checksums(file)
    state = load_agent_state(agent, run, file)
    for name, optimizer in agent.optimizers.items():
        optimizer.load_state_dict(state["optimizers"][name])
    if buffer is not None:
        load_buffer_state(buffer, run)
    return state


def report_source_change(run: SavedRun, source: bytes | None) -> None:
    saved_sources = run.read_sources()
    if source and saved_sources and normalize_newlines(source) != saved_sources[-1]:
        tqdm.write(
            f"The source of {run.script}.py differs from the copy saved in {run.path}. Resuming with the new source"
        )
