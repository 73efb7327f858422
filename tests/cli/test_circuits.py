"""The circuits command."""

import json

import pytest

from headscope.cli import main
from headscope.weights import composition_scores, head_weights
from tiny import tiny_model


def circuits(capsys, *words):
    status = main(["circuits", *map(str, words)])
    return status, *capsys.readouterr()


@pytest.mark.hub
@pytest.mark.slow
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
