"""Argument checks that several weight analyses share."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from headscope.core.arguments import whole_number


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: Any, limit: int, reason: str) -> int:
    """A whole number from 1 to `limit`. `reason` says where the limit comes from."""
    if (count := whole_number(name, value)) > limit:
        raise ValueError(f"{name} must be 1 to {limit} ({reason}), not {count}")
    return count


def check_floats(name: str, value: Any, dims: int) -> Tensor:
    """A real tensor of at least `dims` dimensions, as float32 or float64."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(value).__name__}")
    if value.dim() < dims:
        raise ValueError(f"{name} must have at least {dims} dimensions, not the shape {list(value.shape)}")
    if value.requires_grad:
        value = value.detach()
    if value.dtype is torch.float32 or value.dtype is torch.float64:
        return value
    if value.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")
    return value.float()


def check_alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the wider of their dtypes."""
    if first.device != second.device:
        raise ValueError(f"the tensors must be on one device, not on {first.device} and {second.device}")
    return (first, second) if first.dtype is second.dtype else (first.double(), second.double())
