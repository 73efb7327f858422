"""Running the user's own model with its attention in our hands."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headscope.core.arguments import check_fits
from headscope.core.transfers import to_device
from headscope.engine.calls import Call, CannotFollow, FusedCall
from headscope.engine.interception import Interception
from headscope.engine.interface import OFF_INTERFACE, fused_attention, implementation
from headscope.engine.patching import evaluating, replaced, uncompiled
from headscope.engine.speedups import faster_forwards
from headscope.engine.steps import BEFORE_LABELS, marking_prompts
from headscope.models.structure import Anatomy
from headscope_kernels.attention import BACKENDS

# A pass changes modules, configs and transformers' registry, all of which threads share.
MODEL_LOCK = threading.RLock()
IN_OUR_PASS = ContextVar("IN_OUR_PASS", default=False)  # where rows are sorted, split and padded anew

# A model's keyword arguments, padded on the right, with an attention mask. Where answers follow the prompts,
# "prompt_mask" tells a patch which is which.
Inputs = dict[str, Tensor]
Observer = Callable[[int, Call], None]


class StopPass(Exception):
    """Ends a forward pass whose remaining layers no result needs."""


@contextmanager
def prepared(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The model in eval mode, with faster layers, uncompiled and to ourselves. Yields its modules."""
    with MODEL_LOCK, ExitStack() as stack:
        modules = list(model.modules())
        stack.enter_context(evaluating(modules))
        stack.enter_context(replaced("forward", faster_forwards(modules)))
        stack.enter_context(uncompiled())
        stack.callback(IN_OUR_PASS.reset, IN_OUR_PASS.set(True))
        yield modules


def call_model(anatomy: Anatomy, module: nn.Module, inputs: Inputs) -> Any:
    device, inputs = anatomy.device, dict(inputs)
    prompts = inputs.pop("prompt_mask", None)
    with marking_prompts(None if anatomy.predicts_masked else prompts, BEFORE_LABELS):
        if anatomy.config is None:
            return module(to_device(inputs["input_ids"], device))
        skipped = {"use_cache": False, "output_attentions": False, "output_hidden_states": False}
        return module(**{name: to_device(tensor, device) for name, tensor in inputs.items()}, **skipped)


@dataclass
class _Pass:
    """Tells which layer each attention call of one forward pass belongs to."""

    anatomy: Anatomy
    inputs: Inputs
    wanted: set[int]  # shrinks as layers are observed
    observe: Observer
    last: int | None  # the layer at whose attention the pass may end
    block: int | None = None
    entered: set[int] = field(default_factory=set)
    calls: list[Callable[[Call], bool]] = field(default_factory=list)  # recognisers of those in that block
    count: int = 0
    checksums: list[tuple[int, Tensor]] = field(default_factory=list)
    backends: set[str] = field(default_factory=set)

    def enter(self, block: int, *_: Any) -> None:
        if block in self.entered and self.wanted:
            raise ValueError(f"cannot follow {self.anatomy.name}: it runs layer {block} more than once")
        self.block = block
        self.entered.add(block)

    def leave(self, *_: Any) -> None:
        block, self.block, self.calls = self.block, None, []
        if block == self.last:
            raise StopPass

    def expect(self) -> tuple[Tensor, int]:
        """The real queries and the number of keys of the next call."""
        mask = self.inputs["attention_mask"]
        if self.block is None or self.anatomy.stack in (None, "encoder"):
            return mask.bool(), mask.shape[1]
        queries = self.inputs["decoder_attention_mask"].bool()
        return queries, mask.shape[1] if self.calls else queries.shape[1]

    def layer_of(self, call: Call) -> int | None:
        """None for a call outside the stack."""
        if self.anatomy.blocks is None:
            return self.count
        if self.block is None:
            return None
        if self.anatomy.stack in ("decoder", "cross"):
            return self.block if len(self.calls) == (self.anatomy.stack == "cross") else None
        if self.calls and not self.calls[0](call):  # DiffLlama applies one pattern to two sets of values
            raise ValueError(f"cannot follow {self.anatomy.name}: layer {self.block} has several attention patterns")
        return None if self.calls else self.block

    def visit(self, call: Call) -> None:
        layer = self.layer_of(call)
        real, keys = self.expect()
        self.count += 1
        if self.block is not None:
            self.calls.append(call.recogniser())
        if layer is None:
            return
        batch, heads, queries, call_keys = call.shape
        if (
            (batch, queries, call_keys) != (*real.shape, keys)
            or heads > self.anatomy.heads
            or layer >= self.anatomy.layers
        ):
            raise CannotFollow(f"layer {layer} attends in the shape {list(call.shape)}, not per head and token")
        if isinstance(call, FusedCall) and layer == self.last:
            call.v = None
        if layer in self.wanted:
            self.observe(layer, call)
            self.wanted.remove(layer)
        elif isinstance(call, FusedCall) and layer != self.last:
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
                hint = "; float16 overflows easily, so try float32" * (self.anatomy.dtype is torch.float16)
                raise ValueError(f"the attention of layer {layer} meets non-finite activations (NaN or inf){hint}")


class Runner:
    """Runs passes over one model. Unless a backend was named, what the kernels cannot follow goes the eager route."""

    def __init__(self, anatomy: Anatomy, backend: str | None = None) -> None:
        if backend is not None and backend not in (*BACKENDS, "eager"):
            raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}, eager")
        self.anatomy, self._asked = anatomy, backend
        self.eager_because: str | None = None  # why the kernels could not follow the model
        if anatomy.off_interface and backend in BACKENDS:
            raise self._refusal(OFF_INTERFACE)
        if anatomy.off_interface:
            self.eager_because = OFF_INTERFACE
        self.backends: set[str] = set()  # those that ran

    def observe(self, inputs: Inputs, layers: Collection[int], observe: Observer) -> None:
        """Shows `observe` the attention of those of `layers` that have any, and ends the pass after the last."""
        self._run(self.anatomy.body, inputs, set(layers), observe, max(layers))

    def forward(
        self, inputs: Inputs, layers: Collection[int] = (), observe: Observer = lambda layer, call: None
    ) -> Any:
        """The whole model's output; None if a hook ended the pass with StopPass."""
        return self._run(self.anatomy.model, inputs, set(layers), observe, None)

    def forward_with_gradients(self, inputs: Inputs) -> Any:
        """As `forward`, on the model's own attention: the kernels have no backward pass."""
        with prepared(self.anatomy.model), suppress(StopPass):
            return call_model(self.anatomy, self.anatomy.model, inputs)
        return None

    def _run(self, module: nn.Module, inputs: Inputs, wanted: set[int], observe: Observer, last: int | None) -> Any:
        try:
            return self._attempt(module, _Pass(self.anatomy, inputs, wanted, observe, last))
        except CannotFollow as reason:
            if self.eager_because or self._asked or self.anatomy.config is None:
                raise self._refusal(str(reason)) from None
            self.eager_because = str(reason)
        return self._run(module, inputs, wanted, observe, last)

    def _refusal(self, reason: str) -> ValueError:
        route = f" with the {self._asked!r} backend" if self._asked else ""
        hint = "; leave backend= out to use its eager attention" * (self._asked in BACKENDS)
        return ValueError(f"cannot follow {self.anatomy.name}{route}: {reason}{hint}")

    def _attempt(self, module: nn.Module, current: _Pass) -> Any:
        anatomy, output, had_work = self.anatomy, None, bool(current.wanted)
        with prepared(anatomy.model) as modules, torch.no_grad(), ExitStack() as stack:
            for index, block in enumerate(anatomy.blocks or ()):
                stack.enter_context(block.register_forward_pre_hook(partial(current.enter, index)))
                stack.enter_context(block.register_forward_hook(current.leave))
            if anatomy.config is None:
                stack.enter_context(Interception(current.visit, current.expect, self._asked, None))
            elif self.eager_because or self._asked == "eager":
                self._check_eager_fits(current.inputs)
                stack.enter_context(implementation(modules, "eager"))
                stack.enter_context(Interception(current.visit, current.expect, self._asked, anatomy.heads))
            else:
                stack.enter_context(fused_attention(modules, current.visit, self._asked))
            with suppress(StopPass):
                output = call_model(anatomy, module, current.inputs)
        if had_work and not current.backends:
            fused = anatomy.config is not None and not self.eager_because and self._asked != "eager"
            raise CannotFollow(OFF_INTERFACE if fused else "the layers asked for have no softmax attention over tokens")
        current.check_finite()
        self.backends |= current.backends
        return output

    def _check_eager_fits(self, inputs: Inputs) -> None:
        batch, length = len(inputs["input_ids"]), max(tensor.shape[1] for tensor in inputs.values())
        size = 3 * batch * self.anatomy.heads * length**2 * 4  # logits, masked logits and weights
        what = f"{self.anatomy.name} needs its eager attention, which at {length:,} tokens"
        check_fits(what, size, "use shorter sequences", self.anatomy.device)
