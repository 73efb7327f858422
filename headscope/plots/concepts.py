"""Decodability over layers, and its change under head ablation."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from headscope.concepts.decoding import LayerDecodability
from headscope.concepts.neighbours import Decodability
from headscope.concepts.sweep import DecodabilityEffects
from headscope.plots.bars import draw_bars, draw_errors
from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.heads import plot_heads
from headscope.plots.style import COLOURS, GREY, axes_or_new, finish_chart, line_style
from headscope.plots.text import literal
from headscope.plots.ticks import named_ticks, whole_ticks

_BLACK = COLOURS.index("#000000")  # the overall curve's colour


@notebook_html.register(Decodability)
def _plot_if_possible(result: Decodability) -> str:
    return figure_html(None, result) if result.overall.dim() > 1 else notebook_html.dispatch(object)(result)


@plot.register(Decodability)
def plot_decodability(result: Decodability, *, title: str = "", ax: Axes | None = None) -> Axes:
    """Draws one curve over the layers for each label, or one bar for each if the states had no layer axis.

    The overall share has error bars of one standard error. More than seven labels' curves are drawn alike, in grey.

    Args:
        result: What `knn_decodability` returned.
        title: The title. By default, there is none.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    if result.overall.dim() > 1:
        raise ValueError(f"only one leading axis can be drawn, and these states had {list(result.overall.shape)}")
    if result.overall.dim():
        return _layer_curves(axes_or_new(ax), result, np.arange(len(result.overall)), title)
    ax = draw_bars(ax, ["overall", *map(str, result.per_label)], *_shares_and_errors(result))
    ax.axvline(result.chance, color="black", linestyle=":", label="chance")
    ax.set_xlim(0, 1)
    return finish_chart(ax, "decodability", "label", title)


def _shares_and_errors(result: Decodability) -> tuple[np.ndarray, np.ndarray]:
    """Each [1 + labels, ...], with the overall value first. Labels compete for votes, so theirs have no errors."""
    shares = np.stack([share.numpy() for share in (result.overall, *result.per_label.values())])
    errors = np.full_like(shares, np.nan)
    if result.stderr is not None:
        errors[0] = result.stderr.numpy()
    return shares, errors


def _layer_curves(ax: Axes, result: Decodability, layers: np.ndarray, title: str) -> Axes:
    order = np.argsort(layers)
    layers, (shares, errors) = layers[order], (values[:, order] for values in _shares_and_errors(result))
    marker = "." if len(layers) == 1 else ""
    if len(result.per_label) > len(COLOURS):
        first, *_ = ax.plot(layers, shares[1:].T, color=GREY, linewidth=0.6, alpha=0.5, marker=marker)
        first.set_label(f" each of {len(result.per_label):,} labels")
    else:
        for index, name in enumerate(result.per_label):
            # The space keeps a name that starts with an underscore in the legend.
            ax.plot(
                layers, shares[1 + index], linewidth=1.2, marker=marker, label=literal(f" {name}"), **line_style(index)
            )
    ax.plot(layers, shares[0], color="black", linewidth=2.2, marker="o", markersize=4, label=" overall")
    draw_errors(ax, layers, shares[0], errors[0], _BLACK)
    ax.axhline(result.chance, color=GREY, linestyle=":", label=" chance")
    ax.set_ylim(-0.03, 1.03)
    if np.array_equal(layers, range(len(layers))):
        whole_ticks(ax.xaxis)
    else:
        named_ticks(ax.xaxis, list(map(str, layers)), places=layers)
    return finish_chart(ax, "layer", "decodability", title)


@plot.register(LayerDecodability)
def plot_layer_decodability(result: LayerDecodability, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws decodability against the layer, with one curve for each label and one for all.

    The overall share has error bars of one standard error. More than seven labels' curves are drawn alike, in grey.

    Args:
        result: What `layer_decodability` returned.
        title: The title. By default, the model's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    title = result.info["model"] if title is None else title
    return _layer_curves(axes_or_new(ax), result, np.array(result.layers), title)


@plot.register(DecodabilityEffects)
def plot_decodability_effects(result: DecodabilityEffects, of: Hashable = "effect", **options: object) -> Axes:
    """Draws a layer-by-head map of how ablating each head changes decodability.

    Args:
        result: What `decodability_sweep` returned.
        of: The label whose decodability is drawn. By default, "effect", which is that of all labels together.
        **options: Keyword arguments for `plot_heads`, such as `ax`, `title`, `mark` and `vmax`.

    Returns:
        The axes.
    """
    if of != "effect" and of not in result.per_label:
        raise ValueError(f"unknown label {of!r}; choose from {', '.join(map(repr, result.per_label))}")
    values = (result["effect"] if of == "effect" else result.per_label[of])[: result.info["layer"] + 1]
    label = f"change in decodability at layer {result.info['layer']}" + ("" if of == "effect" else f", for {of}")
    chosen: dict[str, Any] = {"label": label, "title": result.info["model"]} | options
    return plot_heads(values, **chosen)
