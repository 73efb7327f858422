"""Every way in which the op can run: each backend, and each instruction set of the C++ one."""

import importlib.util
import os
from unittest.mock import patch

import pytest
import torch

import headscope
from headscope_kernels.extension import INSTRUCTION_SETS

GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton runs on Linux only")
TRITON = pytest.param("triton", marks=[needs_triton, *[pytest.mark.gpu] * GPU])
ROUTES = [*INSTRUCTION_SETS, "reference", TRITON]
SLOW_TRITON = pytest.param("triton", marks=[*TRITON.marks, pytest.mark.slow])  # the interpreter takes seconds
LARGE_ROUTES = [*INSTRUCTION_SETS, "reference", SLOW_TRITON]  # for all but the smallest problems
BACKENDS = ["cpu", "reference", SLOW_TRITON]


def device_of(route):
    return "cuda" if route == "triton" and GPU else "cpu"


def moved(value, device):
    """With its strides, and whatever lies between its elements."""
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    whole = value.new_empty(0).set_(value.untyped_storage()).to(device)
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())


def attend(route, *tensors, **options):
    """`headscope.attention` on CPU tensors, as one dict with "out" beside the rows."""
    device, is_isa = device_of(route), route in INSTRUCTION_SETS
    tensors, options = [moved(x, device) for x in tensors], {name: moved(x, device) for name, x in options.items()}
    with patch.dict(os.environ, {"HEADSCOPE_ISA": route} if is_isa else {}):
        out, rows = headscope.attention(*tensors, backend="cpu" if is_isa else route, **options)
    return {name: values.cpu() for name, values in {"out": out, **rows}.items()}
