"""The Triton kernels' shared parts: loading one head's tiles, choosing them, and summing their rows."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
NO_KEY = tl.constexpr(2**30)
LANES = tl.constexpr(8)  # on NVIDIA's tensor cores, keys this far apart in a row are held by the same thread


@triton.jit
def load_rows(base, strides, rows, valid, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """[rows, BLOCK] of one head of q, k or v: zero past SIZE, and where `valid` (if not None) is false."""
    dims = tl.arange(0, BLOCK)
    pointers = base + rows.to(tl.int64)[:, None] * strides[2] + dims.to(tl.int64)[None, :] * strides[3]
    if valid is None and SIZE >= BLOCK:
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
def inner_tiles(first, stop, begin, end, BLOCK_N: tl.constexpr):
    """Of the tiles from `begin` on, the stretch that every row with a key sees whole. It needs no mask."""
    inner_begin = begin + tl.cdiv(tl.max(tl.where(first < stop, first, begin)) - begin, BLOCK_N) * BLOCK_N
    inner_end = tl.min(tl.where(first < stop, stop, end))
    return inner_begin, inner_begin + tl.maximum(inner_end - inner_begin, 0) // BLOCK_N * BLOCK_N


@triton.jit
def lane_sums(tile):
    """[rows, LANES] partial sums of each row, for which no thread needs another's values."""
    return tl.sum(tl.reshape(tile, [tile.shape[0], tile.shape[1] // LANES, LANES]), 1)


@triton.jit
def strips(tile):
    """The tile as a tuple of [rows, LANES], from left to right. No value moves between threads.

    A sum of products over strips takes one multiply-add a term, where the tree of `tl.sum` takes one and a half.
    """
    parts = (tile,)
    for level in tl.static_range(1, 6):
        if tile.shape[1] >> level >= LANES:
            halves = ()
            for n in tl.static_range(len(parts)):
                pair = tl.reshape(parts[n], [tile.shape[0], 2, tile.shape[1] >> level])
                halves += tl.split(tl.permute(pair, 0, 2, 1))
            parts = halves
    return parts


@triton.jit
def head_offset(strides, sequence, head):
    return sequence.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
