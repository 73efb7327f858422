"""Nearest-neighbour decodability (Han et al., arXiv 2412.12276): how well given states tell their labels apart."""

from __future__ import annotations

import itertools
import numbers
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from headscope.core.arguments import integers
from headscope.core.devices import cpu_by_default
from headscope.core.result import Result, frame, leading_axes
from headscope.core.types import Integers, Labels, Numbers
from headscope.version import __version__
from headscope_kernels.linear.libraries import our_linear

if TYPE_CHECKING:
    import pandas

_DISTANCES_AT_ONCE = 2**22
_SCREEN_FROM = 200  # points; with fewer, float64 alone is as quick


@dataclass(frozen=True, eq=False)
class Decodability(Result):
    """How well states tell their labels apart. `knn_decodability` returns it.

    Attributes:
        overall: The share of the states that are classified correctly. It has the shape of the states' leading axes,
            such as [layers], or is a scalar if they have none.
        per_label: The same share among each label's states, in the order in which the labels first appear.
        chance: The share of the states that have the commonest label, which is what guessing would reach.
        info: The model, settings and versions that produced the numbers.
        stderr: The standard error of `overall`, which estimates its spread between fresh samples of points or `groups`.
            It is None in a result that was saved without it.
    """

    overall: Tensor
    per_label: dict[Hashable, Tensor]
    chance: float
    info: dict[str, Any]
    stderr: Tensor | None = field(default=None, kw_only=True)

    def to_frame(self) -> pandas.DataFrame:
        """Returns a pandas table with one row for each entry of `overall`, and a column for it and for each label."""
        return frame(leading_axes(self.overall.shape), [("overall", self.overall), *self.per_label.items()])


@cpu_by_default
def knn_decodability(
    states: Numbers, labels: Labels, *, neighbours: int = 10, groups: Integers | None = None
) -> Decodability:
    """Measures how often a state's nearest neighbours vote for its own label (Han et al., arXiv 2412.12276).

    Distances are Euclidean. A state whose label ties with others for the most votes counts as a fraction. Among equally
    distant neighbours the choice is random, with a fixed seed, so identical states score near chance in any order.

    Args:
        states: The vectors to classify, [..., points, width]. Each entry of the leading axes, such as each layer, is
            scored by itself.
        labels: One label for each point, as strings or numbers.
        neighbours: How many of the nearest other points vote. Each label needs many more points than this.
        groups: One integer for each point, such as the number of its prompt. Points of one group do not vote for each
            other. By default, each point is a group of its own.

    Returns:
        `Decodability`, whose `.overall` is the share of the points that are classified correctly.

    Example:
        >>> states = torch.tensor([[0.0], [0.1], [5.0], [5.1]])
        >>> headscope.knn_decodability(states, ["a", "a", "b", "b"], neighbours=1).overall
        tensor(1.)
    """
    points = torch.as_tensor(states).detach().cpu()
    names = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    _check(points, names, neighbours)
    counts = Counter(names)
    number_of = {name: number for number, name in enumerate(counts)}
    classes = torch.tensor([number_of[name] for name in names])
    groups = None if groups is None else integers("groups", groups).cpu()
    _check_votes(classes, groups, neighbours)
    credit, stderr = torch.empty(points.shape[:-1]), torch.empty(points.shape[:-2])
    for index in itertools.product(*map(range, stderr.shape)):
        voters = _nearest(points[index], groups, neighbours)
        votes = torch.zeros(len(names), len(counts)).scatter_add_(1, classes[voters], torch.ones(voters.shape))
        winners = votes == votes.amax(1, keepdim=True)
        credit[index] = earned = winners.gather(1, classes[:, None])[:, 0] / winners.sum(1)
        stderr[index] = _stderr(earned.double().numpy(), voters.numpy(), groups)
    per_label = {name: credit[..., classes == number].mean(-1) for name, number in number_of.items()}
    info = {"states": len(names), "neighbours": int(neighbours), "versions": {"headscope": __version__}}
    chance = max(counts.values()) / len(names)
    return Decodability(credit.mean(-1), per_label, chance, info, stderr=stderr)


def _stderr(credit: np.ndarray, voters: np.ndarray, groups: Tensor | None) -> float:
    """The standard error of the mean of `credit` [points], where `voters` [points, k] voted on each point.

    Two points tend to be right or wrong together if they share a group, or if one votes on the other. So the variance
    is that of the groups' sums, plus the covariance of those neighbours.
    """
    count, centred = len(credit), credit - credit.mean()
    sums = centred if groups is None else np.bincount(groups.unique(return_inverse=True)[1].numpy(), centred)
    variance = np.square(sums).sum() * len(sums) / (len(sums) - 1) / count**2
    own = np.arange(count)[:, None]
    pairs = np.sort(np.minimum(own, voters) * count + np.maximum(own, voters), axis=None)
    first, second = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], count)  # each once; np.unique is slower
    # Centring lowers each pair's product by the variance of the mean, so that is added back.
    covariance = 2 * (centred[first] * centred[second] + variance).sum() / (count**2 - 2 * len(first))
    return float(variance + max(covariance, 0)) ** 0.5


def _nearest(cloud: Tensor, groups: Tensor | None, count: int) -> Tensor:
    """Indices [points, count] of each point's nearest in other groups."""
    cloud = cloud.to(torch.float64, copy=True)
    cloud -= cloud.mean(0)  # residual states share a large offset, which would cancel below
    norms = torch.linalg.vector_norm(cloud, dim=1).square()
    generator, step = torch.Generator().manual_seed(0), max(1, _DISTANCES_AT_ONCE // len(cloud))
    found, doubtful = _screen(cloud, norms, groups, count, step)
    for rows in doubtful.split(step):
        squares = torch.addmm(norms, cloud.index_select(0, rows), cloud.T, alpha=-2).add_(norms[rows, None])
        least, nearest = _hide_own(squares, rows, groups).topk(count + 1, largest=False)
        edge = least[:, -2:-1]
        rounding = 1e-13 * (norms[rows, None] + edge)
        tied = (least[:, -1:] <= edge + rounding)[:, 0]  # the first point left out is as near as the last one in
        if tied.any():
            squares, edge, rounding = squares[tied], edge[tied], rounding[tied]
            order = torch.rand(squares.shape, generator=generator)  # decides only among the points on the edge
            order.masked_fill_(squares < edge - rounding, -1).masked_fill_(squares > edge + rounding, 2)
            nearest[tied, :-1] = order.topk(count, largest=False).indices
        found[rows] = nearest[:, :-1]
    return found


def _screen(cloud: Tensor, norms: Tensor, groups: Tensor | None, count: int, step: int) -> tuple[Tensor, Tensor]:
    """As `_nearest`, in float32; and the points for which rounding could have changed the choice.

    |a|^2 + |b|^2 - 2 a.b is out by less than the margins of a and b together. They count the roundings in `our_linear`,
    which sums up to 256 products at a time and then adds those sums.
    """
    found = torch.empty(len(cloud), count, dtype=torch.int64)
    if len(cloud) < _SCREEN_FROM or not 1e-20 < norms.max() < 1e30:  # or the squares might leave float32's range
        return found, torch.arange(len(cloud))
    width = cloud.shape[1]
    rounding = (min(width, 256) + width / 128 + 8) * torch.finfo(torch.float32).eps
    cloud, doubtful = cloud.float().contiguous(), []
    margins = rounding * norms + 1e-32  # a product that is too small for float32 is lost
    lowered = ((norms - margins) / 2).float()
    for rows in torch.arange(len(cloud)).split(step):
        # Half the least that the squared distance can be, but for the row's own norm.
        bounds = _hide_own(our_linear(cloud.index_select(0, rows).neg_(), cloud, lowered), rows, groups)
        least, nearest = bounds.topk(count + 1, largest=False)
        found[rows] = nearest[:, :-1]
        most = (least[:, :-1] + margins[nearest[:, :-1]]).amax(1) + margins[rows]
        doubtful.append(rows[most >= least[:, -1]])
    return found, torch.cat(doubtful)


def _hide_own(distances: Tensor, rows: Tensor, groups: Tensor | None) -> Tensor:
    """Puts each of these points infinitely far from itself, and from its group."""
    if groups is None:
        return distances.scatter_(1, rows[:, None], torch.inf)
    return distances.masked_fill_(groups[rows, None] == groups, torch.inf)


def _check_votes(classes: Tensor, groups: Tensor | None, neighbours: int) -> None:
    """Refuses a vote that many points could lose however well they stand apart."""
    if groups is not None and groups.shape != classes.shape:
        raise ValueError(f"groups must hold one integer for each of the {len(classes)} points")
    labels = classes.tolist()
    pairs = list(zip(labels, range(len(labels)) if groups is None else groups.tolist(), strict=True))
    with_label, in_group, with_both = Counter(labels), Counter(group for _, group in pairs), Counter(pairs)
    allies = sorted(with_label[pair[0]] - with_both[pair] for pair in pairs)[len(labels) // 10]  # a few may be rare
    most = min(2 * allies - 1, len(labels) - max(in_group.values()))
    if neighbours > most:
        hint = f"pass more of each, or neighbours={most} or fewer" if most > 0 else "pass more of each"
        raise ValueError(f"some labels have too few prompts for a majority among {neighbours} neighbours; {hint}")


def _check(points: Tensor, labels: list[Any], neighbours: int) -> None:
    if points.dim() < 2 or points.shape[-2] != len(labels) or not points.shape[-1]:
        raise ValueError(
            f"for {len(labels)} labels the states must be [..., {len(labels)}, width], not {list(points.shape)}"
        )
    if not isinstance(neighbours, int | numbers.Integral) or not 1 <= neighbours < len(labels):
        raise ValueError(
            f"with {len(labels)} points, neighbours must be from 1 to {len(labels) - 1}, not {neighbours!r}; "
            "pass more points or fewer neighbours"
        )
    if not all(issubclass(kind, Hashable) and not issubclass(kind, Tensor) for kind in set(map(type, labels))):
        raise TypeError("labels must be one string or integer for each point, or a 1-D tensor of them")
    if len(set(labels)) < 2:
        raise ValueError(f"every point has the label {labels[0]!r}; decodability needs at least two labels")
    if not (points.sum().isfinite() or points.isfinite().all()):  # the sum is much quicker, but may overflow
        raise ValueError("the states hold NaN or infinity; leave those points out")
