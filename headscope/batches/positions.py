"""Choosing positions in a batch: by index among each row's real tokens, or by a mask over its columns."""

from typing import Any

import torch
from torch import Tensor

from headscope.core.arguments import as_tensor, booleans, integers
from headscope.engine.forward import IN_OUR_PASS


def on_host(positions: Any) -> Any:
    """For positions that a hook will read: reading them from a GPU would make the host wait in every layer."""
    return positions.cpu() if isinstance(positions, Tensor) else positions


def column_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Tensor:
    """[B, T], from a mask [B, T] or [T]."""
    mask = booleans(name, mask).cpu()
    if mask.shape not in (shape, shape[1:], (1, shape[1])):
        raise ValueError(f"{name} has shape {list(mask.shape)}, but the batch is {list(shape)}")
    return mask.expand(shape)


def indexed_columns(name: str, indices: Any, real: Tensor) -> Tensor:
    """[B, Q]: the columns of the real tokens that an index, a list or a slice picks; -1 where a row is too short.

    Short rows of a slice that counts from the end are aligned at its end, so that [:, -1] is the same token in all.
    """
    lengths = real.sum(1, keepdim=True)
    if isinstance(indices, slice):
        rows = [torch.tensor(range(length)[indices], dtype=torch.long) for length in lengths.flatten().tolist()]
        side = "left" if (indices.start or 0) < 0 else "right"
        picked = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    else:
        picked = integers(name, indices).cpu()
        if picked.dim() > 1:
            raise ValueError(
                f"{name} must be an index, a list of indices or a slice, not of shape {list(picked.shape)}"
            )
        picked = picked.reshape(1, -1) + lengths * (picked.reshape(1, -1) < 0)
    exists = (picked >= 0) & (picked < lengths)
    columns = torch.argsort(~real, dim=1, stable=True)  # the real ones first
    return columns.take_along_dim(picked * exists, 1).where(exists, -1)


def is_mask(positions: Any) -> bool:
    if isinstance(positions, slice):
        return False
    tensor = as_tensor("positions", positions)
    return tensor.dtype is torch.bool or tensor.dim() == 2


def refuse_ambiguous(name: str, positions: Any, real: Tensor) -> None:
    """Indices apply to every row. Some look as if they were meant otherwise."""
    if is_mask(positions) or isinstance(positions, slice) or IN_OUR_PASS.get():  # there the shape is not the caller's
        return
    indices, (rows, width) = as_tensor(name, positions), real.shape
    if indices.shape == (width,) and width > 2 and ((indices == 0) | (indices == 1)).all():
        raise ValueError(f"{name} looks like a mask of 0 and 1; pass a mask as booleans, with .bool()")
    if indices.shape == (rows,) and rows > 1 and hasattr(positions, "tolist") and (indices.diff() != 1).any():
        raise ValueError(
            f"{name} has as many indices as the batch has rows. For one column in each row, pass the mask "
            f"torch.arange({width}) == {name}[:, None]; for the same indices in every row, pass a list"
        )


def chosen_positions(name: str, positions: Any, real: Tensor) -> Tensor:
    """[B, T] booleans, from indices, a slice or a mask. Padding is never chosen."""
    refuse_ambiguous(name, positions, real)
    if is_mask(positions):
        return column_mask(name, positions, real.shape) & real
    columns = indexed_columns(name, positions, real)
    return real.new_zeros(len(real), real.shape[1] + 1).scatter(1, columns + 1, True)[:, 1:]
