"""The common bridge (Song et al. 2025): one subspace through which previous-token heads reach induction heads."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from headscope.core.arguments import whole_number
from headscope.core.devices import cpu_by_default
from headscope.core.heads import Head, HeadLike, check_heads
from headscope.weights.checks import check_choice, check_count
from headscope.weights.circuits import CIRCUITS, HeadWeights, check_weights, layer_circuit
from headscope.weights.composition import diagonal_scores
from headscope.weights.factored import r_factor
from headscope.weights.linalg import batched_svd, significant
from headscope_kernels.linalg import without_autocast


def select_heads(
    weights: HeadWeights,
    writers: Iterable[HeadLike],
    readers: Iterable[HeadLike],
    count: int = 10,
    *,
    threshold: float = 1.5,
) -> tuple[list[Head], list[Head]]:
    """Of these candidates, the writers and the readers that are best matched, up to `count` of each.

    Pairs are walked from the highest diagonal score down to `threshold`, and heads are listed as they are met.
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
    weights: HeadWeights, heads: Iterable[HeadLike], rank: int | Literal["all"] | None = None, *, circuit: str = "QK"
) -> Tensor:
    """The directions that these heads read most from keys: orthonormal columns, [d_model, rank], strongest first.

    They are the top right singular vectors of the heads' stacked QK circuits; with `circuit="OV"`, of their OV
    circuits, which gives what they write most. The default rank is the paper's, max(50, 10 * (d_model // 200)),
    and "all" gives every direction that they span.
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
