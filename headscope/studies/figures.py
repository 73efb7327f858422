"""The studies' figures, in headscope's one style. Nothing here touches pyplot or matplotlib's global settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headscope.plots.style import COLOURS, DASHES, GREY, MARKERS, finish_chart
from headscope.plots.text import literal
from headscope.plots.ticks import whole_ticks

__all__ = ["COLOURS", "DASHES", "GREY", "MARKERS", "label", "mark_limit", "panels", "plot_band", "whole_ticks"]


def panels(title: str, columns: int = 1, rows: int = 1, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A titled figure and its axes, row by row. Keywords such as `sharey=True` go to `Figure.subplots`."""
    figure = Figure(figsize=(max(4.2 * columns, 6.4), 3.3 * rows + 0.5), layout="constrained")
    figure.suptitle(literal(title))
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes in grid:
        axes.set_prop_cycle(color=COLOURS, linestyle=DASHES)
    return figure, grid


def label(axes: Axes, x: str, y: str, title: str = "", **limits: Any) -> None:
    """Names the axes, and adds a legend if anything has a label. Keywords such as `ylim` go to `Axes.set`."""
    axes.set(**limits)
    finish_chart(axes, x, y, title)


def plot_band(axes: Axes, x: Sequence[float], mean: Any, margin: Any, name: str, **style: Any) -> None:
    """A line with a band of `margin` on either side, as from `intervals.mean_and_margin`."""
    mean, margin = np.asarray(mean, dtype=float), np.asarray(margin, dtype=float)
    (line,) = axes.plot(x, mean, label=name, **style)
    axes.fill_between(x, mean - margin, mean + margin, color=line.get_color(), alpha=0.18, linewidth=0)


def mark_limit(axes: Axes, x: float, name: str) -> None:
    axes.axvline(x, color=GREY, linestyle=":", label=name)
