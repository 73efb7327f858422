"""Giving some heads other weights for a while. The original parameters are set aside, never written to."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn

from headscope.core.heads import Head, HeadLike, check_heads
from headscope.core.transfers import Downloads, select, to_device
from headscope.engine.edits import digest
from headscope.engine.in_force import Block, blocks_in_force, marking, uncompiled
from headscope.engine.layouts import layout_of, weights_runner
from headscope.engine.trials import distance, failure_as_reason, final_state
from headscope.models.checkpoint import plain_name
from headscope.models.families import Fusion
from headscope.models.walking import modules_of
from headscope.models.weight_layout import LinearAt, NormAt, fuse, take, ungrouped_settings

Edits = dict[Head, dict[str, Tensor]]  # head -> part -> its new rows, [size, d_model]


class Editor:
    def __init__(self, model: nn.Module, stack: str | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"an edit needs a loaded model, not {type(model).__name__}; see headscope.load_model")
        self._model, self._runner = model, weights_runner(model, stack)
        self.layout, self._name = layout_of(self._runner), self._runner.anatomy.name
        self.heads = [Head(layer, head) for layer, own in self.layout.attention.items() for head in range(own.heads)]
        # Of a wrapper and the module that it wraps, which share a plain name, the inner one comes last and stays.
        named = [(plain_name(name), module) for name, module in self._runner.anatomy.model.named_modules()]
        self._modules, self._outermost = dict(named), dict(reversed(named))
        self._adapted = {name for name, module in named if "base_layer" in module._modules}

    def checked(self, heads: Iterable[HeadLike]) -> list[Head]:
        checked = check_heads(heads, self.layout.layers, self.layout.heads)
        if missing := set(checked) - set(self.heads):
            raise ValueError(f"{self._name} has no attention head {min(missing)}")
        return checked

    def rows(self, part: str, head: Head) -> Tensor:
        """Those that one query head uses, as stored."""
        linear, index = self._place(part, head.layer)
        weight = self.layout.weight(linear)
        return take(weight.T if part == "O" else weight, index[head.head * len(index) // self._count(head.layer)])

    def _count(self, layer: int) -> int:
        return self.layout.attention[layer].heads

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._name} {reason}; project_heads(side='output') can still edit it")

    def _place(self, part: str, layer: int) -> tuple[LinearAt, Tensor]:
        """The linear layer that holds this part, and the rows [heads or KV heads, size] of it; for O, the columns."""
        own = self.layout.attention[layer]
        if part == "O":
            return own.output, torch.arange(own.output.inputs).view(own.heads, -1)
        ((linear, index, _), *later), *others = own.parts[part].paths
        if others or not isinstance(linear, LinearAt) or any(isinstance(link.module, LinearAt) for link in later):
            raise self._refusal("has latent attention, so this edit would change heads that were not named")
        for link in later:
            index = index[link.columns]
        return linear, index

    def _check_apart(self, parts: set[str], layer: int) -> None:
        """No other head, and no other part, may depend on a row of these."""
        own = self.layout.attention[layer].parts
        for part in parts - {"O"}:
            (linear, index), modules = self._place(part, layer), [link.module for link in own[part].paths[0]]
            if any(isinstance(module, NormAt) and module.width > own[part].size for module in modules):
                raise self._refusal("normalises across all heads, so this edit would change heads that were not named")
            firsts = [path[0] for name in own if name != part for path in own[name].paths]
            used = torch.cat([index.flatten(), *(x.columns.flatten().unique() for x in firsts if x.module == linear)])
            if len(used.unique()) < len(used):
                raise self._refusal(f"uses rows of {linear.name} twice, so this edit would change other weights")

    def _ungrouped(
        self, layer: int, fusion: Fusion
    ) -> tuple[dict[LinearAt, Tensor], dict[str, tuple[LinearAt, Tensor]]]:
        """For a layer in which every head has its own k and v: the rows that each projection then has, and `_place`."""
        heads, places = self._count(layer), {part: self._place(part, layer) for part in "QKV"}
        spread = {part: index.repeat_interleave(heads // len(index), dim=0) for part, (_, index) in places.items()}
        if (linear := places["K"][0]) != places["V"][0]:
            rows = {places[part][0]: spread[part].flatten() for part in "KV"}
            return rows, places | {p: (places[p][0], torch.arange(spread[p].numel()).view(heads, -1)) for p in "KV"}
        if not fuse(fusion, *(index for _, index in places.values())).flatten().equal(torch.arange(linear.outputs)):
            raise ValueError(f"{linear.name} is not {fusion}")
        order = torch.arange(3 * spread["Q"].numel()).view(3, heads, -1)
        new = fuse(fusion, *order).flatten().argsort().view_as(order)
        places = {part: (linear, index) for part, index in zip("QKV", new, strict=True)}
        return {linear: fuse(fusion, *spread.values()).flatten()}, places

    def _settings(self, layer: int) -> tuple[str, dict[str, object]]:
        """The attention module, and what it must record once ungrouped."""
        name, settings = self._place("K", layer)[0].name.rpartition(".")[0], ungrouped_settings(self._count(layer))
        return name, {field: value for field, value in settings.items() if hasattr(self._modules[name], field)}

    def _is_grouped(self, layer: int) -> bool:
        return any(part.heads < self._count(layer) for part in self.layout.attention[layer].parts.values())

    def _fusion(self) -> Fusion:
        """How a fused projection is arranged once ungrouped. With one KV head, its stored rows do not tell."""
        find = partial(next, filter(self._can_ungroup, get_args(Fusion)), None)
        if (fusion := self._runner.remember(f"ungrouping {self._runner.weights}", find)) is None:
            raise self._refusal("cannot give each head its own k and v, so this edit would change other heads")
        return fusion

    def _can_ungroup(self, fusion: Fusion) -> bool:
        """Whether the model gives its own result when every head has a copy of its k and v."""
        trial, feed = self._runner.on_trial()
        rig = trial.survey.own_rig(trial.finding)
        with failure_as_reason():
            truth = final_state(rig, feed)
            for layer in filter(self._is_grouped, self.layout.attention):
                name, settings = self._settings(layer)
                vars(rig.twin.modules[self._modules[name]]).update(settings)
                for linear, rows in self._ungrouped(layer, fusion)[0].items():
                    hook = partial(lambda rows, _, __, y: y[..., to_device(rows, y.device)], rows)
                    rig.twin.modules[self._outermost[linear.name]].register_forward_hook(hook)
            return distance(final_state(rig, feed), truth) <= trial.tolerance
        return False

    @contextmanager
    def edited(self, edits: Edits) -> Iterator[None]:
        block = Block(_describe(edits), swaps_weights=True, unedited=self._runner.weights)
        with marking(self._runner.anatomy.model, block), uncompiled(), ExitStack() as undo:
            if any(other.thread is not block.thread for other in blocks_in_force(modules_of(self._model))):
                raise ValueError("another thread is editing this model's weights; give each thread a copy of the model")
            layers = sorted({head.layer for head in edits})
            for (name, attribute), value in [item for layer in layers for item in self._swaps(layer, edits).items()]:
                module = self._modules[name]
                undo.callback(_restore, module, attribute, getattr(module, attribute))
                setattr(module, attribute, value)
            yield

    @torch.inference_mode(False)
    def _swaps(self, layer: int, edits: Edits) -> dict[tuple[str, str], object]:
        """(module, attribute) -> what to put there."""
        changes = [(head, part, rows) for head in edits if head.layer == layer for part, rows in edits[head].items()]
        parts, layout = {part for _, part, _ in changes}, self.layout
        ungroup = bool(parts & {"K", "V"}) and self._is_grouped(layer)
        self._check_apart(parts | ({"K", "V"} if ungroup else set()), layer)
        spread, places = self._ungrouped(layer, self._fusion()) if ungroup else ({}, {})
        places = {part: places.get(part) or self._place(part, layer) for part in parts}
        linears = {*spread, *(linear for linear, _ in places.values())}
        if adapted := self._adapted & {linear.name for linear in linears}:
            raise ValueError(f"{min(adapted)} carries an adapter; merge it first (merge_and_unload)")

        weights = {each: select(layout.weight(each), [rows]) for each, rows in spread.items()}
        weights |= {each: layout.weight(each).clone() for each in linears - set(spread)}
        for head, part, rows in changes:
            linear, index = places[part]
            weight = weights[linear].T if part == "O" else weights[linear]
            if len(rows) != index.shape[1]:
                raise ValueError(f"head {head} of {self._name} has size {index.shape[1]}, and cannot take {len(rows)}")
            weight.index_copy_(0, to_device(index[head.head], weight.device), rows.to(weight))
        tensors = {(each.name, "weight"): weight.T if each.transposed else weight for each, weight in weights.items()}
        for linear, rows in spread.items():
            if (bias := layout.bias(linear)) is not None:
                tensors[linear.name, "bias"] = select(bias, [rows])
        swaps: dict[tuple[str, str], object] = {
            (name, kind): nn.Parameter(tensor.contiguous(), getattr(self._modules[name], kind).requires_grad)
            for (name, kind), tensor in tensors.items()
        }
        name, settings = self._settings(layer) if ungroup else ("", {})
        return swaps | {(name, field): value for field, value in settings.items()}


def _describe(edits: Edits) -> str:
    parts = [(head, part) for head in edits for part in edits[head]]
    squares = torch.empty(len(parts), dtype=torch.float64)
    with Downloads() as downloads:
        for index, (head, part) in enumerate(parts):
            downloads.store(squares, index, edits[head][part].double().square().sum())
    sums = [(*named, total) for named, total in zip(parts, squares.tolist(), strict=True)]
    return f"edited weights of {len(edits)} heads ({digest(sums)})"


def _restore(module: nn.Module, attribute: str, original: object) -> None:
    current = getattr(module, attribute)
    if isinstance(original, Tensor) and (original.dtype, original.device) != (current.dtype, current.device):
        original.data = original.data.to(current)  # the model was cast or moved inside the block
    setattr(module, attribute, original)
