"""Where a model keeps its attention weights, as data, and those weights cut into heads.

Every matrix is given as rows, [heads, size, d_model]: each row is a direction of the residual stream that the head
reads (Q, K, V) or writes (O). K and V have one entry per KV head.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headscope.core.caching import cached
from headscope.core.transfers import select
from headscope.models.checkpoint import Tensors
from headscope.models.families import Fusion
from headscope.models.rope import Rope

PARTS = ("Q", "K", "V", "O")
UNQUANTISED = "use the unquantised model"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class LinearAt(NamedTuple):
    name: str
    outputs: int
    inputs: int
    transposed: bool = False  # its weight is [inputs, outputs], as in Conv1D


class NormAt(NamedTuple):
    name: str
    width: int  # of the vectors that it normalises; its input may hold one for each head
    centred: bool  # LayerNorm; else RMSNorm
    weight: str | None = "weight"  # the name of its parameter, if it has one
    offset: float = 0.0  # its gain is this plus its weight


class Link(NamedTuple):
    """Some outputs of a module, times a constant. They are the next link's input, or [heads, size] of attention's."""

    module: LinearAt | NormAt
    columns: Tensor  # on the CPU
    factor: float = 1.0


class Part(NamedTuple):
    """A layer's q, k or v. Each path starts with a linear layer, and gives some dimensions of every head."""

    norm: NormAt | None  # between the residual stream and the paths
    paths: tuple[tuple[Link, ...], ...]

    @property
    def heads(self) -> int:
        return self.paths[0][-1].columns.shape[0]

    @property
    def size(self) -> int:
        return sum(path[-1].columns.shape[1] for path in self.paths)


class Layer(NamedTuple):
    parts: dict[str, Part]  # "Q", "K" and "V"
    output: LinearAt
    output_norm: NormAt | None = None  # between that and the residual stream
    rope: Rope | None = None

    @property
    def heads(self) -> int:
        return self.parts["Q"].heads

    def links(self) -> Iterator[Link]:
        return (link for part in self.parts.values() for path in part.paths for link in path)

    def linears(self) -> list[str]:
        return [*(link.module.name for link in self.links() if isinstance(link.module, LinearAt)), self.output.name]


class Ends(NamedTuple):
    """The modules before and after the blocks. A map is a linear layer between a table's width and the model's."""

    embedding: str | None = None
    embedding_maps: tuple[LinearAt, ...] = ()
    final_norm: NormAt | None = None  # None too where more than linear layers follow it
    unembedding_maps: tuple[LinearAt, ...] = ()
    unembedding: str | None = None


@dataclass(frozen=True)
class Layout:
    name: str  # the hub name or folder, if known
    config: Any
    tensors: Tensors
    layers: int
    attention: dict[int, Layer]  # the layers that have it
    ends: Ends

    @cached
    def heads(self) -> int:
        return max(layer.heads for layer in self.attention.values())

    @property
    def d_model(self) -> int:
        return next(iter(self.attention.values())).output.outputs

    def size(self, part: str) -> int:
        """The largest of any layer."""
        return self._sizes["V" if part == "O" else part]

    @cached
    def _sizes(self) -> dict[str, int]:
        return {part: max(layer.parts[part].size for layer in self.attention.values()) for part in "QKV"}

    def tensor(self, name: str) -> Tensor:
        """In its stored dtype."""
        if name not in self.tensors:
            raise ValueError(f"the model lacks {name}, which every {self.config.model_type} model has")
        tensor = self.tensors[name]()
        if type(tensor) is not Tensor or tensor.dtype not in _FLOATS:
            raise ValueError(f"{name} is quantised or sharded ({type(tensor).__name__}, {tensor.dtype}); {UNQUANTISED}")
        if tensor.is_meta:
            raise ValueError(f"{name} is offloaded or was never loaded; pass the model's name or folder instead")
        return tensor

    def check_plain(self, modules: Iterable[str]) -> None:
        """Each is a weight, and perhaps a bias or Gemma's embedding scale. Anything more would change the weight."""
        inside = tuple({f"{module}." for module in modules})
        plain = {prefix + kind for prefix in inside for kind in ("weight", "bias", "embed_scale")}
        for name in self.tensors:
            if name.startswith(inside) and name not in plain:
                raise ValueError(
                    f"{name} is not part of a plain linear layer; merge adapters first (merge_and_unload), "
                    f"and {UNQUANTISED}"
                )

    def weight(self, linear: LinearAt) -> Tensor:
        """[outputs, inputs], a view of the stored one."""
        stored = self.tensor(f"{linear.name}.weight")
        weight = stored.T if linear.transposed and stored.dim() == 2 else stored
        if weight.shape != (linear.outputs, linear.inputs):
            raise ValueError(
                f"{linear.name}.weight has shape {list(stored.shape)}, which does not fit the config's "
                f"{linear.inputs} inputs and {linear.outputs} outputs"
            )
        return weight

    def bias(self, module: LinearAt | NormAt) -> Tensor | None:
        return self.tensor(name) if (name := f"{module.name}.bias") in self.tensors else None

    def gain(self, norm: NormAt) -> Tensor:
        """[width], in float32."""
        if norm.weight is None:
            return torch.ones(norm.width, dtype=torch.float32)
        return self.tensor(f"{norm.name}.{norm.weight}").float() + norm.offset

    def output_rows(self, layer: int) -> Tensor:
        own = self.attention[layer]
        return self.weight(own.output).T.unflatten(0, (own.heads, -1))


def take(rows: Tensor, index: Tensor) -> Tensor:
    """rows[index], as a view where the index counts upwards in ones."""
    flat = index.numpy().ravel()
    if (flat[1:] - flat[:-1] == 1).all():
        return rows.narrow(0, int(flat[0]), len(flat)).view(*index.shape, *rows.shape[1:])
    return select(rows, [index])


def fuse(fusion: Fusion, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The inverse of cutting a fused projection: [all heads, d_head, ...] in its stored order."""
    if fusion == "stacked":
        return torch.cat([q, k, v])
    return torch.cat([part.unflatten(0, (len(k), -1)) for part in (q, k, v)], dim=1).flatten(0, 1)


def ungrouped_settings(heads: int) -> dict[str, object]:
    """What attention modules record about shared KV heads, for a layer that shares none."""
    return {"num_key_value_groups": 1, "num_key_value_heads": heads, "num_kv_heads": heads, "multi_query": False}
