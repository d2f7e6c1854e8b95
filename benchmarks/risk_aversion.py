"""Shows what --risk-aversion trades: the mean return against the mean of the worst tenth of episodes.

    python benchmarks/sweep.py benchmarks/studies/risk-aversion.toml
    python benchmarks/risk_aversion.py runs/risk-aversion

Each finished run's agent is evaluated on new episodes. A row gives the mean over the runs with one value of the flag,
and their range.
"""

import math
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import tyro
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this clone's code, not an installed copy

from ggd_td.episodes import evaluate_policy
from ggd_td.errors import check_range, exit_on_input_error, require
from ggd_td.formatting import format_return
from ggd_td.scripts import import_run_script, restore_agent
from ggd_td.storage.checkpoints import read_progress
from ggd_td.storage.run_directory import SavedRun, find_run_directories

SEED_OFFSET = 1_000_000  # so that the episodes are not those of the run's own evaluations


def compute_tail_mean(returns: np.ndarray) -> float:
    """The mean of the worst tenth of `returns` (episodes,)."""
    return float(np.sort(returns)[: math.ceil(len(returns) / 10)].mean())


def evaluate_run(run: SavedRun, episodes: int) -> np.ndarray:
    env, agent, _ = restore_agent(import_run_script(run), run)
    with env:
        seed = run.flags["seed"] + SEED_OFFSET
        return evaluate_policy([env], agent.act, episodes, seed, run.flags["eval_cutoff"]).returns


def format_mean_and_range(values: list[float]) -> str:
    return f"{format_return(np.mean(values))} ({format_return(min(values))} to {format_return(max(values))})"


def main(directory: tyro.conf.Positional[Path], episodes: int = 200) -> None:
    """Print the table.

    Args:
        directory: holds the runs
        episodes: evaluation episodes per run
    """
    check_range("--episodes", episodes, 10, 1e6)
    runs = [run for run in map(SavedRun.read, find_run_directories(directory)) if read_progress(run).is_finished]
    require(runs, f"{directory} holds no finished run")
    returns_by_setting = defaultdict(list)
    for run in runs:
        returns_by_setting[run.flags["env_id"], run.flags.get("risk_aversion", 0)].append(evaluate_run(run, episodes))
    rows = []
    for (env_id, risk_aversion), returns in sorted(returns_by_setting.items()):
        means, tail_means = [x.mean() for x in returns], [compute_tail_mean(x) for x in returns]
        rows.append([env_id, f"{risk_aversion:g}", len(returns), *map(format_mean_and_range, (means, tail_means))])
    print(tabulate(rows, ["Environment", "C", "Runs", "Mean return", "Worst tenth"], "github", disable_numparse=True))


if __name__ == "__main__":
    with exit_on_input_error():
        tyro.cli(main, description=__doc__)
