"""Where the tokens of the user's own forward passes stand: in a prompt, or after it, with or without a KV cache."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from headscope.batches.layout import Layout
from headscope.models.structure import Anatomy


def entrances(anatomy: Anatomy) -> list[nn.Module]:
    """The modules through which the stack's tokens may come in, outermost first."""
    if anatomy.config is None:
        return [anatomy.model]
    outermost = anatomy.model if anatomy.stack is None else anatomy.holder
    return [
        module
        for module in outermost.modules()
        if module is outermost
        or (
            "config" in vars(module)
            and "input_ids" in inspect.signature(module.forward).parameters
            and any(part is anatomy.blocks for part in module.modules())
        )
    ]


def calling_frames(module_name: str) -> Iterator[FrameType]:
    """This thread's calls that are now running in that module, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in frames if frame.f_globals.get("__name__") == module_name)


class Steps:
    """Follows one stack through the user's calls."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._prompt = torch.ones(0, 0, dtype=torch.bool)  # [B, T]: the real tokens of the latest prompt
        self._reached = 0  # the columns that have been run from that prompt on
        self._generating = False
        self._first_ids: Any = None  # the ids with which the latest `generate` began

    def note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, Any]:
        """The cached columns and the mask of a call that is about to run, and to add to its cache."""
        given = inspect.signature(module.forward).bind_partial(*args).arguments | kwargs
        caches = [value for value in given.values() if hasattr(value, "get_seq_length")]
        mask = given.get("attention_mask")
        on_host = mask.cpu() if isinstance(mask, Tensor) and mask.dim() == 2 else mask  # not later, between layers
        self._generating = self._follow_generate()
        return int(caches[0].get_seq_length()) if caches else 0, on_host

    def layout(self, cached: int, mask: Any, rows: int, count: int) -> Layout:
        """Of a call over `count` new tokens in each row."""
        continues = cached and len(self._prompt) == rows and self._prompt.shape[1] <= cached <= self._reached
        if not self._generating and not continues:
            self._prompt, self._reached = self._real_tokens(mask, rows, cached + count), 0
        self._reached = max(self._reached, cached + count)
        return Layout.of_prompt(self._prompt, cached, count)

    def _real_tokens(self, mask: Any, rows: int, width: int) -> Tensor:
        if mask is None:
            return torch.ones(rows, width, dtype=torch.bool)
        if not isinstance(mask, Tensor) or mask.shape != (rows, width):
            got = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
            raise ValueError(
                f"an edit by position needs an attention_mask of the shape [batch, length] = {[rows, width]}, and "
                f"{self._anatomy.name} was given {got}"
            )
        return mask.bool().cpu()

    def _follow_generate(self) -> bool:
        """Takes the prompt from a running `generate`, whose passes may hold less than that, or more, or no mask.

        Reading its variables finds it however it was called, which replacing the method would not.
        """
        calls = (f.f_locals for f in calling_frames("transformers.generation.utils") if f.f_code.co_name == "generate")
        ours = [call for call in calls if self._anatomy.holder in call["self"].modules()]
        if not ours or self._anatomy.stack == "encoder":
            return False
        ids, options = ours[-1]["input_ids"], ours[-1]["model_kwargs"]
        if ids is not self._first_ids:
            mask = options.get("decoder_attention_mask" if self._anatomy.stack else "attention_mask")
            width = (ids if ids.shape[1] else options["inputs_embeds"]).shape[1]
            if not self._anatomy.stack:  # a mask of all ones is dropped, and only its length is kept
                width = getattr(ours[-1]["generation_config"], "_mask_length", None) or width
            self._prompt = self._real_tokens(mask, len(ids), width if mask is None else mask.shape[-1])
            self._first_ids, self._reached = ids, 0
        return True
