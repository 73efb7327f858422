"""The look that the studies' figures share. Nothing here touches pyplot or matplotlib's global settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, without its yellow. Lines differ in dashes too, so that colour is never the only cue.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 2)))
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#777777"  # baselines and chance


def panels(title: str, columns: int = 1, rows: int = 1, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A titled figure and its axes, row by row. Keywords such as `sharey=True` go to `Figure.subplots`."""
    figure = Figure(figsize=(max(4.2 * columns, 6.4), 3.3 * rows + 0.5), layout="constrained")
    figure.suptitle(title)
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes in grid:
        axes.set_prop_cycle(color=COLOURS, linestyle=DASHES)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, grid


def label(axes: Axes, x: str, y: str, title: str = "", **limits: Any) -> None:
    """Names the axes, and adds a legend if anything has a label. Keywords such as `ylim` go to `Axes.set`."""
    axes.set(xlabel=x, ylabel=y, **limits)
    axes.set_title(title, fontsize="medium")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small", framealpha=0.8, edgecolor="none", handlelength=2.6)


def plot_band(axes: Axes, x: Sequence[float], mean: Any, margin: Any, name: str, **style: Any) -> None:
    """A line with a band of `margin` on either side, as from `intervals.mean_and_margin`."""
    mean, margin = np.asarray(mean, dtype=float), np.asarray(margin, dtype=float)
    (line,) = axes.plot(x, mean, label=name, **style)
    axes.fill_between(x, mean - margin, mean + margin, color=line.get_color(), alpha=0.18, linewidth=0)


def mark_limit(axes: Axes, x: float, name: str) -> None:
    axes.axvline(x, color=GREY, linestyle=":", label=name)
