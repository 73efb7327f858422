"""The common bridge (Song et al. 2025): one subspace through which previous-token heads reach induction heads."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from headscope.core.arguments import whole_number
from headscope.core.devices import cpu_by_default
from headscope.core.heads import Head, check_heads
from headscope.core.types import Heads
from headscope.weights.checks import check_choice, check_count
from headscope.weights.circuits import CIRCUITS, HeadWeights, check_weights, layer_circuit
from headscope.weights.composition import diagonal_scores
from headscope.weights.factored import r_factor
from headscope.weights.linalg import batched_svd
from headscope_kernels.linalg import without_autocast
from headscope_kernels.linalg.reference import significant


def select_heads(
    weights: HeadWeights,
    writers: Heads,
    readers: Heads,
    count: int = 10,
    *,
    threshold: float = 1.5,
) -> tuple[list[Head], list[Head]]:
    """Chooses, among candidates, the writers and the readers that match each other best (Song et al. 2025).

    It goes through the pairs from the highest of their `diagonal_scores` downwards, and lists each head when it first
    appears.

    Args:
        weights: The model's weights, as `head_weights` returns them.
        writers: The candidates that write, such as the top previous-token heads.
        readers: The candidates that read, such as the top induction heads.
        count: The most heads to return on each side.
        threshold: The lowest diagonal score that a pair may have.

    Returns:
        The list of chosen writers and the list of chosen readers, each best first.

    Example:
        >>> weights = headscope.head_weights(model)
        >>> writers, readers = headscope.select_heads(weights, ["2.11", "1.2"], ["3.1", "3.10"])
    """
    check_weights(weights)
    count = whole_number("count", count)
    rows, columns = (check_heads(heads, weights.layers, weights.heads) for heads in (writers, readers))
    scores = diagonal_scores(weights, writers=rows, readers=columns).flatten()
    order = scores.argsort(descending=True, stable=True)
    pairs = [divmod(index, len(columns)) for index in order[scores[order] >= threshold].tolist()]
    return (
        list(dict.fromkeys(rows[row] for row, _ in pairs))[:count],
        list(dict.fromkeys(columns[column] for _, column in pairs))[:count],
    )


@without_autocast()
@cpu_by_default
def bridge_subspace(
    weights: HeadWeights, heads: Heads, rank: int | Literal["all"] | None = None, *, circuit: str = "QK"
) -> Tensor:
    """Finds the subspace of the residual stream that some heads read or write most (Song et al. 2025).

    Its directions are the top right singular vectors of the heads' stacked circuits.

    Args:
        weights: The model's weights, as `head_weights` returns them.
        heads: The heads, such as `[(5, 1), "6.9"]`.
        rank: The number of directions, or "all" for every direction that the heads span. The default is the paper's,
            `max(50, 10 * (d_model // 200))`.
        circuit: "QK" for the directions that the heads read from keys, or "OV" for those that they write.

    Returns:
        A basis of orthonormal columns on the CPU, [d_model, rank], with the strongest direction first.

    Example:
        >>> weights = headscope.head_weights(model)
        >>> headscope.bridge_subspace(weights, ["3.1", "3.10"], rank=20).shape
        torch.Size([768, 20])
    """
    check_weights(weights)
    check_choice("circuit", circuit, CIRCUITS)
    chosen = check_heads(heads, weights.layers, weights.heads)
    if not chosen:
        raise ValueError("a bridge needs at least one head")
    rank = max(50, 10 * (weights.d_model // 200)) if rank is None else rank
    stacked = []
    for layer in sorted({head.layer for head in chosen}):
        part = layer_circuit(weights, circuit, layer, [head.head for head in chosen if head.layer == layer])
        stacked.append((r_factor(part.left) @ part.right).flatten(0, 1))  # fewer rows, the same right vectors
    columns = torch.cat(stacked).T
    most = min(columns.shape)
    directions, values, _ = batched_svd(columns, most if rank == "all" else min(whole_number("rank", rank), most))
    count = int(significant(values).sum())  # fewer than the rows, where heads share a KV head
    if rank != "all":
        count = check_count("rank", rank, count, f"the directions that these {len(chosen)} heads span")
    return directions[:, :count].cpu()
