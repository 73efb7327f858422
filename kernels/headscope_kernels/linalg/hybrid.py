"""For GPU tensors: the GPU reduces each thin matrix to a small one, and the C++ kernel decomposes those.

cuSOLVER takes the SVD or QR of one matrix at a time, unless it is tiny. Matrix products, Cholesky factors and
triangular solves do run in batches, and they suffice to write A = Q R, as csrc/linalg/svd.h does. Where that would lose
digits, which is for float64 and for a matrix that is close to singular, the C++ kernel gets the whole matrix.
`reference` documents each function.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headscope_kernels.linalg import cpu, reference, without_autocast

_MAX_SQUARED_CONDITION = 1e9  # times float64's rounding, this is float32's
_MAX_SMALL = 512  # a problem larger than this keeps a GPU busy by itself
_ELEMENTS_AT_ONCE = 2**26  # of the float64 copies

project = reference.project


class _Reduced(NamedTuple):
    """matrices = Q r, where Q = matrices @ inverse has orthonormal columns. Without an inverse, Q is the identity."""

    matrices: Tensor
    r: Tensor  # NaN for a matrix that is close to singular, or not finite
    inverse: Tensor | None = None

    def expand(self, vectors: Tensor) -> Tensor:
        """Q @ vectors."""
        vectors = vectors.to(self.r.device, non_blocking=True).double()
        return vectors if self.inverse is None else self.matrices @ (self.inverse @ vectors)


def _reduce(matrices: Tensor) -> _Reduced:
    matrices = matrices.double()
    if matrices.shape[1] <= matrices.shape[2]:
        return _Reduced(matrices, matrices)
    r, failed = torch.linalg.cholesky_ex(matrices.mT @ matrices, upper=True)
    identity = torch.eye(r.shape[1], dtype=r.dtype, device=r.device)
    inverse = torch.linalg.solve_triangular(r, identity, upper=True)
    bound = r.square().sum((1, 2)) * inverse.square().sum((1, 2))  # on the squared condition number
    exact = (failed == 0) & (bound < _MAX_SQUARED_CONDITION)
    return _Reduced(matrices, r.where(exact[:, None, None], torch.nan), inverse)


def _download(small: Tensor) -> tuple[Tensor, Tensor]:
    """The small problems on the host, in float32, and the indices of those that failed, which are now zero."""
    small = small.float().cpu()
    failed = ~small.isfinite().flatten(1).all(1)
    return small.masked_fill_(failed[:, None, None], 0), failed.nonzero()[:, 0]


def _pieces(*operands: Tensor | None) -> list[slice]:
    given = [operand for operand in operands if operand is not None]
    step = max(_ELEMENTS_AT_ONCE // sum(operand.shape[1:].numel() for operand in given), 1)
    return [slice(first, first + step) for first in range(0, len(given[0]), step)]


def svd(left: Tensor, right: Tensor | None, u: Tensor | None, s: Tensor, vh: Tensor | None) -> None:
    if min(left.shape[-2:]) > _MAX_SMALL:
        reference.svd(left, right, u, s, vh)
        return
    if left.dim() == 2:
        left, s = left[None], s[None]
        right, u, vh = (None if each is None else each[None] for each in (right, u, vh))
    for piece in _pieces(left, right):
        operands = left[piece], None if right is None else right[piece]
        solve = _reduced_svd if left.dtype is torch.float32 else _host_svd
        values, *vectors = solve(*operands, s.shape[1], u is not None)
        s[piece].copy_(values, non_blocking=True)
        if u is not None and vh is not None:
            u[piece].copy_(vectors[0], non_blocking=True)
            vh[piece].mT.copy_(vectors[1], non_blocking=True)
            reference.fix_signs(u[piece], vh[piece])


def _host_svd(left: Tensor, right: Tensor | None, rank: int, vectors: bool, pinned: bool = False) -> list[Tensor]:
    """[s], or with `vectors` [s, u, v], on the host."""
    batch, m, n = len(left), left.shape[1], (left if right is None else right).shape[2]
    shapes = [(batch, rank), (batch, m, rank), (batch, n, rank)] if vectors else [(batch, rank)]
    out = [torch.empty(shape, dtype=left.dtype, device="cpu", pin_memory=pinned or left.is_cuda) for shape in shapes]
    u, vh = (out[1], out[2].mT) if vectors else (None, None)
    cpu.svd(left.cpu(), None if right is None else right.cpu(), u, out[0], vh)
    return out


def _reduced_svd(left: Tensor, right: Tensor | None, rank: int, vectors: bool) -> list[Tensor]:
    """As `_host_svd`, with u and v on the device."""
    if right is None and left.shape[1] < left.shape[2]:
        values, *transposed = _reduced_svd(left.mT, None, rank, vectors)
        return [values, *reversed(transposed)]
    a, b = _reduce(left), None if right is None else _reduce(right.mT)
    cores, failed = _download(a.r if b is None else a.r @ b.r.mT)
    out = _host_svd(cores, None, rank, vectors, pinned=left.is_cuda)
    if vectors:
        out[1] = a.expand(out[1])
        out[2] = out[2].to(left.device, non_blocking=True) if b is None else b.expand(out[2])
    if len(failed):
        whole = _host_svd(left[failed], None if right is None else right[failed], rank, vectors)
        for into, part in zip(out, whole, strict=True):
            into[failed] = part.to(into)
    return out


def r_factor(matrices: Tensor) -> Tensor:
    if not matrices.numel():
        return reference.r_factor(matrices)
    if matrices.dtype is torch.float64 or matrices.shape[1] <= matrices.shape[2]:
        return cpu.r_factor(matrices.cpu()).to(matrices.device)
    r = torch.cat([_reduce(matrices[piece]).r.float() for piece in _pieces(matrices)])
    failed = (~r.isfinite().flatten(1).all(1)).nonzero()[:, 0]
    if len(failed):
        r[failed] = cpu.r_factor(matrices[failed].cpu()).to(r.device)
    return r


@without_autocast()
def principal_cosines(first: Tensor, second: Tensor) -> Tensor:
    overlaps = torch.einsum("ird,jsd->ijrs", first, second)
    if not overlaps.numel():
        return reference.principal_cosines(first, second)
    [cosines] = _host_svd(overlaps.flatten(0, 1), None, min(overlaps.shape[2:]), vectors=False)
    return cosines.to(first.device, non_blocking=True).clamp(max=1).unflatten(0, overlaps.shape[:2])


def principal_angles(first: Tensor, second: Tensor) -> Tensor:
    """Small angles need the bases themselves, which are far fewer than their pairs."""
    return cpu.principal_angles(first.cpu(), second.cpu()).to(first.device)
