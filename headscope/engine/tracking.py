"""Telling which layer each attention call of one forward pass belongs to."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from headscope.engine.blocking import RunningLayer
from headscope.engine.calls import Call, CannotFollow, FusedCall
from headscope.engine.edits import StopPass
from headscope.models.structure import Anatomy

Observer = Callable[[int, Call], None]


@dataclass
class Tracker:
    anatomy: Anatomy
    inputs: dict[str, Any]
    wanted: set[int]  # the layers to show to `observe`; it shrinks as they are shown
    observe: Observer | None
    last: int | None  # the layer at whose attention the pass ends
    ablated: Callable[[int], Tensor | None]  # a layer's heads to zero, [b, t, heads]
    attending: Collection[int] = ()  # the layers in which a trial has seen attention
    blockings: RunningLayer = field(default_factory=RunningLayer)  # also in the layers of another stack
    block: int | None = None
    entered: set[int] = field(default_factory=set)
    calls: list[Callable[[Call], bool]] = field(default_factory=list)  # recognisers of those in that block
    count: int = 0
    checksums: list[tuple[int, Tensor]] = field(default_factory=list)
    backends: set[str] = field(default_factory=set)

    def enter(self, block: int, *_: Any) -> None:
        if block in self.entered:
            raise CannotFollow(f"it runs layer {block} more than once")
        self.block = block
        self.entered.add(block)

    def leave(self, *_: Any) -> None:
        if self.block in self.attending and not self.calls:  # as in BigBird
            raise CannotFollow(f"layer {self.block} attends over all tokens on a short input, but not on this one")
        block, self.block, self.calls = self.block, None, []
        if block is not None and block == self.last:
            raise StopPass

    def expect(self) -> tuple[Tensor, int]:
        """The attention mask of the next call's queries, and the number of its keys."""
        in_decoder = self.block is not None and self.anatomy.stack in ("decoder", "cross")
        mask = self.inputs["decoder_attention_mask" if in_decoder else "attention_mask"]
        return mask, self.inputs["attention_mask"].shape[1] if in_decoder and self.calls else mask.shape[1]

    def _layer_of(self, call: Call) -> int | None:
        """None for a call outside the stack."""
        if self.anatomy.blocks is None:
            return self.count
        if self.block is None:
            return None
        if self.anatomy.stack in ("decoder", "cross"):
            return self.block if len(self.calls) == (self.anatomy.stack == "cross") else None
        if self.calls and not self.calls[0](call):  # DiffLlama applies one pattern to two sets of values
            raise CannotFollow(f"layer {self.block} has several attention patterns")
        return None if self.calls else self.block

    def visit(self, call: Call) -> None:
        layer, (mask, keys) = self._layer_of(call), self.expect()
        self.count += 1
        if self.block is not None:
            self.calls.append(call.recogniser())
        if blocked := self.blockings.blocked():
            call.block(blocked.for_call(call.shape[3], call.device))
        if layer is None:
            return
        rows, _, *sizes = call.shape
        if (rows, *sizes) != (*mask.shape, keys) or layer >= self.anatomy.layers:
            raise CannotFollow(f"layer {layer} attends in the shape {list(call.shape)}, not per head and token")
        call.zero(self.ablated(layer))
        if isinstance(call, FusedCall) and layer == self.last:
            call.needs_output = False
        if self.observe and layer in self.wanted:
            self.observe(layer, call)
            self.wanted.remove(layer)
        if isinstance(call, FusedCall) and layer != self.last:
            call.output()
        self.backends.add(call.backend)
        if call.checksum is not None:
            self.checksums.append((layer, call.checksum))
        if layer == self.last:
            raise StopPass

    def check_finite(self) -> None:
        """One transfer for the whole pass, so that a GPU never waits between layers."""
        if not self.checksums:
            return
        layers, sums = zip(*self.checksums, strict=True)
        all_finite = torch.stack([total.to(sums[0].device) for total in sums]).isfinite().tolist()
        for layer, finite in zip(layers, all_finite, strict=True):
            if not finite:
                hint = "; float16 overflows easily, so try float32" if self.anatomy.dtype is torch.float16 else ""
                raise ValueError(
                    f"in {self.anatomy.name}, the attention of layer {layer} meets non-finite activations "
                    f"(NaN or inf){hint}"
                )
