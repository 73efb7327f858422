"""Batched SVD, projection and principal angles on plain tensors: in C++, with a GPU reducing its matrices first.

Results have the input's device and dtype (float32 for half precision) and carry no gradient.
"""

from __future__ import annotations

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
    U: Tensor
    S: Tensor
    Vh: Tensor


class SVD(_Factors, Result):
    """The thin SVD of a batch of matrices, M = U diag(S) Vh. It unpacks as the tuple (U, S, Vh).

    Attributes:
        U: The left singular vectors as columns, [..., m, rank]. In each, the first entry of largest magnitude is
            positive.
        S: The singular values, [..., rank], largest first.
        Vh: The right singular vectors as rows, [..., rank, n].
    """

    @property
    def info(self) -> dict[str, Any]:
        """A dict with the matrices' "shape" and the "rank" that was kept."""
        return {"shape": [*self.U.shape[:-1], self.Vh.shape[-1]], "rank": self.S.shape[-1]}

    def to_frame(self) -> pandas.DataFrame:
        """Returns a pandas table with one row for each matrix and direction, and the column "singular_value"."""
        return spectrum_frame(self.S)


def spectrum_frame(values: Tensor) -> pandas.DataFrame:
    axes = leading_axes(values.shape[:-1]) | {"direction": range(values.shape[-1])}
    return frame(axes, [("singular_value", values)])


def batched_svd(matrices: Tensor, rank: int | None = None, *, backend: str | None = None) -> SVD:
    """Computes the thin SVD of every matrix in a batch.

    Args:
        matrices: The matrices, [..., m, n].
        rank: The number of top singular values and vectors to keep; by default all min(m, n).
        backend: The kernels to use: "cpu" (C++), "hybrid" (a GPU together with C++) or "reference" (plain PyTorch). By
            default, those that suit the tensors' device.

    Returns:
        The named tuple (U, S, Vh), of the shapes [..., m, rank], [..., rank] and [..., rank, n]. It has the input's
        device and dtype (float32 for half precision), and no gradient.

    Example:
        >>> U, S, Vh = headscope.batched_svd(torch.randn(12, 100, 20), rank=5)
        >>> U.shape
        torch.Size([12, 100, 5])
    """
    matrices = check_floats("matrices", matrices, 2)
    result = empty_svd(matrices, matrices.shape, min(matrices.shape[-2:]), rank)
    fill_svd(matrices, None, result, backend)
    return result


def empty_svd(like: Tensor, shape: torch.Size, full_rank: int, rank: int | None) -> SVD:
    """Allocates the SVD of matrices of this shape."""
    rank = full_rank if rank is None else check_count("rank", rank, full_rank, "the number of singular values")
    *batch, m, n = shape
    size = math.prod(batch) * (m + n) * rank * like.itemsize
    check_fits("the singular vectors", size, "pass rank=, or take fewer matrices at a time", like.device)
    return SVD(allocate(like, (*batch, m, rank)), like.new_empty(*batch, rank), allocate(like, (*batch, n, rank)).mT)


def fill_svd(left: Tensor, right: Tensor | None, out: Sequence[Tensor], backend: str | None) -> None:
    """Writes the SVD of left @ right, or of left alone, to `out`: (U, S, Vh) as from `empty_svd`, or (S,)."""
    kernels = load_backend(left.device, backend)
    u, s, vh = out if len(out) == 3 else (None, out[0], None)
    if not s.numel():
        return
    if left.dim() > 3:
        left, s = as_batch(left), s.view(-1, s.shape[-1])
        right, u, vh = (None if each is None else as_batch(each) for each in (right, u, vh))
    kernels.svd(left, right, u, s, vh)


def project(vectors: Tensor, basis: Tensor, *, keep: bool = True, backend: str | None = None) -> Tensor:
    """Projects vectors onto a subspace, or removes that subspace from them.

    Args:
        vectors: The vectors, [..., d]. For a batch of bases they must be [..., n, d], with the same leading axes.
        basis: The subspace as orthonormal columns, [d, r]; or a batch of such bases, [..., d, r].
        keep: With True, returns the part inside the subspace. With False, returns the part outside it.
        backend: The kernels to use: "cpu" (C++), "hybrid" (a GPU together with C++) or "reference" (plain PyTorch). By
            default, those that suit the tensors' device.

    Returns:
        A tensor of the shape of `vectors`. It has the input's device and dtype (float32 for half precision), and no
        gradient.

    Example:
        >>> headscope.project(torch.tensor([3.0, 4.0]), torch.tensor([[1.0], [0.0]]), keep=False)
        tensor([0., 4.])
    """
    vectors, basis = check_alike(check_floats("vectors", vectors, 1), check_floats("basis", basis, 2))
    shape, basis_shape = vectors.shape, basis.shape
    if shape[-1] != basis_shape[-2] or (len(basis_shape) > 2 and shape[:-2] != basis_shape[:-2]):
        raise ValueError(
            f"vectors of shape {list(shape)} do not fit a basis of shape {list(basis.shape)}: "
            "pass [..., d] with [d, r], or [..., n, d] with [..., d, r]"
        )
    kernels = load_backend(vectors.device, backend)
    if len(shape) <= len(basis_shape) <= 3:
        return kernels.project(vectors, basis, keep)
    if len(basis_shape) == 2:
        return kernels.project(vectors.flatten(0, -2), basis, keep).view(shape)
    return kernels.project(as_batch(vectors), as_batch(basis), keep).view(shape)


def principal_angles(first: Tensor, second: Tensor, *, backend: str | None = None) -> Tensor:
    """Computes the principal angles between every subspace of one batch and every subspace of another.

    Args:
        first: Matrices whose columns span the first subspaces, [*A, d, r]. The columns must be independent, but need
            not be orthonormal.
        second: Matrices whose columns span the second subspaces, [*B, d, s].
        backend: The kernels to use: "cpu" (C++), "hybrid" (a GPU together with C++) or "reference" (plain PyTorch). By
            default, those that suit the tensors' device.

    Returns:
        A tensor of angles in radians, [*A, *B, min(r, s)], smallest first. It has the input's device and dtype (float32
        for half precision), and no gradient.

    Example:
        >>> headscope.principal_angles(torch.randn(2, 64, 5), torch.randn(3, 64, 4)).shape
        torch.Size([2, 3, 4])
    """
    first, second = check_alike(check_floats("first", first, 2), check_floats("second", second, 2))
    if first.shape[-2] != second.shape[-2]:
        raise ValueError(f"the subspaces lie in {first.shape[-2]} and {second.shape[-2]} dimensions; these must agree")
    kernel = load_backend(first.device, backend).principal_angles
    if first.dim() <= 3 and second.dim() <= 3:
        return kernel(first, second)
    angles = kernel(as_batch(first), as_batch(second))
    return angles.reshape(first.shape[:-2] + second.shape[:-2] + angles.shape[2:])


def as_batch(matrices: Tensor) -> Tensor:
    """[..., m, n] as [batch, m, n]."""
    shape = matrices.shape
    return matrices if len(shape) == 3 else matrices.reshape(math.prod(shape[:-2]), shape[-2], shape[-1])
