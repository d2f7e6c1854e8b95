"""The figures of `return_variance.py agent`, plotted from its results."""

from pathlib import Path
from typing import Any

import numpy as np

from ggd_td.plotting import COLORS, create_axes_grid, escape_label, save_figure
from ggd_td.variance.estimators import ESTIMATORS
from ggd_td.variance.scoring import TOLERANCE, Table


def plot_episode(results: dict[str, Any], title: str, output_directory: Path) -> None:
    figure, axes = create_axes_grid(2, 2, height=2.6, width=4.4)
    value, monte_carlo = results["value"], results["monte_carlo"]
    steps = np.arange(len(value))
    style = {"fmt": "o", "color": "black", "markersize": 3, "linewidth": 1, "capsize": 2, "label": "Monte Carlo"}
    axes[0, 1].sharey(axes[0, 0])  # not the variances, whose ranges differ too much
    for (value_ax, variance_ax), name, color in zip(axes.T, ESTIMATORS, COLORS, strict=False):
        std = np.sqrt(np.where(results[name] >= 0, results[name], np.nan))  # a negative variance has no band
        value_ax.plot(steps, value, color="0.3", linewidth=1, label="value")
        value_ax.fill_between(steps, value - std, value + std, color=color, alpha=0.35, linewidth=0, label="± 1 s.d.")
        variance_ax.axhline(0, color="0.7", linewidth=0.8)
        variance_ax.plot(steps, results[name], color=color, linewidth=1.2)
        if monte_carlo:
            value_ax.errorbar(monte_carlo["step"], monte_carlo["mean"], np.sqrt(monte_carlo["variance"]), **style)
            variance_ax.errorbar(monte_carlo["step"], monte_carlo["variance"], monte_carlo["standard_error"], **style)
        value_ax.set(title=name, ylabel="discounted return")
        value_ax.legend(frameon=False, fontsize=8)
        variance_ax.set(xlabel="step of the episode", ylabel="variance")
    figure.suptitle(escape_label(title, 80), fontsize=10)
    save_figure(figure, output_directory, "agent")


def plot_scores(table: Table, title: str, output_directory: Path) -> None:
    """Each estimate against the Monte Carlo variance, over the region that counts as close."""
    figure, axes = create_axes_grid(1, 2, height=3.4, width=4.4)
    variance, is_start = table["variance"], table["step"] == 0
    max_variance = variance.max() or 1.0
    tolerance = TOLERANCE * max_variance
    diagonal = np.append(0, np.geomspace(tolerance / 100, 1.5 * max_variance, 200))
    low, high = np.minimum(diagonal / 2, diagonal - tolerance), np.maximum(2 * diagonal, diagonal + tolerance)
    for ax, name, color in zip(axes[0], ESTIMATORS, COLORS, strict=False):
        ax.set_xscale("symlog", linthresh=tolerance)  # logarithmic, but defined for 0 and negative values
        ax.set_yscale("symlog", linthresh=tolerance)
        ax.fill_between(diagonal, low, high, color="0.9", linewidth=0, label="close")
        for mask, marker, label in ((is_start, "^", "start states"), (~is_start, "o", "later states")):
            style = {"fmt": marker, "color": color, "markersize": 4, "linewidth": 0.6, "label": label}
            ax.errorbar(variance[mask], table[name][mask], xerr=table["standard_error"][mask], **style)
        ax.set(title=name, xlabel="Monte Carlo variance", ylabel="estimate")
    axes[0, 0].legend(frameon=False, fontsize=8)
    figure.suptitle(escape_label(title, 80), fontsize=10)
    save_figure(figure, output_directory, "agent_scores")
