"""What a pass is given: the model's inputs, and which of the caller's tokens stands in each of their slots."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headscope.batches.media import Media
from headscope.models.spelling import Speller, Spelling


class Prompt:
    """The ids [n] of a row's real tokens, on the CPU, in which text is looked for. `given` is its string or chat."""

    def __init__(self, ids: Tensor | Sequence[int], given: Any = None) -> None:
        self.ids, self.given = ids, given
        self._spelled: dict[Speller, Spelling] = {}

    def spelling(self, speller: Speller) -> Spelling:
        if speller not in self._spelled:
            self._spelled[speller] = speller.spell(torch.as_tensor(self.ids).tolist())
        return self._spelled[speller]


@dataclass(frozen=True)
class Layout:
    """For a pass over [b, t] tokens. All tensors are on the CPU."""

    positions: Tensor  # [b, t]: each token's index among the real tokens of its row; -1 for padding
    lengths: Tensor  # [b, 1]: the real tokens in the row's prompt. Later positions hold answers or generated tokens
    rows: Tensor | None = None  # [b], in the caller's batch; None where the pass runs something else
    columns: Tensor | None = None  # [b, t], likewise
    shape: tuple[int, int] | None = None  # of the caller's batch; None for a stream
    unlabelled: Tensor | None = None  # [b, 1]: `lengths`, less any tokens from the first label on
    is_reference: bool = False  # the pass runs a batch with other rows, such as that of a mean
    is_corrupted: bool = False  # it runs the corrupted prompts that stand beside the rows of the batch
    prompts: Sequence[Prompt | None] = ()  # empty where the ids are unknown
    prompt_of: Tensor | None = None  # [b]: each sequence's, as an index among those
    copies: int = 1  # how many of its rows `generate` has made of each of the caller's

    @classmethod
    def of_prompt(cls, prompt: Tensor, first: int = 0, count: int | None = None) -> "Layout":
        """`count` columns from `first` on, where `prompt` [B, T] marks real tokens and all later columns are real."""
        (rows, width), lengths = prompt.shape, prompt.sum(1, keepdim=True)
        stop = width if count is None else first + count
        columns = torch.arange(first, stop).expand(rows, -1)
        if first >= width:
            positions = lengths + (columns - width)
        else:
            positions = (prompt.cumsum(1) * prompt - 1)[:, first:stop]
            if stop > width:
                positions = torch.cat([positions, lengths + torch.arange(stop - width)], 1)
        return cls(positions, lengths, torch.arange(rows), columns, (rows, width))

    def with_prompts(self, prompts: Sequence[Prompt | None]) -> "Layout":
        """One for each sequence."""
        return dataclasses.replace(self, prompts=prompts, prompt_of=torch.arange(len(prompts)))

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Layout":
        """For a change along the first axis, such as taking some of the sequences."""
        fields: dict[str, Any] = {name: change(x) if isinstance(x, Tensor) else x for name, x in vars(self).items()}
        return Layout(**fields)


class Window(NamedTuple):
    """Part of a pass over [b, t] tokens. A row may stand in it several times."""

    rows: Tensor  # [n]
    columns: Tensor | None = None  # [n, w]: a run of neighbours in each row; None for all

    @property
    def places(self) -> tuple[Tensor, ...]:
        """An index that gives [n, w, ...] from [b, t, ...]."""
        return (self.rows,) if self.columns is None else (self.rows[:, None], self.columns)

    def of_rows(self, chosen: Tensor) -> "Window":
        return Window(self.rows[chosen], None if self.columns is None else self.columns[chosen])


class Feed(NamedTuple):
    inputs: dict[str, Any]  # a transformers model's keyword arguments, padded on the right
    layout: Layout
    source: Layout | None = None  # the encoder's, where `layout` is a decoder's
    media: Sequence[Media] = ()  # for each row, its own or its source's
    keys: Layout | None = None  # of all tokens so far, where a KV cache holds those before `layout`

    @classmethod
    def of_ids(cls, ids: Tensor) -> "Feed":
        """For unpadded ids [b, t] that are not the caller's."""
        layout = Layout(torch.arange(ids.shape[1]).expand(ids.shape[:2]), torch.full((len(ids), 1), ids.shape[1]))
        layout = layout.with_prompts(list(map(Prompt, ids)) if ids.dim() == 2 else ())
        return cls({"input_ids": ids, "attention_mask": torch.ones(ids.shape[:2], dtype=torch.long)}, layout)

    def take(self, window: Window) -> "Feed":
        """Those tokens, at the same positions."""
        rows, shape = window.rows, self.layout.positions.shape

        def taken(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value[window.places] if value.shape[:2] == shape else value[rows]
            return [value[row] for row in rows.tolist()] if isinstance(value, list) else value

        inputs, layout = self.inputs, self.layout.changed(lambda x: x[rows])
        if window.columns is not None:
            inputs = {"position_ids": torch.arange(shape[1]).expand(shape), **inputs}
            layout = dataclasses.replace(
                layout, positions=taken(self.layout.positions), columns=taken(self.layout.columns)
            )
        source = self.source and self.source.changed(lambda x: x[rows])
        media = taken(list(self.media)) if self.media else ()
        return Feed({name: taken(value) for name, value in inputs.items()}, layout, source, media=media)
