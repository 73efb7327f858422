"""Edits that a `with` block puts on the user's own model: for its own thread, and for no copy of the model."""

import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from headscope.batches.layout import Layout
from headscope.engine.edits import Edit
from headscope.engine.steps import Step, Steps, calling_frames, entrances, running_generate

_REMEMBERED_CALLS = 1024  # whose backward pass may still come


class Hook:
    """Ours, on the user's model. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, block: "Block | None" = None, function: Callable[..., Any] | None = None) -> None:
        self.block, self._function = block, function

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        if self.block is None or self._function is None or not self.block.open:
            return None
        if getattr(module, "_is_replica", False):
            raise ValueError("an edit holds for one thread, and DataParallel runs several; call its .module instead")
        return self._function(module, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


@dataclass(eq=False)
class Block:
    """An open `with` block. Its hooks on the model are the only record of it, and headscope's calls look for those."""

    note: str = ""  # for the results' `info`
    edit: Edit | None = None
    as_loaded: bool = False
    swaps_weights: bool = False  # then it holds for all threads
    thread: threading.Thread = field(default_factory=threading.current_thread)
    open: bool = True

    @property
    def is_ours(self) -> bool:
        return self.open and (self.swaps_weights or self.thread is threading.current_thread())


def blocks_in_force(modules: Iterable[nn.Module]) -> list[Block]:
    """This thread's, outermost first."""
    hooks = [
        item for module in modules if module._forward_pre_hooks for item in module._forward_pre_hooks.copy().items()
    ]
    ours = {key: hook.block for key, hook in hooks if isinstance(hook, Hook) and hook.block and hook.block.is_ours}
    return list(dict.fromkeys(ours[key] for key in sorted(ours)))


@dataclass
class _Call:
    """One call of the model by the user."""

    depth: int  # of the entrance through which it came
    step: Step | None = None  # for an edit by position
    # Autograd numbers its nodes in the order of their making. A checkpoint around the whole call has made one already.
    first_node: int = field(default_factory=lambda: torch.autograd._get_sequence_nr() - 1)
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)
    layout: Layout | None = None
    checkpointed: bool = False


class _EditBlock(Block):
    def __init__(self, edit: Edit) -> None:
        super().__init__(edit.description, edit)
        self._by_position, self._steps = edit.by_position, Steps(edit.anatomy)
        self._anatomy, self.applied, self.generated_elsewhere = edit.anatomy, False, False
        self._current: _Call | None = None
        self._earlier: deque[_Call] = deque(maxlen=_REMEMBERED_CALLS)

    def enter(self, depth: int, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if self.is_ours and (self._current is None or depth <= self._current.depth):
            self._current = _Call(depth, self._steps.begin(module, args, kwargs) if self._by_position else None)
        elif not self.is_ours and not depth and running_generate(self._anatomy):
            self.generated_elsewhere = True

    def leave(self, depth: int, _: nn.Module, args: tuple[Any, ...], *others: Any) -> None:
        """`others` are the keyword arguments and the output."""
        if not (self.is_ours and self._current and self._current.depth == depth):
            return
        call, self._current = self._current, None
        if call.step:
            self._steps.end(call.step, [*args, *others[0].values()], others[-1])
        for tensor in tree_leaves(others[-1]) if call.checkpointed else ():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(self._refuse_once_closed)

    def _refuse_once_closed(self, _: Tensor) -> None:
        if not self.open:
            raise ValueError(
                "gradient checkpointing would run the model again without the edit; call backward() inside the block"
            )

    def layout_of(self, activation: Tensor) -> Layout | None:
        if (node := torch._C._current_autograd_node()) is not None:
            return self._layout_in_backward(node._sequence_nr())
        if not self.is_ours:
            return None
        call = self._current or _Call(0)
        if call.layout is None:
            (rows, count), self.applied = activation.shape[:2], True
            if call.step:
                call.layout = self._steps.layout(call.step, rows, count)
            else:
                call.layout = Layout.of_prompt(torch.ones(rows, count, dtype=torch.bool))
            call.checkpointed = any(calling_frames("torch.utils.checkpoint"))
            if call.checkpointed or call.with_gradients:
                self._earlier.append(call)
        return call.layout

    def _layout_in_backward(self, node: int) -> Layout | None:
        """Checkpointing runs part of a call again, and on a GPU it does so in one of autograd's own threads."""
        if not (self.is_ours or isinstance(threading.current_thread(), threading._DummyThread)):
            return None
        return next((call.layout for call in reversed(self._earlier) if call.first_node <= node), None)


@contextmanager
def editing(edit: Edit) -> Iterator[None]:
    """Within the block, the edit applies to the user's own calls of the model, and to headscope's."""
    block = _EditBlock(edit)
    with ExitStack() as undo:
        undo.enter_context(uncompiled())
        for depth, module in enumerate(entrances(edit.anatomy)):
            enter, leave = (Hook(block, partial(step, depth)) for step in (block.enter, block.leave))
            undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(leave, with_kwargs=True, always_call=True))
        for layer, module in edit.modules.items():
            undo.enter_context(edit.attach(layer, module, block.layout_of, partial(Hook, block)))
            hooks: Any = module._forward_pre_hooks if edit.on_input else module._forward_hooks
            for key in sorted((key for key, hook in hooks.copy().items() if isinstance(hook, Hook)), reverse=True):
                hooks.move_to_end(key, last=False)  # of nested edits, the innermost comes last
        try:
            yield
        finally:
            block.open, block.edit = False, None
    if block.generated_elsewhere and not block.applied:
        message = "generate ran in another thread, without this edit; open the block in the thread that runs the model"
        warnings.warn(message, stacklevel=1)


@contextmanager
def as_loaded(model: nn.Module) -> Iterator[None]:
    """Within the block, headscope measures a half-precision model in its own dtype.

    By default, a model whose attention is changed by half precision is run in float32 arithmetic, and its results say
    so in `info["upcast_from"]`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"as_loaded takes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    with marking(model, Block(as_loaded=True)):
        yield


@contextmanager
def marking(model: nn.Module, block: Block) -> Iterator[None]:
    """Lets headscope's calls find a block that has no hooks of its own."""
    with ExitStack() as undo:
        for module in model.modules():
            if module is model or "config" in vars(module):  # a call may be given any of these
                undo.enter_context(module.register_forward_pre_hook(Hook(block)))
        yield


class _Uncompiled:
    """Compiled code would not see new hooks. The switch is the whole process's, so all open blocks share it."""

    lock, users, undo = threading.Lock(), 0, ExitStack()


os.register_at_fork(after_in_child=lambda: setattr(_Uncompiled, "lock", threading.Lock()))


@contextmanager
def uncompiled() -> Iterator[None]:
    with _Uncompiled.lock:
        if not _Uncompiled.users and "torch._dynamo" in sys.modules:
            _Uncompiled.undo.enter_context(torch.compiler.set_stance("force_eager"))
        _Uncompiled.users += 1
    try:
        yield
    finally:
        with _Uncompiled.lock:
            _Uncompiled.users -= 1
            if not _Uncompiled.users:
                _Uncompiled.undo.close()
