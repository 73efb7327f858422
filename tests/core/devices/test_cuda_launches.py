"""On a GPU, work comes in few large launches: chunks of dense attention, and batches of decompositions."""

import pytest
import torch

import headscope
from public_calls import plain
from simulated_cuda import on_one_device, simulated_cuda
from tiny import HEADS, LAYERS, random_ids, tiny_model

DECOMPOSITIONS = ("linalg_svd", "linalg_svdvals", "linalg_qr")


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("backend", ["eager", "reference"])
def test_dense_attention_takes_a_long_sequence_in_one_chunk(backend):
    launches = []
    for length in (16, 256):
        with simulated_cuda() as cuda:
            model = on_one_device(tiny_model("llama"))
            cuda.reset()
            headscope.score_heads(model, random_ids(2, length), backend=backend)
        launches.append(cuda.launches.total())
    assert launches[0] == launches[1]


@pytest.mark.parametrize("form", [{}, {"pool": 3}, {"received": True}])
def test_chunks_on_a_gpu_are_bounded_and_add_up(form, monkeypatch):
    ids, model = random_ids(2, 20), tiny_model("llama")
    expected = headscope.attention_patterns(model, ids, backend="eager", **form)
    launches = []
    for rows in (20, 7):
        monkeypatch.setattr("headscope_kernels.attention.dense._GPU_CHUNK_ELEMENTS", rows * ids.numel() * HEADS)
        with simulated_cuda() as cuda:
            headscope.check(on_one_device(model))  # which verifies the eager route
            cuda.reset()
            found = plain(headscope.attention_patterns(model, ids, backend="eager", **form))
        torch.testing.assert_close(found, plain(expected), equal_nan=True)
        launches.append(cuda.launches["softmax"])
    assert launches[1] - launches[0] == LAYERS * 2 * 2  # two more chunks, for the rows and for the pattern


def own_weights(heads, device):
    q, k, v, o = gaussian(4, 2, heads, 64, 8).to(device)
    return headscope.HeadWeights.from_tensors(q, k, v, o.mT)


ANALYSES = {
    "svd": lambda w: w.qk.svd(3).S.cpu(),
    "svdvals": lambda w: w.ov.svdvals().cpu(),
    "batched svd": lambda w: headscope.batched_svd(w.W_O).S.cpu(),
    "norm": lambda w: w.ov.norm().cpu(),
    "angles": lambda w: headscope.principal_angles(w.W_Q[0], w.W_K[1]).cpu(),
    "composition": lambda w: headscope.composition_scores(w, "K"),
    "diagonal": headscope.diagonal_scores,
    "subspace": lambda w: headscope.subspace_scores(w, 3),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_the_work_does_not_grow_with_the_heads(name):
    work = []
    for heads in (2, 12):
        expected = ANALYSES[name](own_weights(heads, "cpu"))
        with simulated_cuda() as cuda:
            weights = own_weights(heads, "cuda:1")
            cuda.reset()
            found = ANALYSES[name](weights)
        torch.testing.assert_close(found, expected)
        assert not any(cuda.launches[each] for each in DECOMPOSITIONS)
        work.append((cuda.launches, len(cuda.waits)))
    assert work[0] == work[1]


def test_composition_does_not_wait_for_each_pair_of_layers():
    with simulated_cuda() as cuda:
        q, k, v, o = gaussian(4, 9, 2, 16, 4).cuda()
        weights = headscope.HeadWeights.from_tensors(q, k, v, o.mT)
        cuda.reset()
        headscope.composition_scores(weights, "Q")
    assert len(cuda.waits) == 8 + 8 + 1  # the writing layers, the reading layers, and the end


def test_singular_matrices_in_a_batch_get_the_results_of_the_cpu():
    left, right = gaussian(4, 30, 5), gaussian(4, 5, 20, seed=1)
    left[1, :, 3], right[2] = left[1, :, 0], 0
    expected = headscope.Factored(left, right)
    with simulated_cuda():
        found = headscope.Factored(left.cuda(), right.cuda())
        (u, s, vh), norms = [part.cpu() for part in found.svd()], found.norm().cpu()
        with pytest.raises(ValueError, match="finite"):
            headscope.Factored(left.cuda(), right.cuda() / 0).svd()
    torch.testing.assert_close((u, s, vh, norms), (*expected.svd(), expected.norm()))


@pytest.mark.parametrize("backend", [None, "reference"])
def test_singular_values_alone_form_no_vectors(backend):
    left, right = gaussian(3, 200, 8), gaussian(3, 8, 200, seed=1)
    with simulated_cuda() as cuda:
        product = headscope.Factored(left.cuda(), right.cuda())
        cuda.reset()
        found = product.svdvals(backend=backend).cpu()
    torch.testing.assert_close(found, headscope.Factored(left, right).svdvals())
    assert not cuda.launches["linalg_svd"]
    assert cuda.peak < 3 * (left.nbytes + right.nbytes)  # their float64 copies take 2 times, and so would U and V
