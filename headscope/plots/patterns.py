"""Attention patterns, in each form that `attention_patterns` returns."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from torch import Tensor

from headscope.heads import HeadLike, as_head
from headscope.models.loading import load_tokenizer
from headscope.patterns import PatternMaps, TopKeys
from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.labels import token_labels
from headscope.plots.style import (
    COLOURS,
    axes_or_new,
    finish_chart,
    heat_map,
    named_ticks,
    panel_grid,
    set_labels,
    whole_ticks,
)

MAX_LABELS = 64  # along one axis; longer ones show positions
_LONGEST_LABEL = 16
_MAX_CELLS = 512  # along one axis; past that a cell shows the largest weight of several
_NOTEBOOK_PANELS = 4


@plot.register(PatternMaps)
def plot_pattern(
    patterns: PatternMaps,
    head: HeadLike | None = None,
    *,
    row: int = 0,
    tokenizer: Any = None,
    title: str | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """One head's pattern (by default the first's) on one row of the batch, without its padding.

    Colour follows the square root of the weight, so that small weights show beside a sink.

    Args:
        tokenizer: for the labels, if the model's own was not found.
        style: for `imshow`, such as `cmap` and `vmax`; for received attention, for `bar` or `plot`.
    """
    if not patterns:
        raise ValueError("there is no pattern to draw: no head was kept")
    head = next(iter(patterns)) if head is None else as_head(head)
    rows = len(patterns.ids)
    if not -rows <= operator.index(row) < rows:
        raise ValueError(f"row is {row}, but the batch has rows 0 to {rows - 1}")
    if not (patterns.queries[row] >= 0).any():
        raise ValueError(f"row {row} of the batch has no query; choose another with row=")
    values = patterns[head]
    tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    tokenizer = getattr(patterns, "tokenizer", None) if tokenizer is None else tokenizer
    title = f"head {head}" if title is None else title
    keys, lines = (_real(x[row], patterns.pool) for x in (patterns.ids, patterns.queries))
    key_labels, query_labels = _labels(patterns, row, tokenizer) if patterns.pool == 1 else (None, None)
    columns = slice(int(keys[0]), int(keys[-1]) + 1)
    key_labels = key_labels and key_labels[columns]
    if patterns.kind == "received":
        return _plot_received(axes_or_new(ax, (6.4, 3.2)), values[row, columns], columns, key_labels, title, style)

    width = columns.stop - columns.start
    steps = -(-len(lines) // _MAX_CELLS), -(-width // _MAX_CELLS)
    cells = _cells(values, row, lines, columns, steps)
    side = min(max(0.13 * max(len(key_labels or ()), len(query_labels or ())) + 1.5, 4.6), 10)
    ax = axes_or_new(ax, (side + 1, side if 2 * len(lines) > width else max(0.16 * min(len(lines), 24) + 1.8, 2.6)))
    if "norm" not in style:
        style["norm"] = PowerNorm(0.5, style.pop("vmin", 0), style.pop("vmax", 1))
    label = "weight" if patterns.pool == 1 else f"weight on a block of {patterns.pool} keys"
    label = f"top {values.keys.shape[2]} weights" if isinstance(values, TopKeys) else label
    label += f" (largest in {steps[0]} × {steps[1]})" * (max(steps) > 1)  # noqa: RUF001
    key_places = torch.arange(columns.start, columns.stop) * patterns.pool
    query_places = patterns.queries[row, : patterns.pool * (int(lines[-1]) + 1)]
    query_places = F.pad(query_places, (0, -len(query_places) % patterns.pool), value=-1).view(-1, patterns.pool)
    query_places = query_places.where(query_places >= 0, query_places.max()).amin(1)[lines]
    (left, right), (top, bottom) = (
        _limits(places, size * step, patterns.pool, names)
        for places, size, step, names in zip(
            (key_places, query_places), cells.shape[::-1], steps[::-1], (key_labels, query_labels), strict=True
        )
    )
    heat_map(ax, cells.numpy(), label, colorbar, **{"extent": (left, right, bottom, top)} | style)
    for axis, places, names in ((ax.xaxis, key_places, key_labels), (ax.yaxis, query_places, query_labels)):
        if names:
            named_ticks(axis, names)
        elif not _evenly_spaced(places, patterns.pool):
            axis.set_major_formatter(_lookup(places.tolist()))
    set_labels(ax, "key" if key_labels else "key position", "query" if query_labels else "query position", title)
    return ax


def _real(ids: Tensor, pool: int) -> Tensor:
    """The indices of the blocks that hold more than padding."""
    return ((ids >= 0).nonzero()[:, 0] // pool).unique()


def _labels(patterns: PatternMaps, row: int, tokenizer: Any) -> tuple[list[str] | None, list[str] | None]:
    """Of all keys and of the real queries; None for a side that has too many."""
    ids, real = patterns.ids[row], patterns.queries[row] >= 0
    columns, query_ids = patterns.queries[row, real], patterns.query_ids[row, real]
    keys = [_shortened(label) for label in token_labels(ids, tokenizer)]
    if columns.max() < len(ids) and torch.equal(ids[columns], query_ids):  # the rest of a split character is known
        queries = [keys[column] for column in columns.tolist()]
    else:
        queries = [_shortened(label) for label in token_labels(query_ids, tokenizer)]
    return keys if (ids >= 0).sum() <= MAX_LABELS else None, queries if len(queries) <= MAX_LABELS else None


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"


def _cells(values: Tensor | TopKeys, row: int, lines: Tensor, columns: slice, steps: tuple[int, int]) -> Tensor:
    """The largest weight in each block of `steps`. A mean would hide the thin lines that matter most."""
    if not isinstance(values, TopKeys):
        return F.max_pool2d(values[row, lines, columns][None], steps, ceil_mode=True)[0]
    cells = torch.zeros(-(-len(lines) // steps[0]), -(-(columns.stop - columns.start) // steps[1]))
    across = (values.keys[row, lines] - columns.start).clamp(min=0) // steps[1]
    places = torch.arange(len(lines))[:, None] // steps[0] * cells.shape[1] + across
    cells.view(-1).scatter_reduce_(0, places.flatten(), values.weights[row, lines].flatten(), "amax")
    return cells


def _evenly_spaced(places: Tensor, pool: int) -> bool:
    return bool(((places // pool).diff() == 1).all())


def _limits(places: Tensor, count: int, pool: int, names: Sequence[str] | None) -> tuple[float, float]:
    """An axis counts columns of the batch where it can, and else the lines that it shows."""
    if names or not _evenly_spaced(places, pool):
        return -0.5, count - 0.5
    start = int(places[0]) // pool * pool
    return start - 0.5, start + count * pool - 0.5


def _lookup(places: list[int]) -> FuncFormatter:
    return FuncFormatter(lambda line, _: str(places[int(line)]) if 0 <= line < len(places) else "")


def _plot_received(
    ax: Axes, weights: Tensor, columns: slice, labels: list[str] | None, title: str, style: dict[str, Any]
) -> Axes:
    if labels:
        ax.bar(range(len(weights)), weights.numpy(), **{"color": COLOURS[0]} | style)
        named_ticks(ax.xaxis, labels)
    else:
        ax.plot(range(columns.start, columns.stop), weights.numpy(), **{"color": COLOURS[0], "linewidth": 0.8} | style)
        whole_ticks(ax.xaxis)
    ax.set_yscale("function", functions=(lambda y: abs(y) ** 0.5, lambda y: y**2))
    ax.set(ylim=(0, 1), yticks=[0, 0.01, 0.05, 0.1, 0.25, 0.5, 1])
    return finish_chart(ax, "key" if labels else "key position", "mean weight received", title)


@notebook_html.register(PatternMaps)
def _first_heads(patterns: PatternMaps) -> str:
    heads, rows = list(patterns)[:_NOTEBOOK_PANELS], (patterns.queries >= 0).any(1).nonzero()
    if not heads:
        return figure_html(None, patterns)
    figure, row = Figure(), int(rows[0])
    for head, ax in zip(heads, panel_grid(figure, len(heads), 2, (5.8, 5)), strict=True):
        plot_pattern(patterns, head, row=row, title=f"head {head}" + f", row {row}" * (len(patterns.ids) > 1), ax=ax)
    return figure_html(figure, patterns)
