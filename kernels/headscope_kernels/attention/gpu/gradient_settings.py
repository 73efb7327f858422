"""Tilings of the backward pass. Like those of `settings.py` they are fixed, so that no bit depends on a timing."""

from typing import NamedTuple

import torch

from headscope_kernels.attention.gpu.settings import Chip, Tiling

ROW_RANGES_TILING = Tiling(1024, 16, 4, 1)  # 16 is a RUN of keys


class Tilings(NamedTuple):
    queries: Tiling
    keys: Tiling
    take_turns: bool = False  # one launch for dk and one for dv, where the registers cannot hold both

    @property
    def prepare(self) -> Tiling:
        """As tall as it must be to use the same product instruction."""
        rows, _, warps, _ = self.queries
        return Tiling(64, 64, 4, 1) if rows >= 64 else Tiling(rows, rows, warps, 1)


def gradient_tilings(chip: Chip, dtype: torch.dtype, width: int, extras: bool) -> Tilings:
    """The fewest instructions a logit that fit the chip. `extras` are a bias or a soft cap, which take registers."""
    if chip.amd or not chip.tensor_cores:
        return _small(width * dtype.itemsize)
    if dtype is torch.float32:
        return _float32(chip, width, extras)
    if width > 128:
        if chip.hopper:
            return Tilings(Tiling(128, 32, 8, 2), Tiling(32, 128, 8, 2), take_turns=True)
        tall = 64 if chip.large_shared_memory else 32
        return Tilings(Tiling(tall, 32, 8, 2), Tiling(32, tall, 8, 2), take_turns=True)
    if extras:
        rows = 32 if chip.hopper and width < 128 else 16
        return Tilings(Tiling(128, 32, 8, 2), Tiling(rows, 128, 8, 2), take_turns=width == 128)
    if width == 128:
        return Tilings(Tiling(128, 64, 8, 3 if chip.hopper else 2), Tiling(32, 128, 8, 3))
    return Tilings(Tiling(128, 64, 8, 3), Tiling(64, 128, 8, 3))


def _float32(chip: Chip, width: int, extras: bool) -> Tilings:
    """Each of the four operands has three terms."""
    if width > 128 or chip.tensor_memory or not chip.large_shared_memory:
        return _small(width * 6)
    if width < 128:
        return Tilings(Tiling(128, 32, 8, 2), Tiling(32 if chip.hopper and not extras else 16, 128, 8, 2))
    if chip.hopper:
        return Tilings(Tiling(64, 16, 4, 2), Tiling(16, 64, 4, 2), take_turns=True)
    return Tilings(Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2))


def _small(row_bytes: int) -> Tilings:
    if row_bytes <= 128:
        return Tilings(Tiling(64, 32, 8, 1), Tiling(32, 64, 8, 1))
    tiling = Tiling(32, 32, 8, 1) if row_bytes <= 384 else Tiling(16, 16, 4, 1)
    return Tilings(tiling, tiling, take_turns=row_bytes >= 1024)
