"""Users' own modules, and wrappers around transformers models."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import headscope
from eager import assert_scores, eager_scores
from oracle import NAMES, row_scores
from tiny import random_ids, tiny_model

SEQUENCES = [random_ids(length, seed=length) for length in (12, 7, 12)]


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.qkv, self.mix = style, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = (3 * self.qkv(x)).view(*x.shape[:2], 3, 4, 4).permute(2, 0, 3, 1, 4)
        seen = torch.ones(x.shape[1], x.shape[1]).bool().tril()
        seen = {"window": seen.triu(-3), "bidirectional": seen | True}.get(self.style, seen)
        self.logits = (q @ k.mT / 2).masked_fill(~seen, -torch.inf)
        if self.style == "by hand":
            z = self.logits.softmax(-1) @ v
        else:
            mask = seen if self.style == "window" else None
            z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.style == "causal")
        return x + self.mix(z.transpose(1, 2).flatten(2))


class Gpt(nn.Module):
    def __init__(self, style):
        super().__init__()
        torch.manual_seed(0)
        self.positions, self.tokens = nn.Embedding(32, 16), nn.Embedding(20, 16)
        self.blocks, self.head = nn.ModuleList([Block(style), nn.Linear(16, 16), Block(style)]), nn.Linear(16, 20)

    def forward(self, ids, targets=None):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(x), None


@pytest.mark.parametrize("style", ["causal", "window", "bidirectional", "by hand"])
def test_a_module_of_the_users_own(style):
    model, rows = Gpt(style), []
    for ids in SEQUENCES:
        model(ids[None])
        rows.append(row_scores(torch.cat([block.logits.detach().softmax(-1) for block in model.blocks[::2]]), ids))
    scores = headscope.score_heads(model, SEQUENCES)
    expected = {name: torch.cat([row[name] for row in rows], -1).nanmean(-1) for name in NAMES}
    assert_scores({name: values[::2] for name, values in scores.items()}, expected)
    assert scores.layers_without_attention == [1]
    assert scores.backend == ("eager" if style == "by hand" else "cpu")
    assert model.training


def test_its_limits_are_found():
    model = Gpt("causal")
    assert headscope.score_heads(model).counts["induction"] == 16 * 16
    with pytest.raises(ValueError, match="outside the vocabulary"):
        headscope.score_heads(model, [3, 20])
    with pytest.raises(ValueError, match="only 32 positions"):
        headscope.score_heads(model, random_ids(33))


def test_its_heads_can_be_ablated():
    model, ids = Gpt("causal"), random_ids(2, 12)

    def loss():
        return F.cross_entropy(model(ids)[0][:, :-1].flatten(0, 1), ids[:, 1:].flatten()).item()

    effects, clean = headscope.ablation_sweep(model, ids), loss()
    model.blocks[2].mix.weight.data[:, 4:8] = 0
    assert effects["effect"][2, 1] == pytest.approx(loss() - clean, abs=1e-5)


@pytest.mark.parametrize("module", [nn.Embedding(9, 4), nn.Linear(4, 4)])
def test_a_module_with_no_attention_is_refused(module):
    with pytest.raises((ValueError, TypeError), match=f"cannot follow {type(module).__name__}"):
        headscope.score_heads(module, [1, 2, 3])


def test_lora_adapters_count():
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    scores = headscope.score_heads(model, SEQUENCES, ablate=[(0, 1)])
    merged = model.merge_and_unload()
    merged.model.layers[0].self_attn.o_proj.weight.data[:, 16:32] = 0
    assert_scores(scores, eager_scores(merged, SEQUENCES))


def test_prompt_tuning_is_refused():
    model = peft.get_peft_model(
        tiny_model("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="virtual tokens"):
        headscope.score_heads(model, SEQUENCES)


def test_compiled_models_run_uncompiled():
    def refuse(graph, inputs):
        raise AssertionError("scoring compiled the model")

    model = tiny_model("gpt2")
    expected = eager_scores(model, SEQUENCES)
    model.transformer.h[1].compile(backend=refuse)
    assert_scores(headscope.score_heads(torch.compile(model, backend=refuse), SEQUENCES), expected)


def test_a_model_offloaded_by_a_device_map(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places |= {"model.layers.0": "disk", "model.layers.1": "cpu", "model.layers.2": "disk"}
    spread = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    for _ in range(2):
        assert_scores(headscope.score_heads(spread, SEQUENCES), eager_scores(model, SEQUENCES))
        assert all(parameter.is_meta for parameter in spread.model.layers[2].parameters())
    effects = [headscope.ablation_sweep(each, SEQUENCES, heads=[(2, 1)])["effect"] for each in (spread, model)]
    torch.testing.assert_close(*effects, equal_nan=True)
