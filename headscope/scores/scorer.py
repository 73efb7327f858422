"""Scoring one micro-batch after another: a request to each layer's kernel, and its answer into the totals."""

import dataclasses
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from headscope.batches.sequences import MicroBatch
from headscope.core.arguments import Offset
from headscope.core.transfers import Downloads, to_device
from headscope.engine.calls import Call
from headscope.engine.edits import Edit
from headscope.engine.logit_path import Written
from headscope.engine.runner import Runner
from headscope.scores.alignment import alignment, for_later
from headscope.scores.media import image_tokens, patch_places
from headscope.scores.patterns import PatternCollector
from headscope.scores.picking import Picker, with_strongest_keys
from headscope.scores.places import Places
from headscope.scores.plan import ScorePlan
from headscope.scores.promotion import DirectPath
from headscope.scores.sequence_sums import sequence_hash
from headscope.scores.tally import Tally
from headscope_kernels.attention import Measured, Request


@dataclass
class _Pass:
    """What the layers of one micro-batch share."""

    micro: MicroBatch
    downloads: Downloads
    picker: Picker | None
    causal: bool = False
    plans: dict[torch.device, ScorePlan] = field(default_factory=dict)
    sums: dict[int, Tensor] = field(default_factory=dict)  # by layer, [names, b, heads]
    waiting: dict[int, tuple[Call, Measured]] = field(default_factory=dict)  # for "alignment", which needs all layers


@dataclass
class Scorer:
    """Masks, targets, spans and `per_token` are in the caller's layout."""

    runner: Runner
    scores: tuple[str, ...]
    layers: list[int]
    all_rows: bool
    exclude_first: bool
    tally: Tally
    query_mask: Tensor | None = None
    targets: dict[str, Tensor | Offset] = field(default_factory=dict)
    spans: dict[str, Tensor] = field(default_factory=dict)
    per_token: Tensor | None = None  # [names, layers, heads, B, T]
    patterns: PatternCollector | None = None
    places: Places | None = None
    path: DirectPath | None = None  # with it, the places get their heads' outputs, and a pass runs to the final norm

    def add(self, micro: MicroBatch, edits: list[Edit]) -> None:
        layers = {*self.layers, *(self.patterns.layers if self.patterns else ())}
        edits = [*edits, *(self.patterns.edits() if self.patterns else ())]
        picker, written = self.picker(micro, [*self.scores, *self.targets, *self.spans]), Written()
        if picker and self.path:
            edits += self.path.edits(self.layers, picker.keep_outputs, written)
        with Downloads() as downloads:
            current = _Pass(micro, downloads, picker)
            self.runner.run(micro.feed, edits, partial(self._measure, current), layers, stop=self.path is None)
            if current.waiting:
                calls = {layer: call for layer, (call, _) in current.waiting.items()}
                aligned = alignment(calls, micro.attended, self.exclude_first)
                for layer, (_, measured) in current.waiting.items():
                    self._record(current, layer, measured, aligned[layer])
            if picker:
                picker.finish(downloads, written if self.path else None)
            if current.plans:
                counts, hashes = next(iter(current.plans.values())).counts, list(map(sequence_hash, micro.sequences))
                downloads.then(partial(self.tally.add, hashes, current.sums), counts.sum(2))

    def _keys_of(self, micro: MicroBatch) -> MicroBatch:
        return micro.source if self.runner.anatomy.stack == "cross" and micro.source else micro

    def picker(self, micro: MicroBatch, names: list[str], first: int = 0) -> Picker | None:
        return (
            Picker(self.places, names, self.runner.anatomy, micro, self._keys_of(micro), first) if self.places else None
        )

    def plan(self, micro: MicroBatch, device: torch.device, causal: bool, first: int = 0) -> ScorePlan:
        """For the queries from position `first` on."""
        keys = self._keys_of(micro)

        def target_positions(laid_out: Tensor | Offset) -> Tensor:  # -1 where the column is no token of this sequence
            if isinstance(laid_out, Offset):
                return laid_out.positions(0, micro.real.shape, device)
            columns = micro.take(laid_out)
            positions = keys.tokens_before(columns)
            return to_device(positions.where(keys.tokens_before(columns + 1) > positions, -1), device)

        def span_positions(laid_out: Tensor) -> Tensor:
            if laid_out.dtype is torch.bool:
                return to_device(keys.take(laid_out) & keys.attended, device)
            return to_device(keys.tokens_before(micro.take(laid_out).flatten(1)).unflatten(1, (-1, 2)), device)

        real = micro.attended if self.query_mask is None else micro.attended & micro.take(self.query_mask)
        spans = {name: span_positions(span) for name, span in self.spans.items()}
        ids, anatomy = micro.ids, self.runner.anatomy
        if anatomy.placeholders:  # the tokens of an image share an id, but are no copies of each other
            ids = ids.where(anatomy.text_only(ids) >= 0, ids.max() + 1 + torch.arange(ids.shape[1]))
        places = to_device(patch_places(micro), device) if "spatial_distance" in self.scores else None
        image = None
        if "image_share" in self.scores:
            image = to_device(image_tokens(micro.ids, anatomy) & micro.attended, device)
        return ScorePlan(
            self.scores,
            to_device(real[:, first:], device),
            to_device(keys.real.sum(1), device),
            tokens=to_device(ids.where(micro.attended, -1), device),
            targets={name: target_positions(target)[:, first:] for name, target in self.targets.items()},
            spans={name: x if x.dim() == 2 else x[:, first:] for name, x in spans.items()},
            causal=causal,
            exclude_first=self.exclude_first,
            all_rows=self.all_rows,
            first_query=first,
            places=places,
            image=image,
        )

    def _measure(self, current: _Pass, layer: int, call: Call) -> None:
        micro, plans, downloads = current.micro, current.plans, current.downloads
        if not plans:
            current.causal = bool(call.causal)
        if call.device not in plans:
            plans[call.device] = self.plan(micro, call.device, current.causal)
        plan = plans[call.device]
        scored = layer in self.layers and plan.names
        request = plan.request if scored else Request()
        if scored and current.picker:
            request = with_strongest_keys(request)
        if self.patterns and layer in self.patterns.layers:
            request = dataclasses.replace(request, patterns=(self.patterns.request(layer, micro, call),))
        measured = call.measure(request)
        if self.patterns and measured.patterns:
            self.patterns.add(layer, micro, call, request.patterns[0], measured.patterns[0], downloads)
        if scored and "alignment" in self.scores:
            current.waiting[layer] = for_later(call), dataclasses.replace(measured, patterns=())
        elif scored:
            self._record(current, layer, measured)

    def _record(self, current: _Pass, layer: int, measured: Measured, aligned: Tensor | None = None) -> None:
        micro, plan, downloads = current.micro, current.plans[measured.table.device], current.downloads
        values = plan.values(measured, aligned)  # [names, b, heads, t]
        downloads.then(partial(current.sums.__setitem__, layer), plan.totals(values))
        if current.picker:
            current.picker.pick(layer, values, plan.counts[:, :, None], measured, current.causal)
        if self.per_token is not None:
            counted = values.where(plan.counts[:, :, None], torch.nan)
            downloads.then(partial(_lay_out, self.per_token[:, layer], micro), counted)


def _lay_out(into: Tensor, micro: MicroBatch, values: Tensor) -> None:
    """Writes values [names, b, heads, t] to their places in [names, heads, B, T]."""
    rows, columns = micro.places(micro.real)
    into[:, : values.shape[2], rows, columns] = values.transpose(1, 2)[:, :, micro.real]
