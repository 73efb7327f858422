"""Removal curves, faithfulness and evaluations."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from headscope.ablation.effects import RemovalCurves
from headscope.circuits.fractions import Faithfulness, FaithfulnessCurve
from headscope.plots.bars import draw_bars, draw_errors
from headscope.plots.dispatch import plot
from headscope.plots.style import (
    COLOURS,
    GREY,
    MARKERS,
    MISSING,
    axes_or_new,
    finish_chart,
    line_style,
)
from headscope.plots.text import literal, number_format
from headscope.plots.ticks import whole_ticks
from headscope.tasks.evaluation import Evaluation


@plot.register(RemovalCurves)
def plot_removal_curves(
    result: RemovalCurves, *, label: str = "top heads", title: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draws the metric as the top heads are removed, beside the mean and the range of the random orders.

    Error bars are standard errors of the change from the clean run.

    Args:
        result: What `removal_curves` returned.
        label: The name of the top heads' curve in the legend.
        title: The title. By default, the model's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    ax = axes_or_new(ax)
    order = np.argsort(result.counts)
    counts, random = np.array(result.counts)[order], result.random.numpy()[:, order]
    ax.plot(counts, result.top.numpy()[order], marker="o", markersize=4, label=literal(label), **line_style(0))
    draw_errors(ax, counts, result.top.numpy()[order], result.stderr.numpy()[order])
    if len(random):
        name = f"random (range of {len(random)})" if len(random) > 1 else "random"
        ax.plot(counts, random.mean(0), marker="s", markersize=4, label=name, **line_style(1))
        ax.fill_between(counts, random.min(0), random.max(0), color=COLOURS[1], alpha=0.18, linewidth=0)
    whole_ticks(ax.xaxis)
    info = result.info
    x = f"heads removed ({info['mode']} ablation)"
    return finish_chart(ax, x, info["metric"], info["model"] if title is None else title)


@plot.register(Faithfulness)
def plot_faithfulness(result: Faithfulness, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws the circuit's faithfulness with its standard error, between the empty circuit's 0 and the model's 1.

    Each bar's name gives the mean metric of that run.

    Args:
        result: What `faithfulness` returned.
        title: The title. By default, the model's name and the circuit's size.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    runs = {"model": result.full, "circuit": result.circuit, "empty": result.empty}
    text = number_format(list(runs.values()))
    names = [f"{name} ({text(metric)})" for name, metric in runs.items()]
    ax = draw_bars(ax, names, np.array([1, result.fraction, 0]), np.array([np.nan, result.stderr, np.nan]))
    ax.patches[-3].set_color(MISSING)
    title = f"{result.info['model']}: {result.info['circuit']}" if title is None else title
    return finish_chart(ax, "faithfulness", f"run ({result.info['metric']})", title)


@plot.register(FaithfulnessCurve)
def plot_faithfulness_curve(
    result: FaithfulnessCurve, *, label: str = "", title: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draws faithfulness against the share of the edges, with standard errors.

    Curves that are drawn on the same `ax` differ in style.

    Args:
        result: What `faithfulness` returned for several sizes.
        label: This curve's name in the legend, before its CPR and CMD.
        title: The title. By default, the model's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    ax = axes_or_new(ax)
    earlier = [line for line in ax.lines if not str(line.get_label()).startswith("_")]
    index = len(earlier)
    shares, fraction = result.shares.numpy(), result.fraction.numpy()
    areas = result.areas(".2f") or ("" if label else result.info.get("circuit", ""))
    name = literal(f" {label}: {areas}".removesuffix(": ") if label else areas)  # the space keeps "_name" in the legend
    marker = MARKERS[index % len(MARKERS)]
    [curve] = ax.plot(shares, fraction, marker=marker, markersize=4, label=name, **line_style(index))
    draw_errors(ax, shares, fraction, result.stderr.numpy(), index)
    for level in (0, 1):
        ax.axhline(level, color=GREY, linewidth=0.8, linestyle=":", zorder=1)
    drawn = np.concatenate([np.asarray(line.get_xdata()) for line in (*earlier, curve)])
    if drawn.all():
        ax.set_xscale("log")
    else:  # the empty circuit stands one step left of the first power of ten
        first = 10 ** np.floor(np.log10(drawn[drawn > 0].min(initial=1)))
        ax.set_xscale("symlog", linthresh=first)
        ax.set_xlim(-0.2 * first, 1.5 * max(drawn.max(), first))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    return finish_chart(ax, "share of the edges", "faithfulness", result.info["model"] if title is None else title)


@plot.register(Evaluation)
def plot_evaluation(result: Evaluation, *, title: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws bars for the accuracy and the mean probability of the answer, with standard errors over the examples.

    Args:
        result: What `tasks.evaluate` returned.
        title: The title. By default, the task's name.
        ax: The matplotlib axes to draw on. By default, a new pyplot figure is made.

    Returns:
        The axes.
    """
    measures = {"accuracy": result.correct} | ({} if result.solutions else {"probability": result.probabilities})
    values = np.array([each.double().numpy() for each in measures.values()])  # [measures, examples]
    count = values.shape[1]
    errors = values.std(1, ddof=1) / count**0.5 if count > 1 else np.full(len(values), np.nan)
    ax = draw_bars(ax, list(measures), values.mean(1), errors)
    if result.task.chance:
        ax.axvline(result.task.chance, color="black", linestyle=":", label="chance")
    ax.set_xlim(0, 1)
    return finish_chart(ax, f"mean of {len(result.task):,} examples", "", result.task.name if title is None else title)
