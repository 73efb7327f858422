"""Scoring one micro-batch after another: a request to each layer's kernel, and its answer into the totals."""

import dataclasses
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from headscope.batches.sequences import MicroBatch
from headscope.engine.calls import Call
from headscope.engine.forward import Runner
from headscope.scores.patterns import PatternCollector
from headscope.scores.plan import ScorePlan
from headscope.scores.tally import Places, Tally
from headscope_kernels.attention import Request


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
    targets: dict[str, Tensor] = field(default_factory=dict)
    spans: dict[str, Tensor] = field(default_factory=dict)
    per_token: Tensor | None = None  # [names, layers, heads, B, T]
    patterns: PatternCollector | None = None
    places: Places | None = None

    def add(self, micro: MicroBatch) -> None:
        plans: dict[torch.device, ScorePlan] = {}
        sums: dict[int, Tensor] = {}
        layers = {*self.layers, *(self.patterns.layers if self.patterns else ())}
        self.runner.observe(micro.inputs(), layers, partial(self._measure, micro, plans, sums))
        if plans:
            self.tally.add(sums, next(iter(plans.values())).counts.sum(2))

    def _plan(self, micro: MicroBatch, call: Call) -> ScorePlan:
        keys = micro.source if self.runner.anatomy.stack == "cross" and micro.source else micro

        def target_positions(laid_out: Tensor) -> Tensor:  # -1 where the column is no token of this sequence
            columns = micro.take(laid_out)
            positions = keys.tokens_before(columns)
            return positions.where(keys.tokens_before(columns + 1) > positions, -1).to(call.device)

        def span_positions(laid_out: Tensor) -> Tensor:
            return keys.tokens_before(micro.take(laid_out).flatten(1)).unflatten(1, (-1, 2)).to(call.device)

        real = micro.real if self.query_mask is None else micro.real & micro.take(self.query_mask)
        return ScorePlan(
            self.scores,
            real.to(call.device),
            keys.real.sum(1).to(call.device),
            tokens=micro.ids.to(call.device),
            targets={name: target_positions(target) for name, target in self.targets.items()},
            spans={name: span_positions(span) for name, span in self.spans.items()},
            causal=call.causal,
            exclude_first=self.exclude_first,
            all_rows=self.all_rows,
        )

    def _measure(
        self, micro: MicroBatch, plans: dict[torch.device, ScorePlan], sums: dict[int, Tensor], layer: int, call: Call
    ) -> None:
        if call.device not in plans:
            plans[call.device] = self._plan(micro, call)
        plan = plans[call.device]
        scored = layer in self.layers and plan.names
        request = plan.request if scored else Request()
        if self.patterns and layer in self.patterns.layers:
            request = dataclasses.replace(request, patterns=(self.patterns.request(layer, micro, call),))
        measured = call.measure(request)
        if self.patterns and measured.patterns:
            self.patterns.add(layer, micro, call, measured.patterns[0])
        if not scored:
            return

        values, counts = plan.values(measured), plan.counts[:, :, None]  # [names, b, heads, t]
        sums[layer] = (values * counts).sum(3)
        if self.places is not None:
            self.places.add(layer, values.where(counts, -torch.inf), micro.rows, micro.columns)
        if self.per_token is not None:
            rows, columns = micro.places(micro.real)
            by_head = values.where(counts, torch.nan).cpu().transpose(1, 2)
            self.per_token[:, layer, : values.shape[2], rows, columns] = by_head[:, :, micro.real]
