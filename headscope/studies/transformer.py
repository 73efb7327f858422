"""The one small transformer that the studies train: causal, pre-norm, with an untied output."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headscope_kernels.linear import linear

ROPE_THETA = 10_000.0


@dataclass(frozen=True)
class Shape:
    inputs: int  # the size of the vocabulary, or with `continuous` of an input vector
    outputs: int
    length: int
    layers: int
    heads: int
    width: int
    mlp: bool = True  # without MLPs there is no final norm either
    rope: bool = False  # else positions are learned
    continuous: bool = False
    dropout: float = 0.0  # on what each attention block and MLP adds to the residual stream

    def __post_init__(self) -> None:
        multiple = self.heads * (2 if self.rope else 1)
        if self.width % multiple:
            raise ValueError(f"with {self.heads} head(s) the width must be a multiple of {multiple}, not {self.width}")


def rope_turns(length: int, head_width: int) -> Tensor:
    """Complex [length, head_width / 2]: the turn that each position gives each adjacent pair of q's and k's columns."""
    angles = torch.outer(torch.arange(length), ROPE_THETA ** (-torch.arange(0, head_width, 2) / head_width))
    return torch.polar(torch.ones_like(angles), angles)


def rotate(vectors: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(vectors.contiguous().unflatten(-1, (-1, 2))) * turns).flatten(-2)


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.query, self.key, self.value, self.output = (Linear(shape.width, shape.width, bias=False) for _ in range(4))
        self.turns: Tensor | None
        turns = rope_turns(shape.length, shape.width // shape.heads)[:, None] if shape.rope else None
        self.register_buffer("turns", turns, persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        q, k, v = (part(states).unflatten(-1, (self.heads, -1)) for part in (self.query, self.key, self.value))
        if self.turns is not None:
            q, k = (rotate(vectors, self.turns[: states.shape[1]]) for vectors in (q, k))
        mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(shape)
        self.dropout = nn.Dropout(shape.dropout)
        self.mlp = (
            nn.Sequential(nn.LayerNorm(width), Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width))
            if shape.mlp
            else None
        )

    def forward(self, states: Tensor) -> Tensor:
        states = states + self.dropout(self.attention(self.norm(states)))
        return states if self.mlp is None else states + self.dropout(self.mlp(states))


class Transformer(nn.Module):
    """Token ids [B, T], or vectors [B, T, inputs], to [B, T, outputs]. `headscope.score_heads` works on it as it is."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = (Linear if shape.continuous else nn.Embedding)(shape.inputs, shape.width)
        self.positions = None if shape.rope else nn.Parameter(0.02 * torch.randn(shape.length, shape.width))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width) if shape.mlp else nn.Identity()
        self.unembedding = Linear(shape.width, shape.outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1] > self.shape.length:
            raise ValueError(f"the model takes at most {self.shape.length} positions, not {inputs.shape[1]}")
        states = self.embedding(inputs)
        if self.positions is not None:
            states = states + self.positions[: inputs.shape[1]]
        for block in self.blocks:
            states = block(states)
        return self.unembedding(self.norm(states))
