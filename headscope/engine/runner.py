"""The one object through which every analysis runs a model."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headscope.batches.layout import Feed, Layout
from headscope.batches.sequences import Batch, MicroBatch, TokenSequence, pack_sequences, tokens_per_pass
from headscope.core.arguments import whole_number
from headscope.core.caching import cached
from headscope.engine.calls import CannotFollow
from headscope.engine.discovery import find_attention_modules, find_head_sites, find_layers
from headscope.engine.edits import Change, Edit
from headscope.engine.fingerprint import fingerprint
from headscope.engine.in_force import blocks_in_force
from headscope.engine.rig import Resume, Rig, Route
from headscope.engine.survey import Finding, Survey
from headscope.engine.tracking import Observer
from headscope.engine.trials import failure_as_reason
from headscope.models.formulas import linear_weights
from headscope.models.structure import Anatomy
from headscope.models.walking import modules_of
from headscope_kernels.attention import BACKENDS

_MOST_LAYERS = 4096


class Runner:
    """Runs passes over a twin of the model, on a route that has been verified, with the edits that are in force.

    `batch` is the caller's, or the first part of a stream. Unless a backend is named, what the kernels cannot follow
    takes a slower route.
    """

    def __init__(self, anatomy: Anatomy, batch: Batch | None = None, backend: str | None = None) -> None:
        if backend is not None and backend not in (*BACKENDS, "eager"):
            raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}, eager")
        modules = modules_of(anatomy.wrapper)
        blocks = blocks_in_force(modules)
        self.edits = [block.edit for block in blocks if block.edit]
        self.notes = [block.note for block in blocks if block.note]
        self.backends: set[str] = set()  # those that ran
        self.survey, self._asked, self._real = Survey(anatomy, modules, backend), backend, True
        self._as_loaded = any(block.as_loaded for block in blocks)
        self._ruled_out: dict[str, str] = {}
        self._rigs: dict[Route, Rig] = {}
        self.weights = fingerprint(anatomy.model, anatomy.heads or 1)
        self._unedited = next((block.unedited for block in blocks if block.swaps_weights), self.weights)
        self.anatomy = self.survey.anatomy = anatomy if anatomy.layers else self._with_layers(anatomy)
        self._choose_route(self.vetted(batch.sequences[0]) if batch and batch.sequences else None)
        self.anatomy = dataclasses.replace(self.anatomy, heads=max(self.finding.heads.values(), default=anatomy.heads))

    def _with_layers(self, anatomy: Anatomy) -> Anatomy:
        rig = partial(Rig, dataclasses.replace(anatomy, layers=_MOST_LAYERS), Route("own"))
        with failure_as_reason() as failure:
            name, layers = self.survey.remember("layers", lambda: find_layers(rig(), self.survey.feed(None)))
        if failure or not layers:
            neither = "it calls neither scaled_dot_product_attention nor a softmax over [batch, heads, queries, keys]"
            raise ValueError(f"cannot follow {anatomy.name}: {next(iter(failure), neither)}")
        blocks: Any = None if name is None else anatomy.wrapper.get_submodule(name)
        return dataclasses.replace(anatomy, blocks=blocks, layers=layers)

    def _choose_route(self, like: TokenSequence | None) -> None:
        """New weights are tried again: zeros hide any fault, and what half precision does depends on them."""
        self._like, self.finding = like, Finding(Route("unseen"), {})
        if self.anatomy.takes_ids:
            # Edits of some heads' weights take the unedited model's route, but it never takes one that they found.
            question, find_route = ("route", self._unedited), partial(self.survey.find_route, like, self._ruled_out)
            known = self.survey.recall(self._in_full(question))
            self.finding = known or self._remember(
                question if self._unedited == self.weights else (*question, "edited"), find_route
            )
        self.route = self.finding.route._replace(upcast=False)
        chosen = self._as_loaded or self.finding.autocast or self.anatomy.arithmetic is not self.anatomy.dtype
        if self.finding.route.upcast and not chosen:
            find = partial(self.survey.needs_float32, like, self.finding)
            self.route = self.route._replace(upcast=self._remember(("float32", self.weights), find))

    def _in_full(self, question: Hashable) -> Hashable:
        form = self._like.form if self._like and (self._like.extras or self._like.source or self._like.media) else None
        return question, form, self._asked, *self._ruled_out

    def _remember(self, question: Hashable, find: Callable[[], Any]) -> Any:
        return self.survey.remember(self._in_full(question), find)

    def remember(self, question: str, find: Callable[[], Any]) -> Any:
        """An answer about this model, for this form of input and this route."""
        return self._remember((question, self.finding.route), find)

    @property
    def arithmetic(self) -> torch.dtype:
        """The dtype of the passes' products."""
        return torch.float32 if self.route.upcast else self.finding.autocast or self.anatomy.arithmetic

    @property
    def tolerance(self) -> float:
        """For the `distance` between two ways of running a trial."""
        return self.survey.tolerance(self.finding)

    def vetted(self, sequence: TokenSequence) -> TokenSequence:
        """Without the keys that the model does not read, such as a dataset's other columns."""
        source = sequence.source and self.vetted(sequence.source)
        if source is sequence.source and not sequence.extras:
            return sequence
        extras = {name: x for name, x in sequence.extras.items() if self.survey.reads(name, sequence)}
        return dataclasses.replace(sequence, extras=extras, source=source)

    def on_trial(self) -> tuple["Runner", Feed]:
        """For verifying: a runner with none of the user's hooks or edits, and a short input like theirs."""
        trial = copy.copy(self)
        trial.edits, trial.backends, trial._rigs, trial._real = [], set(), {}, False
        trial.route = self.finding.route
        return trial, self.survey.feed(self._like)

    def with_own_twin(self) -> "Runner":
        """One that can run in the middle of a pass of this one's."""
        runner = copy.copy(self)
        runner._rigs = {}
        return runner

    def as_the_user_runs_it(self) -> "Runner":
        """In the model's own dtype, attention and linear layers, for the form of input seen last."""
        runner = copy.copy(self)
        runner.route, runner._as_loaded = Route("unseen"), True
        return runner

    def can_pad(self) -> bool:
        find = partial(self.survey.ignores_padding, self._like, self.finding)
        return not self.anatomy.equal_lengths and self.remember("padding", find)

    def _pads_rows(self, shared: bool) -> bool:
        """A hook that steers at [:, -1] would hit padding. Until a pass has run, any hook may be such a one."""
        return not (self.has_hooks and (shared or self.needs_whole_rows or not self.backends)) and self.can_pad()

    @property
    def needs_whole_rows(self) -> bool:
        """It may, once a hook of the user's has changed an activation: that could be at a column that it counts."""
        return self.anatomy.whole_rows or any(hook.edits for rig in self._rigs.values() for hook in rig.twin.hooks)

    @property
    def has_hooks(self) -> bool:
        """Whether any hook of the user's runs in its passes."""
        return bool(self._rig(self.route).twin.hooks)

    @property
    def can_share_tokens(self) -> bool:
        """Whether rows that begin alike may share that part. An edit by position counts on one line to a row."""
        return not (self.needs_whole_rows or any(edit.by_position for edit in self.edits))

    def varies(self, module: nn.Module) -> bool:
        """Whether it holds an adapter that PEFT applies to only some rows or tokens of a pass."""
        chooses = self.anatomy.whole_rows or (self._like is not None and "adapter_names" in self._like.extras)
        return chooses and any(hasattr(part, "disable_adapters") for part in module.modules())

    def check_one_matrix(self, module: nn.Module) -> None:
        """For a linear layer that is about to be read as numbers, or to be run outside its pass."""
        if self.varies(module):
            raise ValueError(
                f"this call needs one matrix for a layer of {self.anatomy.name} whose adapter applies to only some "
                "rows or tokens; choose the adapter with set_adapter in place of adapter_names, and use no aLoRA on "
                "that layer"
            )

    def linear_weights(self, module: nn.Module, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The weight [out, width] and the bias that a linear layer has in these passes."""
        self.check_one_matrix(module)
        return linear_weights(module, width, device)

    @cached
    def predicts_masked(self) -> bool:
        """Whether its logits are about the token at each position, rather than the next."""
        find = partial(self.survey.predicts_masked, self._like, self.finding)
        of_ids = self.anatomy.stack is None and self.anatomy.reads_ids
        return self.anatomy.config is not None and of_ids and self.remember("masked", find)

    def micro_batches(
        self,
        batch: Batch | None,
        sequences: Iterable[TokenSequence] | None = None,
        pass_tokens: int | None = None,
        shared: bool = False,
    ) -> Iterator[MicroBatch]:
        """Of the batch, or just these of its sequences; or of a stream of sequences.

        Those that are `shared` among ranks do not depend on which of them have run.
        """
        size = tokens_per_pass(self.anatomy.device) if pass_tokens is None else whole_number("pass_tokens", pass_tokens)
        kept = map(self.vetted, batch.sequences if batch and sequences is None else sequences or ())
        for group in pack_sequences(kept, size, partial(self._pads_rows, shared)):
            if self._like is None or group[0].form != self._like.form:
                self._choose_route(group[0])
            yield MicroBatch(group, batch.shape, batch.source_width) if batch else MicroBatch(group)

    def run(
        self,
        feed: Feed,
        edits: Sequence[Edit] = (),
        observe: Observer | None = None,
        layers: Collection[int] = (),
        *,
        stop: bool = False,
        resume: Resume | None = None,
        gradients: bool = False,
    ) -> Any:
        """The model's output under these further edits; None if one of them ends the pass with StopPass.

        `observe` is shown the attention of those of `layers` that have any. With `stop`, the pass ends there.
        """
        wanted, last = set(layers), max(layers) if stop else None
        if observe and not wanted & self.heads.keys():
            raise self._refusal("the layers asked for have no softmax attention over tokens")
        while True:
            rig = self._rig(self.route._replace(gradients=gradients))
            try:
                with torch.set_grad_enabled(gradients):
                    output = rig.run(
                        feed,
                        [*self.edits, *edits],
                        observe,
                        wanted,
                        last=last,
                        resume=resume,
                        attending=self.finding.heads,
                    )
            except CannotFollow as reason:  # on this input, though not on the sample
                self._ruled_out = self._ruled_out | {rig.route.attention: str(reason)}
                self._choose_route(self._like)
                if not self.finding.heads:
                    raise self._refusal(str(reason)) from None
            else:
                self.backends |= rig.backends
                return output

    def run_unseen(
        self, feed: Feed, edits: Sequence[Edit] = (), *, resume: Resume | None = None, **options: Any
    ) -> Any:
        """As `run`, on the model's own attention, which takes a KV cache. `options` go to the model."""
        rig = self._rig(self.route._replace(attention="unseen"))
        return rig.run(feed, [*self.edits, *edits], resume=resume, **options)

    def _rig(self, route: Route) -> Rig:
        if route not in self._rigs:
            self._rigs[route] = Rig(self.anatomy, route, self._asked, hooks=self.finding.hooks, real=self._real)
        return self._rigs[route]

    def _refusal(self, reason: str) -> ValueError:
        route = f" with the {self._asked!r} backend" if self._asked else ""
        hint = "; leave backend= out to use its eager attention" if self._asked in BACKENDS else ""
        return ValueError(f"cannot follow {self.anatomy.name}{route}: {reason}{hint}")

    @property
    def heads(self) -> dict[int, int]:
        """How many each layer with attention has."""
        if not self.finding.heads:
            raise self._refusal(str(self.finding.because))
        return self.finding.heads

    @cached
    def head_sites(self) -> dict[int, nn.Module]:
        return self._modules_found_by(find_head_sites)

    @cached
    def attention_modules(self) -> dict[int, nn.Module]:
        modules = self._modules_found_by(find_attention_modules)
        if len(set(modules.values())) < len(modules):
            raise self._refusal("its layers do not each have an attention module of their own")
        return modules

    def _modules_found_by(self, finder: Callable[[Rig, Feed], dict[int, str]]) -> dict[int, nn.Module]:
        def find() -> dict[int, str]:
            return finder(self.survey.rig(self.finding, faster=False), self.survey.feed(self._like))

        names = self.remember(finder.__name__, find) if self.heads else {}
        return {layer: self.anatomy.wrapper.get_submodule(name) for layer, name in names.items()}

    def check_editable(self, layers: Iterable[int]) -> None:
        if missing := set(layers) - self.head_sites.keys():
            raise ValueError(
                f"cannot edit the heads of {self.anatomy.name}: layer {min(missing)} mixes its heads, or shares or "
                "bypasses its output projection"
            )

    def head_edit(self, layers: Collection[int], change: Change, **fields: Any) -> Edit:
        """At the heads' outputs [b, t, heads, size] in each of these layers."""
        self.check_editable(layers)
        heads = self.heads

        def by_head(layer: int, joined: Tensor, layout: Layout) -> Tensor | None:
            changed = change(layer, joined.unflatten(2, (heads[layer], -1)), layout)
            return None if changed is None else changed.flatten(2)

        return Edit(self.anatomy, {layer: self.head_sites[layer] for layer in layers}, True, by_head, **fields)
