"""Running part of a model: its upper blocks on a saved residual stream, or just what follows the last block.

The model's own forward still runs, with the other blocks switched off, so no family needs code of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headscope.models.forward import MODEL_LOCK, Inputs, Runner, StopPass
from headscope.models.patching import replaced

_LOGITS_PER_CHUNK = {"cpu": 8_000_000}  # just under the size above which malloc maps fresh pages for every tensor
_LOGITS_PER_CHUNK_ELSEWHERE = 2**27
_CHUNK_POSITIONS = (64, 4096)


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
        self._resumable: bool | None = None
        self._extra_outputs: int | None = None  # None where a block returns a bare tensor
        logits = _LOGITS_PER_CHUNK.get(anatomy.device.type, _LOGITS_PER_CHUNK_ELSEWHERE)
        fewest, most = _CHUNK_POSITIONS
        self.chunk = min(max(logits // (anatomy.vocabulary or 50_000), fewest), most)  # positions unembedded at once

    def residuals(self, inputs: Inputs, run: Callable[[Inputs], Any] | None = None) -> list[Tensor]:
        """The residual stream [b, t, d] after each block, from a pass that ends there."""
        kept: list[Tensor] = []
        with self._watching(self._blocks, kept):
            (run or self.runner.forward)(inputs)
        return kept

    def resume(
        self, inputs: Inputs, layer: int = 0, before: Tensor | None = None, run: Callable[[Inputs], Any] | None = None
    ) -> Tensor:
        """The last block's output, where `before` is the output of block `layer - 1`."""
        kept: list[Tensor] = []
        with self._skipping(layer, before), self._watching(self._blocks[-1:], kept):
            (run or self.runner.forward)(inputs)
        return kept[0]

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
        logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
        logits = output[0] if logits is None else logits
        return logits.reshape(len(residual), -1).float()

    @contextmanager
    def _watching(self, blocks: list[nn.Module], kept: list[Tensor]) -> Iterator[None]:
        def keep(block: nn.Module, _: Any, output: Any) -> None:
            self._extra_outputs = None if isinstance(output, Tensor) else len(output) - 1
            kept.append(output if isinstance(output, Tensor) else output[0])
            if block is blocks[-1]:
                raise StopPass

        with MODEL_LOCK, ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_hook(keep))
            yield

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
