"""Attention patterns: what can be asked for, and putting the answers in the caller's layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.batches.passages import is_text
from headscope.batches.positions import chosen_columns, indexed_columns, is_mask, read_positions, refuse_zeros_and_ones
from headscope.batches.segments import read_segments
from headscope.batches.sequences import Batch, MicroBatch
from headscope.batches.types import SegmentsLike, TokenChoice
from headscope.core.arguments import as_tensor, check_fits, whole_number
from headscope.core.heads import Head, HeadLike, check_heads
from headscope.core.layers import Layers, check_layers
from headscope.core.transfers import Downloads, to_device
from headscope.core.types import Heads
from headscope.engine.calls import Call
from headscope.engine.edits import Edit
from headscope.engine.pictures import pictures_of
from headscope.engine.runner import Runner
from headscope.models.tokens import Vocabulary
from headscope.scores.pattern_maps import PatternMaps, TopKeys
from headscope.scores.segment_mass import queries_by_segment
from headscope.scores.values import Values
from headscope_kernels.attention import Groups, Pattern, PatternRequest

MAX_TOP_KEYS = 128


@dataclass(frozen=True)
class Patterns:
    """Says which attention patterns `score_heads(patterns=...)` keeps, and in what form.

    A whole pattern is [B, T, T]. Choose at most one of `pool`, `top_k`, `received` and `segments` for a smaller form.

    Args:
        heads: The heads whose patterns to keep, such as `[(5, 1), "5.5"]`; by default all of the scored layers.
        queries: The tokens whose rows of the pattern to keep, which gives [B, Q, T]; by default all. Pass an index, a
            list of indices or a slice, which count each row's tokens without padding; integers [B, 1], one index for
            each row; a boolean mask [B, T]; or text, as a string, a `Passage` or a list with one for each row.
        pool: The size of a block of tokens. It gives [B, ceil(Q / pool), ceil(T / pool)]: the attention weight summed
            over each block of keys, and averaged over each block of queries.
        top_k: The number of keys to keep for each query, at most 128. It gives `TopKeys`, whose weights and keys are
            each [B, Q, top_k], with the largest magnitude first.
        received: With True, gives [B, T]: the mean weight that each key receives from the queries that can see it.
        segments: A division of each row into S segments. It gives [B, S, S], in which [a, b] is the weight on segment
            b, averaged over the queries of segment a. Pass "sentences", "lines" or "turns"; a list of passages, or such
            a list for each row; a dict from names to choices of tokens; or each column's segment as integers [T] or
            [B, T], with -1 for none.
        weighting: "value" multiplies each weight A[i, j] by the norm of what key j would write, v[j] W_O. By default,
            the weights are kept as they are. Weighting by gradient needs `attention_patterns`.

    Example:
        >>> scores = headscope.score_heads(model, "One, two. One, two.", patterns=headscope.Patterns(["3.1"], pool=4))
        >>> scores.patterns["3.1"].shape
        torch.Size([1, 2, 2])
    """

    heads: Heads | None = None
    queries: TokenChoice | None = None
    pool: int | None = None
    top_k: int | None = None
    received: bool = False
    segments: SegmentsLike | None = None
    weighting: str | None = None


def _query_columns(queries: Any, batch: Batch, real: Tensor) -> Tensor:
    """[B, Q], with -1 where a row has fewer. Indices keep their order, and may repeat."""
    if not (is_text(queries) or (is_mask(queries) and torch.as_tensor(queries).dtype is torch.bool)):
        if not isinstance(queries, slice):
            refuse_zeros_and_ones("queries", as_tensor("queries", queries), batch.width)
        return indexed_columns("queries", queries, real)
    chosen = chosen_columns("queries", queries, batch)
    return indexed_columns("queries", slice(None), chosen)


class PatternCollector:
    """Asks each layer for the wanted patterns, and keeps only those. If no heads are named, those of `layers`."""

    def __init__(
        self,
        wanted: Patterns | Iterable[HeadLike],
        runner: Runner,
        batch: Batch,
        vocabulary: Vocabulary,
        layers: Layers,
    ) -> None:
        self._spec = spec = wanted if isinstance(wanted, Patterns) else Patterns(wanted)
        if (spec.pool is not None) + (spec.top_k is not None) + bool(spec.received) + (spec.segments is not None) > 1:
            raise ValueError("choose one of pool, top_k, received and segments")
        if spec.weighting not in (None, "value", "gradient"):
            raise ValueError(f"weighting must be 'value', 'gradient' or None, not {spec.weighting!r}")
        anatomy = runner.anatomy
        self._grid = anatomy.layers, anatomy.heads
        self._top = None if spec.top_k is None else whole_number("top_k", spec.top_k)
        if self._top and self._top > MAX_TOP_KEYS:
            raise ValueError(
                f"top_k is {spec.top_k}, and the limit is {MAX_TOP_KEYS}; ask for whole rows with queries="
            )
        chosen = sorted(set(check_layers(layers, anatomy.layers)))
        counts = runner.finding.heads  # pruning leaves some layers fewer
        every = [Head(layer, head) for layer in chosen for head in range(counts.get(layer, anatomy.heads))]
        self._heads = every if spec.heads is None else check_heads(spec.heads, anatomy.layers, anatomy.heads)
        self.layers = {head.layer for head in self._heads}
        self._cross = anatomy.stack == "cross"
        self._query_ids, self._ids = batch.laid_out(), batch.laid_out(source=self._cross)
        real, keys = self._query_ids >= 0, self._ids.shape[1]
        self._queries = torch.arange(batch.width).where(real, -1)
        if spec.queries is not None:
            self._queries = _query_columns(read_positions("queries", spec.queries, vocabulary), batch, real)
            if not (self._queries >= 0).any():
                raise ValueError(
                    f"queries={spec.queries!r} picks no token; the longest row has {int(real.sum(1).max())}"
                )
        self._pool = 1 if spec.pool is None else min(whole_number("pool", spec.pool), max(self._queries.shape[1], keys))
        if self._pool > 1 and any(s.columns[-1] - s.columns[0] >= len(s) for s in map(self._keys_of, batch.sequences)):
            raise ValueError("pool= needs sequences with no padding in their middle")

        lines = 1 if spec.received else -(-self._queries.shape[1] // self._pool)
        shape = (batch.rows, lines, self._top or -(-keys // self._pool))
        self._segments = None
        if spec.segments is not None:
            if self._cross:
                raise ValueError("segments= needs queries and keys of one text; with stack='cross', use pool=")
            self._segments = read_segments(spec.segments, batch, vocabulary)
            shape = (batch.rows, self._segments.count, self._segments.count)
            segmented = self._segments.ids.take_along_dim(self._queries.clamp(min=0), 1) >= 0
            self._queries = self._queries.where(segmented, -1)
            if not (self._queries >= 0).any():
                raise ValueError("no query stands in a segment")
        in_flight = max((sum(h.layer == layer for h in self._heads) for layer in self.layers), default=0)
        check_fits(
            f"{len(self._heads)} patterns of shape {list(shape)}",
            (len(self._heads) * batch.rows + in_flight) * shape[1] * shape[2] * (12 if spec.top_k else 4),
            "ask for fewer heads, or for a smaller form with queries=, pool=, top_k= or a few segments=",
        )
        self._shape = shape
        self._packed = len({sequence.row for sequence in batch.sequences}) < len(batch.sequences)
        self._weights: dict[int, np.ndarray] = {}  # by layer, [its heads, *shape]
        self._top_keys: dict[int, np.ndarray] = {}
        self._latest: tuple[MicroBatch, Tensor, Tensor] | None = None
        self._values = Values(runner, for_lengths=spec.weighting == "value")
        self._pictures = None if self._segments or self._pool > 1 else pictures_of(batch, anatomy)

    def edits(self) -> list[Edit]:
        """What each pass needs beside the caller's own."""
        return self._values.edits() if self._spec.weighting else []

    def _keys_of(self, queries: Any) -> Any:
        return queries.source if self._cross else queries

    def _lines(self, micro: MicroBatch) -> tuple[Tensor, Tensor]:
        """For each sequence: the output row of its first query, and the positions of its queries, [b, Q]."""
        if self._latest and self._latest[0] is micro:
            return self._latest[1:]
        columns = self._queries[micro.rows]
        positions = micro.tokens_before(columns)
        own = (columns >= 0) & (F.pad(micro.columns, (0, 1), value=-1).take_along_dim(positions.long(), 1) == columns)
        index = torch.arange(own.shape[1])
        start = own.int().argmax(1, keepdim=True) // self._pool * self._pool
        window = start + torch.arange(max(int(((index + 1) * own - start).max()), 1))
        positions = F.pad(positions.where(own, -1), (0, 1), value=-1).take_along_dim(window.clamp(max=len(index)), 1)
        self._latest = micro, start[:, 0], positions
        return self._latest[1:]

    def _heads_of(self, layer: int) -> list[Head]:
        return [head for head in self._heads if head.layer == layer]

    def request(self, layer: int, micro: MicroBatch, call: Call, d_out: Tensor | None = None) -> PatternRequest:
        """`d_out` [b, heads, t, size] is the gradient at the heads' outputs, to weight by."""
        if self._spec.weighting == "gradient" and d_out is None:
            raise ValueError("weighting='gradient' needs a backward pass; ask attention_patterns for it")
        heads = [head.head for head in self._heads_of(layer)]
        if max(heads) >= call.shape[1]:
            raise ValueError(f"unknown head {layer}.{max(heads)}: that layer has {call.shape[1]} heads")
        if layer not in self._weights:  # NumPy asks for huge pages, which are several times as fast to fill
            self._weights[layer] = np.zeros((len(heads), *self._shape), np.float32)
            self._top_keys |= {layer: np.full((len(heads), *self._shape), -1, np.int64)} if self._top else {}
        positions = self._lines(micro)[1]

        def groups(index: Tensor) -> Groups:
            count = self._segments.count if self._segments else int(index.max()) + 1
            return Groups(to_device(index.int(), call.device), count)

        lines = columns = None
        if self._spec.received:
            lines = groups(torch.zeros_like(positions))
        elif self._segments:
            index = micro.take(self._segments.ids).where(micro.attended, -1)
            lines = groups(index.take_along_dim(positions.long().clamp(min=0), 1).where(positions >= 0, -1))
            columns = groups(index)
        elif self._pool > 1:
            lines = groups((torch.arange(positions.shape[1]) // self._pool).expand_as(positions))
            columns = groups(
                (self._keys_of(micro).columns[:, :1] % self._pool + torch.arange(call.shape[3])) // self._pool
            )
        heads_there, queries = (to_device(index.int(), call.device) for index in (torch.tensor(heads), positions))
        into = self._final_place(layer, micro) if call.backend == "cpu" else None
        lengths = self._values.lengths(layer, call) if self._spec.weighting == "value" else None
        gradient = None if d_out is None else (d_out, self._values.of(layer, call))
        return PatternRequest(heads_there, queries, lines, columns, self._top, lengths, gradient=gradient, into=into)

    def _final_place(self, layer: int, micro: MicroBatch) -> Tensor | None:
        """The part of the result that this micro-batch fills, if it has the kernel's layout."""
        (starts, positions), keys = self._lines(micro), self._keys_of(micro)
        if self._top or self._pool > 1 or self._spec.received or self._packed or (micro.rows.diff() != 1).any():
            return None
        rows = torch.from_numpy(self._weights[layer]).transpose(0, 1)[int(micro.rows[0]) : int(micro.rows[-1]) + 1]
        if self._segments:
            return rows
        if starts.any() or (keys.columns.amax(1) >= keys.real.sum(1)).any():
            return None
        return rows[:, :, : positions.shape[1], : keys.ids.shape[1]]

    def add(
        self, layer: int, micro: MicroBatch, call: Call, asked: PatternRequest, pattern: Pattern, downloads: Downloads
    ) -> None:
        if pattern.weights is asked.into:
            return
        starts, positions = self._lines(micro)
        weights = pattern.weights
        if self._spec.received:
            times_chosen = positions.new_zeros(len(positions), call.shape[2] + 1)
            times_chosen.scatter_add_(1, positions.long() + 1, torch.ones_like(positions))
            weights = weights / call.query_counts(to_device(times_chosen[:, 1:], call.device))[:, None, None]
            starts = starts * 0
        keys = () if pattern.keys is None else (pattern.keys,)
        downloads.then(partial(self._lay_out, layer, micro, starts // self._pool), weights, *keys)

    def _lay_out(
        self, layer: int, micro: MicroBatch, starts: Tensor, weights: Tensor, keys: Tensor | None = None
    ) -> None:
        """Adds [b, heads, lines, columns] to the result. The sequences of a packed row share its lines."""
        for b, (sequence, start) in enumerate(zip(micro.sequences, starts.tolist(), strict=True)):
            if self._segments:
                self._weights[layer][:, sequence.row] += weights[b].numpy()
                continue
            place = slice(None), sequence.row, slice(start, start + weights.shape[2])
            into = torch.from_numpy(self._weights[layer][place])
            part, columns = weights[b, :, : into.shape[1]], self._keys_of(sequence).columns
            first, last = int(columns[0]) // self._pool, int(columns[-1]) // self._pool
            if keys is not None:
                into += part
                found, kept = keys[b, :, : into.shape[1]], torch.from_numpy(self._top_keys[layer][place])
                kept.clamp_(min=F.pad(columns, (0, 1), value=-1)[found] if last >= len(columns) else found)
            elif last - first < len(columns):
                into[..., first : last + 1] += part[..., : last + 1 - first]
            else:
                into[..., columns] += part[..., : len(columns)]

    def result(self, read_counts: Tensor | None = None) -> PatternMaps:
        """`read_counts` [B] counts the positions of each row over which a gradient's metric was summed."""
        weights_of, keys_of = (
            {
                head: torch.from_numpy(x)
                for layer in kept
                for head, x in zip(self._heads_of(layer), kept[layer], strict=True)
            }
            for kept in (self._weights, self._top_keys)
        )
        if self._spec.heads is not None and (absent := [head for head in self._heads if head not in weights_of]):
            raise ValueError(f"unknown head {absent[0]}: layer {absent[0].layer} has no attention")
        maps: dict[Head, Any] = {head: weights_of[head] for head in self._heads if head in weights_of}
        chosen = F.pad(self._queries >= 0, (0, -self._queries.shape[1] % self._pool))
        summed = chosen.unflatten(1, (-1, self._pool)).sum(2) if self._pool > 1 else torch.ones(1, 1)  # by line
        if self._segments:
            summed = queries_by_segment(self._segments, self._queries)
        summed = (summed if read_counts is None else summed * read_counts[:, None]).clamp(min=1).float()
        for weights in maps.values() if (summed > 1).any() else ():
            weights /= summed[..., None]
        kind = "segments" if self._segments else "weights"
        if self._spec.received:
            kind, maps = "received", {head: x[:, 0].masked_fill(self._ids < 0, torch.nan) for head, x in maps.items()}
        elif self._top:
            kind, maps = "top_keys", {head: TopKeys(weights, keys_of[head]) for head, weights in maps.items()}
        query_ids = self._query_ids.take_along_dim(self._queries.clamp(min=0), 1).where(self._queries >= 0, -1)
        places = self._pool, self._ids, self._queries, query_ids
        return PatternMaps(maps, kind, *places, None, self._spec.weighting, self._segments, self._grid, self._pictures)
