"""`removal`, `shuffle` and `bridge`: the paper's effects in GPT-2 at a tiny size, and the mechanics on tiny models."""

import json

import pytest
import torch

import headscope
from headscope import tasks
from headscope.cli import main
from headscope.studies import run_bridge, run_removal, run_shuffle
from letters import letter_tokenizer
from tiny import HEADS, LAYERS, VOCAB, build, tiny_model


def test_copying_needs_the_top_induction_heads_and_not_random_ones(gpt2, tmp_path):
    results = run_removal(tmp_path, model=gpt2, preset="tiny", tasks=["copying", "ioi"])
    summary = results["summary"]
    assert summary["copying"] > 0.9
    assert summary["copying_top"] < 0.2
    assert summary["copying_random"] > 0.6
    assert summary["ioi"] > results["curves"]["tasks"]["ioi"]["chance"] == 0.5
    assert {"5.1", "5.5", "6.9"} <= set(results["curves"]["heads"][:5])


def test_heads_of_the_circuit_can_stand_in_for_each_other(gpt2, tmp_path):
    results = run_shuffle(tmp_path, model=gpt2, preset="tiny")
    summary, curves = results["summary"], results["curves"]
    assert min(summary["qk_inside"], summary["ov_inside"]) > 0.9
    assert max(summary["qk_outside"], summary["ov_outside"]) < summary["clean"] - 0.2
    assert sorted(curves["shuffles"]["qk_inside"]["donors"][0]) == sorted(curves["heads"]["induction"])
    assert not set(curves["shuffles"]["ov_outside"]["donors"][0]) & set(curves["heads"]["previous_token"])


def test_copying_runs_through_the_bridge_and_not_through_a_random_subspace(gpt2, tmp_path):
    summary = run_bridge(tmp_path, model=gpt2, preset="tiny")["summary"]
    assert (summary["rank"], summary["circuit_found"]) == (50, 1)
    assert min(summary["keep"], summary["key_random_remove"]) > 0.7
    assert max(summary["remove"], summary["key_random_keep"]) < 0.2
    assert summary["best_diagonal"] == pytest.approx(5.226, abs=1e-3)
    assert summary["mean_diagonal"] > 3 * abs(summary["diagonal_random_heads"])
    assert summary["mean_subspace"] > summary["subspace_random_heads"] > summary["subspace_gaussian"]


def test_the_probe_may_be_square_as_the_default_one_is(tmp_path):
    model, probe = tiny_model("llama"), tasks.copying_probe(VOCAB, 12, length=6, seed=2024)
    assert probe["input_ids"].shape == (12, 12)
    curves = run_shuffle(tmp_path, model=model, preset="tiny", probe_sequences=12, pattern=6, heads=2)["curves"]
    pattern = headscope.attention_patterns(model, probe, [(1, 0)])[1, 0][:, 6:, 1:]
    expected = (pattern / pattern.sum(-1, keepdim=True)).diagonal(dim1=1, dim2=2).mean()
    assert curves["head_scores"]["induction"][1][0] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.slow
def test_removal_runs_every_task_and_reads_a_file_of_problems(tmp_path):
    model, tokenizer, path = tiny_model("llama"), letter_tokenizer(), tmp_path / "problems.jsonl"
    path.write_text("\n".join(json.dumps({"question": f"{n}?", "answer": f"#### {n}"}) for n in range(3)))
    options = {"preset": "tiny", "counts": [3, 99], "gsm8k_file": path, "seed": 1}
    results = run_removal(tmp_path / "out", model=model, tokenizer=tokenizer, **options)
    curves = results["curves"]["tasks"]
    assert len(curves) == 8
    assert (curves["ioi"]["counts"], curves["gsm8k"]["counts"]) == ([0, 3, LAYERS * HEADS], [0, LAYERS * HEADS])
    with headscope.ablate(model, results["curves"]["heads"][:3]):
        expected = tasks.evaluate(model, tasks.ioi(tokenizer, 4, symbols=True, seed=1)).probability
    line = curves["ioi_symbols"]["probability"]
    assert line["top"][1] == pytest.approx(expected, rel=1e-4)
    assert line["mean"][2] == pytest.approx(line["top"][2], rel=1e-4)  # with all heads gone, the order is nothing
    with pytest.raises(ValueError, match="set tasks=copying"):
        run_removal(tmp_path / "other", model=model, preset="tiny")


@pytest.mark.slow
def test_the_command_on_a_small_model_with_rope_and_no_circuit(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "model")
    for study in ("bridge", "shuffle"):
        words = ["study", study, "--out", tmp_path / study, "--model", tmp_path / "model", "--preset", "tiny"]
        assert main(list(map(str, words))) == 0
    results = json.loads((tmp_path / "bridge" / "results.json").read_text())
    assert (results["summary"]["circuit_found"], results["curves"]["ranks"]) == (0, [10, 48])
    assert all((tmp_path / "bridge" / name).stat().st_size for name in results["figures"])
    # At full rank, keeping is no edit at all.
    clean = tasks.evaluate(model, tasks.copying(VOCAB, 2, length=12)).probability
    assert results["curves"]["projections"]["key"]["keep"]["probability"][-1] == pytest.approx(clean, rel=1e-3)
    assert torch.tensor(results["curves"]["diagonal"]).shape == (9, 9)


def test_half_of_the_heads_that_exist_stay_outside_the_circuit(tmp_path):
    model = build("lfm2", {"intermediate_size": 32, "num_key_value_heads": 2, "full_attn_idxs": [1]})
    heads = run_shuffle(tmp_path, model=model, preset="tiny", threshold=100)["curves"]["heads"]
    assert list(map(len, heads.values())) == [HEADS // 2] * 2
