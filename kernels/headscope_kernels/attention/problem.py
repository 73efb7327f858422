"""What every attention backend takes and fills in.

B sequences, H query heads, G key-value heads, T queries, S keys. All tensors share one device and may be strided
or broadcast. Positions are int32.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_HEAD_SIZE = 256
MAX_LENGTH = 2**24  # positions are exact in float32
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Logits:
    """logit[i, j] = softcap(scale * q[i] . k[j]) + bias[i, j], for the keys j in row i's range."""

    q: Tensor  # [B, H, T, D]
    k: Tensor  # [B, G, S, D]
    key_ranges: Tensor  # [B, T, 2]: a row's first key and one past its last, within [0, S]; empty for padding
    scale: float
    softcap: float | None = None
    bias: Tensor | None = None  # [B, H, T, S]
    sinks: Tensor | None = None  # [H] float32: one more logit, in the denominator only


@dataclass(frozen=True)
class PatternRequest:
    """The weights of chosen rows: summed over blocks of query_pool x key_pool, or each row's `top` largest."""

    heads: Tensor  # [N]
    queries: Tensor  # [B, Q]: positions, -1 for none
    key_shift: Tensor  # [B], each below key_pool: key j falls in column (j + key_shift) // key_pool
    query_pool: int = 1
    key_pool: int = 1
    top: int | None = None


@dataclass(frozen=True)
class Request:
    """What to measure. What is not asked for is not computed."""

    targets: Tensor | None = None  # [N, B, T]: one key per row; out of the row's range it has weight 0
    spans: Tensor | None = None  # [N, B, T, 2]: first key and one past the last
    tokens: Tensor | None = None  # [B, T], each 0 to MAX_LENGTH: asks for match_mass
    entropy: bool = False
    distance: bool = False
    max_weight: bool = False
    argmax: bool = False
    exclude_first: bool = False  # measure rows in the softmax without key 0; output and patterns keep that key
    patterns: tuple[PatternRequest, ...] = ()


@dataclass(frozen=True)
class Pattern:
    weights: Tensor  # [B, N, ceil(Q / query_pool), columns for any shift], or [B, N, Q, top], largest first
    keys: Tensor | None  # [B, N, Q, top]; -1 where the weight is 0


@dataclass(frozen=True)
class Measured:
    """Float32 statistics of each row; 0 (argmax: -1) in a row with no key."""

    target_mass: Tensor | None  # [N, B, H, T]
    span_mass: Tensor | None  # [N, B, H, T]
    match_mass: Tensor | None  # [2, B, H, T]: on the keys j < i with the query's token, and on the keys j + 1
    entropy: Tensor | None  # [B, H, T], as are the next three
    distance: Tensor | None
    max_weight: Tensor | None
    argmax: Tensor | None  # the first key of the largest weight
    patterns: tuple[Pattern, ...]


def allocate(request: Request, rows: torch.Size, keys: int, device: torch.device) -> Measured:
    """Room for the answers about rows [B, H, T]. Patterns start empty; the statistics start undefined."""

    def statistic(wanted: bool, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return torch.empty(rows, dtype=dtype, device=device) if wanted else None

    def stack(count: int) -> Tensor | None:
        return torch.empty((count, *rows), dtype=torch.float32, device=device) if count else None

    def pattern(asked: PatternRequest) -> Pattern:
        lines = -(-asked.queries.shape[1] // asked.query_pool)
        shape = (rows[0], len(asked.heads), lines, asked.top or (keys + 2 * asked.key_pool - 2) // asked.key_pool)
        top_keys = torch.full(shape, -1, dtype=torch.int32, device=device) if asked.top else None
        return Pattern(torch.zeros(shape, dtype=torch.float32, device=device), top_keys)

    return Measured(
        target_mass=stack(0 if request.targets is None else request.targets.shape[0]),
        span_mass=stack(0 if request.spans is None else request.spans.shape[0]),
        match_mass=stack(0 if request.tokens is None else 2),
        entropy=statistic(request.entropy),
        distance=statistic(request.distance),
        max_weight=statistic(request.max_weight),
        argmax=statistic(request.argmax, torch.int32),
        patterns=tuple(pattern(asked) for asked in request.patterns),
    )


def allocate_output(q: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, H, T, Dv], laid out as [B, T, H, Dv] so that a model joins the heads without a copy."""
    batch, heads, length, _ = q.shape
    return q.new_empty((batch, length, heads, v.shape[3]), dtype=dtype).transpose(1, 2)


def check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() != 4 or not tensor.numel():
            raise ValueError(
                f"{name} must be [batch, heads, length, head size] and not empty, not {list(tensor.shape)}"
            )
        if tensor.shape[3] > MAX_HEAD_SIZE:
            raise ValueError(f"{name} has head size {tensor.shape[3]}; the limit is {MAX_HEAD_SIZE}")
        if tensor.shape[2] > MAX_LENGTH:
            raise ValueError(f"{name} has length {tensor.shape[2]:,}; the limit is {MAX_LENGTH:,}")
    if not (q.dtype == k.dtype == v.dtype and q.dtype in DTYPES):
        raise TypeError(
            f"q, k and v need one dtype of float32, float16 and bfloat16, not {q.dtype}, {k.dtype}, {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not {q.device}, {k.device}, {v.device}")
    if k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not have the shapes "
            "[B, H, T, D], [B, G, S, D] and [B, G, S, Dv]"
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"the {q.shape[1]} query heads are not a multiple of the {k.shape[1]} key-value heads")
