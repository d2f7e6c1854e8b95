"""The style that all figures share. Nothing here needs a display."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

# The Okabe-Ito palette, which is safe for color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def create_axes_grid(rows: int, columns: int, height: float = 2.9, width: float = 3.9) -> tuple[Figure, np.ndarray]:
    """A figure and its axes (rows, columns), each of `height` by `width` inches."""
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=9)
        ax.set_prop_cycle(color=COLORS)
    return figure, axes


def escape_label(label: str, width: int = 44) -> str:
    """`label`, wrapped at `width` characters, and escaped so that matplotlib does not parse it as mathtext."""
    return textwrap.fill(label, width, break_on_hyphens=False).replace("$", r"\$")


def save_figure(figure: Figure, output_directory: Path, name: str) -> None:
    """Writes <name>.png and <name>.pdf."""
    figure.savefig(output_directory / f"{name}.png", dpi=160)
    figure.set_layout_engine("none")  # the first savefig solved the layout
    with rc_context({"pdf.fonttype": 42}):  # publishers reject the default Type 3 fonts
        figure.savefig(output_directory / f"{name}.pdf")
