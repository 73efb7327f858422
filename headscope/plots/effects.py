"""Effects of heads, sites, groups and edges, with their standard errors."""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from headscope.ablation.effects import GroupEffects, HeadEffects, SiteEffects
from headscope.circuits.results import EdgeEffects
from headscope.core.arguments import whole_number
from headscope.core.head_values import HeadValues
from headscope.core.heads import Head, rank_heads
from headscope.plots.bars import draw_bars, draw_errors
from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.heads import plot_head_values, plot_heads
from headscope.plots.heat_map import heat_map
from headscope.plots.style import (
    GREY,
    axes_or_new,
    finish_chart,
    line_style,
    panel_grid,
    set_labels,
)
from headscope.plots.ticks import named_ticks, whole_ticks

_BARS = 10


def _label(info: dict[str, Any]) -> str:
    """What an effect is a change in, and under which edit."""
    label = f"change in {info['metric']}"
    if "mode" in info:
        label += f", {info['mode']} ablation"
    if info.get("site", "z") != "z":
        label += f" of {info['site']}"
    if "receivers" in info:
        label += f" into {' '.join(info['receivers'])}"
    return f"{label} ({info['method']})" if "method" in info else label


def _title(info: dict[str, Any], title: str | None) -> str:
    if title is not None:
        return title
    return f"{info['model']} ({info['stack']})" if info.get("stack") else str(info["model"])


def _bar_count(bars: int) -> int:
    return _BARS if bars is True else whole_number("bars", bars)


def _effect_bars(
    result: Any,
    names: list[str],
    places: Any,
    kind: str,
    *,
    label: str | None = None,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """`places` holds an index into `result.effect` for each name."""
    values, errors = (np.array([float(each[at]) for at in places]) for each in (result.effect, result.stderr["effect"]))
    ax = draw_bars(ax, names, values, errors, "+")
    ax.axvline(0, color=GREY, linewidth=0.8)
    label = _label(result.info) if label is None else label
    return finish_chart(ax, label, kind, _title(result.info, title))


@plot.register(HeadEffects)
def plot_head_effects(result: HeadEffects, name: str | None = None, *, bars: int = 0, **options: object) -> Axes:
    """Draws the heads' effects, as a layer-by-head map or as bars.

    Args:
        result: The effects, such as `ablation_sweep` or `attribute_heads` returns.
        name: The values to draw; "effect" is the only choice.
        bars: How many of the largest effects to draw as bars with standard errors, instead of the map. True draws 10.
        **options: Keyword arguments for `plot_heads`, such as `ax`, `title`, `mark` and `vmax`. Bars take `ax`, `title`
            and `label`.

    Returns:
        The axes.
    """
    chosen: dict[str, Any] = {"label": _label(result.info)} | options
    if not bars:
        return plot_head_values(_reachable(result), name, **chosen)
    heads = rank_heads(result[name or "effect"].abs(), _bar_count(bars))
    return _effect_bars(result, list(map(repr, heads)), heads, "head", **chosen)


def _reachable(result: HeadEffects) -> HeadValues:
    """Path patching gives 0 to the layers after all its receivers, from which no path leads. They become NaN."""
    layers = [re.search(r"\d+", name) for name in result.info.get("receivers", ["logits"])]
    last = max(int(layer[0]) if layer else len(result.effect) for layer in layers)
    effect = result.effect.clone()
    late = effect[last:]
    late[~late.nan_to_num().any(1)] = np.nan  # a layer's heads do reach its own MLP, in most models
    return result if effect.isnan().all() else HeadValues({"effect": effect}, result.info)


@plot.register(EdgeEffects)
def plot_edge_effects(result: EdgeEffects, *, bars: int = 15, title: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws the largest effects of edges as bars, with standard errors.

    Args:
        result: What `attribute_edges` returned.
        bars: How many edges to draw.
        title: The title. By default, the model's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    slots = result.largest(_bar_count(bars))
    names = [name.replace("->", "→") for name in result.graph.names(result.edges[slots])]
    return _effect_bars(result, names, slots, "", title=title, ax=ax)


@plot.register(GroupEffects)
def plot_group_effects(result: GroupEffects, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws one bar for each group, with its standard error.

    A group with no name is labelled with its members.

    Args:
        result: What `ablation_sweep(groups=...)` returned.
        title: The title. By default, the model's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    names = [
        ", ".join(map(repr, heads[:3])) + (f" +{len(heads) - 3}" if len(heads) > 3 else "")
        if name == index
        else str(name)
        for index, (name, heads) in enumerate(result.groups.items())
    ]
    layers = any(isinstance(member, int) for group in result.groups.values() for member in group)
    label = _label(result.info | {"metric": f"{result.info['metric']} from {result.clean:.3g}"})
    kind = "layers ablated" if layers else "heads ablated"
    return _effect_bars(result, names, range(len(names)), kind, label=label, title=title, ax=ax)


@plot.register(SiteEffects)
def plot_site_effects(
    result: SiteEffects,
    position: int | str | None = None,
    *,
    bars: int = 0,
    heads: int = 20,
    label: str | None = None,
    title: str | None = None,
    ax: Axes | None = None,
    **style: object,
) -> Axes:
    """Draws effects by layer as a curve with standard errors, and effects by position as a map.

    The map has a row for each layer or head.

    Args:
        result: The effects, as a sweep or an attribution with `site=` or `by=` returns them.
        position: The name or number of one position to draw, as a curve over the layers or a layer-by-head map. A
            negative number counts from the end.
        bars: How many of the largest effects to draw as bars with standard errors, instead of the curve or map. True
            draws 10.
        heads: How many heads get a row: those with the largest effects at any position, in the model's order.
        label: The label of the effects' axis or colour bar. By default, it names the metric and the edit.
        title: The title. By default, the model's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.
        **style: For a map: `colorbar`, and keyword arguments for `imshow`, such as `vmin` and `vmax`.

    Returns:
        The axes.
    """
    label, title = _label(result.info) if label is None else label, _title(result.info, title)
    options: dict[str, Any] = style
    if position not in (None, "effect"):
        position = _position_label(result, position)
        result, title = _at_position(result, position), f"{title}, at {position}" if title else ""
    if bars:
        places = result.largest(_bar_count(bars))
        names = [result.name_of(at) for at in places]
        return _effect_bars(result, names, places, "", label=label, title=title, ax=ax, **options)
    if "position" in result.axes:
        return _position_map(axes_or_new(ax), result, whole_number("heads", heads), label, title, **options)
    if "head" in result.axes:
        return plot_heads(result.effect, label=label, title=title, ax=ax, **options)
    return _layer_curve(axes_or_new(ax), result, label, title, **options)


def _position_label(result: SiteEffects, position: Any) -> int | str:
    """As in `result[position]`, a negative number counts from the end."""
    positions = result.axes.get("position", [])
    if type(position) is int and -len(positions) <= position < 0 and positions == list(range(len(positions))):
        return positions[position]
    if position not in positions:
        known = f"choose from {', '.join(map(repr, positions)):.200}" if positions else "sweep with by='position'"
        raise ValueError(f"these effects have no position {position!r}; {known}")
    return position


def _at_position(result: SiteEffects, position: int | str) -> SiteEffects:
    axes = dict(result.axes)
    at = axes.pop("position").index(position)
    stderr = {"effect": result.stderr["effect"][..., at]}
    return SiteEffects(axes, result.effect[..., at], stderr, {}, result.clean, result.info)


def _layer_curve(ax: Axes, result: SiteEffects, label: str, title: str) -> Axes:
    layers, effect = result.axes["layer"], result.effect.numpy()
    ax.plot(layers, effect, marker="o", markersize=4, **line_style(0))
    draw_errors(ax, layers, effect, result.stderr["effect"].numpy())
    ax.axhline(0, color=GREY, linewidth=0.8, zorder=1)
    whole_ticks(ax.xaxis)
    return finish_chart(ax, "layer", label, title)


def _strongest_heads(result: SiteEffects, count: int) -> tuple[Tensor, list[str]]:
    """Their effects [heads, positions], and their names."""
    strength = result.effect.abs().nan_to_num(-1).amax(-1)
    chosen = sorted(at for at in rank_heads(strength, count) if strength[at] >= 0) or [Head(0, 0)]
    names = [f"{result.axes['layer'][layer]}.{result.axes['head'][head]}" for layer, head in chosen]
    return result.effect[[at.layer for at in chosen], [at.head for at in chosen]], names


def _position_names(result: SiteEffects) -> list[str]:
    """Numbered positions show the first prompt's tokens, where the result has them."""
    tokens = result.info.get("tokens") or []
    return [
        f"{tokens[at].strip() or repr(tokens[at])} {at}" if isinstance(at, int) and 0 <= at < len(tokens) else str(at)
        for at in result.axes["position"]
    ]


def _position_map(
    ax: Axes, result: SiteEffects, heads: int, label: str, title: str, colorbar: bool = True, **style: Any
) -> Axes:
    by_head = "head" in result.axes
    values, rows = _strongest_heads(result, heads) if by_head else (result.effect, list(map(str, result.axes["layer"])))
    heat_map(ax, values.numpy(), label, colorbar, **style)
    ax.grid(False)
    sizes = values.abs().nan_to_num()
    for axis, names, other in ((ax.yaxis, rows, 1), (ax.xaxis, _position_names(result), 0)):
        if names != list(map(str, range(len(names)))):
            named_ticks(axis, names, None if all(map(str.isdigit, names)) else sizes.amax(other))
    set_labels(ax, "position", "head" if by_head else "layer", title)
    return ax


@notebook_html.register(HeadEffects)
@notebook_html.register(SiteEffects)
def _map_and_bars(result: HeadEffects | SiteEffects) -> str:
    if result.effect.isnan().all():
        return figure_html(None, result)
    if result.effect.dim() == 1:
        return notebook_html.dispatch(object)(result)
    figure = Figure()
    left, right = panel_grid(figure, 2, size=(5.2, 4.2))
    plot(result, ax=left)
    plot(result, bars=True, title="the largest, with standard errors", ax=right)
    return figure_html(figure, result)
