"""A twin of a model: its weights in new modules, whose hooks, forwards, mode and config are ours to change."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Convert = Callable[[Tensor], Tensor]

_STANDARD = vars(nn.Module())
_TABLES = (  # those that a forward pass may write to
    "_parameters", "_buffers", "_backward_hooks",
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs",
)  # fmt: skip
_PLAIN = {bool, int, float, str, type(None)}


class Twin:
    """In eval mode and uncompiled. Of the forward hooks it has those that `keeps` accepts, by default none.

    With `convert`, each weight passes through that whenever it is read, so no second copy of the model is held.
    """

    def __init__(
        self, root: nn.Module, keeps: Callable[[Any], bool] = lambda _: False, convert: Convert | None = None
    ) -> None:
        self.modules: dict[nn.Module, Any] = {}  # original -> twin
        self.configs: list[Any] = []
        self.edited_by_hooks: set[nn.Module] = set()  # where one has been seen to change an activation
        self._copies: dict[int, Any] = {}
        self.root = self._copy_tree(root)
        for original, module in self.modules.items():
            if module is not original and type(module) is type(original):
                self._adopt(original, vars(module), keeps, convert)

    def _copy_tree(self, original: Any) -> Any:
        if original is None or original in self.modules:
            return self.modules.get(original)
        if isinstance(original, torch.jit.ScriptModule):
            module = original
        elif "_orig_mod" in original._modules:  # torch.compile's wrapper
            module = self._copy_tree(original._orig_mod)
        else:
            module = object.__new__(type(original))
            fields = vars(module)
            fields.update(vars(original), training=False, _compiled_call_impl=None)
            for name in _TABLES:
                fields[name] = table.copy() if (table := fields[name]) else type(table)()
            children = fields["_modules"] = fields["_modules"].copy()
            for name, child in children.items():
                children[name] = self._copy_tree(child)
        self.modules[original] = module
        return module

    def _adopt(self, original: nn.Module, fields: dict[str, Any], keeps: Callable[[Any], bool], convert: Any) -> None:
        for name in fields.keys() - _STANDARD.keys():
            if type(fields[name]) not in _PLAIN:
                fields[name] = self._rebound(fields[name])
        for hooks in (fields["_forward_pre_hooks"], fields["_forward_hooks"]):
            for key, hook in list(hooks.items()) if hooks else ():
                if keeps(hook):
                    hooks[key] = partial(_call_on_original, hook, original, self.edited_by_hooks)
                else:
                    del hooks[key]
        if convert is not None:
            fields.update({name: ConvertedTensors(fields[name], convert) for name in ("_parameters", "_buffers")})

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
        cells = value.__closure__ or ()
        held = [None if cell == CellType() else cell.cell_contents for cell in cells]

        def rebuild(parts: list[Any]) -> Any:
            closure = [
                cell if new is old else CellType(new) for cell, old, new in zip(cells, held, parts, strict=False)
            ]
            function = FunctionType(value.__code__, value.__globals__, None, tuple(parts[len(cells) :]), tuple(closure))
            function.__kwdefaults__ = value.__kwdefaults__
            return function

        return [*held, *(value.__defaults__ or ())], rebuild
    if type(value) in (list, tuple) and value and callable(value[0]):
        return list(value), type(value)
    if type(value) is dict and callable(next(iter(value.values()), None)):
        return list(value.values()), lambda parts: dict(zip(value, parts, strict=True))
    return [], None


def _call_on_original(
    hook: Callable[..., Any], original: nn.Module, editing: set[nn.Module], module: nn.Module, *arguments: Any
) -> Any:
    """A hook gets the module that it was put on. A tensor that it sets there, as pruning does, reaches the twin."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    versions = [None if tensor.is_inference() else tensor._version for tensor in tensors]
    result = hook(original, *arguments)
    if result is not None or None in versions or versions != [tensor._version for tensor in tensors]:
        editing.add(original)
    vars(module).update({name: value for name, value in vars(original).copy().items() if isinstance(value, Tensor)})
    return result


class ConvertedTensors(dict[str, Any]):
    def __init__(self, tensors: dict[str, Any], convert: Convert) -> None:
        super().__init__(tensors)
        self.convert = convert

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        return None if tensor is None else self.convert(tensor)

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)
