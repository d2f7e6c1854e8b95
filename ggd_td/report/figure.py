"""The report's figure: a panel of learning curves per comparison."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ggd_td.errors import require
from ggd_td.plotting import create_axes_grid, escape_label
from ggd_td.report.comparisons import Comparison
from ggd_td.report.curves import DEFAULT_METRIC, RETURN, TRUE_RETURN, Curve
from ggd_td.report.legend import (
    CHARACTER_INCHES,
    EXCLUDED_STYLE,
    FONT_SIZE,
    Style,
    add_legend,
    choose_styles,
    get_variant_keys,
)
from ggd_td.report.statistics import average_by_step

AXIS_LABELS = {
    DEFAULT_METRIC: "Return",
    RETURN: "Return",
    TRUE_RETURN: "True return",
    "charts/episodic_return": "Return in training",
}
MIN_PANEL_WIDTH = 1.6  # inches
MAX_POINTS = 200  # of a line


@dataclass(frozen=True)
class PlotOptions:
    """The figure. None of this changes the tables."""

    width: float = 6.5
    """in inches. The text is sized for printing at this width"""
    columns: int | None = None
    """panels in a row (default: as many as fit, at 2 inches each)"""
    smooth: int = 1
    """average each run over this many neighboring points"""
    band: Literal["quartiles", "std"] = "quartiles"
    """shade the interquartile range over seeds, or one standard deviation as the paper does"""

    def validate(self) -> None:
        require(2 <= self.width <= 50, f"--width must be from 2 to 50 inches, not {self.width:g}")
        require(self.smooth >= 1, f"--smooth must be 1 or more, not {self.smooth}")
        max_columns = int(self.width / MIN_PANEL_WIDTH)
        is_valid = self.columns is None or 1 <= self.columns <= max_columns
        message = f"--columns must be from 1 to {max_columns} at a --width of {self.width:g}, not {self.columns}"
        require(is_valid, message)


DEFAULT_PLOT_OPTIONS = PlotOptions()


def plot_curves(comparisons: Sequence[Comparison], metric: str, options: PlotOptions = DEFAULT_PLOT_OPTIONS) -> Figure:
    """Each variant's median over seeds, with a band. Excluded runs are dotted."""
    started = [x for x in comparisons if any(curve.points for curve in x.curves)]
    comparisons = started or comparisons
    rows, columns = choose_grid(len(comparisons), options)
    width = options.width / columns
    figure, axes = create_axes_grid(rows, columns, height=min(0.4 * width + 1, 3), width=width)
    styles = choose_styles(comparisons)
    for ax, comparison in zip(axes.flat, comparisons, strict=False):
        for label, key in get_variant_keys(comparison).items():
            plot_median(ax, comparison.get_finished_curves(label), styles[key], options)
            for run in comparison.variants[label]:
                if run.status != "finished" and run.points:
                    ax.plot(*smooth_curve(run, options.smooth), **styles[key] | EXCLUDED_STYLE)
        label_axes(ax, comparison, metric, width)
    for ax in axes.flat[len(comparisons) :]:
        ax.set_visible(False)
    add_legend(figure, comparisons, styles)
    return figure


def choose_grid(panel_count: int, options: PlotOptions) -> tuple[int, int]:
    """Rows and columns. By default, rows are as equal as possible."""
    columns = min(panel_count, options.columns or int(options.width / 2))
    rows = math.ceil(panel_count / columns)
    return rows, columns if options.columns else math.ceil(panel_count / rows)


def label_axes(ax: Axes, comparison: Comparison, metric: str, width: float) -> None:
    tag = next((run.tag for run in comparison.finished_curves if run.tag), metric)
    max_characters = int((width - 0.45) / CHARACTER_INCHES)  # the y axis takes 0.45 inches
    ax.set_title(
        escape_label(f"{comparison.algorithm} on {comparison.environment}", max_characters), fontsize=FONT_SIZE
    )
    ax.set_xlabel("Environment steps", fontsize=FONT_SIZE)
    ax.set_ylabel(escape_label(AXIS_LABELS.get(tag, tag), 24), fontsize=FONT_SIZE)
    ax.tick_params(labelsize=FONT_SIZE - 1)
    ax.locator_params(nbins=min(5, int(2 * width)), steps=[1, 2, 5, 10])
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def plot_median(ax: Axes, curves: Sequence[Curve], style: Style, options: PlotOptions) -> None:
    if not curves:
        return
    steps = np.unique([step for curve in curves for step, _ in curve.points])
    # Before its first point a run has no value to show.
    steps = steps[steps >= max(curve.points[0][0] for curve in curves)]
    steps = np.linspace(steps[0], steps[-1], MAX_POINTS) if len(steps) > MAX_POINTS else steps
    values = np.array([np.interp(steps, *smooth_curve(curve, options.smooth)) for curve in curves])  # (runs, steps)
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
    if options.band == "std":
        low, high = median - values.std(0), median + values.std(0)
    ax.fill_between(steps, low, high, color=style["color"], alpha=0.15, lw=0)
    ax.plot(steps, median, marker="o" * (len(steps) == 1), linewidth=1.2, **style)


def smooth_curve(curve: Curve, window: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps (S,), and a centered moving average (S,). The window is truncated at both ends."""
    steps, values = average_by_step(curve.points)
    kernel = np.ones(min(window, 2 * len(values)))
    start = (len(kernel) - 1) // 2
    means = np.convolve(values, kernel) / np.convolve(np.ones(len(values)), kernel)
    return steps, means[start : start + len(values)]
