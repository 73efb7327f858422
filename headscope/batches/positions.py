"""Choosing tokens: by index among each row's real tokens, by their text, or by a mask over the columns of the batch.

Indices apply to every row, but for integers [B, 1], which hold one index for each row.
"""

from typing import Any

import torch
from torch import Tensor

from headscope.batches.layout import Layout
from headscope.batches.passages import Search, is_text
from headscope.batches.sequences import Batch, layouts
from headscope.core.arguments import as_tensor, booleans, integers
from headscope.models.tokens import Vocabulary


def read_positions(name: str, positions: Any, vocabulary: Vocabulary) -> Any:
    """A caller's choice of tokens, as `chosen_tokens` takes it. Call it once, at the public edge.

    Text gets its tokenizer. A tensor leaves the GPU, where reading it would make the host wait in every layer.
    """
    if is_text(positions) and not isinstance(positions, Search):
        return Search(name, positions, vocabulary.speller)
    if not (positions is None or isinstance(positions, slice | Search)):
        as_tensor(name, positions)  # later errors would not know the argument's name
    return positions.cpu() if isinstance(positions, Tensor) else positions


def refuse_pair(name: str, positions: Any) -> None:
    """In `spans=`, (3, 9) is a range. Where it would be two indices, nothing would show the mistake."""
    if isinstance(positions, tuple) and len(positions) == 2 and not (is_text(positions) or is_mask(positions)):
        raise TypeError(
            f"{name} is the pair {positions!r:.60}; pass slice(start, stop) for a range of each row's real tokens, "
            "or a list for two indices"
        )


def column_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Tensor:
    """[B, T], from a mask [B, T] or [T]."""
    mask = booleans(name, mask).cpu()
    if mask.shape not in (shape, shape[1:], (1, shape[1])):
        raise ValueError(f"{name} has shape {list(mask.shape)}, but the batch is {list(shape)}")
    return mask.expand(shape)


def indexed_positions(name: str, indices: Any, lengths: Tensor) -> Tensor:
    """[B, Q]: the positions that an index, a list or a slice picks in rows of these lengths [B, 1]; -1 for none.

    Short rows of a slice that counts from the end are aligned at its end, so that [:, -1] is the same token in all.
    """
    if isinstance(indices, slice):
        rows = [torch.tensor(range(length)[indices], dtype=torch.long) for length in lengths.flatten().tolist()]
        side = "left" if (indices.start or 0) < 0 else "right"
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    picked = _from_start(name, indices, lengths)
    return picked.where((picked >= 0) & (picked < lengths), -1)


def _from_start(name: str, indices: Any, lengths: Tensor) -> Tensor:
    picked = integers(name, indices).cpu()
    if picked.dim() > 1 and picked.shape != lengths.shape:
        raise ValueError(
            f"{name} must be an index, a list of indices, a slice or one index for each row, {list(lengths.shape)}, "
            f"not of shape {list(picked.shape)}"
        )
    picked = picked if picked.dim() > 1 else picked.reshape(1, -1)
    return picked + lengths * (picked < 0)


def indexed_columns(name: str, indices: Any, real: Tensor) -> Tensor:
    """`indexed_positions`, as columns of a batch whose real tokens are `real` [B, T]."""
    picked = indexed_positions(name, indices, real.sum(1, keepdim=True))
    columns = torch.argsort(~real, dim=1, stable=True)  # the real ones first
    return columns.take_along_dim(picked.clamp(min=0), 1).where(picked >= 0, -1)


def follows_rows(positions: Any) -> bool:
    """Whether they belong to one batch: a mask, text, or one index for each row."""
    if is_text(positions):
        return True
    if positions is None or isinstance(positions, slice):
        return False
    tensor = as_tensor("positions", positions)
    return tensor.dtype is torch.bool or tensor.dim() == 2


def is_mask(positions: Any) -> bool:
    if is_text(positions) or not follows_rows(positions):
        return False
    tensor = as_tensor("positions", positions)
    return tensor.dtype is torch.bool or tensor.shape[1] != 1


def refuse_zeros_and_ones(name: str, indices: Tensor, width: int) -> None:
    if indices.shape == (width,) and width > 2 and ((indices == 0) | (indices == 1)).all():
        raise ValueError(f"{name} looks like a mask of 0 and 1; pass a mask as booleans, with .bool()")


def refuse_ambiguous(name: str, positions: Any, shape: tuple[int, int]) -> None:
    """Indices apply to every row. Some look as if they were meant otherwise."""
    if follows_rows(positions) or isinstance(positions, slice):
        return
    indices, (rows, width) = as_tensor(name, positions), shape
    refuse_zeros_and_ones(name, indices, width)
    if indices.shape == (rows,) and rows > 1 and hasattr(positions, "tolist") and (indices.diff() != 1).any():
        raise ValueError(
            f"{name} has as many indices as the batch has rows. For one index in each row, pass {name}[:, None]; "
            "for the same indices in every row, pass a list"
        )


def check_each_row(name: str, positions: Any, lengths: Tensor) -> None:
    """An index that is given for one row must lie in it. `lengths` are the rows' [B]."""
    if follows_rows(positions) and not is_mask(positions) and not isinstance(positions, Search):
        missed = (indexed_positions(name, positions, lengths[:, None])[:, 0] < 0) & (lengths > 0)
        for row in missed.nonzero()[:1, 0]:
            raise ValueError(f"{name} is {int(positions[row][0])} in row {row}, which has {lengths[row]} tokens")


def rows_of(name: str, count: int, layout: Layout) -> Tensor:
    """[b]: the row that each sequence of a pass has in something with `count` rows, which must be the batch's."""
    if layout.rows is None:
        raise ValueError(f"{name} follows the rows of a batch, and this call runs prompts that are not in one")
    rows = layout.shape[0] if layout.shape else max(count, int(layout.rows.max()) + 1)
    if rows == count * layout.copies:
        return layout.rows // layout.copies
    if rows != count:
        raise ValueError(f"{name} has {count} rows, but the batch has {rows}{'' if layout.shape else ' or more'}")
    return layout.rows


def chosen_tokens(name: str, positions: Any, layout: Layout) -> Tensor:
    """[b, t] booleans, from None (all tokens), or any other form that `read_positions` gives. Padding is never chosen.

    Negative numbers count from the end of the prompt. Other numbers, and a slice with no stop, reach past it.
    Text is looked for in the prompt alone.
    """
    at, lengths, real = layout.positions, layout.lengths, layout.positions >= 0
    if positions is None:
        return real
    if isinstance(positions, Search):
        return _found_tokens(name, positions, layout)
    if is_mask(positions):
        mask = as_tensor(name, positions)
        if layout.copies > 1 and layout.shape and mask.shape[:-1] == (layout.shape[0] // layout.copies,):
            mask = mask.repeat_interleave(layout.copies, 0)
        rows = rows_of(name, layout.shape[0] if layout.shape else len(mask), layout) if mask.dim() > 1 else None
        if layout.columns is None:
            rows_of(name, 1, layout)
        assert layout.columns is not None
        mask = column_mask(name, mask, layout.shape or (len(mask) if mask.dim() > 1 else 1, mask.shape[-1]))
        inside = real & (layout.columns < mask.shape[1])
        return mask[0 if rows is None else rows[:, None], layout.columns * inside] & inside
    if isinstance(positions, slice):
        step = positions.indices(0)[2]
        start, stop = (n if n is None else n + lengths * (n < 0) for n in (positions.start, positions.stop))
        if step > 0:
            start = 0 if start is None else start.clamp(min=0)
            inside = (at >= start) & (True if stop is None else at < stop)
        else:
            start = lengths - 1 if start is None else start.minimum(lengths - 1)
            inside = (at <= start) & (True if stop is None else at > stop)
        return real & inside & ((at - start) % step == 0)
    if follows_rows(positions):
        positions = integers(name, positions).cpu()[rows_of(name, len(positions), layout)]
    elif layout.shape and not layout.is_reference:
        refuse_ambiguous(name, positions, layout.shape)
    beyond = int(at.max()) + 1
    picked = _from_start(name, positions, lengths).clamp(-1, beyond) + 1
    return real & real.new_zeros(len(at), beyond + 2).scatter_(1, picked, True).gather(1, at + 1)


class TokenChooser:
    """`chosen_tokens` for an edit, whose layers all ask about the same pass."""

    def __init__(self, name: str, positions: Any) -> None:
        self._name, self._positions, self._picked = name, positions, set[bool]()
        self._latest: tuple[Layout, Tensor] | None = None

    def __call__(self, layout: Layout) -> Tensor:
        if (latest := self._latest) is None or latest[0] is not layout:
            latest = self._latest = layout, chosen_tokens(self._name, self._positions, layout)
            self._picked.add(bool(latest[1].any()))
        return latest[1]

    @property
    def missed(self) -> bool:
        """Whether passes have run, and none had such a token."""
        return self._picked == {False}


def _found_tokens(name: str, search: Search, layout: Layout) -> Tensor:
    prompts = [] if layout.prompt_of is None else [layout.prompts[index] for index in layout.prompt_of.tolist()]
    known = [prompt for prompt in prompts if prompt]
    if len(known) != len(layout.positions):
        raise ValueError(
            f"{name} is text, and this pass does not show the ids of its whole prompt; give the model input_ids, with "
            "no cache from outside the block, or choose the tokens by index or by a mask, as the keys of your own "
            "cross-attention always must be"
        )
    rows = layout.rows if search.rows is None else rows_of(name, search.rows, layout)
    numbers = [None] * len(known) if rows is None else rows.tolist()
    return torch.stack(list(map(search.tokens, known, numbers, layout.positions)))


def chosen_columns(name: str, positions: Any, batch: Batch) -> Tensor:
    """`chosen_tokens` for a whole batch, in its layout: [B, T]."""
    mask = torch.zeros(batch.shape, dtype=torch.bool)
    for layout in layouts(batch):
        assert layout.rows is not None
        assert layout.columns is not None
        sequences, slots = torch.where(chosen_tokens(name, positions, layout))
        mask[layout.rows[sequences], layout.columns[sequences, slots]] = True
    return mask
