"""`linear` gives torch's result, whichever way it takes."""

import pytest
import torch
import torch.nn.functional as F

from headscope_kernels import linear
from oracle import assert_as_exact_as_torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("transposed", [False, True])
def test_values_and_gradients(dtype, rows, transposed, monkeypatch):
    monkeypatch.setattr(linear, "PREFER_ONEDNN", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(linear, "EMULATED", {torch.float16, torch.bfloat16})
    torch.manual_seed(0)
    weight = torch.randn(128, 160).T if transposed else torch.randn(160, 128)
    *operands, slope = (x.to(dtype) for x in (torch.randn(2, rows, 128), weight, torch.randn(160), torch.randn(160)))

    def run(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in operands]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, slope.to(dtype).expand_as(out))

    found = run(linear.linear, dtype)
    for ours, plain, truth in zip(found, run(F.linear, dtype), run(F.linear, torch.float64), strict=True):
        assert ours.dtype == dtype
        assert_as_exact_as_torch(ours, plain, truth, "linear")
