"""Plots an agent's value and uncertainties along an episode: as a figure, and beside a video."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ggd_td.agents.uncertainty import Uncertainty
from ggd_td.plotting import COLORS, create_axes_grid, escape_label, save_figure

MIN_FRAME_HEIGHT = 240  # pixels, for the plot's text to be legible


def plot_curves(curves: Uncertainty, height: float, width: float) -> Figure:
    """One subplot for each curve (T,) that is not None. `height` and `width` are the figure's, in inches."""
    series = [
        (name, curve, color)
        for name, curve, color in zip(curves._fields, curves, COLORS, strict=False)
        if curve is not None
    ]
    figure, axes = create_axes_grid(len(series), 1, height / len(series), width)
    for ax, (name, curve, color) in zip(axes.flat, series, strict=True):
        ax.plot(curve, color=color, linewidth=1.2, marker="o" if len(curve) < 30 else None, markersize=3)
        ax.set_ylabel(name, color=color)
        ax.set(xlim=(-0.5, len(curve)), ylim=(None if name == "value" else 0, None))
        ax.tick_params(labelbottom=ax is axes[-1, 0])
        ax.locator_params(axis="x", integer=True)
    axes[-1, 0].set_xlabel("step")
    figure.align_ylabels()
    return figure


def save_uncertainty_plot(curves: Uncertainty, title: str, output_directory: Path) -> None:
    figure = plot_curves(curves, height=4.8, width=7.8)
    figure.suptitle(escape_label(title, width=90), fontsize=10)
    output_directory.mkdir(parents=True, exist_ok=True)
    save_figure(figure, output_directory, "uncertainty")


def append_plot(frames: Iterable[tuple[int, np.ndarray]], curves: Uncertainty) -> Iterator[np.ndarray]:
    """Each frame (height, width, 3), with the plot on its right. The curves are faded after the frame's step."""
    plot = None
    for step, frame in frames:
        scale = math.ceil(MIN_FRAME_HEIGHT / len(frame))
        frame = frame.repeat(scale, 0).repeat(scale, 1)
        plot = plot or AnimatedPlot(curves, len(frame))
        yield np.hstack([frame, plot.render_step(step)])


class AnimatedPlot:
    """Rendered twice, opaque and faded. Each frame joins the two images, which is much faster than rendering it."""

    def __init__(self, curves: Uncertainty, height: int) -> None:
        figure = plot_curves(curves, height=3, width=4)
        figure.set_dpi((height + 0.01) / 3)  # matplotlib rounds the pixel count down
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        self.opaque_image = np.array(canvas.buffer_rgba())[..., :3]
        figure.set_layout_engine("none")  # so that both images have the same layout
        for ax in figure.axes:
            ax.lines[0].set_alpha(0.2)
        canvas.draw()
        self.faded_image = np.array(canvas.buffer_rgba())[..., :3]
        self.data_to_pixels = figure.axes[0].transData

    def render_step(self, step: int) -> np.ndarray:
        column = round(self.data_to_pixels.transform((step + 0.5, 0))[0])
        return np.hstack([self.opaque_image[:, :column], self.faded_image[:, column:]])
