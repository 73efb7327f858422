"""The launchers for csrc/linalg. `reference` documents each function, and takes the inputs that are empty."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from scipy.linalg import cython_lapack
from threadpoolctl import ThreadpoolController
from torch import Tensor

from headscope_kernels.extension import C, buffer
from headscope_kernels.linalg import reference
from headscope_kernels.linalg.memory import allocate

C.use_lapack(cython_lapack.__pyx_capi__)

_BEST_ISA = C.instruction_sets()[0]
_BLAS = ThreadpoolController().select(user_api="blas")
_BLAS_LOCK = threading.RLock()  # the number of BLAS threads belongs to the whole process
os.register_at_fork(after_in_child=lambda: globals().update(_BLAS_LOCK=threading.RLock()))
_LARGE = 384  # from this size, LAPACK's own threads pay when there are too few matrices to go round


def svd(left: Tensor, right: Tensor | None, u: Tensor | None, s: Tensor, v: Tensor | None) -> None:
    arrays = buffer(left), buffer(right), buffer(u), buffer(s), buffer(v)
    _with_lapack(C.svd, *arrays, tasks=len(s), size=min(left.shape[1:]))


def r_factor(matrices: Tensor) -> Tensor:
    if not matrices.numel():
        return reference.r_factor(matrices)
    batch, m, n = matrices.shape
    r = matrices.new_empty((batch, min(m, n), n))
    _with_lapack(C.r_factor, buffer(matrices), buffer(r), tasks=batch, size=min(m, n))
    return r


def project(rows: Tensor, basis: Tensor, keep: bool) -> Tensor:
    if not (rows.numel() and basis.numel()):
        return reference.project(rows, basis, keep)
    out = allocate(rows, rows.shape)
    C.project(buffer(rows), buffer(basis), buffer(out), keep, _isa(), torch.get_num_threads())
    return out


def principal_cosines(first: Tensor, second: Tensor) -> Tensor:
    return _principal(first, second, angles=False)


def principal_angles(first: Tensor, second: Tensor) -> Tensor:
    return _principal(first, second, angles=True)


def _principal(first: Tensor, second: Tensor, angles: bool) -> Tensor:
    out = first.new_empty((len(first), len(second), min(first.shape[1], second.shape[1])))
    if out.numel():
        arrays = buffer(first), buffer(second.contiguous()), buffer(out)
        _with_lapack(C.principal, *arrays, angles, tasks=len(first) * len(second), size=out.shape[2])
    return out


def _isa() -> str:
    return os.environ.get("HEADSCOPE_ISA") or _BEST_ISA


def _with_lapack(kernel: Callable[..., None], *arguments: Any, tasks: int, size: int) -> None:
    threads = torch.get_num_threads()
    inner = threads if size >= _LARGE and 2 * tasks <= threads else 1
    with _BLAS_LOCK, _BLAS.limit(limits=inner):
        kernel(*arguments, _isa(), threads // inner)
