"""Bars and curves: effects of groups of heads, removal curves, evaluations and decodability."""

import numpy as np
from matplotlib.axes import Axes

from headscope.ablation.effects import GroupEffects, RemovalCurves
from headscope.concepts.neighbours import Decodability
from headscope.plots.dispatch import figure_html, notebook_html, plot
from headscope.plots.style import COLOURS, GREY, axes_or_new, finish_chart, line_style, literal, whole_ticks
from headscope.tasks.evaluation import Evaluation


def _bars(ax: Axes | None, names: list[str], values: np.ndarray, text: str) -> Axes:
    ax = axes_or_new(ax, (5.6, min(1.4 + 0.35 * len(names), 12)))
    bars = ax.barh(range(len(names)), values, height=0.65, color=COLOURS[0])
    ax.bar_label(bars, fmt=text, padding=3, fontsize="small")
    ax.set_yticks(range(len(names)), map(literal, names))
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.margins(x=0.18)
    return ax


@plot.register(GroupEffects)
def plot_group_effects(result: GroupEffects, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """One bar for each group. Groups with no name are labelled by their heads."""
    names = [
        ", ".join(map(repr, heads[:3])) + f" +{len(heads) - 3}" * (len(heads) > 3) if name == index else str(name)
        for index, (name, heads) in enumerate(result.groups.items())
    ]
    ax = _bars(ax, names, result.effect.numpy(), "{:+.3g}")
    ax.axvline(0, color=GREY, linewidth=0.8)
    info = result.info
    x = f"change in {info['metric']} from {result.clean:.3g}, {info['mode']} ablation"
    return finish_chart(ax, x, "heads ablated", info["model"] if title is None else title)


@plot.register(RemovalCurves)
def plot_removal_curves(
    result: RemovalCurves, *, label: str = "top heads", title: str | None = None, ax: Axes | None = None
) -> Axes:
    """The metric as the top heads go, beside the mean and the range of the random orders."""
    ax = axes_or_new(ax)
    order = np.argsort(result.counts)
    counts, random = np.array(result.counts)[order], result.random.numpy()[:, order]
    ax.plot(counts, result.top.numpy()[order], marker="o", label=literal(label), **line_style(0))
    if len(random):
        name = "random" + f" (range of {len(random)})" * (len(random) > 1)
        ax.plot(counts, random.mean(0), marker="s", markersize=5, label=name, **line_style(1))
        ax.fill_between(counts, random.min(0), random.max(0), color=COLOURS[1], alpha=0.18, linewidth=0)
    whole_ticks(ax.xaxis)
    info = result.info
    x = f"heads removed ({info['mode']} ablation)"
    return finish_chart(ax, x, info["metric"], info["model"] if title is None else title)


@plot.register(Evaluation)
def plot_evaluation(result: Evaluation, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """The accuracy and, where there is one, the mean probability of the answer."""
    shares = {"accuracy": result.accuracy} | ({} if result.solutions else {"probability": result.probability})
    ax = _bars(ax, list(shares), np.array(list(shares.values())), "{:.2f}")
    if result.task.chance:
        ax.axvline(result.task.chance, color="black", linestyle=":", label="chance")
    ax.set(xlim=(0, 1.12), xticks=np.linspace(0, 1, 6))
    return finish_chart(ax, f"mean of {len(result.task):,} examples", "", result.task.name if title is None else title)


@notebook_html.register(Decodability)
def _plot_if_possible(result: Decodability) -> str:
    return figure_html(None, result) if result.overall.dim() > 1 else notebook_html.dispatch(object)(result)


@plot.register(Decodability)
def plot_decodability(result: Decodability, *, title: str = "", ax: Axes | None = None) -> Axes:
    """One curve over the layers for each label; for states with no layer axis, one bar for each."""
    if result.overall.dim() > 1:
        raise ValueError(f"only one leading axis can be drawn, and these states had {list(result.overall.shape)}")
    if not result.overall.dim():
        shares = np.array([float(share) for share in (result.overall, *result.per_label.values())])
        ax = _bars(ax, ["overall", *map(str, result.per_label)], shares, "{:.2f}")
        ax.axvline(result.chance, color="black", linestyle=":", label="chance")
        ax.set(xlim=(0, 1.12), xticks=np.linspace(0, 1, 6))
        return finish_chart(ax, "decodability", "label", title)
    ax = axes_or_new(ax)
    for index, (name, share) in enumerate(result.per_label.items()):
        # The space keeps a name that starts with an underscore in the legend.
        ax.plot(share.numpy(), linewidth=1.2, label=literal(f" {name}"), **line_style(index))
    ax.plot(result.overall.numpy(), color="black", linewidth=2.2, marker="o", markersize=4, label=" overall")
    ax.axhline(result.chance, color=GREY, linestyle=":", label=" chance")
    ax.set_ylim(-0.03, 1.03)
    whole_ticks(ax.xaxis)
    return finish_chart(ax, "layer", "decodability", title)
