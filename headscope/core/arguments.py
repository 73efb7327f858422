"""Checks of arguments that several public functions share."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headscope.core.memory import free_bytes
from headscope_kernels.attention.problem import MAX_LENGTH


def whole_number(name: str, value: Any, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {value}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def as_tensor(name: str, value: Any) -> Tensor:
    try:
        return value.resolve_neg() if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a list of numbers ({error})") from None


def integers(name: str, value: Any) -> Tensor:
    """As int64."""
    tensor = as_tensor(name, value)
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool):
        raise TypeError(f"{name} must be integers, not {tensor.dtype}")
    return tensor.long()


def booleans(name: str, value: Any) -> Tensor:
    """From booleans, or from zeros and ones."""
    tensor = as_tensor(name, value)
    if tensor.dtype is not torch.bool and ((tensor != 0) & (tensor != 1)).any():
        raise ValueError(f"{name} must hold only True and False, or 1 and 0")
    return tensor.bool()


def broadcast(name: str, tensor: Tensor, shape: tuple[int, ...], axes: str) -> Tensor:
    try:
        return tensor if tensor.shape == shape else tensor.expand(shape)
    except RuntimeError:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, which does not fit {axes} = {list(shape)}") from None


def own_scores(
    targets: Mapping[str, Any] | None, spans: Mapping[str, Any] | None, shape: tuple[int, int], device: torch.device
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The caller's targets as [B, T] and spans as [B, T, 2], in int32."""
    if targets is None and spans is None:
        return {}, {}

    def positions(name: str, value: Any) -> Tensor:
        tensor = integers(name, value).to(device).clamp(-1, MAX_LENGTH).int()
        if tensor.dim() == 1 and len(tensor) == shape[0] == shape[1] > 1:
            raise ValueError(
                f"{name} is ambiguous: the batch has {shape[0]} rows and as many queries. Give it the shape "
                f"[1, {shape[1]}] for one value per query, or [{shape[0]}, 1] for one per row"
            )
        return broadcast(name, tensor, shape, "[batch, queries]")

    def span(name: str, pair: Any) -> Tensor:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"spans[{name!r}] must be a pair (start, stop)")
        return torch.stack([positions(f"spans[{name!r}]", end) for end in pair], -1)

    if not all(given is None or isinstance(given, Mapping) for given in (targets, spans)):
        raise TypeError("targets and spans must be dicts, whose keys name the scores")
    return (
        {name: positions(f"targets[{name!r}]", value) for name, value in (targets or {}).items()},
        {name: span(name, pair) for name, pair in (spans or {}).items()},
    )


def check_fits(what: str, size: int, way_out: str, device: torch.device | None = None) -> None:
    """Refuses to allocate `size` bytes if they would take more than 80% of the free memory."""
    if size < 2**27:
        return
    free = free_bytes(device)
    if size > 0.8 * free:
        raise ValueError(f"{what} would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free; {way_out}")
