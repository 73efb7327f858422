"""Every head's weights and its two circuits, for row vectors: QK = W_Q W_K^T and OV = W_V W_O."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from headscope.core.devices import cpu_by_default
from headscope.core.heads import Head, HeadLike, check_heads
from headscope.core.types import Device
from headscope.engine.layouts import open_layout
from headscope.models.loading import ModelLike, check_device
from headscope.models.weight_layout import PARTS
from headscope.models.weight_reader import FoldNorm, WeightReader
from headscope.weights.checks import check_choice, check_floats
from headscope.weights.factored import Factored, LayeredFactored, stack_layers
from headscope_kernels.linalg.memory import allocate

CIRCUITS = ("QK", "OV")


class Source(Protocol):
    """Where the weights come from; `WeightReader` gives the shapes."""

    def rows(self, part: str, layer: int) -> Tensor: ...
    def bias(self, part: str, layer: int) -> Tensor: ...
    def vocabulary(self, side: Literal["E", "U"]) -> Iterator[Tensor]: ...


@dataclass(frozen=True, eq=False)
class HeadWeights:
    """The attention weights of a model, head by head. Make it with `head_weights` or `HeadWeights.from_tensors`.

    Each use reads only the layers that it needs, and gives float32 copies. Vectors are rows, so a head's query is
    `x @ W_Q`. Heads that share a KV head repeat its W_K and W_V. A layer with no attention, or with fewer or smaller
    heads than another, is padded with zeros.

    Attributes:
        layers: The number of layers.
        heads: The number of query heads in a layer.
        d_model: The width of the residual stream.
        d_head: The size of a head's queries and keys.
        source: The object that reads the weights. It is for headscope's own use.
        name: The model's hub name or folder, or an empty string if that is not known.
        d_value: The size of a head's values. In most models it equals `d_head`.
    """

    layers: int
    heads: int
    d_model: int
    d_head: int
    source: Source = field(repr=False)
    name: str = ""
    d_value: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "d_value", self.d_value or self.d_head)

    @property
    def W_Q(self) -> Tensor:
        """The query weights, [layers, heads, d_model, d_head]. `matrix("Q", layer)` reads just one layer."""
        return stack_layers(self.layers, partial(self._view, "Q"))

    @property
    def W_K(self) -> Tensor:
        """The key weights, [layers, heads, d_model, d_head]. `matrix("K", layer)` reads just one layer."""
        return stack_layers(self.layers, partial(self._view, "K"))

    @property
    def W_V(self) -> Tensor:
        """The value weights, [layers, heads, d_model, d_value]. `matrix("V", layer)` reads just one layer."""
        return stack_layers(self.layers, partial(self._view, "V"))

    @property
    def W_O(self) -> Tensor:
        """The output weights, [layers, heads, d_value, d_model]. `matrix("O", layer)` reads just one layer."""
        return stack_layers(self.layers, partial(self._view, "O"))

    @property
    def b_Q(self) -> Tensor:
        """The query biases, [layers, heads, d_head]. `bias("Q", layer)` reads just one layer."""
        return stack_layers(self.layers, partial(self.bias, "Q"))

    @property
    def b_K(self) -> Tensor:
        """The key biases, [layers, heads, d_head]. `bias("K", layer)` reads just one layer."""
        return stack_layers(self.layers, partial(self.bias, "K"))

    @property
    def b_V(self) -> Tensor:
        """The value biases, [layers, heads, d_value]. `bias("V", layer)` reads just one layer."""
        return stack_layers(self.layers, partial(self.bias, "V"))

    @property
    def b_O(self) -> Tensor:
        """The output biases, [layers, d_model]. `bias("O", layer)` reads just one layer."""
        return stack_layers(self.layers, partial(self.bias, "O"))

    @property
    @cpu_by_default
    def W_E(self) -> Tensor:
        """The embedding, [vocabulary, d_model]."""
        return torch.cat(list(self.source.vocabulary("E")))

    @property
    @cpu_by_default
    def W_U(self) -> Tensor:
        """The unembedding, [d_model, vocabulary]."""
        return torch.cat(list(self.source.vocabulary("U"))).T

    @property
    def qk(self) -> Factored:
        """The QK circuits W_Q W_K^T, factored, [layers, heads, d_model, d_model].

        For two residual states, `query @ qk @ key` is the attention logit without its scale and the biases.
        """
        return self._layered("QK")

    @property
    def ov(self) -> Factored:
        """The OV circuits W_V W_O, factored, [layers, heads, d_model, d_model].

        `x @ ov` is what a head writes when it attends only to the residual state x, without the biases.
        """
        return self._layered("OV")

    @cpu_by_default
    def matrix(self, part: str, layer: int) -> Tensor:
        """Reads one layer of W_Q, W_K, W_V or W_O.

        Args:
            part: Which matrix to read: "Q", "K", "V" or "O".
            layer: The layer's number, from 0. Negative numbers count from the end.

        Returns:
            [heads, d_model, d_head] for "Q" and "K", [heads, d_model, d_value] for "V", and [heads, d_value, d_model]
            for "O".
        """
        return self._view(part, self._check(part, layer)).clone()

    @cpu_by_default
    def bias(self, part: str, layer: int) -> Tensor:
        """Reads one layer of b_Q, b_K, b_V or b_O.

        Args:
            part: Which bias to read: "Q", "K", "V" or "O".
            layer: The layer's number, from 0. Negative numbers count from the end.

        Returns:
            [heads, d_head] for "Q" and "K", [heads, d_value] for "V", and [d_model] for "O". It is zeros if the model
            has no such bias.
        """
        bias = self.source.bias(part, self._check(part, layer))
        return (bias if part == "O" else self._per_head(bias)).clone()

    @classmethod
    def from_tensors(
        cls, W_Q: Tensor, W_K: Tensor, W_V: Tensor, W_O: Tensor, *, W_E: Tensor | None = None, W_U: Tensor | None = None
    ) -> HeadWeights:
        """Makes `HeadWeights` from a copy of your own tensors, for a model that `head_weights` cannot read.

        Args:
            W_Q: The query weights, [layers, heads, d_model, d_head]. Fold any RoPE into them yourself.
            W_K: The key weights, [layers, KV heads, d_model, d_head]. Consecutive query heads share each KV head.
            W_V: The value weights, [layers, KV heads, d_model, d_value].
            W_O: The output weights, [layers, heads, d_value, d_model].
            W_E: The embedding, [vocabulary, d_model]. `eigenvalue_copying_scores` and `singular_tokens` need it.
            W_U: The unembedding, [d_model, vocabulary], for the same two calls.

        Returns:
            The weights, with biases of zero.

        Example:
            >>> W_Q, W_K, W_V = torch.randn(3, 2, 1, 64, 16)
            >>> headscope.HeadWeights.from_tensors(W_Q, W_K, W_V, torch.randn(2, 1, 16, 64)).ov.shape
            torch.Size([2, 1, 64, 64])
        """
        given = {"Q": W_Q, "K": W_K, "V": W_V, "O": W_O, "E": W_E, "U": W_U}
        tensors = {part: check_floats(f"W_{part}", each, 0) for part, each in given.items() if each is not None}
        if W_Q.dim() != 4 or not W_Q.numel():
            raise ValueError(f"W_Q must be [layers, heads, d_model, d_head], not {list(W_Q.shape)}")
        layers, heads, d_model, d_head = W_Q.shape
        kv_heads = W_K.shape[1] if W_K.dim() == 4 and W_K.shape[1] and heads % W_K.shape[1] == 0 else heads
        tokens = W_E.shape[:1] if W_E is not None else W_U.shape[-1:] if W_U is not None else ()
        shared, d_value = [layers, kv_heads, d_model], W_V.shape[3] if W_V.dim() == 4 and W_V.numel() else d_head
        shapes = {"K": [*shared, d_head], "V": [*shared, d_value], "O": [layers, heads, d_value, d_model]}
        for part, shape in {**shapes, "E": [*tokens, d_model], "U": [d_model, *tokens]}.items():
            if part in tensors and list(tensors[part].shape) != shape:
                raise ValueError(f"to fit W_Q, W_{part} must have the shape {shape}, not {list(tensors[part].shape)}")
        rows = {part: each if part in "OE" else each.mT for part, each in tensors.items()}
        copies = {part: each.to(W_Q.device, torch.float32, copy=True) for part, each in rows.items()}
        return cls(layers, heads, d_model, d_head, _Given(copies), d_value=d_value)

    def _check(self, part: str, layer: int) -> int:
        check_choice("part", part, PARTS)
        if not -self.layers <= operator.index(layer) < self.layers:
            raise ValueError(f"unknown layer {layer}: the model has layers 0 to {self.layers - 1}")
        return operator.index(layer) % self.layers

    @cpu_by_default
    def _view(self, part: str, layer: int) -> Tensor:
        """As `matrix`, but it may share memory with the model."""
        rows = self._per_head(self.source.rows(part, layer))
        return rows if part == "O" else rows.mT

    def _per_head(self, tensor: Tensor) -> Tensor:
        return tensor if len(tensor) == self.heads else tensor.repeat_interleave(self.heads // len(tensor), dim=0)

    def _layered(self, circuit: str) -> Factored:
        shape = torch.Size([self.layers, self.heads, self.d_model, self.d_model])
        return LayeredFactored(lambda layer: layer_circuit(self, circuit, layer), shape)


@dataclass(frozen=True)
class _Given:
    tensors: dict[str, Tensor]

    def rows(self, part: str, layer: int) -> Tensor:
        return self.tensors[part][layer]

    def bias(self, part: str, layer: int) -> Tensor:
        rows = self.rows(part, layer)
        return rows.new_zeros(rows.shape[2:] if part == "O" else rows.shape[:2])

    def vocabulary(self, side: str) -> Iterator[Tensor]:
        if side not in self.tensors:
            raise ValueError(f"these weights have no W_{side}; pass it to HeadWeights.from_tensors")
        yield self.tensors[side]


@cpu_by_default
def head_weights(
    model: ModelLike,
    *,
    fold_norm: FoldNorm = False,
    rope_distance: int | None = None,
    device: Device = "cpu",
    revision: str | None = None,
    stack: str | None = None,
) -> HeadWeights:
    """Opens a model's attention weights for analysis, head by head.

    Args:
        model: A loaded model, or its hub name or folder. The checkpoints of the common families are read without
            building the model, and others are loaded.
        fold_norm: With True, the norm before attention is folded into W_Q, W_K, W_V and their biases, and the final
            norm into W_U. "all" also folds in the gains of any norms on q, on k and on attention's output. Post-norm
            models stay as they are.
        rope_distance: Rotates W_Q and b_Q as RoPE does for a query this many positions after its key. By default,
            nothing is rotated.
        device: The device on which the weights are put and the analyses run.
        revision: The branch, tag or commit of a hub model. By default, its main branch.
        stack: Which attention to use in a model that has several stacks: "encoder" (the default), "decoder" or "cross"
            in an encoder-decoder; "text" (the default) or a tower such as "vision" in a model with towers.

    Returns:
        `HeadWeights`, with the matrices as `.W_Q` and so on, and the circuits as `.qk` and `.ov`.

    Example:
        >>> weights = headscope.head_weights(model)
        >>> weights.ov[4, 1].svdvals().shape
        torch.Size([64])
    """
    check_choice("fold_norm", fold_norm, (False, True, "all"))
    if rope_distance is not None and not hasattr(rope_distance, "__index__"):
        raise TypeError(f"rope_distance must be a whole number of positions or None, not {rope_distance!r}")
    layout = open_layout(model, revision, stack)
    reader = WeightReader(layout, fold_norm, rope_distance, check_device(device))
    sizes = layout.layers, layout.heads, layout.d_model, layout.size("Q")
    return HeadWeights(*sizes, reader, layout.name, layout.size("V"))


def circuit_rank(weights: HeadWeights, *circuits: str) -> int:
    """The most directions that each of these circuits can have."""
    return min(weights.d_model, *(weights.d_head if circuit == "QK" else weights.d_value for circuit in circuits))


def check_weights(weights: Any) -> None:
    if not isinstance(weights, HeadWeights):
        raise TypeError(f"expected the result of headscope.head_weights(model), not {type(weights).__name__}")


def chosen_heads(weights: HeadWeights, heads: Iterable[HeadLike] | None) -> list[Head]:
    """The heads given, checked, or all of them."""
    if heads is None:
        return [Head(layer, head) for layer in range(weights.layers) for head in range(weights.heads)]
    return check_heads(heads, weights.layers, weights.heads)


@cpu_by_default
def layer_circuit(weights: HeadWeights, circuit: str, layer: int, heads: list[int] | None = None) -> Factored:
    """The QK or OV circuits of some heads of a layer. They may share memory with the model."""
    reads, writes = (weights.source.rows(part, layer) for part in ("QK" if circuit == "QK" else "VO"))
    return Factored(pick_heads(weights, reads, heads).mT, pick_heads(weights, writes, heads))


def pick_heads(weights: HeadWeights, rows: Tensor, heads: list[int] | None) -> Tensor:
    """What these query heads use of rows [heads or KV heads, ...]."""
    heads = list(range(weights.heads)) if heads is None else heads
    picked = [head * len(rows) // weights.heads for head in heads]
    if picked == list(range(len(rows))):
        return rows
    return torch.stack([rows[index] for index in picked], out=allocate(rows, (len(picked), *rows.shape[1:])))
