"""The random walk: 30 states, a move right with probability 0.7, and -1 per nonterminal step. gamma = lambda = 1."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ggd_td.errors import check_range, require
from ggd_td.parsing import Count, check_count
from ggd_td.plotting import COLORS, create_axes_grid, save_figure
from ggd_td.storage.flags import format_flag
from ggd_td.variance.estimators import (
    ESTIMATORS,
    compute_meta_rewards,
    compute_variances,
    solve_bellman_equations,
    split_by_estimator,
)
from ggd_td.variance.results import write_results

WALK_STATES = 30
RIGHT_PROBABILITY = 0.7
BLOCK_STEPS = 50  # small enough to stay in the CPU cache


class LinearTD:
    """Linear TD with accumulating traces and no discount within an episode. Weights are (F, runs)."""

    def __init__(self, feature_count: int, run_count: int, step_size: float, kappa: float) -> None:
        self.weights, self.trace = np.zeros((2, feature_count, run_count))
        self.step_size, self.kappa = step_size, kappa

    def learn(self, phi: np.ndarray, next_phi: np.ndarray, reward: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """Features are (T, F, runs), and 0 at the terminal state. The rest are (T, runs). Returns past weights."""
        weights, trace, history = self.weights, self.trace, []
        # This loop runs millions of times, and numpy is faster on small arrays when it need not broadcast.
        ones = np.ones((len(weights),) * 2)
        rewards, decays = (x[:, None].repeat(len(weights), 1) for x in (reward, self.kappa * ~terminated))
        for scaled_phi, change, r, decay in zip(self.step_size * phi, next_phi - phi, rewards, decays, strict=True):
            history.append(weights)
            trace += scaled_phi
            weights = weights + (r + ones.dot(weights * change)) * trace
            trace *= decay
        self.weights = weights
        return np.array(history)


class WalkLearners:
    """The value learner on features (1, p), and both second learners on (1, p, p^2), where p = (state + 1) / S."""

    def __init__(self, run_count: int, alpha: float, alpha_bar: float, kappa: float, kappa_bar: float) -> None:
        self.value_learner = LinearTD(2, run_count, alpha, kappa)
        self.second_learner = LinearTD(3, 2 * run_count, alpha_bar, kappa_bar)  # direct runs, then indirect runs
        powers = np.vander(np.arange(1, WALK_STATES + 1) / WALK_STATES, 3, increasing=True)
        self.features = np.vstack([powers, np.zeros(3)]).T.copy()  # (F, S + 1); 0 at the terminal state

    def learn(self, state: np.ndarray, next_state: np.ndarray) -> None:
        """One block of transitions (T, runs), in order. State S is terminal."""
        phi, next_phi = (np.stack([feature[s] for feature in self.features], 1) for s in (state, next_state))
        terminated = next_state == WALK_STATES
        reward = terminated - 1.0
        weights = self.value_learner.learn(phi[:, :2], next_phi[:, :2], reward, terminated)
        value, next_value = ((weights * x[:, :2]).sum(1) for x in (phi, next_phi))
        phi, next_phi, terminated = (np.concatenate([x, x], -1) for x in (phi, next_phi, terminated))
        meta_rewards = np.hstack(list(compute_meta_rewards(reward, value, next_value, 1.0)))
        self.second_learner.learn(phi, next_phi, meta_rewards, terminated)

    def get_estimates(self) -> np.ndarray:
        """Both variance estimates (2, S, runs)."""
        features = self.features[:, :-1].T
        value = features[:, :2] @ self.value_learner.weights
        return compute_variances(value, features @ np.array(np.hsplit(self.second_learner.weights, 2)))


def solve_walk() -> tuple[np.ndarray, np.ndarray]:
    shape = (WALK_STATES, WALK_STATES + 1)
    probability = RIGHT_PROBABILITY * np.eye(*shape, k=1) + (1 - RIGHT_PROBABILITY) * np.eye(*shape, k=-1)
    probability[0, 0] = 1 - RIGHT_PROBABILITY
    return solve_bellman_equations(probability, np.append(-np.ones(WALK_STATES), 0), 0.0, 1.0, 1.0)


def sample_walks(start: np.ndarray, step_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """States and next states (T, runs), from the states `start` (runs,). State 0 follows the terminal state."""
    origins = np.arange(WALK_STATES + 1) % WALK_STATES
    successors = np.concatenate([np.maximum(origins - 1, 0), origins + 1])  # for a move left, then for a move right
    path = [start]
    for move in len(origins) * (rng.random((step_count, len(start))) < RIGHT_PROBABILITY):
        path.append(successors[path[-1] + move])
    states = np.array(path)
    return states[:-1] % WALK_STATES, states[1:]


@dataclass
class RandomWalk:
    """Linear learners with eligibility traces on a random walk of 30 states."""

    out: Path
    """output directory for results.json and the figure"""
    steps: Count = 3_000_000
    """steps per run"""
    runs: Count = 100
    """independent runs"""
    alpha: float = 2**-11
    """step size of the value learner"""
    alpha_bar: float = 2**-9
    """step size of the second learners"""
    kappa: float = 0.95
    """trace parameter of the value learner"""
    kappa_bar: float = 0.95
    """trace parameter of the second learners"""
    seed: int = 1
    """seeds the walks"""

    def run(self) -> dict[str, Any]:
        self.validate_flags()
        self.out = self.out.expanduser()
        self.out.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(self.seed)
        _, exact = solve_walk()
        learners = WalkLearners(self.runs, self.alpha, self.alpha_bar, self.kappa, self.kappa_bar)
        position, steps, errors = np.zeros(self.runs, int), [], []
        with tqdm(total=self.steps, unit="step", unit_scale=True, disable=None) as bar, np.errstate(all="ignore"):
            for start in range(0, self.steps, BLOCK_STEPS):
                state, next_state = sample_walks(position, min(BLOCK_STEPS, self.steps - start), rng)
                learners.learn(state, next_state)
                position, step = next_state[-1], start + len(state)
                bar.update(len(state))
                if step % 1000 == 0 or step == self.steps:
                    steps.append(step)
                    errors.append(np.sqrt(((learners.get_estimates() - exact[:, None]) ** 2).mean(1)))  # (2, runs)
                    require(errors[-1].max() < 1e50, f"diverged by step {step:,}: lower --alpha or --alpha-bar")

        error, logged_steps = np.array(errors), np.array(steps)  # (L, 2, runs), (L,)
        early_step = min(self.steps, 100_000)
        late_error = error[logged_steps > self.steps * 2 / 3].mean((0, 2))
        results = {
            "exact": exact,
            **split_by_estimator(learners.get_estimates().mean(-1)),
            "rmse_early": {"step": early_step, **split_by_estimator(error[steps.index(early_step)].mean(-1))},
            "rmse_late": split_by_estimator(late_error),
            "rmse_curve": {"step": logged_steps, **split_by_estimator(error.mean(-1).T)},
        }
        for period, key in ((f"at step {early_step:,}", "rmse_early"), ("over the last third", "rmse_late")):
            values = ", ".join(f"{results[key][name]:.4g} {name}" for name in ESTIMATORS)
            print(f"root mean squared error {period}: {values}")
        self.plot_results(logged_steps, error, learners.get_estimates(), exact)
        write_results(self.out, results)
        return results

    def validate_flags(self) -> None:
        for name in ("alpha", "alpha_bar", "kappa", "kappa_bar"):
            check_range(format_flag(name), getattr(self, name), 0, 1)
        require(self.alpha and self.alpha_bar, "--alpha and --alpha-bar must be above 0")
        check_count("--steps", self.steps, 1, 1e9)
        check_count("--runs", self.runs, 1, 1e5)
        check_range("--steps times --runs", self.steps * self.runs, 1, 1e11)  # 2 GB of logged errors
        check_range("--seed", self.seed, 0)

    def plot_results(self, steps: np.ndarray, error: np.ndarray, estimates: np.ndarray, exact: np.ndarray) -> None:
        figure, [[curve_ax, final_ax]] = create_axes_grid(1, 2, height=3.2, width=4.4)
        states = np.arange(WALK_STATES)
        final_ax.plot(states, exact, color="black", linestyle=":", label="exact")
        for i, name in enumerate(ESTIMATORS):
            for ax, x, y in ((curve_ax, steps, error[:, i]), (final_ax, states, estimates[i])):
                ax.plot(x, y.mean(-1), color=COLORS[i], label=name)
                ax.fill_between(x, *np.quantile(y, [0.1, 0.9], axis=-1), color=COLORS[i], alpha=0.2, linewidth=0)
        curve_ax.set(xlabel="steps", ylabel="root mean squared error", xscale="log", yscale="log")
        final_ax.set(xlabel="state", ylabel="variance at the end of learning")
        final_ax.legend(frameon=False)
        save_figure(figure, self.out, "random_walk")
