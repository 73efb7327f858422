"""headscope keeps its own bookkeeping on the CPU, also after `torch.set_default_device("cuda")`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def cpu_by_default(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """For a public function or a hook: tensors that it makes without naming a device are on the CPU."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
            return function(*args, **kwargs)

    return call


def public_block(function: Callable[Arguments, Iterator[Value]]) -> Callable[Arguments, AbstractContextManager[Value]]:
    """`contextmanager`, with `cpu_by_default` for the set-up but not for the user's code inside the block."""

    @contextmanager
    @wraps(function)
    def block(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Value]:
        with ExitStack() as stack:
            yield cpu_by_default(stack.enter_context)(contextmanager(function)(*args, **kwargs))

    return block
