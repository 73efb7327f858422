"""The launcher for the Triton kernels. Under TRITON_INTERPRET=1 they also take CPU tensors."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from headscope_kernels.attention.gpu.patterns import LAST_KEY, pooled_kernel, top_kernel
from headscope_kernels.attention.gpu.rows import rows_kernel
from headscope_kernels.attention.gpu.settings import Tiling, multiplies_float64, pattern_tiling, rows_tiling
from headscope_kernels.attention.problem import (
    Logits,
    Measured,
    Pattern,
    PatternRequest,
    Request,
    allocate,
    allocate_output,
)

INTERPRETED = not isinstance(rows_kernel, triton.JITFunction)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]


def attend(
    logits: Logits, v: Tensor | None, request: Request, ablated: Tensor | None = None
) -> tuple[Tensor | None, Measured]:
    q = logits.q
    if not (q.is_cuda or (INTERPRETED and q.is_cpu)):
        raise ValueError(
            f"the 'triton' backend takes CUDA tensors (or CPU ones with TRITON_INTERPRET=1), not {q.device}"
        )
    if INTERPRETED and q.dtype is torch.bfloat16:  # the interpreter cannot multiply bfloat16
        logits = dataclasses.replace(logits, q=q.float(), k=logits.k.float())
        v = None if v is None else v.float()
    major, minor = torch.cuda.get_device_capability(q.device) if q.is_cuda else (9, 0)
    out, measured, launches = plan(logits, v, request, ablated, 10 * major + minor)
    with torch.cuda.device(q.device) if q.is_cuda else contextlib.nullcontext():
        for launch in launches:
            launch.kernel[(launch.programs,)](**launch.arguments)
    for pattern, launch in zip(measured.patterns, launches[1:], strict=True):
        if pattern.keys is not None:
            entries = launch.arguments["Entries"].sort(descending=True).values
            pattern.weights.copy_((entries.clamp(min=0) >> 32).int().view(torch.float32))
            pattern.keys.copy_(torch.where(entries < 0, -1, LAST_KEY.value - (entries & LAST_KEY.value)))
    return None if out is None else out.to(q.dtype), measured


def plan(
    logits: Logits, v: Tensor | None, request: Request, ablated: Tensor | None, capability: int
) -> tuple[Tensor | None, Measured, list[Launch]]:
    """The outputs and the launches that fill them. It needs no GPU, so the kernels can be compiled without one."""
    q, k = logits.q, logits.k
    batch, heads, length, head_size = q.shape
    measured = allocate(request, q.shape[:3], k.shape[2], q.device)
    out = None if v is None else allocate_output(q, v, q.dtype)
    value_size = 1 if v is None else v.shape[3]
    unit = logits.scale if logits.bias is None else 1.0
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    shared = {
        "Q": q,
        "K": k,
        "Bias": logits.bias,
        "KeyRanges": logits.key_ranges.contiguous(),
        "Normaliser": q.new_empty((batch, heads, length, 2), dtype=torch.float32) if request.patterns else None,
        "q_strides": q.stride(),
        "k_strides": k.stride(),
        "bias_strides": _strides(logits.bias),
        "scale": logits.scale,
        "softcap": logits.softcap,
        "to_log2": unit * math.log2(math.e),
        "heads": heads,
        "group": heads // k.shape[1],
        "length": length,
        "HEAD": head_size,
        "BLOCK_HEAD": _padded(head_size),
        "PRECISION": precision,
        "WIDE": q.dtype is torch.float32 and precision == "ieee" and multiplies_float64(capability),
        "enable_fp_fusion": True,
    }
    many_sums = request.tokens is not None or request.entropy or request.distance or request.argmax
    tiling = rows_tiling(capability, q.dtype, _padded(max(head_size, value_size)), logits.bias is not None, many_sums)
    tokens = None if request.tokens is None else _token_pairs(request.tokens, tiling.BLOCK_M)
    arguments = {
        **shared,
        **tiling._asdict(),
        "V": v,
        "Out": out,
        "v_strides": _strides(v),
        "out_strides": _strides(out),
        "Sinks": _contiguous(logits.sinks),
        "Ablated": _contiguous(ablated),
        "Targets": _contiguous(request.targets),
        "TargetMass": measured.part("target_mass"),
        "Spans": _contiguous(request.spans),
        "SpanMass": measured.part("span_mass"),
        "Tokens": tokens,
        "token_count": 0 if tokens is None else tokens.shape[1],
        "first_query": int(request.first_query),
        "MatchMass": measured.part("match_mass"),
        "Entropy": measured.part("entropy"),
        "Distance": measured.part("distance"),
        "MaxWeight": measured.part("max_weight"),
        "Argmax": measured.argmax,
        "batch": batch,
        "target_count": 0 if request.targets is None else len(request.targets),
        "span_count": 0 if request.spans is None else len(request.spans),
        "EXCLUDE_FIRST": request.exclude_first,
        "VALUE": value_size,
        "BLOCK_VALUE": _padded(value_size),
    }
    launches = [Launch(rows_kernel, batch * heads * triton.cdiv(length, tiling.BLOCK_M), arguments)]
    launches += [
        _plan_pattern(shared, pattern_tiling(capability, q.dtype), *pair)
        for pair in zip(request.patterns, measured.patterns, strict=True)
    ]
    return out, measured, launches


def _plan_pattern(shared: dict[str, Any], tiling: Tiling, asked: PatternRequest, pattern: Pattern) -> Launch:
    batch, heads, lines, columns = pattern.weights.shape
    arguments = {
        **shared,
        **tiling._asdict(),
        "Heads": asked.heads.contiguous(),
        "Queries": asked.queries.contiguous(),
        "head_count": heads,
        "query_count": asked.queries.shape[1],
    }
    if asked.top:
        entries = torch.empty_like(pattern.weights, dtype=torch.int64)
        arguments |= {"Entries": entries, "top": asked.top, "BLOCK_TOP": triton.next_power_of_2(asked.top)}
        return Launch(top_kernel, batch * heads * triton.cdiv(lines, tiling.BLOCK_M), arguments)
    query_slots = min(triton.next_power_of_2(asked.query_pool), tiling.BLOCK_M)
    key_slots = min(triton.next_power_of_2(asked.key_pool), tiling.BLOCK_N)
    arguments |= {
        "KeyShift": asked.key_shift.contiguous(),
        "Weights": pattern.weights,
        "lines": lines,
        "columns": columns,
        "query_pool": asked.query_pool,
        "key_pool": asked.key_pool,
        "QUERY_SLOTS": query_slots,
        "KEY_SLOTS": key_slots,
    }
    tiles = triton.cdiv(lines * query_slots, tiling.BLOCK_M) * triton.cdiv(columns * key_slots, tiling.BLOCK_N)
    return Launch(pooled_kernel, batch * heads * tiles, arguments)


def _token_pairs(tokens: Tensor, block: int) -> Tensor:
    """As float32, in which a comparison gives a factor in one instruction."""
    return F.pad(tokens.float(), (1, -tokens.shape[1] % block), value=-1).unfold(1, 2, 1).contiguous()


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if tensor is None else tensor.stride()


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
