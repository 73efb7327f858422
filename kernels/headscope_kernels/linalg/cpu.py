"""The launchers for csrc/linalg. `reference` documents each function, and takes the inputs that are empty."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from scipy.linalg import cython_lapack
from threadpoolctl import ThreadpoolController
from torch import Tensor

from headscope_kernels.extension import C, buffer, instruction_set
from headscope_kernels.linalg import reference
from headscope_kernels.linalg.memory import allocate

C.use_lapack(cython_lapack.__pyx_capi__)

_BLAS = ThreadpoolController().select(user_api="blas")
_BLAS_LOCK = threading.RLock()  # the number of BLAS threads belongs to the whole process
os.register_at_fork(after_in_child=lambda: globals().update(_BLAS_LOCK=threading.RLock()))
_LARGE = 384  # from this size, LAPACK's own threads pay when there are too few matrices to go round
_TINY = 2048  # entries: no BLAS starts threads for such a matrix, and limiting them would outlast its SVD


def svd(left: Tensor, right: Tensor | None, u: Tensor | None, s: Tensor, vh: Tensor | None) -> None:
    if right is None and left.dtype is torch.float64 and _is_lone(left.shape):
        return reference.svd(left, right, u, s, vh)  # it is one call of LAPACK, and torch's is no slower
    arrays = buffer(left), buffer(right), buffer(u), buffer(s), buffer(vh)
    return _with_lapack(C.svd, arrays, left.shape, always_limit=right is not None)


def r_factor(matrices: Tensor) -> Tensor:
    if not matrices.numel():
        return reference.r_factor(matrices)
    batch, m, n = matrices.shape
    r = matrices.new_empty((batch, min(m, n), n))
    _with_lapack(C.r_factor, (buffer(matrices), buffer(r)), matrices.shape, always_limit=True)
    return r


def project(rows: Tensor, basis: Tensor, keep: bool) -> Tensor:
    if not (rows.numel() and basis.numel()):
        return reference.project(rows, basis, keep)
    out = allocate(rows, rows.shape)
    C.project(buffer(rows), buffer(basis), buffer(out), keep, instruction_set(), torch.get_num_threads())
    return out


def principal_cosines(first: Tensor, second: Tensor) -> Tensor:
    (count, r, _), (others, s, _) = first.shape, second.shape
    out = first.new_empty((count, others, min(r, s)))
    if out.numel():
        arrays = buffer(first.contiguous()), buffer(second.contiguous()), buffer(out)
        _with_lapack(C.cosines, arrays, (count * others, r, s))
    return out


def principal_angles(first: Tensor, second: Tensor) -> Tensor:
    if not (first.numel() and second.numel()):
        return reference.principal_angles(first, second)
    (*count, d, r), (*others, _, s) = first.shape, second.shape
    out = first.new_empty(*count, *others, min(r, s))
    _with_lapack(C.angles, (buffer(first), buffer(second), buffer(out)), (2, *count, *others, d, max(r, s)))
    return out


def _with_lapack(kernel: Callable[..., None], arrays: Any, shape: Sequence[int], always_limit: bool = False) -> None:
    """For matrices of the shape [..., m, n]. A QR solves triangles, for which BLAS starts threads at any size."""
    threads, m, n = torch.get_num_threads(), shape[-2], shape[-1]
    with _BLAS_LOCK:
        if m * n <= _TINY and not always_limit:
            kernel(*arrays, instruction_set(), threads)
            return
        inner = min(threads, _usable_cores()) if _is_lone(shape) else 1
        with _BLAS.limit(limits=inner):
            kernel(*arrays, instruction_set(), threads // inner)


def _is_lone(shape: Sequence[int]) -> bool:
    """Whether the matrices [..., m, n] are large, and too few to go round the threads."""
    return min(shape[-2:]) >= _LARGE and 2 * math.prod(shape[:-2]) <= torch.get_num_threads()


def _usable_cores() -> int:
    """OMP_PROC_BIND pins this thread to one core. BLAS threads that it starts would share that, and spin."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
