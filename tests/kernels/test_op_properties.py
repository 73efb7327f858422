"""Seeded random shapes, strides, masks and dtypes against the float64 oracle. `--hypothesis-profile long` runs more."""

import math
import os
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from headscope_kernels.attention import Logits, PatternRequest, Request, load_backend
from headscope_kernels.attention.masks import key_ranges
from oracle import assert_as_exact_as_torch, dense_attention, dense_weights
from routes import GPU, INSTRUCTION_SETS, LARGE_ROUTES, attend, device_of

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def inside_nan(values, order, step):
    """The same values, with axes stored in `order`, every `step`-th element, in a buffer that is otherwise NaN."""
    stored = values.permute(order)
    buffer = torch.full([size + 2 for size in stored.shape[:3]] + [stored.shape[3] * step + 2], math.nan)
    view = buffer.to(values.dtype)[1:-1, 1:-1, 1:-1, 1:-1:step]
    return view.copy_(stored).permute(torch.tensor(order).argsort().tolist())


@st.composite
def problems(draw, longest):
    def maybe(strategy):
        return draw(strategy) if draw(st.integers(0, 2)) == 1 else None

    random = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    batch, kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(st.sampled_from([2, 3, 1]))
    heads = kv_heads * group
    length = draw(st.sampled_from([n for n in (113, 33, 64, 65, 129, 203, 577, 17, 1) if n <= longest]))
    size = draw(st.sampled_from([64, 8, 21, 40, 80, 128, 256, 1]))
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    q, k, v = (
        torch.randn(batch, count, length, width, generator=random)
        for count, width in ((heads, size), (kv_heads, size), (kv_heads, maybe(st.integers(1, 256)) or size))
    )
    options = {
        "causal": not maybe(st.just(True)),
        "lengths": maybe(st.just(torch.randint(length + 1, (batch,), generator=random))),
        "window": maybe(st.sampled_from([4, 70, 1, 150])),
        "softcap": maybe(st.sampled_from([2.0, 50.0])),
        "scale": maybe(st.just(0.3)),
        "sinks": maybe(st.just(torch.randn(heads, generator=random))),
        "bias": maybe(st.just(torch.randn(heads, length, length, generator=random).to(dtype))),
        "exclude_first": bool(maybe(st.just(True))),
    }
    # Repeats must be many: on a score with one or two rows, the oracle's rule would compare two single roundings.
    tokens = torch.randint(draw(st.sampled_from([12, 3])), (batch, length), generator=random)
    layout = draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 3, 1)])), draw(st.sampled_from([1, 1, 2]))
    return [x.to(dtype) for x in (q * draw(st.sampled_from([1, 3])), k, v)], tokens, options, layout


def longest_for(route):
    return 129 if route == "triton" and not GPU else 577  # the interpreter is slow


@pytest.mark.parametrize("route", LARGE_ROUTES)
def test_output_and_scores_are_as_exact_as_plain_torch(route):
    misses = []

    @given(problems(longest_for(route)))
    def attempt(problem):  # a long run goes on past a miss, to list them all
        try:
            check_problem(route, *problem)
        except AssertionError as error:
            q = problem[0][0]
            misses.append(f"{q.dtype} {list(q.shape)} {error}")

    attempt()
    assert not misses, "\n".join(misses)


def check_problem(route, operands, tokens, options, layout):
    hostile = [inside_nan(x, *layout) for x in operands]
    for b, length in enumerate([] if options["lengths"] is None else options["lengths"]):
        for x in hostile:
            x[b, :, length:] = math.nan
    got = attend(route, *hostile, tokens, **options)
    truth, plain = (dense_attention(*operands, tokens, dtype=d, **options) for d in (torch.float64, operands[0].dtype))
    assert got["out"].dtype == operands[0].dtype
    for name in truth:
        assert_as_exact_as_torch(got[name], plain[name], truth[name], name)


@pytest.mark.parametrize("route", LARGE_ROUTES)
@given(data=st.data())
def test_patterns_match_the_dense_weights(route, data):
    (q, k, _), _, options, _ = data.draw(problems(min(longest_for(route), 203 if route != "triton" or GPU else 65)))
    batch, heads, length, size = q.shape
    exclude_first, device = options.pop("exclude_first"), device_of(route)
    truth = dense_weights(q, k, dtype=torch.float64, **options)
    lengths = torch.full((batch,), length) if options["lengths"] is None else options["lengths"]
    chosen = torch.tensor([heads - 1, 0])
    queries = torch.randint(-1, length, (batch, data.draw(st.sampled_from([70, 5]))), generator=torch.manual_seed(0))
    query_pool, key_pool = data.draw(st.sampled_from([(1, 1), (64, 64), (3, 3), (70, 1), (24, 100), (8, 8)]))
    shift, top = torch.arange(batch) * 7 % key_pool, data.draw(st.sampled_from([5, 1, 70]))

    ranges = key_ranges(length, lengths, causal=options["causal"], window=options["window"], query_lengths=lengths)
    bias, sinks = (None if x is None else x.to(device) for x in (options["bias"], options["sinks"]))
    bias = None if bias is None else bias.expand(batch, -1, -1, -1)
    scale = options["scale"] or size**-0.5
    logits = Logits(q.to(device), k.to(device), ranges.to(device), scale, options["softcap"], bias, sinks)
    indices = [x.int().to(device) for x in (chosen, queries, shift)]
    asked = PatternRequest(*indices, query_pool, key_pool), PatternRequest(*indices[:2], indices[2] * 0, top=top)
    with patch.dict(os.environ, {"HEADSCOPE_ISA": route} if route in INSTRUCTION_SETS else {}):
        backend = load_backend("cpu" if route in INSTRUCTION_SETS else route)
        pooled, largest = backend(logits, None, Request(exclude_first=exclude_first, patterns=asked))[1].patterns

    rows = F.pad(truth, (0, 0, 0, 1))[torch.arange(batch)[:, None, None], chosen[:, None], queries[:, None]]
    lines, columns = pooled.weights.shape[2:]
    for b in range(batch):
        margins = (int(shift[b]), columns * key_pool - length - int(shift[b]), 0, lines * query_pool - rows.shape[2])
        cells = F.pad(rows[b], margins).view(-1, lines, query_pool, columns, key_pool).sum((2, 4))
        torch.testing.assert_close(pooled.weights[b].cpu().double(), cells, atol=2e-5, rtol=1e-5)
    weights, keys = largest.weights.cpu().double(), largest.keys.cpu().long()
    rows = F.pad(rows, (0, top))  # key -1 reads a zero
    torch.testing.assert_close(weights, rows.topk(top).values, atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(weights, rows.take_along_dim(keys % rows.shape[3], 3), atol=2e-5, rtol=1e-5)
    assert torch.equal(keys < 0, weights == 0)
