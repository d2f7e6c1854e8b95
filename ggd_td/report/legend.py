"""The line style of each variant in the report's figure, and the legend that all panels use."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ggd_td.plotting import escape_label
from ggd_td.report.comparisons import Comparison

Style = dict[str, Any]

BASELINE_COLOR = "#333333"
# Blue, vermilion, green, pink, navy, olive, purple, crimson and brown. Each has a contrast of 3 or more with white.
# The first four are from Okabe and Ito's colorblind-safe palette.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#1B1B9E", "#8F9400", "#8A2BE2", "#C2004F", "#7A4510")
EXCLUDED_STYLE: Style = {"linestyle": ":", "linewidth": 0.7}
FONT_SIZE = 8
CHARACTER_INCHES = 0.6 * FONT_SIZE / 72
HANDLE_INCHES = 0.55  # with the space around it


def get_variant_keys(panel: Comparison) -> dict[str, str]:
    """By label, the key that identifies a variant across panels: its name if that is unique here, or its label."""
    names = {label: runs[0].variant for label, runs in panel.variants.items()}
    name_counts = Counter(names.values())
    return {label: name if name_counts[name] == 1 else label for label, name in names.items()}


def choose_styles(panels: Sequence[Comparison]) -> dict[str, Style]:
    """By key. The first baseline is gray. When the palette is exhausted, it repeats with dashed lines."""
    baselines = [get_variant_keys(panel)[panel.baseline] for panel in panels if panel.baseline][:1]
    keys = dict.fromkeys(key for panel in panels for key in get_variant_keys(panel).values())
    styles: dict[str, Style] = {key: {"color": BASELINE_COLOR} for key in baselines}
    for index, key in enumerate(key for key in keys if key not in baselines):
        cycle, color_index = divmod(index, len(PALETTE))
        styles[key] = {"color": PALETTE[color_index], "linestyle": (0, (3 * cycle, 1.5)) if cycle else "-"}
    return styles


def add_legend(figure: Figure, panels: Sequence[Comparison], styles: dict[str, Style]) -> None:
    """Below the panels. The figure grows to hold it."""
    texts = build_legend_texts(panels)
    lines = [Line2D([], [], **style) for style in styles.values()]
    names = [texts[key] for key in styles]
    runs = (run for panel in panels for run in panel.curves)
    if any(run.status != "finished" and run.points for run in runs):
        lines.append(Line2D([], [], color=BASELINE_COLOR, **EXCLUDED_STYLE))
        names.append("excluded run")

    width, height = figure.get_size_inches()
    max_characters = int((width - HANDLE_INCHES) / CHARACTER_INCHES)
    column_width = HANDLE_INCHES + CHARACTER_INCHES * min(max_characters, max(map(len, names)))
    rows = math.ceil(len(names) / max(1, int(width / column_width)))
    legend = figure.legend(
        lines,
        [escape_label(name, max_characters) for name in names],
        loc="outside lower center",
        ncols=math.ceil(len(names) / rows),
        fontsize=FONT_SIZE,
        frameon=False,
    )
    figure.set_size_inches(width, height + legend.get_window_extent().height / figure.dpi)


def build_legend_texts(panels: Sequence[Comparison]) -> dict[str, str]:
    """By key: the variant's label, and the number of runs in each of its lines."""
    labels, counts = defaultdict(set), defaultdict(set)
    for panel in panels:
        for label, key in get_variant_keys(panel).items():
            labels[key].add(label)
            counts[key].add((len(panel.get_finished_curves(label)), len(panel.variants[label])))
    names = {key: min(key_labels) if len(key_labels) == 1 else key for key, key_labels in labels.items()}
    return {key: f"{name} ({format_run_count(counts[key])})" for key, name in names.items()}


def format_run_count(counts: set[tuple[int, int]]) -> str:
    """From the (finished, planned) runs in the panels."""
    (minimum, planned), (maximum, _) = min(counts), max(counts)
    if minimum < maximum:
        return f"{minimum} to {maximum}"
    return f"{minimum} of {planned}" if len(counts) == 1 and minimum < planned else f"{minimum}"
