"""The PyTorch twins of csrc/linalg. They run on any device, and in float64 inside, as the C++ does."""

import torch
from torch import Tensor

from headscope_kernels.linalg import without_autocast

_ORTHONORMAL_WITHIN = 1e-3


def svd(left: Tensor, right: Tensor | None, u: Tensor | None, s: Tensor, vh: Tensor | None) -> None:
    """Fills u [B, m, R], s [B, R] and vh [B, R, n] with the top of the SVD of left [B, m, k] @ right [B, k, n].

    The product is never formed, and without `right` it is left alone. In each column of u, the first entry of largest
    magnitude is positive. u and vh may be left out together, and B from all shapes. u, s and vh.mT are dense.
    """
    _require_finite(left, right)
    rank = s.shape[-1]
    if u is None or vh is None:
        core = left.double() if right is None else r_factor(left.double()) @ r_factor(right.double().mT).mT
        s.copy_(torch.linalg.svdvals(core)[..., :rank])
        return
    if right is None:
        columns, values, rows = torch.linalg.svd(left.double(), full_matrices=False)
        columns, rows = columns[..., :rank], rows[..., :rank, :]
    else:
        (q_left, r_left), (q_right, r_right) = torch.linalg.qr(left.double()), torch.linalg.qr(right.double().mT)
        columns, values, rows = torch.linalg.svd(r_left @ r_right.mT, full_matrices=False)
        columns, rows = q_left @ columns[..., :rank], rows[..., :rank, :] @ q_right.mT
    s.copy_(values[..., :rank])
    fix_signs(u.copy_(columns), vh.copy_(rows))


def fix_signs(u: Tensor, vh: Tensor) -> None:
    """Flips pairs of singular vectors in place, to the signs that `svd` promises."""
    signs = u.gather(-2, u.abs().argmax(-2, keepdim=True)).sign()
    u.mul_(signs)
    vh.mul_(signs.mT)


def significant(values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Which singular values [..., r] stand above the rounding of a matrix held in `dtype`."""
    return values > 4 * torch.finfo(dtype).eps * values[..., :1]


def r_factor(matrices: Tensor) -> Tensor:
    """For A [B, m, n], an upper triangular R [B, min(m, n), n] with R^T R = A^T A, so that |A X| = |R X|."""
    _require_finite(matrices)
    return torch.linalg.qr(matrices.double(), mode="r").R.to(matrices.dtype)


@without_autocast()
def project(rows: Tensor, basis: Tensor, keep: bool) -> Tensor:
    """The part of rows [B, n, d] inside (keep) or outside the span of the orthonormal columns of basis [B, d, r].

    B may be left out of both, and then n too.
    """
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
    """For all pairs of first [M, d, r] and second [N, d, s], whose columns must be independent.

    Returns [M, N, min(r, s)] in radians, smallest first. M and N may each be left out. Small angles come from the
    sines, the singular values of what the smaller basis has outside the larger: cosines lose them.
    """
    _require_finite(first, second)
    a, b = _orthonormal_rows("first", first), _orthonormal_rows("second", second)
    angles = _angles(a, b) if a.shape[1] >= b.shape[1] else _angles(b, a).transpose(0, 1)
    return angles.to(first.dtype).reshape(first.shape[:-2] + second.shape[:-2] + angles.shape[2:])


def _orthonormal_rows(name: str, columns: Tensor) -> Tensor:
    u, s, _ = torch.linalg.svd(columns.double(), full_matrices=False)
    if columns.shape[-1] > columns.shape[-2] or not significant(s, columns.dtype).all():
        raise ValueError(f"the columns of {name} are not independent; keep fewer, such as the top ones of batched_svd")
    return u.mT if u.dim() == 3 else u.mT[None]


def _angles(larger: Tensor, smaller: Tensor) -> Tensor:
    cosines = principal_cosines(larger, smaller)
    sines = torch.empty_like(cosines)
    for i, rows in enumerate(larger):
        sines[i] = torch.linalg.svdvals(smaller - smaller @ rows.T @ rows).flip(-1)
    return torch.atan2(sines, cosines)


def _require_finite(*tensors: Tensor | None) -> None:
    if not all(tensor is None or tensor.isfinite().all() for tensor in tensors):
        raise ValueError("the input holds NaN or infinity; every value must be finite")
