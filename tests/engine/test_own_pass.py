"""The model as its user calls it is the truth: its wrapper, its attention function, its hooks and all of the batch."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

import headscope
from any_model import any_model
from eager import assert_scores, eager_scores
from headscope_kernels.attention import cpu, load_backend
from own_forward import own_attribution, own_effects, own_loss, own_pass
from tiny import HEADS, LAYERS, random_ids, tiny_model

IDS = random_ids(12)
SOME_HEADS = [(0, 1), (1, 0), (2, 3)]
CALLS = {
    "score_heads": lambda model: headscope.score_heads(model, IDS),
    "evaluate": lambda model: headscope.evaluate(model, IDS),
    "ablation_sweep": lambda model: headscope.ablation_sweep(model, IDS, heads=SOME_HEADS),
    "attribute_heads": lambda model: headscope.attribute_heads(model, IDS),
}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4, check_dtype=False)


def as_batch(row):
    return {name: values[None] for name, values in row.items()}


def assert_own_patterns(model, row, **options):
    with torch.no_grad():
        weights = own_pass(model, row)[1]
    expected = {(layer, head): each for layer in weights for head, each in enumerate(weights[layer])}
    patterns = headscope.attention_patterns(model, as_batch(row), list(expected), **options)
    assert_close({head: patterns[head][0] for head in expected}, expected)


def assert_own_effects(model, row, heads=SOME_HEADS, shift=True):
    """The loss, the sweep and attribution."""
    batch = as_batch(row)
    assert_close(headscope.evaluate(model, batch).nanmean(), own_loss(model, [row], shift))
    swept, estimated = headscope.ablation_sweep(model, batch, heads=heads), headscope.attribute_heads(model, batch)
    for effects, oracle in ((swept, own_effects), (estimated, own_attribution)):
        actual = torch.stack([effects["effect"][head] for head in heads])
        assert_close(actual, oracle(model, [row], heads, shift=shift))


def hide_first_key(module, query, key, value, mask, **options):
    mask = mask.clone()
    mask[:, :, 1:, 0] = -torch.inf
    return eager_attention_forward(module, query, key, value, mask, **options)


def sharpen(module, query, *others, **options):
    return eager_attention_forward(module, 2 * query, *others, **options)


@pytest.fixture
def llama_with(monkeypatch):
    """Makes a Llama that attends with a function of the user's own."""

    def make(function):
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "users_own", function)
        monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "users_own", eager_mask)
        model = tiny_model("llama")
        model.set_attn_implementation("users_own")
        return model

    return make


def test_an_attention_function_that_hides_the_first_key(llama_with):
    assert headscope.score_heads(llama_with(hide_first_key), IDS)["first_token"].eq(0).all()


@pytest.mark.parametrize("function", [hide_first_key, sharpen])
def test_a_registered_attention_function_counts(llama_with, function):
    model = llama_with(function)
    assert_own_patterns(model, {"input_ids": IDS})
    assert_own_effects(model, {"input_ids": IDS})


def test_a_change_of_attention_function_between_calls_counts(llama_with):
    model = llama_with(hide_first_key)
    for implementation in ("eager", "users_own", "eager"):
        model.set_attn_implementation(implementation)
        assert_own_patterns(model, {"input_ids": IDS})


@pytest.mark.parametrize("place", ["model.layers.0.self_attn.q_proj", "model.layers.0.mlp", "model.norm", "lm_head"])
@pytest.mark.parametrize("how", ["hook", "forward"])
def test_a_module_changed_after_the_first_call_counts(place, how):
    model = tiny_model("llama")
    for call in CALLS.values():
        call(model)
    module = model.get_submodule(place)
    if how == "hook":
        module.register_forward_hook(lambda module, args, output: 1.5 * output)
    else:
        module.forward = lambda x, forward=module.forward: 1.5 * forward(x)
    assert_own_patterns(model, {"input_ids": IDS})
    assert_own_effects(model, {"input_ids": IDS})


@pytest.mark.parametrize("start", [2, 30])
def test_an_adapter_that_its_wrapper_switches_on_at_some_tokens(start):
    ids = random_ids(36)
    ids[start : start + 2] = torch.tensor([50, 51])
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=["q_proj", "v_proj"],
        init_lora_weights=False,
        alora_invocation_tokens=[50, 51],
    )
    model = peft.get_peft_model(tiny_model("llama"), settings).eval()
    assert_own_patterns(model, {"input_ids": ids})
    assert_own_effects(model, {"input_ids": ids})


@pytest.mark.parametrize(
    ("model_type", "name", "values"),
    [
        ("layoutlm", "bbox", random_ids(12, 4, distinct=900).sort().values),
        ("bert", "token_type_ids", (torch.arange(12) > 6).long()),
        ("bert", "position_ids", torch.arange(12) + 5),
    ],
    ids=["bbox", "token_type_ids", "position_ids"],
)
def test_every_key_of_the_batch_reaches_the_model(model_type, name, values):
    model, row = any_model(model_type, "masked"), {"input_ids": IDS, "labels": IDS.flip(0)}
    headscope.score_heads(model, as_batch(row))
    assert_own_patterns(model, row | {name: values})
    assert_own_effects(model, row | {name: values}, shift=False)


@pytest.mark.parametrize("model_type", ["mbart", "plbart", "bart", "t5"])
@pytest.mark.parametrize("stack", ["decoder", "cross"])
def test_labels_are_shifted_as_the_model_shifts_them(model_type, stack):
    model = any_model(model_type, "seq2seq", decoder_start_token_id=0)
    batch = {"input_ids": IDS[None], "labels": torch.tensor([[9, 8, 7, 2, 60]])}
    expected = model(**batch, output_attentions=True)[f"{stack}_attentions"]
    patterns = headscope.attention_patterns(model, batch, stack=stack)
    assert_close(torch.cat(list(patterns.values())), torch.cat(expected).flatten(0, 1))


@pytest.mark.parametrize(("family", "name"), [("bert", "Proofreader"), ("gpt2", "WriterForMaskedLM")])
def test_a_class_name_does_not_decide_which_token_is_predicted(family, name):
    model = tiny_model(family)
    model.__class__ = type(name, (type(model),), {})
    assert_own_effects(model, {"input_ids": IDS, "labels": IDS.flip(0)}, shift=family == "gpt2")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_hole_in_the_mask_keeps_the_positions_that_are_given(family):
    model, columns = tiny_model(family), torch.arange(12)
    real = (columns < 6) | (columns > 7)
    labels = IDS.where(real & real.roll(1), -100)  # no label is in the hole, or is predicted from it
    row = {"input_ids": IDS, "attention_mask": real.long(), "position_ids": columns, "labels": labels}
    assert_own_effects(model, row)
    expected = own_pass(model, row)[1][2][3]
    assert_close(headscope.attention_patterns(model, as_batch(row), [(2, 3)])[2, 3][0, real], expected[real])


def test_both_routes_count_a_sink_that_follows_the_softmax():
    model = any_model("granite_swa")
    assert_scores(headscope.score_heads(model, IDS, backend="eager"), dict(headscope.score_heads(model, IDS).items()))


@pytest.mark.slow
@pytest.mark.parametrize("hooked_by", ["transformers", "the user"])
def test_hooks_do_not_switch_verification_off(hooked_by):
    if "inkling2_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers has no Inkling 2")
    model = any_model("inkling2_text")
    if hooked_by == "transformers":
        model(IDS[None], output_hidden_states=True)
    else:
        for module in model.modules():
            module.register_forward_hook(lambda *_: None)
    refusal = None
    try:
        assert_own_effects(model, {"input_ids": IDS})
    except ValueError as error:
        refusal = str(error)
    assert refusal is None or type(model).__name__ in refusal


@pytest.mark.parametrize(("layer", "kept"), [(0, 2), (0, 3), (2, 2)])
def test_a_layer_with_pruned_heads(layer, kept):
    model, row = any_model("bert", "masked"), {"input_ids": IDS, "labels": IDS.flip(0)}
    attention = model.bert.encoder.layer[layer].attention
    width = kept * attention.self.attention_head_size
    for linear in (attention.self.query, attention.self.key, attention.self.value):
        linear.weight, linear.bias = nn.Parameter(linear.weight[:width]), nn.Parameter(linear.bias[:width])
        linear.out_features = width
    dense = attention.output.dense
    dense.weight, dense.in_features = nn.Parameter(dense.weight[:, :width].clone()), width
    attention.self.num_attention_heads, attention.self.all_head_size = kept, width

    assert_own_patterns(model, row)
    assert_own_effects(model, row, [(layer, 0), (layer, kept - 1), (1, 3)], shift=False)
    swept = headscope.ablation_sweep(model, as_batch(row))["effect"].isfinite()
    assert swept.sum(1).tolist() == [kept if each == layer else 4 for each in range(4)]
    assert list(headscope.report(model, IDS).text_scores.patterns) == list(map(tuple, swept.nonzero().tolist()))


def test_a_head_is_silenced_before_a_norm_across_heads():
    assert_own_effects(any_model("bitnet"), {"input_ids": IDS})


def fragile_model(dtype):
    """Its keys share a large bias. The softmax cancels that exactly, but half precision rounds the rest away."""
    model = tiny_model("gpt2")
    for block in model.transformer.h:
        block.attn.c_attn.bias.data.view(3, -1)[1] += 1000
    return model.to(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_that_half_precision_changes_is_measured_in_float32(dtype):
    model = fragile_model(dtype)
    exact = copy.deepcopy(model).float()
    results = {name: CALLS[name](model) for name in ("score_heads", "ablation_sweep", "attribute_heads")}
    for name, result in results.items():
        assert (result.info["dtype"], result.info["upcast_from"]) == ("float32", dtype)
        expected = dict(CALLS[name](exact).items())
        # A key near 1,000 has an error of 3e-5 in float32, and one of 0.25 or more in half precision.
        torch.testing.assert_close(dict(result.items()), expected, atol=1e-3, rtol=0, equal_nan=True)
    assert {parameter.dtype for parameter in model.parameters()} == {getattr(torch, dtype)}


def test_as_loaded_measures_it_in_half_precision():
    model = fragile_model("float16")
    exact = headscope.score_heads(model, IDS)
    with headscope.as_loaded(model):
        results = [CALLS[name](model) for name in ("score_heads", "ablation_sweep", "attribute_heads")]
    assert [(result.info["dtype"], result.info["upcast_from"]) for result in results] == [("float16", None)] * 3
    assert (results[0]["entropy"] - exact["entropy"]).abs().max() > 0.01
    assert headscope.score_heads(model, IDS).info["upcast_from"] == "float16"


@torch.no_grad()
def test_resampling_from_itself_changes_nothing_in_either_precision():
    model, ids = fragile_model("float16"), IDS[None]
    logits, losses = model(ids).logits, headscope.evaluate(model, ids)
    with headscope.ablate(model, SOME_HEADS, mode="resample", reference=ids):
        assert torch.equal(model(ids).logits, logits)
        torch.testing.assert_close(headscope.evaluate(model, ids), losses, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_model_that_half_precision_hardly_moves_keeps_its_dtype(dtype):
    info = headscope.score_heads(tiny_model("gpt2").to(getattr(torch, dtype)), IDS).info
    assert (info["dtype"], info["upcast_from"]) == (dtype, None)


@pytest.mark.hub
@pytest.mark.slow
def test_pythia_in_float16_gives_the_results_of_float32():
    name = "EleutherAI/pythia-70m"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    exact = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    text = "When Mary and John went to the store, John gave a drink to Mary."
    row = {"input_ids": torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)}
    scores = headscope.score_heads(model, as_batch(row))
    assert (scores.info["dtype"], scores.info["upcast_from"]) == ("float32", "float16")
    # Its logits reach 100,000, where float32 itself has steps of 0.008.
    assert_scores(scores, eager_scores(exact, [row["input_ids"]]), tolerance=0.005)
    expected = own_attribution(exact, [row], [(layer, head) for layer in range(6) for head in range(8)])
    actual = headscope.attribute_heads(model, as_batch(row))["effect"].flatten()
    assert torch.corrcoef(torch.stack([actual, expected]))[0, 1] > 0.999


class Lookups(TorchFunctionMode):
    """Records the shape of the ids in each pass over several tokens, for a model with one embedding table."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.embedding and args[0].shape[-1] > 1:
            self.shapes.append(tuple(args[0].shape))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("call", [headscope.score_heads, headscope.evaluate])
def test_a_second_call_runs_no_verification_pass(call):
    model = tiny_model("llama")
    call(model, random_ids(2, 40))
    with Lookups() as lookups:
        call(model, random_ids(3, 50, seed=1))
    assert lookups.shapes == [(3, 50)]


@pytest.mark.parametrize("call", [headscope.score_heads, headscope.evaluate, headscope.attribute_heads])
def test_verification_does_not_fire_the_users_hooks(call):
    model, shapes = tiny_model("llama"), []
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, args, __: shapes.append(args[0].shape[:2]))
    call(model, random_ids(3, 50))
    assert shapes == [(3, 50)]


def run_ablated(model):
    with headscope.ablate(model, SOME_HEADS, positions=-1):
        model(IDS[None])


@pytest.mark.parametrize("call", [*CALLS.values(), run_ablated], ids=[*CALLS, "ablate"])
def test_the_weights_are_freed_with_the_model(call):
    call(tiny_model("llama"))  # an import during a call can leave its frames in a cycle
    model = tiny_model("llama")
    weights = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    gc.disable()
    try:
        result = call(model)
        del model
        assert not [weight for weight in weights if weight() is not None], f"while holding {type(result)}"
    finally:
        gc.enable()


@pytest.fixture
def kernel_masks(monkeypatch):
    """The `ablated` argument of each call of the CPU backend."""
    masks, attend = [], cpu.attend

    def recording(logits, v, request, ablated=None):
        masks.append(ablated if ablated is None else ablated.bool().clone())
        return attend(logits, v, request, ablated)

    monkeypatch.setattr(cpu, "attend", recording)
    load_backend.cache_clear()
    yield masks
    load_backend.cache_clear()


@pytest.mark.parametrize("positions", [None, slice(4, 9)])
def test_zero_ablation_goes_through_the_kernels_mask(kernel_masks, positions):
    model, expected = tiny_model("llama"), torch.zeros(1, HEADS, len(IDS), dtype=torch.bool)
    expected[0, 4, positions or slice(None)] = True
    for _ in range(2):  # the first call also verifies
        kernel_masks.clear()
        headscope.score_heads(model, IDS, ablate=headscope.Ablation([(1, 4)], positions=positions))
    assert [mask is not None and bool(mask.any()) for mask in kernel_masks] == [layer == 1 for layer in range(LAYERS)]
    assert torch.equal(kernel_masks[1].expand_as(expected), expected)


def test_a_sweep_goes_through_the_kernels_mask(kernel_masks):
    model = tiny_model("llama")
    for _ in range(2):
        kernel_masks.clear()
        headscope.ablation_sweep(model, IDS, heads=[(1, 4)])
    assert {head for mask in kernel_masks if mask is not None for head in mask.nonzero()[:, 1].tolist()} == {4}
