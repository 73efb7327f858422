"""Edits that a `with` block puts on the user's own model: for its own thread, and for no copy of the model."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from headscope.batches.layout import Layout
from headscope.core.devices import cpu_by_default
from headscope.engine.blocking import Blocking
from headscope.engine.catching import block_in, stop_catching
from headscope.engine.edits import Edit
from headscope.engine.steps import Step, Steps, arguments_of, calling_frames, entrances, generation_frames
from headscope.models.structure import Anatomy
from headscope.models.walking import modules_of

_REMEMBERED_CALLS = 1024  # whose backward pass may still come
_CONTINUOUS_BATCHING = "transformers.generation.continuous_batching.continuous_api"


class Hook:
    """Ours, on the user's model. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, block: Block | None = None, function: Callable[..., Any] | None = None) -> None:
        self.block, self._function = block, function

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        if self.block is None or self._function is None or not self.block.open:
            return None
        if getattr(module, "_is_replica", False):
            raise ValueError(
                "a block of headscope holds for one thread, and DataParallel runs several; call its .module instead"
            )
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
    unedited: str | None = None  # the fingerprint of the weights before it swapped them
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


class FollowingBlock(Block):
    """Is told of each call of the model in its thread, by the outermost entrance through which that comes."""

    _depth: int | None = None
    missed_batching = False  # its thread has had continuous batching run the model, in another thread

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    def end(self, arguments: list[Any], output: Any) -> None:
        """After an error the output is None. After Ctrl-C this is not called."""
        raise NotImplementedError

    def enter(self, depth: int, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if self.is_ours and (self._depth is None or depth <= self._depth):
            stop_catching()
            self._depth = depth
            self.begin(module, args, kwargs)
        elif not (self.is_ours or depth) and any(calling_frames(_CONTINUOUS_BATCHING)):
            self.missed_batching |= any(calling_frames(_CONTINUOUS_BATCHING, self.thread))

    def leave(self, depth: int, _: nn.Module, args: tuple[Any, ...], *others: Any) -> None:
        """`others` are the keyword arguments and the output."""
        if self.is_ours and self._depth == depth:
            self._depth = None
            self.end([*args, *(others[0] or {}).values()], others[-1])


@contextmanager
def following(block: FollowingBlock, anatomy: Anatomy) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(uncompiled())
        undo.callback(stop_catching)
        for depth, module in enumerate(entrances(anatomy)):
            enter, leave = (Hook(block, partial(step, depth)) for step in (block.enter, block.leave))
            undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(leave, with_kwargs=True, always_call=True))
        try:
            yield
        finally:
            block.open = False
    if block.missed_batching:
        raise ValueError(
            "generate_batch and cache_implementation='paged' run the model in a thread of their own, which this block "
            "did not reach; use generate with another cache"
        )


@dataclass
class _Call:
    """One call of the model by the user."""

    step: Step | None = None  # for an edit by position
    # Autograd numbers its nodes in the order of their making. A checkpoint around the whole call has made one already.
    first_node: int = field(default_factory=lambda: torch.autograd._get_sequence_nr() - 1)
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)
    layout: Layout | None = None
    keys: Layout | None = None  # for a blocking
    checkpointed: bool = False


class _EditBlock(FollowingBlock):
    def __init__(self, edit: Edit) -> None:
        super().__init__(edit.description, edit)
        self._by_position, self._steps = edit.by_position, Steps(edit.anatomy)
        self._anatomy, self.applied, self.generated_elsewhere = edit.anatomy, False, False
        self._current: _Call | None = None
        self._earlier: deque[_Call] = deque(maxlen=_REMEMBERED_CALLS)

    def enter(self, depth: int, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        super().enter(depth, module, args, kwargs)
        if not self.is_ours and not depth and generation_frames(self._anatomy):
            self.generated_elsewhere = True

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._current = _Call(self._steps.begin(arguments_of(module, args, kwargs)) if self._by_position else None)

    def end(self, arguments: list[Any], output: Any) -> None:
        call, self._current = self._current or _Call(), None
        if call.step:
            self._steps.end(call.step, arguments, output)
        for tensor in tree_leaves(output) if call.checkpointed else ():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(self._refuse_once_closed)

    def _refuse_once_closed(self, _: Tensor) -> None:
        if not self.open:
            raise ValueError(
                "gradient checkpointing would run the model again without the edit; call backward() inside the block"
            )

    def layout_of(self, activation: Tensor) -> Layout | None:
        call = self._call_of(activation.shape)
        return call.layout if call else None

    def enter_layer(self, blocking: Blocking, layer: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        step = self._current and self._current.step
        own = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)).shape
        if (call := self._call_of((step and step.shape) or own)) and call.layout:
            if call.keys is None:
                call.keys = cpu_by_default(self._steps.keys)(call.step, call.layout) if call.step else call.layout
            block_in(module, blocking, layer, _last_tokens(call.layout, own), call.keys)

    @cpu_by_default
    def _call_of(self, shape: Sequence[int]) -> _Call | None:
        if (node := torch._C._current_autograd_node()) is not None:
            return self._call_in_backward(node._sequence_nr())
        if not self.is_ours:
            return None
        call = self._current or _Call()
        if call.layout is None:
            (rows, count), self.applied = shape[:2], True
            if call.step:
                call.layout = self._steps.layout(call.step, rows, count)
            else:
                call.layout = Layout.of_prompt(torch.ones(rows, count, dtype=torch.bool))
            call.checkpointed = any(calling_frames("torch.utils.checkpoint"))
            if call.checkpointed or call.with_gradients:
                self._earlier.append(call)
        return call

    def _call_in_backward(self, node: int) -> _Call | None:
        """Checkpointing runs part of a call again, and on a GPU it does so in one of autograd's own threads."""
        if not (self.is_ours or isinstance(threading.current_thread(), threading._DummyThread)):
            return None
        return next((call for call in reversed(self._earlier) if call.first_node <= node), None)


def _last_tokens(layout: Layout, shape: torch.Size) -> Layout:
    """A layer that makes no keys of its own may run just the tokens whose logits are kept, as in Gemma 4."""
    if (
        len(shape) != 3
        or shape[0] != len(layout.positions)
        or layout.columns is None
        or shape[1] >= layout.columns.shape[1]
    ):
        return layout
    return replace(layout, positions=layout.positions[:, -shape[1] :], columns=layout.columns[:, -shape[1] :])


@contextmanager
def editing(edit: Edit) -> Iterator[None]:
    """Within the block, the edit applies to the user's own calls of the model, and to headscope's."""
    block = _EditBlock(edit)
    with ExitStack() as undo:
        undo.enter_context(following(block, edit.anatomy))
        for layer, module in edit.modules.items():
            undo.enter_context(edit.attach(layer, module, block.layout_of, partial(Hook, block)))
            hooks: Any = module._forward_pre_hooks if edit.on_input else module._forward_hooks
            for key in sorted((key for key, hook in hooks.copy().items() if isinstance(hook, Hook)), reverse=True):
                hooks.move_to_end(key, last=False)  # of nested edits, the innermost comes last
        if edit.blocking:
            for layer, module in edit.blocking.modules.items():
                enter = Hook(block, partial(block.enter_layer, edit.blocking, layer))
                undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(Hook(block, stop_catching), always_call=True))
        try:
            yield
        finally:
            block.open, block.edit = False, None
    if block.generated_elsewhere and not block.applied:
        message = "generate ran in another thread, without this edit; open the block in the thread that runs the model"
        warnings.warn(message, stacklevel=1)


@contextmanager
def as_loaded(model: nn.Module) -> Iterator[None]:
    """Makes headscope measure a half-precision model in its own dtype, inside a `with` block.

    By default, a model whose attention is changed by half precision is run in float32 arithmetic, and its results say
    so in `info["upcast_from"]`.

    Args:
        model: A loaded model.

    Example:
        >>> with headscope.as_loaded(model):
        ...     scores = headscope.score_heads(model, "One, two. One, two.")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"as_loaded takes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    with marking(model, Block(as_loaded=True)):
        yield


@contextmanager
def marking(model: nn.Module, block: Block) -> Iterator[None]:
    """Lets headscope's calls find a block that has no hooks of its own."""
    with ExitStack() as undo:
        for module in modules_of(model):
            if module is model or "config" in vars(module):  # a call may be given any of these
                undo.enter_context(module.register_forward_pre_hook(Hook(block)))
        yield


class ProcessWide:
    """A switch that belongs to the whole process, so that all open blocks share it."""

    def __init__(self, switch: Callable[[], AbstractContextManager[Any]]) -> None:
        self._switch, self._lock, self._users, self._undo = switch, threading.Lock(), 0, ExitStack()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._switch())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


def _eager_stance() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


uncompiled = ProcessWide(_eager_stance).held  # compiled code would not see new hooks
