"""Residual states at chosen layers and tokens. Nothing else is stored, and a pass ends at the last of the layers."""

import numbers
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headscope.batches.positions import column_mask, indexed_columns, is_mask, refuse_ambiguous
from headscope.batches.reading import read_batch
from headscope.batches.sequences import MicroBatch, micro_batches
from headscope.core.arguments import check_fits
from headscope.core.devices import cpu_by_default
from headscope.core.progress import progress_bar
from headscope.core.transfers import Downloads, select
from headscope.engine.forward import Inputs, Runner
from headscope.engine.residuals import block_anatomy, read_stream
from headscope.engine.speedups import tokens_per_pass
from headscope.models.loading import ModelLike
from headscope.models.structure import Anatomy
from headscope.models.tokens import Vocabulary

Layers = int | slice | Iterable[int] | None
Places = tuple[Tensor, Tensor]  # rows and columns of one pass


def check_layers(layers: Any, count: int) -> list[int]:
    """In the given order. Negative ones count from the end."""
    if layers is None or isinstance(layers, slice):
        layers = range(count)[layers or slice(None)]
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    if not all(isinstance(layer, numbers.Integral) and not isinstance(layer, bool) for layer in listed):
        raise TypeError(f"layers must be whole numbers, not {layers!r}")
    if not listed or not all(-count <= layer < count for layer in listed):
        raise ValueError(f"the model has layers 0 to {count - 1}; choose among those, not {listed}")
    return [int(layer) % count for layer in listed]


def one_layer(layer: Any, count: int) -> int:
    if layer is None or isinstance(layer, slice) or len(chosen := check_layers(layer, count)) > 1:
        raise TypeError(f"layer must be one whole number, not {layer!r}")
    return chosen[0]


class Probe:
    """A batch, and the tokens at which it is read. `shape` is that of the result, without layers and width."""

    def __init__(self, anatomy: Anatomy, batch: Any, at: Any, tokenizer: Any) -> None:
        self.anatomy, self.runner, self.vocabulary = anatomy, Runner(anatomy), Vocabulary(anatomy, tokenizer)
        self._vectors = batch if anatomy.config is None and isinstance(batch, Tensor) and batch.dim() > 2 else None
        if batch is None:
            raise TypeError("pass your prompts as the batch, not None")
        if self._vectors is None:
            self.batch = read_batch(batch, self.vocabulary)
            real = self.batch.laid_out() >= 0
        else:
            real = torch.ones(self._vectors.shape[:2], dtype=torch.bool)

        refuse_ambiguous("at", at, real)
        if is_mask(at):
            self._rows, self._columns = (column_mask("at", at, real.shape) & real).nonzero().unbind(1)
            self.shape: tuple[int, ...] = (len(self._rows),)
        else:
            columns = indexed_columns("at", at, real)
            if (columns < 0).any():
                row = int((columns < 0).any(1).nonzero()[0])
                raise ValueError(
                    f"row {row} has {int(real[row].sum())} tokens, too few for at={at!r}; "
                    "for rows that differ, give a mask [batch, length]"
                )
            self._rows, self._columns = torch.arange(len(real)).repeat_interleave(columns.shape[1]), columns.flatten()
            single = not isinstance(at, slice) and torch.as_tensor(at).dim() == 0
            self.shape = (len(real),) if single else tuple(columns.shape)
        self.count = len(self._rows)
        if not self.count:
            raise ValueError("at picks no real token of the batch")
        # A token that is asked for twice is read into one slot, and copied to the other.
        self._slots = torch.full(real.shape, -1)
        self._slots[self._rows, self._columns] = torch.arange(self.count)

    def passes(self) -> Iterator[tuple[MicroBatch | None, Inputs, Places, Tensor]]:
        """Each pass's sequences and inputs, the places to read in it, and their slots among the `count`."""
        if self._vectors is None:
            read = (s for s in self.batch.sequences if (self._slots[s.row, s.columns] >= 0).any())
            for micro in micro_batches(read, self.anatomy):
                yield micro, micro.inputs(), *_places(micro.take(self._slots).where(micro.real, -1))
        else:
            size = max(tokens_per_pass(self.anatomy.device) * 8 // self._vectors.shape[1], 1)  # such models are small
            for vectors, slots in zip(self._vectors.split(size), self._slots.split(size), strict=True):
                yield None, {"input_ids": vectors}, *_places(slots)

    def run(self, inputs: Inputs) -> None:
        if self.anatomy.heads:
            self.runner.forward(inputs)
        else:  # a user's own module, whose attention nobody has looked at
            with torch.no_grad():
                self.runner.forward_with_gradients(inputs)

    def room(self, count: int, width: int, way_out: str) -> Tensor:
        check_fits(f"{count} x {self.count:,} states of width {width}", 4 * count * self.count * width, way_out)
        return torch.empty(count, self.count, width, dtype=torch.float32)

    def states(self, layers: list[int], progress: bool) -> Tensor:
        """[layers, count, width]."""
        states = None

        def keep(places: Places, slots: Tensor, layer: int, stream: Tensor) -> None:
            nonlocal states
            if states is None:
                states = self.room(len(layers), stream.shape[2], "choose fewer with layers= and at=")
            for index in (index for index, asked in enumerate(layers) if asked == layer):
                downloads.store(states[index], slots, select(stream, places))

        with progress_bar("reading states", "tokens", self.count, show=progress) as bar, Downloads() as downloads:
            for _, inputs, places, slots in self.passes():
                shape = tuple(inputs.get("decoder_input_ids", inputs["input_ids"]).shape[:2])
                read_stream(self.anatomy, layers, shape, partial(keep, places, slots), partial(self.run, inputs))
                bar.update(len(slots))
        assert states is not None
        return self.in_order(states)

    def in_order(self, states: Tensor) -> Tensor:
        """The states [..., count, width] with those filled in that were asked for twice."""
        slots = self._slots[self._rows, self._columns]
        return states if torch.equal(slots, torch.arange(self.count)) else states[:, slots]

    def check_labels(self, labels: Any) -> tuple[list[Any], Tensor | None]:
        """One for each state, from one for each row or for each state; and in the first case each state's row."""
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise TypeError(f"labels must be a list with one label for each prompt, not {labels!r}")
        names = labels.tolist() if hasattr(labels, "tolist") else list(labels)
        if len(names) == len(self._slots):
            if len(names) == self.count != self._rows.unique().numel():
                raise ValueError(
                    f"at picks {self.count} tokens unevenly from {self.count} prompts, so the labels could belong to "
                    "either; pick one token in each prompt, or leave out the prompts that have none"
                )
            return [names[row] for row in self._rows.tolist()], self._rows
        if len(names) != self.count:
            states = f" (or one for each of the {self.count} states)" * (self.count != len(self._slots))
            raise ValueError(f"there are {len(names)} labels for {len(self._slots)} prompts; give one each{states}")
        return names, None


def _places(slots: Tensor) -> tuple[Places, Tensor]:
    rows, columns = (slots >= 0).nonzero().unbind(1)
    return (rows, columns), slots[rows, columns]


@cpu_by_default
def residual_states(
    model: ModelLike,
    batch: Any,
    *,
    layers: Layers = None,
    at: Any = -1,
    blocks: Iterable[nn.Module] | None = None,
    stack: str | None = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> Tensor:
    """The residual stream after the chosen blocks, at the chosen tokens: [layers, B, width] by default.

    Args:
        batch: in any form that `score_heads` takes. Your own module may also take vectors [B, T, features].
        layers: by default all. Layer l is the output of block l, before any final norm.
        at: an index among each row's real tokens. Several indices or a slice give [layers, B, Q, width], and a
            mask [B, T] gives [layers, n, width], row by row.
        blocks: of your own module, in order; by default its largest `nn.ModuleList`.
        stack: for an encoder-decoder: "encoder" (the default) or "decoder".
    """
    anatomy = block_anatomy(model, blocks, stack)
    chosen, probe = check_layers(layers, anatomy.layers), Probe(anatomy, batch, at, tokenizer)
    return probe.states(chosen, progress).unflatten(1, probe.shape)
