"""The faster layers give the model's own result, with each matrix-product library, in tiny models and real ones."""

import pytest
import torch

import headscope
from headscope_kernels import linear
from headscope_kernels.linear import libraries
from tiny import DECODERS, random_ids, tiny_model

each_library = pytest.mark.parametrize("library", libraries.LIBRARIES)


def own_losses(model, ids):
    with torch.no_grad():
        return torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")


@each_library
@pytest.mark.parametrize("family", DECODERS)
def test_tiny_models(family, library, monkeypatch):
    monkeypatch.setenv("HEADSCOPE_MATMUL", library)
    monkeypatch.setattr(linear, "_MIN_MULTIPLICATIONS", 1)
    model, ids = tiny_model(family), random_ids(2, 11)
    torch.testing.assert_close(headscope.evaluate(model, ids)[:, :-1], own_losses(model, ids), atol=2e-5, rtol=1e-5)


@pytest.mark.hub
@pytest.mark.slow
@each_library
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models(name, library, monkeypatch):
    monkeypatch.setenv("HEADSCOPE_MATMUL", library)
    calls, product = [], libraries.LIBRARIES[library]
    monkeypatch.setattr(linear, "LIBRARIES", {library: lambda *a: calls.append(len(a)) or product(*a)})
    model = headscope.load_model(name)
    ids = headscope.repeated_tokens(model, sequences=2, length=20)
    torch.testing.assert_close(headscope.evaluate(model, ids)[:, :-1], own_losses(model, ids), atol=5e-4, rtol=0)
    assert set(calls) == {3, 5}  # without an activation, and with one


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "phi3", "falcon", "gemma2"])
def test_a_long_sequence_passes_through_the_mlp_in_pieces(family, monkeypatch):
    model, ids, products = tiny_model(family), random_ids(1, 64), []
    expected = headscope.score_heads(model, ids)
    monkeypatch.setattr("headscope.engine.speedups.tokens_per_pass", lambda _: 16)

    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                products.append(len(out))
            return out

    with Products():
        found = headscope.score_heads(model, ids)
    assert products.count(16) >= 2 * 2 * 4  # two layers run their MLP, each of two products or more, in four pieces
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-5, rtol=1e-5)


def test_an_mlp_that_does_more_keeps_its_own_forward(monkeypatch):
    model, ids = tiny_model("llama"), random_ids(2, 11)

    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=0.5)) * self.up_proj(x))

    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", clamped)
    torch.testing.assert_close(headscope.evaluate(model, ids)[:, :-1], own_losses(model, ids), atol=2e-5, rtol=1e-5)
