"""One round of `watch`: the scores of some neighbouring columns of a batch, from what their attention was given."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headscope.batches.sequences import Batch, MicroBatch, pack_sequences
from headscope.core.transfers import Downloads, select, to_device
from headscope.engine.attended import Attended
from headscope.engine.blocking import Blocked
from headscope.engine.calls import FusedCall
from headscope.engine.interface import fused_call
from headscope.engine.transcripts import UNKNOWN
from headscope.scores.definitions import definition
from headscope.scores.picking import Picker, with_strongest_keys
from headscope.scores.plan import ScorePlan
from headscope.scores.scorer import Scorer
from headscope_kernels.attention.problem import DTYPES, MAX_LENGTH

LOOKBACK = "lookback"
_GENERATED = "lookback: generated"  # the span that the ratio needs beside the prompt's
_PASS_TOKENS = 2**16


def lookback_spans(prompt_width: int) -> dict[str, tuple[int, int]]:
    return {LOOKBACK: (0, prompt_width), _GENERATED: (prompt_width, MAX_LENGTH)}


class _Indices(NamedTuple):
    """Where a part's tokens stand in what the attention was given. The last two tensors are on its device."""

    rows: Tensor  # [b, 1]
    queries: Tensor  # [b, t]
    keys: Tensor  # [b, S]
    key_columns: Tensor  # [b, S], in the batch; -1 for padding
    counted: Tensor  # [b, t, 1]
    in_order: Tensor  # the keys' columns, with padding after them all
    in_place: bool  # they are all of its tokens, in order


@dataclass
class Part:
    """Sequences that share a call of the kernel, with their queries from position `first` on."""

    micro: MicroBatch
    first: int
    picker: Picker | None
    plans: dict[torch.device, ScorePlan] = field(default_factory=dict)
    kept: dict[torch.device, Tensor] = field(default_factory=dict)  # the indices of the wanted names in each plan
    sums: dict[int, Tensor] = field(default_factory=dict)  # by layer, [names, b, heads]
    counts: Tensor | None = None  # [names, b]
    indices: dict[Any, _Indices] = field(default_factory=dict)  # by the device, and the keys that a layer holds
    ranges: tuple[Tensor, Tensor] | None = None  # the latest `Attended.seen`, and its ranges of keys

    @property
    def places(self) -> tuple[Tensor, Tensor]:
        """The rows [b, 1] and the columns [b, t] of its queries; -1 for padding."""
        return self.micro.rows[:, None], self.micro.columns[:, self.first :]


class Round:
    """The scorer's `query_mask` chooses among the `columns`. Of its names, those in `names` are kept."""

    def __init__(
        self, scorer: Scorer, batch: Batch, columns: range, names: list[str], causal: bool, backend: str | None
    ) -> None:
        assert scorer.query_mask is not None
        self.scorer, self.columns, self.parts, self.backends = scorer, columns, list[Part](), set[str]()
        self._names, self._causal, self._backend, self._downloads = names, causal, backend, Downloads()
        self.sequences = len(batch.sequences)
        self._packed = len({sequence.row for sequence in batch.sequences}) < self.sequences
        self.masks_understood = True
        wanted = [each for each in batch.sequences if scorer.query_mask[each.row, each.columns].any()]
        for group in pack_sequences(wanted, _PASS_TOKENS, lambda: True):
            micro = MicroBatch(group, batch.shape, batch.source_width)
            first = int((micro.real & micro.take(scorer.query_mask)).any(0).int().argmax())
            self.parts.append(Part(micro, first, scorer.picker(micro, names, first)))

    def measure(self, layer: int, attended: Attended) -> None:
        scorer, then = self.scorer, self._downloads.then
        for part in self.parts:
            call = self._call(part, attended)
            if call.device not in part.plans:
                part.plans[call.device] = self._plan(part, call.device)
                part.kept[call.device] = self._kept(part, call.device)
            plan, kept = part.plans[call.device], part.kept[call.device]
            measured = call.measure(with_strongest_keys(plan.request) if part.picker else plan.request)
            values = plan.values(measured)  # [names, b, heads, t]
            self.backends.add(call.backend)
            if LOOKBACK in plan.names:
                self._lookback(part, plan, values)
            then(partial(part.sums.__setitem__, layer), plan.totals(values).index_select(0, kept))
            if scorer.places is None and scorer.per_token is None:
                continue
            values, counts = values.index_select(0, kept), plan.counts.index_select(0, kept)[:, :, None]
            if part.picker:
                part.picker.pick(layer, values, counts, measured, self._causal)
            if scorer.per_token is not None:
                then(partial(self._lay_out, scorer.per_token[:, layer], part), values.where(counts, torch.nan))

    def finish(self) -> None:
        with self._downloads as downloads:
            for part in self.parts:
                device, plan = next(iter(part.plans.items()))
                downloads.then(partial(setattr, part, "counts"), plan.counts.sum(2)[part.kept[device]])
                if part.picker:
                    part.picker.finish(downloads)

    def _kept(self, part: Part, device: torch.device) -> Tensor:
        return to_device(torch.tensor([part.plans[device].names.index(name) for name in self._names]), device)

    def _plan(self, part: Part, device: torch.device) -> ScorePlan:
        plan, micro = self.scorer.plan(part.micro, device, self._causal, part.first), part.micro
        plan.counts = plan.counts.clone()
        known = to_device(~((micro.ids == UNKNOWN) & micro.real).any(1, keepdim=True), device)
        for counts, defined in zip(plan.counts, map(definition, plan.names), strict=True):
            if defined and defined.needs_tokens:
                counts &= known
        if LOOKBACK in plan.names:
            plan.counts[plan.names.index(LOOKBACK)] &= to_device(self._token_counts(part).amin(0)[:, 0] > 0, device)
        return plan

    def _token_counts(self, part: Part) -> Tensor:
        """[2, b, 1, t]: how many tokens of the prompt, and how many generated ones, each query may weigh."""
        prompt = part.micro.tokens_before(self.scorer.spans[LOOKBACK][part.micro.rows, :1, 1])
        generated = torch.arange(part.first, part.micro.ids.shape[1]) + 1 - prompt
        return torch.stack([(prompt - int(self.scorer.exclude_first)).expand_as(generated), generated])[:, :, None]

    def _lookback(self, part: Part, plan: ScorePlan, values: Tensor) -> None:
        """c / (c + n), for the mean weights c of the prompt's tokens and n of the generated ones."""
        masses = [values[plan.names.index(name)] for name in (LOOKBACK, _GENERATED)]
        prompt, generated = torch.stack(masses) / to_device(self._token_counts(part).clamp(min=1), values.device)
        masses[0].copy_((prompt / (prompt + generated)).nan_to_num(0))

    def _call(self, part: Part, attended: Attended) -> FusedCall:
        """With the tokens where `score_heads` has them: each sequence in a row of its own, padded on the right."""
        device, held = attended.q.device, (attended.first_key, attended.k.shape[2])
        if (device, held) not in part.indices:
            part.indices[device, held] = self._indices(part, attended)
        rows, queries, keys, key_columns, counted, in_order, in_place = part.indices[device, held]
        q, k, seen = attended.q, attended.k, attended.seen
        if not in_place:
            q, k = (select(x.transpose(1, 2), (rows, at)).transpose(1, 2) for x, at in ((q, queries), (k, keys)))
            seen = select(seen, (rows, queries))
        q, k = (x if x.dtype in DTYPES else x.float() for x in (q, k))

        if part.ranges is None or part.ranges[0] is not attended.seen:  # most layers share their mask
            ranges = torch.searchsorted(in_order, seen[..., :2].flatten(1).contiguous()).view(*queries.shape, 2)
            if attended.bias is None or self._packed:
                wrong = counted & (seen[..., 2:] >= 0) & (seen[..., 2:] != ranges.diff())
                self._downloads.then(self._note_masks, wrong.any())
            part.ranges = attended.seen, (ranges * counted).int()
        bias = attended.bias
        if bias is not None:
            bias = bias if bias.stride(1) else bias[:, :1]  # a mask is the same for all heads
            bias = select(bias.movedim(1, 3), (rows[..., None], queries[..., None], keys[:, None])).movedim(3, 1)
            bias = bias.contiguous()
        options: dict[str, Any] = {"scale": attended.scale, "softcap": attended.softcap, "sinks": attended.sinks}
        call = fused_call(q, k, k, part.ranges[1], self._causal, self._backend, bias=bias, **options)
        call.needs_output = False
        if blocked := attended.blocked:
            bits = (
                blocked.rows.mT[rows, queries].mT,
                blocked.keys[rows, key_columns.clamp(max=blocked.keys.shape[1] - 1)],
            )
            call.block(Blocked(*(to_device(x.contiguous(), device) for x in bits)))
        return call

    def _indices(self, part: Part, attended: Attended) -> _Indices:
        (rows, columns), device = part.places, attended.q.device
        assert self.scorer.query_mask is not None
        counted = self.scorer.query_mask[rows, columns] & (columns >= 0)
        key_columns = (part.micro.source or part.micro).columns
        queries = (columns - self.columns.start).clamp(0, len(self.columns) - 1)
        keys = (key_columns - attended.first_key).clamp(0, attended.k.shape[2] - 1)
        in_order = key_columns.where(key_columns >= 0, MAX_LENGTH)
        sizes = (rows.T, len(attended.q)), (queries, attended.q.shape[2]), (keys, attended.k.shape[2])
        in_place = all(at.shape[1] == size and bool((at == torch.arange(size)).all()) for at, size in sizes)
        counted, in_order = to_device(counted[..., None], device), to_device(in_order, device)
        return _Indices(rows, queries, keys, key_columns, counted, in_order, in_place)

    def _note_masks(self, wrong: Tensor) -> None:
        self.masks_understood &= not wrong

    def _lay_out(self, into: Tensor, part: Part, values: Tensor) -> None:
        """Writes values [names, b, heads, t] to their places in [names, heads, B, the round's columns]."""
        rows, columns = torch.broadcast_tensors(*part.places)
        inside = (columns >= self.columns.start) & (columns < self.columns.stop)
        into[:, : values.shape[2], rows[inside], columns[inside] - self.columns.start] = values.transpose(1, 2)[
            :, :, inside
        ]
