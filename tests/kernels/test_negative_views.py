"""A view whose sign is only a flag is read with that sign."""

import torch

import headscope


def flagged(values):
    view = torch.complex(values, -values).conj().imag
    assert view.is_neg()
    return view


def test_the_op():
    q, k, v, bias = torch.randn(4, 1, 2, 8, 8, generator=torch.manual_seed(0))
    expected = headscope.attention(q, k, v, bias=bias)
    torch.testing.assert_close(
        headscope.attention(*map(flagged, (q, k, v)), bias=flagged(bias)), expected, equal_nan=True
    )


def test_the_linear_algebra():
    x = torch.randn(3, 8, 5, generator=torch.manual_seed(0))
    basis = torch.linalg.qr(x[0].T[:, :2]).Q
    torch.testing.assert_close(tuple(headscope.batched_svd(flagged(x))), tuple(headscope.batched_svd(x)))
    torch.testing.assert_close(headscope.project(flagged(x), flagged(basis)), headscope.project(x, basis))
    torch.testing.assert_close(
        headscope.principal_angles(flagged(basis), basis), headscope.principal_angles(basis, basis)
    )
