"""Measures what a MuJoCo agent's value and uncertainties detect: perturbed physics, and an imminent termination.

    python benchmarks/detection.py runs/hopper

Each result is an AUROC over single states. The anomaly score is the negated value, or the uncertainty.
"""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple

import mujoco
import numpy as np
import tyro

from ggd_td.agents.episodes import record_trajectory
from ggd_td.agents.trained import TrainedAgent
from ggd_td.errors import check_range, exit_on_input_error, require
from ggd_td.formatting import format_return
from ggd_td.parsing import build_flag_spec, parse_command_line, parse_integer
from ggd_td.scripts import import_run_script, make_run_env
from ggd_td.storage.run_directory import SavedRun

TERMINATION_HORIZON = 10  # steps
FIRST_SEED = 2_000_000  # disjoint from the seeds that selected or evaluated the agent
MAX_EPISODES = 1000  # compute_auroc is quadratic in the number of episodes
PERTURBATIONS: dict[str, dict[str, float]] = {  # factors for the arrays of the MuJoCo model
    "mass × 0.8": {"body_mass": 0.8, "body_inertia": 0.8},
    "mass × 1.2": {"body_mass": 1.2, "body_inertia": 1.2},
    "friction × 0.5": {"geom_friction": 0.5},
    "motors × 0.8": {"actuator_gear": 0.8},
    "joint damping × 2": {"dof_damping": 2},
}


@dataclass
class Args:
    run_dir: tyro.conf.Positional[Path]
    """the run directory"""
    episodes: Annotated[int, build_flag_spec("--episodes", "INT", parse_integer)] = 20
    """number of episodes in the run's environment, and under each perturbation"""
    best: bool = False
    """load the agent from the run's best evaluation, instead of the latest agent"""
    script: Path | None = None
    """the script that trained the run (default: the one of its name in the working directory, or else ours)"""


class Episode(NamedTuple):
    anomaly_scores: dict[str, np.ndarray]  # each (T,)
    episodic_return: float
    length: int
    terminated: bool


type LabeledScores = tuple[np.ndarray, np.ndarray]  # the anomaly scores of the positive and the negative states


def compute_auroc(groups: list[LabeledScores], resample_count: int = 1000) -> tuple[float, float, float]:
    """The probability that a positive outranks a negative, and its 95% interval from bootstrapping whole groups."""
    group_count = len(groups)
    u_statistics = np.zeros((group_count, group_count))  # Mann-Whitney's, of positives i against negatives j
    for j, (_, negatives) in enumerate(groups):
        ranked = np.sort(negatives)
        for i, (positives, _) in enumerate(groups):
            lower, lower_or_equal = (ranked.searchsorted(positives, side).sum() for side in ("left", "right"))
            u_statistics[i, j] = (lower + lower_or_equal) / 2
    pair_counts = np.outer([len(x) for x, _ in groups], [len(x) for _, x in groups])
    weights = np.random.default_rng(0).multinomial(group_count, np.ones(group_count) / group_count, resample_count)
    resampled_u, resampled_pairs = (((weights @ x) * weights).sum(1) for x in (u_statistics, pair_counts))
    is_defined = resampled_pairs > 0
    low, high = np.quantile(resampled_u[is_defined] / resampled_pairs[is_defined], [0.025, 0.975])
    return u_statistics.sum() / pair_counts.sum(), low, high


def split_by_perturbation(perturbed: Episode, nominal: Episode, name: str) -> LabeledScores:
    """Both are truncated to one length. Otherwise an early termination compares initial states with steady ones."""
    length = min(perturbed.length, nominal.length)
    return perturbed.anomaly_scores[name][:length], nominal.anomaly_scores[name][:length]


def split_by_termination(episode: Episode, name: str) -> LabeledScores:
    """The last states before a truncation have no known label, so they are excluded."""
    scores = episode.anomaly_scores[name]
    return scores[-TERMINATION_HORIZON:] if episode.terminated else scores[:0], scores[:-TERMINATION_HORIZON]


def perturb_physics(env: Any, factors: dict[str, float]) -> None:
    model: Any = getattr(env.unwrapped, "model", None)
    require(isinstance(model, mujoco.MjModel), f"{type(env.unwrapped).__name__} is not a MuJoCo environment")
    for name, factor in factors.items():
        getattr(model, name)[:] *= factor
    mujoco.mj_setConst(model, env.unwrapped.data)


def collect_episodes(
    script: ModuleType, run: SavedRun, agent: TrainedAgent, factors: dict[str, float], episode_count: int
) -> list[Episode]:
    episodes = []
    with make_run_env(script, run) as env:
        perturb_physics(env, factors)
        for seed in range(FIRST_SEED, FIRST_SEED + episode_count):
            trajectory = record_trajectory(script, run, env, agent.module.act, seed)
            curves = agent.estimate_trajectory(trajectory)
            scores = {name: x for name, x in curves._replace(value=-curves.value)._asdict().items() if x is not None}
            episodes.append(Episode(scores, trajectory.episodic_return, len(trajectory.actions), trajectory.terminated))
    return episodes


def print_row(title: str, episodes: list[Episode], groups: dict[str, list[LabeledScores]]) -> None:
    mean_return = format_return(float(np.mean([episode.episodic_return for episode in episodes])))
    terminations = f"{sum(episode.terminated for episode in episodes)} of {len(episodes)}"
    cells = ["{:.2f} ({:.2f} to {:.2f})".format(*compute_auroc(x)) if x else "-" for x in groups.values()]
    print(f"| {title} | {mean_return} | {terminations} | {' | '.join(cells)} |", flush=True)


def measure_detection(args: Args) -> None:
    check_range("--episodes", args.episodes, 2, MAX_EPISODES)
    run = SavedRun.read(args.run_dir.expanduser())
    script = import_run_script(run, args.script)
    agent = TrainedAgent(script, run, args.best)
    agent.flat_env.close()
    nominal = collect_episodes(script, run, agent, {}, args.episodes)
    names = list(nominal[0].anomaly_scores)
    print(f"{run.flags['env_id']}, the agent from step {agent.step:,}\n")
    print(f"| To detect | Return | Terminations | {' | '.join(names)} |\n{'|---' * (3 + len(names))}|")
    print_row("(no perturbation)", nominal, {name: [] for name in names})

    all_episodes = list(nominal)
    for title, factors in PERTURBATIONS.items():
        perturbed = collect_episodes(script, run, agent, factors, args.episodes)
        pairs = list(zip(perturbed, nominal, strict=True))
        print_row(title, perturbed, {name: [split_by_perturbation(*pair, name) for pair in pairs] for name in names})
        all_episodes += perturbed
    has_positives = any(episode.terminated for episode in all_episodes)
    has_negatives = any(episode.length > TERMINATION_HORIZON for episode in all_episodes)
    if has_positives and has_negatives:
        groups = {name: [split_by_termination(episode, name) for episode in all_episodes] for name in names}
        print_row(f"termination within {TERMINATION_HORIZON} steps, in all of these", all_episodes, groups)


def main() -> None:
    with exit_on_input_error():
        measure_detection(parse_command_line(Args, __doc__))
