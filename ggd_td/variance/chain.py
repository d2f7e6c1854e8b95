"""The chain: four consecutive states, a reward of N(1, 1) at each step, and gamma = 1."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import EngFormatter
from tqdm import tqdm

from ggd_td.errors import check_range
from ggd_td.parsing import Count, check_count
from ggd_td.plotting import COLORS, create_axes_grid, save_figure
from ggd_td.variance.estimators import (
    ESTIMATORS,
    compute_meta_rewards,
    compute_variances,
    solve_bellman_equations,
    split_by_estimator,
)
from ggd_td.variance.results import write_results

CHAIN_STATES = 4
POSTER_STEP_SIZES = [(0.001, 0.001), (0.01, 0.001), (0.001, 0.01)]  # of the value learner and of the second one
STEP_SIZE_GRID = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)


def learn_chain(rewards: np.ndarray, step_sizes: np.ndarray, lam: float) -> Iterator[np.ndarray]:
    """Tabular TD(0) on rewards (episodes, S, runs) at step sizes (P, 2). Yields (2, S, P, runs) after each episode."""
    alpha, alpha_bar = step_sizes.T[..., None]
    value = np.zeros((rewards.shape[1] + 1, len(step_sizes), rewards.shape[2]))  # the last state is terminal
    predictions = np.zeros((2, *value.shape))
    for reward in rewards[:, :, None]:
        # A state is updated before its successor is, so a whole episode is one array operation.
        meta_reward = compute_meta_rewards(reward, value[:-1], value[1:], lam)
        predictions[:, :-1] += alpha_bar * (meta_reward + lam**2 * predictions[:, 1:] - predictions[:, :-1])
        value[:-1] += alpha * (reward + value[1:] - value[:-1])
        yield compute_variances(value[:-1], predictions[:, :-1])


@dataclass
class Chain:
    """Tabular learners on a chain of four states, at several pairs of step sizes."""

    out: Path
    """output directory for results.json and the figures"""
    lam: float = 0.9
    """the lambda of the lambda-return whose variance is estimated"""
    episodes: Count = 20_000
    """episodes per run"""
    runs: Count = 30
    """independent runs"""
    seed: int = 1
    """seeds the rewards"""

    def run(self) -> list[dict[str, Any]]:
        check_range("--lam", self.lam, 0, 1)
        check_count("--episodes", self.episodes, 1, 1e8)
        check_count("--runs", self.runs, 1, 2000)
        check_range("--episodes times --runs", self.episodes * self.runs, 1, 1e8)  # 3 GB of rewards
        check_range("--seed", self.seed, 0)
        self.out = self.out.expanduser()
        self.out.mkdir(parents=True, exist_ok=True)
        probability = np.eye(CHAIN_STATES, CHAIN_STATES + 1, k=1)
        _, exact = solve_bellman_equations(probability, np.ones_like(probability), 1.0, 1.0, self.lam)
        step_sizes = np.array(POSTER_STEP_SIZES + [(a, b) for a in STEP_SIZE_GRID for b in STEP_SIZE_GRID])
        rewards = np.random.default_rng(self.seed).normal(1, 1, (self.episodes, CHAIN_STATES, self.runs))

        logged_episodes = np.unique(np.linspace(1, self.episodes, 200).round().astype(int))  # (L,)
        logged_set = set(logged_episodes)
        estimates = tqdm(learn_chain(rewards, step_sizes, self.lam), total=self.episodes, unit="episode", disable=None)
        history = np.stack([x for episode, x in enumerate(estimates, 1) if episode in logged_set])  # (L, 2, S, P, runs)
        last_quarter = history[logged_episodes > 0.75 * self.episodes]
        error = ((last_quarter - exact[:, None, None]) ** 2).mean((0, 2, 4))  # (2, P)

        results = [
            {"alpha": alpha, "alpha_bar": alpha_bar, "lam": self.lam, "exact": exact}
            | split_by_estimator(last_quarter[:, :, :, pair].mean((0, -1)))
            | split_by_estimator(error[:, pair], "_mse")
            for pair, (alpha, alpha_bar) in enumerate(POSTER_STEP_SIZES)
        ]
        for result in results:
            errors = ", ".join(f"{result[f'{name}_mse']:.3g} {name}" for name in ESTIMATORS)
            print(f"step sizes {result['alpha']:g}, {result['alpha_bar']:g}: mean squared error {errors}")
        self.plot_curves(logged_episodes, history, exact)
        self.plot_grid(error[:, len(POSTER_STEP_SIZES) :].reshape(2, len(STEP_SIZE_GRID), -1))
        write_results(self.out, results)
        return results

    def plot_curves(self, episodes: np.ndarray, history: np.ndarray, exact: np.ndarray) -> None:
        figure, [axes] = create_axes_grid(1, len(POSTER_STEP_SIZES), height=3.3, width=3.4)
        for pair, (ax, (alpha, alpha_bar)) in enumerate(zip(axes, POSTER_STEP_SIZES, strict=True)):
            ax.hlines(exact, 0, self.episodes, color="black", linestyle=":", linewidth=1, label="exact")
            for i in range(2):
                mean, std = history[:, i, :, pair].mean(-1), history[:, i, :, pair].std(-1)  # (L, S)
                lines = ax.plot(episodes, mean, color=COLORS[i], linewidth=1.1, linestyle=("-", "--")[i])
                lines[0].set_label(ESTIMATORS[i])
                for low, high in zip((mean - std).T, (mean + std).T, strict=True):
                    ax.fill_between(episodes, low, high, color=COLORS[i], alpha=0.15, linewidth=0)
            ax.set(xlabel="episodes", ylabel="variance of each state")
            ax.set_title(f"step sizes: value {alpha:g}, second {alpha_bar:g}", fontsize=10)
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        save_figure(figure, self.out, "learning_curves")

    def plot_grid(self, error: np.ndarray) -> None:
        figure, [axes] = create_axes_grid(1, 2, height=3.7, width=4.6)
        norm = LogNorm(error.min(), error.max())
        ticks = range(len(STEP_SIZE_GRID))
        for ax, name, grid in zip(axes, ESTIMATORS, error, strict=True):
            image = ax.imshow(grid, norm=norm, origin="lower", aspect="auto")
            for (row, column), x in np.ndenumerate(grid):
                color = "white" if norm(x) < 0.6 else "black"
                ax.text(column, row, f"{x:.2g}", ha="center", va="center", fontsize=8, color=color)
            ax.set(title=name, xlabel="step size of the second learner", ylabel="step size of the value learner")
            ax.set(xticks=ticks, xticklabels=STEP_SIZE_GRID, yticks=ticks, yticklabels=STEP_SIZE_GRID)
        figure.colorbar(image, ax=axes, label="mean squared error, last quarter")
        save_figure(figure, self.out, "step_sizes")
