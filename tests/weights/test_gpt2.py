"""GPT-2 against the values that Song et al. (2025) released and that TransformerLens gives."""

import os

import numpy as np
import pytest
import torch

import headscope
from headscope.models.loading import load_tokenizer
from headscope.weights import (
    bridge_subspace,
    composition_scores,
    diagonal_scores,
    head_weights,
    project_heads,
    select_heads,
    shuffle_heads,
    singular_tokens,
    subspace_scores,
)
from headscope_kernels.linear import linear

# The paper's 100 sequences take half a minute. The margin is 0.02 for those, and grows with the sampling error.
SEQUENCES = int(os.environ.get("HEADSCOPE_COPYING_SEQUENCES", "20"))
RELEASED_INDUCTION_HEADS = ["5.1", "6.9", "5.5", "7.2", "7.10", "5.8", "5.0", "8.1", "7.11", "9.6"]


def repeated(seed, sequences, repeats):
    return torch.from_numpy(np.random.RandomState(seed).randint(0, 50257, (sequences, 25))).repeat(1, repeats)


@torch.no_grad()
def copying_accuracy(model, sequences):
    """The paper's task: 25 random ids three times over, scored at queries 53 to 73."""
    ids = repeated(42, 100, 3)[:sequences]
    states = torch.cat([model.transformer(each[:, :74], use_cache=False)[0][:, 53:] for each in ids.split(20)])
    guesses = torch.cat([linear(each, model.lm_head.weight).argmax(-1) for each in states.split(10)])
    return (guesses == ids[:, 54:]).float().mean().item()


@pytest.fixture(scope="module")
def weights(gpt2):
    return head_weights(gpt2)


@pytest.fixture(scope="module")
def scores(gpt2):
    return headscope.score_heads(gpt2, repeated(2024, 50, 2), exclude_first=True)


@pytest.fixture(scope="module")
def selected(weights, scores):
    return select_heads(weights, scores.top("previous_token", 25), scores.top("induction", 25))


def test_scores_of_the_best_known_pair(weights):
    pair = {"writers": ["4.11"], "readers": ["5.1"]}
    assert composition_scores(weights, "K")[4, 11, 5, 1] == pytest.approx(0.1019, abs=5e-5)
    assert diagonal_scores(weights, **pair).item() == pytest.approx(5.226, abs=5e-4)
    assert subspace_scores(weights, **pair).item() == pytest.approx(0.858, abs=5e-4)


def test_selection_finds_the_released_heads(selected):
    assert selected[0][0] == (4, 11)
    assert list(map(str, selected[1])) == RELEASED_INDUCTION_HEADS


@pytest.mark.parametrize(("keep", "released"), [(False, 0.051), (True, 0.847)])
def test_copying_runs_through_the_bridge(gpt2, weights, scores, keep, released):
    basis = bridge_subspace(weights, RELEASED_INDUCTION_HEADS)
    assert basis.shape == (768, 50)
    with project_heads(gpt2, scores.top("induction", 36), basis, keep=keep):
        assert copying_accuracy(gpt2, SEQUENCES) == pytest.approx(released, abs=0.02 * (100 / SEQUENCES) ** 0.5)


def test_induction_heads_can_swap_among_themselves_only(gpt2):
    with shuffle_heads(gpt2, RELEASED_INDUCTION_HEADS, "QK"):
        assert copying_accuracy(gpt2, 8) > 0.9
    with shuffle_heads(gpt2, RELEASED_INDUCTION_HEADS, "QK", inside=False):
        assert copying_accuracy(gpt2, 8) < 0.6


def test_singular_tokens_come_as_text(weights):
    table = singular_tokens(weights, "9.9", directions=1, top=2)
    tokenizer = load_tokenizer("openai-community/gpt2")
    assert table.token.tolist() == [tokenizer.decode([token]) for token in table.token_id]
