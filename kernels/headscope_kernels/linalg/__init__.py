"""Batched SVD, projection and principal angles, for float32 and float64.

Each backend is a module with the same five functions; `reference` documents them. Shapes are trusted here, and
`headscope.weights.linalg` is the checked entry point, but every backend refuses values that are not finite.
"""

import functools
import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

BACKENDS = ("cpu", "hybrid", "reference")
_DEFAULTS = {"cpu": "cpu", "cuda": "hybrid"}  # by the type of device


@contextmanager
def without_autocast() -> Iterator[None]:
    """An enclosing autocast would multiply weights in half precision."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@functools.cache
def load_backend(device: torch.device, name: str | None = None) -> Any:
    """The backend of that name. By default C++ for CPU tensors, the hybrid for CUDA ones, and else PyTorch."""
    if name is None:
        name = _DEFAULTS.get(device.type, "reference")
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"the 'cpu' backend takes CPU tensors, not {device} ones")
    return importlib.import_module(f"{__name__}.{name}")
