"""The Triton kernels' shared parts: loading one head's tiles and turning them into logits."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
NO_KEY = tl.constexpr(2**30)


@triton.jit
def load_rows(base, strides, rows, valid, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """[rows, BLOCK] of one head of q, k or v: zero past SIZE, and where `valid` (if not None) is false."""
    dims = tl.arange(0, BLOCK)
    pointers = base + rows.to(tl.int64)[:, None] * strides[2] + dims.to(tl.int64)[None, :] * strides[3]
    if valid is None and SIZE == BLOCK:
        tile = tl.load(pointers)
    elif valid is None:
        tile = tl.load(pointers, mask=dims[None, :] < SIZE, other=0.0)
    else:
        tile = tl.load(pointers, mask=valid[:, None] & (dims[None, :] < SIZE), other=0.0)
    return tile


@triton.jit
def load_ranges(key_ranges, rows, valid):
    """Each row's first key and one past its last; an empty range where not `valid`."""
    first = tl.load(key_ranges + 2 * rows, mask=valid, other=0)
    stop = tl.load(key_ranges + 2 * rows + 1, mask=valid, other=0)
    return first, stop


@triton.jit
def hull(first, stop):
    """The keys that some row sees."""
    return tl.min(tl.where(first < stop, first, NO_KEY)), tl.max(tl.where(first < stop, stop, 0))


@triton.jit
def soft_cap(z, cap, inverse_cap):
    """cap * tanh(z / cap). Well under the cap it is z plus a minimax correction, so z is rounded only once."""
    x = (z * inverse_cap).to(tl.float32)
    e = tl.exp2(tl.abs(x) * (-2 * LOG2E))
    far = cap - cap * (2 * e / (1 + e))
    y = tl.minimum(x * x, 1.0)
    series = -0.3333328393 + y * (0.1333149128 + y * (-0.05374349753 + y * (0.02065058527 + y * -0.005717042567)))
    return tl.where(tl.abs(x) > 0.625, tl.where(x < 0, -far, far).to(z.dtype), z + z * (y * series))


@triton.jit
def compute_logits(q, rows, real, keys, valid, source, HEAD: tl.constexpr, PRECISION: tl.constexpr):
    """Unmasked logits [rows, keys], in the unit that `to_log2` converts.

    Plain dot products stay unscaled until the row's largest has been subtracted, which saves a rounding.
    """
    K, k_strides, Bias, bias_strides, bias_offset, scale, softcap = source
    k = load_rows(K, k_strides, keys, valid, HEAD, q.shape[1])
    if q.dtype == tl.float64:
        s = tl.dot(q, tl.trans(k.to(tl.float64)), input_precision="ieee", out_dtype=tl.float64)
    else:
        s = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    if softcap is not None:
        s = soft_cap(s, softcap / scale, scale / softcap)
    if Bias is not None:
        offsets = rows.to(tl.int64)[:, None] * bias_strides[2] + keys.to(tl.int64)[None, :] * bias_strides[3]
        inside = real[:, None] if valid is None else real[:, None] & valid[None, :]
        s = s * scale + tl.load(Bias + bias_offset + offsets, mask=inside, other=0.0).to(s.dtype)
    return s.to(tl.float32)


@triton.jit
def head_offset(strides, sequence, head):
    return sequence.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def mask_logits(s, keys, first, stop):
    return tl.where((keys[None, :] >= first[:, None]) & (keys[None, :] < stop[:, None]), s, float("-inf"))


@triton.jit
def shift_for(m):
    """A row that has met no key yet has m = -inf, and must not compute -inf - -inf."""
    return tl.where(m == float("-inf"), 0.0, m)
