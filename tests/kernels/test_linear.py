"""`linear` gives torch's result with either library, and the race picks the faster one."""

import contextlib
import itertools
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from headscope_kernels import linear
from headscope_kernels.extension import INSTRUCTION_SETS, C
from headscope_kernels.linear import libraries
from oracle import assert_as_exact_as_torch

pytestmark = pytest.mark.usefixtures("poisoned_memory")
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "tanh": lambda x: F.gelu(x, approximate="tanh"), "relu": F.relu}


@pytest.fixture(params=[*INSTRUCTION_SETS, "torch"])
def library(request, monkeypatch):
    monkeypatch.setenv("HEADSCOPE_MATMUL", "torch" if request.param == "torch" else "headscope")
    monkeypatch.setenv("HEADSCOPE_ISA", "" if request.param == "torch" else request.param)
    monkeypatch.setattr(linear, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(libraries, "EMULATED", {torch.float16, torch.bfloat16})


def weight_of(outputs, inputs, transposed):
    return torch.randn(inputs, outputs).T if transposed else torch.randn(outputs, inputs)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("transposed", [False, True])
def test_values_and_gradients(dtype, rows, transposed):
    torch.manual_seed(0)
    weight = weight_of(160, 128, transposed)
    *operands, slope = (x.to(dtype) for x in (torch.randn(2, rows, 128), weight, torch.randn(160), torch.randn(160)))

    def run(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in operands]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, slope.to(dtype).expand_as(out))

    found = run(linear.linear, dtype)
    for ours, plain, truth in zip(found, run(F.linear, dtype), run(F.linear, torch.float64), strict=True):
        assert ours.dtype == dtype
        assert_as_exact_as_torch(ours, plain, truth, "linear")


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("transposed", [False, True])
def test_every_edge_of_a_tile_gives_the_exact_sum_of_integers(transposed):
    torch.manual_seed(0)
    for rows, inputs, outputs in itertools.product((1, 11, 45, 1030), (1, 17, 257, 530), (1, 67, 279)):
        x, weight, bias = torch.randn(rows, inputs), weight_of(outputs, inputs, transposed), torch.randn(outputs)
        x, weight, bias = (t.mul(4).round() for t in (x, weight, bias))
        assert torch.equal(linear.linear(x, weight, bias), F.linear(x, weight, bias)), (rows, inputs, outputs)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("offset", [0, 1])
def test_bfloat16_gives_the_rounded_sum_of_integers(monkeypatch, isa, offset):
    monkeypatch.setenv("HEADSCOPE_ISA", isa)
    torch.manual_seed(0)
    for rows, inputs, outputs in itertools.product((1, 11, 45, 70), (2, 17, 34, 514, 1060), (1, 67, 279)):
        sizes = (rows, inputs), (outputs, inputs)
        x, weight = (torch.randint(-9, 9, (offset + a * b,)).bfloat16()[offset:].view(a, b) for a, b in sizes)
        bias = torch.randint(-9, 9, (outputs,)).bfloat16()
        truth = F.linear(x.float(), weight.float(), bias.float()).bfloat16()
        assert torch.equal(libraries.our_linear(x, weight, bias), truth), (rows, inputs, outputs)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_activations(name, gated):
    function = ACTIVATIONS[name]
    activation = linear.recognise(function)
    assert (activation.coefficients is None) == (name == "relu")
    z = torch.cat([torch.linspace(-12, 12, 20_006), torch.tensor([-3e38, -1e4, 0, 1e4, 1e38])]).view(-1, 1)
    factor = torch.full((len(z), 21), 0.5) if gated else None
    found = linear.activated_linear(z, torch.ones(21, 1), None, activation, factor)
    truth = function(z.double()).expand(-1, 21) * (0.5 if gated else 1)
    assert ((found - truth).abs() <= 2 * torch.finfo(torch.float32).eps * z.abs()).all()
    assert linear.activated_linear(z * torch.nan, torch.ones(21, 1), None, activation).isnan().all()


def test_a_clipped_gelu_is_not_taken_for_gelu():
    assert linear.recognise(lambda x: F.gelu(x).clamp(max=1000)).coefficients is None


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("outputs", [300, 4200])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(monkeypatch, isa, transposed, outputs):
    monkeypatch.setenv("HEADSCOPE_ISA", isa)
    torch.manual_seed(0)
    x, factor, bias = torch.randn(100, 600), torch.randn(100, outputs), torch.randn(outputs)
    layer = (weight_of(outputs, 600, transposed), bias, linear.recognise(F.gelu).coefficients)
    whole, before = libraries.our_linear(x, *layer, factor), torch.get_num_threads()
    torch.set_num_threads(7)
    parts = [libraries.our_linear(x[5:stop], *layer, factor[5:stop]) for stop in (6, 12, 21, 22, 38, 69, 70)]
    torch.set_num_threads(before)
    assert all(torch.equal(part, whole[5 : 5 + len(part)]) for part in parts)


@pytest.mark.parametrize("rows", [9, 70])
def test_weights_at_an_odd_address(rows):
    x, weight = torch.randn(2, 90, 90, generator=torch.manual_seed(0))
    moved = torch.frombuffer(bytearray(b"\0" + weight.numpy().tobytes()), dtype=torch.float32, offset=1).view(90, 90)
    for ours, plain in ((moved, weight), (moved.T, weight.T)):
        assert torch.equal(libraries.our_linear(x[:rows], ours, None), libraries.our_linear(x[:rows], plain, None))


def test_a_tensor_that_is_negated_only_on_use():
    x = torch.randn(9, 40, dtype=torch.complex64, generator=torch.manual_seed(0))
    assert torch.equal(libraries.our_linear(torch.eye(40), x.conj().imag, None), -x.imag.T)


@pytest.mark.parametrize(
    ("ours", "theirs", "winner"),
    [([2], [1], "torch"), ([1], [2], "headscope"), ([9, 9, 9, 1], [2], "headscope"), ([2], [9, 1], "torch")],
)
def test_the_race_picks_the_faster_library_once(monkeypatch, ours, theirs, winner):
    """Each list holds a library's times on a pretended clock; its last one repeats."""
    clock = [0]

    def taking(times):
        times = itertools.chain(times, itertools.repeat(times[-1]))
        return lambda *_: clock.append(clock[-1] + next(times))

    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    monkeypatch.setattr(libraries, "LIBRARIES", {"headscope": taking(ours), "torch": taking(theirs)})
    monkeypatch.setattr(libraries, "_winners", {})
    x = torch.ones(100, 100)
    assert libraries.choose(x, x) == winner
    runs = len(clock)
    assert (libraries.choose(x[:90], x), len(clock)) == (winner, runs)


@pytest.mark.parametrize("deterministic", [False, True])
def test_repeatable_work_times_nothing(monkeypatch, deterministic):
    monkeypatch.setattr(libraries, "_race", None)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    with contextlib.nullcontext() if deterministic else linear.repeatable():
        assert libraries.choose(torch.ones(77, 3), torch.ones(5, 3)) in libraries.LIBRARIES


@pytest.mark.parametrize("change", [{0: (4, 6)}, {1: None}, {2: (4,)}, {3: (0,)}, {4: (4, 2)}, {5: None}], ids=str)
def test_bad_arguments_to_the_extension_raise(change):
    def run(shapes):
        C.linear(*(shape and np.zeros(shape, np.float32) for shape in shapes.values()), INSTRUCTION_SETS[0], 2)

    shapes = dict(enumerate([(4, 5), (3, 5), (3,), (1,), (4, 3), (4, 3)]))
    run(shapes)
    with pytest.raises(ValueError, match=r"\w"):
        run(shapes | change)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (2, 1, 3, 5), (2, 1, 2, 3, 5), (2, 0, 5)], ids=str)
def test_any_axes_before_the_last(shape):
    x, weight = (
        torch.arange(torch.Size(shape).numel()).float().view(shape[::-1]).permute(*range(len(shape))[::-1]),
        torch.ones(4, 5),
    )
    assert torch.equal(linear.linear(x, weight), F.linear(x, weight))
    found = linear.activated_linear(x, weight, None, linear.recognise(F.silu), F.linear(x, weight))
    torch.testing.assert_close(found, F.silu(F.linear(x, weight)) * F.linear(x, weight))
