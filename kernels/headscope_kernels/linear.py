"""The one choice of matrix-product library on the CPU.

torch multiplies float32 with MKL, which on AMD processors runs at half the rate of oneDNN, also part of torch.
bench/test_linear_speed.py measures the two on any machine.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope_kernels.extension import C

PREFER_ONEDNN: bool = torch.backends.mkldnn.is_available() and C.is_amd()
_MIN_MULTIPLICATIONS = 2**21  # below this, oneDNN's set-up costs more than it saves


def suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    operands = (x, weight) if bias is None else (x, weight, bias)
    return (
        PREFER_ONEDNN
        and all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype is torch.float32 for t in operands)
        and x.dim() >= 2
        and weight.dim() == 2
        and weight.layout is x.layout is torch.strided
        and x.shape[-1] == weight.shape[1]
        and x.numel() * weight.shape[0] >= _MIN_MULTIPLICATIONS
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in operands))
        and not torch.is_autocast_enabled("cpu")
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, through the faster library."""
    return onednn_linear(x, weight, bias) if suits_onednn(x, weight, bias) else F.linear(x, weight, bias)
