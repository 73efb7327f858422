"""The backward pass in Triton; `attention/backward/__init__.py` has its formulas, and `preparation.py` its first steps.

A program of `queries_kernel` owns rows of dq, and one of `keys_kernel` rows of dk and dv, so no sum is atomic. The
latter works on transposed tiles, [keys, rows], which go from one product to the next without leaving the registers.
"""

import triton
import triton.language as tl

from headscope_kernels.attention.gpu.logits import soft_cap
from headscope_kernels.attention.gpu.preparation import (
    DELTA,
    FIRST,
    PLANES,
    RUN,
    STOP,
    padded_length,
    store_rows,
    transposed,
)
from headscope_kernels.attention.gpu.products import as_terms, load_terms, multiply
from headscope_kernels.attention.gpu.tiles import head_offset, hull, inner_tiles


@triton.jit
def _load_table(Table, padded, rows, AXIS: tl.constexpr):
    """Its planes, with a new AXIS for the keys. The compiler drops the loads of those that are not used."""
    planes = ()
    for n in tl.static_range(PLANES):
        plane = tl.expand_dims(tl.load(Table + n * padded + rows), AXIS)
        planes += (plane.to(tl.float32, bitcast=True) if n <= DELTA else plane,)
    return planes


@triton.jit
def _differentiate(s, dp, rows, keys, table, key_bits, source, bias_offset, EDGE: tl.constexpr):
    """From q . k and d_out . v: p, and ds before and after the soft cap's slope. All else broadcasts to the tile.

    The logits take the steps of `compute_logits`, so that they have the bits from which the normaliser was made.
    """
    Bias, bias_strides, scale, softcap, to_log2, positions = source
    shift, inverse, delta, first, stop, row_bits = table
    if softcap is not None:
        s = soft_cap(s, softcap / scale, scale / softcap)
        tanh = s * (scale / softcap)
    if Bias is not None:
        places = rows.to(tl.int64) * bias_strides[2] + keys.to(tl.int64) * bias_strides[3]
        inside = (shift < float("inf")) & (keys < positions) if EDGE else shift < float("inf")
        s = s * scale + tl.load(Bias + bias_offset + places, mask=inside, other=0.0).to(tl.float32)
    if key_bits is not None:
        s = tl.where((row_bits & key_bits) == 0, s, float("-inf"))
    if EDGE:
        s = tl.where((keys >= first) & (keys < stop), s, float("-inf"))
    p = tl.exp2((s - shift) * to_log2) * inverse
    d_logits = p * (dp - delta)
    ds = d_logits
    if softcap is not None:
        ds *= tl.where(tl.abs(tanh) < 1, 1 - tanh * tanh, 0.0)
    return p, d_logits, ds


@triton.jit(do_not_specialize=["length", "positions"])
def queries_kernel(
    Q, K, V, DOut, Bias, BlockedKeys, Table, DQ, q_strides, k_strides, v_strides, d_out_strides, bias_strides,
    dq_strides, scale, softcap, to_log2, heads, group, length, positions,
    HEAD: tl.constexpr, BLOCK_HEAD: tl.constexpr, VALUE: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dq of BLOCK_M rows of one head."""
    blocks, padded = tl.cdiv(length, BLOCK_M), padded_length(length)
    pair = tl.program_id(0) // blocks
    sequence, head = pair // heads, pair % heads
    rows = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M + tl.arange(0, BLOCK_M)  # the longest go first
    Table += pair.to(tl.int64) * PLANES * padded
    table = _load_table(Table, padded, rows, 1)
    q = load_terms(Q + head_offset(q_strides, sequence, head), q_strides, rows, None, HEAD, BLOCK_HEAD)
    DOut += head_offset(d_out_strides, sequence, head)
    d_out = load_terms(DOut, d_out_strides, rows, None, VALUE, BLOCK_VALUE)
    K += head_offset(k_strides, sequence, head // group)
    V += head_offset(v_strides, sequence, head // group)
    source = (Bias, bias_strides, scale, softcap, to_log2, positions)
    bias_offset = head_offset(bias_strides, sequence, head)

    first, stop = tl.load(Table + FIRST * padded + rows), tl.load(Table + STOP * padded + rows)
    begin, end = hull(first, stop)
    begin = tl.minimum(begin, end) // BLOCK_N * BLOCK_N
    inner_begin, inner_end = inner_tiles(first, stop, begin, end, BLOCK_N)
    skipped = inner_end - inner_begin
    dq = tl.zeros([BLOCK_M, BLOCK_HEAD], tl.float32)
    for edge in tl.static_range(2):  # first the tiles that need no mask, then those around them
        for step in range(begin if edge else inner_begin, end - skipped if edge else inner_end, BLOCK_N):
            start = tl.where(step >= inner_begin, step + skipped, step) if edge else step
            keys = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
            valid = keys < end if edge else None
            k = load_terms(K, k_strides, keys, valid, HEAD, BLOCK_HEAD)
            v = load_terms(V, v_strides, keys, valid, VALUE, BLOCK_VALUE)
            bits = None
            if BlockedKeys is not None:
                bits = tl.load(BlockedKeys + sequence.to(tl.int64) * positions + keys, mask=valid)[None, :]
            s, dp = multiply(q, transposed(k), None, PRECISION), multiply(d_out, transposed(v), None, PRECISION)
            ds = _differentiate(s, dp, rows[:, None], keys[None, :], table, bits, source, bias_offset, edge == 1)[2]
            dq = multiply(as_terms(ds, K.dtype.element_ty, PRECISION), k, dq, PRECISION)
    store_rows(DQ, dq_strides, sequence, head, rows, rows < length, dq * scale, HEAD)


@triton.jit
def _rows_that_see(RowRanges, sequence, first_key, positions, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """The tiles of rows that see some key of this block, and among them a stretch that needs no mask."""
    runs, count = first_key // RUN + tl.arange(0, BLOCK_N // RUN), tl.cdiv(positions, RUN)
    RowRanges += 4 * (sequence.to(tl.int64) * count + runs)
    begin, end = hull(tl.load(RowRanges, runs < count, other=0), tl.load(RowRanges + 1, runs < count, other=0))
    inner_begin = tl.cdiv(tl.max(tl.load(RowRanges + 2, runs < count, other=0)), BLOCK_M) * BLOCK_M
    inner_end = tl.min(tl.load(RowRanges + 3, runs < count, other=0)) // BLOCK_M * BLOCK_M
    return tl.minimum(begin, end) // BLOCK_M * BLOCK_M, end, inner_begin, tl.maximum(inner_end, inner_begin)


@triton.jit(do_not_specialize=["length", "positions"])
def keys_kernel(
    Q, K, V, DOut, Bias, BlockedKeys, Table, RowRanges, DK, DV, DBias, q_strides, k_strides, v_strides, d_out_strides,
    bias_strides, dk_strides, dv_strides, scale, softcap, to_log2, heads, group, length, positions,
    SUM_BIAS: tl.constexpr, HEAD: tl.constexpr, BLOCK_HEAD: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dk, dv and the bias's gradient of BLOCK_N keys of one key-value head, but for those that are None.

    DBias is contiguous and starts as zeros: [B, H, T, S], or [B, H, 1, S] with SUM_BIAS.
    """
    blocks, padded = tl.cdiv(positions, BLOCK_N), padded_length(length)
    pair, first_key = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_N
    sequence, kv_head = pair // (heads // group), pair % (heads // group)
    keys = first_key + tl.arange(0, BLOCK_N)
    exists = keys < positions
    begin, end, inner_begin, inner_end = _rows_that_see(RowRanges, sequence, first_key, positions, BLOCK_M, BLOCK_N)
    skipped = inner_end - inner_begin
    k = load_terms(K + head_offset(k_strides, sequence, kv_head), k_strides, keys, exists, HEAD, BLOCK_HEAD)
    v = load_terms(V + head_offset(v_strides, sequence, kv_head), v_strides, keys, exists, VALUE, BLOCK_VALUE)
    source = (Bias, bias_strides, scale, softcap, to_log2, positions)
    bits = None
    if BlockedKeys is not None:
        bits = tl.load(BlockedKeys + sequence.to(tl.int64) * positions + keys, mask=exists)[:, None]

    dk, dv = tl.zeros([BLOCK_N, BLOCK_HEAD], tl.float32), tl.zeros([BLOCK_N, BLOCK_VALUE], tl.float32)
    for member in range(group):
        head = kv_head * group + member
        plane = sequence.to(tl.int64) * heads + head
        Queries, DOuts = Q + head_offset(q_strides, sequence, head), DOut + head_offset(d_out_strides, sequence, head)
        bias_offset, bias_sums = head_offset(bias_strides, sequence, head), tl.zeros([BLOCK_N], tl.float32)
        for edge in tl.static_range(2):
            for step in range(begin if edge else inner_begin, end - skipped if edge else inner_end, BLOCK_M):
                start = tl.where(step >= inner_begin, step + skipped, step) if edge else step
                rows = tl.multiple_of(start, BLOCK_M) + tl.arange(0, BLOCK_M)
                table = _load_table(Table + plane * PLANES * padded, padded, rows, 0)
                q = load_terms(Queries, q_strides, rows, None, HEAD, BLOCK_HEAD)
                d_out = load_terms(DOuts, d_out_strides, rows, None, VALUE, BLOCK_VALUE)
                s = multiply(k, transposed(q), None, PRECISION, MIRRORED=True)
                dp = multiply(v, transposed(d_out), None, PRECISION, MIRRORED=True)
                p, d_logits, ds = _differentiate(
                    s, dp, rows[None, :], keys[:, None], table, bits, source, bias_offset, edge == 1
                )
                if DV is not None:
                    dv = multiply(as_terms(p, K.dtype.element_ty, PRECISION), d_out, dv, PRECISION)
                if DK is not None:
                    dk = multiply(as_terms(ds, K.dtype.element_ty, PRECISION), q, dk, PRECISION)
                if SUM_BIAS:
                    bias_sums += tl.sum(d_logits, 1)
                elif DBias is not None:
                    places = (plane * length + rows[None, :]) * positions + keys[:, None]
                    tl.store(DBias + places, d_logits, mask=exists[:, None] & (rows[None, :] < length))
        if SUM_BIAS:
            tl.store(DBias + plane * positions + keys, bias_sums, mask=exists)
    if DK is not None:
        store_rows(DK, dk_strides, sequence, kv_head, keys, exists, dk * scale, HEAD)
    if DV is not None:
        store_rows(DV, dv_strides, sequence, kv_head, keys, exists, dv, VALUE)
