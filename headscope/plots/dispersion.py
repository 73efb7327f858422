"""Heads' curves: dispersion against position, and scores against training step."""

from collections.abc import Iterable

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import LogFormatter
from torch import Tensor

from headscope.core.heads import Head, HeadLike, check_heads, rank_heads
from headscope.plots.bars import draw_band
from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.style import GREY, axes_or_new, finish_chart, line_style
from headscope.plots.ticks import whole_ticks
from headscope.scores.dispersion import Dispersion
from headscope.training.history import ScoreHistory

_AXIS_NAMES = {
    "entropy": "entropy (nats)",
    "max_weight": "largest weight",
    "effective_keys": "effective number of keys",
}
_BACKGROUND_POINTS = 400  # of each faint curve


def _head_curves(ax: Axes, x: np.ndarray, curves: Tensor, named: list[Head], errors: Tensor | None) -> None:
    """Every head of curves [layers, heads, x] faintly, and the named ones in colour, with bands of `errors`."""
    every = -(-len(x) // _BACKGROUND_POINTS)
    faint = [np.stack([x, y], 1)[::every] for y in curves.flatten(0, 1).numpy()]
    ax.add_collection(LineCollection(faint, colors=GREY, linewidths=0.5, alpha=min(3 / len(faint) ** 0.6, 0.4)))
    for index, head in enumerate(named):
        ax.plot(x, curves[head].numpy(), label=f"head {head}", marker="o" if len(x) == 1 else "", **line_style(index))
        if errors is not None:
            draw_band(ax, x, curves[head].numpy(), errors[head].numpy(), index)
    ax.autoscale_view()


@plot.register(Dispersion)
def plot_dispersion(
    result: Dispersion,
    name: str = "effective_keys",
    *,
    heads: Iterable[HeadLike] | None = None,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws one measure of dispersion against position, with a curve for every head.

    A named head has a band of one standard error each way, over the sequences. A single sequence gives none.

    Args:
        result: What `dispersion_curves` returned.
        name: The measure: "effective_keys", "entropy" or "max_weight".
        heads: The heads to draw in colour and name. By default, the widest, the median and the sharpest.
        title: The title. By default, the model's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    curves = result[name]
    if heads is None:
        ranked = rank_heads(result.summary()["effective_keys"], curves.shape[:2].numel())
        heads = [ranked[0], ranked[len(ranked) // 2], ranked[-1]]
    ax = axes_or_new(ax)
    tokens = result.positions.numpy() + 1
    ax.set(xscale="log", yscale="log" if name == "effective_keys" else "linear")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
    _head_curves(ax, tokens, curves, check_heads(heads, *curves.shape[:2]), result.stderr.get(name))
    ax.plot(tokens, curves.flatten(0, 1).nanmean(0).numpy(), color="black", linewidth=2, label="mean of all heads")
    if result.info["causal"]:
        keys = tokens - result.info["exclude_first"]
        uniform = {"entropy": np.log(keys), "max_weight": 1 / keys, "effective_keys": keys}[name]
        ax.plot(tokens, uniform, color="black", linestyle=":", linewidth=1, label="uniform attention")
    return finish_chart(ax, "position + 1", _AXIS_NAMES[name], result.info["model"] if title is None else title)


@plot.register(ScoreHistory)
def plot_history(
    history: ScoreHistory,
    name: str | None = None,
    *,
    heads: int | Iterable[HeadLike] = 4,
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draws one score against the training step, with a curve for every head.

    A named head has a band of one standard error each way, over the sequences that were scored.

    Args:
        history: The scores at each step.
        name: The score to draw. By default, "induction", or else the first.
        heads: The heads to draw in colour and name, or how many of the best at the last step.
        title: The title. By default, there is none.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    if name is None:
        name = history.names[0] if history.names and "induction" not in history.names else "induction"
    values = history[name]
    named = rank_heads(values[-1], heads) if isinstance(heads, int) else check_heads(heads, *values.shape[1:])
    ax = axes_or_new(ax)
    errors = torch.stack([history.at(step).stderr[name] for step in history.steps], -1)
    _head_curves(ax, np.array(history.steps), values.permute(1, 2, 0), named, errors)
    ax.update_datalim([(history.steps[0], 0)])  # from zero, or rounding noise would fill the chart
    ax.autoscale_view()
    whole_ticks(ax.xaxis)
    return finish_chart(ax, "training step", name, title)


@notebook_html.register(ScoreHistory)
def _history_html(history: ScoreHistory) -> str:
    return notebook_html.dispatch(object)(history) if len(history) else figure_html(None, history)
