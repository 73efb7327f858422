"""Where the tokens of the user's own forward passes stand: in a prompt, or after it, with or without a KV cache."""

import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from headscope.batches.layout import Layout, Prompt
from headscope.batches.media import media_keys, patches_in, real_tokens
from headscope.models.sighting import Patches
from headscope.models.structure import Anatomy
from headscope.models.walking import forward_signature, modules_of


def entrances(anatomy: Anatomy) -> list[nn.Module]:
    """The modules through which the stack's tokens may come in, outermost first."""
    if anatomy.config is None:
        return [anatomy.model]
    outermost = anatomy.holder if anatomy.stack or anatomy.runs_alone else anatomy.model
    takes = {"input_ids"} if anatomy.reads_ids else set(media_keys(dict.fromkeys(anatomy.arguments, True)))
    return [
        module
        for module in modules_of(outermost)
        if module is outermost
        or (
            "config" in vars(module)
            and takes & forward_signature(module).parameters.keys()
            and anatomy.blocks in module.modules()
        )
    ]


def calling_frames(module_name: str, thread: threading.Thread | None = None) -> Iterator[FrameType]:
    """The calls that are now running in that module, innermost first; by default this thread's."""
    top = sys._getframe(1) if thread is None else sys._current_frames().get(thread.ident or 0)
    frames = (frame for frame, _ in traceback.walk_stack(top)) if top else ()
    return (frame for frame in frames if frame.f_globals.get("__name__") == module_name)


def generation_frames(anatomy: Anatomy) -> list[FrameType]:
    """Those of this thread's outermost `generate` on the model, which is the last; none if that is not the caller.

    Replacing the method would miss a call of one that was bound earlier.
    """
    frames, frame = list[FrameType](), sys._getframe()
    # A logits processor may run the model on a prompt of its own.
    while frame.f_back and (name := frame.f_globals.get("__name__")) != "transformers.generation.logits_process":
        if name == "transformers.generation.utils":
            frames.append(frame)
        frame = frame.f_back
    while frames and not (
        frames[-1].f_code.co_name == "generate" and anatomy.holder in frames[-1].f_locals["self"].modules()
    ):
        frames.pop()
    return frames


def arguments_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return forward_signature(module).bind_partial(*args).arguments | kwargs if args else kwargs


class Given(NamedTuple):
    """The prompts of a call."""

    real: Tensor  # [B, T]
    prompts: list[Prompt]  # one for each row; none if some of their ids were not seen
    copies: int = 1  # `generate` repeats each of its rows, for beams or several answers
    patches: Sequence[Patches | None] = ()  # for each row, where its tokens are made from an image

    def layout(self, first: int = 0, count: int | None = None) -> Layout:
        return replace(Layout.of_prompt(self.real, first, count), copies=self.copies).with_prompts(self.prompts)


@dataclass
class Step:
    """One call of the model."""

    cached: int  # the columns before its own
    mask: Any
    prompt: Given | None  # None until its width is known, if the call begins one
    ids: Any = None  # likewise only if it begins one
    shape: Sequence[int] = ()  # of its own tokens
    source: Any = None  # for cross-attention: the encoder's mask, rows and columns


class Steps:
    """A prompt is what `generate` was given. Outside that, it is all tokens up to the end of the first call in the
    block that adds to a cache, or of a call without one."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._prompts = WeakIdKeyDictionary()  # by cache
        self._latest: list[Prompt] = []

    def begin(self, given: dict[str, Any]) -> Step:
        """From `arguments_of` a call."""
        if not self._anatomy.reads_ids and self._anatomy.config is not None:
            real = real_tokens(given, self._anatomy)
            return Step(0, None, Given(real, [], patches=patches_in(given, self._anatomy)), shape=real.shape)
        step, tokens = self._step(given), (given.get(name) for name in ("inputs_embeds", "input_ids", *given))
        step.shape = next((x.shape[:2] for x in tokens if isinstance(x, Tensor)), ())
        if self._anatomy.stack == "cross" and (states := given.get("encoder_hidden_states")) is not None:
            step.source = given.get("encoder_attention_mask"), *states.shape[:2]
        return step

    def _step(self, given: dict[str, Any]) -> Step:
        cache, mask = next(caches_in(given.values()), None), given.get("attention_mask")
        cached = 0 if cache is None else _cached_columns(cache)
        if self._anatomy.generates and (frames := generation_frames(self._anatomy)):
            return Step(cached, None, self._given_to_generate(frames[-1].f_locals))
        if cached and cache in self._prompts and self._prompts[cache].real.shape[1] <= cached:
            return Step(cached, None, self._prompts[cache])
        mask = mask.cpu() if isinstance(mask, Tensor) and mask.dim() == 2 else mask
        return Step(cached, mask, None, self.ids_in(given))

    def ids_in(self, given: dict[str, Any]) -> Tensor | None:
        first = next(iter(given.values()), None) if self._anatomy.config is None else None
        return _ids_on_host(given.get("input_ids", first)) if self._anatomy.reads_ids else None

    def layout(self, step: Step, rows: int, count: int) -> Layout:
        """Of a call over `count` new tokens in each row."""
        if step.prompt is None or len(step.prompt.real) != rows:
            real = self._real_tokens(step.mask, rows, step.cached + count)
            step.prompt, step.mask = self._given(real, step.ids), None
        return step.prompt.layout(step.cached, count)

    def keys(self, step: Step, queries: Layout) -> Layout:
        """Of all the columns up to that call's last; or of the encoder's, for cross-attention."""
        assert step.prompt is not None
        if self._anatomy.stack == "cross":
            return Given(self.source(step), [], step.prompt.copies).layout()
        return step.prompt.layout(0, step.cached + queries.positions.shape[1])

    def source(self, step: Step) -> Tensor:
        """[B, S]: the encoder's real tokens."""
        return self._real_tokens(*step.source)

    def end(self, step: Step, arguments: Iterable[Any], output: Any) -> None:
        for cache in caches_in(arguments, output) if step.prompt is not None else ():
            self._prompts[cache] = step.prompt

    def _given(self, real: Tensor, ids: Tensor | None) -> Given:
        """The steps of a `generate` share their `Prompt`s, so that text is looked for once."""
        if ids is None or ids.shape != real.shape:
            return Given(real, [])
        rows, latest = [row[mask] for row, mask in zip(ids, real, strict=True)], self._latest
        if len(rows) != len(latest) or not all(map(torch.equal, rows, (torch.as_tensor(x.ids) for x in latest))):
            self._latest = list(map(Prompt, rows))
        return Given(real, self._latest)

    def _real_tokens(self, mask: Any, rows: int, width: int) -> Tensor:
        if mask is None:
            return torch.ones(rows, width, dtype=torch.bool, device="cpu")
        if not isinstance(mask, Tensor) or mask.shape != (rows, width):
            got = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
            raise ValueError(
                f"to place tokens, headscope needs an attention_mask of the shape [batch, length] = {[rows, width]}, "
                f"and {self._anatomy.name} was given {got}"
            )
        return mask.bool().cpu()

    def _given_to_generate(self, call: dict[str, Any]) -> Given:
        """Its passes may hold less than the prompt, or more, or no mask."""
        ids, options = call["input_ids"], call["model_kwargs"]
        mask = options.get("decoder_attention_mask" if self._anatomy.stack else "attention_mask")
        width = (ids if ids.shape[1] else options["inputs_embeds"]).shape[1]
        if not self._anatomy.stack:  # a mask of all ones is dropped, and only its length is kept
            width = getattr(call["generation_config"], "_mask_length", None) or width
        real = self._real_tokens(mask, len(ids), width if mask is None else mask.shape[-1])
        config = call["generation_config"]
        return self._given(real, _ids_on_host(ids))._replace(
            copies=max(config.num_beams or 1, config.num_return_sequences or 1)
        )


def _cached_columns(cache: Any) -> int:
    """A cache answers for its first layer, which in RecurrentGemma holds nothing."""
    layers = (layer for layer in getattr(cache, "layers", ()) if getattr(layer, "keys", None) is not None)
    return int(cache.get_seq_length()) or int(next(layers, cache).get_seq_length())


def _ids_on_host(ids: Any) -> Tensor | None:
    return ids.cpu() if isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point() else None


def caches_in(arguments: Iterable[Any], output: Any = None) -> Iterator[Any]:
    returned = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ()
    return (value for value in (*arguments, *returned) if hasattr(value, "get_seq_length"))


def check_keys_held(anatomy: Anatomy, keys: int, columns: int) -> None:
    """Only a sliding window's cache is known to keep just the last of a row's columns."""
    if keys < columns and keys < (anatomy.window or columns):
        raise ValueError(
            f"the cache of {anatomy.name} holds {keys} keys of {columns} tokens, and does not say which; use a dynamic "
            "or a static cache"
        )
