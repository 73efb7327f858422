"""What an ablated head writes: zeros, its mean over a reference batch, or its output on a corrupted one."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from headscope.batches.layout import Layout
from headscope.batches.positions import rows_of
from headscope.batches.reading import read_batch, read_batches
from headscope.batches.sequences import Batch, MicroBatch
from headscope.core.transfers import Downloads, select, to_device
from headscope.engine.edits import StopPass
from headscope.engine.runner import Runner
from headscope.models.tokens import Vocabulary

MODES = ("zero", "mean", "resample")

Outputs = Callable[[int, Tensor, Layout], Tensor]  # what replaces a layer's z [b, t, heads, size]; it broadcasts


class Replacement:
    """`batch` is the one being ablated, if known: the mean's default reference, which a corrupted one must match."""

    def __init__(
        self,
        mode: str,
        reference: Any,
        layers: Collection[int],
        runner: Runner,
        vocabulary: Vocabulary,
        batch: Batch | None,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
        if mode == "zero" and reference is not None:
            raise ValueError("zero ablation takes no reference; add mode='mean' or mode='resample'")
        if mode != "zero" and reference is None and (mode == "resample" or batch is None):
            raise ValueError(f"mode={mode!r} needs reference=, the batch that the replacements come from")
        self.mode, self._layers = mode, layers
        self._runner = copy.copy(runner)  # the reference may have another form than the batch
        if mode == "mean" and reference is None:
            self._means = self._average(self._runner.micro_batches(batch))
        elif mode == "mean":
            sequences = (sequence for part in read_batches(reference, vocabulary) for sequence in part.sequences)
            self._means = self._average(self._of_reference(None, sequences))
        elif mode == "resample":
            self._corrupted = read_batch(reference, vocabulary)
            self._partners = {(sequence.row, sequence.others): sequence for sequence in self._corrupted.sequences}
            if batch is not None:
                _check_lengths(batch.lengths, self._corrupted.lengths, torch.arange(batch.rows))

    def _of_reference(self, batch: Batch | None, sequences: Any) -> Iterator[MicroBatch]:
        return (dataclasses.replace(micro, is_reference=True) for micro in self._runner.micro_batches(batch, sequences))

    def _read(self, micro: MicroBatch, use: Callable[[int, Tensor], None]) -> None:
        """Shows `use` each layer's outputs [b, t, heads, size], in a pass that ends after the last of them."""

        def show(layer: int, z: Tensor, _: Layout) -> None:
            use(layer, z)
            if layer == max(self._layers):
                raise StopPass

        if self._layers:
            self._runner.run(micro.feed, [self._runner.head_edit(self._layers, show, only_reads=True)])

    def _average(self, passes: Iterable[MicroBatch]) -> dict[int, Tensor]:
        sums: dict[int, Tensor] = {}
        tokens = 0

        def add(layer: int, z: Tensor) -> None:
            total = sums.setdefault(layer, torch.zeros(z.shape[2:], dtype=torch.float64))
            downloads.add(total, select(z, torch.where(micro.attended)).sum(0, dtype=torch.float32))

        with Downloads() as downloads:
            for micro in passes:
                tokens += int(micro.attended.sum())
                self._read(micro, add)
        return {layer: (total / tokens).float() for layer, total in sums.items()}

    def differs(self, micro: MicroBatch) -> Tensor:
        """[b, t]: where a causal model's replacements may not be its own outputs."""
        differs = micro.real.clone()
        if self.mode == "resample" and not self._runner.edits:  # an edit may treat the two batches differently
            for row, sequence in zip(differs, micro.sequences, strict=True):
                other = self._partners.get((sequence.row, sequence.others))
                if other and not (sequence.extras or other.extras):
                    row[: len(other)] = (sequence.ids != other.ids).cumsum(0) > 0
        return differs

    def for_rows(self, rows: Tensor | None = None) -> Outputs | None:
        """For passes over these rows of the batch, or over any. None stands for zeros."""
        if self.mode != "resample":
            return None if self.mode == "zero" else lambda layer, *_: self._means[layer]
        corrupted = self._corrupted
        wanted = set(range(corrupted.rows) if rows is None else rows.tolist())
        kept = corrupted.lengths * torch.isin(torch.arange(corrupted.rows), torch.tensor(list(wanted)))
        starts = kept.cumsum(0) - kept
        tables: dict[int, Tensor] = {}  # by layer, [the tokens of those rows, heads, size]

        def keep(layer: int, z: Tensor) -> None:
            table = tables.setdefault(layer, z.new_empty(int(kept.sum()), *z.shape[2:]))
            places = (starts[micro.rows, None] + micro.layout.positions)[micro.attended]
            table[to_device(places, z.device)] = select(z, torch.where(micro.attended))

        for micro in self._of_reference(corrupted, [s for s in corrupted.sequences if s.row in wanted]):
            self._read(micro, keep)

        def outputs(layer: int, _: Tensor, layout: Layout) -> Tensor:
            own = rows_of("the corrupted batch", corrupted.rows, layout)
            _check_lengths(layout.lengths[:, 0], corrupted.lengths[own], own)
            return select(tables[layer], [(starts[own, None] + layout.positions).clamp(0, len(tables[layer]) - 1)])

        return outputs

    def for_any_caller(self) -> Outputs | None:
        """Where headscope runs the model in float32, the user's own calls still get what their dtype gives."""
        ours = self.for_rows()
        if ours is None or self.mode != "resample" or not self._runner.route.upcast:
            return ours
        loaded = copy.copy(self)
        loaded._runner = self._runner.as_the_user_runs_it()
        theirs: Any = loaded.for_rows()
        return lambda layer, z, layout: (ours if z.dtype is torch.float32 else theirs)(layer, z, layout)


def _check_lengths(lengths: Tensor, corrupted: Tensor, rows: Tensor) -> None:
    if len(lengths) != len(corrupted):
        raise ValueError(f"the corrupted batch has {len(corrupted)} rows, and the batch {len(lengths)}")
    for index in (lengths != corrupted).nonzero()[:1, 0]:
        raise ValueError(
            f"row {rows[index]} has {lengths[index]} tokens, and {corrupted[index]} in the corrupted batch; "
            "resampling needs equal lengths"
        )
