"""Matrices that are kept as a product of two thin ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from headscope.core.arguments import check_fits
from headscope.core.devices import cpu_by_default
from headscope.core.files import PathLike
from headscope.core.heads import check_heads
from headscope.core.result import Result
from headscope.weights.checks import check_alike, check_floats
from headscope.weights.linalg import SVD, as_batch, empty_svd, fill_svd, spectrum_frame
from headscope_kernels.linalg import load_backend, without_autocast
from headscope_kernels.linalg.memory import allocate

if TYPE_CHECKING:
    import pandas


class Factored(Result):
    """A batch of matrices, each kept as the product `left @ right` of two thin ones.

    Only `dense` forms the product. Indexing picks matrices from the batch. `HeadWeights.qk` and `HeadWeights.ov` are of
    this class, and also take a head such as "5.1" or a list of heads as the index.

    Args:
        left: The left factors, [..., m, k].
        right: The right factors, [..., k, n].

    Example:
        >>> product = headscope.Factored(torch.randn(12, 768, 64), torch.randn(12, 64, 768))
        >>> product[0].svd(rank=5).U.shape
        torch.Size([768, 5])
    """

    def __init__(self, left: Tensor, right: Tensor) -> None:
        left, right = check_alike(check_floats("left", left, 2), check_floats("right", right, 2))
        if left.shape[:-2] != right.shape[:-2] or left.shape[-1] != right.shape[-2]:
            raise ValueError(f"factors are [..., m, k] and [..., k, n], not {list(left.shape)} and {list(right.shape)}")
        self._left, self._right = left, right

    @property
    def left(self) -> Tensor:
        """The left factors, [..., m, k]."""
        return self._left

    @property
    def right(self) -> Tensor:
        """The right factors, [..., k, n]."""
        return self._right

    @property
    def shape(self) -> torch.Size:
        """The shape of the product, [..., m, n]."""
        return self.left.shape[:-1] + self.right.shape[-1:]

    @property
    def T(self) -> Factored:
        """The transposed matrices, [..., n, m], still factored."""
        return Factored(self.right.mT, self.left.mT)

    @property
    def info(self) -> dict[str, Any]:
        """A dict with the product's "shape"."""
        return {"shape": list(self.shape)}

    def to_frame(self) -> pandas.DataFrame:
        """Returns a pandas table with one row for each matrix and direction, and the column "singular_value"."""
        return spectrum_frame(self.svdvals())

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Factored:
        if _lists_heads(index):
            raise TypeError("only a whole circuit, such as w.ov, takes a list of heads")
        index = (*(index if isinstance(index, tuple) else (index,)), slice(None), slice(None))
        if not any(each is ... for each in index):
            index = (*index[:-2], ..., *index[-2:])
        return Factored(self.left[index], self.right[index])

    def __repr__(self) -> str:
        return f"Factored({list(self.shape)})"

    @without_autocast()
    def dense(self) -> Tensor:
        """Multiplies the factors, and returns the whole matrices, [..., m, n]."""
        check_fits(f"a dense {list(self.shape)}", 4 * self.shape.numel(), "pick heads first, as in w.ov[5, 1].dense()")
        return self._map(lambda part: part.left @ part.right)

    def svd(self, rank: int | None = None, *, backend: str | None = None) -> SVD:
        """Computes the thin SVD of each matrix without forming the product.

        Args:
            rank: The number of top singular values and vectors to keep; by default all min(m, k, n).
            backend: The kernels to use: "cpu" (C++), "hybrid" (a GPU together with C++) or "reference" (plain PyTorch).
                By default, those that suit the tensors' device.

        Returns:
            The named tuple (U, S, Vh), of the shapes [..., m, rank], [..., rank] and [..., rank, n].
        """
        result = None
        for place, part in self._parts():
            result = result or empty_svd(part.left, self.shape, _full_rank(part), rank)
            fill_svd(part.left, part.right, [each[place] for each in result], backend)
        return cast(SVD, result)

    def svdvals(self, *, backend: str | None = None) -> Tensor:
        """Returns each matrix's singular values, [..., min(m, k, n)], largest first.

        Args:
            backend: The kernels to use: "cpu" (C++), "hybrid" (a GPU together with C++) or "reference" (plain PyTorch).
                By default, those that suit the tensors' device.
        """

        def values(part: Factored) -> Tensor:
            result = part.left.new_empty((*part.shape[:-2], _full_rank(part)))
            fill_svd(part.left, part.right, [result], backend)
            return result

        return self._map(values)

    @without_autocast()
    def norm(self) -> Tensor:
        """Returns each matrix's Frobenius norm, [...]."""
        return self._map(lambda part: torch.linalg.matrix_norm(r_factor(part.left) @ part.right))

    def _parts(self) -> Iterator[tuple[Any, Factored]]:
        """The pieces that are in memory at one time, each after its index."""
        yield ..., self

    def _map(self, function: Callable[[Factored], Tensor]) -> Tensor:
        return function(self)


class LayeredFactored(Factored):
    """[layers, heads, d, d], of which one layer at a time is read. `layer` may give views of a model's weights."""

    def __init__(self, layer: Callable[[int], Factored], shape: torch.Size) -> None:
        self._layer, self._shape = layer, shape

    @property
    def left(self) -> Tensor:
        return self._map(lambda part: part.left)

    @property
    def right(self) -> Tensor:
        return self._map(lambda part: part.right)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def T(self) -> Factored:
        return LayeredFactored(lambda layer: self._layer(layer).T, self._shape)

    def save(self, path: PathLike) -> None:
        Factored(self.left, self.right).save(path)

    @cpu_by_default
    def __getitem__(self, index: Any) -> Factored:
        # The index is applied to the heads' numbers, which tells what to read.
        layers, heads = self._shape[:2]
        if isinstance(index, str):
            index = check_heads([index], layers, heads)[0]
        elif _lists_heads(index):
            index = tuple(torch.tensor([check_heads([head], layers, heads)[0] for head in index]).T)
        chosen = torch.arange(layers * heads).view(layers, heads)[index]
        if chosen.dim() == 2 and chosen.numel() and (chosen // heads == chosen[:, :1] // heads).all():
            rows = chosen.tolist()
            return LayeredFactored(lambda row: self._pick(torch.tensor(rows[row])), chosen.shape + self._shape[2:])
        return self._pick(chosen)

    def _pick(self, chosen: Tensor) -> Factored:
        places = defaultdict(list)  # by layer: where in the result each of its chosen heads goes
        for place, number in enumerate(chosen.flatten().tolist()):
            layer, head = divmod(number, self._shape[1])
            places[layer].append((place, head))
        factors: list[Tensor] = []
        for layer in places or [0]:
            part = self._layer(layer)
            factors = factors or [allocate(x, (chosen.numel(), *x.shape[1:])) for x in (part.left, part.right)]
            for place, head in places.get(layer, ()):
                factors[0][place], factors[1][place] = part.left[head], part.right[head]
        return Factored(*(factor.view(chosen.shape + factor.shape[1:]) for factor in factors))

    def _parts(self) -> Iterator[tuple[Any, Factored]]:
        return enumerate(map(self._layer, range(len(self))))

    def _map(self, function: Callable[[Factored], Tensor]) -> Tensor:
        return stack_layers(len(self), lambda layer: function(self._layer(layer)))


def stack_layers(layers: int, function: Callable[[int], Tensor]) -> Tensor:
    """A copy of the function's results for all layers, without holding them twice."""
    first = function(0)
    check_fits(f"all {layers} layers", layers * first.nbytes, "take one layer at a time", first.device)
    stack = allocate(first, (layers, *first.shape))
    for layer in range(layers):
        stack[layer] = function(layer) if layer else first
    return stack


def _lists_heads(index: Any) -> bool:
    return isinstance(index, list) and any(isinstance(each, str | tuple | list) for each in index)


def _full_rank(product: Factored) -> int:
    return min(*product.left.shape[-2:], product.right.shape[-1])


def r_factor(matrices: Tensor) -> Tensor:
    """For A [..., m, k], a small R with |A X| = |R X| for every X."""
    r = load_backend(matrices.device).r_factor(as_batch(matrices))
    return r.reshape(matrices.shape[:-2] + r.shape[1:])
