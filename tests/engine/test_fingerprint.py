"""Scores of different weights do not merge, and those of the same weights do."""

import copy
import subprocess
import sys

import pytest
import torch

import headscope
from headscope.engine.fingerprint import fingerprint
from headscope.engine.survey import Survey
from tiny import HEADS, WIDTH, random_ids, tiny_model

IDS = random_ids(2, 9)


def test_an_edited_copy_does_not_merge_and_a_plain_one_does():
    model = tiny_model("gpt2")
    scores, other = headscope.score_heads(model, IDS), copy.deepcopy(model)
    assert (scores + headscope.score_heads(other, IDS)).info["weights"] == scores.info["weights"]
    with torch.no_grad():
        other.transformer.h[0].mlp.c_fc.weight[7, 3] += 1e-3
    with pytest.raises(ValueError, match="differ in weights"):
        scores + headscope.score_heads(other, IDS)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "falcon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_uncounted_edit_of_any_heads_rows_or_columns_shows(family, dtype):
    model = tiny_model(family).to(dtype)
    clean, size = fingerprint(model, HEADS), 16 if family == "llama" else 8
    matrices = [
        w.data for name, w in model.named_parameters() if ".1." in name and "att" in name and "norm" not in name
    ]
    bands = [band for w in matrices for axis in range(w.dim()) for band in w.split(size, axis)]
    assert len(bands) >= 4 * HEADS
    for band in bands:
        band.neg_()
        assert fingerprint(model, HEADS) != clean
        band.neg_()
        assert fingerprint(model, HEADS) == clean


@pytest.mark.parametrize("trained", ["", "ln_"])
def test_a_fused_optimisers_step_shows(trained):
    model = tiny_model("gpt2")
    optimizer = torch.optim.AdamW([w for name, w in model.named_parameters() if trained in name], 1e-5, fused=True)
    before = headscope.score_heads(model, IDS)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    with pytest.raises(ValueError, match="differ in weights"):
        before + headscope.score_heads(model, IDS)


def test_weights_that_did_not_change_are_not_read_again(monkeypatch):
    with torch.inference_mode():
        model = tiny_model("llama")
    first = fingerprint(model, HEADS)
    monkeypatch.setattr(torch.Tensor, "sum", lambda *args, **kwargs: pytest.fail("all weights were read"))
    with torch.autocast("cpu"):
        assert fingerprint(model, HEADS) == first


@pytest.mark.slow
def test_switching_an_adapter_off_shows():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), config)
    adapted = headscope.score_heads(model, IDS)
    with model.disable_adapter(), pytest.raises(ValueError, match="differ in weights"):
        adapted + headscope.score_heads(model, IDS)
    assert headscope.score_heads(model, IDS).info == adapted.info


@pytest.mark.slow
def test_one_checkpoint_merges_across_processes(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "model")
    command = [sys.executable, "-m", "headscope", "score", tmp_path / "model", "--out", tmp_path / "scores"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    here, there = headscope.score_heads(tmp_path / "model"), headscope.load(tmp_path / "scores")
    assert (here + there).info["weights"] == here.info["weights"] == there.info["weights"] is not None


def test_only_a_changed_weight_is_read_again(monkeypatch):
    model, read, total = tiny_model("llama"), [], torch.Tensor.sum
    fingerprint(model, HEADS)
    with torch.no_grad():
        model.lm_head.weight[3, 1] += 1
    expected = fingerprint(copy.deepcopy(model), HEADS)
    monkeypatch.setattr(
        torch.Tensor, "sum", lambda x, *args, **kwargs: read.append(x.shape) or total(x, *args, **kwargs)
    )
    assert fingerprint(model, HEADS) == expected
    assert read == [model.lm_head.weight.shape]


def test_swapped_weights_are_told_apart_but_not_verified_again(monkeypatch):
    model = tiny_model("gpt2")
    clean = headscope.score_heads(model, IDS).info["weights"]
    with headscope.shuffle_heads(model, ["1.0", "1.1"], "QK"):
        monkeypatch.setattr(Survey, "find_route", lambda *_: pytest.fail("it was verified again"))
        assert headscope.score_heads(model, IDS).info["weights"] != clean
    assert headscope.score_heads(model, IDS).info["weights"] == clean


def test_a_cast_of_mixed_dtypes_leaves_no_trace():
    model = tiny_model("llama").bfloat16()
    model.model.norm.float()
    fingerprint(model, HEADS)
    assert fingerprint(model.float(), HEADS) == fingerprint(copy.deepcopy(model), HEADS)


@pytest.mark.parametrize("edited_first", [False, True])
def test_swapped_weights_choose_their_own_arithmetic(edited_first):
    """One direction gives all keys of a layer a large offset, which bfloat16 cannot hold beside the rest."""
    model = tiny_model("gpt2")
    block = model.transformer.h[0]
    with torch.no_grad():
        block.ln_1.weight[0], block.ln_1.bias[0], block.attn.c_attn.weight[0, WIDTH : 2 * WIDTH] = 0, 1, 1000
    model.bfloat16()

    def dtype():
        return headscope.score_heads(model, IDS, backend="cpu").info["dtype"]

    assert edited_first or dtype() == "float32"
    with headscope.project_heads(model, [(0, head) for head in range(HEADS)], torch.eye(WIDTH)[:, :1]):
        edited = dtype()
    assert (dtype(), edited) == ("float32", "bfloat16")


def test_a_route_found_under_an_edit_is_not_taken_for_the_models_own(monkeypatch):
    model, tried, find = tiny_model("gpt2"), [], Survey.find_route
    with headscope.project_heads(model, ["0.1"], torch.eye(WIDTH)):
        headscope.score_heads(model, IDS, backend="cpu")
    monkeypatch.setattr(Survey, "find_route", lambda *args: tried.append(True) or find(*args))
    headscope.score_heads(model, IDS, backend="cpu")
    assert tried
