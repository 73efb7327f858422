"""A twin of a model: its weights in new modules, whose hooks, forwards, mode and config are ours to change."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from headscope.models.hooks import STANDARD_FIELDS, Mirror, UsersHook, is_part_of_the_model

HALF = (torch.float16, torch.bfloat16)
PLAIN_TYPES = {bool, int, float, str, type(None)}
# The tables that a forward pass may write to.
_TABLES = ("_parameters", "_buffers", "_backward_hooks", "_forward_pre_hooks", "_forward_hooks")
# These mark hooks by their ids, so modules that come with no hooks share them. An unpickled hook's id is not unique.
_MARKS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs")
_SMALL_BUFFER = 4096


class Twin:
    """In eval mode and uncompiled.

    Args:
        keeps: which of the user's forward hooks it has. Without it, the twin is for a trial that the model must not
            notice: it has none, and its own copies of the lists and small buffers in which a forward may keep count.
        upcast: half-precision weights are read as float32. Each is converted as it is read, so no copy is held.
        for_gradients: weights that were made in inference mode, which autograd cannot keep, are read as copies.
    """

    def __init__(
        self,
        root: nn.Module,
        keeps: Callable[[Any], bool] | None = None,
        *,
        upcast: bool = False,
        for_gradients: bool = False,
    ) -> None:
        self.modules: dict[nn.Module, Any] = {}  # original -> twin
        self.configs: list[Any] = []
        self.hooks: list[UsersHook] = []
        self._copies: dict[int, Any] = {}
        self._shared: dict[str, Any] = {name: OrderedDict() for name in _MARKS}
        self._shared |= {"training": False, "_compiled_call_impl": None}
        self.root = self._copy_tree(root)
        own = {original: module for original, module in self.modules.items() if module is not original}
        converts = upcast or (for_gradients and any(weight.is_inference() for weight in root.parameters()))
        for module in own.values():
            self._adopt(vars(module), on_trial=keeps is None)
            if converts:
                vars(module).update({name: ConvertedTensors(vars(module)[name], upcast) for name in _TABLES[:2]})
        mirrors: dict[nn.Module, Mirror] = {}
        for original, module in [pair for pair in own.items() if pair[1]._forward_pre_hooks or pair[1]._forward_hooks]:
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key in [key for key, hook in hooks.items() if not is_part_of_the_model(hook)]:
                    if keeps is None or not keeps(hooks[key]):
                        del hooks[key]
                        continue
                    parts = [
                        mirrors.setdefault(part, Mirror(part, own[part])) for part in original.modules() if part in own
                    ]
                    hooks[key] = UsersHook(hooks[key], original, parts, upcast)
                    self.hooks.append(hooks[key])

    def _copy_tree(self, original: Any) -> Any:
        if original is None or original in self.modules:
            return self.modules.get(original)
        if isinstance(original, torch.jit.ScriptModule):
            return self.modules.setdefault(original, original)
        module = self.modules[original] = object.__new__(type(original))
        theirs, fields = vars(original), vars(module)
        fields |= theirs
        fields |= self._shared
        for name in _TABLES:
            fields[name] = table.copy() if (table := fields[name]) else type(table)()
        for name in _MARKS if fields["_forward_pre_hooks"] or fields["_forward_hooks"] else ():
            fields[name] = theirs[name].copy()
        children = fields["_modules"] = fields["_modules"].copy()
        for name, child in children.items():
            children[name] = self._copy_tree(child)
        return module

    def _adopt(self, fields: dict[str, Any], on_trial: bool) -> None:
        for name in fields.keys() - STANDARD_FIELDS:
            if type(fields[name]) not in PLAIN_TYPES:
                value = self._rebound(fields[name])
                fields[name] = value.copy() if on_trial and type(value) in (list, dict, set) else value
        if "_orig_mod" in fields["_modules"]:  # torch.compile's wrapper
            fields["forward"] = fields["_modules"]["_orig_mod"]
        for name, buffer in fields["_buffers"].items() if on_trial else ():
            if buffer is not None and buffer.numel() <= _SMALL_BUFFER:
                fields["_buffers"][name] = buffer.clone()

    def _rebound(self, value: Any) -> Any:
        """The value with twins in place of the modules and configs that it holds; the value itself if it holds none."""
        if isinstance(value, nn.Module):
            return self.modules.get(value, value)
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # keeps its id taken, and ends a cycle
            self._copies[id(value)] = value, self._rebuilt(value)
        return self._copies[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        if "_attn_implementation_internal" in getattr(value, "__dict__", ()):
            config = copy.copy(value)
            vars(config).update({n: self._rebound(x) for n, x in vars(value).items() if hasattr(x, "sub_configs")})
            self.configs.append(config)
            return config
        if isinstance(value, FunctionType) and (uncompiled := vars(value).get("_torchdynamo_orig_callable")):
            return self._rebound(uncompiled)
        parts, rebuild = _taken_apart(value)
        rebound = [self._rebound(part) for part in parts]
        return value if all(new is old for new, old in zip(rebound, parts, strict=True)) else rebuild(rebound)


def _taken_apart(value: Any) -> tuple[list[Any], Any]:
    """Where a replaced forward or a plain container may hide modules, and a function that puts new parts together."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__], lambda parts: MethodType(*parts)
    if isinstance(value, partial):
        return [value.func, *value.args], lambda parts: partial(*parts, **value.keywords)
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if type(value) in (list, tuple) and value and callable(value[0]):
        return list(value), type(value)
    if type(value) is dict and callable(next(iter(value.values()), None)):
        return list(value.values()), lambda parts: dict(zip(value, parts, strict=True))
    return [], None


def _function_parts(function: FunctionType) -> tuple[list[Any], Any]:
    cells, defaults, space = function.__closure__ or (), function.__defaults__ or (), function.__globals__
    held = [None if cell == CellType() else cell.cell_contents for cell in cells]
    names = [
        name for name in function.__code__.co_names if isinstance(space.get(name), nn.Module | MethodType | list | dict)
    ]

    def rebuild(parts: list[Any]) -> Any:
        new = iter(parts)
        closure = tuple(
            cell if (part := next(new)) is old else CellType(part) for cell, old in zip(cells, held, strict=True)
        )
        new_defaults = tuple(next(new) for _ in defaults)
        changed = {name: part for name, part in zip(names, new, strict=True) if part is not space[name]}
        rebuilt = FunctionType(function.__code__, space | changed if changed else space, None, new_defaults, closure)
        rebuilt.__kwdefaults__ = function.__kwdefaults__
        return rebuilt

    return [*held, *defaults, *(space[name] for name in names)], rebuild


class ConvertedTensors(dict[str, Any]):
    def __init__(self, tensors: dict[str, Any], upcast: bool) -> None:
        super().__init__(tensors)
        self.convert = partial(_converted, upcast)

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        return None if tensor is None else self.convert(tensor)

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)


def _converted(upcast: bool, tensor: Tensor) -> Tensor:
    if upcast and tensor.dtype in HALF:
        return tensor.detach().float()
    return tensor.clone() if tensor.is_inference() and torch.is_grad_enabled() else tensor
