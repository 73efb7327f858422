"""The one choice of matrix-product library on the CPU.

torch multiplies float32 with MKL, which on AMD processors runs at half the rate of oneDNN, also part of torch.
bench/test_op_speed.py measures the two on any machine. Half precision that the processor lacks is far slower still.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope_kernels.extension import C

PREFER_ONEDNN: bool = torch.backends.mkldnn.is_available() and C.is_amd()
_MIN_MULTIPLICATIONS = 2**21  # below this, oneDNN's set-up costs more than it saves
_NATIVE = {torch.float16: "_is_mkldnn_fp16_supported", torch.bfloat16: "_is_mkldnn_bf16_supported"}
EMULATED = {
    dtype
    for dtype, test in _NATIVE.items()
    if torch.backends.mkldnn.is_available() and not getattr(torch.ops.mkldnn, test)()
}
_MIN_WIDENED_ROWS = 8  # for fewer, converting a contiguous weight costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, through the faster library, forwards and backwards."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    emulated = x.dtype in EMULATED and _are_plain(operands, x.dtype)
    if emulated and (x.shape[:-1].numel() >= _MIN_WIDENED_ROWS or not weight.is_contiguous()):
        return linear(*(t.float() for t in operands)).to(x.dtype)  # torch too sums in float32
    suits_onednn = (
        PREFER_ONEDNN
        and x.dim() >= 2
        and weight.dim() == 2
        and x.numel() * weight.shape[0] >= _MIN_MULTIPLICATIONS
        and _are_plain(operands, torch.float32)
        and weight.layout is x.layout is torch.strided
        and x.shape[-1] == weight.shape[1]
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )
    if not suits_onednn:
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled() and any(t.requires_grad for t in operands):
        return _Differentiable.apply(x, weight, bias)
    return onednn_linear(x, weight, bias)


def _are_plain(operands: tuple[Tensor, ...], dtype: torch.dtype) -> bool:
    plain = all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype is dtype for t in operands)
    return plain and not torch.is_autocast_enabled("cpu")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(x, weight, bias).detach()  # not a view, so that callers may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        g, of_weight = gradient.flatten(0, -2).contiguous(), None
        if ctx.needs_input_grad[1]:  # the first operand gets copied in transposed order, so the narrower goes first
            x = x.flatten(0, -2)
            of_weight = linear(g.T, x.T) if g.shape[1] <= x.shape[1] else linear(x.T, g.T).T
        of_x = linear(g, weight.T).unflatten(0, gradient.shape[:-1]) if ctx.needs_input_grad[0] else None
        return of_x, of_weight, g.sum(0) if ctx.needs_input_grad[2] else None
