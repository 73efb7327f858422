"""Faster forwards for the layers around attention. Each gives the module's own result, up to rounding."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headscope_kernels.linear import Activation, activated_linear, linear, recognise

_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
# Feed-forward layers as formulas of their children. Each treats every token alone.
_FEED_FORWARD = re.compile(r"((?P<down>\w+)\()?(?P<act>\w+)\((?P<up>\w+)\(x\)\)(\*(?P<factor>\w+)\(x\))?(?(down)\))")
_HALVED_FEED_FORWARD = re.compile(r"\w+\(half\((\w+)\(x\)\)\*(?P<act>\w+)\(half\(\1\(x\)\)\)\)")  # as in Phi-3
_RECOGNISED: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()

# glibc hands freed memory back to the system, for the next layer to fault in again, once it exceeds twice the largest
# block freed so far (up to 32 MiB). Freeing one such block, untouched, keeps a pass's activations in the process.
torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def tokens_per_pass(device: torch.device) -> int:
    """On a CPU, the activations of about 1,024 tokens stay in cache; a GPU needs more to be busy."""
    return 1024 if device.type == "cpu" else 16384


def faster_forwards(modules: list[nn.Module]) -> dict[nn.Module, Callable[..., Any]]:
    """A module whose forward somebody has replaced already, as accelerate does, is left alone."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in modules:
        if "forward" in vars(module):
            continue
        if _is_linear(module):
            forwards[module] = partial(_linear, module)
        elif forward := _feed_forward(module):
            forwards[module] = partial(_in_pieces, forward)
    return forwards


def _is_linear(module: Any) -> bool:
    kind = type(module)
    return kind is nn.Linear or (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _operands(module: Any) -> tuple[Tensor, Tensor | None]:
    weight, bias = module.weight, module.bias
    if torch.is_grad_enabled():  # our backward passes never need the gradients of weights
        weight, bias = weight.detach(), None if bias is None else bias.detach()
    return weight if type(module) is nn.Linear else weight.T, bias


def _linear(module: nn.Module, input: Tensor) -> Tensor:
    return linear(input, *_operands(module))


class _Formula:
    """Stands in for a tensor, and writes down what is done to it. Anything but a call, * or halving is an error."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Formula") -> "_Formula":
        return _Formula(f"{self.text}*{other.text}")

    def chunk(self, chunks: int, dim: int) -> list["_Formula"]:
        return [_Formula(f"half({self.text})" if (chunks, dim) == (2, -1) else "?")] * chunks

    def passed_to(self, name: str, child: nn.Module) -> "_Formula":
        return self if type(child) is nn.Dropout else _Formula(f"{name}({self.text})")


def _formula(module: nn.Module) -> str:
    """What the module's forward does in eval mode, such as "down(act(up(x)))"; empty if it does more."""
    stand_in: Any = copy.copy(module)
    stand_in._modules = {n: partial(_Formula.passed_to, name=n, child=child) for n, child in module.named_children()}
    try:
        return type(module).forward(stand_in, _Formula("x")).text
    except Exception:  # a tensor's other operations fail in many ways
        return ""


def _feed_forward(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """For a feed-forward layer, a forward that treats every token alone, with its activation fused if possible."""
    parts: dict[str, Any] = module._modules
    activations = [part for part in parts.values() if type(part).__module__ in _ACTIVATIONS]
    if len(activations) != 1 or not type(module).__module__.startswith("transformers."):
        return None
    layers = [part for part in parts.values() if part is not activations[0] and type(part) is not nn.Dropout]
    plain = all(_is_linear(part) or isinstance(part, nn.Linear) for part in layers)
    watched = any(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part) for part in parts.values())
    if not plain or watched or activations[0].state_dict():  # a hook inside would see pieces, or nothing
        return None
    formula = _formula(module)
    form = _FEED_FORWARD.fullmatch(formula) or _HALVED_FEED_FORWARD.fullmatch(formula)
    if not form or parts[form["act"]] is not activations[0]:
        return None
    if form.re is _HALVED_FEED_FORWARD or not all(map(_is_linear, layers)):
        return partial(type(module).forward, module)
    up, factor, down = (parts.get(form[name]) for name in ("up", "factor", "down"))
    if activations[0] not in _RECOGNISED:
        _RECOGNISED[activations[0]] = recognise(activations[0]).coefficients
    return partial(_fused, up, Activation(activations[0], _RECOGNISED[activations[0]]), factor, down)


def _fused(up: Any, activation: Activation, factor: Any, down: Any, x: Tensor) -> Tensor:
    hidden = activated_linear(x, *_operands(up), activation, None if factor is None else _linear(factor, x))
    return hidden if down is None else _linear(down, hidden)


def _in_pieces(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    count = round(x.shape[:-1].numel() / tokens_per_pass(x.device))
    if count < 2:
        return forward(x)
    pieces = [forward(piece) for piece in x.reshape(1, -1, x.shape[-1]).tensor_split(count, 1)]
    return torch.cat(pieces, 1).view(*x.shape[:-1], -1)
