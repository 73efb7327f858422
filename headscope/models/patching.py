"""Temporary changes to modules, undone when their block ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def replaced(method: str, functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module runs the given function in place of that method."""
    before = [(vars(module), vars(module).get(method)) for module in functions]
    try:
        for module, function in functions.items():
            vars(module)[method] = function
        yield
    finally:
        for fields, own in before:
            if own is None:
                fields.pop(method, None)
            else:
                fields[method] = own


@contextmanager
def evaluating(modules: list[nn.Module]) -> Iterator[None]:
    """Eval mode. Also undoes what a pass does to a dynamic RoPE, whose frequencies follow the longest input so far."""
    training = [module for module in modules if module.training]
    ropes = [(module, dict(vars(module)), dict(module._buffers)) for module in modules if "rope_type" in vars(module)]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module, fields, buffers in ropes:
            vars(module).clear()
            vars(module).update(fields)
            module._buffers.update(buffers)
        for module in training:
            module.training = True
