"""Where an edit stands among the user's hooks, and where resampling ends."""

import pytest
import torch

import headscope
from tiny import HEADS, random_ids, tiny_model


def watch_heads(model):
    """The list receives layer 0's outputs [tokens, heads, size] in each pass, as a user's hook sees them."""
    seen = []
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
        lambda _, args: seen.append(args[0][0].unflatten(1, (HEADS, -1)).clone())
    )
    return seen


@pytest.mark.parametrize("run", [lambda model, ids: model(ids), headscope.evaluate], ids=["the user's pass", "ours"])
@torch.no_grad()
def test_a_hook_that_was_there_before_sees_the_ablated_outputs(run):
    model, ids = tiny_model("llama"), random_ids(1, 6)
    seen = watch_heads(model)
    with headscope.ablate(model, ["0.2"]):
        run(model, ids)
    assert seen[-1].ne(0).any(2).any(0).tolist() == [head != 2 for head in range(HEADS)]


def test_a_hook_sees_the_ablated_outputs_while_scoring():
    model = tiny_model("llama")
    seen = watch_heads(model)
    headscope.score_heads(model, random_ids(1, 6), ablate=headscope.Ablation(["0.2"], mode="mean"))
    varies = (seen[-1] != seen[-1][0]).any(2).any(0)
    assert varies.tolist() == [head != 2 for head in range(HEADS)]


@pytest.mark.parametrize("use_cache", [True, False])
@torch.no_grad()
def test_resampling_ends_with_the_prompt(use_cache):
    model, prompt, corrupted = tiny_model("llama"), random_ids(1, 6), random_ids(1, 6, seed=1)
    seen = watch_heads(model)
    with headscope.ablate(model, ["0.2"], mode="resample", reference=corrupted):
        seen.clear()
        written = model.generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False, use_cache=use_cache)
    found = torch.cat(seen[-3:]) if use_cache else seen[-1]
    model(written[:, :-1])  # the first layer's outputs depend on no ablation
    expected = seen[-1]
    model(corrupted)
    expected[:6, 2] = seen[-1][:, 2]
    torch.testing.assert_close(found, expected)
