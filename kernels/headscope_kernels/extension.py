"""The C++ extension, and how tensors reach it."""

import importlib
from typing import Any

import numpy as np
import torch

# Loaded after torch, so that both use torch's OpenMP runtime.
C: Any = importlib.import_module("headscope_kernels._C")


def buffer(tensor: torch.Tensor | None) -> np.ndarray | None:
    """A CPU tensor's memory. Buffers have no bfloat16, so the extension reads uint16 as that."""
    if tensor is None:
        return None
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.data_ptr() % tensor.element_size():  # weights mapped from an older safetensors file start at any byte
        tensor = tensor.clone()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
