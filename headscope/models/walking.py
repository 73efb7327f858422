"""Quick answers about a module, for what every call asks before its first pass."""

import inspect
from functools import lru_cache
from types import MethodType
from typing import Any

from torch import nn


def modules_of(root: nn.Module) -> list[Any]:
    """`list(root.modules())`, in a fifth of the time."""
    found: dict[nn.Module, None] = {}
    waiting: list[Any] = [root]
    while waiting:
        if (module := waiting.pop()) is not None and module not in found:
            found[module] = None
            if children := module._modules:
                waiting += reversed(children.values())
    return list(found)


def forward_signature(module: nn.Module) -> inspect.Signature:
    forward = module.forward
    if isinstance(forward, MethodType) and "forward" not in vars(module):  # one of its own might keep the model alive
        return _signature_of_method(forward.__func__)
    return inspect.signature(forward)


@lru_cache(maxsize=256)
def _signature_of_method(function: Any) -> inspect.Signature:
    return inspect.signature(MethodType(function, object()))
