"""Effects of edges, and circuits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from headscope.circuits.graph import Graph
from headscope.circuits.mib import read_mib, write_mib
from headscope.core.arguments import whole_number
from headscope.core.estimates import effects_table
from headscope.core.files import PathLike
from headscope.core.head_values import UnknownScore
from headscope.core.heads import Head, as_head
from headscope.core.result import Result, frame
from headscope.core.text import printable

if TYPE_CHECKING:
    import pandas

_SHOWN = 10


class _ByEdge(Mapping[str, Tensor]):
    """Values [..., edges]: all of them as "effect", or one edge's by its name."""

    def __init__(self, values: Mapping[str, Tensor], graph: Graph, edges: Tensor) -> None:
        self._values, self._graph, self._edges = values, graph, edges

    def __getitem__(self, name: str) -> Tensor:
        if not self._values:
            raise UnknownScore("each prompt's effects were not kept: they were too many for memory, or not in the file")
        return self._values["effect"][..., slice(None) if name == "effect" else _slot(self._graph, self._edges, name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _slot(graph: Graph, edges: Tensor, name: str) -> int:
    try:
        edge = graph.edge(name)
    except ValueError as error:
        raise UnknownScore(str(error)) from None
    slots = [edge] if edge < len(edges) and edges[edge] == edge else (edges == edge).nonzero()[:, 0].tolist()
    if not slots:
        raise UnknownScore(f"the edge {name} is not among these {len(edges):,}")
    return slots[0]


class _Edges(Mapping[str, float]):
    """Some edges of a graph, by name, each with its effect."""

    __eq__, __hash__ = object.__eq__, object.__hash__
    _holds: ClassVar[tuple[type, ...]] = (Graph,)
    graph: Graph
    edges: Tensor  # their numbers in the graph
    effect: Tensor

    def __getitem__(self, name: str) -> Any:
        return self.effect if name == "effect" else self.effect[_slot(self.graph, self.edges, name)].item()

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.names(self.edges))

    def __len__(self) -> int:
        return len(self.edges)

    def _frame(self, **columns: Tensor) -> pandas.DataFrame:
        writers, readers = map(Tensor.tolist, self.graph.ends(self.edges))
        return frame({"edge": self}, [("effect", self.effect), *columns.items()]).assign(
            writer=[self.graph.writers[n] for n in writers], reader=[self.graph.readers[n] for n in readers]
        )


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(_Edges, Result):
    """A set of edges, with the most important first. `find_circuit` and `EdgeEffects.top` return it.

    It is a read-only mapping from edges' names to their effects, so `len(circuit)` counts the edges, iterating gives
    their names, and `circuit["5.5->8.6.v"]` is one effect.

    Attributes:
        graph: The model's graph, which numbers and names all its edges.
        edges: The numbers of the circuit's edges in `graph`, [edges].
        effect: The effect by which each edge was chosen, [edges]: the mean metric with that edge patched, minus that
            with it intact.
        info: The model, settings and versions that produced the numbers.
    """

    graph: Graph
    edges: Tensor
    effect: Tensor
    info: dict[str, Any]

    @property
    def nodes(self) -> list[str]:
        """The names of the nodes that the edges join, such as "5.5", "m0" and "logits", in the model's order."""
        writers, readers = self.graph.ends(self.edges)
        names = [*self.graph.writers, "logits"]
        return [names[node] for node in torch.cat([writers, self.graph.owners[readers]]).unique().tolist()]

    @property
    def heads(self) -> list[Head]:
        """The attention heads among the circuit's nodes."""
        return [as_head(node) for node in self.nodes if "." in node]

    def to_frame(self) -> pandas.DataFrame:
        """Returns a pandas table with one row for each edge, and the columns "effect", "writer" and "reader"."""
        return self._frame()

    def to_mib(self, path: PathLike) -> None:
        """Writes every node of the model and this circuit's edges in the JSON format of the MIB benchmark and EAP-IG.

        MIB's scores are positive for edges that help the task. So a score is minus the effect, or the effect itself for
        the metrics "loss" and "kl". An effect that is NaN is written as 0.

        Args:
            path: The JSON file to write. A file that `to_mib` wrote earlier is replaced once the new one is complete.
                Any other file there is refused.
        """
        write_mib(path, self.graph, self.edges, self.effect, self.info, in_graph=True)

    @classmethod
    def from_mib(cls, path: PathLike) -> Circuit:
        """Reads the edges that are marked "in_graph" in a file of the MIB benchmark, the EAP-IG library or `to_mib`.

        Args:
            path: The JSON file to read.

        Returns:
            The circuit. Each effect is minus the file's score, or NaN if the edge has none. A file from `to_mib` gives
            its effects back.
        """
        graph, edges, effect, kept, info = read_mib(path)
        if not kept.any() and effect.nan_to_num(0).any():
            raise ValueError(
                f"{printable(path)} has scores but puts no edge in the graph; choose some with "
                "EdgeEffects.from_mib(path).top(count)"
            )
        return cls(graph, edges[kept], effect[kept], info)

    def __repr__(self) -> str:
        title = f"{self.info['model']}: a circuit of {len(self):,} edges and {len(self.nodes)} nodes"
        rows = zip(self.graph.names(self.edges[:_SHOWN]), self.effect, [torch.nan] * _SHOWN, strict=False)
        return effects_table(f"{title} ({self.info['method']})", rows) + printable(
            f"\n  heads: {' '.join(map(repr, self.heads)) or 'none'}"
        )


class EdgeEffects(_Edges, Result):
    """How a metric changes when each edge is patched. `attribute_edges` and `patch_edges` return it.

    It is a read-only mapping from edges' names to their effects, so `len(edges)` counts them, iterating gives their
    names, and `edges["5.5->8.6.v"]` is one effect.

    Attributes:
        graph: The model's graph, which numbers and names all its edges.
        edges: The numbers of the measured edges in `graph`, [edges].
        effect: The mean metric with each edge patched minus `clean`, [edges], in the order of the names.
        stderr: The standard errors over the prompts. `["effect"]` gives all of them, [edges], and an edge's name gives
            its own.
        per_example: The effects on each row's own mean metric. `["effect"]` gives all of them, [B, edges], and an
            edge's name gives its own, [B]. It is empty if it would take too much memory.
        clean: The mean metric of the clean run.
        info: The model, settings and versions that produced the numbers.
    """

    info: dict[str, Any]

    def __init__(
        self,
        graph: Graph,
        edges: Tensor,
        effect: Tensor,
        stderr: Mapping[str, Tensor],
        per_example: Mapping[str, Tensor],
        clean: float,
        info: dict[str, Any],
    ) -> None:
        self.graph, self.edges, self.effect, self.clean, self.info = graph, edges, effect, clean, info
        self.stderr, self.per_example = _ByEdge(stderr, graph, edges), _ByEdge(per_example, graph, edges)

    def _contents(self) -> dict[str, Any]:
        return vars(self) | {"stderr": dict(self.stderr), "per_example": dict(self.per_example)}

    def largest(self, count: int = 5, *, absolute: bool = True) -> Tensor:
        """Returns the indices into `effect` of the largest effects, largest first.

        Args:
            count: The most indices to return.
            absolute: Whether to rank by absolute value. With False, the edges whose patching lowers the metric most
                come first.
        """
        keys = -self.effect.abs() if absolute else self.effect
        if not 0 < (count := whole_number("count", count, 0)) < len(keys):
            return keys.argsort(stable=True)[:count]
        # Only those up to the last one's value are sorted; among equals the earlier edge leads.
        leading = (~(keys > keys.topk(count, largest=False).values[-1])).nonzero()[:, 0]
        return leading[keys[leading].argsort(stable=True)[:count]]

    def top(self, count: int, *, absolute: bool = True) -> Circuit:
        """Makes a circuit of the edges with the largest effects.

        Args:
            count: The number of edges to start from. Only those that lie on a path from the embedding to the logits are
                kept, so the circuit may have fewer.
            absolute: Whether to rank by absolute value. With False, the edges whose patching lowers the metric most
                come first.

        Returns:
            The `Circuit`.
        """
        slots = self.largest(count, absolute=absolute)
        slots = slots[self.graph.connected(self.edges[slots])]
        method = f"top {min(count, len(self)):,} by {self.info['method']}"
        return Circuit(self.graph, self.edges[slots], self.effect[slots], self.info | {"method": method})

    def to_frame(self) -> pandas.DataFrame:
        """Returns a pandas table with one row for each edge: its "effect", "stderr", "writer" and "reader"."""
        return self._frame(stderr=self.stderr["effect"])

    def to_mib(self, path: PathLike) -> None:
        """Writes each edge's importance score in the JSON format of the MIB benchmark, with no edge marked as chosen.

        MIB's scores are positive for edges that help the task. So a score is minus the effect, or the effect itself for
        the metrics "loss" and "kl". An effect that is NaN is written as 0.

        Args:
            path: The JSON file to write. A file that `to_mib` wrote earlier is replaced once the new one is complete.
                Any other file there is refused.
        """
        write_mib(path, self.graph, self.edges, self.effect, self.info, in_graph=False)

    @classmethod
    def from_mib(cls, path: PathLike) -> EdgeEffects:
        """Reads the effects of all the edges in a file of the MIB benchmark, the EAP-IG library or `to_mib`.

        Args:
            path: The JSON file to read.

        Returns:
            The effects, with NaN for `clean` and `stderr`. Each effect is minus the file's score, or NaN if the edge
            has none. A file from `to_mib` gives its effects back.
        """
        graph, edges, effect, _, info = read_mib(path)
        edges, order = edges.sort()
        return cls(graph, edges, effect[order], {"effect": torch.full_like(effect, torch.nan)}, {}, torch.nan, info)

    def __repr__(self) -> str:
        info, slots = self.info, self.largest(_SHOWN)
        title = f"{info['model']}: change in {info['metric']} from {self.clean:.4f} for each of {len(self):,} edges"
        rows = zip(self.graph.names(self.edges[slots]), self.effect[slots], self.stderr["effect"][slots], strict=True)
        return effects_table(f"{title} ({info['method']})", rows)
