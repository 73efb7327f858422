"""Finding out how a model can be run, by trials of its own way and ours. Each answer is kept while it holds."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headscope.batches.layout import Feed
from headscope.batches.sequences import MicroBatch, TokenSequence
from headscope.core.transfers import to_device
from headscope.engine.calls import Call, CannotFollow
from headscope.engine.excerpts import excerpts, made_up, noise_like
from headscope.engine.interface import OFF_INTERFACE, is_stock, own_attention_functions
from headscope.engine.rig import Rig, Route
from headscope.engine.trials import SAME, distance, failure_as_reason, final_state, logits_of, sample, with_other_ending
from headscope.models.hooks import STANDARD_FIELDS
from headscope.models.sighting import sight
from headscope.models.structure import Anatomy
from headscope.models.twin import HALF, PLAIN_TYPES
from headscope_kernels.attention import BACKENDS, PatternRequest, Request
from headscope_kernels.linalg import without_autocast

Answer = TypeVar("Answer")

_REMEMBERED_STATES, _REMEMBERED_ANSWERS = 8, 256
# The `distance` that rounding stays under. A wrong mask, scale or position lands far above float32's.
_ROUNDING = {torch.float16: 0.02, torch.bfloat16: 0.1}
_FLOAT32_ROUNDING = 0.001
_SHORTENED = {"tf32": torch.float16, "bf16": torch.bfloat16}  # float32 products that round as these do
# Half precision changes how a model attends if it moves more than this share of some head's weight.
# In GPT-2, SmolLM2, BERT and T5 it moves at most 0.023, and in Pythia 0.14 or more.
_MOVED_WEIGHT = 0.05

_MEMORY: WeakKeyDictionary[nn.Module, dict[int, dict[Hashable, Any]]] = WeakKeyDictionary()


class Finding(NamedTuple):
    route: Route  # as trials take it: in float32 wherever the model runs so, since half precision would hide a fault
    heads: dict[int, int]  # how many each layer with attention has
    because: str | None = None  # why the route is not the fused one
    hooks: bool = False  # the model does not run without the user's hooks, so trials have them too
    autocast: torch.dtype | None = None  # that which the model's own forward switches on


class Survey:
    """The questions about one model. `like` is a sequence of the user's, whose form the trials take."""

    def __init__(self, anatomy: Anatomy, modules: list[nn.Module], backend: str | None) -> None:
        self.anatomy, self._backend = anatomy, backend
        self._functions = own_attention_functions(anatomy.config, modules)
        states = _MEMORY.setdefault(anatomy.wrapper, {})
        self._known = states.setdefault(hash((*_state(anatomy, modules), *self._functions)), {})
        _forget_oldest(states, _REMEMBERED_STATES)

    def remember(self, question: Hashable, find: Callable[[], Answer]) -> Answer:
        """An answer must hold no module, which would keep the model alive."""
        if (answer := self._known.get(question, self)) is self:
            with torch.no_grad(), without_autocast():
                answer = self._known[question] = find()
            _forget_oldest(self._known, _REMEMBERED_ANSWERS)
        return answer

    def recall(self, question: Hashable) -> Any:
        """The answer that is remembered, or None."""
        return self._known.get(question)

    def feed(self, like: TokenSequence | None) -> Feed:
        return MicroBatch([sample(self.anatomy, self._excerpt(like))]).feed

    def _excerpt(self, like: TokenSequence | None) -> TokenSequence | None:
        """With as little of its images or audio as the model takes."""
        anatomy = self.anatomy
        if like is None and (anatomy.source or not anatomy.reads_ids):
            noise = self.remember("noise", partial(made_up, anatomy))
            like = dataclasses.replace(sample(anatomy, None), source=noise) if anatomy.source else noise
        if like is None or not (media := like.any_media):
            return like
        if media.alone:
            self.remember("noise", partial(noise_like, anatomy, media))
        ways = excerpts(media)

        def shortened(way: int, row: TokenSequence) -> TokenSequence:
            short = ways[way](anatomy, row.source or row, media)
            return dataclasses.replace(row, source=short) if row.source else short

        def first_taken() -> int:
            row = like.source or like
            row = dataclasses.replace(row, extras={n: x for n, x in row.extras.items() if n in anatomy.arguments})
            row = dataclasses.replace(like, source=row) if like.source else row
            for way in range(len(ways) - 1):
                with failure_as_reason():
                    self._own_result(MicroBatch([sample(anatomy, shortened(way, row))]).feed)
                    return way
            return len(ways) - 1

        padded = media.alone and not sight(anatomy, media.inputs).real.all()
        return shortened(self.remember(("excerpt", media.form, media.shapes, padded), first_taken), like)

    def rig(self, finding: Finding, **changes: Any) -> Rig:
        return Rig(self.anatomy, finding.route._replace(**changes), self._backend, hooks=finding.hooks)

    def own_rig(self, finding: Finding) -> Rig:
        return self.rig(finding, attention="unseen", faster=False)

    def tolerance(self, finding: Finding) -> float:
        products = (torch.backends.cuda if self.anatomy.device.type == "cuda" else torch.backends.mkldnn).matmul
        dtype = finding.autocast or (torch.float32 if finding.route.upcast else self.anatomy.dtype)
        return _ROUNDING.get(
            dtype if dtype in HALF else _SHORTENED.get(products.fp32_precision, dtype), _FLOAT32_ROUNDING
        )

    def reads(self, name: str, like: TokenSequence) -> bool:
        """Whether the model does anything with this key of the batch."""
        anatomy, value = self.anatomy, like.extras[name]

        def state(extras: dict[str, Any]) -> Tensor | None:
            with failure_as_reason():
                return self._own_result(self.feed(dataclasses.replace(like, extras=extras)))[1]
            return None

        def find() -> bool:
            without, given, nonsense = state({}), state({name: value}), state({name: object()})
            changed = without is None or any(x is None or distance(x, without) > SAME for x in (given, nonsense))
            return given is not None and changed

        if anatomy.config is None:
            return False
        named = name in anatomy.arguments or (name == "attention_mask" and not like.has_ids)
        return named or self.remember(("reads", name, None if isinstance(value, Tensor | list) else repr(value)), find)

    def _own_result(self, feed: Feed) -> tuple[Finding, Tensor]:
        """The model's own result, and the conditions under which it gives one."""
        kind, autocasts = self.anatomy.device.type, []

        def note_autocast(*_: Any) -> None:
            enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            autocasts.append(torch.get_autocast_dtype(kind) if enabled else None)

        for hooks, upcast in product((False, True), (True, False) if self.anatomy.dtype in HALF else (False,)):
            finding = Finding(Route("unseen", upcast=upcast), {}, hooks=hooks)
            rig = self.rig(finding)
            for block in list(self.anatomy.blocks or ())[:1]:
                rig.twin.modules[block].register_forward_pre_hook(note_autocast)
            with failure_as_reason() as failure:
                truth = final_state(rig, feed)
                return finding._replace(autocast=next(iter(autocasts), None)), truth
        raise ValueError(f"cannot follow {self.anatomy.name}: its own forward fails on a short input: {failure[0]}")

    def find_route(self, like: TokenSequence | None, ruled_out: dict[str, str]) -> Finding:
        """The first route that gives the model's own result. If none can follow its attention, "unseen"."""
        feed, reasons = self.feed(like), list[str]()
        own, truth = self._own_result(feed)
        for attention in self._attentions(self._backend):
            for faster in (False,) if self._backend == "eager" else (True, False):
                found = own._replace(route=Route(attention, faster, own.route.upcast), heads={})
                with failure_as_reason() as failure:
                    if attention in ruled_out:
                        raise CannotFollow(ruled_out[attention])
                    error = distance(final_state(self.rig(found), feed, partial(_count_heads, found.heads)), truth)
                    if not found.heads:
                        raise CannotFollow(
                            OFF_INTERFACE if attention == "fused" else "it has no softmax attention over tokens"
                        )
                    if error <= self.tolerance(found):
                        return found if attention == "fused" else found._replace(because=self._why_not_fused(reasons))
                if failure or not faster:
                    reasons += failure or [f"the {attention} route is off its own result by {error:.2g}"]
                    break
        fused_first = self._attentions(self._backend)[0] == "fused" and self._backend not in BACKENDS
        return own._replace(because=reasons[fused_first])  # that of the slower route says more

    def _attentions(self, backend: str | None) -> list[Any]:
        if self.anatomy.config is None:
            return ["own"]
        # An attention function of the user's may differ from ours only on inputs longer than a trial's.
        order = ["fused", "eager", "own"] if all(map(is_stock, self._functions)) else ["own", "fused", "eager"]
        return [each for each in order if each != ("fused" if backend == "eager" else "eager" if backend else None)]

    def _why_not_fused(self, reasons: list[str]) -> str | None:
        if all(map(is_stock, self._functions)):
            return next(iter(reasons), None)
        return "it has an attention function of its own"

    def needs_float32(self, like: TokenSequence | None, finding: Finding) -> bool:
        """Whether the weights' half precision changes how the model attends. The user's ids have no part in that."""
        if (like := self._excerpt(like)) and not like.media:
            extras = {name: x for name, x in like.extras.items() if name != "inputs_embeds"}
            like = dataclasses.replace(like, ids=sample(self.anatomy, None).ids[: len(like)], extras=extras)
        feed = MicroBatch([sample(self.anatomy, like)]).feed

        def patterns(upcast: bool) -> list[Tensor]:
            found: list[Tensor] = []
            final_state(self.rig(finding, upcast=upcast), feed, lambda _, call: found.append(_pattern(call)))
            return [weights.to(self.anatomy.device) for weights in found]

        with failure_as_reason():
            half, single = patterns(False), patterns(True)
            moved = torch.cat([(a - b).abs().sum(2).mean(1) / 2 for a, b in zip(half, single, strict=True)])
            return not moved.max() <= _MOVED_WEIGHT and bool(torch.stack([x.sum() for x in single]).isfinite().all())
        return False

    def ignores_padding(self, like: TokenSequence | None, finding: Finding) -> bool:
        """A padded row must give its unpadded result, and exactly the same whichever ids it is padded with."""
        if (like := self._excerpt(like)) and like.media:  # it cannot be made shorter
            return False
        short = sample(self.anatomy, like, shorter_by=5)
        feed, length = MicroBatch([sample(self.anatomy, like), short, short]).feed, len(short)
        for name in {"input_ids", "inputs_embeds", "decoder_input_ids"} & feed.inputs.keys():
            padding = feed.inputs["decoder_attention_mask" if "decoder" in name else "attention_mask"][2] == 0
            feed.inputs[name][2, padding] = feed.inputs[name][0, padding]
        with failure_as_reason():
            truth = final_state(self.own_rig(finding), MicroBatch([short]).feed)
            _, first, second = final_state(self.rig(finding), feed)[:, None, :length]
            return distance(first, truth) <= self.tolerance(finding) and distance(first, second) <= SAME
        return False

    def predicts_masked(self, like: TokenSequence | None, finding: Finding) -> bool:
        """It does if its tokens see later ones, unless its own loss shifts the labels all the same."""
        rig, feed = self.own_rig(finding), self.feed(like)
        with failure_as_reason():
            first, second = (logits_of(rig.run(each))[:, :2] for each in (feed, with_other_ending(feed, 2)))
            if distance(first, second) <= self.tolerance(finding) / 100:
                return False
            with failure_as_reason():
                output = rig.run(feed, labels=(labels := to_device(feed.inputs["input_ids"], first.device)))
                logits = logits_of(output)[0].float()
                in_place, shifted = F.cross_entropy(logits, labels[0]), F.cross_entropy(logits[:-1], labels[0, 1:])
                return bool((output.loss - in_place).abs() < (output.loss - shifted).abs())
            return True
        return False


def _state(anatomy: Anatomy, modules: list[Any]) -> list[Any]:
    """What the answers depend on, other than the values of the weights."""
    kinds: list[Any] = list(map(type, modules))
    state: list[Any] = [
        anatomy.stack,
        anatomy.device,
        *(kind.forward for kind in dict.fromkeys(kinds)),
    ]
    state += [value for value in getattr(anatomy.config, "__dict__", {}).values() if type(value) in PLAIN_TYPES]
    tables, own = list(map(vars, modules)), len(STANDARD_FIELDS)
    state += (*kinds, *[id(fields.get("forward")) for fields in tables])
    state += [x for fields in tables for x in [*fields.values()][own:] if type(x) in PLAIN_TYPES]
    return state + [(x.shape, x.dtype) for fields in tables for x in fields["_parameters"].values() if x is not None]


def _forget_oldest(memory: dict[Any, Any], most: int) -> None:
    for oldest in list(memory)[:-most]:
        memory.pop(oldest, None)


def _count_heads(heads: dict[int, int], layer: int, call: Call) -> None:
    heads[layer] = call.shape[1]


def _pattern(call: Call) -> Tensor:
    """[heads, queries, keys] of the first sequence."""
    indices = torch.arange(call.shape[1]), torch.arange(call.shape[2])[None]
    heads, queries = (to_device(index.int(), call.device) for index in indices)
    return call.measure(Request(patterns=(PatternRequest(heads, queries),))).patterns[0].weights[0]
