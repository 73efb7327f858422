"""Sequences of real tokens, each of which knows where it stood in the caller's batch."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headscope.batches.layout import Feed, Layout, Prompt
from headscope.batches.media import Media
from headscope.core.caching import cached

_POOL_PASSES = 64  # a stream is sorted by length this many passes' worth at a time
_POOL_SEQUENCES = 4096

Item = TypeVar("Item")


@dataclass(frozen=True)
class TokenSequence:
    ids: Tensor  # [n]; unless it `has_ids`, just the tokens' numbers
    row: int  # counted through all batches of a stream
    columns: Tensor  # [n]
    labels: Tensor | None = None
    # The batch's other keys. A tensor has a value for each token, and a list the row's one value; all else is shared.
    extras: dict[str, Any] = field(default_factory=dict)
    source: "TokenSequence | None" = None  # what the encoder reads, where these ids go to a decoder
    others: tuple[int, int] = (0, 0)  # how many tokens stand before it and after it in a packed row
    prompt: Prompt | None = None  # of its whole row
    media: Media | None = None

    def __len__(self) -> int:
        return self.ids.numel()

    @property
    def has_ids(self) -> bool:
        return not (self.media and self.media.alone) and "inputs_embeds" not in self.extras

    @property
    def any_media(self) -> Media | None:
        """Its own, or its source's."""
        return self.media or (self.source.media if self.source else None)

    @property
    def attended(self) -> Tensor | slice:
        """An index that leaves out the tokens that keep their place but are masked."""
        return self.extras["attention_mask"].bool() if "attention_mask" in self.extras else slice(None)

    @property
    def masked_ids(self) -> Tensor:
        """With -1 for the tokens that keep their place but are masked."""
        return self.ids.where(self.attended, -1) if isinstance(self.attended, Tensor) else self.ids

    @property
    def row_length(self) -> int:
        mask = self.extras.get("attention_mask")
        return (len(self) if mask is None else int(mask.count_nonzero())) + sum(self.others)

    @property
    def unlabelled(self) -> int:
        """The tokens of its row before its first label. Where at most a BOS is unlabelled, all of them."""
        labelled = [] if self.labels is None else (self.labels[self.attended] >= 0).nonzero()[:1, 0].tolist()
        return self.others[0] + labelled[0] if labelled and labelled[0] > 1 else self.row_length

    @property
    def form(self) -> tuple[Any, ...]:
        """Sequences can share a pass if this is equal, and the shapes of their media."""
        kinds = [(name, type(x) if isinstance(x, Tensor | list) else repr(x)) for name, x in self.extras.items()]
        return (*kinds, self.source and self.source.form, self.media and self.media.form)


def media_sequence(media: Media, real: Tensor, row: int, extras: dict[str, Any]) -> TokenSequence:
    """The tokens that the model makes of these. Those that are not `real` [T] keep their place, as in its own pass."""
    columns, extras = torch.arange(len(real)), {name: x for name, x in extras.items() if name != "attention_mask"}
    mask = {} if real.all() else {"attention_mask": real.long()}
    return TokenSequence(columns, row, columns, None, extras | mask, media=media)


@dataclass(frozen=True)
class Batch:
    """The sequences of one batch of the caller's. A packed row holds several, and an empty row none."""

    sequences: list[TokenSequence]
    rows: int
    width: int
    source_width: int = 0
    row_labels: list[Any] | None = None  # for each row, labels that are not one for each token; None where it has none

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.width

    @cached
    def lengths(self) -> Tensor:
        """[rows]: the real tokens in each."""
        by_row = {sequence.row: sequence.row_length for sequence in self.sequences}
        return torch.tensor([by_row.get(row, 0) for row in range(self.rows)])

    @cached
    def prompts(self) -> dict[int, Prompt]:
        """By row, for those that have tokens."""
        return {sequence.row: sequence.prompt for sequence in self.sequences if sequence.prompt}

    @property
    def tokens(self) -> int:
        return sum(
            int(s.extras["attention_mask"].sum()) if s.media and "attention_mask" in s.extras else len(s)
            for s in self.sequences
        )

    @property
    def has_ids(self) -> bool:
        return all(sequence.has_ids for sequence in self.sequences)

    @property
    def source(self) -> "Batch":
        """What the encoder reads, where these sequences go to a decoder."""
        return Batch([s.source for s in self.sequences if s.source], self.rows, self.source_width)

    def laid_out(self, *, source: bool = False) -> Tensor:
        """The ids [rows, width], with -1 for padding."""
        ids = torch.full((self.rows, self.source_width if source else self.width), -1)
        if parts := [sequence.source if source and sequence.source else sequence for sequence in self.sequences]:
            rows = torch.tensor([part.row for part in parts]).repeat_interleave(torch.tensor(list(map(len, parts))))
            ids[rows, torch.cat([part.columns for part in parts])] = torch.cat([part.masked_ids for part in parts])
        return ids


def join(batches: Iterable[Batch]) -> Batch:
    """One batch of all their rows."""
    parts = list(batches)
    sequences = [sequence for part in parts for sequence in part.sequences]
    widths = max(p.width for p in parts), max(p.source_width for p in parts)
    labels = [label for part in parts for label in part.row_labels or [None] * part.rows]
    return Batch(sequences, sum(p.rows for p in parts), *widths, labels if any(p.row_labels for p in parts) else None)


@dataclass(frozen=True)
class MicroBatch:
    """Sequences that share one pass, padded on the right: b of them, in t columns."""

    sequences: list[TokenSequence]
    shape: tuple[int, int] | None = None  # of the caller's batch; None for a stream
    source_width: int = 0
    is_reference: bool = False
    is_corrupted: bool = False

    @cached
    def ids(self) -> Tensor:
        return _padded([s.ids for s in self.sequences])

    @cached
    def columns(self) -> Tensor:
        """[b, t]: each token's column in the caller's batch; -1 for padding."""
        return _padded([s.columns for s in self.sequences], -1)

    @cached
    def rows(self) -> Tensor:
        return torch.tensor([s.row for s in self.sequences])

    @cached
    def real(self) -> Tensor:
        return self.columns >= 0

    @cached
    def attended(self) -> Tensor:
        """[b, t]: `real`, less any tokens that keep their position but are masked."""
        return self._extras["attention_mask"].bool() if "attention_mask" in self._extras else self.real

    @cached
    def source(self) -> "MicroBatch | None":
        sources, shape = (
            [s.source for s in self.sequences if s.source],
            self.shape and (self.shape[0], self.source_width),
        )
        return (
            MicroBatch(sources, shape, is_reference=self.is_reference, is_corrupted=self.is_corrupted)
            if sources
            else None
        )

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @cached
    def _extras(self) -> dict[str, Any]:
        return {name: _collated([s.extras[name] for s in self.sequences]) for name in self.sequences[0].extras}

    @cached
    def layout(self) -> Layout:
        sizes = np.array([(s.others[0], s.row_length, s.unlabelled) for s in self.sequences], np.int64)
        before, lengths, unlabelled = torch.from_numpy(sizes.T[..., None].copy()).unbind()
        positions = (before + self.attended.cumsum(1) - 1).where(self.attended, -1)
        layout = Layout(
            positions, lengths, self.rows, self.columns, self.shape, unlabelled, self.is_reference, self.is_corrupted
        )
        return layout.with_prompts([s.prompt for s in self.sequences])

    @property
    def feed(self) -> Feed:
        inputs = {"input_ids": self.ids, "attention_mask": self.real.long(), **self._extras}
        media = [each for s in self.sequences if (each := s.any_media)]
        if not self.source:
            return Feed(inputs, self.layout, media=media)
        decoder = {f"decoder_{name}": value for name, value in inputs.items()}
        return Feed(self.source.feed.inputs | decoder, self.layout, self.source.layout, media=media)

    def take(self, laid_out: Tensor) -> Tensor:
        """[b, t, ...] from [rows, width, ...] in the caller's layout. Padding gets an arbitrary value."""
        return laid_out[self.rows[:, None], self.columns]

    def places(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The caller's rows and columns of the chosen tokens [b, t]."""
        return self.rows[:, None].expand_as(chosen)[chosen], self.columns[chosen]

    def tokens_before(self, columns: Tensor) -> Tensor:
        """For columns [b, n] of the caller's, how many of each sequence's tokens stand before them."""
        return torch.searchsorted(self.columns.where(self.real, 2**40), columns.long().contiguous()).int()


def _padded(rows: list[Tensor], padding: int = 0) -> Tensor:
    if len(set(map(Tensor.numel, rows))) == 1:
        return torch.stack(rows)  # several times as fast
    return pad_sequence(rows, batch_first=True, padding_value=padding)


def _collated(values: list[Any]) -> Any:
    if isinstance(values[0], Tensor):
        return _padded(values)
    if not isinstance(values[0], list):
        return values[0]
    items = [item for (item,) in values]
    return torch.stack(list(map(torch.as_tensor, items))) if isinstance(items[0], Tensor | numbers.Number) else items


def tokens_per_pass(device: torch.device) -> int:
    """On a CPU, the activations of about 1,024 tokens stay in cache; a GPU needs more to be busy."""
    return 1024 if device.type == "cpu" else 16384


def pack(
    items: Iterable[Item], size: Callable[[Item], tuple[int, ...]], pass_tokens: int, can_pad: Callable[[], bool]
) -> Iterator[list[Item]]:
    """Groups items of like size, a pass's worth at a time. An item's size is its length in each stack."""
    group: list[Item] = []
    first: tuple[int, ...] = ()  # the size of the group's first and largest item
    padding = 0
    sized = [(size(item), item) for item in items]
    for own, item in sorted(sized, key=lambda pair: (sum(pair[0]), pair[0]), reverse=True):
        if group:
            width, pads = sum(first), own != first
            padding += width - sum(own)
            # Padding is wasted work, but so is a pass of few tokens, which reads all the weights for little.
            if (len(group) + 1) * width > pass_tokens or padding > pass_tokens // 16 or (pads and not can_pad()):
                yield group
                group, padding = [], 0
        first = first if group else own
        group.append(item)
    if group:
        yield group


def pack_sequences(
    sequences: Iterable[TokenSequence], pass_tokens: int, can_pad: Callable[[], bool]
) -> Iterator[list[TokenSequence]]:
    """`pack`, in bounded memory. A sequence is never split."""

    def size(sequence: TokenSequence) -> tuple[int, int]:
        return len(sequence), len(sequence.source or ())

    pools: dict[Any, list[TokenSequence]] = defaultdict(list)
    tokens = count = 0
    for sequence in sequences:
        pools[sequence.form, (media := sequence.any_media) and media.shapes].append(sequence)
        tokens, count = tokens + sum(size(sequence)), count + 1
        if tokens >= _POOL_PASSES * pass_tokens or count >= _POOL_SEQUENCES:
            yield from (group for pool in pools.values() for group in pack(pool, size, pass_tokens, can_pad))
            pools, tokens, count = defaultdict(list), 0, 0
    yield from (group for pool in pools.values() for group in pack(pool, size, pass_tokens, can_pad))


def layouts(batch: Batch) -> Iterator[Layout]:
    """All of the batch's tokens, with little padding."""
    return (MicroBatch(group, batch.shape).layout for group in pack_sequences(batch.sequences, 2**16, lambda: True))
