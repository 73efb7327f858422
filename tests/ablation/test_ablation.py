"""Ablation in the user's own passes and in headscope's."""

import copy

import pytest
import torch

import headscope
from eager import assert_scores, eager_scores, padded, snapshot
from headscope.models.families import family_of
from tiny import DECODERS, ENCODERS, HEADS, LAYERS, build, random_ids, tiny_model

IDS = random_ids(3, 10)


def without_heads(model, heads):
    """A copy with those heads' slices of the output projection zeroed, found by the table of weight layouts."""
    model, family = copy.deepcopy(model), family_of(model.config)
    for layer, head in heads:
        suffix = f"{family.layers}.{layer}.{family.attention}.{family.projections[-1]}.weight"
        (weight,) = (weight for name, weight in model.named_parameters() if name.endswith(suffix))
        (weight.data if family.transposed else weight.data.T).unflatten(0, (HEADS, -1))[head] = 0
    return model


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS])
def test_zero_ablation_equals_zeroing_the_projection(name):
    model, heads = tiny_model(name), [(0, 4), (1, 1)]
    edited = without_heads(model, heads)
    with headscope.ablate(model, heads):
        torch.testing.assert_close(model(IDS).logits, edited(IDS).logits)
    assert not torch.allclose(model(IDS).logits, edited(IDS).logits, atol=1e-3)
    assert_scores(headscope.score_heads(model, IDS, ablate=heads), eager_scores(edited, IDS))


@pytest.mark.parametrize(
    ("stack", "path"),
    [
        ("encoder", "encoder.block.1.layer.0.SelfAttention"),
        ("decoder", "decoder.block.1.layer.0.SelfAttention"),
        ("cross", "decoder.block.1.layer.1.EncDecAttention"),
    ],
)
def test_each_stack_of_an_encoder_decoder(stack, path):
    model, edited = tiny_model("t5"), tiny_model("t5")
    edited.get_submodule(path).o.weight.data[:, 16:24] = 0
    with headscope.ablate(model, [(1, 2)], stack=stack):
        torch.testing.assert_close(*(each(IDS, decoder_input_ids=IDS[:, :4]).logits for each in (model, edited)))


def test_blocks_nest_and_serve_backward_and_generate():
    model = tiny_model("llama")
    edited, before = without_heads(model, [(0, 4), (2, 1)]), snapshot(model)
    with headscope.ablate(model, ["0.4"]):
        with headscope.ablate(model, [(2, 1)]):
            assert torch.equal(*(each.generate(IDS, max_new_tokens=6, do_sample=False) for each in (model, edited)))
            gradients = [
                torch.autograd.grad(m(IDS, labels=IDS).loss, m.model.embed_tokens.weight) for m in (model, edited)
            ]
            torch.testing.assert_close(*gradients)
        torch.testing.assert_close(model(IDS).logits, without_heads(tiny_model("llama"), [(0, 4)])(IDS).logits)
    with pytest.raises(ZeroDivisionError), headscope.ablate(model, [(0, 0)], positions=[0]):
        raise ZeroDivisionError
    assert snapshot(model) == before


def test_each_row_can_try_its_own_ablation():
    model, sequences = tiny_model("gpt2"), [random_ids(length) for length in (4, 10, 7)]
    mask = torch.zeros(3, LAYERS, HEADS, dtype=torch.bool)
    mask[0, 0, 1] = mask[1, 1, 2] = True
    entropy = headscope.score_heads(model, sequences, ablate=mask, per_token=True).per_token["entropy"]
    with headscope.ablate(model, mask):
        logits = model(IDS).logits
        inside = headscope.score_heads(model, sequences, per_token=True).per_token["entropy"]
        with pytest.raises(ValueError, match="has 3 rows, but the batch has 2"):
            headscope.score_heads(model, sequences[:2])
    torch.testing.assert_close(inside, entropy, equal_nan=True)
    for row, ids in enumerate(sequences):
        edited = without_heads(model, mask[row].nonzero().tolist())
        torch.testing.assert_close(entropy[:, :, row].nanmean(2), eager_scores(edited, [ids])["entropy"].float())
        torch.testing.assert_close(logits[row], edited(IDS).logits[row])


def head_outputs(model, batch, layer):
    kept = []
    with model.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(lambda _, args: kept.append(args[0])):
        model(**batch)
    return kept[0].detach().unflatten(2, (HEADS, -1))


@pytest.mark.parametrize("mode", ["zero", "mean", "resample"])
@pytest.mark.parametrize("positions", [None, [1, -1], torch.arange(10) % 3 == 0])
def test_modes_and_positions(mode, positions):
    model = tiny_model("llama")
    batch = padded([IDS[0], IDS[1, :6]], "left")
    other = [random_ids(10, seed=5), random_ids(6, seed=6)]
    real = batch["attention_mask"].bool()
    clean, source = head_outputs(model, batch, 1), head_outputs(model, padded(other, "left"), 1)
    new = {"zero": source * 0, "mean": source[real].mean(0).expand_as(source), "resample": source}[mode]
    where = real.clone()
    if isinstance(positions, list):
        where = torch.tensor([[0, 1] + [0] * 7 + [1], [0] * 5 + [1, 0, 0, 0, 1]]).bool()
    elif positions is not None:
        where &= positions
    expected = clean.clone()
    expected[where, 3] = new[where, 3]

    options = {"mode": mode, "positions": positions, "reference": None if mode == "zero" else padded(other)}
    with headscope.ablate(model, [(1, 3)], **options):
        torch.testing.assert_close(head_outputs(model, batch, 1)[real], expected[real])
        weights = model(**batch, output_attentions=True).attentions[2][:, 0].detach()
    patterns = headscope.attention_patterns(model, batch, [(2, 0)], ablate=headscope.Ablation([(1, 3)], **options))
    torch.testing.assert_close(patterns[2, 0][real], weights[real])


@pytest.mark.parametrize("name", ["gpt2", "opt", "bloom"])
def test_positions_hold_under_a_kv_cache(name):
    model, batch = tiny_model(name), padded([IDS[0], IDS[1, :6]], "left")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with headscope.ablate(model, [(0, 1), (1, 2)], positions=[0, 2]):
        cached, uncached = (model.generate(**batch, use_cache=use, **options).logits for use in (True, False))
    torch.testing.assert_close(cached, uncached)
    assert not torch.allclose(cached[0], model.generate(**batch, **options).logits[0], atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        ([(LAYERS, 0)], {}, "unknown head 3.0"),
        ([5.1], {}, "pair"),
        (torch.ones(LAYERS, HEADS), {}, "True means ablated"),
        (torch.ones(HEADS, LAYERS).bool(), {}, "has shape"),
        (torch.ones(2, LAYERS, HEADS).bool(), {}, "2 rows"),
        ([(0, 0)], {"mode": "noise"}, "unknown mode"),
        ([(0, 0)], {"reference": IDS}, "takes no reference"),
        ([(0, 0)], {"mode": "resample"}, "needs reference"),
        ([(0, 0)], {"mode": "resample", "reference": IDS[:, :9]}, "corrupted batch"),
        ([(0, 0)], {"mode": "resample", "reference": IDS[:2]}, "corrupted batch"),
        ([(0, 0)], {"positions": torch.ones(3, 9).bool()}, "positions has shape"),
    ],
)
def test_bad_ablations(heads, options, message):
    model = tiny_model("gpt2")
    with pytest.raises((ValueError, TypeError), match=message):
        headscope.score_heads(model, IDS, ablate=headscope.Ablation(heads, **options))
    with pytest.raises((ValueError, TypeError), match=message), headscope.ablate(model, heads, **options):
        model(IDS)


@pytest.mark.slow
@torch.no_grad()
def test_edits_reach_a_model_that_was_compiled_before():
    model = tiny_model("gpt2")
    compiled = torch.compile(model, backend="eager")
    compiled(IDS)
    with headscope.ablate(compiled, [(0, 4)]):
        torch.testing.assert_close(compiled(IDS).logits, without_heads(model, [(0, 4)])(IDS).logits)
    with headscope.patch_task_vector(compiled, torch.ones(model.config.n_embd), 0):
        torch.testing.assert_close(compiled(IDS).logits, model(IDS).logits)


def test_an_ablation_that_would_do_nothing_is_refused():
    model = tiny_model("llama")
    with pytest.raises(ValueError, match="nothing was ablated"), headscope.ablate(model, [(0, 0)], positions=50):
        model(IDS)
    bypassing = build("bloom", {"slow_but_exact": True, "pretraining_tp": 2})
    with pytest.raises(ValueError, match="bypasses its output projection"), headscope.ablate(bypassing, [(0, 0)]):
        bypassing(IDS)


def test_results_record_the_edits_in_force():
    model = tiny_model("llama")
    clean = headscope.score_heads(model, IDS)
    for edit in (headscope.ablate(model, ["0.1"]), headscope.shuffle_heads(model, ["0.1", "1.1"], "OV")):
        with edit, pytest.raises(ValueError, match="differ in edits"):
            clean + headscope.score_heads(model, IDS)
    first, second = (headscope.score_heads(model, IDS, ablate=headscope.Ablation(["0.1"], positions=n)) for n in (0, 1))
    with pytest.raises(ValueError, match="differ in ablation"):
        first + second
    assert headscope.score_heads(model, IDS).info["edits"] is None
    with torch.autocast("cpu"):
        assert headscope.score_heads(model, IDS).info["dtype"] == "bfloat16"
