"""From named scores to a request for the kernels, and from their answer back to the scores."""

from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from headscope.scores.definitions import DEFINITIONS, Key
from headscope_kernels.attention import Measured, Request
from headscope_kernels.attention.copies import find_copies, index_copies
from headscope_kernels.attention.problem import MAX_LENGTH, STATISTICS

_SHORT = 1024
_ALWAYS_THERE = Key("start", 1)  # for a score that reads no key in particular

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
    follows_copy: Tensor | None  # [N, 1, 1] of 0 and 1; None if no score does
    lowest: Tensor  # [N, 1, T]: a row counts if its last key is at least this
    targets: Tensor | None  # which of the N are the weight on that key
    table_rows: Tensor  # where each score, the caller's own included, stands in `Measured.table`
    statistics: frozenset[str]


@kept_when_short
def _template(
    device: torch.device, length: int, first: int, scores: tuple[str, ...], own: tuple[str, ...], exclude_first: bool
) -> _Template:
    def numbers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)

    definitions = [DEFINITIONS[name] for name in scores]
    keys = [d.last_key or _ALWAYS_THERE for d in definitions]
    follows_query, follows_copy, offset, first_row = numbers(
        [
            [key.anchor == "query" for key in keys],
            [key.anchor == "latest_copy" for key in keys],
            [key.offset for key in keys],
            [max(d.first_row, exclude_first) for d in definitions],
        ]
    )[..., None, None]
    i = torch.arange(first, first + length, dtype=torch.int32, device=device)
    statistics = [*(d.statistic for d in definitions), *own]
    matches = {"copies", "successors"}
    table = statistics + list(matches - set(statistics) if matches & set(statistics) else ())  # they come as a pair
    order = sorted(range(len(table)), key=lambda n: STATISTICS.index(table[n]))
    targets = [n for n, d in enumerate(definitions) if d.statistic == "target"]
    return _Template(
        keys=follows_query * i + offset,
        follows_copy=follows_copy if any(d.needs_tokens for d in definitions) else None,
        lowest=torch.where(i < first_row, 2 * MAX_LENGTH, int(exclude_first)).int(),
        targets=numbers(targets) if targets else None,
        table_rows=numbers([order.index(n) for n in range(len(statistics))]),
        statistics=frozenset(table),
    )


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
    ) -> None:
        """`real` is [B, T], `tokens` [B, S] and `key_lengths` [B]; a target is [B, T] and a span [B, T, 2], both int32.

        Query 0 stands at position `first_query`.
        """
        (batch, length), lowest = real.shape, int(bool(exclude_first))
        own = ("target",) * len(targets) + ("span",) * len(spans)
        template = _template(real.device, length, first_query, scores, own, bool(exclude_first))
        labels = None
        if template.follows_copy is None:
            last_keys = template.keys.expand(-1, batch, -1)
        else:
            assert tokens is not None
            latest, labels = find_copies(tokens)
            last_keys = torch.addcmul(
                template.keys, template.follows_copy, latest[:, first_query:] if first_query else latest
            )
        counts = last_keys >= template.lowest
        keys = None if template.targets is None else last_keys.index_select(0, template.targets)

        if own or all_rows:
            i = torch.arange(first_query, first_query + length, device=real.device)
            real = real & (i >= lowest)
            # A row counts for the caller's own score if one of its keys exists and is not in its future.
            reach = key_lengths[:, None].minimum(i + 1) if causal else key_lengths[:, None]
            own_counts = [(target >= lowest) & (target < reach) for target in targets.values()]
            own_counts += [span[..., 0].clamp(min=lowest) < span[..., 1].minimum(reach) for span in spans.values()]
            counts = torch.stack([*counts, *own_counts]) if own else counts
        if targets:
            keys = torch.stack([*(() if keys is None else keys), *targets.values()])

        if "copies" not in template.statistics:
            labels = None

        self.names = (*scores, *targets, *spans)
        self.counts = real.expand_as(counts) if all_rows else counts.logical_and_(real)  # [names, B, T]
        self._table_rows = template.table_rows
        self.request = Request(
            targets=keys,
            spans=torch.stack(list(spans.values())) if spans else None,
            tokens=labels,
            copies=None if labels is None or labels.is_cpu else index_copies(labels, first_query, length),
            first_query=first_query,
            entropy="entropy" in template.statistics,
            distance="distance" in template.statistics,
            max_weight="max_weight" in template.statistics,
            exclude_first=bool(exclude_first),
        )

    def values(self, measured: Measured) -> Tensor:
        """A new tensor [names, B, H, T], with values in the rows that do not count too."""
        return measured.table.index_select(0, self._table_rows)
