"""The launcher for the Triton backward pass in `gpu/gradients.py`. It never waits for the GPU."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from headscope_kernels.attention.backward.problem import (
    Backward,
    Gradients,
    allocate_gradient,
    sink_gradient,
    zero_bias_gradient,
)
from headscope_kernels.attention.gpu import run
from headscope_kernels.attention.gpu.gradient_settings import ROW_RANGES_TILING, gradient_tilings
from headscope_kernels.attention.gpu.gradients import keys_kernel, queries_kernel
from headscope_kernels.attention.gpu.launches import Arguments, Launch, logit_arguments, padded_size, split
from headscope_kernels.attention.gpu.preparation import DELTA, PADDING, PLANES, RUN, prepare_kernel, row_ranges_kernel
from headscope_kernels.attention.gpu.products import INTERPRETED
from headscope_kernels.attention.gpu.settings import Chip, Tiling, chip_of
from headscope_kernels.attention.problem import Logits


def differentiate(logits: Logits, backward: Backward) -> Gradients:
    if INTERPRETED and logits.q.dtype is torch.bfloat16:  # as in the forward pass
        logits = dataclasses.replace(logits, q=logits.q.float(), k=logits.k.float())
        backward = backward._replace(v=backward.v.float(), out=backward.out.float(), d_out=backward.d_out.float())
    gradients, delta, launches = plan(logits, backward, chip_of(logits.q.device))
    run(launches, logits.q.device)
    return gradients._replace(sinks=sink_gradient(logits, backward.normaliser, delta) if backward.sinks else None)


def plan(logits: Logits, backward: Backward, chip: Chip) -> tuple[Gradients, Tensor, list[Launch]]:
    """The gradients but the sinks', delta [B, H, T], and the launches that fill them in order."""
    q, (batch, heads, length, _), (_, kv_heads, keys, value_size) = logits.q, logits.q.shape, backward.v.shape
    dq, dk, dv = (allocate_gradient(x, q.dtype) for x in (q, logits.k, backward.v))
    d_bias = zero_bias_gradient(logits, backward)
    rows = math.ceil(length / PADDING.value) * PADDING.value
    table = q.new_empty((batch, heads, PLANES.value, rows), dtype=torch.int32)
    given: Arguments = logit_arguments(logits, chip) | {
        "VALUE": value_size,
        "BLOCK_VALUE": padded_size(value_size),
        "Table": table,
        "RowRanges": table.new_empty((batch, math.ceil(keys / RUN.value), 4)),
        "Normaliser": backward.normaliser,
        "Ablated": None if backward.ablated is None else backward.ablated.contiguous(),
    }
    launches, is_split = [], given["PRECISION"] == "bf16x6"
    # A masked key has ds = 0, but 0 * NaN is NaN. A row that does see such a key has a NaN normaliser or output.
    tensors = {"K": logits.k.nan_to_num(0, math.inf, -math.inf), "V": backward.v.nan_to_num(0, 0, 0)}
    if is_split:
        launches = [split(x) for x in tensors.values()]
        tensors = {name: launch.arguments["Terms"].mT for name, launch in zip(tensors, launches, strict=True)}
    tensors |= {
        "Q": _room_for_terms(q, rows, tensors["K"].dtype, is_split),
        "DOut": _room_for_terms(backward.d_out, rows, tensors["K"].dtype, is_split),
    }
    tensors |= {"RawQ": q, "RawDOut": backward.d_out, "Out": backward.out, "DQ": dq, "DK": dk, "DV": dv}
    given |= tensors | {_STRIDES[name]: x.stride() for name, x in tensors.items()}

    width = max(given["BLOCK_HEAD"], given["BLOCK_VALUE"])
    tilings = gradient_tilings(chip, q.dtype, width, logits.bias is not None or logits.softcap is not None)
    turns: list[Arguments] = [{"DBias": d_bias, "SUM_BIAS": backward.bias_rows == 1}]
    if tilings.take_turns:
        turns = [turns[0] | {"DV": None}, {"DK": None, "DBias": None, "SUM_BIAS": False}]
    launches += [
        _launch(row_ranges_kernel, given, ROW_RANGES_TILING, batch, keys, "BLOCK_N"),
        _launch(prepare_kernel, given, tilings.prepare, batch * heads, rows, "BLOCK_M"),
        _launch(queries_kernel, given, tilings.queries, batch * heads, length, "BLOCK_M"),
        *(_launch(keys_kernel, given | turn, tilings.keys, batch * kv_heads, keys, "BLOCK_N") for turn in turns),
    ]
    return Gradients(dq, dk, dv, d_bias, None), table[:, :, DELTA.value, :length].view(torch.float32), launches


_STRIDES = {
    "Q": "q_strides",
    "K": "k_strides",
    "V": "v_strides",
    "DOut": "d_out_strides",
    "RawQ": "raw_q_strides",
    "RawDOut": "raw_d_out_strides",
    "Out": "out_strides",
    "DQ": "dq_strides",
    "DK": "dk_strides",
    "DV": "dv_strides",
}


def _room_for_terms(x: Tensor, rows: int, dtype: torch.dtype, is_split: bool) -> Tensor:
    """[B, H, rows, size], and a last axis for the three terms if there are three."""
    size = math.ceil(x.shape[3] / 16) * 16
    terms = x.new_empty((*x.shape[:2], rows, 3 if is_split else 1, size), dtype=dtype).mT
    return terms if is_split else terms[..., 0]


def _launch(kernel: Any, given: Arguments, tiling: Tiling, heads: int, positions: int, block: str) -> Launch:
    """With a program for each head and each `block` of positions, and the arguments that the kernel names."""
    arguments = {name: given[name] for name in (*kernel.arg_names, "enable_fp_fusion") if name in given}
    return Launch(kernel, arguments, tiling, lambda t: (heads * math.ceil(positions / getattr(t, block)), {}))
