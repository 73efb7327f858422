"""The extension's threads: torch's OpenMP runtime, and the team of its own that it falls back on."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import headscope
from headscope.weights import batched_svd
from headscope_kernels.extension import INSTRUCTION_SETS, USES_OPENMP, C, find_openmp
from headscope_kernels.linear.libraries import our_linear

needs_openmp = pytest.mark.skipif(not USES_OPENMP, reason="this build or this torch has no OpenMP")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork and thread ids")


@pytest.fixture
def own_team():
    assert not C.use_openmp(0)
    yield
    C.use_openmp(find_openmp())


def entropy(threads, heads=16, length=256):
    """Of uniform attention, which is log(length). It runs none of torch's parallel code."""
    q = torch.zeros(1).expand(1, heads, length, 64)
    ranges = torch.tensor([0, length], dtype=torch.int32).expand(1, length, 2)
    result = np.zeros((1, heads, length), np.float32)
    settings = {"scale": 1.0, "softcap": 0.0, "first_query": 0, "exclude_first": False, "isa": INSTRUCTION_SETS[0]}
    C.attention_rows(q=q, k=q, key_ranges=ranges, entropy=result, threads=threads, **settings)
    return result


def processor_seconds():
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}


def threads_that_work(count):
    """The threads that the system charges for a run of calls. On a loaded machine it takes more calls."""
    before = processor_seconds()
    for _ in range(200):
        entropy(count, length=1024)
        busy = {thread for thread, seconds in processor_seconds().items() if seconds - before.get(thread, 0) > 0.05}
        if len(busy) >= count:
            break
    return busy


def test_torchs_openmp_is_found():
    assert find_openmp() or not torch.backends.openmp.is_available()


@on_linux
@needs_openmp
def test_torchs_own_threads_do_the_work():
    torch.set_num_threads(3)
    torch.ones(1 << 20).exp()
    torchs = set(processor_seconds())
    assert len(threads_that_work(3) & torchs) >= 3
    assert set(processor_seconds()) <= torchs


@on_linux
@pytest.mark.usefixtures("own_team")
def test_without_openmp_every_thread_works_and_stays_for_the_next_call():
    def in_a_new_thread():
        others = set(processor_seconds()) - {threading.get_native_id()}
        return threads_that_work(3) - others, threads_that_work(3) - others

    with ThreadPoolExecutor(1) as pool:
        first, second = pool.submit(in_a_new_thread).result()
    assert len(first) == 3
    assert second == first


@pytest.mark.usefixtures("own_team")
def test_same_bits_for_every_thread_count_and_beside_other_callers():
    q, weight, matrices = torch.randn(1, 2, 300, 16), torch.randn(200, 16), torch.randn(7, 30, 20)

    def run(threads):
        torch.set_num_threads(threads)
        x = q.clone().requires_grad_()
        out, scores = headscope.attention(x, x, x, scores=["entropy"])
        out.backward(q)
        return out, scores, x.grad, our_linear(q[0, 0], weight, None), *batched_svd(matrices)

    expected = run(1)
    with ThreadPoolExecutor(3) as pool:
        results = [run(2), run(7), run(3), *pool.map(run, [3] * 5)]
    torch.testing.assert_close(results, [expected] * 8, atol=0, rtol=0)


@pytest.mark.usefixtures("own_team")
def test_an_error_on_any_thread_reaches_the_caller():
    torch.set_num_threads(4)
    for place in range(12):
        matrices = torch.randn(12, 40, 40)
        matrices[place, 0, 0] = torch.nan
        with pytest.raises(ValueError, match="NaN"):
            batched_svd(matrices)
    np.testing.assert_allclose(entropy(4), np.log(256), rtol=1e-6)


@pytest.mark.parametrize("fixture", ["own_team", None], ids=["own", "default"])
def test_a_signals_handler_may_call_a_kernel_and_end_the_call(fixture, request):
    if fixture:
        request.getfixturevalue(fixture)
    inner = []

    def handler(*_):
        inner.append(entropy(2))
        raise InterruptedError

    before = signal.signal(signal.SIGUSR1, handler)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1])
    try:
        timer.start()
        with pytest.raises(InterruptedError):
            entropy(2, heads=4096, length=4096)  # a minute's work
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)
    np.testing.assert_allclose([*inner, entropy(2)], np.log(256), rtol=1e-6)


@on_linux
@pytest.mark.usefixtures("own_team")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_starts_a_team_of_its_own():
    expected = entropy(3)
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        signal.alarm(60)
        os._exit(0 if np.array_equal(entropy(3), expected) and len(threads_that_work(3)) == 3 else 1)
    finally:
        os._exit(2)
