"""The differences between two results."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.fitting import likely_size
from headscope.plots.heads import NOTEBOOK_PANELS, measured_scores, plot_heads, score_to_draw
from headscope.plots.style import DIVERGING, panel_grid, set_labels
from headscope.scores.comparison import Comparison

_DOT = 0.35  # its diameter, as a share of a cell's shorter side
_LARGEST_DOT = 5  # points


@plot.register(Comparison)
def plot_comparison(result: Comparison, name: str | None = None, *, fdr: float = 0.05, **options: object) -> Axes:
    """Draws the map of b - a for one score. A dot marks each head whose difference is significant.

    Args:
        result: what `compare` returned.
        name: the score to draw. By default, "induction", or else the first that has values.
        fdr: the false discovery rate.
        **options: those of `plot_heads`, such as `ax`, `title`, `label` and `vmax`.

    Returns:
        The axes.
    """
    name = score_to_draw(result, name)
    difference = result[name]
    heads = [] if result.q_values[name].isnan().all() else result.significant(name, fdr)
    reach: Any = options.get("vmax") or difference.nan_to_num().abs().max().item() or 1.0
    colours: dict[str, Any] = {"cmap": DIVERGING} if "norm" in options else {"vmin": -reach, "vmax": reach}
    chosen: dict[str, Any] = {"label": f"{name}, b - a", "title": result.info["model"], "mark": 0} | colours | options
    ax = plot_heads(difference, **chosen)
    if heads:
        layers, columns = np.transpose(heads) - (0.35 if ax.texts else 0)  # in a corner, if cells hold values
        size = min(_DOT * min(likely_size(ax) / difference.shape[::-1]), _LARGEST_DOT)
        ax.scatter(columns, layers, s=size**2, facecolors="black", edgecolors="white", linewidths=size / 10)
        set_labels(ax, f"{ax.get_xlabel()}\ndots: significant at {100 * fdr:g}% FDR", "layer", chosen["title"])
    return ax


@notebook_html.register(Comparison)
def _all_maps(result: Comparison) -> str:
    if not (names := measured_scores(result)[:NOTEBOOK_PANELS]):
        return figure_html(None, result)
    if len(names) == 1:
        return notebook_html.dispatch(object)(result)
    figure = Figure()
    for name, ax in zip(names, panel_grid(figure, len(names)), strict=True):
        plot_comparison(result, name, title=name, label="b - a", ax=ax)
    return figure_html(figure, result)
