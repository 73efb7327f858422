"""What the weights say about which heads work together."""

from headscope.weights.bridge import bridge_subspace, select_heads
from headscope.weights.circuits import HeadWeights, head_weights
from headscope.weights.composition import (
    composition_baseline,
    composition_scores,
    diagonal_scores,
    subspace_baseline,
    subspace_scores,
)
from headscope.weights.edits import project_heads, shuffle_heads
from headscope.weights.factored import Factored
from headscope.weights.linalg import SVD, batched_svd, principal_angles, project
from headscope.weights.vocabulary import eigenvalue_copying_scores, singular_tokens

__all__ = [
    "SVD",
    "Factored",
    "HeadWeights",
    "batched_svd",
    "bridge_subspace",
    "composition_baseline",
    "composition_scores",
    "diagonal_scores",
    "eigenvalue_copying_scores",
    "head_weights",
    "principal_angles",
    "project",
    "project_heads",
    "select_heads",
    "shuffle_heads",
    "singular_tokens",
    "subspace_baseline",
    "subspace_scores",
]
