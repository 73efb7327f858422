"""The C++ linear algebra and its PyTorch twin, against NumPy and SciPy in float64."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import threadpoolctl
import torch
from hypothesis import given
from hypothesis import strategies as st

from headscope.weights import Factored, batched_svd, principal_angles, project
from headscope_kernels.extension import C
from headscope_kernels.linalg import load_backend

DTYPES = [torch.float32, torch.float64]
INSTRUCTION_SETS = [isa for isa in C.instruction_sets() if isa != "avx512_bf16"]
SPECTRA = {
    "zero": [0.0] * 12,
    "rank 1": [3.0] + [0.0] * 11,
    "deficient": [5.0, 4.0, 1.0, 0.5] + [0.0] * 8,
    "all tied": [2.0] * 12,
    "some tied": [3.0] * 4 + [1.0] * 8,
    **{f"condition 1e{k}": np.logspace(0, -k, 12).tolist() for k in (2, 4, 5, 6, 10)},
    "tiny": np.logspace(-30, -32, 12).tolist(),
    "huge": np.logspace(30, 28, 12).tolist(),
}


@pytest.fixture(params=[*INSTRUCTION_SETS, "hybrid", "reference"])
def backend(request, monkeypatch):
    if request.param not in INSTRUCTION_SETS:
        return request.param
    monkeypatch.setenv("HEADSCOPE_ISA", request.param)
    return "cpu"


def gaussian(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def orthonormal(*shape, seed=0):
    return torch.linalg.qr(gaussian(*shape, seed=seed)).Q


def assert_svd(result, exact, dtype, scale=None):
    """`result` is the top of the SVD of `exact`: within 4 roundings of float32, or 200 of float64."""
    rank = result.S.shape[-1]
    u, s, vh = (part.double() for part in result)
    truth = torch.from_numpy(np.linalg.svd(exact.numpy(), compute_uv=False))
    rounding = torch.finfo(dtype).eps * (4 if dtype is torch.float32 else 200)
    error = rounding * (truth[..., :1] if scale is None else scale)
    assert {part.dtype for part in result} == {dtype}
    assert ((s - truth[..., :rank]).abs() <= error).all()
    assert (s[..., 1:] <= s[..., :-1]).all()
    assert ((u.mT @ u - torch.eye(rank)).abs() <= rounding).all()
    assert ((vh @ vh.mT - torch.eye(rank)).abs() <= rounding).all()
    assert ((exact @ vh.mT - u * s[..., None, :]).abs() <= error[..., None]).all()
    assert ((u.mT @ exact - s[..., None] * vh).abs() <= error[..., None]).all()
    assert (u.gather(-2, u.abs().argmax(-2, keepdim=True)) > 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_svd_of_hard_spectra(backend, dtype):
    for spectrum in SPECTRA.values():
        values = torch.tensor(spectrum, dtype=torch.float64)
        left, right = (
            (orthonormal(3, 40, 12) * values @ orthonormal(12, 12)).to(dtype),
            gaussian(3, 12, 33, dtype=dtype),
        )
        for rank in (None, 3):
            for matrices in (left, left.mT):
                assert_svd(batched_svd(matrices, rank, backend=backend), matrices.double(), dtype)
            for pair in (Factored(left, right), Factored(left, right).T):
                assert_svd(pair.svd(rank, backend=backend), pair.left.double() @ pair.right.double(), dtype)


@pytest.mark.parametrize("scale", [1e-200, 1e-160, 1e160, 1e200])
def test_float64_whose_squares_leave_its_range(backend, scale):
    left, right = gaussian(2, 30, 5) * scale, gaussian(2, 5, 9) / scale
    assert_svd(batched_svd(left, backend=backend), left, torch.float64)
    assert_svd(Factored(left, right).svd(backend=backend), left @ right, torch.float64)


def test_tensors_that_start_at_any_byte():
    matrix = gaussian(6, 4, dtype=torch.float32)
    shifted = torch.frombuffer(bytearray(b" " + matrix.numpy().tobytes()), dtype=torch.float32, offset=1).view(6, 4)
    torch.testing.assert_close(batched_svd(shifted), batched_svd(matrix), rtol=0, atol=0)


def test_small_singular_values_keep_their_digits(backend):
    matrices = (orthonormal(4, 90, 16) * torch.logspace(0, -6, 16) @ orthonormal(16, 16)).float()
    right = orthonormal(4, 50, 16, seed=1).mT.float()
    for values, exact in [
        (batched_svd(matrices, backend=backend).S, matrices.double()),
        (Factored(matrices, right).svdvals(backend=backend), matrices.double() @ right.double()),
    ]:
        np.testing.assert_allclose(values, np.linalg.svd(exact.numpy(), compute_uv=False)[:, :16], rtol=3e-7)


@pytest.mark.parametrize("shape", [(768, 64), (130, 129), (280, 300), (1, 50), (50, 1), (1, 1)])
def test_svd_at_full_sizes(backend, shape):
    matrices = gaussian(2, *shape, dtype=torch.float32)
    assert_svd(batched_svd(matrices, backend=backend), matrices.double(), torch.float32)


@pytest.mark.parametrize("shape", [(2, 2), (9, 9), (60, 61), (160, 160), (161, 161), (3000, 3), (200, 10), (210, 10)])
def test_float64_svd_on_both_sides_of_each_limit(backend, shape):
    matrices = torch.stack([gaussian(*shape), gaussian(*shape).sign(), torch.eye(*shape, dtype=torch.float64)])
    assert_svd(batched_svd(matrices, backend=backend), matrices, torch.float64)
    assert_svd(batched_svd(matrices[0], 2, backend=backend), matrices[0], torch.float64)


def test_a_graded_float64_matrix_keeps_its_smallest_values(backend):
    values = torch.logspace(0, -40, 6, dtype=torch.float64)
    torch.testing.assert_close(batched_svd(orthonormal(9, 6) * values, backend=backend).S, values, rtol=1e-13, atol=0)


@given(st.tuples(*[st.integers(1, 40)] * 3), st.sampled_from(DTYPES), st.booleans(), st.integers(0, 99), st.data())
def test_svd_of_any_shape_and_strides(sizes, dtype, sparse, seed, data):
    m, k, n = sizes
    left, right = gaussian(2, k, 2 * m, seed=seed).mT[:, ::2], gaussian(2, n, k, seed=seed + 1).mT
    if sparse:  # exact zeros and ties
        left, right = left.mul(0.6).round(), right.mul(0.6).round()
    left, right = left.to(dtype), right.to(dtype)
    rank = data.draw(st.integers(1, min(sizes)))
    scale = (torch.linalg.matrix_norm(left, 2) * torch.linalg.matrix_norm(right, 2)).double()[:, None]
    for backend in ("cpu", "reference"):
        assert_svd(batched_svd(left, rank, backend=backend), left.double(), dtype)
        assert_svd(Factored(left, right).svd(rank, backend=backend), left.double() @ right.double(), dtype, scale)


def test_the_twins_give_the_same_vectors():
    pair = Factored(gaussian(5, 30, 8, dtype=torch.float32), gaussian(5, 8, 20, seed=1, dtype=torch.float32))
    torch.testing.assert_close(pair.svd(backend="cpu"), pair.svd(backend="reference"), rtol=1e-6, atol=1e-6)


def test_of_tied_entries_the_first_is_positive(backend):
    u = batched_svd(torch.tensor([[[0.0], [-1], [1]], [[0], [1], [-1]]]), backend=backend).U
    assert u[:, :, 0].sign().tolist() == [[0, 1, -1]] * 2


def test_batch_shapes_and_dtypes(backend):
    for shape in [(5, 3), (2, 1, 4, 3, 5), (0, 5, 3), (2, 0, 3), (2, 3, 0)]:
        matrices = gaussian(*shape)
        expected = torch.linalg.svd(matrices, full_matrices=False)
        assert [part.shape for part in batched_svd(matrices, backend=backend)] == [part.shape for part in expected]
    half = gaussian(6, 4, dtype=torch.bfloat16).requires_grad_()
    assert_svd(batched_svd(half, backend=backend), half.detach().double(), torch.float32)
    repeated = gaussian(6, 4).expand(3, 6, 4)
    assert_svd(batched_svd(repeated, backend=backend), repeated, torch.float64)


def test_results_do_not_depend_on_threads():
    matrices = gaussian(7, 70, 40, dtype=torch.float32)
    basis, wide = orthonormal(40, 9).float(), orthonormal(40, 33).float()

    def run(_):
        angles = principal_angles(matrices[..., :5], matrices[..., :4])
        projections = project(matrices, basis), project(matrices, wide), project(matrices[0, :2], wide.contiguous())
        return *batched_svd(matrices), *batched_svd(matrices.double()), *projections, angles

    threads, pools = torch.get_num_threads(), threadpoolctl.threadpool_info()
    try:
        torch.set_num_threads(1)
        expected = run(0)
        torch.set_num_threads(3)
        with ThreadPoolExecutor(2) as pool:
            results = [run(0), *pool.map(run, range(4))]
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results, [expected] * 5, rtol=0, atol=0)
    assert [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"] == [
        pool for pool in pools if pool["user_api"] == "blas"
    ]


def test_r_factor_has_the_same_gram_matrix(backend):
    for matrices in (gaussian(3, 30, 7), gaussian(3, 4, 7), torch.zeros(1, 9, 3), torch.ones(1, 9, 3)):
        matrices = matrices.float()
        r = load_backend(matrices.device, backend).r_factor(matrices)
        assert torch.equal(r, r.triu())
        torch.testing.assert_close(r.mT @ r, matrices.mT @ matrices)


@pytest.mark.parametrize("dtype", DTYPES)
def test_projection(backend, dtype):
    for shape, basis_shape in [((13,), (13, 4)), ((2, 150, 203), (203, 131)), ((3, 2, 7, 33), (3, 2, 33, 33))]:
        vectors, basis = gaussian(*shape, dtype=dtype), orthonormal(*basis_shape).to(dtype)
        inside = vectors.double() @ (basis.double() @ basis.double().mT)
        close = {"rtol": 0, "atol": 50 * torch.finfo(dtype).eps, "check_dtype": False}
        torch.testing.assert_close(project(vectors, basis, backend=backend), inside, **close)
        torch.testing.assert_close(project(vectors, basis, keep=False, backend=backend), vectors - inside, **close)
    vectors = gaussian(40, 35, dtype=dtype).T
    assert torch.equal(project(vectors, torch.eye(40, 20), backend=backend), vectors * (torch.arange(40) < 20))
    assert torch.equal(project(vectors, torch.eye(40, 0), keep=False, backend=backend), vectors)


@pytest.mark.parametrize("dtype", DTYPES)
def test_projection_in_every_layout(backend, dtype):
    def layouts(x):
        return x.contiguous(), x.T.contiguous().T, x.repeat_interleave(2, 1)[:, ::2]

    for n, (d, r) in itertools.product((1, 2, 13, 130), ((1, 1), (3, 2), (70, 1), (37, 9), (67, 35))):
        vectors, basis = gaussian(n, d, dtype=dtype), orthonormal(d, r).to(dtype)
        inside = vectors.double() @ basis.double() @ basis.double().T
        for x, columns, keep in itertools.product(layouts(vectors), layouts(basis), (True, False)):
            error = project(x, columns, keep=keep, backend=backend) - (inside if keep else vectors - inside)
            assert error.abs().max() < 50 * torch.finfo(dtype).eps, (n, d, r, x.stride(), columns.stride())


def test_infinity_is_refused_where_the_basis_is_zero(backend):
    with pytest.raises(ValueError, match="NaN or infinity"):
        project(torch.tensor([1.0, 2.0, math.inf]), torch.eye(3, 1), backend=backend)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("r", "s"), [(4, 4), (7, 2), (1, 5)])
def test_principal_angles_of_all_pairs(backend, dtype, r, s):
    first, second = gaussian(2, 3, 15, r, dtype=dtype), gaussian(9, 15, s, seed=1, dtype=dtype)
    expected = [
        [scipy.linalg.subspace_angles(a.double(), b.double())[::-1] for b in second] for a in first.flatten(0, 1)
    ]
    angles = principal_angles(first, second, backend=backend)
    assert angles.shape == (2, 3, 9, min(r, s))
    np.testing.assert_allclose(angles.flatten(0, 1), expected, atol=50 * torch.finfo(dtype).eps)


def test_tiny_and_right_angles(backend):
    angles = torch.tensor([0, 1e-12, 1e-7, 0.5, math.pi / 2], dtype=torch.float64)
    axes = orthonormal(12, 10)
    turned = axes[:, :5] * angles.cos() + axes[:, 5:] * angles.sin()
    torch.testing.assert_close(principal_angles(axes[:, :5], turned, backend=backend), angles, rtol=0, atol=1e-14)


@pytest.mark.parametrize("condition", [1, 1e2, 1e4, 1e6])
@pytest.mark.parametrize("smallest", [1e-5, 0.05])
def test_float32_angles_keep_their_digits_with_skewed_columns(backend, condition, smallest):
    angles, axes = torch.linspace(smallest, 1.5, 6, dtype=torch.float64), orthonormal(30, 12)
    skew = orthonormal(6, 6) * torch.logspace(0, -math.log10(condition), 6) @ orthonormal(6, 6, seed=1)
    first, second = (axes[:, :6] @ skew).float(), (axes[:, :6] * angles.cos() + axes[:, 6:] * angles.sin()).float()
    a, b = (np.linalg.qr(x.double().numpy())[0] for x in (first, second))
    cosines, sines = (np.linalg.svd(x, compute_uv=False) for x in (a.T @ b, b - a @ (a.T @ b)))
    expected = np.arctan2(sines[::-1], cosines)
    np.testing.assert_allclose(principal_angles(first, second, backend=backend), expected, rtol=1.2e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_subspaces_that_must_meet(backend, dtype):
    angles, axes = torch.tensor([0, 0, 0, 1e-3, 1.0], dtype=torch.float64), orthonormal(60, 60)
    turned = torch.cat([axes[:, :3], axes[:, 3:5] * angles[3:].cos() + axes[:, 58:] * angles[3:].sin()], 1)
    pair = axes[:, :58].to(dtype), turned.to(dtype)
    for first, second in (pair, pair[::-1]):
        found = principal_angles(first, second, backend=backend)
        torch.testing.assert_close(found, angles.to(dtype), rtol=0, atol=50 * torch.finfo(dtype).eps)


def test_angles_have_the_axes_of_both_batches(backend):
    for first, second in itertools.product([(), (1,), (3,), (0,), (2, 3)], repeat=2):
        angles = principal_angles(gaussian(*first, 9, 2), gaussian(*second, 9, 4), backend=backend)
        assert angles.shape == (*first, *second, 2)
    assert principal_angles(gaussian(9, 0), gaussian(2, 9, 4), backend=backend).shape == (2, 0)


def test_dependent_columns_are_refused_by_name(backend):
    good, dependent = gaussian(2, 9, 3).float(), (gaussian(9, 2) @ gaussian(2, 3)).float()
    for bad in (dependent, torch.zeros(9, 1), gaussian(9, 10).float()):
        for name, pair in (("first", (bad, good)), ("second", (good, bad))):
            with pytest.raises(ValueError, match=f"columns of {name} are not independent"):
                principal_angles(*pair, backend=backend)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", [(0, 0, 0), (2, 36, 17)])
def test_values_that_are_not_finite_are_refused(backend, value, place):
    good = orthonormal(3, 37, 18).float()
    bad = good.clone()
    bad[place] = value
    for call in (
        lambda: batched_svd(bad, backend=backend),
        lambda: batched_svd(bad.mT.contiguous(), backend=backend),
        lambda: Factored(good, bad.mT).svd(backend=backend),
        lambda: project(bad.mT, good, backend=backend),
        lambda: project(good.mT, bad, backend=backend),
        lambda: principal_angles(good, bad, backend=backend),
    ):
        with pytest.raises(ValueError, match="NaN or infinity"):
            call()


def test_a_basis_must_be_orthonormal(backend):
    basis = orthonormal(20, 5)
    for bad in (1.05 * basis, basis[:, [0, 1, 1]], gaussian(20, 5), 0 * basis):
        with pytest.raises(ValueError, match="orthonormal"):
            project(gaussian(20), bad, backend=backend)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batched_svd(torch.ones(3)), "at least 2 dimensions"),
        (lambda: batched_svd([[1.0]]), "must be a torch tensor"),
        (lambda: batched_svd(torch.ones(3, 2, dtype=torch.complex64)), "not torch.complex64"),
        (lambda: batched_svd(torch.ones(3, 2), 3), "rank must be 1 to 2"),
        (lambda: batched_svd(torch.ones(3, 2), 1.0), "whole number"),
        (lambda: batched_svd(torch.ones(3, 2), backend="lapack"), "unknown backend"),
        (lambda: Factored(torch.ones(3, 2), torch.ones(3, 2)), "factors are"),
        (lambda: project(torch.ones(3, 2), torch.eye(3)), "do not fit"),
        (lambda: principal_angles(torch.eye(3), torch.eye(4)), "3 and 4 dimensions"),
        (lambda: principal_angles(torch.eye(3), torch.ones(3, 2)), "not independent"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_extension_checks_its_own_arguments():
    a, isa = np.ones((1, 4, 3), np.float32), "baseline"
    for call in (
        lambda: C.svd(a, None, None, np.empty((1, 4), np.float32), None, isa, 1),
        lambda: C.svd(a, a, None, np.empty((1, 3), np.float32), None, isa, 1),
        lambda: C.svd(a, None, a, np.empty((1, 3), np.float32), None, isa, 1),
        lambda: C.r_factor(a, np.empty((1, 3, 6), np.float32)[..., ::2], isa, 1),
        lambda: C.project(a, a, a, True, isa, 1),
        lambda: C.cosines(a, a, np.empty((1, 1, 4), np.float32), isa, 1),
        lambda: C.angles(a, a, np.empty((1, 2, 3), np.float32), isa, 1),
    ):
        with pytest.raises(ValueError, match=r"rank|shape|missing|dense|row"):
            call()


@pytest.mark.gpu
def test_cuda_tensors_take_the_twin():
    matrices = gaussian(3, 20, 8, dtype=torch.float32)
    torch.testing.assert_close(batched_svd(matrices.cuda()), batched_svd(matrices), check_device=False)
