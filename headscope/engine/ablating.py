"""What to ablate, where, and with what; and the edit that does it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headscope.batches.layout import Layout
from headscope.batches.passages import is_text
from headscope.batches.positions import TokenChooser, check_each_row, follows_rows, read_positions, rows_of
from headscope.batches.sequences import Batch, layouts
from headscope.batches.types import BatchLike, TokenChoice
from headscope.core.heads import Head, HeadLike
from headscope.core.transfers import to_device
from headscope.core.types import Array, Labels
from headscope.engine.edits import Edit, digest
from headscope.engine.replacement import Outputs, Replacement
from headscope.engine.runner import Runner
from headscope.engine.sites import Site
from headscope.models.tokens import Vocabulary

Chosen = Callable[[int, Layout], Tensor]  # a layer's units to replace; it broadcasts to [b, t, units]


@dataclass(frozen=True)
class Ablation:
    """Says which heads `score_heads(ablate=...)` ablates, at which tokens, and with what.

    Args:
        heads: The heads to ablate: a list such as `[(5, 1), "6.9"]`, or a boolean mask [layers, heads] or
            [B, layers, heads] in which True means ablated. At a layer's site, a list of layers.
        mode: What replaces the activation: "zero"; "mean", its mean over all tokens of `reference`; "position-mean",
            its mean over the tokens of `reference` at the same position; or "resample", its value at the same token of
            `reference` (activation patching).
        reference: The batch that the replacements come from. For "resample", these are the corrupted prompts, each as
            long as its clean one. For a mean, the default is the batch that is scored.
        positions: The tokens at which the activation is replaced; by default all. Pass an index, a list of indices or a
            slice, which count each row's tokens without padding; integers [B, 1], one index for each row; a boolean
            mask [B, T]; or text, as a string, a `Passage` or a list with one for each row.
        site: Which activation is replaced. "z" is a head's output, and "q", "k" and "v" are its projections, before any
            norm or RoPE. The other sites belong to a whole layer: "attention" and "mlp" are what those parts add to the
            residual stream, and "residual" is the stream after the layer.
        templates: For "position-mean", one label for each row, which holds for both the batch and `reference`. Each
            mean is then taken over the rows with the same label.

    Example:
        >>> ablation = headscope.Ablation(["2.11"], mode="mean")
        >>> scores = headscope.score_heads(model, "One, two. One, two.", ablate=ablation)
    """

    heads: Iterable[HeadLike | int] | Array | None
    mode: str = "zero"
    reference: BatchLike | None = None
    positions: TokenChoice | None = None
    site: str = "z"
    templates: Labels | None = None

    @property
    def needs_whole_batch(self) -> bool:
        """Whether a stream must be read to its end before any of it is ablated."""
        own_mean = self.mode != "zero" and self.reference is None
        by_row = self.mode == "resample" or self.templates is not None or getattr(self.heads, "ndim", 0) == 3
        return own_mean or by_row or self.positions is not None


def every_head(runner: Runner) -> list[Head]:
    return [Head(layer, head) for layer, count in runner.heads.items() for head in range(count)]


class Ablator:
    """Makes the edits for `ablation`. Given a `mask` [n, layers, units] in place of its heads, for any among those."""

    def __init__(
        self,
        ablation: Ablation,
        runner: Runner,
        vocabulary: Vocabulary,
        batch: Batch | None,
        mask: Tensor | None = None,
    ) -> None:
        self.site = Site(runner, ablation.site)
        self._positions = read_positions("positions", ablation.positions, vocabulary)
        self.mask = self.site.mask(ablation.heads) if mask is None else mask
        self.tokens = TokenChooser("positions", self._positions)
        if batch is not None:
            check_each_row("positions", self._positions, batch.lengths)
        if batch is not None and not any(self.tokens(layout).any() for layout in layouts(batch)):
            raise ValueError("positions picks no real token of the batch")
        layers = layers_of(self.mask)
        runner.check_editable(layers if self.site.has_heads else ())
        self.replacement = Replacement(
            ablation.mode, ablation.reference, ablation.templates, self.site, layers, vocabulary, batch
        )

    @property
    def by_position(self) -> bool:
        return self._positions is not None or self.replacement.by_position

    def edit(self, outputs: Outputs | None) -> Edit:
        """For the whole mask, whose rows are the batch's."""
        mask, replacement, by_position = self.mask, self.replacement, self.by_position
        if self.site.is_shared:
            raise ValueError(
                f"the heads of {self.site.runner.anatomy.name} share their {self.site.name}, which only a sweep can "
                "ablate for some of them; use ablation_sweep with groups="
            )

        def chosen(layer: int, layout: Layout) -> Tensor:
            here = units_in(mask, layer, layout)
            if not by_position:
                return here
            # A reference has no activations for the tokens after the prompt.
            tokens = self.tokens(layout) & (layout.positions < layout.lengths if replacement.by_position else True)
            return here & tokens[..., None]

        by_row = replacement.by_row or follows_rows(self._positions) or len(mask) > 1
        fields = {"by_position": by_position, "by_row": by_row, "description": f"ablation of {self.describe()}"}
        return self.edits(layers_of(mask), chosen, outputs, resamples=replacement.mode == "resample", **fields)[0]

    def edits(self, layers: list[int], chosen: Chosen, outputs: Outputs | None, **fields: Any) -> list[Edit]:
        def replace(layer: int, old: Tensor, layout: Layout) -> Tensor:
            new = 0.0 if outputs is None else to_device(outputs(layer, old, layout).to(old.dtype), old.device)
            return torch.where(to_device(chosen(layer, layout)[..., : old.shape[2], None], old.device), new, old)

        return self.site.edits(layers, replace, zeroed=chosen if outputs is None else None, **fields)

    def describe(self) -> str:
        notes = [self.replacement.mode] if self.site.name == "z" else [self.site.name, self.replacement.mode]
        if len(self.mask) > 1:
            notes.append("by row")
        if self._positions is not None:
            notes.append(describe_positions("positions", self._positions))
        return f"{describe_units(self.mask, self.site.has_heads)} ({', '.join(notes)})"


def describe_units(mask: Tensor, are_heads: bool = True) -> str:
    units = [Head(*pair) if are_heads else pair[0] for pair in mask.any(0).nonzero().tolist()]
    if len(units) > 12:
        return f"{len(units)} {'heads' if are_heads else 'layers'} ({digest(units)})"
    return " ".join(map(repr, units)) or "no head"


def describe_positions(name: str, positions: Any) -> str:
    if is_text(positions):
        return f"{name} {text}" if len(text := repr(positions)) <= 60 else f"{name} by text {digest(text)}"
    if follows_rows(positions):  # a mask belongs to its batch
        return f"some {name}"
    return f"{name} {positions.tolist() if hasattr(positions, 'tolist') else positions}"


def units_in(mask: Tensor, layer: int, layout: Layout) -> Tensor:
    """[b or 1, 1, units] for one pass, from a mask [rows or 1, layers, units]. It is a copy: autograd keeps it."""
    units = mask.narrow(1, layer, 1)
    return units.clone() if mask.shape[0] == 1 else units[rows_of("the mask of heads", len(mask), layout)]


def layers_of(mask: Tensor) -> list[int]:
    """Those in which a mask [n, layers, units] names any."""
    return mask.any(2).any(0).nonzero()[:, 0].tolist()
