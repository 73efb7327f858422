"""One layer's attention, caught in the middle of a forward pass and ready to be measured."""

import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.core.transfers import to_device
from headscope.engine.blocking import Blocked, unmasked
from headscope_kernels.attention import Logits, Measured, PatternRequest, Request, default_backend
from headscope_kernels.attention.autograd import attend
from headscope_kernels.attention.dense import measure
from headscope_kernels.attention.masks import is_blocked


class CannotFollow(ValueError):
    """The model does something that this route cannot reproduce exactly."""


def _count_queries(seen: Tensor, chosen: Tensor, causal: bool | Tensor) -> Tensor:
    """From `seen` [B, T, S], which may miss a causal mask that is only mildly negative."""
    hidden = seen.triu(1) & causal
    return ((seen ^ hidden) * chosen[..., None]).sum(1)


class _Zeroing:
    ablated: Tensor | None = None  # [B, H, T]

    def zero(self: Any, heads: Tensor | None) -> None:
        """Zeroes the output of the heads that broadcast to [B, T, H]. Their attention can still be measured."""
        if heads is not None:
            self.ablated = to_device(heads[..., : self.shape[1]], self.device).mT.expand(self.shape[:3])


@dataclass
class FusedCall(_Zeroing):
    """Attention that a kernel computes in the model's place."""

    logits: Logits
    v: Tensor
    causal: bool | Tensor  # a tensor where a dense mask decides it; reading that makes the host wait
    asked_backend: str | None
    out: Tensor | None = None
    checksum: Tensor | None = None  # not finite if anything that was computed is not
    needs_output: bool = True  # False where the pass ends at this layer

    @property
    def backend(self) -> str:
        return self.asked_backend or default_backend(self.logits.q.device)

    @property
    def shape(self) -> torch.Size:
        return self.logits.q.shape[:3] + self.logits.k.shape[2:3]

    @property
    def device(self) -> torch.device:
        return self.logits.q.device

    def block(self, blocked: Blocked) -> None:
        self.logits = blocked.on(self.logits)

    def measure(self, request: Request) -> Measured:
        request = request if self.needs_output else dataclasses.replace(request, max_weight=True)
        v = self.v if self.needs_output else None
        self.out, measured = attend(self.logits, v, request, self.ablated, self.backend)
        witness = measured.part("max_weight") if self.out is None else self.out
        assert witness is not None
        self.checksum = witness.detach().sum(dtype=torch.float32)
        return measured

    def output(self) -> Tensor:
        """[B, H, T, Dv]."""
        if self.out is None:
            self.measure(Request())
        assert self.out is not None
        return self.out

    def query_counts(self, chosen: Tensor) -> Tensor:
        """[B, S]: how many chosen queries can see each key. `chosen` [B, T] counts how often each was chosen."""
        first, stop = self.logits.key_ranges.long().unbind(-1)
        if self.logits.bias is not None:
            j = torch.arange(self.shape[3], device=self.device)
            seen = unmasked(self.logits.bias[:, 0]) & (j >= first[..., None]) & (j < stop[..., None])
            return _count_queries(seen, chosen, self.causal)
        changes = first.new_zeros(len(first), self.shape[3] + 1)
        return changes.scatter_add(1, first, chosen.long()).scatter_add(1, stop, -chosen.long()).cumsum(1)[:, :-1]

    def recogniser(self) -> Callable[[Any], bool]:
        """Tells whether a later call has the same pattern, without keeping this one's tensors alive."""
        q, k = weakref.ref(self.logits.q), weakref.ref(self.logits.k)
        return lambda other: isinstance(other, FusedCall) and other.logits.q is q() and other.logits.k is k()


@dataclass
class EagerCall(_Zeroing):
    """The logits that the model's own eager attention is about to pass to softmax."""

    logits: Tensor  # [B, H, T, S], or [B, H, T, S + 1] with a sink's logit last
    keys: int
    real: Tensor  # [B, T]
    checksum: Tensor | None = None
    blocked: Blocked | None = None
    backend = "eager"

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.logits.shape[:3], self.keys))

    @property
    def device(self) -> torch.device:
        return self.logits.device

    @property
    def causal(self) -> Tensor:
        return is_causal_mask(self.logits[..., : self.keys])

    def block(self, blocked: Blocked) -> None:
        self.blocked = blocked

    def measure(self, request: Request) -> Measured:
        def logit_rows(positions: Tensor) -> Tensor:
            rows = self.logits.take_along_dim(positions[:, None, :, None], 2)
            visible = unmasked(rows) & self.real.take_along_dim(positions, 1)[:, None, :, None]
            if self.blocked:
                visible[..., : self.keys] &= ~is_blocked(self.blocked, positions)
            rows = rows.float().where(visible, -torch.inf)
            return F.pad(rows, (0, self.keys + 1 - rows.shape[3]), value=-torch.inf)

        measured = measure(logit_rows, self.shape, self.device, dataclasses.replace(request, max_weight=True))
        self.checksum = measured.table[measured.layout["max_weight"]].sum()
        return measured

    def query_counts(self, chosen: Tensor) -> Tensor:
        return _count_queries(unmasked(self.logits[:, 0, :, : self.keys]), chosen, self.causal)

    def recogniser(self) -> Callable[[Any], bool]:
        last_rows = self.logits[:, :, -1].clone()
        return lambda other: isinstance(other, EagerCall) and torch.equal(other.logits[:, :, -1], last_rows)


Call = FusedCall | EagerCall


def every_row(shape: torch.Size, device: torch.device) -> PatternRequest:
    """Asks for all heads and queries of attention in the shape [B, H, T, ...]."""
    heads, rows = (torch.arange(size, dtype=torch.int32, device=device) for size in shape[1:3])
    return PatternRequest(heads, rows.expand(shape[0], -1))


def whole_patterns(call: Call) -> Tensor:
    """[B, H, T, S]."""
    return call.measure(Request(patterns=(every_row(call.shape, call.device),))).patterns[0].weights


def is_causal_mask(bias: Tensor) -> Tensor:
    """Whether the first query sees only the first key. Older models mask by subtracting just 10,000."""
    first, others = bias[..., 0, :1], bias[..., 0, 1:]
    return ~(unmasked(others) & (others > first - 5000)).any()
