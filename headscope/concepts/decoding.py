"""How well each layer's residual stream tells tasks apart (Han et al., arXiv 2412.12276)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from headscope.concepts.neighbours import Decodability, knn_decodability
from headscope.concepts.states import Probe
from headscope.core.devices import cpu_by_default
from headscope.core.layers import Layers, check_layers
from headscope.core.result import frame
from headscope.engine.provenance import provenance
from headscope.models.anatomy import block_anatomy
from headscope.models.loading import ModelLike

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class LayerDecodability(Decodability):
    """`overall` and each of `per_label` are [layers], in the order of `layers`."""

    layers: list[int]

    @property
    def best_layer(self) -> int:
        """Of equals, the first."""
        return self.layers[int(self.overall.argmax())]

    def to_frame(self) -> "pandas.DataFrame":
        """One row per layer; a column "overall", and one per label."""
        return frame({"layer": self.layers}, [("overall", self.overall), *self.per_label.items()])

    def title(self) -> str:
        best = f"{self.overall.max():.3f} at layer {self.best_layer}"
        return f"{self.info['model']}: decodability {best}, against {self.chance:.3f} by chance"

    def __repr__(self) -> str:
        return f"{self.title()}\n{self.to_frame().to_string(float_format='{:.3f}'.format)}"


def decoder_for(probe: Probe, labels: Any, neighbours: int) -> Callable[[Tensor], Decodability]:
    """`knn_decodability` for the probe's states. What it would refuse after all the passes is refused now."""
    names, prompts = probe.check_labels(labels)
    decode = partial(knn_decodability, labels=names, neighbours=neighbours, groups=prompts)
    decode(torch.zeros(0, len(names), 1))
    return decode


@cpu_by_default
def layer_decodability(
    model: ModelLike,
    batch: Any,
    labels: Any,
    *,
    layers: Layers = None,
    at: Any = -1,
    neighbours: int = 10,
    blocks: Iterable[nn.Module] | None = None,
    stack: str | None = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> LayerDecodability:
    """For each layer, the share of prompts whose nearest neighbours in the residual stream vote for their label.

    `labels` has one string or number for each prompt. The other arguments are those of `residual_states` and of
    `knn_decodability`.
    """
    anatomy = block_anatomy(model, blocks, stack)
    chosen, probe = check_layers(layers, anatomy.layers), Probe(anatomy, batch, at, tokenizer)
    found = decoder_for(probe, labels, neighbours)(probe.states(chosen, progress))
    info = provenance(probe.runner) | {"states": probe.count, "neighbours": neighbours}
    return LayerDecodability(found.overall, found.per_label, found.chance, info, chosen)
