"""GPT-2 against the values that Song et al. (2025) released and that TransformerLens gives, and the command."""

import json
import os

import numpy as np
import pytest
import torch

import headscope
from headscope.cli import main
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
from tiny import tiny_model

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


def circuits(capsys, *words):
    status = main(["circuits", *map(str, words)])
    return status, *capsys.readouterr()


def test_the_command_finds_the_circuit(capsys):
    status, out, _ = circuits(capsys, "openai-community/gpt2", "--heads", 4, "--feeders", 1)
    rows = {row[0]: row for row in map(str.split, out.splitlines()[1:5])}
    assert status == 0
    assert [row[2] for row in rows.values()] == ["4.11"] * 4
    assert rows["5.1"][4:] == ["0.102", "5.23", "0.86"]


def test_the_command_with_named_heads_builds_no_model(capsys, monkeypatch, tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("headscope.cli.circuits.load_model", None)
    words = [tmp_path, "--induction", "1.2", "--previous-token", "0.3", "2.0"]
    [link] = json.loads(circuits(capsys, *words, "--json")[1])["links"]
    expected = composition_scores(head_weights(model, rope_distance=24), "K")[0, 3, 1, 2].item()
    assert (link["previous_token_head"], link["induction_head"], link["induction_score"]) == ("0.3", "1.2", None)
    assert link["k_composition"] == pytest.approx(expected)
    assert circuits(capsys, *words)[1].splitlines()[1].split()[:3] == ["1.2", "0.3", f"{expected:.3f}"]
    status, out, error = circuits(capsys, tmp_path, "--induction", "7.0")
    assert (status, out, error.startswith("headscope: unknown head 7.0")) == (1, "", True)


def test_the_command_says_when_there_is_no_circuit(capsys, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    assert circuits(capsys, tmp_path)[1].startswith("No head's induction score reaches 0.2")
    assert "earlier layer" in circuits(capsys, tmp_path, "--induction", "0.1", "--previous-token", "1.1")[1]
