"""Edits change the named heads as stated, no others, and leave no trace."""

import peft
import pytest
import torch

from headscope.weights import head_weights, project_heads, shuffle_heads
from tiny import DECODERS, HEADS, LAYERS, WIDTH, build, random_ids, tiny_model

NAMES = [name for name in [*DECODERS, "bert"] if name != "olmo2"]
BASIS = torch.linalg.qr(torch.randn(WIDTH, 20, generator=torch.Generator().manual_seed(0))).Q
IDS = random_ids(2, 9)


@torch.no_grad()
def run(model):
    return model(IDS, output_attentions=True)


def state(model):
    parameters = [(name, id(each), each.tolist()) for name, each in model.named_parameters()]
    attributes = [item for module in model.modules() for item in vars(module).items()]
    numbers = [(key, value) for key, value in attributes if isinstance(value, int) and not key.startswith("_")]
    return parameters, numbers, model.config.to_dict()


@pytest.mark.parametrize("name", NAMES)
def test_projecting_keys_changes_one_head(name):
    model = tiny_model(name)
    before, clean, weights = state(model), run(model), head_weights(model)
    with project_heads(model, [(1, 4)], BASIS):
        changed, inside = run(model), head_weights(model)
    expected = weights.W_K
    expected[1, 4] -= BASIS @ BASIS.T @ expected[1, 4]
    torch.testing.assert_close(inside.W_K, expected)
    for same in ("W_Q", "W_V", "W_O", "b_Q", "b_K", "b_V"):
        assert torch.equal(getattr(inside, same), getattr(weights, same))
    moved = (changed.attentions[1] - clean.attentions[1]).abs().amax((0, 2, 3))
    assert (moved > 1e-5).tolist() == [head == 4 for head in range(HEADS)]
    assert state(model) == before
    with project_heads(model, [(0, 0), (1, 4), (2, 5)], torch.eye(WIDTH), keep=True):  # expands, and changes nothing
        torch.testing.assert_close(run(model).logits, clean.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "phi3", "falcon", "falcon_grouped", "qwen3"])
def test_an_expanded_layer_generates_with_a_cache(name):
    model = tiny_model(name)
    model.set_attn_implementation("sdpa")
    with project_heads(model, ["1.4"], BASIS):
        cached, plain = (model.generate(IDS, max_new_tokens=3, use_cache=cache) for cache in (True, False))
    assert torch.equal(cached, plain)


def test_shared_keys_give_what_an_unshared_model_gives():
    kind, options = DECODERS["qwen2"]
    shared, unshared = tiny_model("qwen2"), build(kind, {**options, "num_key_value_heads": HEADS})
    tensors = shared.state_dict()
    for key in [key for key in tensors if "k_proj" in key or "v_proj" in key]:
        tensors[key] = tensors[key].unflatten(0, (2, 8)).repeat_interleave(3, 0).flatten(0, 1)
    rows = tensors["model.layers.1.self_attn.k_proj.weight"][32:40]
    rows.copy_(rows @ BASIS @ BASIS.T)
    unshared.load_state_dict(tensors)
    with project_heads(shared, [(1, 4)], BASIS, keep=True):
        torch.testing.assert_close(run(shared).logits, run(unshared).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama", "olmo2", "bloom", "bert"])
@pytest.mark.parametrize("keep", [False, True])
def test_projecting_outputs(name, keep):
    model = tiny_model(name)
    clean, expected = run(model).logits, head_weights(model).W_O
    expected[2, 1] = expected[2, 1] @ (BASIS @ BASIS.T if keep else torch.eye(WIDTH) - BASIS @ BASIS.T)
    with project_heads(model, ["2.1"], BASIS, keep=keep, side="output"):
        torch.testing.assert_close(head_weights(model).W_O, expected)
        assert not torch.allclose(run(model).logits, clean)
    assert torch.equal(run(model).logits, clean)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "qwen2", "phi3", "falcon"])
@pytest.mark.parametrize("circuit", ["QK", "OV"])
@pytest.mark.parametrize("inside", [True, False])
def test_shuffling(name, circuit, inside):
    model, group = tiny_model(name), [(0, 1), (0, 2), (1, 5), (2, 0)]
    before, weights = state(model), head_weights(model)
    with shuffle_heads(model, group, circuit, inside=inside, seed=3) as donors:
        shuffled = head_weights(model)
        assert run(model).logits.isfinite().all()
    assert list(donors) == group
    assert len(set(donors.values())) == len(group)
    assert all(donor != head and (donor in group) == inside for head, donor in donors.items())
    for part in "QKVO":
        original, expected = getattr(weights, f"W_{part}"), getattr(weights, f"W_{part}")
        for head, donor in donors.items() if part in circuit else ():
            expected[head] = original[donor]
        assert torch.equal(getattr(shuffled, f"W_{part}"), expected)
        assert torch.equal(getattr(shuffled, f"b_{part}"), getattr(weights, f"b_{part}"))
    assert state(model) == before
    with shuffle_heads(model, group, circuit, inside=inside, seed=3) as again:
        assert again == donors


def test_nested_edits_in_half_precision_unwind_after_an_exception():
    model = tiny_model("llama").bfloat16()
    before = state(model)

    def fail():
        with project_heads(model, ["1.0"], BASIS), shuffle_heads(model, ["1.1", "1.5"], "OV"):
            assert run(model).logits.dtype is torch.bfloat16
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert state(model) == before


def test_gradients_flow_through_an_edit_and_leave_the_originals_alone():
    model = tiny_model("llama")
    with project_heads(model, ["1.0"], BASIS):
        model(IDS, labels=IDS).loss.backward()
    assert model.model.layers[1].self_attn.k_proj.weight.grad is None
    assert model.model.layers[0].self_attn.k_proj.weight.grad.abs().sum() > 0


def lora(target):
    return peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(target_modules=[target], init_lora_weights=False))


def test_edits_reach_through_an_adapter_on_other_weights():
    model = lora("q_proj")
    with project_heads(model, ["1.0"], BASIS):
        adapted = run(model).logits
    merged = model.merge_and_unload()
    with project_heads(merged, ["1.0"], BASIS):
        torch.testing.assert_close(run(merged).logits, adapted, rtol=1e-4, atol=1e-4)


EVERY_HEAD = [(layer, head) for layer in range(LAYERS) for head in range(HEADS)]


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("olmo2", lambda model: project_heads(model, ["0.0"], BASIS), "across all heads"),
        ("olmo2", lambda model: shuffle_heads(model, ["0.0", "1.1"], "QK"), "across all heads"),
        ("lora", lambda model: project_heads(model, ["0.0"], BASIS), "merge it first"),
        ("gpt2", lambda model: project_heads(model, ["0.0", "9.0"], BASIS), "unknown head 9.0"),
        ("gpt2", lambda model: project_heads(model, ["0.0"], BASIS.T), r"shape \[48, rank\]"),
        ("gpt2", lambda model: project_heads(model, ["0.0"], 2 * BASIS), "orthonormal"),
        ("gpt2", lambda model: project_heads(model, ["0.0"], BASIS, side="query"), "side must be"),
        ("gpt2", lambda model: project_heads("openai-community/gpt2", ["0.0"], BASIS), "needs a loaded model"),
        ("gpt2", lambda model: shuffle_heads(model, ["0.0"], "QK"), "at least 2 heads"),
        ("gpt2", lambda model: shuffle_heads(model, EVERY_HEAD, "QK", inside=False), "none is left"),
    ],
)
def test_refusals_leave_the_model_alone(name, edit, message):
    model = lora("v_proj") if name == "lora" else tiny_model(name)
    before = state(model)
    with pytest.raises((ValueError, TypeError), match=message), edit(model):
        pass
    assert state(model) == before


def test_a_model_that_is_cast_during_an_edit_comes_back_whole():
    model = tiny_model("llama")
    with project_heads(model, [(1, 1)], BASIS):
        model.double()
    assert torch.equal(run(model).logits, run(tiny_model("llama").double()).logits)
