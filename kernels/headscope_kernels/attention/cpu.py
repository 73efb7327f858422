"""The launcher for the C++ kernel in csrc/attention."""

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
    shared = logit_arguments(logits)
    shared["first_query"], shared["exclude_first"] = request.first_query, request.exclude_first
    patterns = list(map(_pattern_arguments, request.patterns, measured.patterns))
    arguments = shared | patterns[0] if patterns else shared
    table = measured.table.numpy()
    for name, part in measured.layout.items():
        if type(part) is slice:
            arguments[name], arguments[name + "_mass"] = buffer(getattr(request, name)), table[part]
        else:
            arguments[name] = table[part]
    rest = {"v": v, "out": out, "ablated": ablated, "argmax": measured.argmax, "normaliser": measured.normaliser}
    C.attention_rows(**arguments, **buffers(rest))
    for pattern in patterns[1:]:  # a pass makes one
        C.attention_rows(**shared, **pattern)
    return out.half() if out is not None and q.dtype is torch.float16 else out, measured


def logit_arguments(logits: Logits) -> dict[str, Any]:
    """What every entry point of the kernel takes."""
    blocked_rows, blocked_keys = logits.blocked or (None, None)
    return {
        "q": buffer(logits.q),
        "k": buffer(logits.k),
        "key_ranges": buffer(logits.key_ranges),
        "bias": buffer(logits.bias),
        "sinks": buffer(logits.sinks),
        "blocked_rows": buffer(blocked_rows),
        "blocked_keys": buffer(blocked_keys),
        "scale": logits.scale,
        "softcap": logits.softcap or 0.0,
        "isa": instruction_set(),
        "threads": torch.get_num_threads(),
    }


def _pattern_arguments(asked: PatternRequest, pattern: Pattern) -> dict[str, Any]:
    gradient, values = asked.gradient or (None, None)
    tensors = {
        "heads": asked.heads,
        "queries": asked.queries,
        "lines": asked.lines.index if asked.lines else None,
        "columns": asked.columns.index if asked.columns else None,
        "key_weights": asked.key_weights,
        "query_weights": asked.query_weights,
        "gradient": gradient,
        "values": values,
        "weights": pattern.weights,
        "keys": pattern.keys,
    }
    return buffers(tensors)


def buffers(tensors: dict[str, Tensor | None]) -> dict[str, Any]:
    return {name: buffer(tensor) for name, tensor in tensors.items() if tensor is not None}
