"""Decodability over layers, and its change under head ablation."""

from typing import Any

from matplotlib.axes import Axes

from headscope.concepts.decoding import LayerDecodability
from headscope.concepts.sweep import DecodabilityEffects
from headscope.plots.curves import plot_decodability
from headscope.plots.dispatch import plot
from headscope.plots.heads import plot_heads


@plot.register(LayerDecodability)
def plot_layer_decodability(result: LayerDecodability, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """One curve over the layers for each label."""
    ax = plot_decodability(result, title=result.info["model"] if title is None else title, ax=ax)
    if result.layers != list(range(len(result.layers))):
        ax.set_xticks(range(len(result.layers)), map(str, result.layers))
    return ax


@plot.register(DecodabilityEffects)
def plot_decodability_effects(result: DecodabilityEffects, of: Any = "effect", **options: Any) -> Axes:
    """The map of the overall effect, or of the effect on one label. Options are `plot_heads`'s."""
    if of != "effect" and of not in result.per_label:
        raise ValueError(f"unknown label {of!r}; choose from {', '.join(map(repr, result.per_label))}")
    values = (result["effect"] if of == "effect" else result.per_label[of])[: result.info["layer"] + 1]
    label = f"change in decodability at layer {result.info['layer']}" + f", for {of}" * (of != "effect")
    return plot_heads(values, **{"label": label, "title": result.info["model"]} | options)
