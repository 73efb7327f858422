"""From named scores to a request for the kernels, and from their answer back to the scores."""

from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from headscope.core.caching import cached
from headscope.scores.definitions import Key, definition
from headscope_kernels.attention import Measured, Request
from headscope_kernels.attention.copies import find_gram_copies, index_copies
from headscope_kernels.attention.problem import MAX_LENGTH

_SHORT = 1024
_ALWAYS_THERE = Key("start", 1)  # for a score that reads no key in particular
_NOT_SINGLE = ("targets", "spans", "key_sets", "tokens", "places", "alignment")

Value = TypeVar("Value")


def kept_when_short(function: Callable[..., Value]) -> Callable[..., Value]:
    """Caches function(device, length, ...) for short sequences on the CPU, where it would outlast the attention."""
    cached = lru_cache(maxsize=128)(function)

    @wraps(function)
    def choose(device: torch.device, length: int, *others: Any) -> Value:
        return (cached if length <= _SHORT and device.type == "cpu" else function)(device, length, *others)

    return choose


class _Template(NamedTuple):
    """The part of a plan that no token changes. N is the number of built-in scores."""

    keys: Tensor  # [N, 1, T]: each score's last key, less the latest copy's position where it follows that
    follows_copy: dict[int, Tensor]  # by the length of the gram: [N, 1, 1] of 0 and 1
    lowest: Tensor  # [N, 1, T]: a row counts if its last key is at least this
    targets: Tensor | None  # which of the N are the weight on that key
    matched: list[int]  # the lengths of the grams in `Request.tokens`
    singles: dict[str, Any]  # the statistics that are one number
    places: list[tuple[str, int]]  # for each score, the caller's own included: its statistic, and which plane of that
    table_rows: dict[tuple[str, ...], Tensor]  # those places in `Measured.table`, by the statistics that it holds
    maxima: list[int]  # the scores that are not means


def _numbers(device: torch.device, values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


@kept_when_short
def _template(
    device: torch.device, length: int, first: int, scores: tuple[str, ...], own: tuple[str, ...], exclude_first: bool
) -> _Template:
    definitions = [d for name in scores if (d := definition(name))]
    keys = [d.last_key or _ALWAYS_THERE for d in definitions]
    grams = sorted({d.gram for d in definitions if d.needs_tokens})
    follows_query, offset, first_row, *follows_copy = _numbers(
        device,
        [
            [key.anchor == "query" for key in keys],
            [key.offset for key in keys],
            [max(d.first_row, exclude_first) for d in definitions],
            *([d.needs_tokens and d.gram == gram for d in definitions] for gram in grams),
        ],
    )[..., None, None]
    i = torch.arange(first, first + length, dtype=torch.int32, device=device)

    statistics = [*(d.statistic for d in definitions), *own]
    matched = sorted({d.gram for d in definitions if d.statistic == "tokens"})
    places = [(name, statistics[:n].count(name)) for n, name in enumerate(statistics)]
    for n, d in enumerate(definitions):
        if d.statistic == "tokens":
            places[n] = "tokens", 2 * matched.index(d.gram) + keys[n].offset
    targets = [n for n, d in enumerate(definitions) if d.statistic == "targets"]
    return _Template(
        keys=follows_query * i + offset,
        follows_copy=dict(zip(grams, follows_copy, strict=True)),
        lowest=torch.where(i < first_row, 2 * MAX_LENGTH, int(exclude_first)).int(),
        targets=_numbers(device, targets) if targets else None,
        matched=matched,
        singles={name: True for name in statistics if name not in _NOT_SINGLE},
        places=places,
        table_rows={},
        maxima=[n for n, d in enumerate(definitions) if d.is_maximum],
    )


def _has_key(span: Tensor, lowest: int, reach: Tensor) -> Tensor:
    """[B, T]: whether a span or a set holds a key from `lowest` up to each row's `reach`."""
    if span.dtype is not torch.bool:
        return span[..., 0].clamp(min=lowest) < span[..., 1].minimum(reach)
    j = torch.arange(span.shape[1], device=span.device)
    return j.where(span & (j >= lowest), MAX_LENGTH).amin(1, keepdim=True) < reach


def _stacked(tensors: list[Tensor]) -> Tensor | None:
    if len(tensors) > 1:
        return torch.stack(tensors)
    return tensors[0][None] if tensors else None


class ScorePlan:
    """For one padded batch: what to ask of the kernel, which rows count, and how to read the answer."""

    def __init__(
        self,
        scores: tuple[str, ...],
        real: Tensor,
        key_lengths: Tensor,
        *,
        tokens: Tensor | None,
        targets: Mapping[str, Tensor],
        spans: Mapping[str, Tensor],
        causal: bool,
        exclude_first: bool,
        all_rows: bool = False,
        first_query: int = 0,
        places: Tensor | None = None,
        image: Tensor | None = None,
    ) -> None:
        """`real` is [B, T], `tokens` [B, S] and `key_lengths` [B]; query 0 stands at position `first_query`.

        A target is int32 [B, T]. A span is int32 [B, T, 2], or booleans [B, S] for any set of keys. `places` is
        int32 [B, S, 2], for "spatial_distance", and `image` is booleans [B, S], for "image_share".
        """
        (batch, length), lowest = real.shape, int(bool(exclude_first))
        own = ("targets",) * len(targets) + tuple(
            "key_sets" if s.dtype is torch.bool else "spans" for s in spans.values()
        )
        template = _template(real.device, length, first_query, scores, own, bool(exclude_first))
        last_keys, labels = template.keys if template.follows_copy else template.keys.expand(-1, batch, -1), []
        for gram, follows in template.follows_copy.items():
            assert tokens is not None
            latest, own_labels = find_gram_copies(tokens, gram)
            last_keys = torch.addcmul(last_keys, follows, latest[:, first_query:] if first_query else latest)
            if gram in template.matched:
                labels.append(own_labels)
        counts = last_keys >= template.lowest
        keys = None if template.targets is None else last_keys.index_select(0, template.targets)
        if places is not None:
            counts[scores.index("spatial_distance")] &= places[:, first_query:, 0] >= 0
        if image is not None:
            counts[scores.index("image_share")] &= (~image & (image.cumsum(1) > 0))[:, first_query:]

        if own or all_rows:
            i = torch.arange(first_query, first_query + length, device=real.device)
            real = real & (i >= lowest)
            # A row counts for the caller's own score if one of its keys exists and is not in its future.
            reach = key_lengths[:, None].minimum(i + 1) if causal else key_lengths[:, None].expand(-1, length)
            own_counts = [(target >= lowest) & (target < reach) for target in targets.values()]
            own_counts += [_has_key(span, lowest, reach) for span in spans.values()]
            counts = torch.stack([*counts, *own_counts]) if own else counts
        if targets:
            keys = torch.stack([*(() if keys is None else keys), *targets.values()])

        self.names = (*scores, *targets, *spans)
        self.counts = real.expand_as(counts) if all_rows else counts.logical_and_(real)  # [names, B, T]
        self._template = template
        self.request = Request(
            targets=keys,
            spans=_stacked([span for span in spans.values() if span.dtype is not torch.bool]),
            key_sets=_stacked([x for x in (image, *spans.values()) if x is not None and x.dtype is torch.bool]),
            places=None if places is None else places[None],
            tokens=_stacked(labels),
            copies=tuple(index_copies(each, first_query, length) for each in labels if not each.is_cpu),
            first_query=first_query,
            exclude_first=bool(exclude_first),
            **template.singles,
        )

    def values(self, measured: Measured, alignment: Tensor | None = None) -> Tensor:
        """A new tensor [names, B, H, T], with values in the rows that do not count too. `alignment` is [B, H, T]."""
        table = measured.table if alignment is None else torch.cat([measured.table, alignment[None]])
        known, held = self._template.table_rows, tuple(measured.layout)  # a caller may have asked for more
        if held not in known:
            starts = {name: part if isinstance(part, int) else part.start for name, part in measured.layout.items()}
            starts["alignment"] = len(measured.table)
            known[held] = _numbers(table.device, [starts[name] + n for name, n in self._template.places])
        return table.index_select(0, known[held])

    @cached
    def _weights(self) -> Tensor:
        return self.counts[:, :, None].float()

    def totals(self, values: Tensor) -> Tensor:
        """[names, B, H]: the sum of `values` over the rows that count or, for a score that is a maximum, that."""
        totals = (values * self._weights).sum(3)
        for n in self._template.maxima:
            totals[n] = values[n].where(self.counts[n, :, None], -torch.inf).amax(2)
        return totals
