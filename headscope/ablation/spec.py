"""Which heads to ablate, where, and with what; and applying that to headscope's own passes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headscope.ablation.replacement import Replacement, replace_heads
from headscope.batches.positions import chosen_positions, is_mask
from headscope.batches.sequences import Batch, MicroBatch
from headscope.core.heads import Head, check_heads
from headscope.engine.forward import MODEL_LOCK, Runner
from headscope.engine.patching import digest
from headscope.engine.projections import editing_heads, output_projections
from headscope.models.structure import Anatomy
from headscope.models.tokens import Vocabulary


@dataclass(frozen=True)
class Ablation:
    """For `score_heads(ablate=)`. The fields are the arguments of `headscope.ablate`."""

    heads: Any
    mode: str = "zero"
    reference: Any = None
    positions: Any = None

    @property
    def needs_whole_batch(self) -> bool:
        own_mean = self.mode == "mean" and self.reference is None
        return own_mean or self.mode == "resample" or self.positions is not None or getattr(self.heads, "ndim", 0) == 3


def as_ablation(ablate: Any) -> Ablation:
    return ablate if isinstance(ablate, Ablation) else Ablation(ablate)


def head_mask(heads: Any, anatomy: Anatomy, attention_layers: Iterable[int]) -> Tensor:
    """[B, layers, heads] or [1, layers, heads], True where ablated, from a list of heads or a mask."""
    shape = (anatomy.layers, anatomy.heads)
    if isinstance(heads, Tensor | np.ndarray):
        mask = torch.as_tensor(heads).cpu()
        if mask.dtype is not torch.bool:  # transformers' old head_mask of ones and zeros meant the opposite
            raise TypeError(f"a mask of heads must be booleans, where True means ablated, not {mask.dtype}")
        if mask.dim() not in (2, 3) or mask.shape[-2:] != shape:
            raise ValueError(
                f"the mask of heads has shape {list(mask.shape)}, not {list(shape)} or [batch, *{list(shape)}]"
            )
        mask = mask.reshape(-1, *shape)
    else:
        mask = torch.zeros(1, *shape, dtype=torch.bool)
        for layer, head in check_heads(heads, *shape):
            mask[0, layer, head] = True
    if without := set(masked_layers(mask)) - set(attention_layers):
        raise ValueError(f"layer {min(without)} of {anatomy.name} has no attention heads to ablate")
    return mask


def masked_layers(mask: Tensor) -> list[int]:
    return mask.any(2).any(0).nonzero()[:, 0].tolist()


def check_mask_rows(mask: Tensor, rows: int) -> None:
    if len(mask) not in (1, rows):
        raise ValueError(f"the mask of heads has {len(mask)} rows, but the batch has {rows}")


def ablated_positions(positions: Any, batch: Batch) -> Tensor | None:
    if positions is None:
        return None
    chosen = chosen_positions("positions", positions, batch.laid_out() >= 0)
    if not chosen.any():
        raise ValueError("positions picks no real token of the batch")
    return chosen


def describe(mask: Tensor, mode: str, positions: Any) -> str:
    heads = [Head(*pair) for pair in mask.any(0).nonzero().tolist()]
    listed = " ".join(map(repr, heads)) if len(heads) <= 12 else f"{len(heads)} heads ({digest(heads)})"
    notes = [mode, "by row" * (len(mask) > 1)]
    if positions is not None:  # a mask belongs to its batch
        indices = positions.tolist() if hasattr(positions, "tolist") else positions
        notes.append("some positions" if is_mask(positions) else f"positions {indices}")
    return f"{listed or 'no head'} ({', '.join(filter(None, notes))})"


class PassAblation:
    """An Ablation, checked against a model and a batch."""

    def __init__(self, ablation: Ablation, runner: Runner, vocabulary: Vocabulary, batch: Batch) -> None:
        self._anatomy = runner.anatomy
        projections = output_projections(self._anatomy)
        self._mask = head_mask(ablation.heads, self._anatomy, projections)
        check_mask_rows(self._mask, batch.rows)
        self._positions = ablated_positions(ablation.positions, batch)
        layers = masked_layers(self._mask)
        self._projections = {layer: projections[layer] for layer in layers}
        self._replacement = Replacement(ablation.mode, ablation.reference, layers, runner, vocabulary, batch)
        self.description = describe(self._mask, ablation.mode, ablation.positions)

    @contextmanager
    def applied(self, micro: MicroBatch) -> Iterator[None]:
        replacements = self._replacement.on(micro)
        mask = self._mask if len(self._mask) == 1 else self._mask[micro.rows]
        where = True if self._positions is None else micro.take(self._positions)[..., None]

        def edit(layer: int, z: Tensor) -> Tensor:
            return replace_heads(z, mask[:, None, layer] & where, replacements.get(layer))

        with MODEL_LOCK, editing_heads(self._projections, self._anatomy, edit):
            yield
