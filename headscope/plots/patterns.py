"""Attention patterns, in each form that `attention_patterns` returns, and rollout."""

import operator
import os
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from torch import Tensor

from headscope.core.devices import cpu_by_default
from headscope.core.heads import HeadLike, as_head
from headscope.core.labels import token_labels
from headscope.core.types import TokenizerLike
from headscope.models.loading import load_tokenizer
from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.heat_map import MAX_CELLS, block_note, largest_in_blocks, lines_per_cell
from headscope.plots.pictures import pattern_on_picture, rollout_on_picture, wants_picture
from headscope.plots.root_scale import ROOT_SCALE, root_heat_map, set_root_ticks, weight_name
from headscope.plots.segments import plot_segments
from headscope.plots.style import (
    COLOURS,
    axes_or_new,
    finish_chart,
    panel_grid,
    set_labels,
)
from headscope.plots.ticks import named_ticks
from headscope.scores.pattern_maps import PatternMaps, TopKeys
from headscope.scores.rollout import Rollout

_MOST_PLAIN = 64  # tokens along one axis; in a longer one, each label gives its position too
_LONGEST_LABEL = 16
_NOTEBOOK_PANELS = 4
_BY_KEY_SIZE = (6.4, 3.2)  # inches


@dataclass(frozen=True)
class _Side:
    """The keys or the queries of one drawing."""

    name: str
    lines: Tensor  # the pattern's columns or rows that are drawn
    places: Tensor  # the column of the batch at which each begins
    pool: int
    labels: list[str]  # for each line, or none
    lead: int = 0  # the padding in the first line, before its place

    @property
    def step(self) -> int:
        return lines_per_cell(len(self.lines))

    @property
    def cells(self) -> int:
        return -(-len(self.lines) // self.step)

    @property
    def counts_positions(self) -> bool:
        """Whether the axis can count columns of the batch. If not, it counts the lines that are drawn."""
        later = self.places[0] - self.lead + self.pool * torch.arange(1, len(self.lines))
        return not self.labels and torch.equal(self.places[1:].long(), later)

    def limits(self) -> tuple[float, float]:
        start, unit = (int(self.places[0]) - self.lead, self.pool) if self.counts_positions else (0, 1)
        return start - 0.5, start + self.cells * self.step * unit - 0.5

    def tick(self, axis: Any, importance: Tensor) -> str:
        """Sets the axis's ticks, and returns its name. `importance` chooses the tokens, if not all have room."""
        if self.labels:
            numbered = [f"{label} {place}" for label, place in zip(self.labels, self.places.tolist(), strict=True)]
            named_ticks(axis, self.labels if len(self.labels) <= _MOST_PLAIN else numbered, importance)
            return self.name
        if not self.counts_positions:
            places = dict(enumerate(self.places.tolist()))
            axis.set_major_formatter(FuncFormatter(lambda line, _: str(places.get(line, ""))))
        return f"{self.name} position"


@plot.register(PatternMaps)
@cpu_by_default
def plot_pattern(
    patterns: PatternMaps,
    head: HeadLike | None = None,
    *,
    row: int = 0,
    image: bool | int | None = None,
    query: int | tuple[int, int] | None = None,
    tokenizer: TokenizerLike | None = None,
    title: str | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
    **style: object,
) -> Axes:
    """Draws one head's pattern on one row of the batch, without its padding.

    Colour follows the square root of the weight, so that small weights show beside a sink. Weights are drawn from 0 to
    1, and weighted ones up to their largest magnitude. If not all tokens have room, those with the largest weights are
    labelled.

    Args:
        patterns: What `attention_patterns` returned.
        head: The head to draw, such as (5, 1) or "5.1". By default, the first; over an image, the mean of all.
        row: The row of the batch.
        image: With True, draws a heat map over the row's image, as the model saw it. A number chooses among several
            images.
        query: The query of that heat map: a column of the batch, -1 for the last that was kept, or a patch as (row,
            column). By default, the mean of those chosen with `queries=`; else the class token, or a text's last token.
        tokenizer: The tokenizer for the labels, or its name. By default, the model's own; a result that was loaded from
            a file has none, and shows ids.
        title: The title. By default, the head's name.
        colorbar: Whether to draw a colour bar.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.
        **style: Keyword arguments for `imshow`, such as `cmap` and `vmax`. For received attention they go to `bar`, or
            to `plot` if the tokens are too many to label.

    Returns:
        The axes.
    """
    if not patterns:
        raise ValueError("there is no pattern to draw: no head was kept")
    heads = list(patterns) if head is None else [as_head(head)]
    _check_row(patterns.queries >= 0, row)
    head, values, tokenizer = heads[0], patterns[heads[0]], _tokenizer_of(patterns, tokenizer)
    if wants_picture(image):
        return pattern_on_picture(patterns, heads, row, image, query, tokenizer, title, colorbar, ax, style)
    if query is not None:
        raise ValueError("query= chooses the query of a heat map, so it needs image=True")
    title = f"head {head}" if title is None else title
    if patterns.segments is not None:
        return plot_segments(patterns, values[row], row, title, colorbar, ax, style)
    noun, unit = weight_name("weight", patterns.weighting), None if patterns.weighting else 1
    keys, queries = _sides(patterns, row, tokenizer)
    if patterns.kind == "received":
        return _plot_by_key(ax, values[row, keys.lines], keys, f"mean {noun} received", unit, title, style)

    side = _inches_for(max(len(keys.labels), len(queries.labels)))
    few_rows = 2 * len(queries.lines) <= len(keys.lines)
    ax = axes_or_new(ax, (side + 1, min(max(0.13 * len(queries.lines) + 1.8, 2.6), side) if few_rows else side))
    label = noun if patterns.pool == 1 else f"{noun} on a block of {patterns.pool} keys"
    if isinstance(values, TopKeys):
        label = f"top {values.keys.shape[2]} " + (f"by {noun}" if patterns.weighting else "weights")
    label += block_note(queries.step, keys.step)
    style.setdefault("extent", (*keys.limits(), *reversed(queries.limits())))
    cells = _cells(values, row, queries, keys)
    root_heat_map(ax, cells.numpy(), label, unit, colorbar, style)
    sizes = cells.abs().nan_to_num()
    beside_the_sink = sizes[:, 1:] if sizes.shape[1] > 1 else sizes
    set_labels(ax, keys.tick(ax.xaxis, sizes.amax(0)), queries.tick(ax.yaxis, beside_the_sink.amax(1)), title)
    return ax


def _inches_for(labels: int) -> float:
    """The side of a new figure that has room for this many tokens."""
    return min(max(0.11 * labels + 2, 4.6), 12)


@plot.register(Rollout)
@cpu_by_default
def plot_rollout(
    result: Rollout,
    *,
    row: int = 0,
    image: bool | int | None = None,
    tokenizer: TokenizerLike | None = None,
    title: str | None = None,
    ax: Axes | None = None,
    **style: object,
) -> Axes:
    """Draws each token's share on one row of the batch, without its padding, on a square-root scale.

    Args:
        result: What `rollout` returned.
        row: The row of the batch.
        image: With True, draws a heat map over the row's image, as the model saw it. A number chooses among several
            images.
        tokenizer: The tokenizer for the labels, or its name. By default, the model's own; a result that was loaded from
            a file has none, and shows ids.
        title: The title. By default, the model's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.
        **style: Keyword arguments for `bar`; for `plot` if the tokens are too many to label; or for `imshow` over an
            image.

    Returns:
        The axes.
    """
    _check_row(result.at, row)
    title = str(result.info.get("model", "")) if title is None else title
    if wants_picture(image):
        return rollout_on_picture(result, row, image, title, ax, style)
    ids = result.ids[row]
    columns = (ids >= 0).nonzero()[:, 0]
    keys = _Side("token", columns, columns, 1, _shown(ids[columns], _tokenizer_of(result, tokenizer)))
    return _plot_by_key(ax, result["rollout"][row, columns], keys, "rollout", None, title, style)


@notebook_html.register(Rollout)
def _first_row(result: Rollout) -> str:
    figure = Figure(figsize=_BY_KEY_SIZE, layout="constrained")
    plot_rollout(result, row=int(result.at.any(1).nonzero()[0]), ax=figure.subplots())
    return figure_html(figure, result)


def circuitsvis_arguments(
    patterns: PatternMaps, row: int = 0, tokenizer: TokenizerLike | None = None
) -> dict[str, Any]:
    """Prepares one row of the batch, without its padding, for CircuitsVis.

    Args:
        patterns: What `attention_patterns` returned. The patterns must be whole, and of self-attention.
        row: The row of the batch.
        tokenizer: The tokenizer for the labels, or its name. By default, the model's own; a result that was loaded from
            a file has none, and shows ids.

    Returns:
        The keyword arguments of `circuitsvis.attention.attention_heads`.
    """
    _check_row(patterns.queries >= 0, row)
    whole = patterns.kind == "weights" and patterns.pool == 1 and torch.equal(patterns.ids, patterns.query_ids)
    if patterns.weighting or not (patterns and whole):
        raise ValueError(
            "CircuitsVis draws whole self-attention patterns: leave out queries, pool, top_k, received, segments and "
            "weighting"
        )
    real = patterns.ids[row] >= 0
    attention = torch.stack([weights[row, real][:, real] for weights in patterns.values()])
    return {
        "attention": attention,
        "tokens": token_labels(patterns.ids[row, real], _tokenizer_of(patterns, tokenizer), spaces=True),
        "attention_head_names": list(map(repr, patterns)),
        "mask_upper_tri": not attention.triu(1).any(),
    }


def _check_row(has_query: Tensor, row: int) -> None:
    rows = len(has_query)
    if not -rows <= operator.index(row) < rows:
        raise ValueError(f"row is {row}, but the batch has rows 0 to {rows - 1}")
    if not has_query[row].any():
        raise ValueError(f"row {row} of the batch has no query; choose another with row=")


def _tokenizer_of(patterns: PatternMaps | Rollout, given: Any) -> Any:
    if "queries" in patterns.info.get("without_ids", ()):  # its ids just number the tokens
        return None
    if given is None:
        return patterns.tokenizer
    return load_tokenizer(given) if isinstance(given, str | os.PathLike) else given


def _sides(patterns: PatternMaps, row: int, tokenizer: Any) -> tuple[_Side, _Side]:
    """The keys from the first real one to the last, and the real queries."""
    pool, columns = patterns.pool, patterns.queries[row]
    first, last = ((patterns.ids[row] >= 0).nonzero()[[0, -1], 0] // pool).tolist()
    keys = torch.arange(first, last + 1)
    real = (columns >= 0).nonzero()[:, 0]
    lines, sizes = (real // pool).unique_consecutive(return_counts=True)
    key_labels, query_labels = _labels(patterns, row, tokenizer) if pool == 1 else ([], [])
    return (
        _Side("key", keys, keys * pool, pool, key_labels[first : last + 1]),
        _Side("query", lines, columns[real[sizes.cumsum(0) - sizes]], pool, query_labels, int(real[0]) % pool),
    )


def _labels(patterns: PatternMaps, row: int, tokenizer: Any) -> tuple[list[str], list[str]]:
    """Of all keys and of the real queries; none for a side that has too many."""
    ids, real = patterns.ids[row], patterns.queries[row] >= 0
    columns, query_ids = patterns.queries[row, real], patterns.query_ids[row, real]
    keys = _shown(ids, None if patterns.info.get("without_ids") else tokenizer)
    if keys and columns.max() < len(ids) and torch.equal(ids[columns], query_ids):
        return keys, [keys[column] for column in columns.tolist()]  # the rest of a split character is known
    return keys, _shown(query_ids, tokenizer)


def _shown(ids: Tensor, tokenizer: Any) -> list[str]:
    """Their labels, or none if they are too many for a cell each. Positions say more than a long row of bare ids."""
    if (ids >= 0).sum() > (_MOST_PLAIN if tokenizer is None else MAX_CELLS):
        return []
    labels = token_labels(ids, tokenizer)
    return [label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…" for label in labels]


def _cells(values: Tensor | TopKeys, row: int, queries: _Side, keys: _Side) -> Tensor:
    """The weight of largest magnitude in each cell."""
    first = int(keys.lines[0])
    if not isinstance(values, TopKeys):
        weights = values[row, queries.lines, first : first + len(keys.lines)]
        return torch.from_numpy(largest_in_blocks(weights.numpy(), queries.step, keys.step))
    down = torch.arange(len(queries.lines))[:, None] // queries.step
    across = (values.keys[row, queries.lines] - first).clamp(min=0) // keys.step
    places, weights = (down * keys.cells + across).flatten(), values.weights[row, queries.lines].flatten()
    empty = torch.zeros(queries.cells * keys.cells)
    high, low = (empty.scatter_reduce(0, places, x, "amax").view(-1, keys.cells) for x in (weights, -weights))
    return high.where(high >= low, -low)


def _plot_by_key(
    ax: Axes | None, weights: Tensor, keys: _Side, label: str, top: float | None, title: str, style: dict[str, Any]
) -> Axes:
    ax = axes_or_new(ax, (max(_BY_KEY_SIZE[0], _inches_for(len(keys.labels))), _BY_KEY_SIZE[1]))
    style.setdefault("color", COLOURS[0])
    if keys.labels:
        ax.bar(range(len(weights)), weights.numpy(), **style)
        ax.set_xlim(-0.6, len(weights) - 0.4)
    else:
        style.setdefault("linewidth", 0.8)
        ax.plot(keys.places.numpy() if keys.counts_positions else range(len(weights)), weights.numpy(), **style)
    ax.set_yscale("function", functions=ROOT_SCALE)
    low, high = weights.nan_to_num().aminmax()
    limits = 1.1 * min(float(low), 0), top or 1.1 * max(float(high), 0) or float(low == 0)
    ax.set_ylim(limits)
    set_root_ticks(ax.yaxis, *limits)
    return finish_chart(ax, keys.tick(ax.xaxis, weights.abs()), label, title)


@notebook_html.register(PatternMaps)
def _first_heads(patterns: PatternMaps) -> str:
    heads, rows = list(patterns)[:_NOTEBOOK_PANELS], (patterns.queries >= 0).any(1).nonzero()
    if not heads:
        return figure_html(None, patterns)
    figure, row = Figure(), int(rows[0])
    for head, ax in zip(heads, panel_grid(figure, len(heads), 2, (5.8, 5)), strict=True):
        title = f"head {head}, row {row}" if len(patterns.ids) > 1 else f"head {head}"
        plot_pattern(patterns, head, row=row, title=title, ax=ax)
    return figure_html(figure, patterns)
