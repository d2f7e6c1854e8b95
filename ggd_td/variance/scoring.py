"""Scores the estimates against Monte Carlo rollouts, and summarizes their accuracy.

Shapes: S states, R rollouts from each. A table has one array (S,) for each column.
"""

import math
from typing import Any

import numpy as np
from tabulate import tabulate

from ggd_td.formatting import format_return
from ggd_td.variance.estimators import ESTIMATORS

Table = dict[str, np.ndarray]
TOLERANCE = 0.01  # an error within this fraction of the largest variance counts as close
MIN_CLOSE_FRACTION = 0.75  # of the states, for an estimator to be trusted


def compute_horizon(gamma: float) -> int:
    """The number of steps after which the discount is below 0.001."""
    return math.ceil(math.log(1e-3) / math.log(gamma)) if gamma else 1


def compute_moments(returns: np.ndarray) -> Table:
    """(S, R) -> each state's mean and variance, and that variance's standard error."""
    offsets = returns - returns[:, :1]  # so that equal returns give exactly 0
    squared_deviations = (offsets - offsets.mean(1, keepdims=True)) ** 2
    return {
        "mean": returns.mean(1),
        "variance": offsets.var(1, ddof=1),
        "standard_error": squared_deviations.std(1, ddof=1) / math.sqrt(returns.shape[1]),
    }


def compute_accuracy(estimate: np.ndarray, table: Table) -> dict[str, Any]:
    """Counts of states. An estimate is close if it is within a factor of two, or within TOLERANCE."""
    variance = table["variance"]
    error = np.abs(estimate - variance)
    is_within_factor_two = (variance / 2 <= estimate) & (estimate <= 2 * variance)
    is_close = is_within_factor_two | (error <= TOLERANCE * variance.max())
    return {
        "close": int(is_close.sum()),
        "within_factor_two": int(is_within_factor_two.sum()),
        "close_starts": int(is_close[table["step"] == 0].sum()),
        "too_low": int((~is_close & (estimate < variance)).sum()),
        "usual_error": float(np.quantile(error, MIN_CLOSE_FRACTION, method="inverted_cdf")),
        "trusted": bool(is_close.mean() >= MIN_CLOSE_FRACTION),
    }


def compute_accuracies(table: Table) -> dict[str, dict[str, Any]]:
    """For each estimator, and for a constant baseline: the median Monte Carlo variance."""
    estimates = {name: table[name] for name in ESTIMATORS}
    estimates["constant"] = np.full_like(table["variance"], np.median(table["variance"]))
    return {name: compute_accuracy(estimate, table) for name, estimate in estimates.items()}


def format_table(table: Table) -> str:
    variances = zip(table["variance"], table["standard_error"], strict=True)
    columns = {
        "episode": [str(index) for index in table["episode"]],
        "step": [str(step) for step in table["step"]],
        "value": [format_return(value) for value in table["value"]],
        "MC mean": [format_return(mean) for mean in table["mean"]],
        "MC variance": [f"{variance:.4g} +- {standard_error:.2g}" for variance, standard_error in variances],
        **{name: [f"{estimate:.4g}" for estimate in table[name]] for name in ESTIMATORS},
    }
    return tabulate(columns, "keys", "plain", stralign="right", disable_numparse=True)


def format_summary(table: Table) -> list[str]:
    """The lines that follow the table."""
    variance = table["variance"]
    if not variance.any():
        maxima = " and ".join(f"{np.abs(table[name]).max():.2g} {name}" for name in ESTIMATORS)
        return [
            "No two rollouts from a state differed: the variance is 0, or comes from events too rare to be sampled.",
            f"The estimates reach {maxima}. Treat any estimate of that magnitude as 0.",
        ]

    accuracies = compute_accuracies(table)
    state_count = len(variance)
    start_count = (table["step"] == 0).sum()
    tolerance = TOLERANCE * variance.max()
    lines = [f"Close is within a factor of two, or within {tolerance:.2g} ({TOLERANCE:.0%} of the largest variance)."]
    for name in ESTIMATORS:
        accuracy = accuracies[name]
        lines.append(
            f"{name}: close at {accuracy['close']} of {state_count} states ({accuracy['within_factor_two']} within a "
            f"factor of two), and at {accuracy['close_starts']} of {start_count} start states."
        )
        if not accuracy["trusted"]:
            too_high_count = state_count - accuracy["close"] - accuracy["too_low"]
            lines.append(
                f"  Do not rely on it: it is too high at {too_high_count} and too low at {accuracy['too_low']}. "
                f"The 75th percentile of its absolute error is {accuracy['usual_error']:.3g}."
            )
    lines.append(f"A constant, the median Monte Carlo variance, would be close at {accuracies['constant']['close']}.")
    if noisy_count := (table["standard_error"] > variance / 2).sum():
        lines.append(
            f"At {noisy_count} of the states a few rollouts dominate the Monte Carlo variance. Raise --rollouts."
        )
    return lines
