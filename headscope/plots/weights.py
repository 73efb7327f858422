"""Pair matrices and spectra, from the plain tensors of `headscope.weights`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from headscope.core.heads import Head, as_head, check_heads
from headscope.core.types import Heads, Numbers
from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.heads import plot_heads
from headscope.plots.heat_map import heat_map
from headscope.plots.style import (
    COLOURS,
    GREY,
    as_array,
    axes_or_new,
    finish_chart,
    line_style,
    set_labels,
)
from headscope.plots.ticks import named_ticks, whole_ticks
from headscope.weights import SVD, Factored


def plot_pairs(
    scores: Numbers,
    *,
    writers: Heads | None = None,
    readers: Heads | None = None,
    label: str = "score",
    title: str = "",
    colorbar: bool = True,
    ax: Axes | None = None,
    **style: object,
) -> Axes:
    """Draws a matrix of scores between heads, with a row for each writer.

    One head against all others is drawn as a layer-by-head map. A head cannot read one in its own or a later layer: if
    all such pairs score exactly 0, as they do in composition, they are grey.

    Args:
        scores: What `composition_scores`, `diagonal_scores` or `subspace_scores` returned.
        writers: The writers that the scores were computed for. If they were computed for all, the writers to draw.
        readers: The same for the readers.
        label: The colour bar's label.
        title: The title. By default, there is none.
        colorbar: Whether to draw a colour bar.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.
        **style: Keyword arguments for `imshow`, such as `cmap`, `vmin` and `vmax`.

    Returns:
        The axes.
    """
    matrix = as_array("scores", scores)
    given = matrix.shape
    sides = [None if side is None else list(dict.fromkeys(map(as_head, side))) for side in (writers, readers)]
    rows, columns = sides
    if matrix.ndim == 4:
        if columns is not None:
            matrix = matrix[(..., *np.array(check_heads(columns, *matrix.shape[2:]), int).reshape(-1, 2).T)]
        if rows is not None:
            matrix = matrix[tuple(np.array(check_heads(rows, *matrix.shape[:2]), int).reshape(-1, 2).T)]
    split = 2 if rows is None else 1
    shapes = matrix.shape[:split], matrix.shape[split:]
    if not matrix.size or any(len(s) != 2 if h is None else s != (len(h),) for h, s in zip(sides, shapes, strict=True)):
        raise ValueError(
            f"scores has the shape {list(given)}; pass [layers, heads, layers, heads], or the same "
            "writers= and readers= that the scores were computed with"
        )
    matrix = _without_impossible(matrix, rows, columns)
    for one, other, way in ((rows, columns, "from"), (columns, rows, "into")):
        if one is not None and len(one) == 1 and other is None:
            grid = matrix[0] if one is rows else matrix[..., 0]
            options: dict[str, Any] = {"title": title, "colorbar": colorbar, "ax": ax} | style
            return plot_heads(grid, label=f"{label} {way} {one[0]}", **options)

    ax = axes_or_new(ax, (5.8, 4.8))
    heat_map(ax, matrix.reshape(np.prod(shapes[0]), -1), label, colorbar, **style)
    for axis, heads, shape in zip((ax.yaxis, ax.xaxis), sides, shapes, strict=True):
        if heads is None:
            named_ticks(axis, list(map(str, range(shape[0]))), places=(np.arange(shape[0]) + 0.5) * shape[1] - 0.5)
            axis.set_ticks(np.arange(1, shape[0]) * shape[1] - 0.5, minor=True)
        else:
            named_ticks(axis, list(map(repr, heads)))
    ax.grid(which="minor", color="white", linewidth=0.5)
    ax.tick_params(which="minor", length=0)
    set_labels(ax, "reader layer" if columns is None else "reader", "writer layer" if rows is None else "writer", title)
    return ax


def _without_impossible(matrix: np.ndarray, writers: list[Head] | None, readers: list[Head] | None) -> np.ndarray:
    """A head cannot read one in its own or a later layer. If all such pairs score 0, they become NaN."""
    split = 2 if writers is None else 1
    writing, reading = (
        np.indices(shape)[0] if heads is None else np.array([head.layer for head in heads])
        for heads, shape in ((writers, matrix.shape[:split]), (readers, matrix.shape[split:]))
    )
    impossible = np.greater_equal.outer(writing, reading)
    return matrix if matrix[impossible].any() else np.where(impossible, np.nan, matrix)


@plot.register(Factored)
@plot.register(SVD)
def plot_spectra(
    spectra: Numbers | Factored | SVD,
    heads: Heads | None = None,
    *,
    log: bool = True,
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draws singular values against their rank, with one line for each matrix.

    Args:
        spectra: Singular values [..., rank], or a `Factored` or an `SVD`.
        heads: The heads to name and draw over the others, if the leading axes are [layers, heads].
        log: Whether the values' axis is logarithmic.
        title: The title. By default, there is none.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    given = spectra.svdvals() if isinstance(spectra, Factored) else spectra[1] if isinstance(spectra, SVD) else spectra
    values = np.atleast_1d(as_array("spectra", given))
    if heads is not None and values.ndim != 3:
        raise ValueError(f"heads= needs singular values of [layers, heads, rank], not {list(values.shape)}")
    named = [] if heads is None else check_heads(heads, *values.shape[:2])
    lines, ranks = values.reshape(-1, values.shape[-1]), np.arange(1, values.shape[-1] + 1)
    ax = axes_or_new(ax)
    if len(lines) == 1 and not named:
        ax.plot(ranks, lines[0], marker=".", **line_style(0))
    else:
        points = np.stack(np.broadcast_arrays(ranks, lines), -1)
        look = {"color": GREY if named else COLOURS[0], "alpha": min(max(2 / len(lines) ** 0.5, 0.08), 0.7)}
        ax.add_collection(LineCollection(list(points), linewidth=0.7, label=f"all {len(lines):,}", **look))
    for index, head in enumerate(named):
        ax.plot(ranks, values[head], linewidth=2, label=repr(head), **line_style(index))
    if log and (lines > 0).any():
        ax.set_yscale("log", nonpositive="mask")
    ax.autoscale_view()
    whole_ticks(ax.xaxis)
    return finish_chart(ax, "rank", "singular value", title)


@notebook_html.register(Factored)
def _text_only(factored: Factored) -> str:
    """Looking at `w.qk` should not start an SVD of every head."""
    return figure_html(None, factored)
