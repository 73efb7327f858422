"""The fused pass in Triton: one program takes BLOCK_M queries of one head through an online softmax.

With x = (logit - m_i) * log2(e) and p = 2^x, every statistic is a sum of p times something, rescaled when the
running maximum m_i grows. An output that is None is not computed.
"""

import triton
import triton.language as tl

from headscope_kernels.attention.gpu.tiles import (
    LN2,
    LOG2E,
    NO_KEY,
    compute_logits,
    head_offset,
    hull,
    load_ranges,
    load_rows,
    mask_logits,
    shift_for,
)


@triton.jit
def _sweep(
    state, queries, tiles, source, V, v_offset, v_strides, Tokens, to_log2,
    EDGE: tl.constexpr, ENTROPY: tl.constexpr, DISTANCE: tl.constexpr, ARGMAX: tl.constexpr, HAS_BIAS: tl.constexpr,
    HEAD: tl.constexpr, VALUE: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Takes the tiles from `begin` to `end`, less `skipped` keys at `skip_at`, into the state.

    Tiles that are not on an EDGE need no mask, and hold only earlier keys where DISTANCE or Tokens is on.
    """
    acc, m_i, l_i, exponents, distance, copies, successors, argmax = state
    q, rows, real, first, stop, own = queries
    positions, token = own
    begin, end, skip_at, skipped = tiles
    for step in range(begin, end - skipped, BLOCK_N):
        start = tl.where(step >= skip_at, step + skipped, step) if EDGE else step
        keys = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
        valid = keys < end if EDGE else None
        s = compute_logits(q, rows, real, keys, valid, source, HEAD, PRECISION)  # [BLOCK_M, BLOCK_N]
        if EDGE:
            s = mask_logits(s, keys, first, stop)
        largest = tl.max(s, 1)
        if ARGMAX:
            key = tl.min(tl.where(s == largest[:, None], keys[None, :], NO_KEY), 1)
            argmax = tl.where((largest > m_i) | ((largest == m_i) & (key < argmax)), key, argmax)
        m_new = tl.maximum(m_i, largest)
        shift = shift_for(m_new)
        x = (s - shift[:, None]) * to_log2
        p = tl.exp2(x)
        drop = tl.maximum((m_i - shift) * to_log2, -200.0)
        alpha = tl.exp2(drop)
        if ENTROPY:
            if EDGE or HAS_BIAS:
                x = tl.maximum(x, -200.0)  # so that p * x is 0 on masked keys
            exponents = (exponents + drop * l_i) * alpha + tl.sum(p * x, 1)
        if DISTANCE:
            gap = positions.to(tl.float32)[:, None] - keys.to(tl.float32)[None, :]
            distance = distance * alpha + tl.sum(p * (tl.abs(gap) if EDGE else gap), 1)
        if Tokens is not None:
            token_before, key_token = tl.split(tl.load(Tokens + 2 * keys[:, None] + tl.arange(0, 2)[None, :]))
            is_copy = token[:, None] == key_token[None, :]
            is_successor = token[:, None] == token_before[None, :]
            if EDGE:
                is_copy &= keys[None, :] < positions[:, None]
                is_successor &= keys[None, :] <= positions[:, None]
            copies = copies * alpha + tl.sum(p * is_copy.to(tl.float32), 1)
            successors = successors * alpha + tl.sum(p * is_successor.to(tl.float32), 1)
        l_i = l_i * alpha + tl.sum(p, 1)
        m_i = m_new
        if V is not None:
            v = load_rows(V + v_offset, v_strides, keys, valid, VALUE, acc.shape[1])
            acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision=PRECISION)
    return acc, m_i, l_i, exponents, distance, copies, successors, argmax


@triton.jit
def _denominator(m_i, l_i, Sinks, head, unit):
    """In the units of l_i. It is 1 in a row with no key, whose sums are all 0."""
    total = l_i
    if Sinks is not None:
        total += tl.exp2(tl.minimum((tl.load(Sinks + head) - shift_for(m_i) * unit) * LOG2E, 120.0))
    return tl.where(l_i == 0, 1.0, total)


@triton.jit
def _target_logits(
    Targets, queries, first_row, length, key_stop, source,
    HEAD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Each row's logit on its own target: the diagonal of a product with gathered keys.

    It rounds exactly as the main loop does, which a separate dot product would not where logits are near 1e5.
    """
    q, rows, real, first, stop, _ = queries
    logit = tl.zeros([BLOCK_M], tl.float32)
    for part in range(0, BLOCK_M, BLOCK_N):
        owners = first_row + part + tl.arange(0, BLOCK_N)
        keys = tl.load(Targets + owners, mask=owners < length, other=-1)
        s = compute_logits(q, rows, real, keys, (keys >= 0) & (keys < key_stop), source, HEAD, PRECISION)
        logit += tl.sum(tl.where(rows[:, None] == owners[None, :], s, 0.0), 1)
    target = tl.load(Targets + rows, mask=real, other=-1)
    return tl.where((target >= first) & (target < stop), logit, float("-inf"))


@triton.jit
def _span_sum(
    Spans, queries, shift, to_log2, source, HEAD: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr
):
    """Each row's sum of p over its span, from a second visit to just those tiles."""
    q, rows, real, first, stop, _ = queries
    span_first, span_stop = load_ranges(Spans, rows, real)
    first, stop = tl.maximum(first, span_first), tl.minimum(stop, span_stop)
    begin, end = hull(first, stop)
    total = tl.zeros_like(shift)
    for start in range(begin, end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        s = mask_logits(compute_logits(q, rows, real, keys, keys < end, source, HEAD, PRECISION), keys, first, stop)
        total += tl.sum(tl.exp2((s - shift[:, None]) * to_log2), 1)
    return total


@triton.jit(  # none of these may make another length compile it again
    do_not_specialize=["batch", "length", "target_count", "span_count", "first_query", "token_count"],
    do_not_specialize_on_alignment=["SpanMass", "MatchMass", "Entropy", "Distance", "MaxWeight"],
)
def rows_kernel(
    Q, K, Bias, KeyRanges, Normaliser, q_strides, k_strides, bias_strides, scale, softcap, to_log2, heads, group,
    length, V, Out, v_strides, out_strides, Sinks, Ablated, Targets, TargetMass, Spans, SpanMass, Tokens, MatchMass,
    Entropy, Distance, MaxWeight, Argmax, batch, target_count, span_count, first_query, token_count,
    EXCLUDE_FIRST: tl.constexpr, WIDE: tl.constexpr, VALUE: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    HEAD: tl.constexpr, BLOCK_HEAD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Q, K, V, Out and Bias are strided; the other tensors are contiguous.

    Tokens holds (the token before, the token) for each position, padded to whole blocks so that no load is masked.
    """
    blocks = tl.cdiv(length, BLOCK_M)
    first_row = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M  # late queries see the most keys: they go first
    sequence, head = tl.program_id(0) // blocks // heads, tl.program_id(0) // blocks % heads
    rows = first_row + tl.arange(0, BLOCK_M)
    exists = rows < length
    in_sequence = sequence.to(tl.int64) * length  # into [B, T]
    first, stop = load_ranges(KeyRanges + 2 * in_sequence, rows, exists)
    real = first < stop
    measured_first = tl.maximum(first, 1) if EXCLUDE_FIRST else first

    q = load_rows(Q + head_offset(q_strides, sequence, head), q_strides, rows, real, HEAD, BLOCK_HEAD)
    if WIDE:
        q = q.to(tl.float64)
    K += head_offset(k_strides, sequence, head // group)
    source = (K, k_strides, Bias, bias_strides, head_offset(bias_strides, sequence, head), scale, softcap)
    v_offset = head_offset(v_strides, sequence, head // group)
    token = rows
    if Tokens is not None:
        Tokens += sequence.to(tl.int64) * token_count * 2
        token = tl.load(Tokens + 2 * (first_query + rows) + 1, mask=exists, other=-1.0)
    queries = (q, rows, real, measured_first, stop, (first_query + rows, token))

    # Tiles in [inner_begin, inner_end) are seen whole by every real row.
    begin, end = hull(measured_first, stop)
    begin = tl.minimum(begin, end) // BLOCK_N * BLOCK_N
    inner_begin = tl.cdiv(tl.max(tl.where(real, measured_first, 0)), BLOCK_N) * BLOCK_N
    inner_end = tl.min(tl.where(real, stop, end))
    if Tokens is not None or Distance is not None:
        inner_end = tl.minimum(inner_end, first_query + first_row)
    inner_end = tl.maximum(inner_end // BLOCK_N * BLOCK_N, inner_begin)

    zeros = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_VALUE], tl.float32)
    state = (acc, zeros - float("inf"), zeros, zeros, zeros, zeros, zeros, tl.full([BLOCK_M], -1, tl.int32))
    for edge in tl.static_range(2):
        tiles = (begin, end, inner_begin, inner_end - inner_begin) if edge else (inner_begin, inner_end, 0, 0)
        state = _sweep(
            state, queries, tiles, source, V, v_offset, v_strides, Tokens, to_log2,
            edge == 1, Entropy is not None, Distance is not None, Argmax is not None, Bias is not None,
            HEAD, VALUE, BLOCK_N, PRECISION,
        )  # fmt: skip

    acc, m_i, l_i, exponents, distance, copies, successors, argmax = state
    unit = scale if Bias is None else 1.0
    total = _denominator(m_i, l_i, Sinks, head, unit)
    shift, inverse = shift_for(m_i), tl.where(real, tl.div_rn(zeros + 1, total), 0.0)
    at = (sequence.to(tl.int64) * heads + head) * length + rows  # into [B, H, T]
    plane = batch.to(tl.int64) * length
    if Tokens is not None:
        tl.store(MatchMass + at, copies * inverse, mask=exists)
        tl.store(MatchMass + plane * heads + at, successors * inverse, mask=exists)
    if Entropy is not None:  # -sum (p / total) ln(p / total)
        tl.store(Entropy + at, (l_i * tl.log(total) - exponents * LN2) * inverse, mask=exists)
    if Distance is not None:
        tl.store(Distance + at, distance * inverse, mask=exists)
    if MaxWeight is not None:
        tl.store(MaxWeight + at, tl.where(l_i == 0, 0.0, inverse), mask=exists)
    if Argmax is not None:
        tl.store(Argmax + at, tl.where(real, argmax, -1), mask=exists)

    out_inverse = inverse
    if EXCLUDE_FIRST:  # key 0 joins only now: nothing is subtracted, so nothing cancels
        state = _sweep(
            state, (q, rows, real, first, tl.minimum(stop, 1), queries[5]), (0, 1, 1, 0), source, V, v_offset,
            v_strides, None, to_log2, True, False, False, False, False, HEAD, VALUE, BLOCK_N, PRECISION,
        )  # fmt: skip
        acc, m_i, l_i = state[0], state[1], state[2]
        out_inverse = tl.div_rn(zeros + 1, _denominator(m_i, l_i, Sinks, head, unit))
    if Normaliser is not None:
        tl.store(Normaliser + 2 * at, shift_for(m_i), mask=exists)
        tl.store(Normaliser + 2 * at + 1, out_inverse, mask=exists)
    if V is not None:
        live = real
        if Ablated is not None:
            live &= tl.load(Ablated + at, mask=exists, other=0) == 0
        out = tl.where(live[:, None], acc * out_inverse[:, None], 0.0)
        dims = tl.arange(0, BLOCK_VALUE)[None, :]
        Out += head_offset(out_strides, sequence, head)
        tl.store(Out + rows.to(tl.int64)[:, None] * out_strides[2] + dims, out, mask=exists[:, None] & (dims < VALUE))

    if Targets is not None:
        for n in range(target_count):
            logit = _target_logits(
                Targets + n * plane + in_sequence, queries, first_row, length, end, source,
                HEAD, BLOCK_M, BLOCK_N, PRECISION,
            )  # fmt: skip
            p = tl.exp2(tl.minimum((logit - shift) * to_log2, 0.0))
            tl.store(TargetMass + n * plane * heads + at, p * inverse, mask=exists)
    if Spans is not None:
        for n in range(span_count):
            p = _span_sum(
                Spans + 2 * (n * plane + in_sequence), queries, shift, to_log2, source, HEAD, BLOCK_N, PRECISION
            )
            tl.store(SpanMass + n * plane * heads + at, p * inverse, mask=exists)
