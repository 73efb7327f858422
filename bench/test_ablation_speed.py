"""Ablating each of GPT-2's 144 heads on 4 x 50 tokens, beside TransformerLens's hooks."""

from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch
from transformer_lens.model_bridge import TransformerBridge

import headscope

NAME = "openai-community/gpt2"


@pytest.fixture(scope="module")
def model():
    return headscope.load_model(NAME)


@pytest.fixture(scope="module")
def ids(model):
    return headscope.repeated_tokens(model, sequences=4, length=25, bos=False)


def lens_sweep(bridge, ids):
    def silence(head, z, hook):
        z[:, :, head] = 0

    def loss(hooks):
        return bridge.run_with_hooks(ids, fwd_hooks=hooks, return_type="loss")

    hooks = [(f"blocks.{layer}.attn.hook_z", partial(silence, head)) for layer in range(12) for head in range(12)]
    return torch.stack([loss([hook]) for hook in hooks]).view(12, 12) - loss([])


@pytest.mark.parametrize("tool", ["loss", "last_position", "attribution", "transformer_lens"])
def test_all_heads(timed, model, ids, tool):
    bridge = TransformerBridge.boot_transformers(NAME, device="cpu") if tool == "transformer_lens" else None
    sweep = partial(headscope.ablation_sweep, model, ids, progress=False)
    run = {
        "loss": sweep,
        "last_position": partial(sweep, metric=headscope.logit_difference(ids[:, 0], ids[:, 1])),
        "attribution": partial(headscope.attribute_heads, model, ids, progress=False),
        "transformer_lens": partial(lens_sweep, bridge, ids),
    }[tool]
    effects = timed("ablating all heads", run, 3 if tool == "attribution" else 1)
    if bridge is not None:
        torch.testing.assert_close(sweep(heads=[(5, 1)])["effect"][5, 1], effects[5, 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["zero", "mean"])
def test_how_well_attribution_tracks_the_sweep(model, ids, mode):
    """Run with -s to see the figures."""
    exact, estimate = (
        method(model, ids, mode=mode, progress=False)
        for method in (headscope.ablation_sweep, headscope.attribute_heads)
    )
    for first in (0, 1):
        pair = [result["effect"][first:].flatten() for result in (exact, estimate)]
        pearson, spearman = scipy.stats.pearsonr(*pair)[0], scipy.stats.spearmanr(*pair)[0]
        shared = np.intersect1d(*(effects.topk(10).indices for effects in pair)).size
        print(f"{mode}, from layer {first}: Pearson {pearson:.2f}, Spearman {spearman:.2f}, {shared} of the top 10")
    assert spearman > 0.5


def test_copying_accuracy_without_the_top_induction_heads(model):
    """Song et al.'s sequences, at full size."""
    probe, task = (
        torch.from_numpy(np.random.RandomState(seed).randint(50257, size=(count, 25))).repeat(1, repeats)
        for seed, count, repeats in ((2024, 50, 2), (42, 100, 3))
    )
    scores = headscope.score_heads(model, probe, exclude_first=True, progress=False)
    groups = [scores.top("induction", count) for count in (10, 20)]
    result = headscope.ablation_sweep(model, task, groups=groups, metric="accuracy", at=slice(53, 74), progress=False)
    assert [result.clean, *(result.clean + result.effect).tolist()] == pytest.approx([0.989, 0.554, 0.009], abs=0.002)
