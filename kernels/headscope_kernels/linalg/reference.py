"""The PyTorch twins of csrc/linalg. They run on any device, and in float64 inside, as the C++ does."""

import torch
from torch import Tensor

from headscope_kernels.linalg import without_autocast

_ORTHONORMAL_WITHIN = 1e-3


def svd(left: Tensor, right: Tensor | None, u: Tensor | None, s: Tensor, v: Tensor | None) -> None:
    """Fills u [B, m, R], s [B, R] and v [B, n, R] with the top of the SVD of left [B, m, k] @ right [B, k, n].

    The product is never formed, and without `right` it is left alone. In each column of u, the first entry of largest
    magnitude is positive. u and v may be left out together.
    """
    _require_finite(left, right)
    rank = s.shape[1]
    if u is None or v is None:
        core = left.double() if right is None else r_factor(left.double()) @ r_factor(right.double().mT).mT
        s.copy_(torch.linalg.svdvals(core)[:, :rank])
        return
    if right is None:
        columns, values, rows = torch.linalg.svd(left.double(), full_matrices=False)
        columns, rows = columns[..., :rank], rows[:, :rank]
    else:
        (q_left, r_left), (q_right, r_right) = torch.linalg.qr(left.double()), torch.linalg.qr(right.double().mT)
        columns, values, rows = torch.linalg.svd(r_left @ r_right.mT, full_matrices=False)
        columns, rows = q_left @ columns[..., :rank], rows[:, :rank] @ q_right.mT
    s.copy_(values[:, :rank])
    fix_signs(u.copy_(columns), v.copy_(rows.mT))


def fix_signs(u: Tensor, v: Tensor) -> None:
    """Flips pairs of singular vectors in place, to the signs that `svd` promises."""
    signs = u.gather(1, u.abs().argmax(1, keepdim=True)).sign()
    u.mul_(signs)
    v.mul_(signs)


def r_factor(matrices: Tensor) -> Tensor:
    """For A [B, m, n], an upper triangular R [B, min(m, n), n] with R^T R = A^T A, so that |A X| = |R X|."""
    _require_finite(matrices)
    return torch.linalg.qr(matrices.double(), mode="r").R.to(matrices.dtype)


@without_autocast()
def project(rows: Tensor, basis: Tensor, keep: bool) -> Tensor:
    """The part of rows [B, n, d] inside (keep) or outside the span of the orthonormal columns of basis [B, d, r]."""
    _require_finite(rows, basis)
    gram = basis.mT @ basis
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    if not torch.allclose(gram, identity, rtol=0, atol=_ORTHONORMAL_WITHIN):
        raise ValueError("the columns of the basis must be orthonormal; torch.linalg.qr(basis).Q makes them so")
    inside = rows @ basis @ basis.mT
    return inside if keep else rows - inside


@without_autocast()
def principal_cosines(first: Tensor, second: Tensor) -> Tensor:
    """For all pairs of first [M, r, d] and second [N, s, d], whose rows are orthonormal or zero.

    Returns [M, N, min(r, s)], largest first: the singular values of first[i] @ second[j].T.
    """
    _require_finite(first, second)
    return torch.linalg.svdvals(torch.einsum("ird,jsd->ijrs", first, second).double()).clamp(max=1).to(first.dtype)


@without_autocast()
def principal_angles(first: Tensor, second: Tensor) -> Tensor:
    """As `principal_cosines`, in radians, for orthonormal rows and r >= s.

    Small angles come from the sines, the singular values of what second[j] has outside first[i]: cosines lose them.
    """
    cosines = principal_cosines(first, second)
    sines = torch.empty_like(cosines)
    for i, rows in enumerate(first):
        sines[i] = torch.linalg.svdvals(second - second @ rows.T @ rows).flip(-1)
    return torch.atan2(sines, cosines)


def _require_finite(*tensors: Tensor | None) -> None:
    if not all(tensor is None or tensor.isfinite().all() for tensor in tensors):
        raise ValueError("the input holds NaN or infinity; every value must be finite")
