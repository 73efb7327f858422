"""Attention as a heat map over the image that the model saw."""

import operator
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Rectangle
from torch import Tensor

from headscope.core.heads import Head
from headscope.core.labels import token_labels
from headscope.engine.pictures import Picture
from headscope.plots.root_scale import root_heat_map, weight_name
from headscope.plots.style import DIVERGING, axes_or_new, set_labels
from headscope.scores.pattern_maps import PatternMaps, TopKeys
from headscope.scores.rollout import Rollout

_SIDE = 4.2  # inches
_STEPS = np.linspace(0, 1, 256)
# Both are clear at zero, so that the picture shows through where there is no attention.
_HEAT = ListedColormap(np.c_[colormaps["inferno"](0.3 + 0.65 * _STEPS)[:, :3], 0.85 * _STEPS])
_SIGNED_HEAT = ListedColormap(np.c_[DIVERGING(_STEPS)[:, :3], 0.85 * abs(2 * _STEPS - 1)])


def wants_picture(image: Any) -> bool:
    return image is not None and image is not False


def pattern_on_picture(
    patterns: PatternMaps,
    heads: list[Head],
    row: int,
    image: Any,
    query: Any,
    tokenizer: Any,
    title: str | None,
    colorbar: bool,
    ax: Axes | None,
    style: dict[str, Any],
) -> Axes:
    if patterns.pool > 1 or patterns.segments is not None:
        raise ValueError("a heat map needs each key's own weight; leave out pool= and segments=")
    picture, name = _picture(patterns, row, image), weight_name("weight", patterns.weighting)
    who = f"head {heads[0]}" if len(heads) == 1 else f"mean of {len(heads)} heads"
    if patterns.kind == "received":
        if query is not None:
            raise ValueError("received attention is a mean over the queries, so query= has nothing to choose")
        weights = torch.stack([patterns[head][row] for head in heads]).mean(0).nan_to_num()
        return _draw(
            picture, weights, [], f"mean {name} received", who if title is None else title, colorbar, ax, style
        )
    lines = _lines(patterns, row, picture, query)
    weights = torch.stack([_mean_row(patterns[head], row, lines, patterns.ids.shape[1]) for head in heads]).mean(0)
    columns = patterns.queries[row, lines].tolist()
    if len(lines) > 1:
        who += f", mean of {len(lines)} queries"
    else:
        word = f" ({token_labels(patterns.query_ids[row, lines], tokenizer)[0]})" if tokenizer else ""
        who += f", query {columns[0]}{word}"
    marked = [] if patterns.info.get("stack") == "cross" else columns
    return _draw(picture, weights, marked, name, who if title is None else title, colorbar, ax, style)


def rollout_on_picture(
    result: Rollout, row: int, image: Any, title: str, ax: Axes | None, style: dict[str, Any]
) -> Axes:
    picture, starts = _picture(result, row, image), result.at[row].nonzero()[:, 0].tolist()
    return _draw(picture, result["rollout"][row], starts, "rollout", title, style.pop("colorbar", True), ax, style)


def _picture(result: PatternMaps | Rollout, row: int, image: Any) -> Picture:
    if not isinstance(image, int | np.integer):
        raise TypeError(
            f"image= takes True, or the number of one of the row's images, not a {type(image).__name__}; the result "
            "holds each image as the processor cropped it"
        )
    pictures = result.pictures[row] if result.pictures else []
    if pictures is None:
        raise ValueError(
            f"there is no heat map for {result.info.get('model')}: its image tokens could not be verified to lie on a "
            "grid over the image; leave image= out to draw them in a line"
        )
    if not pictures:
        raise ValueError(f"the keys of row {row} hold no image")
    if image is True and len(pictures) > 1:
        raise ValueError(f"row {row} has {len(pictures)} images or tiles; choose one, from image=0 on")
    if not -len(pictures) <= (index := 0 if image is True else int(image)) < len(pictures):
        raise ValueError(f"image is {image}, but row {row} has images 0 to {len(pictures) - 1}")
    return pictures[index]


def _lines(patterns: PatternMaps, row: int, picture: Picture, query: Any) -> Tensor:
    """The rows of the pattern whose mean is drawn."""
    columns, grid = patterns.queries[row], picture.grids[0]
    kept, cross = (columns >= 0).nonzero()[:, 0], patterns.info.get("stack") == "cross"
    if query is None:
        if len(kept) < (patterns.ids[row] >= 0).sum() or cross:  # they were chosen
            return kept
        if "queries" not in patterns.info.get("without_ids", ()):
            return kept[-1:]
        return kept[:1] if grid[0, 0] > 0 else kept
    if isinstance(query, tuple):
        if cross or len(query) != 2 or not all(0 <= n < size for n, size in zip(query, grid.shape, strict=True)):
            known = "no query is a patch" if cross else f"the grid has {grid.shape[0]} x {grid.shape[1]} patches"
            raise ValueError(f"query is {query}, but {known}")
        query = grid[query]
    elif -len(kept) <= operator.index(query) < 0:
        return kept[query][None]
    if not len(found := kept[columns[kept] == query]):
        raise ValueError(
            f"column {int(query)} is not among the {len(kept)} queries that were kept, from {int(columns[kept].min())} "
            f"to {int(columns.max())}; ask attention_patterns for it with queries="
        )
    return found[:1]


def _mean_row(values: Tensor | TopKeys, row: int, lines: Tensor, keys: int) -> Tensor:
    if not isinstance(values, TopKeys):
        return values[row, lines].mean(0)
    places, weights = values.keys[row, lines].clamp(min=0).flatten(), values.weights[row, lines].flatten()
    return weights.new_zeros(keys).index_add_(0, places, weights) / len(lines)


def _spread(weights: Tensor, shape: torch.Size) -> Tensor:
    """Onto a grid that is a whole number of times as fine, with the same total."""
    down, across = (fine // coarse for fine, coarse in zip(shape, weights.shape, strict=True))
    return weights.repeat_interleave(down, 0).repeat_interleave(across, 1) / (down * across)


def _draw(
    picture: Picture,
    weights: Tensor,
    queries: list[int],
    label: str,
    title: str,
    colorbar: bool,
    ax: Axes | None,
    style: dict[str, Any],
) -> Axes:
    """`weights` has one for each column of the batch. A single query that is a patch gets a frame."""
    grid, (height, width) = picture.grids[0], picture.pixels.shape
    cells = torch.stack([_spread(weights[each], grid.shape) for each in picture.grids]).sum(0)
    ax = axes_or_new(
        ax, (_SIDE * max(min(width / height, 1.6), 0.5) + 1.2, _SIDE * max(min(height / width, 1), 0.6) + 0.5)
    )
    look: dict[str, Any] = {"extent": (0, width, height, 0), "aspect": "equal"}
    # Dimmed, so that colour stands out.
    ax.imshow(picture.pixels.numpy(), cmap="gray", vmin=-20, vmax=300, origin="upper", **look)
    look["cmap"] = _SIGNED_HEAT if cells.min() < 0 else _HEAT
    if 0 < cells.max() / 20 < cells.min() and not style.keys() & {"vmin", "vmax"}:
        look["norm"] = Normalize()  # on a square-root scale from 0, an even map would hide the picture
    root_heat_map(ax, cells.numpy(), label, None, colorbar, look | style)
    size = width / grid.shape[1], height / grid.shape[0]
    for y, x in (grid == queries[0]).nonzero().tolist() if len(queries) == 1 else ():
        ax.add_patch(Rectangle((x * size[0], y * size[1]), *size, fill=False, edgecolor="cyan", linewidth=1.5))
    ax.set(xticks=[], yticks=[])
    total = float(weights.sum())
    set_labels(
        ax, f"{float(cells.sum()) / total:.0%} falls on this image" if weights.min() >= 0 < total else "", "", title
    )
    return ax
