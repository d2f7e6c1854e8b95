"""Finds and imports a training script. Nothing inside a run directory is imported unless the user names it."""

import copy
import dataclasses
import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from ggd_td.errors import InputError, is_user_env_error, require
from ggd_td.storage.run_directory import SavedRun, is_run_directory

SCRIPTS = ("sac_continuous", "sac_ggd_biev", "ppo_continuous", "ppo_ggd_biev", "ppo_discrete_noisy", "dqn_ggd_biev")
SCRIPT_DIRECTORY = Path(__file__).resolve().parent.parent


class RestoredAgent(NamedTuple):
    env: Any  # from the script's make_env. The caller closes it
    agent: Any  # the script's Agent, on the CPU
    state: dict[str, Any]  # from storage.checkpoints.load_agent_state


def find_script(name: str) -> Path | None:
    """The script of this name in the working directory, or else ours."""
    file = Path(f"{name}.py")
    if file.is_file() and not is_in_run_directory(file):
        return file.resolve()
    return SCRIPT_DIRECTORY / file if name in SCRIPTS else None


def import_run_script(run: SavedRun, script_file: Path | None = None) -> ModuleType:
    """The script that can load this run's agent."""
    check_imported_modules(run)
    file = script_file.expanduser() if script_file else find_script(run.script)
    if file is None:
        raise InputError(f"{run.path} was made by {run.script}.py, which is not here: name it with --script")
    return import_script(file)


def restore_agent(script: ModuleType, run: SavedRun, best: bool = False, file: Path | None = None) -> RestoredAgent:
    """The run's latest or best agent, or else the one in `file`."""
    return build_saved_agent(run, script.make_env, script.Args, script.Agent, best, file)


def load_run(run_dir: Path, make_env: Any, args_class: Any, agent_class: Any) -> tuple[gym.Env, Any]:
    """For a script's load_agent: the run's environment, and its latest agent on the CPU."""
    env, agent, _ = build_saved_agent(SavedRun.read(run_dir.expanduser()), make_env, args_class, agent_class)
    return env, agent


def build_saved_agent(
    run: SavedRun, make_env: Any, args_class: Any, agent_class: Any, best: bool = False, file: Path | None = None
) -> RestoredAgent:
    from ggd_td.storage.checkpoints import get_agent_file, load_agent_state  # here, since it imports torch

    file = file or get_agent_file(run, best)
    args = dataclasses.replace(run.build_args(args_class), cuda=False)
    env = call_make_env(make_env, args)
    agent = agent_class(args, env.observation_space, env.action_space)
    return RestoredAgent(env, agent, load_agent_state(agent, run, file))


def make_run_env(script: ModuleType, run: SavedRun, env_kwargs: dict[str, Any] | None = None) -> gym.Env:
    """The run's environment, with `env_kwargs` on top of its own."""
    args = run.build_args(script.Args)
    return call_make_env(script.make_env, dataclasses.replace(args, env_kwargs=args.env_kwargs | (env_kwargs or {})))


def call_make_env(make_env: Any, args: Any) -> gym.Env:
    """A script rejects an environment with a ValueError, as it cannot import InputError."""
    try:
        return make_env(dataclasses.replace(args, env_kwargs=copy.deepcopy(args.env_kwargs)))
    except ValueError as error:
        if isinstance(error, InputError) or is_user_env_error(error):
            raise
        raise InputError(str(error)) from error


def import_script(file: Path) -> ModuleType:
    script = execute_source(file.resolve(), file.read_bytes())
    require(hasattr(script, "load_agent"), f"{file} is not a training script: it has no load_agent")
    return script


@functools.cache
def execute_source(file: Path, source: bytes) -> ModuleType:
    """Unlike an import, this takes any file name, and writes no __pycache__ beside the file."""
    if not is_in_run_directory(file) and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for any modules that an edited copy imports
    module = ModuleType(f"training_script_{len(sys.modules)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # dataclasses and tyro look it up there
    exec(compile(source, file, "exec"), vars(module))
    return module


def is_in_run_directory(path: Path) -> bool:
    return any(map(is_run_directory, [path.resolve(), *path.resolve().parents]))


def check_imported_modules(run: SavedRun) -> None:
    """An id such as runs.hopper.module:Env-v0 imports its module, and so does each of --env-wrappers."""
    for reference in map(str, [run.flags["env_id"], *run.flags.get("env_wrappers", [])]):
        module, colon, _ = reference.partition(":")
        parts = module.split(".")
        for root in [Path(), *map(Path, sys.path)] if colon else []:
            for path in (root.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)):
                candidates = [path, *path.parent.glob(f"{path.name}.*")]
                require(
                    not any(candidate.exists() and is_in_run_directory(candidate) for candidate in candidates),
                    f"{reference} would be imported from inside a run directory, at {path}. "
                    "If you trust that code, move it out of the directory",
                )
