"""Decodability with one head ablated at a time: the heads whose loss blurs the tasks are those that build them."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headscope.ablation.replacement import Replacement, replace_heads
from headscope.batches.sequences import MicroBatch
from headscope.concepts.decoding import decoder_for
from headscope.concepts.states import Places, Probe, one_layer
from headscope.core.devices import cpu_by_default
from headscope.core.head_values import HeadValues
from headscope.core.heads import Head, HeadLike, check_heads
from headscope.core.progress import progress_bar
from headscope.core.transfers import Downloads, select
from headscope.engine.forward import MODEL_LOCK
from headscope.engine.projections import editing_heads, output_projections
from headscope.engine.provenance import provenance
from headscope.engine.replay import Replay
from headscope.models.loading import ModelLike
from headscope.models.survey import anatomy_of


class DecodabilityEffects(HeadValues):
    """`["effect"]` is [layers, heads]: decodability with that head ablated, minus `clean`; NaN if it was not swept.

    `per_label` holds the same for each label.
    """

    def __init__(self, effect: Tensor, per_label: dict[Any, Tensor], clean: float, info: dict[str, Any]) -> None:
        super().__init__({"effect": effect}, info)
        self.effect, self.per_label, self.clean = effect, per_label, clean

    def title(self) -> str:
        info = self.info
        return (
            f"{info['model']}: change in decodability at layer {info['layer']} from {self.clean:.3f} under "
            f"{info['mode']} ablation, over {info['states']:,} states"
        )


@cpu_by_default
def decodability_sweep(
    model: ModelLike,
    batch: Any,
    labels: Any,
    layer: int,
    *,
    heads: Iterable[HeadLike] | None = None,
    mode: str = "zero",
    reference: Any = None,
    at: Any = -1,
    neighbours: int = 10,
    stack: str | None = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> DecodabilityEffects:
    """Ablates one head at a time, and measures how decodability after block `layer` changes.

    Only the blocks from the head's own up to `layer` are run again. `heads` are by default all up to that layer;
    `mode` and `reference` are those of `ablation_sweep`, and the other arguments those of `layer_decodability`.
    """
    anatomy = anatomy_of(model, stack)
    if anatomy.blocks is None:
        raise ValueError(f"{anatomy.name} has no list with a block for each layer")
    layer, probe = one_layer(layer, anatomy.layers), Probe(anatomy, batch, at, tokenizer)
    decode = decoder_for(probe, labels, neighbours)
    every = [Head(below, head) for below in output_projections(anatomy) for head in range(anatomy.heads)]
    reaching = [head for head in every if head.layer <= layer]
    swept = reaching if heads is None else check_heads(heads, anatomy.layers, anatomy.heads)
    if not swept or not set(swept) <= set(reaching):
        raise ValueError(f"heads must be one or more attention heads of layers 0 to {layer}, not {swept}")
    layers = {head.layer for head in swept}
    replacement = Replacement(mode, reference, layers, probe.runner, probe.vocabulary, probe.batch)

    states = None
    bar = progress_bar("ablating heads", "states", probe.count * len(swept), show=progress)
    with bar, Downloads() as downloads:
        for micro, _, places, slots in probe.passes():
            assert micro is not None
            variants = _variants(probe, micro, places, layer, swept, replacement)
            for index, read in enumerate(variants):
                if states is None:
                    states = probe.room(1 + len(swept), read.shape[1], "sweep fewer at a time with heads=")
                downloads.store(states[index], slots, read)
                bar.update(len(slots) * (index > 0))
    assert states is not None
    found = decode(probe.in_order(states))

    def effect(shares: Tensor) -> Tensor:
        by_head = torch.full((anatomy.layers, anatomy.heads), torch.nan, dtype=torch.float32)
        by_head[tuple(torch.tensor(swept).T)] = (shares[1:] - shares[0]).float()
        return by_head

    info = provenance(probe.runner) | {"layer": layer, "mode": mode, "states": probe.count, "neighbours": neighbours}
    per_label = {name: effect(shares) for name, shares in found.per_label.items()}
    return DecodabilityEffects(effect(found.overall), per_label, found.overall[0].item(), info)


def _variants(
    probe: Probe, micro: MicroBatch, places: Places, layer: int, heads: list[Head], replacement: Replacement
) -> Iterator[Tensor]:
    """The states [n, width] of one micro-batch: clean, and then without each head."""
    anatomy, inputs = probe.anatomy, micro.inputs()
    replay, projections = Replay(probe.runner, last=layer), output_projections(anatomy)
    residuals = replay.residuals(inputs)
    yield select(residuals[-1], places)

    resumable, replacements = replay.resumes_exactly(inputs, residuals), replacement.on(micro)
    for head in heads:
        start = head.layer if resumable else 0
        chosen = torch.arange(anatomy.heads) == head.head
        edit = partial(_without, chosen, replacements)
        with MODEL_LOCK, editing_heads({head.layer: projections[head.layer]}, anatomy, edit):
            final = replay.resume(inputs, start, residuals[start - 1] if start else None)
        yield select(final, places)


def _without(chosen: Tensor, replacements: dict[int, Tensor], layer: int, z: Tensor) -> Tensor:
    return replace_heads(z, chosen, replacements.get(layer))
