"""The launcher for the C++ kernel in csrc/attention."""

import os

import torch
from torch import Tensor

from headscope_kernels.attention.problem import Logits, Measured, Request, allocate, allocate_output
from headscope_kernels.extension import C, buffer

INSTRUCTION_SETS: tuple[str, ...] = tuple(C.instruction_sets())  # those that this processor runs, best first


def attend(
    logits: Logits, v: Tensor | None, request: Request, ablated: Tensor | None = None
) -> tuple[Tensor | None, Measured]:
    q = logits.q
    if not q.is_cpu:
        raise ValueError(f"the 'cpu' backend takes CPU tensors, not {q.device} ones")
    measured = allocate(request, q.shape[:3], logits.k.shape[2], q.device)
    # The kernel writes float32 or bfloat16; torch rounds to float16.
    out = None if v is None else allocate_output(q, v, torch.float32 if q.dtype is torch.float16 else q.dtype)
    normaliser = q.new_empty((*q.shape[:3], 2), dtype=torch.float32) if request.patterns else None
    shared = {
        "q": buffer(q),
        "k": buffer(logits.k),
        "key_ranges": buffer(logits.key_ranges),
        "bias": buffer(logits.bias),
        "sinks": buffer(logits.sinks),
        "scale": logits.scale,
        "softcap": logits.softcap or 0.0,
        "normaliser": buffer(normaliser),
        "isa": os.environ.get("HEADSCOPE_ISA") or INSTRUCTION_SETS[0],
        "threads": torch.get_num_threads(),
    }
    table = measured.table.numpy()
    C.attention_rows(
        **shared,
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
    for asked, pattern in zip(request.patterns, measured.patterns, strict=True):
        C.attention_pattern(
            **shared,
            heads=buffer(asked.heads),
            queries=buffer(asked.queries),
            key_shift=buffer(asked.key_shift),
            weights=buffer(pattern.weights),
            keys=buffer(pattern.keys),
            query_pool=asked.query_pool,
            key_pool=asked.key_pool,
        )
    return out.half() if out is not None and q.dtype is torch.float16 else out, measured
