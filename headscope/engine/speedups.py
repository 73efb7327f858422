"""Faster forwards for the layers around attention. Each gives the module's own result, up to rounding."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headscope_kernels.linear import EMULATED, PREFER_ONEDNN, linear

_TANH_GELUS = {"NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "GELUTanh"}
# Feed-forward layers that treat each token alone, so that a long sequence can pass through in pieces.
_TOKENWISE = {
    "GPT2MLP", "GPTNeoXMLP", "GPTJMLP", "GPTNeoMLP", "PhiMLP", "Phi3MLP", "LlamaMLP", "MistralMLP", "SmolLM3MLP",
    "Qwen2MLP", "Qwen3MLP", "Olmo2MLP", "GemmaMLP", "Gemma2MLP", "Gemma3MLP", "FalconMLP",
}  # fmt: skip


# glibc hands freed memory back to the system, for the next layer to fault in again, once it exceeds twice the largest
# block freed so far (up to 32 MiB). Freeing one such block, untouched, keeps a pass's activations in the process.
torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def tokens_per_pass(device: torch.device) -> int:
    """On a CPU, the activations of about 1,024 tokens stay in cache; a GPU needs more to be busy."""
    return 1024 if device.type == "cpu" else 16384


def _linear(module: Any, transposed: bool, input: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    if torch.is_grad_enabled():  # our backward passes never need the gradients of weights
        weight, bias = weight.detach(), None if bias is None else bias.detach()
    return linear(input, weight.T if transposed else weight, bias)


def _tanh_gelu(x: Tensor) -> Tensor:
    if not x.is_cpu or x.dtype is not torch.float32 or x.requires_grad:
        return F.gelu(x, approximate="tanh")
    # (1 + tanh(u)) / 2 = sigmoid(2u), and torch's sigmoid is several times as fast as its tanh.
    slope = 2 * math.sqrt(2 / math.pi)
    return torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)


def _in_pieces(module: nn.Module, x: Tensor) -> Tensor:
    forward = partial(type(module).forward, module)
    count = round(x.shape[:-1].numel() / tokens_per_pass(x.device))
    if count < 2:
        return forward(x)
    pieces = [forward(piece) for piece in x.reshape(1, -1, x.shape[-1]).tensor_split(count, 1)]
    return torch.cat(pieces, 1).view(*x.shape[:-1], -1)


def faster_forwards(modules: list[nn.Module]) -> dict[nn.Module, Callable[..., Any]]:
    """A module whose forward somebody has replaced already, as accelerate does, is left alone."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    watched = {id(m) for m in modules if m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m)}
    for module in modules:
        kind = type(module)
        name = kind.__name__ if kind.__module__.startswith("transformers.") else None
        if "forward" in vars(module):
            continue
        if (kind is nn.Linear or name == "Conv1D") and (PREFER_ONEDNN or module.weight.dtype in EMULATED):
            forwards[module] = partial(_linear, module, name == "Conv1D")
        elif name in _TANH_GELUS:
            forwards[module] = _tanh_gelu
        elif name in _TOKENWISE and not any(id(part) in watched for part in module.children()):
            forwards[module] = partial(_in_pieces, module)  # a hook inside would see pieces
    return forwards
