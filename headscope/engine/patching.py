"""Temporary changes to modules, undone when their block ends."""

import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

EDITS: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()  # those in force, which results record


def uncompiled() -> AbstractContextManager[Any]:
    """Code that torch.compile has traced already would not see new hooks."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def under_edit(model: nn.Module, description: str) -> Iterator[None]:
    """For a block in which the user's own code runs an edited model."""
    EDITS.setdefault(model, []).append(description)
    try:
        with uncompiled():
            yield
    finally:
        EDITS[model].remove(description)


def digest(*values: Any) -> str:
    """Tells apart what is too long to describe."""
    return f"{zlib.crc32(repr(values).encode()):08x}"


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
