"""Launch settings for each chip. They are fixed, not autotuned, so that a result's bits never depend on a timing."""

from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    num_warps: int
    num_stages: int


def rows_tiling(capability: int, dtype: torch.dtype, width: int, has_bias: bool) -> Tiling:
    """`capability` is 90 for sm_90, and `width` the padded head size."""
    if dtype is torch.float32:  # exact float32 products run without tensor cores, and need far more registers
        return Tiling(32, 32, 8, 1) if width > 64 else Tiling(64, 32, 8, 2)
    roomy = capability in (80, 90, 100)  # 163 KB of shared memory or more; the others have 99 KB or less
    if width > 128:
        return Tiling(128, 32, 8, 2) if roomy else Tiling(32, 32, 4, 1)
    if has_bias or not roomy:
        return Tiling(128, 32, 8, 2)
    return Tiling(128, 64, 8, 3)


def pattern_tiling(dtype: torch.dtype) -> Tiling:
    return Tiling(32, 32, 8, 1) if dtype is torch.float32 else Tiling(64, 32, 4, 2)
