"""Sequences of real tokens, each of which knows where it stood in the caller's batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headscope.core.arguments import whole_number
from headscope.engine.speedups import tokens_per_pass
from headscope.models.structure import Anatomy

_POOL_PASSES = 64  # a stream is sorted by length this many passes' worth at a time
_POOL_SEQUENCES = 4096


@dataclass(frozen=True)
class TokenSequence:
    ids: Tensor  # [n]
    row: int  # counted through all batches of a stream
    columns: Tensor  # [n]
    token_types: Tensor | None = None
    labels: Tensor | None = None
    source: "TokenSequence | None" = None  # what the encoder reads, where these ids go to a decoder

    def __len__(self) -> int:
        return self.ids.shape[0]

    @property
    def prompt(self) -> Tensor:
        """[n] booleans: the tokens before the first label. Where at most a BOS is unlabelled there, all tokens."""
        if self.labels is None or (self.labels[:2] >= 0).any():
            return torch.ones(len(self), dtype=torch.bool)
        return (self.labels >= 0).cumsum(0) == 0


@dataclass(frozen=True)
class Batch:
    """The sequences of one batch of the caller's. A packed row holds several, and an empty row none."""

    sequences: list[TokenSequence]
    rows: int
    width: int
    source_width: int = 0
    unused_labels: bool = False  # it came with labels, but not with one for each token

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.width

    def laid_out(self, *, source: bool = False) -> Tensor:
        """The ids [rows, width], with -1 for padding."""
        ids = torch.full((self.rows, self.source_width if source else self.width), -1)
        for sequence in self.sequences:
            part = sequence.source if source and sequence.source else sequence
            ids[part.row, part.columns] = part.ids
        return ids


def join(batches: Iterable[Batch]) -> Batch:
    """One batch of all their rows."""
    parts = list(batches)
    sequences = [sequence for part in parts for sequence in part.sequences]
    widths = max(p.width for p in parts), max(p.source_width for p in parts)
    return Batch(sequences, sum(p.rows for p in parts), *widths, any(p.unused_labels for p in parts))


@dataclass(frozen=True)
class MicroBatch:
    """Sequences that share one pass, padded on the right: b of them, in t columns."""

    sequences: list[TokenSequence]

    @cached_property
    def ids(self) -> Tensor:
        return pad_sequence([s.ids for s in self.sequences], batch_first=True)

    @cached_property
    def columns(self) -> Tensor:
        """[b, t]: each token's column in the caller's batch; -1 for padding."""
        return pad_sequence([s.columns for s in self.sequences], batch_first=True, padding_value=-1)

    @cached_property
    def rows(self) -> Tensor:
        return torch.tensor([s.row for s in self.sequences])

    @cached_property
    def real(self) -> Tensor:
        return self.columns >= 0

    @cached_property
    def source(self) -> "MicroBatch | None":
        sources = [s.source for s in self.sequences if s.source]
        return MicroBatch(sources) if sources else None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def inputs(self) -> dict[str, Tensor]:
        """A transformers model's keyword arguments."""
        inputs = {"input_ids": self.ids, "attention_mask": self.real.long()}
        if self.source:
            return self.source.inputs() | {f"decoder_{name}": tensor for name, tensor in inputs.items()}
        if any(s.token_types is not None for s in self.sequences):
            types = [s.ids * 0 if s.token_types is None else s.token_types for s in self.sequences]
            inputs["token_type_ids"] = pad_sequence(types, batch_first=True)
        if any(s.labels is not None for s in self.sequences):
            inputs["prompt_mask"] = pad_sequence([s.prompt for s in self.sequences], batch_first=True)
        return inputs

    def take(self, laid_out: Tensor) -> Tensor:
        """[b, t, ...] from [rows, width, ...] in the caller's layout. Padding gets an arbitrary value."""
        return laid_out[self.rows[:, None], self.columns]

    def places(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The caller's rows and columns of the chosen tokens [b, t]."""
        return self.rows[:, None].expand_as(chosen)[chosen], self.columns[chosen]

    def tokens_before(self, columns: Tensor) -> Tensor:
        """For columns [b, n] of the caller's, how many of each sequence's tokens stand before them."""
        return torch.searchsorted(self.columns.where(self.real, 2**40), columns.long().contiguous()).int()


def micro_batches(
    sequences: Iterable[TokenSequence], anatomy: Anatomy, pass_tokens: int | None = None
) -> Iterator[MicroBatch]:
    """Groups sequences of like length, in bounded memory. A sequence is never split."""
    pass_tokens = tokens_per_pass(anatomy.device) if pass_tokens is None else whole_number("pass_tokens", pass_tokens)
    pool: list[TokenSequence] = []
    tokens = 0
    for sequence in sequences:
        pool.append(sequence)
        tokens += _size(sequence)
        if tokens >= _POOL_PASSES * pass_tokens or len(pool) >= _POOL_SEQUENCES:
            yield from _group(pool, pass_tokens, anatomy.equal_lengths)
            pool, tokens = [], 0
    yield from _group(pool, pass_tokens, anatomy.equal_lengths)


def _size(sequence: TokenSequence) -> int:
    return len(sequence) + len(sequence.source or ())


def _group(pool: list[TokenSequence], pass_tokens: int, equal_lengths: bool) -> Iterator[MicroBatch]:
    group: list[TokenSequence] = []
    padding = 0
    for sequence in sorted(pool, key=_size, reverse=True):
        if group:
            width = _size(group[0])
            padding += width - _size(sequence)
            # Padding is wasted work, but so is a pass of few tokens, which reads all the weights for little.
            if (len(group) + 1) * width > pass_tokens or padding > (0 if equal_lengths else pass_tokens // 16):
                yield MicroBatch(group)
                group, padding = [], 0
        group.append(sequence)
    if group:
        yield MicroBatch(group)
