"""The C++ extension, and how tensors reach it."""

import importlib
import os
from typing import Any

import numpy as np
import torch

# Loaded after torch, so that both use torch's OpenMP runtime.
C: Any = importlib.import_module("headscope_kernels._C")
INSTRUCTION_SETS: tuple[str, ...] = tuple(C.instruction_sets())  # those that this processor runs, best first


def instruction_set() -> str:
    return os.environ.get("HEADSCOPE_ISA") or INSTRUCTION_SETS[0]


def buffer(tensor: torch.Tensor | None, *, aligned: bool = True) -> np.ndarray | None:
    """A CPU tensor's memory. Buffers have no bfloat16, so the extension reads uint16 as that."""
    if tensor is None:
        return None
    if tensor.requires_grad:
        tensor = tensor.detach()
    if aligned and tensor.data_ptr() % tensor.element_size():  # weights mapped from a file may start at any byte
        tensor = tensor.clone()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
