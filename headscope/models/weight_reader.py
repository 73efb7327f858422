"""A model's weights as float32, with norms and RoPE folded in if asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headscope.models.weight_layout import Layout, prefixes_of

FoldNorm = bool | Literal["all"]
_VOCABULARY_BLOCK = 8192


@dataclass(frozen=True)
class WeightReader:
    layout: Layout
    fold_norm: FoldNorm
    rope_distance: int | None
    device: torch.device

    def __post_init__(self) -> None:
        family = self.layout.family
        if self.fold_norm == "all" and family.qk_norms and family.centred:
            raise ValueError("this model's norms on q and k add a bias, which cannot be folded; use fold_norm=True")

    def rows(self, part: str, layer: int) -> Tensor:
        """[heads or KV heads, d_head, d_model]. It may share memory with the model."""
        layout = self.layout
        rows = self._float(layout.rows(part, layer))
        if part == "O":
            return self._after_output(rows, layer)
        if self.fold_norm and layout.family.norm:
            rows = self._behind_norm(rows, f"{layout.block(layer)}.{layout.family.norm}")
        return self._after_projection(rows, part, layer)

    def bias(self, part: str, layer: int) -> Tensor:
        """[heads or KV heads, d_head]; for O, [d_model]. Zeros where the model has none."""
        layout = self.layout
        rows, stored = layout.rows(part, layer), layout.bias(part, layer)
        shape = rows.shape[2:] if part == "O" else rows.shape[:2]
        bias = self._float(torch.zeros(shape) if stored is None else stored)
        if part == "O":
            return self._after_output(bias, layer)
        if self.fold_norm and layout.family.norm:
            shift = layout.optional(f"{layout.block(layer)}.{layout.family.norm}.bias")
            bias = bias if shift is None else bias + self._float(rows) @ self._float(shift)
        return self._after_projection(bias[..., None], part, layer)[..., 0]

    def vocabulary(self, side: Literal["E", "U"]) -> Iterator[Tensor]:
        """The embedding or the unembedding, as blocks of [tokens, d_model]."""
        layout, family = self.layout, self.layout.family
        name = layout.prefix + family.embedding if side == "E" else self._unembedding_name()
        layout.check_plain([name])
        for block in layout.tensor(f"{name}.weight").split(_VOCABULARY_BLOCK):
            block = self._float(block)
            if family.embedding_maps:
                to_model, from_model = (f"{layout.prefix}{each}.weight" for each in family.embedding_maps)
                block = block @ self._float(layout.tensor(to_model).T if side == "E" else layout.tensor(from_model))
            if side == "U" and self.fold_norm and family.final_norm:
                block = self._behind_norm(block, layout.prefix + family.final_norm)
            yield block

    def _unembedding_name(self) -> str:
        layout = self.layout
        for name in layout.family.unembedding:
            for module in (prefix + name for prefix in prefixes_of(name, layout.tensors)):
                layout.check_plain([module])
                if f"{module}.weight" in layout.tensors:  # files leave a tied weight out
                    return module
        if not getattr(layout.config, "tie_word_embeddings", False):
            raise ValueError("the model has no unembedding; load it with its language-model head")
        return layout.prefix + layout.family.embedding

    def _float(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32)

    def _gain(self, norm: str) -> Tensor:
        if not getattr(self.layout.config, "layer_norm_elementwise_affine", True):
            return self._float(torch.ones(()))
        return self._float(self.layout.tensor(f"{norm}.weight")) + self.layout.family.gain_offset

    def _behind_norm(self, rows: Tensor, norm: str) -> Tensor:
        """Rows that give on x / scale(x) what these give on norm(x), but for its bias."""
        rows = rows * self._gain(norm)
        return rows.sub_(rows.mean(-1, keepdim=True)) if self.layout.family.centred else rows

    def _after_output(self, rows: Tensor, layer: int) -> Tensor:
        norm = self.layout.family.output_norm
        return rows * self._gain(f"{self.layout.block(layer)}.{norm}") if norm and self.fold_norm == "all" else rows

    def _after_projection(self, rows: Tensor, part: str, layer: int) -> Tensor:
        layout, norms = self.layout, self.layout.family.qk_norms
        if norms and self.fold_norm == "all" and part in "QK":
            gain = self._gain(f"{layout.attention(layer)}.{norms['QK'.index(part)]}")
            rows = rows * gain.view(-1, layout.d_head, 1)
        if part == "Q" and self.rope_distance is not None and _has_rope(layout, layer):
            rows = self._float(_rotation(layout, layer, self.rope_distance)) @ rows
        return rows


def _has_rope(layout: Layout, layer: int) -> bool:
    switches = getattr(layout.config, "no_rope_layers", None)  # despite the name, 1 is a layer with RoPE
    return layout.family.rope is not None and (switches is None or bool(switches[layer]))


def _rotation(layout: Layout, layer: int, distance: int) -> Tensor:
    """R [d_head, d_head], such that (R q) . k is the dot product after RoPE of a query `distance` past its key."""
    frequencies, scaling = _frequencies(layout, layer, distance)
    turns, pair = distance * frequencies.double(), torch.arange(len(frequencies))
    a, b = (pair, pair + len(pair)) if layout.family.rope == "halves" else (2 * pair, 2 * pair + 1)
    rotation = torch.eye(layout.d_head, dtype=torch.float64)
    rotation[a, a] = rotation[b, b] = turns.cos() * scaling**2  # YaRN scales both q and k
    rotation[b, a] = turns.sin() * scaling**2
    rotation[a, b] = -rotation[b, a]
    return rotation


def _frequencies(layout: Layout, layer: int, distance: int) -> tuple[Tensor, float]:
    config, family = layout.config, layout.family
    if family.rope_base:
        base, size = family.rope_base, family.rope_size or layout.d_head
    else:
        by_type = {} if "rope_type" in config.rope_parameters else {"layer_type": config.layer_types[layer]}
        settings = config.rope_parameters[by_type["layer_type"]] if by_type else config.rope_parameters
        if settings["rope_type"] != "default":
            return ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, seq_len=abs(distance) + 1, **by_type)
        share = settings.get("partial_rotary_factor", 1.0) if family.partial_rope else 1.0
        base, size = settings["rope_theta"], int(layout.d_head * share)
    return base ** (-torch.arange(0, size, 2, dtype=torch.float64) / size), 1.0
