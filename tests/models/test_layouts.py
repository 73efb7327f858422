"""Each family's weights must rebuild what its real attention computes, from a model and from its files."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from any_model import any_model
from headscope.engine.layouts import layout_of, open_layout
from headscope.engine.runner import Runner
from headscope.models import checkpoint
from headscope.models.anatomy import anatomy_of
from headscope.models.families import FAMILIES, family_of
from headscope.weights import (
    HeadWeights,
    composition_baseline,
    composition_scores,
    diagonal_scores,
    eigenvalue_copying_scores,
    head_weights,
    subspace_scores,
)
from tiny import DECODERS, ENCODERS, HEADS, LAYERS, VOCAB, WIDTH, build, random_ids, tiny_model

MATRICES = ["W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V", "b_O"]
ROPE = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {  # name -> (tiny model, changes to its config)
    "llama3_rope": (
        "llama",
        {"rope_parameters": {**ROPE, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "llama_biases": ("llama", {"attention_bias": True}),
    "phi3_partial_rope": ("phi3", {"partial_rotary_factor": 0.5}),
    "falcon_one_norm": ("falcon_grouped", {"num_ln_in_parallel_attn": 1}),
    "opt_no_gains": ("opt", {"layer_norm_elementwise_affine": False}),
}
NAMES = [*DECODERS, *ENCODERS, *VARIANTS, "mixtral"]
POST_NORM = [*ENCODERS, "opt_post_norm"]
LENGTH = 5  # no window cuts this
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def make(name):
    if name == "mixtral":
        return build("mixtral", {**DECODERS["mistral"][1], "num_local_experts": 2})
    if name in VARIANTS:
        kind, options = DECODERS[VARIANTS[name][0]]
        return build(kind, {**options, **VARIANTS[name][1]})
    return tiny_model(name)


def named(model, layer, projection=None):
    """A block, or one of its projections, by the family's row."""
    family = family_of(model.config)
    inside = "" if projection is None else f".{family.attention}.{family.projections[projection]}"
    (module,) = (each for name, each in model.named_modules() if name.endswith(f"{family.layers}.{layer}{inside}"))
    return module


@torch.no_grad()
def observe(model):
    """For each layer of a real pass: the residual stream, attention's input, its pattern, and its output."""
    seen, hooks = [{} for _ in range(LAYERS)], []
    for layer, record in enumerate(seen):
        taps = {"stream": named(model, layer), "input": named(model, layer, 0)}
        for key, module in taps.items():
            hook = module.register_forward_pre_hook
            hooks.append(hook(lambda _, args, key=key, record=record: record.update({key: args[0].view(LENGTH, -1)})))
        hook = named(model, layer, -1).register_forward_hook
        hooks.append(hook(lambda _, args, out, record=record: record.update(output=out[0].clone())))
    patterns = model(random_ids(1, LENGTH, distinct=90), output_attentions=True).attentions
    for hook in hooks:
        hook.remove()
    return [{**record, "pattern": pattern[0]} for record, pattern in zip(seen, patterns, strict=True)]


def apply(weights, part, layer, x):
    return x @ weights.matrix(part, layer) + weights.bias(part, layer)[:, None]


def logits(model, name, layer, q_by_distance, k):
    """Attention's logits from each family's published formula, given q as seen from each distance."""
    config, rows = model.config, torch.arange(LENGTH)
    distance = rows[:, None] - rows
    dots = sum((q @ k.mT) * (distance == d) for d, q in q_by_distance.items())
    scale = getattr(config, "query_pre_attn_scalar", k.shape[-1]) ** -0.5
    scale = {"gpt_neo": 1.0, "gpt2_layer_scaled": scale / (layer + 1)}.get(name, scale)
    scores = dots * scale
    if name == "gemma2":
        scores = (scores / 3.0).tanh() * 3.0
    return scores


@pytest.mark.parametrize("name", NAMES)
def test_weights_rebuild_the_real_attention(name):
    model = make(name)
    raw, folded = head_weights(model), head_weights(model, fold_norm="all")
    distances = range(1 - LENGTH, LENGTH)
    turned = {d: head_weights(model, fold_norm="all", rope_distance=d) for d in distances}
    for layer, seen in enumerate(observe(model)):
        x, pattern = seen["input"], seen["pattern"]
        output = (pattern @ apply(raw, "V", layer, x) @ raw.W_O[layer]).sum(0) + raw.b_O[layer]
        torch.testing.assert_close(output, seen["output"], **CLOSE)

        # Folded weights act on the residual stream divided by its scale.
        stream = seen["stream"]
        if name not in (*POST_NORM, "olmo2"):
            is_rms = any("RMSNorm" in type(module).__name__ for module in model.modules())
            stream = stream / (stream.square().mean(-1) if is_rms else stream.var(-1, correction=0))[:, None].sqrt()
        torch.testing.assert_close(apply(folded, "V", layer, stream), apply(raw, "V", layer, x), rtol=1e-3, atol=2e-3)
        scales = {"Q": 1.0, "K": 1.0}
        if name in ("qwen3", "gemma3", "olmo2"):
            dims = (0, 2) if name == "olmo2" else 2
            scales = {part: apply(raw, part, layer, x).square().mean(dims, keepdim=True).sqrt() for part in "QK"}
        q = {d: apply(weights, "Q", layer, stream) / scales["Q"] for d, weights in turned.items()}
        scores = logits(model, name, layer, q, apply(folded, "K", layer, stream) / scales["K"])

        # log(pattern) - logits is constant along a row, but for ALiBi, which is linear in the key's position.
        rest = (pattern.log() - scores)[:, -1 if name not in ENCODERS else 2]
        rest = rest.diff(n=2 if name in ("bloom", "mpt", "falcon_alibi") else 1)
        assert rest.abs().max() < 2e-3 * scores.abs().max()


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama", "gemma3", "phi3"])
def test_folding_keeps_q_and_k(name):
    model = tiny_model(name)
    raw, folded, seen = head_weights(model), head_weights(model, fold_norm=True), observe(model)[1]
    stream = seen["stream"]
    scale = stream.var(-1, correction=0) if name.startswith("gpt") else stream.square().mean(-1)
    for part in "QK":
        expected = apply(raw, part, 1, seen["input"])
        torch.testing.assert_close(apply(folded, part, 1, stream / scale[:, None].sqrt()), expected, **CLOSE)
    assert torch.equal(folded.W_O, raw.W_O)


@pytest.mark.parametrize("name", POST_NORM)
def test_post_norm_models_are_not_folded(name):
    raw, folded = (head_weights(tiny_model(name), fold_norm=fold) for fold in (False, True))
    assert all(torch.equal(getattr(raw, each), getattr(folded, each)) for each in [*MATRICES, "W_U"])


@pytest.mark.parametrize(("name", "offset"), [("gemma2", 1), ("olmo2", 0)])
def test_folding_all_takes_in_the_norm_after_attention(name, offset):
    model = tiny_model(name)
    gain = model.model.layers[2].post_attention_layernorm.weight + offset
    torch.testing.assert_close(head_weights(model, fold_norm="all").W_O[2], head_weights(model).W_O[2] * gain)


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_the_unembedding_gives_the_logits(name):
    model, seen = tiny_model(name), []
    block, ids = named(model, LAYERS - 1), random_ids(1, LENGTH)
    block.register_forward_hook(lambda _, args, out: seen.append(out[0] if isinstance(out, tuple) else out))
    model.get_output_embeddings().register_forward_hook(lambda _, args, out: seen.append(out))
    model(ids)
    stream, real = (each.view(LENGTH, -1) for each in seen)
    if name != "opt_post_norm":
        is_rms = any("RMSNorm" in type(module).__name__ for module in model.modules())
        stream = stream / (stream.square().mean(-1) if is_rms else stream.var(-1, correction=0))[:, None].sqrt()
    weights = head_weights(model, fold_norm=True)
    torch.testing.assert_close((stream @ weights.W_U).diff(dim=0), real.diff(dim=0), rtol=1e-3, atol=1e-3)  # no biases
    assert weights.W_E.shape == (VOCAB, WIDTH)


def test_every_family_is_tested():
    assert {kind for kind, _ in [*DECODERS.values(), *ENCODERS.values()]} | {"mixtral"} == set(FAMILIES)


def assert_same(first, second, names=(*MATRICES, "W_E", "W_U")):
    for name in names:
        torch.testing.assert_close(getattr(first, name), getattr(second, name), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_each_row_gives_from_sharded_files_what_is_found_in_the_model(name, tmp_path):
    model = make(name).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    options = {"fold_norm": "all", "rope_distance": 3}
    assert_same(head_weights(tmp_path, **options), head_weights(model, **options))


def test_a_folder_whose_type_has_no_row_is_loaded(tmp_path):
    model = any_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    read, options = head_weights(tmp_path), {"fold_norm": "all", "rope_distance": 3}
    assert (read.name, read.d_head, read.d_value) == (str(tmp_path), 24, 16)
    assert_same(head_weights(tmp_path, **options), head_weights(model, **options))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "jamba", "laguna"])
def test_heads_of_unlike_sizes_and_layers_without_attention_are_scored(model_type):
    weights = head_weights(any_model(model_type))
    qk, ov = weights.qk.dense(), weights.ov.dense()
    products = torch.linalg.matrix_norm(ov[1, :, None] @ qk[3].mT)
    expected = products / torch.linalg.matrix_norm(ov[1])[:, None] / torch.linalg.matrix_norm(qk[3])
    scores = composition_scores(weights, "K")
    torch.testing.assert_close(scores[1, :, 3], expected.nan_to_num())
    assert scores[0].any() == (model_type != "jamba")
    for score in (diagonal_scores, subspace_scores, eigenvalue_copying_scores):
        assert score(weights).isfinite().all()
    assert composition_baseline(weights) == pytest.approx(1 / 8, rel=0.1)


def test_a_layout_is_found_once_and_whatever_the_weights_are(monkeypatch):
    model = tiny_model("qwen3")
    attention = model.model.layers[1].self_attn
    with torch.no_grad():
        attention.q_proj.weight.zero_()
        attention.k_proj.weight.copy_(attention.v_proj.weight)
    assert torch.equal(head_weights(model).W_K[1, 3].T, attention.k_proj.weight[16:])
    monkeypatch.setattr("headscope.engine.rig.Rig.run", None)
    assert not head_weights(model, rope_distance=2).W_Q[1].any()


def test_float64_autocast_and_gains_of_zero():
    options = {"fold_norm": True, "rope_distance": 3}
    expected = head_weights(tiny_model("gptj"), **options).W_Q
    with torch.autocast("cpu"):
        torch.testing.assert_close(head_weights(tiny_model("gptj").double(), **options).W_Q, expected)
    model = tiny_model("llama")
    model.model.layers[1].input_layernorm.weight.data.zero_()
    assert head_weights(model, **options).W_K.any((1, 2, 3)).tolist() == [True, False, True]


def test_rope_is_the_model_s_own_where_the_config_says_otherwise():
    model = tiny_model("llama")
    twice = head_weights(model, rope_distance=600).W_Q
    changed = tiny_model("llama")
    changed.model.rotary_emb.inv_freq *= 2
    torch.testing.assert_close(head_weights(changed, rope_distance=300).W_Q, twice, **CLOSE)


def test_a_layout_that_only_small_signals_follow_is_refused():
    with pytest.raises(ValueError, match=r"OlmoForCausalLM: .* do not give the q of layer 0"):
        head_weights(any_model("olmo", clip_qkv=1.5))


def test_gpt2_from_the_hub_equals_the_loaded_model(gpt2):
    read, loaded = (head_weights(each, fold_norm=True) for each in ("openai-community/gpt2", gpt2))
    assert read.qk.shape == (12, 12, 768, 768)
    assert torch.equal(read.qk[7].right, loaded.qk[7].right)
    assert torch.equal(read.b_V, loaded.b_V)


def test_only_the_layers_in_use_are_read(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    opened, real = [], checkpoint.safe_open
    monkeypatch.setattr(checkpoint, "safe_open", lambda path, kind: opened.append(path) or real(path, kind))
    weights = head_weights(tmp_path)
    assert (weights.ov.shape, weights.ov[1:].T.shape, opened) == ((3, 6, 48, 48), (2, 6, 48, 48), [])
    composition_scores(weights, "K", writers=["0.1"], readers=["2.3"])
    needed = ["0.self_attn.v", "0.self_attn.o", "2.self_attn.k", "2.self_attn.q"]
    assert opened == [str(tmp_path / files[f"model.layers.{each}_proj.weight"]) for each in needed]


@pytest.mark.slow
def test_wrappers_and_base_models():
    model = tiny_model("gpt2")
    assert_same(head_weights(model.transformer), head_weights(model))
    assert_same(head_weights(torch.compile(model)), head_weights(model))
    with pytest.raises(ValueError, match="no unembedding"):
        _ = head_weights(tiny_model("llama").model).W_U


def test_the_text_part_of_a_multimodal_model(tmp_path):
    text = tiny_model("gemma3").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config={**vision, "image_size": 32}, mm_tokens_per_image=1
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.save_pretrained(tmp_path)
    assert_same(head_weights(tmp_path), head_weights(model))
    expected = model.model.language_model.layers[1].self_attn.q_proj.weight[:16].T
    assert torch.equal(head_weights(model).W_Q[1, 0], expected)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_tuned_norms_are_folded(name):
    def folded(model):
        weights = head_weights(model, fold_norm=True)
        return weights.W_Q, weights.b_V, weights.W_U

    plain = folded(tiny_model(name))
    model = peft.get_peft_model(tiny_model(name), peft.LNTuningConfig(task_type="CAUSAL_LM"))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter)
    tuned = folded(model)
    assert not torch.allclose(tuned[0], plain[0])
    with model.disable_adapter():
        torch.testing.assert_close(folded(model), plain)
    model.merge_adapter()
    torch.testing.assert_close(folded(model), tuned)
    torch.testing.assert_close(folded(model.merge_and_unload()), tuned)


def test_only_a_watched_layout_compares_weights_when_it_reads_them():
    model = tiny_model("llama")
    watched, unwatched = open_layout(model), layout_of(Runner(anatomy_of(model)))
    linear = watched.attention[0].parts["Q"].paths[0][0].module
    weight = model.model.layers[0].self_attn.q_proj.weight.detach().add_(1)
    with pytest.raises(ValueError, match="has changed"):
        watched.weight(linear)
    assert torch.equal(unwatched.weight(linear), weight)


@pytest.mark.parametrize(("name", "targets"), [("llama", ["k_proj", "o_proj"]), ("gpt2", ["c_attn"])])
def test_lora_adapters_are_included(name, targets):
    settings = peft.LoraConfig(target_modules=targets, init_lora_weights=False, fan_in_fan_out=name == "gpt2")
    model = peft.get_peft_model(tiny_model(name), settings)
    with model.disable_adapter():
        assert_same(head_weights(model), head_weights(tiny_model(name)))
    adapted = [getattr(head_weights(model), each) for each in MATRICES]
    merged = head_weights(model.merge_and_unload())
    torch.testing.assert_close(adapted, [getattr(merged, each) for each in MATRICES])


def test_the_model_and_the_results_share_no_memory():
    model = tiny_model("phi")
    weights = head_weights(model)
    for tensor in (
        weights.W_Q,
        weights.matrix("O", 0),
        weights.bias("K", 1),
        weights.qk[0].left,
        weights.ov[1, 2].right,
    ):
        tensor.zero_()
    assert_same(weights, head_weights(tiny_model("phi")))
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight.mul_(2)
    with pytest.raises(ValueError, match="has changed since"):
        weights.matrix("Q", 0)
    model.model.layers[1].self_attn.k_proj.weight.data.add_(1)  # as a fused optimiser does, with no new version
    with pytest.raises(ValueError, match="has changed since"):
        weights.matrix("K", 1)


def test_from_tensors():
    weights = head_weights(tiny_model("llama"))
    matrices = weights.W_Q, weights.W_K[:, ::3], weights.W_V[:, ::3], weights.W_O
    own = HeadWeights.from_tensors(*matrices, W_E=weights.W_E, W_U=weights.W_U)
    matrices[0].zero_()
    assert (own.layers, own.heads, own.d_model, own.d_head) == (LAYERS, HEADS, WIDTH, 16)
    assert_same(own, weights)
    with pytest.raises(ValueError, match=r"W_O must have the shape \[3, 6, 16, 48\]"):
        HeadWeights.from_tensors(*matrices[:3], weights.W_O.mT)
    with pytest.raises(ValueError, match="no W_E"):
        _ = HeadWeights.from_tensors(*matrices).W_E


def test_unknown_layouts_are_refused():
    with pytest.raises(ValueError, match=r"BitNetForCausalLM: .*from_tensors"):
        head_weights(any_model("bitnet"))
    with pytest.raises(TypeError, match="from_tensors"):
        head_weights(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="merge adapters"):
        head_weights(peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(use_dora=True)))
    with pytest.raises(ValueError, match="merge adapters"):
        _ = head_weights(peft.get_peft_model(tiny_model("gemma"), peft.LoraConfig(modules_to_save=["lm_head"]))).W_U
    with pytest.raises(ValueError, match="offloaded"):
        _ = head_weights(tiny_model("llama").to("meta")).W_Q
    with pytest.raises(ValueError, match="cannot be folded"):
        head_weights(build("phi", {**DECODERS["phi"][1], "qk_layernorm": True}), fold_norm="all")


def test_gpt_oss_packs_only_its_experts():
    model = tiny_model("gpt_oss")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    assert_same(head_weights(model), head_weights(tiny_model("gpt_oss")))


KEY = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, config: config.update(quantization_config={"quant_method": "gptq"}), r"quantised \(gptq\)"),
        (lambda tensors, config: tensors.update({KEY: tensors[KEY].to(torch.int8)}), "quantised"),
        (lambda tensors, config: tensors.update({KEY: tensors[KEY].to(torch.float8_e4m3fn)}), "quantised"),
        (lambda tensors, config: tensors.update({f"{KEY}_scale": torch.ones(1)}), "not part of a plain linear layer"),
        (lambda tensors, config: tensors.pop(KEY), f"lacks {KEY}"),
        (lambda tensors, config: config.update(num_key_value_heads=1), "does not fit the config"),
    ],
)
def test_spoiled_checkpoints_are_refused(spoil, message, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    config = json.loads((tmp_path / "config.json").read_text())
    spoil(tensors, config)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        head_weights(tmp_path).qk.svdvals()


def test_broken_folders_name_the_cause(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    index = tmp_path / "model.safetensors.index.json"
    shard = tmp_path / json.loads(index.read_text())["weight_map"][KEY]
    for spoil, message in [
        (lambda: shard.write_bytes(shard.read_bytes()[:-9]), "cut short"),
        (shard.unlink, "lacks the file"),
        (lambda: index.write_text(json.dumps({"weight_map": {KEY: "../other.safetensors"}})), "outside its folder"),
        (lambda: index.write_text("{"), "not a safetensors index"),
        (index.unlink, "no safetensors weights"),
    ]:
        spoil()
        with pytest.raises(ValueError, match=message):
            _ = head_weights(tmp_path).W_K


@pytest.mark.parametrize("family", ["gpt2", "bert", "opt_post_norm", "llama"])
def test_a_text_classifiers_classes_are_not_taken_for_tokens(family, tmp_path):
    model = build(*(DECODERS | ENCODERS)[family], transformers.AutoModelForSequenceClassification)
    model.save_pretrained(tmp_path)
    loaded, saved = (head_weights(each, fold_norm=True) for each in (model, tmp_path))
    if family == "llama":
        with pytest.raises(ValueError, match="no unembedding"):
            _ = loaded.W_U
    else:
        assert loaded.W_U.shape[1] == model.config.vocab_size
        assert_same(loaded, saved)
