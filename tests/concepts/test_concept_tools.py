"""Residual states, decodability, task vectors and the head sweep, against hooks on each model's own forward."""

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import headscope
from headscope.studies.transformer import Shape, Transformer
from letters import greedy
from tiny import HEADS, LAYERS, VOCAB, WIDTH, random_ids, tiny_model

BLOCKS = {
    "gpt2": "transformer.h",
    "llama": "model.layers",
    "gemma2": "model.layers",
    "gpt_neo": "transformer.h",
    "falcon_alibi": "transformer.h",
    "bert": "bert.encoder.layer",
    "t5": "encoder.block",
}
ROWS = [random_ids(length, seed=length).tolist() for length in (9, 4, 7, 4)]


def stream(model, blocks, inputs):
    """[layers, T, width] for one sequence."""
    kept = []
    hooks = [
        b.register_forward_hook(lambda _, a, out: kept.append(out if torch.is_tensor(out) else out[0])) for b in blocks
    ]
    inputs = torch.as_tensor(inputs)[None]
    with torch.no_grad():
        model(inputs, **({"decoder_input_ids": inputs} if hasattr(model, "decoder") else {}))
    for hook in hooks:
        hook.remove()
    return torch.cat(kept)


def last_states(model, family, rows):
    return torch.stack([stream(model, model.get_submodule(BLOCKS[family]), row)[:, -1] for row in rows], 1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@pytest.mark.parametrize("family", BLOCKS)
def test_states_are_each_blocks_output_at_the_last_token(family):
    model = tiny_model(family)
    assert_close(headscope.residual_states(model, ROWS), last_states(model, family, ROWS))


def test_states_at_chosen_layers_and_tokens_of_a_left_padded_batch():
    model = tiny_model("gpt2")
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, ROWS)), batch_first=True, padding_side="left")
    batch = {"input_ids": ids, "attention_mask": ids > 0}
    whole = [stream(model, model.transformer.h, row)[[2, 0]] for row in ROWS]
    found = headscope.residual_states(model, batch, layers=[-1, 0], at=[0, 3, -1])
    assert_close(found, torch.stack([states[:, [0, 3, -1]] for states in whole], 1))
    assert_close(
        headscope.residual_states(model, batch, layers=[2, 0], at=ids < 8), torch.cat(whole, 1)[:, ids[ids > 0] < 8]
    )
    with pytest.raises(ValueError, match="row 1 has 4 tokens, too few for at=5"):
        headscope.residual_states(model, batch, at=5)
    with pytest.raises(ValueError, match="layers 0 to 2"):
        headscope.residual_states(model, batch, layers=3)


def test_the_pass_ends_at_the_last_layer_asked_for_and_keeps_only_the_states():
    model = tiny_model("gpt2").train()
    with model.transformer.h[2].register_forward_pre_hook(lambda *_: pytest.fail("block 2 ran")):
        states = headscope.residual_states(model, ROWS, layers=1)
    assert states.untyped_storage().nbytes() == len(ROWS) * WIDTH * 4
    assert model.training
    assert not any(module._forward_hooks for module in model.modules())
    assert_close(states, last_states(model.eval(), "gpt2", ROWS)[1:2])


def test_a_module_of_ones_own_on_ids_and_on_vectors():
    torch.manual_seed(0)
    model = Transformer(Shape(VOCAB, VOCAB, 16, 2, 2, 16, dropout=0.5)).eval()
    expected = torch.stack([stream(model, model.blocks, row)[:, -1] for row in ROWS], 1)
    assert_close(headscope.residual_states(model.train(), ROWS), expected)

    model, vectors = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 1)), torch.randn(5, 6, 3)
    found = headscope.residual_states(model, vectors, blocks=model[1:3], at=slice(0, None, 2))
    assert_close(found, torch.stack([model[:2](vectors), model[:3](vectors)]).detach()[:, :, ::2])
    with headscope.patch_task_vector(model, torch.ones(8), 0, blocks=model[1:3]):
        patched = model(vectors)
    assert torch.equal(patched[:, :-1], model(vectors)[:, :-1])
    assert_close(patched[:, -1], model[2:](torch.ones(5, 8)))
    with pytest.raises(ValueError, match="pass blocks="):
        headscope.residual_states(model, vectors)


def labelled_prompts():
    """The first token names the task, and the last is the same in all."""
    ids, labels = random_ids(24, 4, distinct=3), ["a", "b", "c"] * 8
    ids[:, 0], ids[:, -1] = torch.tensor([30, 40, 50] * 8), 20
    return ids, labels


def test_decodability_by_layer_and_task_vectors():
    model, (ids, labels) = tiny_model("llama"), labelled_prompts()
    states = last_states(model, "llama", ids)
    expected = headscope.knn_decodability(states[1:], labels, neighbours=3)
    found = headscope.layer_decodability(model, ids, labels, layers=[1, 2], neighbours=3)
    assert torch.equal(found.overall, expected.overall)
    assert torch.equal(found.per_label["b"], expected.per_label["b"])
    assert torch.equal(found.stderr, expected.stderr)
    assert found.best_layer == 1 + expected.overall.argmax()
    assert found.to_frame().loc[2, "c"] == expected.per_label["c"][1]
    axes = found.plot(ax=Figure().subplots())
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["1", "2"]
    assert headscope.layer_decodability(model, ids, labels, at=0, neighbours=3).overall.tolist() == [1] * LAYERS
    assert_close(headscope.task_vectors(model, ids, labels, 1)["b"], states[1, 1::3].mean(0))
    with pytest.raises(ValueError, match="23 labels for 24 prompts"):
        headscope.layer_decodability(model, ids, labels[1:])


def test_patching_the_last_block_hands_one_prompt_the_others_prediction():
    model, (ids, _) = tiny_model("llama"), labelled_prompts()
    clean = model(ids[:2]).logits
    vectors = headscope.residual_states(model, ids[:2], layers=-1)[0]
    with headscope.patch_task_vector(model, vectors.flip(0), -1):
        patched = model(ids[:2]).logits
        assert_close(headscope.residual_states(model, ids[:2], layers=-1)[0], vectors.flip(0))
    assert_close(patched[:, -1], clean[:, -1].flip(0))
    assert torch.equal(patched[:, :-1], clean[:, :-1])
    assert torch.equal(model(ids[:2]).logits, clean)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_patch_finds_each_rows_last_real_token(side):
    model, vector = tiny_model("llama"), torch.linspace(-1, 1, WIDTH)
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, ROWS)), batch_first=True, padding_side=side)
    with headscope.patch_task_vector(model, vector, 0):
        hidden = model(ids, attention_mask=(ids > 0).long(), output_hidden_states=True).hidden_states[1]
        assert torch.equal(headscope.residual_states(model, ROWS, layers=0)[0], vector.expand(len(ROWS), -1))
    columns = (hidden == vector).all(2).nonzero()[:, 1].tolist()
    assert columns == [8 if side == "left" else len(row) - 1 for row in ROWS]


def test_generate_patches_the_prompt_and_not_what_follows():
    model, vector = tiny_model("gpt2"), torch.linspace(-9, 9, WIDTH)
    with headscope.patch_task_vector(model, vector, 1):
        written = model.generate(torch.tensor(ROWS[:1]), max_new_tokens=4, do_sample=False)[0, 9:].tolist()
    with headscope.patch_task_vector(model, vector, 1, at=8):
        assert written == greedy(model, ROWS[0], 4) != greedy(tiny_model("gpt2"), ROWS[0], 4)


def test_a_bad_patch_is_refused_and_leaves_no_hook():
    model = tiny_model("gpt2")
    for options, message in (
        ({"vector": torch.ones(5)}, "has shape"),
        ({"vector": torch.ones(WIDTH), "at": 9}, "too short"),
    ):
        with pytest.raises(ValueError, match=message), headscope.patch_task_vector(model, layer=0, **options):
            model(torch.tensor(ROWS[:1]))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(("family", "mode"), [("llama", "zero"), ("gpt2", "mean"), ("bert", "zero"), ("t5", "zero")])
def test_the_sweep_equals_ablating_each_head_in_turn(family, mode):
    model, (ids, labels) = tiny_model(family), labelled_prompts()
    model = model.bert if family == "bert" else model  # no language-model head is needed
    found = headscope.decodability_sweep(model, ids, labels, 1, mode=mode, neighbours=3)
    clean = headscope.layer_decodability(model, ids, labels, layers=1, neighbours=3)
    assert found.clean == pytest.approx(clean.overall.item())
    for head in ((0, 0), (0, HEADS - 1), (1, 2), (1, 3)):
        with headscope.ablate(model, [head], mode=mode, reference=ids if mode == "mean" else None):
            ablated = headscope.layer_decodability(model, ids, labels, layers=1, neighbours=3)
        assert found["effect"][head] == pytest.approx((ablated.overall - clean.overall).item(), abs=1e-6)
        assert found.per_label["a"][head] == pytest.approx(
            (ablated.per_label["a"] - clean.per_label["a"]).item(), abs=1e-6
        )
    assert found["effect"][:2].abs().max() > 0
    assert found["effect"][2].isnan().all()


def test_the_sweep_finds_the_one_head_that_carries_the_task():
    torch.manual_seed(0)
    model, (ids, labels) = Transformer(Shape(VOCAB, VOCAB, 8, 2, 4, 32, mlp=False)), labelled_prompts()
    ids[:, 1:3] = 5
    with torch.no_grad():
        model.blocks[0].attention.output.weight[:, :16] = model.blocks[0].attention.output.weight[:, 24:] = 0
        model.blocks[1].attention.output.weight.zero_()
    found = headscope.decodability_sweep(model, ids, labels, 1, neighbours=3)
    assert found.clean == 1
    assert found["effect"].nonzero().tolist() == [[0, 2]]
    assert found["effect"][0, 2] < -0.4
    assert found.plot("a", ax=Figure().subplots()).images[0].get_array()[0, 2] == found.per_label["a"][0, 2]
    with pytest.raises(ValueError, match="layers 0 to 0"):
        headscope.decodability_sweep(model, ids, labels, 0, heads=[(1, 0)], neighbours=3)


def test_other_tokens_of_a_prompt_do_not_vote_for_it():
    model, ids, labels = tiny_model("llama"), random_ids(24, 4), ["a", "b"] * 12
    once, twice = (headscope.layer_decodability(model, ids, labels, at=at, neighbours=1) for at in (-1, [-1, -1]))
    assert torch.equal(once.overall, twice.overall)
    assert once.overall.min() < 1
    uneven = torch.zeros_like(ids, dtype=torch.bool)
    uneven[:12, 2:] = True
    with pytest.raises(ValueError, match="unevenly"):
        headscope.layer_decodability(model, ids, labels, at=uneven, neighbours=1)
