"""What an ablated head writes: zeros, its mean over a reference batch, or its output on a corrupted one."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headscope.batches.reading import read_batch, read_batches
from headscope.batches.sequences import Batch, MicroBatch, micro_batches
from headscope.core.transfers import Downloads, select, to_device
from headscope.engine.forward import MODEL_LOCK, Runner, StopPass
from headscope.engine.projections import editing_heads, output_projections
from headscope.models.tokens import Vocabulary

MODES = ("zero", "mean", "resample")


def head_outputs(runner: Runner, micro: MicroBatch, layers: Collection[int]) -> dict[int, Tensor]:
    """By layer, [b, t, heads, size], from one pass that ends after the last of them."""
    outputs: dict[int, Tensor] = {}

    def keep(layer: int, z: Tensor) -> None:
        outputs[layer] = z
        if len(outputs) == len(layers):
            raise StopPass

    projections = output_projections(runner.anatomy)
    with MODEL_LOCK, editing_heads({layer: projections[layer] for layer in layers}, runner.anatomy, keep):
        if layers:
            runner.forward(micro.inputs())
    return outputs


def replace_heads(z: Tensor, chosen: Tensor, replacement: Tensor | None) -> Tensor:
    """z [b, t, heads, size], with the replacement (or zeros) where `chosen`, which broadcasts to [b, t, heads]."""
    new = 0.0 if replacement is None else to_device(replacement.to(z.dtype), z.device)
    return torch.where(to_device(chosen, z.device)[..., None], new, z)


class Replacement:
    """`batch` is the one being ablated. It is the mean's default reference, and a corrupted batch must match it."""

    def __init__(
        self, mode: str, reference: Any, layers: Collection[int], runner: Runner, vocabulary: Vocabulary, batch: Batch
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
        if mode == "zero" and reference is not None:
            raise ValueError("zero ablation takes no reference; add mode='mean' or mode='resample'")
        if mode != "zero" and reference is None and (mode == "resample" or not batch.sequences):
            raise ValueError(f"mode={mode!r} needs reference=, the batch that the replacements come from")
        self.mode, self._runner, self._layers = mode, runner, layers
        self._means: dict[int, Tensor] = {}
        if mode == "mean":
            batches = [batch] if reference is None else read_batches(reference, vocabulary)
            self._means = self._average(sequence for part in batches for sequence in part.sequences)
        if mode == "resample":
            self.corrupted = read_batch(reference, vocabulary)
            self._partners = dict(zip(map(id, batch.sequences), self.corrupted.sequences, strict=False))
            if batch.sequences:
                _check_lengths(batch, self.corrupted)

    def _average(self, sequences: Any) -> dict[int, Tensor]:
        sums: dict[int, Any] = dict.fromkeys(self._layers, 0)
        tokens = 0

        def add(layer: int, total: Tensor) -> None:
            sums[layer] += total.double()

        with Downloads() as downloads:
            for micro in micro_batches(sequences, self._runner.anatomy):
                tokens += micro.tokens
                real = torch.where(micro.real)
                for layer, z in head_outputs(self._runner, micro, self._layers).items():
                    downloads.then(partial(add, layer), select(z, real).sum(0, dtype=torch.float32))
        return {layer: total / tokens for layer, total in sums.items()}

    def on(self, micro: MicroBatch | None) -> dict[int, Tensor]:
        """By layer, what broadcasts to the micro-batch's outputs [b, t, heads, size]. Zeros are left out."""
        if self.mode != "resample" or micro is None:
            return self._means
        return head_outputs(self._runner, MicroBatch([self._partners[id(s)] for s in micro.sequences]), self._layers)


def _check_lengths(batch: Batch, corrupted: Batch) -> None:
    if len(batch.sequences) != len(corrupted.sequences):
        raise ValueError(
            f"the corrupted batch has {len(corrupted.sequences)} sequences, and the batch {len(batch.sequences)}"
        )
    for clean, other in zip(batch.sequences, corrupted.sequences, strict=True):
        if len(clean) != len(other):
            raise ValueError(
                f"row {clean.row} has {len(clean)} tokens, and {len(other)} in the corrupted batch; resampling needs "
                "equal lengths"
            )
