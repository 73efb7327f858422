"""The direct path from a head's output to the logits: through W_O, any norm after attention, the final norm and W_U.

Each norm's scale is frozen at its value in a real pass, which makes the path linear.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headscope.core.transfers import select, to_device
from headscope.engine.forward import MODEL_LOCK, StopPass
from headscope.engine.projections import editing_heads, output_projections
from headscope.models.structure import Anatomy
from headscope.models.weight_layout import open_layout
from headscope.models.weight_reader import WeightReader


@dataclass
class Written:
    """What one pass wrote. A head adds outputs[layer] @ W_O * scale(layer) to the normalised final stream."""

    outputs: dict[int, Tensor] = field(default_factory=dict)  # [b, t, heads, size]
    inverse_scales: dict[int | None, Tensor] = field(default_factory=dict)  # [b, t]; None: the final norm's

    def scale(self, layer: int) -> Tensor:
        final = self.inverse_scales[None]
        return final * self.inverse_scales[layer].to(final.device) if layer in self.inverse_scales else final


class Readout:
    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy, self._layout = anatomy, open_layout(anatomy.model)
        if self._layout.family.final_norm is None:
            raise ValueError(f"{anatomy.name} normalises its residual stream after each layer, so no path is direct")
        self._reader = WeightReader(self._layout, "all", None, anatomy.device)

    def output_rows(self, layer: int) -> Tensor:
        """W_O [heads, size, d], times the gain of any norm after attention."""
        return self._reader.rows("O", layer)

    def unembedding(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """These tokens' directions [..., d] and the whole vocabulary's mean [d], with the final norm's gain."""
        rows = torch.zeros(*tokens.shape, self._layout.d_model, dtype=torch.float32, device=self._anatomy.device)
        total, size = rows.new_zeros(rows.shape[-1]), 0
        for block in self._reader.vocabulary("U"):
            inside = torch.where((tokens >= size) & (tokens < size + len(block)))
            rows[tuple(to_device(index, rows.device) for index in inside)] = select(block, [tokens[inside] - size])
            total, size = total + block.sum(0), size + len(block)
        return rows, total / size

    @contextmanager
    def recording(self) -> Iterator[Written]:
        """Records one forward pass, and ends it at the final norm."""
        anatomy, layout, written = self._anatomy, self._layout, Written()

        def keep_scale(layer: int | None, norm: nn.Module, args: tuple[Any, ...]) -> None:
            x = args[0].float()
            x = x - x.mean(-1, keepdim=True) if layout.family.centred else x
            epsilon = getattr(norm, "eps", None) or norm.variance_epsilon
            written.inverse_scales[layer] = (x.square().mean(-1) + epsilon).rsqrt()
            if layer is None:
                raise StopPass

        norms: dict[int | None, str] = {None: f"{layout.prefix}{layout.family.final_norm}"}
        if layout.family.output_norm:
            norms |= {layer: f"{layout.block(layer)}.{layout.family.output_norm}" for layer in range(anatomy.layers)}
        with MODEL_LOCK, ExitStack() as stack:
            stack.enter_context(editing_heads(output_projections(anatomy), anatomy, written.outputs.__setitem__))
            for layer, name in norms.items():
                norm = anatomy.model.get_submodule(name)
                stack.enter_context(norm.register_forward_pre_hook(partial(keep_scale, layer)))
            yield written
