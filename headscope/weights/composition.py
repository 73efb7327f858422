"""How well what one head writes fits what another reads."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from headscope.core.devices import cpu_by_default
from headscope.core.types import Heads
from headscope.weights.checks import check_choice, check_count
from headscope.weights.circuits import CIRCUITS, HeadWeights, check_weights, circuit_rank, layer_circuit, pick_heads
from headscope.weights.factored import r_factor
from headscope.weights.pairs import Prepared, score_pairs
from headscope_kernels.linalg import load_backend
from headscope_kernels.linalg.reference import significant
from headscope_kernels.linear import linear

_READER_PARTS = {"Q": "QK", "K": "KQ", "V": "VO"}  # the matrix that takes the writer's output, and its partner
_BASELINE_HEADS = 16


def composition_scores(
    weights: HeadWeights,
    kind: str,
    *,
    writers: Heads | None = None,
    readers: Heads | None = None,
    progress: bool = True,
) -> Tensor:
    """Measures how much of what one head writes is read by a later head (Elhage et al. 2021).

    The score is |XY| / (|X| |Y|) in the Frobenius norm, where X is the writer's OV circuit, and Y is a circuit of the
    reader. A writer that is not in an earlier layer than the reader scores 0. `composition_baseline` gives the score of
    random heads.

    Args:
        weights: The model's weights, as `head_weights` returns them.
        kind: Which input of the reader to test: "Q" (Y is its QK circuit), "K" (Y is the transpose of that) or "V" (Y
            is its OV circuit).
        writers: The heads that write, such as `["4.11"]`; by default all.
        readers: The heads that read, such as `["5.1", "6.9"]`; by default all.
        progress: Whether to show a progress bar once the work has taken 2 seconds.

    Returns:
        Float32 scores on the CPU, [writer layer, writer head, reader layer, reader head]. A list of `writers` or of
        `readers` replaces that side's two axes by one, in the list's order. A head whose circuit is zero scores 0.

    Example:
        >>> weights = headscope.head_weights(model)
        >>> headscope.composition_scores(weights, "K", readers=["3.1", "3.10"]).shape
        torch.Size([6, 12, 2])
    """
    check_weights(weights)
    check_choice("kind", kind, tuple(_READER_PARTS))

    def writing(layer: int, heads: list[int]) -> Prepared:
        ov = layer_circuit(weights, "OV", layer, heads)
        return (_unit(r_factor(ov.left) @ ov.right),)

    def reading(layer: int, heads: list[int]) -> Prepared:
        facing, partner = (weights.source.rows(part, layer) for part in _READER_PARTS[kind])
        r = r_factor(pick_heads(weights, partner, heads).mT)
        rows = r @ pick_heads(weights, facing, heads)
        if len(facing) == weights.heads or heads != list(range(weights.heads)):
            return (_unit(rows),)
        # Heads share a KV head, so the large product is taken once for each of those.
        return facing.contiguous(), (r / _norm(rows)).unflatten(0, (len(facing), -1))

    def score(writer: Prepared, reader: Prepared) -> Tensor:
        products = _row_products(writer[0], reader[0])
        if len(reader) == 1:
            return _block_norms(products)
        return torch.cat([_block_norms(_row_products(products[:, :, g], r)) for g, r in enumerate(reader[1])], dim=1)

    return score_pairs(weights, writers, readers, writing, reading, score, earlier_only=True, progress=progress)


def diagonal_scores(
    weights: HeadWeights, *, writers: Heads | None = None, readers: Heads | None = None, progress: bool = True
) -> Tensor:
    """Measures how closely a reader's QK circuit matches a writer's OV circuit (Song et al. 2025).

    With M = QK(reader) OV(writer)^T, the score is (the mean of M's diagonal - the mean of M) / the standard deviation
    of M. It is near 0 for random heads. The two heads may be in any layers.

    Args:
        weights: The model's weights, as `head_weights` returns them.
        writers: The heads that write, such as `["4.11"]`; by default all.
        readers: The heads that read, such as `["5.1", "6.9"]`; by default all.
        progress: Whether to show a progress bar once the work has taken 2 seconds.

    Returns:
        Float32 scores on the CPU, [writer layer, writer head, reader layer, reader head]. A list of `writers` or of
        `readers` replaces that side's two axes by one, in the list's order. A head whose circuit is zero scores 0.

    Example:
        >>> weights = headscope.head_weights(model)
        >>> headscope.diagonal_scores(weights, writers=["2.11"], readers=["3.1", "3.10"]).shape
        torch.Size([1, 2])
    """
    check_weights(weights)
    d = weights.d_model

    def prepare(circuit: str, layer: int, heads: list[int]) -> Prepared:
        u, s, vh = layer_circuit(weights, circuit, layer, heads).svd()
        return _unit(s[..., None] * vh.contiguous()), u.mT.contiguous(), u.sum(1)

    def score(writer: Prepared, reader: Prepared) -> Tensor:
        # M^T = U_writer core U_reader^T, and the columns of each U are orthonormal.
        core, overlap = _row_products(writer[0], reader[0]), _row_products(writer[1], reader[1])
        trace = overlap.mul_(core).sum(3).sum(1).double()
        mean = ((writer[2][:, None] @ core.flatten(2)).view(len(core), *reader[2].shape) * reader[2]).sum(2).double()
        mean /= d**2
        variance = (_block_norms(core).double() / d) ** 2 - mean**2
        return torch.where(variance > 0, (trace / d - mean) / variance.sqrt(), 0.0)

    writing, reading = functools.partial(prepare, "OV"), functools.partial(prepare, "QK")
    return score_pairs(weights, writers, readers, writing, reading, score, progress=progress)


def subspace_scores(
    weights: HeadWeights,
    rank: int = 10,
    *,
    writers: Heads | None = None,
    readers: Heads | None = None,
    within: str | None = None,
    progress: bool = True,
) -> Tensor:
    """Measures how near the subspace that one head writes is to the one that another reads (Song et al. 2025).

    The score is the cosine of the smallest principal angle between the top directions that the writer's OV circuit
    writes and those that the reader's QK circuit reads from keys. The two heads may be in any layers.
    `subspace_baseline` gives the score of random heads.

    Args:
        weights: The model's weights, as `head_weights` returns them.
        rank: The number of top singular directions that span each subspace, at most the size of a head.
        writers: The heads that write, such as `["4.11"]`; by default all.
        readers: The heads that read, such as `["5.1", "6.9"]`; by default all.
        within: "QK" compares the key subspaces of both heads instead, and "OV" compares their output subspaces.
        progress: Whether to show a progress bar once the work has taken 2 seconds.

    Returns:
        Float32 scores on the CPU, [writer layer, writer head, reader layer, reader head]. A list of `writers` or of
        `readers` replaces that side's two axes by one, in the list's order. A head whose circuit is zero scores 0.

    Example:
        >>> weights = headscope.head_weights(model)
        >>> headscope.subspace_scores(weights, rank=10, writers=["2.11"], readers=["3.1", "3.10"]).shape
        torch.Size([1, 2])
    """
    check_weights(weights)
    check_choice("within", within, (None, *CIRCUITS))
    rank = check_count("rank", rank, circuit_rank(weights, within or "OV", within or "QK"), "the size of a head")

    def prepare(circuit: str, layer: int, heads: list[int]) -> Prepared:
        _, s, vh = layer_circuit(weights, circuit, layer, heads).svd(rank)
        return (vh.contiguous() * significant(s)[..., None],)  # past a head's own rank, directions are arbitrary

    def score(writer: Prepared, reader: Prepared) -> Tensor:
        return load_backend(writer[0].device).principal_cosines(writer[0], reader[0])[..., 0]

    writing, reading = functools.partial(prepare, within or "OV"), functools.partial(prepare, within or "QK")
    return score_pairs(weights, writers, readers, writing, reading, score, progress=progress)


def composition_baseline(weights: HeadWeights, *, seed: int = 0) -> float:
    """Returns the mean composition score of heads with Gaussian random weights, which is near 1 / sqrt(d_model).

    Args:
        weights: The result of `head_weights`. Only its sizes are used.
        seed: The seed of the random heads.

    Example:
        >>> round(headscope.composition_baseline(headscope.head_weights(model)), 3)
        0.036
    """
    return _baseline(weights, seed, functools.partial(composition_scores, kind="K"))


def subspace_baseline(weights: HeadWeights, rank: int = 10, *, seed: int = 0) -> float:
    """Returns the mean subspace score of heads with Gaussian random weights.

    Args:
        weights: The result of `head_weights`. Only its sizes are used.
        rank: The number of top singular directions that span each subspace, at most the size of a head.
        seed: The seed of the random heads.

    Example:
        >>> round(headscope.subspace_baseline(headscope.head_weights(model), rank=10), 1)
        0.2
    """
    return _baseline(weights, seed, functools.partial(subspace_scores, rank=rank))


@cpu_by_default
def _baseline(weights: HeadWeights, seed: int, score: Callable[..., Tensor]) -> float:
    check_weights(weights)
    shape = (4, 2, _BASELINE_HEADS, weights.d_model, max(weights.d_head, weights.d_value))
    q, k, v, o = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    q, k, v, o = (
        q[..., : weights.d_head],
        k[..., : weights.d_head],
        v[..., : weights.d_value],
        o[..., : weights.d_value],
    )
    first, second = ([(layer, head) for head in range(_BASELINE_HEADS)] for layer in range(2))
    return score(HeadWeights.from_tensors(q, k, v, o.mT), writers=first, readers=second).mean().item()


def _row_products(first: Tensor, second: Tensor) -> Tensor:
    """[M, r, d] and [N, s, d] -> all dot products of their rows, [M, r, N, s], as one matrix product."""
    return linear(first.flatten(0, 1).contiguous(), second.flatten(0, 1)).view(*first.shape[:2], *second.shape[:2])


def _block_norms(products: Tensor) -> Tensor:
    """[M, r, N, s] -> [M, N]. The last axis goes first, since it is contiguous."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(products, dim=3), dim=1)


def _norm(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=torch.finfo(matrices.dtype).tiny ** 0.5)


def _unit(matrices: Tensor) -> Tensor:
    return matrices.div_(_norm(matrices))
