"""The two ways to multiply on a CPU, and the race that chooses between them.

Neither is the faster on every processor: torch's library (MKL on x86) runs at half speed on recent AMD ones, and may
use matrix units that ours cannot. So each kind of product is timed when it first comes up.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headscope_kernels.extension import INSTRUCTION_SETS, C, buffer, instruction_set

_UNTIMED = "torch" if INSTRUCTION_SETS == ("baseline",) else "headscope"
_repeatable = ContextVar("repeatable", default=False)

# torch is very slow in a half precision that the CPU has no instructions for.
_NATIVE = {torch.float16: "_is_mkldnn_fp16_supported", torch.bfloat16: "_is_mkldnn_bf16_supported"}
EMULATED = {
    dtype
    for dtype, test in _NATIVE.items()
    if torch.backends.mkldnn.is_available() and not getattr(torch.ops.mkldnn, test)()
}

_MARGIN = 1.05  # ours may be this much slower, since it applies an activation while the result is in cache
# With few rows it may be slower still: a race runs in cache, and ours alone fetches the weights as it multiplies.
_FEW_ROWS, _FEW_ROWS_MARGIN = 32, 1.25
_ROUNDS = 5
_FEWEST_ROWS = 4  # with fewer, a product only waits for the weights to arrive from memory
_SAMPLE_ROWS_PER_THREAD, _SAMPLE_WIDTH = 128, 2048
_winners: dict[tuple[object, ...], str] = {}


def our_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, coefficients: np.ndarray | None = None, factor: Tensor | None = None
) -> Tensor:
    """x is [..., K]. The sums are float32 whatever the dtype."""
    out = torch.empty(*x.shape[:-1], weight.shape[0], dtype=torch.float32, device=x.device)
    dense, isa = x.contiguous(), instruction_set()
    in_pairs = x.dtype is weight.dtype is torch.bfloat16 and isa == "avx512_bf16" and weight.is_contiguous()
    if not (in_pairs and x.shape[-1] % 2 == 0 and dense.data_ptr() % 4 == 0):
        dense = dense.float()
    operands = buffer(dense), buffer(weight, aligned=False), buffer(_widened(bias))
    C.linear(*operands, coefficients, buffer(factor), buffer(out), isa, torch.get_num_threads())
    return out if x.dtype is torch.float32 else out.to(x.dtype)


def torch_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, coefficients: np.ndarray | None = None, factor: Tensor | None = None
) -> Tensor:
    if x.dtype in EMULATED and (x.shape[:-1].numel() >= _FEWEST_ROWS or not weight.is_contiguous()):
        return F.linear(x.float(), weight.float(), _widened(bias)).to(x.dtype)
    out = F.linear(x, weight, bias)
    if coefficients is not None:
        C.linear(
            None, None, None, coefficients, buffer(factor), buffer(out), instruction_set(), torch.get_num_threads()
        )
    return out


def _widened(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float()


LIBRARIES = {"headscope": our_linear, "torch": torch_linear}


@contextmanager
def repeatable() -> Iterator[None]:
    """For work whose bits must be the same in every process: within the block, no timing decides."""
    before = _repeatable.set(True)
    try:
        yield
    finally:
        _repeatable.reset(before)


def choose(x: Tensor, weight: Tensor) -> str:
    """The library for this product. A process keeps to its first choice for all products of about this shape."""
    if named := os.environ.get("HEADSCOPE_MATMUL"):
        if named not in LIBRARIES:
            raise ValueError(f"HEADSCOPE_MATMUL is {named!r}; choose from {', '.join(LIBRARIES)}")
        return named
    rows = x.shape[:-1].numel()
    if rows < _FEWEST_ROWS and x.dtype not in EMULATED:  # a race, run in cache, would not show that
        return _UNTIMED  # ours reads the weights once, and torch may for each row
    if _repeatable.get() or torch.are_deterministic_algorithms_enabled():
        return _UNTIMED
    threads = torch.get_num_threads()
    rows, (outputs, inputs) = min(rows, _SAMPLE_ROWS_PER_THREAD * threads), weight.shape
    outputs, inputs = min(outputs, _SAMPLE_WIDTH), min(inputs, _SAMPLE_WIDTH)
    sizes = ((rows.bit_length() + 1) // 2, outputs.bit_length(), inputs.bit_length())
    kind = (*sizes, x.dtype, weight.is_contiguous(), threads)
    if kind not in _winners:
        sample = weight.detach()[:outputs, :inputs]
        sample = sample.contiguous() if weight.is_contiguous() else sample.T.contiguous().T
        _winners.setdefault(kind, _race(x.detach().flatten(0, -2)[:rows, :inputs].contiguous(), sample))
    return _winners[kind]


def _race(x: Tensor, weight: Tensor) -> str:
    """Each library's best time counts. The race goes on while ours is behind, since noise may have held it up."""
    seconds, margin = dict.fromkeys(LIBRARIES, float("inf")), _FEW_ROWS_MARGIN if len(x) <= _FEW_ROWS else _MARGIN
    for finished in range(1, _ROUNDS + 1):
        for name, product in LIBRARIES.items():
            start = time.perf_counter()
            product(x, weight, None)
            seconds[name] = min(seconds[name], time.perf_counter() - start)
        if finished > 1 and seconds["headscope"] <= margin * seconds["torch"]:  # the first round only warms up
            return "headscope"
    return "torch"
