"""Where the tokens of the user's own forward pass stand: in the prompt, or after it in a KV cache."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from headscope.models.structure import Anatomy

# Set where a pass holds answers after its prompts: [B, T], True on the prompts' real tokens.
PROMPT_TOKENS: ContextVar[Tensor | None] = ContextVar("PROMPT_TOKENS", default=None)
# The same as a batch's labels suggest it. Ablation ignores this, since its positions count through the whole row.
BEFORE_LABELS: ContextVar[Tensor | None] = ContextVar("BEFORE_LABELS", default=None)


@contextmanager
def marking_prompts(tokens: Tensor | None, mark: ContextVar[Tensor | None] = PROMPT_TOKENS) -> Iterator[None]:
    before = mark.set(tokens)
    try:
        yield
    finally:
        mark.reset(before)


def is_watched(anatomy: Anatomy) -> bool:
    """Whether a hook reads keyword arguments. Edits by position do, and count on one sequence to a row."""
    return any(module._forward_pre_hooks_with_kwargs for module in anatomy.model.modules())


@dataclass
class Step:
    cached: int = 0  # columns before this pass's own
    mask: Tensor | None = None  # the attention mask of the prompt, which is the last pass that had no cache to read
    _prompt: Tensor | None = None

    def prompt(self, z: Tensor) -> Tensor:
        """[B, T]: the prompt's real tokens. `z` [B, t, ...] is any activation of the current pass."""
        if (marked := PROMPT_TOKENS.get()) is not None:
            return marked
        if not self.cached:
            self._prompt = torch.ones(z.shape[:2], dtype=torch.bool) if self.mask is None else self.mask
        if self._prompt is None:
            raise ValueError("this pass reads a cache that was filled outside the block, so its positions are unknown")
        return self._prompt

    def current(self, laid_out: Tensor, z: Tensor) -> Tensor:
        """The current pass's part of [B, T, ...], with zeros past the prompt."""
        part = laid_out[:, self.cached : self.cached + z.shape[1]]
        return torch.cat([part, part.new_zeros(len(part), z.shape[1] - part.shape[1], *part.shape[2:])], 1)


@contextmanager
def following_steps(anatomy: Anatomy, step: Step) -> Iterator[None]:
    """Keeps `step` up to date, from the arguments of the module that holds the layers."""
    holders = (module for module in anatomy.model.modules() if "config" in vars(module))
    holder = [anatomy.model, *(m for m in holders if any(part is anatomy.blocks for part in m.modules()))]
    # BERT's innermost holder gets a prepared mask: the innermost that takes ids gets the user's.
    module = [m for m in holder if m is anatomy.model or "input_ids" in inspect.signature(m.forward).parameters][-1]
    signature = inspect.signature(module.forward)

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = signature.bind_partial(*args).arguments | kwargs
        caches = [value for value in given.values() if hasattr(value, "get_seq_length")]
        step.cached = int(caches[0].get_seq_length()) if caches else 0
        mask = given.get("attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            raise ValueError(
                "an edit by position needs a [batch, length] attention_mask, which a static cache replaces"
            )
        if not step.cached:
            step.mask = None if mask is None else mask.bool().cpu()

    with module.register_forward_pre_hook(note, with_kwargs=True):
        yield
