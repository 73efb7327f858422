"""The square-root scale of attention weights, on which small ones show beside a sink. It keeps their sign."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import FuncNorm, PowerNorm

from headscope.plots.heat_map import colour_limits, colours_between, heat_map
from headscope.plots.ticks import chosen_ticks

ROOT_SCALE = (lambda x: np.sign(x) * np.abs(x) ** 0.5, lambda x: x * np.abs(x))


def weight_name(noun: str, weighting: str | None) -> str:
    return {None: noun, "value": "value-weighted attention", "gradient": "gradient x attention"}[weighting]


def _root_ticks(low: float, high: float) -> list[float]:
    """Round numbers from `low` to `high`, which enclose 0. No two are closer than a sixth of the axis."""
    reach, gap = max(high, -low), 0.16 * (abs(low) ** 0.5 + high**0.5)
    unit, sizes = 10.0 ** np.ceil(np.log10(reach)), list[float]()
    for size in (unit * step / 10.0**power for power in range(4) for step in (1, 0.5, 0.25)):
        if size <= reach and size**0.5 >= gap and not (sizes and sizes[-1] ** 0.5 - size**0.5 < gap):
            sizes.append(size)
    return sorted({0.0, *(x for size in sizes for x in (size, -size) if low <= x <= high)})


def set_root_ticks(axis: Any, low: float, high: float) -> None:
    """Where not all have room, 0 and the largest are kept."""
    ticks = np.array(_root_ticks(low, high))
    chosen_ticks(axis, ticks, np.where(ticks, abs(ticks), np.inf))


def root_heat_map(
    ax: Axes, values: np.ndarray, label: str, top: float | None, colorbar: bool, style: dict[str, Any]
) -> None:
    """Colours run from 0 to `top`; by default to the largest magnitude, in two hues if some values are negative."""
    if "norm" in style:
        heat_map(ax, values, label, colorbar, **style)
        return
    low, high = colour_limits(values, style, top)
    norm = FuncNorm(ROOT_SCALE, low, high) if low < 0 else PowerNorm(0.5, low, high)
    look = {"norm": norm, "cmap": colours_between(*ROOT_SCALE[0](np.array([low, high])))}
    image = heat_map(ax, values, label, colorbar, **look | style)
    if image.colorbar and low <= 0 < high:
        set_root_ticks(image.colorbar.ax.yaxis, low, high)
