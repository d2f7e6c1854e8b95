"""Evaluates a saved agent from any training script. It can also record a video, plot the uncertainty and export.

    python evaluate.py runs/Hopper-v4__sac_ggd_biev__1__... --uncertainty --video hopper.mp4

With no flags it repeats the run's own evaluation: the same episodes, with deterministic actions.
It does not modify the run directory.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import tyro

from ggd_td.agents.episodes import Trajectory, evaluate_on_envs, record_trajectory
from ggd_td.agents.export import export_policy
from ggd_td.agents.plots import append_plot, save_uncertainty_plot
from ggd_td.agents.trained import TrainedAgent
from ggd_td.agents.video import VideoRecorder, select_tracking_camera
from ggd_td.episodes import Evaluation
from ggd_td.errors import check_range, exit_on_input_error, require
from ggd_td.formatting import format_return
from ggd_td.parsing import build_flag_spec, parse_command_line, parse_integer, parse_json_object
from ggd_td.scripts import import_run_script, make_run_env
from ggd_td.storage.run_directory import SavedRun

DEFAULT_EPISODES = 10
MAX_EPISODES = 1_000_000  # each episode's statistics stay in memory
HELD_OUT_SEED_OFFSET = 1_000_000  # the episodes that selected best.pt overestimate its return


@dataclass
class Args:
    run_dir: tyro.conf.Positional[Path]
    """the run directory"""
    episodes: Annotated[int | None, build_flag_spec("--episodes", "INT", parse_integer)] = None
    """number of episodes (default: the run's --eval-episodes, or 10 if that was 0)"""
    seed: Annotated[int | None, build_flag_spec("--seed", "INT", parse_integer)] = None
    """seed of the first episode (default: the run's, or with --best, that plus a million)"""
    video: Path | None = None
    """record the first episode in this .mp4 or .gif file"""
    script: Path | None = None
    """the script that trained the run (default: the one of its name in the working directory, or else ours)"""
    best: bool = False
    """load the agent from the run's best evaluation, instead of the latest agent"""
    stochastic: bool = False
    """sample actions from the policy. DQN acts epsilon-greedily, with the run's --end-e"""
    env_kwargs: Annotated[dict[str, Any], build_flag_spec("--env-kwargs", "JSON", parse_json_object)] = field(
        default_factory=dict
    )
    """keyword arguments for the environment, which override the run's"""
    uncertainty: bool = False
    """plot the value and both uncertainties along the first episode, and beside any video"""
    out: Path = Path()
    """output directory for uncertainty.png and uncertainty.pdf"""
    export: Path | None = None
    """write the deterministic policy to this .onnx or .pt2 file"""


def evaluate_run(args: Args) -> np.ndarray:
    """Prints the evaluation, and writes the requested files. Returns the episodic returns (episodes,)."""
    validate_args(args)
    run = SavedRun.read(args.run_dir.expanduser())
    episode_count = args.episodes or run.flags["eval_episodes"] or DEFAULT_EPISODES
    seed = run.flags["seed"] + HELD_OUT_SEED_OFFSET * args.best if args.seed is None else args.seed
    if args.video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo's default backend needs a display

    script = import_run_script(run, args.script)
    agent = TrainedAgent(script, run, args.best)
    policy = partial(agent.module.act, explore=True) if args.stochastic else agent.module.act
    env = agent.flat_env
    if args.env_kwargs:
        env.close()  # first, since a simulator may allow only one instance
        env = make_run_env(script, run, args.env_kwargs)
    with env, ExitStack() as stack:
        validate_env(args, run, agent, env)
        if args.export:
            export_policy(agent, args.export.expanduser())
            print(f"Exported the deterministic policy from step {agent.step:,} to {args.export}")
        envs = [env]
        while len(envs) < min(run.eval_env_count, episode_count):  # the episodes' seeds depend on this count
            envs.append(stack.enter_context(make_run_env(script, run, args.env_kwargs)))
        evaluation = evaluate_on_envs(script, run, envs, policy, episode_count, seed)
    print(describe_agent(args, agent.step, is_training_seed=seed == run.flags["seed"]))
    print_evaluation(run.flags["env_id"], evaluation)

    if args.video or args.uncertainty:
        trajectory, video = replay_first_episode(args, script, run, policy, seed)
        curves = agent.estimate_trajectory(trajectory) if args.uncertainty else None
        if curves:
            title = f"{run.flags['env_id']}, the agent from step {agent.step:,}"
            save_uncertainty_plot(curves, title, args.out.expanduser())
            print(f"Plotted the first episode in {args.out / 'uncertainty.png'}")
        if video:
            frames = video.iterate_frames()
            video.write_frames(append_plot(frames, curves) if curves else (frame for _, frame in frames))
            print(f"Recorded the first episode in {args.video}")
    return evaluation.returns


def validate_args(args: Args) -> None:
    if args.episodes is not None:
        check_range("--episodes", args.episodes, 1, MAX_EPISODES)
    if args.seed is not None:
        check_range("--seed", args.seed, 0)
    check_suffix("--video", args.video, ".mp4", ".gif")
    check_suffix("--export", args.export, ".onnx", ".pt2")


def check_suffix(flag: str, file: Path | None, *suffixes: str) -> None:
    require(not file or file.suffix.lower() in suffixes, f"{flag} must end in {' or '.join(suffixes)}, not {file}")


def validate_env(args: Args, run: SavedRun, agent: TrainedAgent, env: gym.Env) -> None:
    for name in ("observation_space", "action_space"):
        expected, actual = (gym.spaces.flatdim(getattr(x, name)) for x in (agent.flat_env, env))
        require(
            expected == actual,
            f"--env-kwargs changes the size of the {name} from {expected} to {actual}, so the agent cannot act",
        )
    can_render = "rgb_array" in env.metadata.get("render_modes", [])
    require(can_render or not args.video, f"{run.flags['env_id']} has no rgb_array render mode, which --video needs")


def describe_agent(args: Args, step: int, is_training_seed: bool) -> str:
    parts = [f"The {'best' if args.best else 'latest'} agent, from step {step:,}"]
    if args.best:
        parts.append("on the episodes that selected it" if is_training_seed else "on held-out episodes")
    if args.stochastic:
        parts.append("with stochastic actions")
    return ", ".join(parts)


def print_evaluation(env_id: str, evaluation: Evaluation) -> None:
    returns = evaluation.returns
    mean, std = format_return(returns.mean()), format_return(returns.std())
    print(f"{env_id}: return {mean} +- {std} over {len(returns)} episodes")
    for name, values in evaluation.scalars.items():
        suffix = f" (in {len(values)} of the episodes)" if len(values) < len(returns) else ""
        print(f"  {name}: {format_return(float(np.mean(values)))}{suffix}")  # some are returns, such as raw_return


def replay_first_episode(
    args: Args, script: ModuleType, run: SavedRun, policy: Callable, seed: int
) -> tuple[Trajectory, VideoRecorder | None]:
    """Uses a new environment, since only the constructor sets the render mode."""
    render_kwargs = {"render_mode": "rgb_array"} if args.video else {}
    with make_run_env(script, run, args.env_kwargs | render_kwargs) as env:
        if args.video and not any("camera" in key for key in run.flags["env_kwargs"] | args.env_kwargs):
            select_tracking_camera(env)
        video = VideoRecorder(env, args.video.expanduser()) if args.video else None
        trajectory = record_trajectory(script, run, video or env, policy, seed)
        if video:
            video.capture_last_frame()
    return trajectory, video


def main() -> None:
    with exit_on_input_error():
        evaluate_run(parse_command_line(Args, __doc__))
