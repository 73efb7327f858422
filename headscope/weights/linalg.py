"""Batched SVD, projection and principal angles on plain tensors: in C++, with a GPU reducing its matrices first.

Results have the input's device and dtype (float32 for half precision) and carry no gradient.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from headscope.core.arguments import check_fits
from headscope.core.result import Result, frame, leading_axes
from headscope.weights.checks import check_alike, check_count, check_floats
from headscope_kernels.linalg import load_backend
from headscope_kernels.linalg.memory import allocate

if TYPE_CHECKING:
    import pandas


class _Factors(NamedTuple):
    U: Tensor  # [..., m, rank]
    S: Tensor  # [..., rank]
    Vh: Tensor  # [..., rank, n]


class SVD(_Factors, Result):
    """M = U diag(S) Vh, with S falling. In each column of U, the first entry of largest magnitude is positive."""

    @property
    def info(self) -> dict[str, Any]:
        return {"shape": [*self.U.shape[:-1], self.Vh.shape[-1]], "rank": self.S.shape[-1]}

    def to_frame(self) -> "pandas.DataFrame":
        """One row per matrix and direction, with its "singular_value"."""
        return spectrum_frame(self.S)


def spectrum_frame(values: Tensor) -> "pandas.DataFrame":
    axes = leading_axes(values.shape[:-1]) | {"direction": range(values.shape[-1])}
    return frame(axes, [("singular_value", values)])


def batched_svd(matrices: Tensor, rank: int | None = None, *, backend: str | None = None) -> SVD:
    """The thin SVD of every matrix in [..., m, n], or its top `rank` values and vectors."""
    matrices = check_floats("matrices", matrices, 2)
    result = empty_svd(matrices, matrices.shape, min(matrices.shape[-2:]), rank)
    fill_svd(matrices, None, result, backend)
    return result


def empty_svd(like: Tensor, shape: torch.Size, full_rank: int, rank: int | None) -> SVD:
    """Room for the SVD of matrices of this shape."""
    rank = full_rank if rank is None else check_count("rank", rank, full_rank, "the number of singular values")
    *batch, m, n = shape
    size = math.prod(batch) * (m + n) * rank * like.element_size()
    check_fits("the singular vectors", size, "pass rank=, or take fewer matrices at a time", like.device)
    return SVD(allocate(like, (*batch, m, rank)), like.new_empty((*batch, rank)), allocate(like, (*batch, n, rank)).mT)


def fill_svd(left: Tensor, right: Tensor | None, out: Sequence[Tensor], backend: str | None) -> None:
    """Writes the SVD of left @ right, or of left alone, to `out`: (U, S, Vh) as from `empty_svd`, or (S,)."""
    kernels = load_backend(left.device, backend)
    u, s, v = (as_batch(out[0]), out[1], as_batch(out[2].mT)) if len(out) == 3 else (None, out[0], None)
    if s.numel():
        kernels.svd(as_batch(left), None if right is None else as_batch(right), u, s.view(-1, s.shape[-1]), v)


def project(vectors: Tensor, basis: Tensor, *, keep: bool = True, backend: str | None = None) -> Tensor:
    """The part of vectors [..., d] inside (`keep`) or outside the span of the orthonormal columns of basis [d, r].

    A batch of bases [..., d, r] takes vectors [..., n, d] with the same leading dimensions.
    """
    vectors, basis = check_alike(check_floats("vectors", vectors, 1), check_floats("basis", basis, 2))
    shape, batch = vectors.shape, basis.shape[:-2]
    if shape[-1] != basis.shape[-2] or (batch and shape[:-2] != batch):
        raise ValueError(
            f"vectors of shape {list(shape)} do not fit a basis of shape {list(basis.shape)}: "
            "pass [..., d] with [d, r], or [..., n, d] with [..., d, r]"
        )
    rows = as_batch(vectors) if batch else vectors.reshape(1, math.prod(shape[:-1]), shape[-1])
    return load_backend(rows.device, backend).project(rows, as_batch(basis), keep).view(shape)


def principal_angles(first: Tensor, second: Tensor, *, backend: str | None = None) -> Tensor:
    """The angles between the column spaces of every matrix in first [*A, d, r] and every one in second [*B, d, s].

    Returns [*A, *B, min(r, s)] in radians, smallest first. Columns need to be independent, but not orthonormal.
    """
    first, second = check_alike(check_floats("first", first, 2), check_floats("second", second, 2))
    if first.shape[-2] != second.shape[-2]:
        raise ValueError(f"the subspaces lie in {first.shape[-2]} and {second.shape[-2]} dimensions; these must agree")
    a, b = _orthonormal_rows("first", first, backend), _orthonormal_rows("second", second, backend)
    kernel = load_backend(first.device, backend).principal_angles
    angles = kernel(a, b) if a.shape[1] >= b.shape[1] else kernel(b, a).transpose(0, 1)
    return angles.to(first.dtype).reshape(first.shape[:-2] + second.shape[:-2] + angles.shape[2:])


def as_batch(matrices: Tensor) -> Tensor:
    """[..., m, n] as [batch, m, n]."""
    shape = matrices.shape
    return matrices if len(shape) == 3 else matrices.reshape(math.prod(shape[:-2]), shape[-2], shape[-1])


def significant(values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Which singular values [..., r] stand above the rounding of a matrix held in `dtype`."""
    return values > 4 * torch.finfo(dtype).eps * values[..., :1]


def _orthonormal_rows(name: str, columns: Tensor, backend: str | None) -> Tensor:
    u, s, _ = batched_svd(as_batch(columns).double(), backend=backend)
    if columns.shape[-1] > columns.shape[-2] or not significant(s, columns.dtype).all():
        raise ValueError(f"the columns of {name} are not independent; keep fewer, such as the top ones of batched_svd")
    return u.mT.contiguous()
