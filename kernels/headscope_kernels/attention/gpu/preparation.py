"""The first steps of the backward pass in Triton, which keep masks and searches out of the loops of `gradients.py`.

`prepare_kernel` copies q and d_out as terms, and makes a table of what each row needs. Both are padded to whole tiles,
and hold zeros for the rows that add nothing. `row_ranges_kernel` turns each row's range of keys into each key's range
of rows.
"""

import triton
import triton.language as tl

from headscope_kernels.attention.gpu.products import as_terms, multiply
from headscope_kernels.attention.gpu.tiles import NO_KEY, head_offset, load_ranges, load_rows

RUN = tl.constexpr(16)  # no tile has fewer keys
PADDING = tl.constexpr(128)  # no tile has more rows
# The table is int32 [B, H, PLANES, padded length]. The first three planes hold the bits of float32 numbers.
SHIFT, INVERSE, DELTA, FIRST, STOP, BITS, PLANES = (tl.constexpr(n) for n in range(7))


@triton.jit
def padded_length(length):
    return tl.multiple_of(tl.cdiv(length, PADDING) * PADDING, PADDING)


@triton.jit
def transposed(terms):
    return [tl.trans(term) for term in terms]


@triton.jit
def store_rows(X, strides, sequence, head, rows, exists, values, SIZE: tl.constexpr):
    """The rows of X are dense."""
    dims = tl.arange(0, values.shape[1])[None, :]
    X += head_offset(strides, sequence, head) + rows.to(tl.int64)[:, None] * strides[2] + dims
    tl.store(X, values, mask=exists[:, None] & (dims < SIZE))


@triton.jit
def _copy_as_terms(
    X, x_strides, Terms, strides, sequence, head, rows, live,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    x = load_rows(X + head_offset(x_strides, sequence, head), x_strides, rows, live, SIZE, BLOCK)
    terms = as_terms(x, Terms.dtype.element_ty, PRECISION)
    for n in tl.static_range(len(terms)):
        store_rows(Terms + n * strides[len(strides) - 1], strides, sequence, head, rows, rows >= 0, terms[n], SIZE)
    return terms


@triton.jit(do_not_specialize=["length"])
def prepare_kernel(
    RawQ, RawDOut, Out, Q, DOut, raw_q_strides, raw_d_out_strides, out_strides, q_strides, d_out_strides,
    KeyRanges, Normaliser, Ablated, BlockedRows, Table, heads, length,
    HEAD: tl.constexpr, BLOCK_HEAD: tl.constexpr, VALUE: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    padded = padded_length(length)
    pair, rows = tl.program_id(0) // (padded // BLOCK_M), tl.program_id(0) % (padded // BLOCK_M) * BLOCK_M
    sequence, head, rows = pair // heads, pair % heads, rows + tl.arange(0, BLOCK_M)
    at = pair.to(tl.int64) * length + rows  # into [B, H, T]
    first, stop = load_ranges(KeyRanges + 2 * sequence.to(tl.int64) * length, rows, rows < length)
    live = first < stop
    if Ablated is not None:
        live &= tl.load(Ablated + at, mask=live, other=0) == 0

    _copy_as_terms(RawQ, raw_q_strides, Q, q_strides, sequence, head, rows, live, HEAD, BLOCK_HEAD, PRECISION)
    d_out = _copy_as_terms(
        RawDOut, raw_d_out_strides, DOut, d_out_strides, sequence, head, rows, live, VALUE, BLOCK_VALUE, PRECISION
    )
    out = load_rows(Out + head_offset(out_strides, sequence, head), out_strides, rows, live, VALUE, BLOCK_VALUE)
    # A product rounds as d_out . v does. So where one key has all the weight, and out is its value, ds is exactly 0.
    products = multiply(d_out, transposed(as_terms(out, DOut.dtype.element_ty, PRECISION)), None, PRECISION)
    delta = tl.sum(tl.where(rows[:, None] == rows[None, :], products, 0.0), 1)

    Table += pair.to(tl.int64) * PLANES * padded + rows
    shift = tl.load(Normaliser + 2 * at, mask=live, other=float("inf"))
    inverse = tl.load(Normaliser + 2 * at + 1, mask=live, other=0.0)
    tl.store(Table + SHIFT * padded, shift.to(tl.int32, bitcast=True))
    tl.store(Table + INVERSE * padded, inverse.to(tl.int32, bitcast=True))
    tl.store(Table + DELTA * padded, delta.to(tl.int32, bitcast=True))
    tl.store(Table + FIRST * padded, tl.where(live, first, 0))
    tl.store(Table + STOP * padded, tl.where(live, stop, 0))
    if BlockedRows is not None:
        tl.store(Table + BITS * padded, tl.load(BlockedRows + at, mask=live, other=0))


@triton.jit(do_not_specialize=["length", "positions"])
def row_ranges_kernel(KeyRanges, RowRanges, length, positions, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """For each RUN of keys: a range that holds all rows that see some of it, and one of rows that see all of it."""
    runs = tl.cdiv(positions, RUN)
    KeyRanges += 2 * (tl.program_id(0) // runs).to(tl.int64) * length
    first_key = tl.program_id(0) % runs * RUN
    zeros = tl.zeros([BLOCK_M], tl.int32)
    begin, end, inner_begin, inner_end, count = zeros + NO_KEY, zeros, zeros + NO_KEY, zeros, zeros
    for start in range(0, length, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        first, stop = load_ranges(KeyRanges, rows, rows < length)
        some = tl.maximum(first, first_key) < tl.minimum(stop, first_key + RUN)
        whole = (first <= first_key) & (stop >= first_key + RUN)
        begin, end = tl.minimum(begin, tl.where(some, rows, NO_KEY)), tl.where(some, rows + 1, end)
        inner_begin = tl.minimum(inner_begin, tl.where(whole, rows, NO_KEY))
        inner_end, count = tl.where(whole, rows + 1, inner_end), count + whole.to(tl.int32)
    lowest, highest = tl.min(inner_begin), tl.max(inner_end)
    RowRanges += 4 * tl.program_id(0).to(tl.int64)
    tl.store(RowRanges, tl.min(begin))
    tl.store(RowRanges + 1, tl.max(end))
    tl.store(RowRanges + 2, lowest)
    tl.store(RowRanges + 3, tl.where(tl.sum(count) == highest - lowest, highest, 0))  # empty, if it has gaps
