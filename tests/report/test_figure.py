import itertools
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from study_helpers import make_curve, write_report

from ggd_td.errors import InputError
from ggd_td.report.comparisons import build_comparisons
from ggd_td.report.curves import DEFAULT_METRIC
from ggd_td.report.figure import PlotOptions, plot_curves


def plot_figure(curves, **options):
    return plot_curves(build_comparisons(curves), DEFAULT_METRIC, PlotOptions(**options))


def get_legend_lines(figure):
    [legend] = figure.legends
    assert not any(ax.get_legend() for ax in figure.axes)
    return dict(zip([text.get_text() for text in legend.texts], legend.get_lines(), strict=True))


@pytest.mark.parametrize(("band", "top"), [({}, 5.5), ({"band": "std"}, 2 + np.std([1, 2, 9]))])
def test_figure_shows_median_and_band(band, top):
    curves = [make_curve("a", seed, 0, value) for seed, value in enumerate([1, 2, 9])]
    figure = plot_figure([*curves, make_curve("a", 5, 50, status="unfinished")], **band)
    [ax] = figure.axes
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Environment steps", "Return")
    assert [list(line.get_ydata()) for line in ax.lines] == [[0, 2], [50]]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(top)
    assert list(get_legend_lines(figure)) == ["a (3 of 4)", "excluded run"]


@pytest.mark.parametrize(("window", "values"), [(1, [0, 6, 0, 12]), (3, [3, 2, 6, 6]), (10**9, [4.5] * 4)])
def test_smoothing_is_centered_moving_average(window, values):
    [line] = plot_figure([make_curve("a", 1, 0, 6, 0, 12)], smooth=window).axes[0].lines
    assert list(line.get_ydata()) == pytest.approx(values)


def test_palette_has_gray_baseline_and_sufficient_contrast():
    figure = plot_figure([*(make_curve(f"v{i}", 1, i) for i in range(9)), make_curve("baseline", 1, 0)])
    colors = np.array([to_rgb(line.get_color()) for line in figure.axes[0].lines])
    assert np.ptp(colors[-1]) == 0
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colors, 2)) > 0.28
    luminance = ((colors + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]
    assert min(1.05 / (luminance + 0.05)) >= 3  # the contrast with white that WCAG asks of graphics


def test_variant_style_is_unique_and_equal_across_panels():
    def get_style(line):
        return line.get_color(), line.get_linestyle()

    names = [f"_v{i}" for i in range(18)]
    curves = [make_curve(name, 1, i, env_id="A") for i, name in enumerate(names)]
    # Here the order is reversed, and a flag that differs lengthens every label.
    curves += [make_curve(name, seed, 0, env_id="B", gamma=name) for name in names[:4:-1] for seed in (1, 2)]
    figure = plot_figure(curves)
    first, second = ([get_style(line) for line in ax.lines] for ax in figure.axes)
    assert len(set(first)) == 18
    assert second == first[:4:-1]
    assert [get_style(line) for line in get_legend_lines(figure).values()] == first
    assert list(get_legend_lines(figure))[4:6] == ["_v4 (1)", "_v5 (1 to 2)"]


@pytest.mark.parametrize(
    ("options", "width", "grid"), [({}, 6.5, (2, 3)), ({"width": 3.25}, 3.25, (5, 1)), ({"columns": 4}, 6.5, (2, 4))]
)
def test_figure_fits_requested_width(options, width, grid):
    names = ["baseline", "IEV-GGD as released", "a variant whose name goes on and on " * 4]
    figure = plot_figure(
        [make_curve(x, 1, 0, 5e3, env_id=f"Windy LunarLander {i}") for i in range(5) for x in names], **options
    )
    figure.draw_without_rendering()
    drawn, height = figure.get_tightbbox(), figure.get_figheight()
    assert (figure.get_figwidth(), figure.axes[0].get_gridspec().get_geometry()) == (pytest.approx(width), grid)
    assert drawn.x0 >= 0 and drawn.x1 <= width and drawn.y0 >= 0 and drawn.y1 <= height
    boxes = [
        study_filter.get_tightbbox() for study_filter in (*figure.legends, *figure.axes) if study_filter.get_visible()
    ]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (PlotOptions(width=float("nan")), "--width must be from 2 to 50 inches"),
        (PlotOptions(columns=0), "--columns must be from 1 to 4 at a --width of 6.5"),
        (PlotOptions(width=3.25, columns=3), "--columns must be from 1 to 2"),
        (PlotOptions(smooth=0), "--smooth must be 1 or more"),
    ],
)
def test_invalid_plot_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        write_report(Path("runs"), plot_options=options)
