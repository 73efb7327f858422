"""Layer-by-head maps."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from headscope.core.head_values import HeadValues
from headscope.core.heads import Head, HeadLike, check_heads, rank_heads
from headscope.core.types import Numbers
from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.fitting import SMALLEST_FONT, is_small, likely_size, tick_size
from headscope.plots.heat_map import heat_map
from headscope.plots.style import COLOURS, as_array, axes_or_new, panel_grid, set_labels
from headscope.plots.text import keep_in_cells, number_format, size_in_cell, text_width
from headscope.plots.ticks import named_ticks

_UNITS = {"entropy": "nats", "distance": "tokens", "attribution": "logits"}
NOTEBOOK_PANELS = 12
_SMALLEST_FRAME = 5  # points


def plot_heads(
    values: Numbers,
    *,
    label: str = "score",
    title: str = "",
    mark: int | Iterable[HeadLike] = 5,
    colorbar: bool = True,
    ax: Axes | None = None,
    **style: object,
) -> Axes:
    """Draws a layer-by-head map of any values.

    Colours run from 0, in two hues if some values are negative. NaN is grey.

    Args:
        values: The numbers to draw, [layers, heads].
        label: The colour bar's label.
        title: The title. By default, there is none.
        mark: The heads to mark, or how many of those furthest from 0. Their values are written in their cells. Cells
            that are too small for that are framed, and named under the map.
        colorbar: Whether to draw a colour bar.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.
        **style: Keyword arguments for `imshow`, such as `cmap`, `vmin` and `vmax`.

    Returns:
        The axes.
    """
    grid = as_array("values", values)
    if grid.ndim != 2:
        raise ValueError(f"values must be [layers, heads], not {list(grid.shape)}")
    if isinstance(mark, int | np.integer):
        marked = [head for head in rank_heads(torch.from_numpy(abs(grid)), int(mark)) if grid[head]]
    else:
        marked = check_heads(mark, *grid.shape)
    ax = axes_or_new(ax)
    image = heat_map(ax, grid, label, colorbar, **style)
    for axis, count in zip((ax.yaxis, ax.xaxis), grid.shape, strict=True):
        if count <= (6 if is_small(ax) else 16):
            named_ticks(axis, list(map(str, range(count))))
    if max(grid.shape) <= 48:
        _separate_cells(ax, *grid.shape)
    ax.grid(False, which="both")
    ax.tick_params(which="both", length=0)
    note = _mark_cells(ax, image, grid, marked) if marked else ""
    set_labels(ax, f"head{note}", "layer", title)
    return ax


def _separate_cells(ax: Axes, rows: int, columns: int) -> None:
    """With white lines. A grid on minor ticks would look the same, but each tick is slow to make and to lay out."""
    lines = [[(-0.5, y), (columns - 0.5, y)] for y in np.arange(rows - 1) + 0.5]
    lines += [[(x, -0.5), (x, rows - 0.5)] for x in np.arange(columns - 1) + 0.5]
    width = min(0.04 * size_in_cell(likely_size(ax), (rows, columns), 1), 0.8)
    ax.add_collection(LineCollection(lines, colors="white", linewidths=width, zorder=0.5), autolim=False)


def _mark_cells(ax: Axes, image: AxesImage, grid: np.ndarray, heads: list[Head]) -> str:
    """Writes their values in these cells. Cells too small for that are framed, and the note returned names them."""
    text = number_format(grid, 3 if np.nanmax(abs(grid), initial=0) >= 1 else 2)
    width = max(text_width(text(grid[head])) for head in heads) + 0.15
    if size_in_cell(likely_size(ax), grid.shape, width) < 1.1 * SMALLEST_FONT:
        colour = "black" if (grid < 0).any() else COLOURS[4]
        # A frame is a cell's size, or larger if it would hide the cell.
        sides = np.maximum(_SMALLEST_FRAME * np.array(grid.shape[::-1]) / likely_size(ax), 1)
        for head in heads:
            frame = Rectangle(head[::-1] - sides / 2, *sides, fill=False, edgecolor=colour, zorder=3, clip_on=False)
            ax.add_artist(frame).set_in_layout(False)
        names = (f"{head}" if is_small(ax) else f"{head}\N{NO-BREAK SPACE}({text(grid[head])})" for head in heads)
        return f"\nframed: {', '.join(names)}"
    labels = []
    for head in heads:
        lightness = np.dot(image.cmap(image.norm(np.clip(grid[head], *image.get_clim())))[:3], (0.3, 0.59, 0.11))
        colour = "white" if lightness < 0.5 else "black"
        labels.append(ax.text(*head[::-1], text(grid[head]), ha="center", va="center_baseline", color=colour))
    keep_in_cells(ax, labels, grid.shape, width, tick_size(ax))
    return ""


@plot.register(HeadValues)
def plot_head_values(result: HeadValues, name: str | None = None, **options: object) -> Axes:
    """Draws the layer-by-head map of one score.

    Args:
        result: A result with one value for each head, such as `score_heads` returns.
        name: The score to draw. By default, "induction", or else the first that has values.
        **options: Keyword arguments for `plot_heads`, such as `ax`, `title`, `mark` and `vmax`.

    Returns:
        The axes.
    """
    name = score_to_draw(result, name)
    label = f"{name} ({_UNITS[name]})" if name in _UNITS else name
    stack = result.info.get("stack")
    title = str(result.info.get("model", "")) + (f" ({stack})" if stack else "")
    chosen: dict[str, Any] = {"label": label, "title": title} | options
    return plot_heads(result[name], **chosen)


@notebook_html.register(HeadValues)
def _all_maps(result: HeadValues) -> str:
    names = measured_scores(result)[:NOTEBOOK_PANELS]
    if len(names) == 1:
        return notebook_html.dispatch(object)(result)
    if not names:
        return figure_html(None, result)
    figure = Figure()
    for name, ax in zip(names, panel_grid(figure, len(names)), strict=True):
        plot_head_values(result, name, title=name, label=_UNITS.get(name, ""), mark=3, ax=ax)
    return figure_html(figure, result)


def score_to_draw(result: HeadValues, name: str | None) -> str:
    """By default "induction", or else the first that has values."""
    measured = measured_scores(result)
    name = name or ("induction" if "induction" in measured else next(iter(measured or result), ""))
    if result[name].isnan().all():
        raise ValueError(f"there is no {name!r} to draw: {result.why_missing(name)}")
    return name


def measured_scores(result: HeadValues) -> list[str]:
    return [name for name, values in result.items() if not values.isnan().all()]
