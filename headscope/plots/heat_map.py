"""A matrix as a picture: its colours, its colour bar, and what a cell shows where there are too many to draw."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.image import AxesImage

from headscope.plots.fitting import font_size
from headscope.plots.style import DIVERGING, MISSING, SEQUENTIAL, label_axis
from headscope.plots.ticks import whole_ticks

MAX_CELLS = 256  # along one axis; past that a cell shows the largest value of several


def lines_per_cell(lines: int) -> int:
    return -(-lines // MAX_CELLS)


def largest_in_blocks(values: np.ndarray, down: int, across: int) -> np.ndarray:
    """The value of largest magnitude in each block. A mean would hide the thin lines that matter most."""

    def reduced(choose: np.ufunc) -> np.ndarray:
        rows = np.stack([choose.reduce(values[start : start + down]) for start in range(0, len(values), down)])
        return choose.reduceat(rows, range(0, values.shape[1], across), 1)

    high, low = reduced(np.fmax), reduced(np.fmin)
    return np.where(high >= -low, high, low)


def block_note(down: int, across: int) -> str:
    """For the colour bar's label."""
    return f" (largest in {down} x {across})" if max(down, across) > 1 else ""


def colour_limits(values: np.ndarray, style: dict[str, Any], top: float | None = None) -> tuple[float, float]:
    """Takes `vmin` and `vmax` out of `style`. By default they enclose the values, evenly about 0 if any is negative."""
    finite = values[np.isfinite(values)]
    low, high = style.pop("vmin", None), style.pop("vmax", None)
    if high is None:
        high = top or float(np.abs(finite).max(initial=0)) or 1.0
    if low is None:
        least = float(finite.min(initial=0))
        low = -high if least < 0 < high else least
    return low, high


def colours_between(low: float, high: float) -> Colormap:
    """One hue, or two if `low` is negative. Those meet at 0, also where it is not the middle of the scale."""
    if low >= 0:
        return SEQUENTIAL
    if low == -high:
        return DIVERGING
    places = 0.5 + np.linspace(low, high, DIVERGING.N) / (2 * max(-low, high))
    return ListedColormap(DIVERGING(places)).with_extremes(bad=MISSING)


def heat_map(ax: Axes, values: np.ndarray, label: str, colorbar: bool, **style: Any) -> AxesImage:
    """Colours run from 0, in two hues if some values are negative. `style` goes to `imshow`."""
    look: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
    if "norm" in style:
        look["cmap"] = DIVERGING if (values < 0).any() else SEQUENTIAL
    else:
        low, high = colour_limits(values, style)
        look |= {"norm": Normalize(low, high), "cmap": colours_between(low, high)}
        values = np.nan_to_num(values, nan=np.nan, posinf=high, neginf=low)  # imshow would take inf for missing
    (rows, columns), (down, across) = values.shape, map(lines_per_cell, values.shape)
    if (note := block_note(down, across)) and "extent" not in style:
        values, label = largest_in_blocks(values, down, across), f"{label}{note}"
        look["extent"] = -0.5, across * values.shape[1] - 0.5, down * len(values) - 0.5, -0.5
    # The extents and ticks all count rows from the top, so another origin turns the axis and not the image.
    upwards = style.pop("origin", None) == "lower"
    try:
        image = ax.imshow(values, origin="upper", **look | style)
    except AttributeError as error:
        raise TypeError(
            f"neither this plot nor imshow takes that option ({error}); to set the figure's size, pass your own ax="
        ) from None
    if "extent" in look:
        ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    if upwards:
        ax.set_ylim(*sorted(ax.get_ylim()))
    ax.spines[:].set_visible(False)  # a frame would cover a thin first column, which is the sink
    ax.tick_params(length=0)
    whole_ticks(ax.xaxis, ax.yaxis)
    if colorbar:
        bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
        label_axis(ax, bar.ax.yaxis, label, font_size(ax))
        bar.ax.spines[:].set_visible(False)
        bar.ax.tick_params(which="both", length=0)
    return image
