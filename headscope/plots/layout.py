"""Where a circuit's nodes and edges go. Lengths are in points, and y runs up from the embedding to the logits.

Nodes stand in rows. Each moves along its row to where its edges, taken as straight, cross least. Then each edge takes,
from a family of curves, the gentlest one that misses the nodes in between.
"""

from dataclasses import dataclass

import numpy as np

from headscope.circuits.graph import PARTS, Graph

BOX = (30, 13)  # a node's width and height
PITCH = (44, 24)  # the least distance between the centres of two nodes, across and up
OTHER = len(PARTS)  # the kind of an edge into an MLP or the logits; the others are indices into PARTS

_STEPS = 3  # places for a node in each pitch
_MOST_ORDERING = 300  # the strongest edges decide where the nodes go
_MOST_ROUTED = 1000  # weaker edges go the direct way
_SWEEPS = 3
_THROUGH, _SLOPE = 2.5, 0.3  # what these cost, beside a crossing with the strongest edge
_BENDS = 0.7 * np.linspace(-1, 1, 29) * abs(np.linspace(-1, 1, 29)) ** 0.5  # of a control point, as shares of a length
_CLEARANCE = 3
_TUCK = 1.5  # an edge ends this far under a node, which hides its square end


@dataclass(frozen=True)
class Rows:
    """The nodes that some edges join, in the model's order. The embedding and the logits are always there."""

    names: list[str]
    row: np.ndarray  # [nodes]
    source: np.ndarray  # [edges]: a node
    target: np.ndarray
    kind: np.ndarray

    @property
    def count(self) -> int:
        return int(self.row[-1]) + 1

    @property
    def widest(self) -> int:
        return int(np.bincount(self.row).max())


def in_rows(graph: Graph, writers: np.ndarray, readers: np.ndarray) -> Rows:
    """A row for each layer that has a node. Its MLP stands in the next row if one of its heads feeds it."""
    owners, logits = graph.owners.numpy()[readers], len(graph.writers)
    nodes, places = np.unique(np.concatenate([writers, owners, [0, logits]]), return_inverse=True)
    source, target = places[:-2].reshape(2, -1)
    layer = graph.layer_of.numpy()[nodes]
    level, within = 3 * layer, layer[source] == layer[target]
    for _ in range(2):  # a layer has up to three stages
        np.maximum.at(level, target[within], level[source[within]] + 1)
    kind = np.array([PARTS.index(name[-1]) if "." in name else OTHER for name in graph.readers])[readers]
    names = [graph.writers[node] for node in nodes[:-1]]
    return Rows([*names, "logits"], np.unique(level, return_inverse=True)[1], source, target, kind)


def _barycentres(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """[nodes] in (0, 1): each row spread evenly, in the order of the mean place of each node's neighbours."""
    ends, others = np.concatenate([rows.source, rows.target]), np.concatenate([rows.target, rows.source])
    pull, x = np.tile(weights, 2), np.random.default_rng(0).random(len(rows.names))
    total = np.bincount(ends, pull, len(x)) + 1e-9
    for row in [*range(rows.count), *reversed(range(rows.count))]:
        members = rows.row == row
        keys = (np.bincount(ends, pull * x[others], len(x)) / total)[members]
        x[members] = (keys.argsort(kind="stable").argsort() + 0.5) / len(keys)
    return x


def _passing(x: np.ndarray, y: np.ndarray, pairs: np.ndarray, at: np.ndarray) -> np.ndarray:
    """[..., edges, len(at)]: how nearly each straight edge runs through each of these nodes, from 0 to 1."""
    low, high = pairs
    share = (y[at] - y[low, None]) / (y[high] - y[low])[:, None]
    offset = x[..., low, None] * (1 - share) + x[..., high, None] * share - x[..., None, at]
    return np.maximum(1 - abs(offset) / PITCH[0], 0) * ((share > 0) & (share < 1))


def _clutter(x: np.ndarray, y: np.ndarray, pairs: np.ndarray, weights: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """[choices]: crossings, nodes run through and slopes, as far as they depend on `moving`. x is [choices, nodes]."""
    own = np.isin(pairs, moving).any(0)
    (a, b), (c, d) = pairs[:, own, None], pairs[:, None]

    def side(start: np.ndarray, end: np.ndarray, point: np.ndarray) -> np.ndarray:
        return (x[:, end] - x[:, start]) * (y[point] - y[start]) - (y[end] - y[start]) * (x[:, point] - x[:, start])

    crossing = (side(a, b, c) * side(a, b, d) < 0) & (side(c, d, a) * side(c, d, b) < 0)
    through = _passing(x, y, pairs[:, own], np.unique(pairs)).sum(-1)
    slope = (np.square((x[:, a] - x[:, b]) / PITCH[0]) / (y[b] - y[a]))[..., 0]
    mine = crossing @ np.where(own, weights / 2, weights) + _THROUGH * through + _SLOPE * slope
    return mine @ weights[own] + _THROUGH * _passing(x, y, pairs[:, ~own], moving).sum(-1) @ weights[~own]


def _untangled(x: np.ndarray, y: np.ndarray, pairs: np.ndarray, weights: np.ndarray, width: float) -> np.ndarray:
    """Each node but the logits in turn swaps with a neighbour in its row, and moves to a free place, if that helps."""
    places = np.linspace(PITCH[0] / 2, width - PITCH[0] / 2, min(int(_STEPS * width / PITCH[0]), 30), dtype=np.float32)
    for node in np.tile(np.setdiff1d(pairs, [len(x) - 1]), _SWEEPS):
        mates = np.flatnonzero(y == y[node])
        near = mates[abs(x[mates] - x[node]).argsort()[:4]]  # itself first
        if len(near) > 1:
            trials = np.tile(x, (len(near), 1))
            trials[range(len(near)), near], trials[:, node] = x[node], x[near]
            x = trials[_clutter(trials, y, pairs, weights, near).argmin()]
        free = places[(abs(places[:, None] - x[mates[mates != node]]) >= PITCH[0]).all(1)]
        trials = np.tile(x, (len(free) + 1, 1))
        trials[1:, node] = free
        x = trials[_clutter(trials, y, pairs, weights, near[:1]).argmin()]
    return x


def place_nodes(rows: Rows, strength: np.ndarray, width: float) -> np.ndarray:
    """x [nodes], between 0 and `width`, which must hold the widest row. The strongest edges come first."""
    weights, y = 0.08 + strength, rows.row.astype(np.float32)
    pairs, merged = np.unique(np.stack([rows.source, rows.target])[:, :_MOST_ORDERING], axis=1, return_inverse=True)
    summed = np.bincount(merged.ravel(), weights[:_MOST_ORDERING]).astype(np.float32)
    x = _untangled((width * _barycentres(rows, weights)).astype(np.float32), y, pairs, summed, width)
    stretch = np.clip((width - 1.6 * PITCH[0]) / max(np.ptp(x), 1), 1, 1.5)  # into any room that is left
    return width / 2 + stretch * (x - (x.min() + x.max()) / 2)


def _bezier(t: np.ndarray) -> np.ndarray:
    """[4, len(t)]: the weights of a cubic's control points."""
    return np.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])


def route_edges(rows: Rows, x: np.ndarray, y: np.ndarray, width: float) -> np.ndarray:
    """[edges, 4, 2]: a cubic Bezier curve from the top of each writer to the bottom of its reader.

    `y` is the height of each row. An edge enters a head on the left for q, in the middle for k, on the right for v.
    """
    lean = np.tanh((x[rows.target] - x[rows.source]) / (3 * PITCH[0]))
    port = np.where(rows.kind == OTHER, -lean, rows.kind - 1) * 0.3 * BOX[0]
    port[rows.target == len(x) - 1] *= 2  # the logits' box is wider
    start, end = x[rows.source] + 0.2 * BOX[0] * lean + port / 3, x[rows.target] + port
    low, high = rows.row[rows.source], rows.row[rows.target]
    bottom, top = y[low] + BOX[1] / 2 - _TUCK, y[high] - BOX[1] / 2 + _TUCK
    across = start[:, None] + (end - start)[:, None] * np.array([0, 0.15, 0.85, 1])
    up = bottom[:, None] + (top - bottom)[:, None] * np.linspace(0, 1, 4)  # evenly, so that height is linear in t

    # blocked[row, n] - blocked[row, m] counts the points from m to n of that row that lie in a node or off the page.
    points = np.arange(-1, int(width) + 2)
    blocked = np.zeros((rows.count, len(points)))
    np.add.at(blocked, rows.row, abs(points - x[:, None]) < BOX[0] / 2 + _CLEARANCE)
    blocked[:, [0, -1]] = 1e3
    blocked = np.pad(blocked.cumsum(1), ((0, 0), (1, 0)))
    bends = np.pad(np.stack(np.meshgrid(_BENDS, _BENDS), -1).reshape(-1, 2), ((0, 0), (1, 1)))
    effort = 1.5 * np.hypot(*bends[:, 1:3].T) + 0.7 * abs(bends[:, 1] - bends[:, 2])  # an S is worse than an arc
    for edge in np.flatnonzero((high - low)[:_MOST_ROUTED] > 1):
        between = np.arange(low[edge] + 1, high[edge])
        span = top[edge] - bottom[edge]
        trials = across[edge] + bends * min(span + 2 * PITCH[0], width)
        sides = [trials @ _bezier((y[between] + half - bottom[edge]) / span) for half in (-BOX[1] / 2, BOX[1] / 2)]
        left, right = (np.clip(side + 1, 0, len(points) - 1).astype(int) for side in np.sort(sides, 0))
        hits = blocked[between, right + 1] - blocked[between, left]
        across[edge] = trials[((hits > 0).sum(1) + hits.sum(1) / BOX[0] + effort).argmin()]
    return np.stack([across, up], -1)
