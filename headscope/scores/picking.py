"""The best queries of one pass. They are chosen on the model's device, so that only a few come to the host."""

from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.batches.sequences import MicroBatch
from headscope.core.transfers import Downloads, to_device
from headscope.engine.logit_path import Written
from headscope.models.structure import Anatomy
from headscope.scores.definitions import definition
from headscope.scores.places import (
    BEFORE,
    CONTEXT,
    ENOUGH_KEYS,
    FEW_KEYS,
    NO_ID,
    OUTSIDE,
    RESTING,
    Places,
    choose,
    priority,
)
from headscope_kernels.attention import Measured, Request

_CANDIDATES = 2  # times k: the best of each sequence, among which repeats are looked for
_SLOTS_AT_ONCE = 2**14
_INFLATED_BY_A_SINK = ("max_weight", "max_logit", "distance")  # statistics


def with_strongest_keys(request: Request) -> Request:
    return replace(request, argmax=True, max_weight=True)


class _Picked(NamedTuple):
    """[scores, heads, k] each."""

    queries: Tensor  # among the pass's b * t
    values: Tensor
    flaws: Tensor
    keys: Tensor
    weights: Tensor


class Picker:
    """For the queries of `micro` from position `first` on. `keys` is `micro` too, except in cross-attention."""

    def __init__(
        self, places: Places, names: list[str], anatomy: Anatomy, micro: MicroBatch, keys: MicroBatch, first: int = 0
    ) -> None:
        self._places, self._micro, self._keys, self._first = places, micro, keys, first
        self._inflated = [bool(d and d.statistic in _INFLATED_BY_A_SINK) for d in map(definition, names)]
        self._ids = [_known_ids(side, anatomy) for side in (micro, keys)]
        self._uploads: dict[torch.device, list[Tensor]] = {}
        self._picked: dict[int, _Picked] = {}  # by layer, as are the next
        self._outputs: dict[int, Tensor] = {}
        self._unpicked: dict[int, Tensor] = {}

    def pick(self, layer: int, values: Tensor, counts: Tensor, measured: Measured, causal: bool) -> None:
        """From values [scores, b, heads, t], of which those with `counts` [scores, b, 1, t] count."""
        assert measured.argmax is not None
        k, (_, batch, heads, length), device = self._places.values.shape[3], values.shape, values.device
        query_ids, key_ids, few, inflated = self._on(device, causal)
        values = values.where(counts, -torch.inf).transpose(1, 2)
        keys, weights = (x.transpose(0, 1) for x in (measured.argmax, measured.table[measured.layout["max_weight"]]))
        flaws = few * FEW_KEYS + ((keys == 0) & inflated) * RESTING  # [scores, heads, b, t]

        candidates = priority(values, flaws).topk(min(_CANDIDATES * k, length)).indices
        queries = (candidates + length * torch.arange(batch, device=device)[:, None]).flatten(2)

        def at(x: Tensor, queries: Tensor) -> Tensor:
            return x.flatten(-2).expand(len(queries), heads, -1).gather(2, queries)

        sequences = queries // length
        tokens = torch.stack([at(query_ids, queries), key_ids[sequences, at(keys, queries).long()]], 3)
        best, flaws = choose(k, at(values, queries), at(flaws, queries), sequences, tokens)
        queries = queries.gather(2, best)
        self._picked[layer] = _Picked(queries, at(values, queries), flaws, at(keys, queries), at(weights, queries))
        if layer in self._unpicked:
            self.keep_outputs(layer, self._unpicked.pop(layer))

    def _on(self, device: torch.device, causal: bool) -> list[Tensor]:
        if device not in self._uploads:
            real = self._keys.attended
            seen = real.cumsum(1)[:, self._first :] if causal else real.sum(1, keepdim=True)
            inflated = torch.tensor(self._inflated)[:, None, None, None]
            parts = self._ids[0][:, self._first :], self._ids[1], seen < ENOUGH_KEYS, inflated
            self._uploads[device] = [to_device(part, device) for part in parts]
        return self._uploads[device]

    def keep_outputs(self, layer: int, z: Tensor) -> None:
        """Of z [b, t, heads, size], those of the picked queries. A score that needs all layers picks them later."""
        if layer not in self._picked:
            self._unpicked[layer] = z
            return
        heads = torch.arange(z.shape[2], device=z.device)[:, None]
        self._outputs[layer] = z.flatten(0, 1)[self._picked[layer].queries.to(z.device), heads]

    def finish(self, downloads: Downloads, written: Written | None = None) -> None:
        """Adds them to the places. `written` has the scales for the outputs, if those were kept."""
        parts: dict[int, list[Tensor]] = {layer: list(picked) for layer, picked in self._picked.items()}
        if written:
            for layer, outputs in self._outputs.items():
                scales = written.scale(layer).flatten().to(outputs.device)
                parts[layer].append(outputs.float() * scales[parts[layer][0].to(outputs.device), None].float())
        # Alike layers are added together, since a few large steps cost less than many small ones.
        for _, alike in groupby(parts, lambda layer: [(x.shape, x.device) for x in parts[layer]]):
            layers = list(alike)
            step = max(_SLOTS_AT_ONCE // parts[layers[0]][0].numel(), 1)
            for some in (layers[first : first + step] for first in range(0, len(layers), step)):
                stacked = (torch.stack(same, 1) for same in zip(*(parts[layer] for layer in some), strict=True))
                downloads.then(partial(self._add, some), *stacked)

    def _add(self, layers: list[int], *tensors: Tensor) -> None:
        """Here they are [scores, layers, heads, k]."""
        picked = _Picked(*tensors[:5])
        micro, length, keys = self._micro, self._micro.ids.shape[1] - self._first, picked.keys.long()
        sequences, queries = picked.queries // length, picked.queries % length + self._first
        new = Places.empty(picked.values.shape)
        new.values, new.flaws, new.weights = picked.values, picked.flaws, picked.weights
        new.rows, new.starts = micro.rows[sequences], micro.columns[sequences, 0]
        new.columns = micro.columns[sequences, queries]
        new.key_columns = self._keys.columns[sequences, keys].where(keys >= 0, -1)
        new.positions = torch.stack([queries, keys], -1).int()
        around = [_windows(ids)[sequences, at] for ids, at in zip(self._ids, (queries, keys), strict=True)]
        new.contexts = torch.stack(around, -2)
        if tensors[5:]:
            new.outputs = tensors[5]
        self._places.add(layers, new)


def _known_ids(micro: MicroBatch, anatomy: Anatomy) -> Tensor:
    ids = anatomy.text_only(micro.ids) if micro.sequences[0].has_ids else torch.full_like(micro.ids, NO_ID)
    return ids.where(micro.real, OUTSIDE).int()


def _windows(ids: Tensor) -> Tensor:
    """[b, t, CONTEXT]."""
    return F.pad(ids, (BEFORE, CONTEXT - BEFORE - 1), value=OUTSIDE).unfold(1, CONTEXT, 1)
