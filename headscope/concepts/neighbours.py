"""Nearest-neighbour decodability (Han et al., arXiv 2412.12276): how well given states tell their labels apart."""

import numbers
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from headscope.core.arguments import integers
from headscope.core.devices import cpu_by_default
from headscope.core.result import Result, frame, leading_axes
from headscope.version import __version__

if TYPE_CHECKING:
    import pandas

_DISTANCES_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Decodability(Result):
    """Shares of points that are classified rightly, shaped like the states' leading axes: [layers], or [] for none."""

    overall: Tensor
    per_label: dict[Any, Tensor]  # in the order in which the labels first appear
    chance: float  # the share of the commonest label
    info: dict[str, Any]

    def to_frame(self) -> "pandas.DataFrame":
        """One row for each place on the leading axes; a column "overall", and one per label."""
        return frame(leading_axes(self.overall.shape), [("overall", self.overall), *self.per_label.items()])


@cpu_by_default
def knn_decodability(
    states: Any, labels: Sequence[Hashable] | Tensor, *, neighbours: int = 10, groups: Any = None
) -> Decodability:
    """Classifies each of `states` [..., points, width] by a vote of its nearest other points, in Euclidean distance.

    A point whose label ties with others for the most votes counts as a fraction. Equally distant points are chosen
    among at random, with a fixed seed, so identical states score near chance whatever their order. `groups` has an
    integer for each point, such as its prompt's number: points of one group do not vote for each other.
    """
    points = torch.as_tensor(states).detach().cpu()
    names = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    _check(points, names, neighbours)
    counts = Counter(names)
    number_of = {name: number for number, name in enumerate(counts)}
    classes = torch.tensor([number_of[name] for name in names])
    groups = torch.arange(len(names)) if groups is None else integers("groups", groups).cpu()
    _check_votes(classes, groups, neighbours)
    credit = torch.empty(points.shape[:-1])
    for row, cloud in zip(credit.view(-1, len(names)), points.reshape(-1, *points.shape[-2:]), strict=True):
        votes = torch.zeros(len(names), len(counts))
        votes.scatter_add_(1, classes[_nearest(cloud, groups, neighbours)], torch.ones(len(names), neighbours))
        winners = votes == votes.amax(1, keepdim=True)
        row.copy_(winners.gather(1, classes[:, None])[:, 0] / winners.sum(1))
    per_label = {name: credit[..., classes == number].mean(-1) for name, number in number_of.items()}
    info = {"states": len(names), "neighbours": int(neighbours), "versions": {"headscope": __version__}}
    return Decodability(credit.mean(-1), per_label, max(counts.values()) / len(names), info)


def _nearest(cloud: Tensor, groups: Tensor, count: int) -> Tensor:
    """Indices [points, count] of each point's nearest in other groups."""
    cloud = cloud.double()
    cloud = cloud - cloud.mean(0)  # residual states share a large offset, which would cancel below
    norms = cloud.square().sum(1)
    generator = torch.Generator().manual_seed(0)
    found = []
    for rows in torch.arange(len(cloud)).split(max(1, _DISTANCES_AT_ONCE // len(cloud))):
        squares = norms[rows, None] + norms - 2 * cloud[rows] @ cloud.T
        squares.masked_fill_(groups[rows, None] == groups, torch.inf)
        edge = squares.topk(count, largest=False).values[:, -1:]
        rounding = 1e-13 * (norms[rows, None] + edge)
        order = torch.rand(squares.shape, generator=generator)  # decides only among the points on the edge
        order.masked_fill_(squares < edge - rounding, -1).masked_fill_(squares > edge + rounding, 2)
        found.append(order.topk(count, largest=False).indices)
    return torch.cat(found)


def _check_votes(classes: Tensor, groups: Tensor, neighbours: int) -> None:
    """Refuses a vote that many points could lose however well they stand apart."""
    if groups.shape != classes.shape:
        raise ValueError(f"groups must hold one integer for each of the {len(classes)} points")

    def sizes(*keys: Tensor) -> Tensor:  # for each point, how many share these keys with it
        _, index, counts = torch.stack(keys, 1).unique(dim=0, return_inverse=True, return_counts=True)
        return counts[index]

    allies = int((sizes(classes) - sizes(classes, groups)).sort().values[len(classes) // 10])  # a few may be rare
    most = min(2 * allies - 1, len(groups) - int(sizes(groups).max()))
    if neighbours > most:
        raise ValueError(
            f"some labels have too few prompts for a majority among {neighbours} neighbours; pass more of each"
            + f", or neighbours={most} or fewer" * (most > 0)
        )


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
    if not all(isinstance(label, Hashable) and not isinstance(label, Tensor) for label in labels):
        raise TypeError("labels must be one string or integer for each point, or a 1-D tensor of them")
    if len(set(labels)) < 2:
        raise ValueError(f"every point has the label {labels[0]!r}; decodability needs at least two labels")
    if not points.isfinite().all():
        raise ValueError("the states hold NaN or infinity; leave those points out")
