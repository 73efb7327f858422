"""Launch settings for each chip. They are fixed, not autotuned, so that a result's bits never depend on a timing."""

from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    num_warps: int
    num_stages: int


_SMALLEST = Tiling(16, 16, 4, 1)  # for chips such as the T4, with 64 KB of shared memory and no tensor cores in Triton


def rows_tiling(capability: int, dtype: torch.dtype, width: int, has_bias: bool, many_sums: bool) -> Tiling:
    """The largest tiles whose loops spill no register. `capability` is 90 for sm_90, `width` the padded head size."""
    if capability < 80:
        return _SMALLEST
    if dtype is torch.float32:
        return Tiling(32, 32, 8, 1) if width > 64 else Tiling(64, 32, 8, 2)
    hopper = capability == 90  # wgmma reads its operands from shared memory, which leaves more registers
    if width > 128:
        return Tiling(128, 32, 8, 2) if hopper else Tiling(64, 16, 8, 3)
    if has_bias or (width > 64 and many_sums and not hopper):
        return Tiling(128, 32, 8, 3)
    return Tiling(128, 64, 8, 3)


def pattern_tiling(capability: int, dtype: torch.dtype) -> Tiling:
    if capability < 80:
        return _SMALLEST
    return Tiling(32, 32, 8, 1) if dtype is torch.float32 else Tiling(64, 32, 4, 2)


def multiplies_float64(capability: int) -> bool:
    """These chips' tensor cores take float64 but not exact float32, so float32 logits are computed in float64."""
    return capability in (80, 90)
