"""What tokens a model makes of images or audio, seen by running a twin of it up to its first block."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headscope.core.transfers import to_device
from headscope.models.structure import Anatomy
from headscope.models.twin import Twin
from headscope.models.walking import forward_signature

_REMEMBERED = 1024
_SIGHTS: WeakKeyDictionary[nn.Module, dict[Any, "Sight"]] = WeakKeyDictionary()  # by first block


class Patches(NamedTuple):
    """The tokens from `first` on are a grid, row after row. Class and register tokens stand outside it."""

    first: int
    height: int
    width: int


class Sight(NamedTuple):
    real: Tensor  # [T]: False for padding
    patches: Patches | None = None


class _Reached(Exception):
    pass


def on_model(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Processors give float32 on the CPU, whatever the model holds."""

    def moved(x: Tensor) -> Tensor:
        return to_device(x.to(dtype) if x.is_floating_point() and x.dim() > 1 else x, device)

    return {name: moved(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def arguments_at(twin: Twin, part: nn.Module, inputs: dict[str, Any], anatomy: Anatomy) -> dict[str, Any]:
    """Those with which the twin first calls this part of the model."""

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(dict(zip(forward_signature(module).parameters, args, strict=False)) | kwargs)

    try:
        with twin.modules[part].register_forward_pre_hook(stop, with_kwargs=True, prepend=True), torch.no_grad():
            twin.root(**on_model(inputs, anatomy.device, anatomy.dtype))
    except _Reached as reached:
        return reached.args[0]
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # models refuse input in many ways
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items() if isinstance(x, Tensor))
        raise ValueError(f"{anatomy.name} does not take {shapes}: {str(error)[:300]}") from error
    raise ValueError(f"{anatomy.name} does not run its {anatomy.stack or 'own'} stack on {', '.join(inputs)}")


def tower_inputs(anatomy: Anatomy, inputs: dict[str, Any]) -> dict[str, Any]:
    """What the whole model hands to this tower, such as one row for each tile of each image."""
    if "input_ids" in anatomy.model_arguments:
        inputs = {"input_ids": torch.zeros(1, 1, dtype=torch.long), **inputs}
    twin = Twin(anatomy.model, lambda hook: not type(hook).__module__.startswith("headscope."))  # the user's hooks
    return arguments_at(twin, anatomy.holder, inputs, anatomy)


def sight(anatomy: Anatomy, inputs: dict[str, Any]) -> Sight:
    """For one row of the arguments of `anatomy.wrapper`. It is remembered by their shapes and their masks."""
    first = (anatomy.source or anatomy).first_block
    known = _SIGHTS.setdefault(first, {})
    key = tuple((name, _what_counts(name, x)) for name, x in inputs.items())
    if (seen := known.get(key)) is None:
        if len(known) >= _REMEMBERED:
            known.clear()
        seen = known[key] = _look(anatomy, first, inputs)
    return seen


def _what_counts(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return repr(value)
    if value.is_floating_point() and "mask" not in name:
        return value.shape
    return value.shape, hash(value.cpu().float().numpy().tobytes())


def _look(anatomy: Anatomy, first: nn.Module, inputs: dict[str, Any]) -> Sight:
    twin, grids = Twin(anatomy.wrapper), list[tuple[nn.Module, torch.Size]]()
    with ExitStack() as undo:
        undo.enter_context(masks_as_padding(twin))
        for module in twin.modules.values():
            if isinstance(module, nn.Conv2d):
                undo.enter_context(module.register_forward_hook(lambda conv, _, y: grids.append((conv, y.shape[2:]))))
        arguments = arguments_at(twin, first, inputs, anatomy)
        stream = next(iter(arguments.values()), None)
        if not (isinstance(stream, Tensor) and stream.dim() == 3 and len(stream) == 1):
            got = list(stream.shape) if isinstance(stream, Tensor) else type(stream).__name__
            raise ValueError(
                f"cannot follow {anatomy.name}: for one input, its {anatomy.stack or 'attention'} blocks get "
                f"{got}, not [1, tokens, width]; attention within windows or over packed images is not supported"
            )
        real = _real_tokens([x for name, x in arguments.items() if "mask" in name], stream.shape[1])
        if not grids:
            return Sight(real)
        # Some cells of the last convolution's output are changed. Just their tokens must follow, in the same order.
        conv, (height, width) = grids[-1]
        cells = scattered(height, width)
        undo.enter_context(conv.register_forward_hook(lambda _, __, y: y.where(~to_device(cells, y.device), 1 - 2 * y)))
        changed = (next(iter(arguments_at(twin, first, inputs, anatomy).values())) != stream).any(2)[0].cpu()
    start = int(changed.byte().argmax())
    is_grid = changed.sum() == cells.sum() and torch.equal(changed[start : start + cells.numel()], cells.flatten())
    return Sight(real, Patches(start, height, width) if is_grid else None)


def scattered(*shape: int) -> Tensor:
    """Booleans with no regular pattern. The first is True and the second False."""
    chosen = torch.rand(math.prod(shape), generator=torch.Generator().manual_seed(0), device="cpu") < 0.5
    chosen[:1], chosen[1:2] = True, False
    return chosen.view(shape)


def _real_tokens(masks: list[Any], length: int) -> Tensor:
    """[T], from a block's mask: [1, T], or [1, 1, queries, T] of booleans or of numbers to add."""
    for mask in masks:
        if isinstance(mask, Tensor) and mask.shape[-1] == length:
            visible = mask > -1000 if mask.is_floating_point() and mask.dim() > 2 else mask != 0
            return visible.reshape(-1, length).any(0).cpu()
    return torch.ones(length, dtype=torch.bool, device="cpu")


@contextmanager
def masks_as_padding(twin: Twin) -> Iterator[None]:
    """Its blocks get their mask as [B, T], and no T x T tensor is made."""
    from transformers import AttentionMaskInterface

    name = f"headscope-{id(twin)}"
    AttentionMaskInterface.register(name, lambda attention_mask=None, **_: attention_mask)
    for config in twin.configs:
        vars(config)["_attn_implementation_internal"] = name
    try:
        yield
    finally:
        AttentionMaskInterface._global_mapping.pop(name, None)
