"""Temporary changes to modules, undone when their block ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module runs the given function in place of its forward. Its hooks still run."""
    before = [(vars(module), vars(module).get("forward")) for module in forwards]
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for fields, own_forward in before:
            if own_forward is None:
                fields.pop("forward", None)
            else:
                fields["forward"] = own_forward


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
