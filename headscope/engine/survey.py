"""Finding out how a model can be run, by running a short input both its own way and ours.

All of it happens on twins with no hooks, and `remember` keeps each answer for as long as the model stays the same.
"""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from headscope.batches.layout import Feed
from headscope.batches.sequences import MicroBatch, TokenSequence
from headscope.core.transfers import to_device
from headscope.engine.calls import Call, CannotFollow
from headscope.engine.edits import Edit, StopPass
from headscope.engine.interface import OFF_INTERFACE, own_attention_function
from headscope.engine.rig import HALF, Rig, Route
from headscope.models.structure import Anatomy
from headscope_kernels.attention import BACKENDS, PatternRequest, Request

Answer = TypeVar("Answer")

_SAMPLE_LENGTH, _OWN_MODULE_LENGTH = 24, 3
_REMEMBERED_STATES = 8
# The error, relative to a token's state, that rounding stays under. A wrong mask, scale or position lands far above.
_ROUNDING: dict[Any, float] = {torch.float16: 0.02, torch.bfloat16: 0.1}
_FLOAT32_ROUNDING = 0.001
_SHORTENED = {"tf32": torch.float16, "bf16": torch.bfloat16}  # float32 products that round as these do
# Half precision changes how a model attends if it moves more than this share of some head's weight.
# In GPT-2, SmolLM2, BERT and T5 it moves at most 0.023, and in Pythia 0.14 or more.
_MOVED_WEIGHT = 0.05

_MEMORY: WeakKeyDictionary[nn.Module, dict[int, dict[Hashable, Any]]] = WeakKeyDictionary()


class Finding(NamedTuple):
    route: Route
    heads: dict[int, int]  # how many each layer with attention has
    because: str | None = None  # why the route is not the fused one


class Survey:
    """The questions about one model. `like` is a sequence of the user's, whose form the sample takes."""

    def __init__(self, anatomy: Anatomy, modules: list[nn.Module]) -> None:
        self.anatomy = anatomy
        states = _MEMORY.setdefault(anatomy.wrapper, {})
        self._known = states.setdefault(_state(anatomy, modules), {})
        for oldest in list(states)[:-_REMEMBERED_STATES]:
            states.pop(oldest, None)

    def remember(self, question: Hashable, find: Callable[[], Answer]) -> Answer:
        """An answer must hold no module, which would keep the model alive."""
        if question not in self._known:
            with torch.no_grad():
                self._known[question] = find()
        return self._known[question]

    def sample(self, like: TokenSequence | None, *, shorter_by: int = 0, is_source: bool = False) -> TokenSequence:
        """The start of `like`, and then other tokens."""
        anatomy = self.anatomy
        length = min(_OWN_MODULE_LENGTH if anatomy.config is None else _SAMPLE_LENGTH, anatomy.max_length or 2**30)
        columns = torch.arange(max(length - shorter_by, 1))
        size = min(anatomy.vocabulary or 1, 2000)
        ids = size // 8 + columns * 7919 % (size - size // 4)  # special ids stand at a vocabulary's ends
        source = None
        if anatomy.stack in ("decoder", "cross") and not is_source:  # of another length, so that no shape is mistaken
            source = self.sample(like and like.source, shorter_by=shorter_by + 3, is_source=True)
        if like is None:
            return TokenSequence(ids, 0, columns, source=source)
        own = min(len(like), length * 2 // 3, len(columns))
        index = columns.clamp(max=len(like) - 1)
        extras = {name: x[index] if isinstance(x, Tensor) else x for name, x in like.extras.items()}
        if "attention_mask" in extras:
            extras["attention_mask"] = (columns != 2).long()
        ids = torch.cat([like.ids[:own], ids[own:]])
        return TokenSequence(ids, 0, columns, None, extras, source)

    def feed(self, like: TokenSequence | None) -> Feed:
        return MicroBatch([self.sample(like)]).feed

    def own_rig(self, upcast: bool = False) -> Rig:
        return Rig(self.anatomy, Route("unseen", upcast=upcast))

    def tolerance(self, route: Route) -> float:
        anatomy = self.anatomy
        if anatomy.arithmetic in HALF and not route.upcast:
            return _ROUNDING[anatomy.arithmetic]
        products = (torch.backends.cuda if anatomy.device.type == "cuda" else torch.backends.mkldnn).matmul
        return _ROUNDING.get(_SHORTENED.get(products.fp32_precision), _FLOAT32_ROUNDING)

    def reads(self, name: str, like: TokenSequence) -> bool:
        """Whether the model does anything with this key of the batch."""
        anatomy, value = self.anatomy, like.extras[name]

        def state(extras: dict[str, Any]) -> Tensor | None:
            with failure_as_reason() as _:
                return final_state(self.own_rig(), self.feed(dataclasses.replace(like, extras=extras)))
            return None

        def find() -> bool:
            without, given, nonsense = state({}), state({name: value}), state({name: object()})
            changed = without is None or any(x is None or distance(x, without) > 1e-5 for x in (given, nonsense))
            return given is not None and changed

        if anatomy.config is None:
            return False
        named = name in self.remember("parameters", lambda: set(inspect.signature(anatomy.model.forward).parameters))
        return named or self.remember(("reads", name, None if isinstance(value, Tensor | list) else repr(value)), find)

    def find_route(
        self, like: TokenSequence | None, backend: str | None, upcast: bool, ruled_out: dict[str, str]
    ) -> Finding:
        """The first route that gives the model's own result. If none can follow its attention, "unseen"."""
        anatomy, feed, reasons = self.anatomy, self.feed(like), list[str]()
        with failure_as_reason() as failure:
            truth = final_state(self.own_rig(upcast), feed)
        if failure:
            raise ValueError(f"cannot follow {anatomy.name}: its own forward fails on a short input: {failure[0]}")
        for attention in self._attentions(backend):
            for faster in (False,) if backend == "eager" else (True, False):
                route, heads = Route(attention, faster, upcast), dict[int, int]()
                rig, count = Rig(anatomy, route, backend), partial(_count_heads, heads)
                with failure_as_reason() as failure:
                    if attention in ruled_out:
                        raise CannotFollow(ruled_out[attention])
                    error = distance(final_state(rig, feed, count, set(range(anatomy.layers))), truth)
                    if not heads:
                        raise CannotFollow(
                            OFF_INTERFACE if attention == "fused" else "it has no softmax attention over tokens"
                        )
                    if error <= self.tolerance(route):
                        return Finding(route, heads, None if attention == "fused" else self._why_not_fused(reasons))
                if failure or not faster:
                    reasons.append(
                        failure[0] if failure else f"the {attention} route is off its own result by {error:.2g}"
                    )
                    break
        return Finding(
            Route("unseen", upcast=upcast), {}, reasons[0 if backend in BACKENDS else min(1, len(reasons) - 1)]
        )

    def _attentions(self, backend: str | None) -> list[Any]:
        if self.anatomy.config is None:
            return ["own"]
        # An attention function of the user's may differ from ours only on inputs longer than the sample.
        custom = not own_attention_function(self.anatomy.config).startswith("transformers.")
        order = ["own", "fused", "eager"] if custom else ["fused", "eager", "own"]
        return [each for each in order if each != ("fused" if backend == "eager" else "eager" if backend else None)]

    def _why_not_fused(self, reasons: list[str]) -> str | None:
        if self.anatomy.config is None or self._attentions(None)[0] == "fused":
            return next(iter(reasons), None)
        return "it has an attention function of its own"

    def needs_float32(self) -> bool:
        """Whether the weights' half precision changes how the model attends."""
        anatomy = self.anatomy
        if anatomy.dtype not in HALF or anatomy.arithmetic is not anatomy.dtype:
            return False
        for attention in self._attentions(None):
            with failure_as_reason():
                half, single = (self._patterns(Route(attention, True, upcast)) for upcast in (False, True))
                moved = torch.cat([(a - b).abs().sum(2).mean(1).cpu() / 2 for a, b in zip(half, single, strict=True)])
                return not moved.max() <= _MOVED_WEIGHT and all(weights.isfinite().all() for weights in single)
        return False

    def _patterns(self, route: Route) -> list[Tensor]:
        found = []

        def observe(_: int, call: Call) -> None:
            indices = torch.arange(call.shape[1]), torch.arange(call.shape[2])[None], torch.zeros(1)
            heads, queries, shift = (to_device(index.int(), call.device) for index in indices)
            asked = PatternRequest(heads, queries, shift)
            found.append(call.measure(Request(patterns=(asked,))).patterns[0].weights[0].to(self.anatomy.device))

        final_state(Rig(self.anatomy, route), self.feed(None), observe, set(range(self.anatomy.layers)))
        return found

    def ignores_padding(self, like: TokenSequence | None, route: Route, backend: str | None) -> bool:
        """A padded row must give its unpadded result, and exactly the same whichever ids it is padded with."""
        short = self.sample(like, shorter_by=5)
        feed, length = MicroBatch([self.sample(like), short, short]).feed, len(short)
        for name in {"input_ids", "decoder_input_ids"} & feed.inputs.keys():
            feed.inputs[name][2, length:] = feed.inputs[name][0, length:]
        with failure_as_reason():
            truth = final_state(self.own_rig(route.upcast), MicroBatch([short]).feed)
            _, first, second = final_state(Rig(self.anatomy, route, backend), feed)[:, None, :length]
            return distance(first, truth) <= self.tolerance(route) and distance(first, second) <= 1e-5
        return False

    def predicts_masked(self, like: TokenSequence | None, route: Route) -> bool:
        """It does if its tokens see later ones, unless its own loss shifts the labels all the same."""
        rig, feed = self.own_rig(route.upcast), self.feed(like)
        ids = feed.inputs["input_ids"]
        other = Feed(feed.inputs | {"input_ids": torch.cat([ids[:, :2], ids[:, 2:].flip(1)], 1)}, feed.layout)
        with failure_as_reason():
            first, second = (logits_of(rig.run(each))[:, :2] for each in (feed, other))
            if distance(first, second) <= self.tolerance(route) / 100:
                return False
            with failure_as_reason():
                output = rig.run(feed, labels=(labels := to_device(ids, first.device)))
                logits = logits_of(output)[0].float()
                in_place, shifted = F.cross_entropy(logits, labels[0]), F.cross_entropy(logits[:-1], labels[0, 1:])
                return bool((output.loss - in_place).abs() < (output.loss - shifted).abs())
            return True
        return False


def _state(anatomy: Anatomy, modules: list[nn.Module]) -> int:
    """Changes with all that the answers depend on, other than the values of the weights."""
    code = [(type(module), type(module).forward, id(vars(module).get("forward"))) for module in modules]
    weights = [(w.shape, w.dtype) for module in modules for w in module._parameters.values() if w is not None]
    attention = anatomy.config and own_attention_function(anatomy.config)
    return hash((*code, *weights, attention, anatomy.stack, anatomy.device, anatomy.arithmetic))


def _count_heads(heads: dict[int, int], layer: int, call: Call) -> None:
    heads[layer] = call.shape[1]


@contextmanager
def failure_as_reason() -> Iterator[list[str]]:
    """Ends the block at an error, and puts its text in the list. Models fail in many ways on what they do not take."""
    reasons: list[str] = []
    try:
        yield reasons
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reasons.append(str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"[:200])


def final_state(rig: Rig, feed: Feed, observe: Any = None, wanted: set[int] | None = None) -> Tensor:
    """The last block's output or, where there is none to be had, the model's."""
    anatomy, kept = rig.anatomy, []

    def keep(_: int, output: Any, __: Any) -> None:
        kept.append(output)
        raise StopPass

    last = {0: anatomy.blocks[-1]} if anatomy.blocks else {}
    output = rig.run(feed, [Edit(anatomy, last, False, keep, only_reads=True)], observe, wanted)
    return next(leaf for leaf in tree_leaves([*kept, output]) if isinstance(leaf, Tensor))


def logits_of(output: Any) -> Tensor:
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    return output[0] if logits is None else logits


def distance(found: Tensor, truth: Tensor) -> float:
    """The error in a token's vector relative to its length, averaged over the tokens whose truth is finite."""
    if found.shape != truth.shape:
        return float("inf")
    found, truth = found.float(), truth.float().to(found.device)
    errors = ((found - truth).norm(dim=-1) / truth.norm(dim=-1).clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)
    return errors.where(truth.isfinite().all(-1), 0).mean().item()
