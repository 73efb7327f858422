"""The C++ extension on its own: it checks what it is given, and can be interrupted."""

import signal
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import headscope
from headscope_kernels.attention.copies import NO_COPY, find_copies, reference_copies
from headscope_kernels.extension import INSTRUCTION_SETS, C, buffer


def floats(*shape):
    return np.zeros(shape, np.float32)


def ints(*shape):
    return np.zeros(shape, np.int32)


def shared():
    logits = {"q": floats(2, 4, 5, 8), "k": floats(2, 2, 5, 8), "key_ranges": ints(2, 5, 2), "scale": 1.0}
    return logits | {"softcap": 0.0, "first_query": 0, "exclude_first": False, "isa": INSTRUCTION_SETS[0], "threads": 2}


def rows():
    return shared() | {"v": floats(2, 2, 5, 3), "out": floats(2, 4, 5, 3), "entropy": floats(2, 4, 5)}


def pattern():
    return shared() | {"heads": ints(1), "queries": ints(2, 3), "weights": floats(2, 1, 3, 5)}


@pytest.mark.parametrize(
    "change",
    [
        {"q": None},
        {"q": floats(2, 4, 5)},
        {"q": floats(2, 4, 5, 8, 1)},
        {"q": floats(2, 4, 5, 8).astype(np.int64)},
        {"q": np.zeros(1281, np.uint8)[1:].view(np.float32).reshape(2, 4, 5, 8)},
        {"q": floats(2, 4, 5, 300), "k": floats(2, 2, 5, 300)},
        {"k": floats(2, 3, 5, 8)},
        {"k": floats(2, 0, 5, 8)},
        {"v": floats(2, 2, 4, 3)},
        {"out": None},
        {"out": floats(2, 4, 4, 3)},
        {"out": floats(2, 4, 5, 6)[..., ::2]},
        {"entropy": torch.zeros(1).expand(2, 4, 5)},
        {"key_ranges": ints(2, 4, 2)},
        {"targets": ints(2, 2, 5), "targets_mass": floats(1, 2, 4, 5)},
        {"tokens": ints(1, 2, 4), "tokens_mass": floats(2, 2, 4, 5)},
        {"tokens": ints(1, 2, 5), "tokens_mass": floats(2, 2, 4, 5), "first_query": 1},
        {"tokens": ints(2, 2, 5), "tokens_mass": floats(2, 2, 4, 5)},
        {"key_sets": ints(1, 2, 5) > 0},
        {"key_sets": ints(1, 2, 4) > 0, "key_sets_mass": floats(1, 2, 4, 5)},
        {"entropi": floats(2, 4, 5)},
        {"first_query": -1},
        {"sinks": floats(3)},
        {"blocked_rows": ints(2, 4, 5)},
        {"blocked_rows": ints(2, 4, 5), "blocked_keys": ints(2, 4)},
        {"scale": 0.0},
        {"isa": "z80"},
    ],
    ids=lambda change: "+".join(change),
)
def test_bad_rows_arguments_raise(change):
    C.attention_rows(**rows())
    with pytest.raises(ValueError, match=r"\w"):
        C.attention_rows(**rows() | change)


@pytest.mark.parametrize(
    "change",
    [
        {"heads": ints(1) + 4},
        {"queries": None},
        {"weights": floats(2, 1, 3, 4)},
        {"lines": ints(2, 2)},
        {"columns": ints(2, 4)},
        {"keys": ints(2, 1, 3, 5), "lines": ints(2, 3)},
        {"key_weights": floats(2, 4, 4)},
        {"query_weights": floats(2, 1, 5)},
        {"gradient": floats(2, 4, 5, 3)},
        {"gradient": floats(2, 4, 5, 3), "values": floats(2, 2, 5, 4)},
    ],
    ids=lambda change: "+".join(change),
)
def test_bad_pattern_arguments_raise(change):
    C.attention_rows(**pattern())
    with pytest.raises(ValueError, match=r"\w"):
        C.attention_rows(**pattern() | change)


def test_positions_out_of_range_read_nothing():
    extremes = np.array([-(2**31), 2**31 - 1], np.int32)
    wide = {"key_ranges": ints(2, 5, 2) + extremes}
    arguments = (
        rows() | wide | {"targets": ints(2, 2, 5) + extremes[:, None, None], "targets_mass": floats(2, 2, 4, 5) + 1}
    )
    C.attention_rows(**arguments)
    assert np.allclose(arguments["entropy"], np.log(5))
    assert not arguments["targets_mass"].any()
    for name, size in (("queries", 3), ("lines", 3), ("columns", 5)):
        arguments = pattern() | wide | {name: ints(2, size) + extremes[:, None]}
        C.attention_rows(**arguments)
        assert not arguments["weights"].any()


@pytest.fixture
def ctrl_c_raises():
    """A process that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_ends_a_call_that_would_take_minutes():
    torch.set_num_threads(2)
    q = torch.zeros(64).expand(1, 4096, 4096, 64)
    timer = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    start = time.process_time()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        headscope.attention(q, q, q[..., :1], scores=[])
    timer.join()
    # Python raises after a call that ran to its end, too: that takes over 20 s on a fast core.
    assert time.process_time() - start < 8


@pytest.mark.parametrize("find", [find_copies, reference_copies])
@given(st.lists(st.sampled_from([0, 1, 7, -1, 2**32, 2**63 - 1, -(2**63)]), min_size=1, max_size=40))
def test_copies_of_ids_of_any_size(find, ids):
    copies = find(torch.tensor([ids, ids]).T.contiguous().T)
    earlier = [[j for j in range(i) if ids[j] == token] for i, token in enumerate(ids)]
    assert copies.latest.tolist() == [[max(places, default=NO_COPY) for places in earlier]] * 2
    assert copies.labels.tolist() == [[sorted(set(ids)).index(token) for token in ids]] * 2


def test_bad_copies_arguments_raise():
    with pytest.raises(ValueError, match="latest has shape"):
        C.copies(np.zeros((2, 5), np.int64), ints(2, 4), ints(2, 5), -1, 1)


def test_a_tensor_with_no_memory_is_refused():
    with pytest.raises(TypeError, match="plain tensors, not a FakeTensor"):
        buffer(FakeTensorMode().from_tensor(torch.ones(4, 3)[1:]))
