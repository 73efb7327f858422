"""Running part of a model: its upper blocks on a saved residual stream, or just what follows the last block.

The model's own forward still runs, with the other blocks switched off, so no family needs code of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from headscope.engine.forward import MODEL_LOCK, Inputs, Runner, StopPass
from headscope.engine.patching import replaced

_LOGITS_PER_CHUNK = {"cpu": 8_000_000}  # just under the size above which malloc maps fresh pages for every tensor
_LOGITS_PER_CHUNK_ELSEWHERE = 2**27
_CHUNK_POSITIONS = (64, 4096)
_VERIFIED: WeakSet[nn.Module] = WeakSet()


class Replay:
    def __init__(self, runner: Runner, last: int | None = None) -> None:
        """With `last`, the model ends after that block, and gives no logits."""
        anatomy = runner.anatomy
        if last is None and anatomy.stack is not None:
            raise ValueError(f"{anatomy.name} is an encoder-decoder; use headscope.ablate around its own forward")
        if anatomy.blocks is None:
            raise ValueError(f"{anatomy.name} has no list of blocks; use headscope.ablate around its own forward")
        if last is None and anatomy.config is not None and anatomy.model.get_output_embeddings() is None:  # type: ignore[operator]
            raise ValueError(f"{anatomy.name} gives no logits; load it with its language-model head")
        self.runner, self._blocks = runner, list(anatomy.blocks)[: None if last is None else last + 1]
        if len(set(self._blocks)) < len(self._blocks):
            raise self._refusal("it runs a block more than once")
        self._resumable: bool | None = None
        self._extra_outputs: int | None = None  # None where a block returns a bare tensor
        logits = _LOGITS_PER_CHUNK.get(anatomy.device.type, _LOGITS_PER_CHUNK_ELSEWHERE)
        fewest, most = _CHUNK_POSITIONS
        self.chunk = min(max(logits // (anatomy.vocabulary or 50_000), fewest), most)  # positions unembedded at once
        if last is None and anatomy.model not in _VERIFIED and not _is_hooked(anatomy.model):
            self._verify()
            _VERIFIED.add(anatomy.model)

    def _verify(self) -> None:
        """The model's logits must follow from its last block's output, token by token. Looped models' do not."""
        anatomy = self.runner.anatomy
        ids = torch.arange(3, 6)[None] % (anatomy.vocabulary or 2)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        ours = self.logits(self.resume(inputs)[0])[-1]
        theirs = _logits_of(self.runner.forward(inputs)).flatten()[-len(ours) :].float()
        tolerance = 1e-3 if anatomy.dtype.itemsize >= 4 and not torch.is_autocast_enabled(ours.device.type) else 0.05
        ours, theirs = (logits.nan_to_num(0, 0, 0) for logits in (ours, theirs))
        if (ours - theirs).abs().max() > tolerance * theirs.abs().max():
            raise self._refusal("its logits do not follow from one run of its blocks")

    def _refusal(self, reason: str) -> ValueError:
        name = self.runner.anatomy.name
        return ValueError(f"cannot replay {name}: {reason}; use headscope.ablate around its own forward")

    def residuals(self, inputs: Inputs, run: Callable[[Inputs], Any] | None = None) -> list[Tensor]:
        """The residual stream [b, t, d] after each block, from a pass that ends there."""
        with self._watching(self._blocks) as kept:
            (run or self.runner.forward)(inputs)
        return list(kept.values())

    def resume(
        self, inputs: Inputs, layer: int = 0, before: Tensor | None = None, run: Callable[[Inputs], Any] | None = None
    ) -> Tensor:
        """The last block's output, where `before` is the output of block `layer - 1`."""
        with self._skipping(layer, before), self._watching(self._blocks[-1:]) as kept:
            (run or self.runner.forward)(inputs)
        return kept[self._blocks[-1]]

    def resumes_exactly(self, inputs: Inputs, residuals: list[Tensor]) -> bool:
        """False where blocks hand on more than the residual stream, such as shared keys. It is tried once."""
        if self._resumable is None and len(residuals) > 1:
            try:
                self._resumable = torch.equal(self.resume(inputs, len(residuals) - 1, residuals[-2]), residuals[-1])
            except (KeyError, TypeError, AttributeError):
                self._resumable = False
        return bool(self._resumable)

    def logits(self, residual: Tensor, run: Callable[[Inputs], Any] | None = None) -> Tensor:
        """[n, vocabulary] from the last block's outputs [n, d], each passed as a sequence of one token."""
        ones = torch.ones(len(residual), 1, dtype=torch.long)
        with self._skipping(len(self._blocks), residual[:, None]):
            output = (run or self.runner.forward)({"input_ids": ones * 0, "attention_mask": ones})
        return _logits_of(output).reshape(len(residual), -1).float()

    @contextmanager
    def _watching(self, blocks: list[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
        kept: dict[nn.Module, Tensor] = {}  # a pass that falls back to eager attention starts again

        def keep(block: nn.Module, _: Any, output: Any) -> None:
            self._extra_outputs = None if isinstance(output, Tensor) else len(output) - 1
            kept[block] = output if isinstance(output, Tensor) else output[0]
            if kept[block].dim() != 3:
                raise self._refusal(f"its blocks hand on {list(kept[block].shape)}, not [batch, length, width]")
            if block is blocks[-1]:
                raise StopPass

        with MODEL_LOCK, ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_hook(keep))
            yield kept

    @contextmanager
    def _skipping(self, count: int, residual: Tensor | None) -> Iterator[None]:
        def skip(last: bool, *args: Any, **kwargs: Any) -> Any:
            # The last gives a copy, since a block may add to its input in place.
            output = residual.clone() if last and residual is not None else residual
            return output if self._extra_outputs is None else (output, *[None] * self._extra_outputs)

        # This is the slot that Module.compile fills: it stands in for the hooks as well as for forward.
        stubs = {block: partial(skip, index == count - 1) for index, block in enumerate(self._blocks[:count])}
        with MODEL_LOCK, replaced("_compiled_call_impl", stubs):
            yield


def _is_hooked(model: nn.Module) -> bool:
    """A hook may count on the shape of the user's batch, so it must not see any other."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def _logits_of(output: Any) -> Tensor:
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    return output[0] if logits is None else logits
