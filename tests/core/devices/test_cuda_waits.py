"""The host never waits for a GPU between layers, and large results do not pile up on it."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import headscope
from marks import slow_except
from public_calls import CALLS, IDS, PASSES, plain
from simulated_cuda import DEVICES, on_one_device, simulated_cuda, split_in_two
from tiny import DECODERS, WIDTH, build, random_ids

QUICK_CALLS = ("scores", "patterns", "sweep")


def llama(layers):
    model_type, options = DECODERS["llama"]
    return build(model_type, options | {"num_hidden_layers": layers})


@functools.cache
def waits(call, layers):
    """Where headscope waits: all the places, and those between the end of one block and the start of a later one."""
    between, first_end = [], []

    def start_block(*_):
        between.extend(cuda.waits[first_end[0] :] if first_end else ())

    with simulated_cuda() as cuda:
        model = split_in_two(llama(layers))
        model.model.embed_tokens.register_forward_pre_hook(lambda *_: first_end.clear())
        for block in model.model.layers:
            block.register_forward_pre_hook(start_block)
            block.register_forward_hook(lambda *_: first_end.append(len(cuda.waits)))
        CALLS[call](model)  # the first call also verifies the model, in passes of its own
        first_end.clear()
        cuda.reset()
        CALLS[call](model)
    assert cuda.launches["linear"]
    return [[place for place in places if place.startswith("headscope")] for places in (cuda.waits, between)]


@pytest.mark.parametrize("call", slow_except(PASSES, *QUICK_CALLS))
def test_waits_do_not_grow_with_the_layers(call):
    shallow, deep = (waits(call, layers)[0] for layers in (2, 4))
    assert sorted(deep) == sorted(shallow)


@pytest.mark.parametrize("call", slow_except([*PASSES, "whole sweep", "removal"], *QUICK_CALLS))
def test_nothing_waits_between_layers(call):
    assert waits(call, 4)[1] == []


class MaskedAttention(nn.Module):
    def forward(self, x):
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        return F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2)


def test_a_dense_mask_is_not_read_in_every_layer():
    counts = []
    for layers in (2, 4):
        model = nn.Sequential(nn.Embedding(20, 8), *(MaskedAttention() for _ in range(layers)))
        expected = headscope.score_heads(model, IDS, targets={"third": 2})
        with simulated_cuda() as cuda:
            model.to(DEVICES[0])
            cuda.reset()
            found = headscope.score_heads(model, IDS, targets={"third": 2})
        torch.testing.assert_close(plain(found), plain(expected), equal_nan=True)
        counts.append(len(cuda.waits))
    assert counts[0] == counts[1]


LONG = random_ids(2, 128)
LARGE_RESULTS = {
    "per token": lambda m: headscope.score_heads(m, LONG, per_token=True),
    "patterns": lambda m: headscope.attention_patterns(m, LONG),
    "states": lambda m: headscope.residual_states(m, LONG, at=slice(None)),
}


@pytest.mark.parametrize("call", LARGE_RESULTS)
def test_device_memory_does_not_grow_with_the_layers(call):
    peaks = []
    for layers in (3, 8):
        with simulated_cuda() as cuda:
            model = on_one_device(llama(layers))
            cuda.reset()
            LARGE_RESULTS[call](model)
        peaks.append(cuda.peak)
    one_activation = 4 * LONG.numel() * WIDTH
    assert one_activation < peaks[1] < peaks[0] + one_activation


def test_pinned_memory_is_bounded(monkeypatch):
    expected = LARGE_RESULTS["states"](llama(6))
    monkeypatch.setattr("headscope.core.transfers.MAX_PINNED_BYTES", 1.5 * expected[0].nbytes)
    with simulated_cuda() as cuda:
        found = LARGE_RESULTS["states"](on_one_device(llama(6)))
    torch.testing.assert_close(found, expected)
    assert sum(place.startswith("headscope.core.transfers") for place in cuda.waits) == 3  # after every 2 layers
