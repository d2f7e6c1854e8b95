"""The figures of the TD-error analysis. Each takes its input by variant, with the variant's seeds pooled."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from ggd_td.plotting import COLORS, create_axes_grid, escape_label, save_figure
from ggd_td.td_errors.fits import FAMILIES, Fit, fit_families
from ggd_td.td_errors.snapshots import Snapshot

Results = Sequence[tuple[Snapshot, dict[str, Any]]]
STYLES: dict[str, dict[str, Any]] = {
    "ggd": {"label": "GGD", "color": COLORS[0]},
    "gaussian": {"label": "Gaussian", "color": COLORS[1], "linestyle": "--"},
    "laplace": {"label": "Laplace", "color": COLORS[2], "linestyle": "-."},
    "gumbel_right": {"label": "Gumbel, right", "color": COLORS[3], "linestyle": ":"},
    "gumbel_left": {"label": "Gumbel, left", "color": COLORS[4], "linestyle": ":"},
}


@dataclass(frozen=True)
class Pool:
    title: str
    errors: np.ndarray  # (n,)
    fits: dict[str, Fit]


def select_first_and_last(snapshots: Sequence[Snapshot]) -> list[list[Snapshot]]:
    """The first snapshots of a variant's runs, and those nearest to the last step that every run has reached."""
    if not snapshots[0].is_from_run:
        first, last = [snapshots[0]], [snapshots[-1]]
    else:
        runs = defaultdict(list)
        for snapshot in snapshots:
            runs[snapshot.source].append(snapshot)
        common_step = min(run[-1].step or 0 for run in runs.values())
        first = [run[0] for run in runs.values()]
        last = [min(run, key=lambda snapshot: abs((snapshot.step or 0) - common_step)) for run in runs.values()]
    return [first] if first == last else [first, last]


def pool_snapshots(snapshots: Sequence[Snapshot]) -> Pool:
    errors = np.concatenate([snapshot.read()[0].ravel() for snapshot in snapshots])
    steps = sorted({snapshot.step for snapshot in snapshots if snapshot.step is not None})
    step_label = "step " + ", ".join(f"{step:,}" for step in steps) if steps else snapshots[0].file.name
    run_label = f", {len(snapshots)} runs" if len(snapshots) > 1 else ""
    variant = snapshots[0].variant
    title = (
        escape_label(variant)
        if variant.endswith(step_label)
        else f"{escape_label(variant)}\n{escape_label(step_label + run_label)}"
    )
    return Pool(title, errors, fit_families(errors[None]))


def plot_histogram(ax: Axes, pool: Pool) -> None:
    counts, edges = np.histogram(pool.errors, 80, range=tuple(np.quantile(pool.errors, [1e-4, 1 - 1e-4])))
    density_per_count = 1 / (len(pool.errors) * (edges[1] - edges[0]))  # the density of a bin that holds one value
    ax.stairs(counts * density_per_count, edges, fill=True, color="0.8")
    x = np.linspace(edges[0], edges[-1], 600)
    for name, style in STYLES.items():
        with np.errstate(over="ignore"):
            ax.plot(x, FAMILIES[name].pdf(x, **pool.fits[name].parameters), linewidth=1.3, **style)
    ax.set(
        yscale="log",
        ylim=(density_per_count / 2, 4 * counts.max() * density_per_count),
        xlabel="TD error",
        ylabel="density",
    )
    ax.text(0.98, 0.97, f"β = {pool.fits['ggd'].parameters['beta']:.2f}", ha="right", va="top", transform=ax.transAxes)


def plot_qq(ax: Axes, pool: Pool) -> None:
    tail_probabilities = np.geomspace(max(1e-4, 5 / len(pool.errors)), 0.5, 60)
    probabilities = np.concatenate([tail_probabilities, 1 - tail_probabilities[::-1]])
    observed = np.quantile(pool.errors, probabilities)
    ax.plot(observed[[0, -1]], observed[[0, -1]], color="0.75", linewidth=0.8)
    for name, style in STYLES.items():
        ax.plot(FAMILIES[name].ppf(probabilities, **pool.fits[name].parameters), observed, linewidth=1.3, **style)
    ax.set(xlabel="quantile of the fit", ylabel="quantile of the TD errors")


def plot_pools(pools: list[list[Pool]], plot: Callable[[Axes, Pool], None], output_directory: Path, name: str) -> None:
    """One row per variant, with its first snapshot on the left and its last on the right."""
    column_count = max(map(len, pools))
    figure, axes = create_axes_grid(len(pools), column_count, height=3.1)
    for row, row_pools in zip(axes, pools, strict=True):
        for ax, pool in zip(row, row_pools, strict=False):
            plot(ax, pool)
            ax.set_title(pool.title, fontsize=9)
        for ax in row[len(row_pools) :]:
            ax.set_axis_off()
    handles = axes[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=3 if column_count == 1 else 5, frameon=False, fontsize=9)
    save_figure(figure, output_directory, name)


def plot_curve(ax: Axes, results: Results, get_value: Callable[[dict[str, Any]], Any], **style: Any) -> None:
    """The median over seeds of `get_value`, shaded over their range. Files with no step are numbered from 1."""
    values_by_step = defaultdict(list)
    for position, (snapshot, result) in enumerate(results, 1):
        if (value := get_value(result)) is not None:
            values_by_step[position if snapshot.step is None else snapshot.step].append(value)
    if values_by_step:
        steps = sorted(values_by_step)
        low, median, high = np.transpose([np.quantile(values_by_step[step], [0, 0.5, 1]) for step in steps])
        (line,) = ax.plot(steps, median, marker="o", markersize=2.5, linewidth=1.3, **style)
        ax.fill_between(steps, low, high, color=line.get_color(), alpha=0.18, linewidth=0)
        ax.set_xlabel("Snapshot" if results[0][0].step is None else "Environment steps")
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def get_head_statistic(head: str, statistic: str, result: dict[str, Any]) -> float | None:
    return result["heads"].get(head, {}).get(statistic)


def get_standardized_beta(result: dict[str, Any]) -> float | None:
    standardized_fit = (result["calibration"] or {}).get("standardized")
    return standardized_fit["beta"] if standardized_fit else None


def plot_beta(variants: dict[str, Results], output_directory: Path) -> None:
    column_count = min(len(variants), 3)
    figure, axes = create_axes_grid(math.ceil(len(variants) / column_count), column_count, height=3.1)
    curves: dict[str, Callable[[dict[str, Any]], Any]] = {
        "fit to the errors": lambda result: result["beta"],
        "the β head's mean": partial(get_head_statistic, "beta", "mean"),
        "fit to standardized errors": get_standardized_beta,
    }
    for ax, (variant, results) in zip(axes.flat, variants.items(), strict=False):
        for color, (label, get_value) in zip(COLORS, curves.items(), strict=False):
            plot_curve(ax, results, get_value, label=label, color=color)
        ax.axhline(2, color="0.6", linewidth=0.8, linestyle="--")
        ax.text(1, 2, "Gaussian", color="0.4", fontsize=8, ha="right", va="bottom", transform=ax.get_yaxis_transform())
        ax.set(ylabel="shape β", ylim=(0, 1.1 * ax.get_ylim()[1]))
        ax.set_title(escape_label(variant), fontsize=9)
    for ax in axes.flat[len(variants) :]:
        ax.set_axis_off()
    legend = {label: line for ax in axes.flat for line, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=2 * column_count, frameon=False, fontsize=9
    )
    save_figure(figure, output_directory, "beta")


def plot_head_variation(variants: dict[str, Results], output_directory: Path) -> None:
    figure, [[ax]] = create_axes_grid(1, 1, height=3.4, width=7.8)
    for variant, results in variants.items():
        for head, name, linestyle in (("beta", "β", "-"), ("variance", "variance", "--")):
            label = escape_label(f"{name} head: {variant}")
            plot_curve(ax, results, partial(get_head_statistic, head, "cv"), label=label, linestyle=linestyle)
    if ax.lines:
        ax.set(ylabel="coefficient of variation", ylim=(0, None))
        figure.legend(loc="outside right center", frameon=False, fontsize=8)
        save_figure(figure, output_directory, "head_variation")


def plot_results(results: Results, output_directory: Path) -> None:
    names = dict.fromkeys(snapshot.variant for snapshot, _ in results)
    variants: dict[str, Results] = {name: [pair for pair in results if pair[0].variant == name] for name in names}
    pools = []
    for variant_results in variants.values():
        snapshots = [snapshot for snapshot, _ in variant_results]
        pools.append([pool_snapshots(group) for group in select_first_and_last(snapshots)])
    plot_pools(pools, plot_histogram, output_directory, "histograms")
    plot_pools(pools, plot_qq, output_directory, "qq")
    plot_beta(variants, output_directory)
    for suffix in ("png", "pdf"):  # without a head, no new figure would replace a stale one
        (output_directory / f"head_variation.{suffix}").unlink(missing_ok=True)
    plot_head_variation(variants, output_directory)
