"""Room for large results."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGES_FROM = 2**22  # bytes


def allocate(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`like.new_empty(shape)`, but in huge pages where it is large.

    NumPy asks Linux for those and torch does not, and touching fresh small pages costs as much as an SVD does.
    """
    size = math.prod(shape) * like.itemsize
    if size < _HUGE_PAGES_FROM or not like.is_cpu:
        return like.new_empty(size=shape)  # torch reads it faster by name
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return torch.from_numpy(memory[start : start + size]).view(like.dtype).view(*shape)
