"""How well each layer's residual stream tells tasks apart (Han et al., arXiv 2412.12276)."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from headscope.batches.types import BatchLike, TokenChoice
from headscope.concepts.neighbours import Decodability, knn_decodability
from headscope.concepts.states import Probe
from headscope.core.devices import cpu_by_default
from headscope.core.layers import Layers, check_layers
from headscope.core.result import frame
from headscope.core.types import Labels, ProcessorLike, TokenizerLike
from headscope.engine.provenance import provenance
from headscope.models.anatomy import block_anatomy
from headscope.models.loading import ModelLike

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class LayerDecodability(Decodability):
    """How well each layer's residual stream tells the prompts' labels apart. `layer_decodability` returns it.

    Attributes:
        overall: The share of the states that are classified correctly, [layers].
        per_label: The same share among each label's states, each [layers].
        chance: The share of the states that have the commonest label, which is what guessing would reach.
        info: The model, settings and versions that produced the numbers.
        layers: The numbers of the layers, in the order of those tensors.
        stderr: The standard error of `overall`, [layers], which estimates its spread between fresh samples of prompts.
            It is None in a result that was saved without it.
    """

    layers: list[int]

    @property
    def best_layer(self) -> int:
        """The layer with the highest `overall` share. If several are equal, the first of them."""
        return self.layers[int(self.overall.argmax())]

    def to_frame(self) -> pandas.DataFrame:
        """Returns a pandas table with one row for each layer, a column "overall", and a column for each label."""
        return frame({"layer": self.layers}, [("overall", self.overall), *self.per_label.items()])

    def title(self) -> str:
        """Returns one line that names the best layer, and compares it with chance."""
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
    batch: BatchLike,
    labels: Labels,
    *,
    layers: Layers = None,
    at: TokenChoice = -1,
    neighbours: int = 10,
    blocks: Iterable[nn.Module] | None = None,
    stack: str | None = None,
    tokenizer: TokenizerLike | None = None,
    processor: ProcessorLike | None = None,
    progress: bool = True,
) -> LayerDecodability:
    """Measures how well each layer's residual stream tells the prompts' labels apart (Han et al., arXiv 2412.12276).

    Each state is classified by a vote of its nearest neighbours, and the score is the share that is correct. With one
    label for each prompt, the states of one prompt do not vote for each other.

    Args:
        model: A loaded model, or the hub name or folder to load one from.
        batch: The prompts: token ids [B, T] or [T], one or more strings or chats, images, sounds, a mapping such as a
            tokenizer returns, or an iterable of these.
        labels: One label for each prompt, such as the name of its task. Where `at` reads several tokens of a prompt,
            there may be one label for each state instead.
        layers: The layers to read, as a number, a slice or a list; by default all. Layer l is the output of block l,
            before any final norm.
        at: The tokens whose states are read; by default each prompt's last. Pass an index, a list of indices or a
            slice, which count each row's tokens without padding; integers [B, 1], one index for each row; a boolean
            mask [B, T]; or text, as a string, a `Passage` or a list with one for each row.
        neighbours: How many of the nearest states vote on each state's label. Each label needs many more prompts than
            this.
        blocks: For a module of your own, its layers in order. By default, its largest `nn.ModuleList`.
        stack: Which stack to use in a model that has several: "encoder" (the default) or "decoder" in an
            encoder-decoder; "text" (the default) or a tower such as "vision" in a model with towers.
        tokenizer: The tokenizer for text, or its hub name or folder. By default, the one saved with the model.
        processor: The processor for images and audio, or its hub name or folder. By default, the model's own.
        progress: Whether to show a progress bar once the work has taken 2 seconds.

    Returns:
        `LayerDecodability`, with the scores as `.overall` [layers] and `.per_label`, and the `.best_layer`.

    Example:
        >>> prompts = ["Spain: Madrid, Italy:", "Peru: Lima, Japan:", "Spain: Spanish, Italy:", "Peru: Spanish, Japan:"]
        >>> labels = ["capital", "capital", "language", "language"]
        >>> headscope.layer_decodability(model, prompts, labels, neighbours=1).overall.shape
        torch.Size([6])
    """
    anatomy = block_anatomy(model, blocks, stack)
    chosen, probe = check_layers(layers, anatomy.layers), Probe(anatomy, batch, at, tokenizer, processor)
    found = decoder_for(probe, labels, neighbours)(probe.states(chosen, progress))
    info = provenance(probe.runner) | {"states": probe.count, "neighbours": neighbours}
    return LayerDecodability(found.overall, found.per_label, found.chance, info, chosen, stderr=found.stderr)
