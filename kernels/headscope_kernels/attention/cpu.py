"""The launcher for the C++ kernel in csrc/attention."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from headscope_kernels.attention.problem import (
    Logits,
    Measured,
    Pattern,
    PatternRequest,
    Request,
    allocate,
    allocate_output,
)
from headscope_kernels.extension import C, buffer, instruction_set


def attend(
    logits: Logits, v: Tensor | None, request: Request, ablated: Tensor | None = None
) -> tuple[Tensor | None, Measured]:
    q = logits.q
    if not q.is_cpu:
        raise ValueError(f"the 'cpu' backend takes CPU tensors, not {q.device} ones")
    measured = allocate(request, q.shape[:3], logits.k.shape[2], q.device)
    # The kernel writes float32 or bfloat16; torch rounds to float16.
    out = None if v is None else allocate_output(q, v, torch.float32 if q.dtype is torch.float16 else q.dtype)
    patterns = list(zip(request.patterns, measured.patterns, strict=True))
    tops, pooled = ([pair for pair in patterns if bool(pair[0].top) == is_top] for is_top in (True, False))
    if len(tops) > 1:
        raise ValueError("the 'cpu' backend takes one request for top keys at a time")
    normaliser = q.new_empty((*q.shape[:3], 2), dtype=torch.float32) if pooled else None
    shared = {
        "q": buffer(q),
        "k": buffer(logits.k),
        "key_ranges": buffer(logits.key_ranges),
        "bias": buffer(logits.bias),
        "sinks": buffer(logits.sinks),
        "scale": logits.scale,
        "softcap": logits.softcap or 0.0,
        "normaliser": buffer(normaliser),
        "isa": instruction_set(),
        "threads": torch.get_num_threads(),
    }
    table = measured.table.numpy()
    with _top_keys(*tops[0], q.shape) if tops else nullcontext({}) as top:
        C.attention_rows(
            **shared,
            **top,
            **{name: table[part] for name, part in measured.layout.items()},
            v=buffer(v),
            out=buffer(out),
            ablated=buffer(ablated),
            targets=buffer(request.targets),
            spans=buffer(request.spans),
            tokens=buffer(request.tokens),
            argmax=buffer(measured.argmax),
            first_query=request.first_query,
            exclude_first=request.exclude_first,
        )
    for asked, pattern in pooled:
        C.attention_pattern(
            **shared,
            heads=buffer(asked.heads),
            queries=buffer(asked.queries),
            key_shift=buffer(asked.key_shift),
            weights=buffer(pattern.weights),
            query_pool=asked.query_pool,
            key_pool=asked.key_pool,
        )
    return out.half() if out is not None and q.dtype is torch.float16 else out, measured


@contextmanager
def _top_keys(asked: PatternRequest, pattern: Pattern, shape: torch.Size) -> Iterator[dict[str, Any]]:
    """The kernel's arguments. It finds top keys in its main pass, so it needs the place of each head and row."""
    assert pattern.keys is not None
    head_places, heads = _places(asked.heads[None], shape[1])
    line_places, lines = _places(asked.queries, shape[2])
    arrays = {"heads": head_places[0], "lines": line_places, "weights": pattern.weights, "keys": pattern.keys}
    yield {f"top_{name}": buffer(array) for name, array in arrays.items()}
    if (heads != torch.arange(heads.shape[1], device="cpu")).any() or (
        lines != torch.arange(lines.shape[1], device="cpu")
    ).any():
        for found in (pattern.weights, pattern.keys):  # something was asked for twice
            found.copy_(found[:, heads[0]].take_along_dim(lines[:, None, :, None], 2))


def _places(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Where each of 0 to count - 1 stands in `chosen` [B, Q], or -1; and that place for each entry of `chosen`."""
    slots, own = chosen.long() + 1, torch.arange(chosen.shape[1], device="cpu").expand_as(chosen)
    places = own.new_full((len(chosen), count + 1), -1).scatter_reduce_(1, slots, own, "amax")
    return places[:, 1:].int(), places.gather(1, slots).where(chosen >= 0, own)
