"""The look that all figures share. Nothing here changes matplotlib's global settings."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import AutoLocator
from matplotlib.transforms import offset_copy

from headscope.core.arguments import as_tensor
from headscope.core.colours import DIVERGING_STOPS, SEQUENTIAL_STOPS
from headscope.plots.fitting import font_size, is_small, keep_fitted, likely_size, make_room, tick_size
from headscope.plots.text import keep_wrapped, text_width, wrapped
from headscope.plots.ticks import has_names, round_ticks

# Okabe and Ito's palette, without its yellow. Lines differ in dashes too, so that colour is never the only cue.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 2)))
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#777777"  # baselines and chance
MISSING = "#D9D9D9"  # cells with no value

SEQUENTIAL = LinearSegmentedColormap.from_list("headscope", SEQUENTIAL_STOPS).with_extremes(bad=MISSING)
DIVERGING = LinearSegmentedColormap.from_list("headscope_signed", DIVERGING_STOPS).with_extremes(bad=MISSING)

SIZE = (5.6, 4.2)  # inches
_PANEL_SIZE = (3.7, 3.1)
_HANDLE = 2.2  # the length of a line in a legend, in font sizes
_LEGEND_ROW = 1.5  # its height, in font sizes


def axes_or_new(ax: Axes | None, size: tuple[float, float] = SIZE) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    make_room(ax)
    return ax


def panel_grid(figure: Figure, count: int, columns: int = 3, size: tuple[float, float] = _PANEL_SIZE) -> list[Axes]:
    """Sizes an empty figure for `count` panels, and returns their axes."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure.set_size_inches(size[0] * columns, size[1] * rows)
    figure.set_layout_engine("constrained")
    return [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def as_array(name: str, values: Any) -> np.ndarray:
    tensor = as_tensor(name, values)
    if not tensor.numel():
        raise ValueError(f"{name} has the shape {list(tensor.shape)}, so there is nothing to draw")
    return tensor.detach().cpu().float().numpy()


def set_labels(ax: Axes, x: str, y: str, title: str | None = "") -> None:
    """Names the axes, in the panel's font."""
    size = font_size(ax)
    heading = ax.set_title("", fontsize=size, pad=0.6 * size)
    # Text is centred on the axes, so it can reach into the margins only where there is one at both of its ends.
    across, up = (3 if ax.child_axes or ax.texts else 0.3) * size, (1.5 if title else 0.3) * size
    keep_wrapped(ax, heading, title or "", across)
    label_axis(ax, ax.xaxis, x, across)
    label_axis(ax, ax.yaxis, y, up)


def label_axis(ax: Axes, axis: Any, text: str, overhang: float) -> None:
    """The axis belongs to `ax`, or to its colour bar."""
    size = font_size(ax)
    axis.label.set_fontsize(size)
    axis.labelpad = 0.35 * size
    keep_wrapped(ax, axis.label, text, overhang)
    axis.set_tick_params(which="both", pad=0.3 * size)
    if not has_names(axis):
        axis.set_tick_params(which="both", labelsize=tick_size(ax))
    axis.get_offset_text().set_fontsize(tick_size(ax))
    if type(axis.get_major_locator()) is AutoLocator and axis.axes is ax:
        round_ticks(axis)


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}


def finish_chart(ax: Axes, x: str, y: str, title: str = "") -> Axes:
    """Labels a chart of lines or bars, with a legend if anything in it has a label."""
    set_labels(ax, x, y, title)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.set_axisbelow(True)
    if ax.get_legend_handles_labels()[0]:
        _add_legend(ax)
    return ax


def _add_legend(ax: Axes) -> None:
    """A long one, or any in a small panel, would hide the curves, so it goes under them."""
    handles, names = ax.get_legend_handles_labels()
    size = tick_size(ax)
    width, height = likely_size(ax) / size
    if not is_small(ax) and _LEGEND_ROW * len(names) < 0.7 * height:
        names = [_legend_entry(name, 0.8 * width - _HANDLE) for name in names]
        ax.legend(handles, names, framealpha=0.8, edgecolor="none", handlelength=_HANDLE + 0.4, fontsize=size)
        return
    room = width + 5
    names = [_legend_entry(name, room - _HANDLE - 1) for name in names]
    widths = np.array([max(map(text_width, name.split("\n"))) + _HANDLE + 0.6 for name in names])
    fitting = (n for n in range(len(names), 1, -1) if sum(map(max, np.array_split(widths, n))) <= room)
    columns = next(fitting, 1)
    spacing = {"borderpad": 0, "borderaxespad": 0, "labelspacing": 0.2, "columnspacing": 0.8, "handletextpad": 0.3}
    legend = ax.legend(
        handles, names, loc="upper center", ncols=columns, frameon=False, handlelength=_HANDLE, fontsize=size, **spacing
    )
    keep_fitted(ax, partial(_under_the_label, ax, legend))


def _legend_entry(name: str, room: float) -> str:
    """One that fits is left alone, since it may be the caller's own, with mathtext."""
    return name if text_width(name) <= room else wrapped(name.replace(r"\$", "$"), room, 2)


def _under_the_label(ax: Axes, legend: Legend, _: np.ndarray) -> None:
    drop = font_size(ax) * (2.5 + 1.2 * len(ax.get_xlabel().splitlines()))
    legend.set_bbox_to_anchor((0.5, 0), offset_copy(ax.transAxes, ax.figure.figure, y=-drop, units="points"))
