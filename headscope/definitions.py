"""The named scores, each defined once in terms of what the kernels measure. A new score is one more row here."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope_kernels.attention import Measured, Request


class Rows:
    """What a definition may know of the query rows. Tensors broadcast to [B, T]."""

    def __init__(self, length: int, device: torch.device, tokens: Tensor | None) -> None:
        self.i = torch.arange(length, dtype=torch.int32, device=device)
        self._tokens = tokens

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        assert self._tokens is not None
        tokens, order = self._tokens.sort(stable=True)
        return order, tokens[:, 1:] == tokens[:, :-1]

    @cached_property
    def latest_copy(self) -> Tensor:
        """The latest j < i with the same token, or -1."""
        order, repeats = self._sorted
        earlier = F.pad(order[:, :-1].where(repeats, -1), (1, 0), value=-1)
        return earlier.scatter(1, order, earlier).int()

    @cached_property
    def after_copy(self) -> Tensor:
        """The key after that copy, or -1."""
        return self.latest_copy + (self.latest_copy >= 0)

    @cached_property
    def labels(self) -> Tensor:
        """The tokens renumbered from 0, so that ids of any size fit the kernels' int32."""
        order, repeats = self._sorted
        ranks = F.pad((~repeats).cumsum(1, dtype=torch.int32), (1, 0))
        return ranks.scatter(1, order, ranks)


@dataclass(frozen=True)
class Definition:
    """A row counts from `first_row` on, if the last key that it reads exists."""

    summary: str
    statistic: str  # "target" (the weight of that key), "copies", "successors", "entropy", "distance" or "max_weight"
    last_key: Callable[[Rows], Tensor] | None = None
    first_row: int = 0
    needs_tokens: bool = False
    self_attention_only: bool = True


DEFINITIONS = {
    "previous_token": Definition("weight on the previous token", "target", lambda rows: rows.i - 1),
    "current_token": Definition("weight on the token itself", "target", lambda rows: rows.i, first_row=1),
    "first_token": Definition(
        "weight on the first token", "target", lambda rows: rows.i * 0, first_row=1, self_attention_only=False
    ),
    "duplicate_token": Definition(
        "weight on earlier copies of the token", "copies", lambda rows: rows.latest_copy, needs_tokens=True
    ),
    "prefix_matching": Definition(
        "weight on the tokens after those copies", "successors", lambda rows: rows.after_copy, needs_tokens=True
    ),
    "induction": Definition(
        "weight on the token after the latest copy", "target", lambda rows: rows.after_copy, needs_tokens=True
    ),
    "entropy": Definition("entropy of the weights, in nats", "entropy", self_attention_only=False),
    "distance": Definition("mean distance to the keys, in tokens", "distance", self_attention_only=False),
    "max_weight": Definition("the largest weight", "max_weight", self_attention_only=False),
}
SCORES = tuple(DEFINITIONS)


def unknown_score(name: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(name), known, 1)
    return f"unknown score {name!r}; {f'did you mean {close[0]!r}? ' if close else ''}choose from {', '.join(known)}"


def choose_scores(
    asked: str | Iterable[str] | None, own: Iterable[str], *, has_tokens: bool = True, cross: bool = False
) -> tuple[str, ...]:
    """The built-in scores to compute: by default all that apply. `own` names the caller's targets and spans."""

    def obstacle(name: str) -> str | None:
        if cross and DEFINITIONS[name].self_attention_only:
            return "has no meaning in cross-attention"
        return "needs tokens" if DEFINITIONS[name].needs_tokens and not has_tokens else None

    own = list(own)
    for name in own:
        if not isinstance(name, str) or name in (*SCORES, "argmax") or own.count(name) > 1:
            raise ValueError(f"each target and span needs a name of its own, as a string; {name!r} cannot be used")
    if asked is None:
        return tuple(name for name in SCORES if not obstacle(name))
    names = tuple(name for name in dict.fromkeys([asked] if isinstance(asked, str) else asked) if name not in own)
    for name in names:
        if name not in DEFINITIONS:
            raise ValueError(unknown_score(name, SCORES))
        if reason := obstacle(name):
            raise ValueError(f"the score {name!r} {reason}")
    return names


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
    ) -> None:
        """`real` is [B, T] and `key_lengths` [B]; a target is [B, T] and a span [B, T, 2], both int32."""
        rows = Rows(real.shape[1], real.device, tokens)
        lowest = int(exclude_first)
        definitions = {name: DEFINITIONS[name] for name in scores}
        last_keys = {name: d.last_key(rows) for name, d in definitions.items() if d.last_key}
        counts = [last_keys[name] >= lowest if name in last_keys else real for name in scores]
        counts = [
            c & (rows.i >= d.first_row) if d.first_row else c for c, d in zip(counts, definitions.values(), strict=True)
        ]
        if targets or spans:  # a row counts if one of its keys exists and is not in its future
            reach = key_lengths[:, None].minimum(rows.i + 1) if causal else key_lengths[:, None]
            counts += [(target >= lowest) & (target < reach) for target in targets.values()]
            counts += [span[..., 0].clamp(min=lowest) < span[..., 1].minimum(reach) for span in spans.values()]
        if exclude_first:
            real = real & (rows.i >= 1)

        self.names = (*scores, *targets, *spans)
        self.counts = real.expand(len(counts), -1, -1)  # [names, B, T]
        if counts and not all_rows:
            self.counts = torch.stack(torch.broadcast_tensors(real, *counts)[1:]) & real
        self._statistics = (
            [d.statistic for d in definitions.values()] + ["target"] * len(targets) + ["span"] * len(spans)
        )
        keys = [last_keys[name] for name, d in definitions.items() if d.statistic == "target"] + list(targets.values())
        self.request = Request(
            targets=torch.stack([key.expand(real.shape) for key in keys]) if keys else None,
            spans=torch.stack(list(spans.values())) if spans else None,
            tokens=rows.labels if {"copies", "successors"} & set(self._statistics) else None,
            entropy="entropy" in self._statistics,
            distance="distance" in self._statistics,
            max_weight="max_weight" in self._statistics,
            exclude_first=exclude_first,
        )

    def values(self, measured: Measured) -> Tensor:
        """[names, B, H, T], in the rows that do not count too."""
        stacks = {"target": measured.target_mass, "span": measured.span_mass}
        remaining = {kind: iter(stack.unbind()) for kind, stack in stacks.items() if stack is not None}
        single = dict(vars(measured))
        if measured.match_mass is not None:
            single["copies"], single["successors"] = measured.match_mass.unbind()
        return torch.stack([next(remaining[s]) if s in remaining else single[s] for s in self._statistics])
