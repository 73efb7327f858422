"""Linear layers on a CPU, through whichever library is the faster on it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope_kernels.attention.problem import DTYPES
from headscope_kernels.linear.activations import Activation, recognise
from headscope_kernels.linear.libraries import EMULATED, LIBRARIES, choose, repeatable

__all__ = ["EMULATED", "Activation", "activated_linear", "linear", "recognise", "repeatable"]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MIN_MULTIPLICATIONS = 2**20  # below this, the call costs more than the product
_ROWS_PER_READ = 16  # reading a weight takes as long as multiplying about this many rows by it


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, forwards and backwards."""
    if not _is_plain(x, weight, bias):
        return F.linear(x, weight, bias)
    if _needs_gradient(x, weight, bias):
        return _Differentiable.apply(x, weight, bias)
    return LIBRARIES[choose(x, weight)](x, weight, bias)


def activated_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, factor: Tensor | None = None
) -> Tensor:
    """activation(linear(x, weight, bias)) * factor, with no further pass over the result where that is possible."""
    fusable = activation.coefficients is not None and x.dtype is torch.float32 and _is_plain(x, weight, bias)
    if not fusable or _needs_gradient(x, weight, bias, factor):
        function = activation.in_one_step if _needs_gradient(x, weight, bias) else None
        activated = (function or activation.function)(linear(x, weight, bias))
        return activated if factor is None else activated * factor
    factor = None if factor is None else factor.contiguous()
    return LIBRARIES[choose(x, weight)](x, weight, bias, activation.coefficients, factor)


def _is_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether both libraries can take these, and they are worth a choice."""
    if type(weight) not in _PLAIN_TYPES or type(x) not in _PLAIN_TYPES or not 4 >= x.ndim >= weight.ndim == 2:
        return False
    (outputs, inputs), dtype = weight.shape, x.dtype
    return (
        max(x.numel(), _ROWS_PER_READ * inputs) * outputs >= _MIN_MULTIPLICATIONS
        and x.shape[-1] == inputs
        and x.numel() > 0
        and x.is_cpu
        and weight.is_cpu
        and weight.dtype is dtype in DTYPES
        and weight.layout is x.layout is torch.strided
        and (weight.is_contiguous() or weight.stride() == (1, outputs))
        and (bias is None or (type(bias) in _PLAIN_TYPES and bias.is_cpu and bias.dtype is dtype))
        and (bias is None or (bias.shape == (outputs,) and bias.is_contiguous()))
        and not torch.is_autocast_enabled("cpu")
    )


def _needs_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias).detach()  # not a view, so that callers may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        g, of_x, of_weight = gradient.flatten(0, -2).contiguous(), None, None
        if ctx.needs_input_grad[0]:
            of_x = linear(g, weight.T).unflatten(0, gradient.shape[:-1])
        if ctx.needs_input_grad[1]:  # the first operand gets copied in transposed order, so the narrower goes first
            x = x.flatten(0, -2)
            narrow = g.shape[1] <= x.shape[1]
            of_weight = linear(g.T, x.T) if narrow else linear(x.T, g.T).T
        return of_x, of_weight, g.sum(0) if ctx.needs_input_grad[2] else None
