"""Every model family against its own eager attention."""

import copy

import pytest
import torch
import transformers

import headscope
from eager import assert_scores, eager_patterns, eager_scores, padded
from oracle import row_scores
from routes import BACKENDS, device_of
from tiny import DECODERS, ENCODER_DECODERS, ENCODERS, WIDTH, build, random_ids, tiny_model

SEQUENCES = [random_ids(length, seed=length) for length in (23, 9, 1, 17)]
EAGER_ONLY = {"falcon_alibi", "gpt_neo", "bloom", "mpt"}
JOINED_LATER = {"gptj", "falcon", "falcon_grouped"}  # not yet on the attention interface in transformers 5.17
SMALL = {"intermediate_size": 32, "num_key_value_heads": 2, "max_position_embeddings": 64}


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, *ENCODER_DECODERS])
def test_scores_match_eager_attention_padded_on_either_side(name):
    model = tiny_model(name)
    expected = eager_scores(model, SEQUENCES)
    off_interface = name in JOINED_LATER and not model._can_set_attn_implementation()
    for side in ("left", "right"):
        scores = headscope.score_heads(model, padded(SEQUENCES, side, 26))
        assert_scores(scores, expected)
        assert scores.backend == ("eager" if name in EAGER_ONLY or off_interface else "cpu")
    assert_scores(headscope.score_heads(model, SEQUENCES, backend="eager"), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "t5"])
def test_every_backend_runs_models(name, backend):
    model = tiny_model(name)
    expected = eager_scores(model, SEQUENCES[:2])
    scores = headscope.score_heads(model.to(device_of(backend)), SEQUENCES[:2], layers=[0, 1], backend=backend)
    assert_scores({name: x[:2] for name, x in scores.items()}, {name: x[:2] for name, x in expected.items()})
    assert scores.backend == backend


@pytest.mark.parametrize("name", ["gpt_oss", "bloom"])
def test_exclude_first_is_the_same_on_both_routes(name):
    model, ids = tiny_model(name), SEQUENCES[0]
    weights = eager_patterns(model, ids)
    weights = torch.nn.functional.pad(weights[..., 1:] / (1 - weights[..., :1]), (1, 0))
    expected = {score: rows.nanmean(-1) for score, rows in row_scores(weights, ids, exclude_first=True).items()}
    for backend in (None, "eager"):
        assert_scores(headscope.score_heads(model, ids, exclude_first=True, backend=backend), expected, 1e-3)


OTHERS = {
    "narrow values": (
        "deepseek_v3",
        {"num_key_value_heads": 6, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
        | {"v_head_dim": 6, "intermediate_size": 32},
        "cpu",
    ),
    "two calls in a layer": ("diffllama", SMALL, "cpu"),
    "chunked attention": (
        "llama4_text",
        {**SMALL, "head_dim": 8, "attention_chunk_size": 6, "num_local_experts": 2, "intermediate_size_mlp": 32},
        "cpu",
    ),
    "a dense mask": ("doge", SMALL, "eager"),
    "dynamic RoPE": (
        "llama",
        {
            **SMALL,
            "max_position_embeddings": 8,
            "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
        },
        "cpu",
    ),
}


@pytest.mark.parametrize("case", OTHERS)
def test_models_with_no_code_of_their_own(case):
    model_type, options, backend = OTHERS[case]
    model = build(model_type, options)
    sequences = sorted(SEQUENCES, key=len)  # a dynamic RoPE remembers the longest input so far
    expected = eager_scores(copy.deepcopy(model), sequences)
    for _ in range(2):
        scores = headscope.score_heads(model, padded(SEQUENCES, "left"))
        assert_scores(scores, expected)
        assert scores.backend == backend


def test_bidirectional_windows():
    options = {"intermediate_size": 32, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
    model = build("modernbert", options, transformers.AutoModelForMaskedLM)
    scores = headscope.score_heads(model, SEQUENCES)
    assert_scores(scores, eager_scores(model, SEQUENCES))
    assert scores.backend == "cpu"


@pytest.mark.parametrize("model_type", ["mobilebert", "nystromformer"])
def test_encoders_that_would_read_their_padding(model_type):
    options = {"intermediate_size": 32, "embedding_size": WIDTH, "intra_bottleneck_size": 12}
    model = build(model_type, options, transformers.AutoModelForMaskedLM)
    sequences = [random_ids(9), random_ids(6)]
    assert_scores(headscope.score_heads(model, sequences), eager_scores(model, sequences))


def test_a_model_that_runs_a_layer_twice_is_refused():
    model = tiny_model("llama")
    model.model.layers[1] = model.model.layers[0]
    with pytest.raises(ValueError, match="runs layer 0 more than once"):
        headscope.score_heads(model, SEQUENCES)


@pytest.mark.parametrize(("model_type", "options"), [("diffllama", SMALL), ("convbert", {"intermediate_size": 32})])
def test_heads_that_are_not_plain_slices_of_the_projection_cannot_be_ablated(model_type, options):
    with pytest.raises(ValueError, match="cannot edit the heads"):
        headscope.score_heads(build(model_type, options, transformers.AutoModel), SEQUENCES, ablate=[(0, 0)])


def test_hybrid_models_keep_their_layer_numbers():
    model = build("lfm2", {**SMALL, "layer_types": ["conv", "full_attention", "conv"]})
    scores = headscope.score_heads(model, SEQUENCES)
    assert scores.layers_without_attention == [0, 2]
    assert scores["entropy"][[0, 2]].isnan().all()
    assert_scores({name: values[1:2] for name, values in scores.items()}, eager_scores(model, SEQUENCES))
    assert {head.layer for head in scores.top("entropy", 99)} == {1}
    with pytest.raises(ValueError, match="no attention"):
        headscope.score_heads(model, SEQUENCES, ablate=[(0, 0)])


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize("stack", ["decoder", "cross"])
def test_the_other_stacks_of_an_encoder_decoder(stack, backend):
    model, targets = tiny_model("t5"), [random_ids(length) for length in (4, 9, 6, 20)]
    batch = padded(SEQUENCES, "left") | {f"decoder_{name}": x for name, x in padded(targets).items()}
    scores = headscope.score_heads(model, batch, stack=stack, patterns=[(1, 2)], backend=backend)
    assert scores.stack == stack
    assert stack in repr(scores)
    rows = []
    for row, (source, target) in enumerate(zip(SEQUENCES, targets, strict=True)):
        output = model(source[None], decoder_input_ids=target[None], output_attentions=True)
        weights = torch.cat(output[f"{stack}_attentions"]).detach()
        rows.append(row_scores(weights, target))
        keys = slice(-len(source), None) if stack == "cross" else slice(len(target))
        torch.testing.assert_close(scores.patterns[1, 2][row, : len(target), keys], weights[1, 2], atol=2e-5, rtol=0)
    assert len(scores) == (4 if stack == "cross" else 9)
    assert_scores(scores, {name: torch.cat([row[name] for row in rows], -1).nanmean(-1) for name in scores})


def test_token_types_reach_the_model():
    model, ids = tiny_model("bert"), random_ids(1, 10)
    types = (torch.arange(10) >= 6).long()[None]
    expected = model(ids, token_type_ids=types, output_attentions=True).attentions[0][:, 3]
    patterns = headscope.attention_patterns(model, {"input_ids": ids, "token_type_ids": types}, [(0, 3)])
    torch.testing.assert_close(patterns[0, 3], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_left_padding(dtype):
    model, sequences = tiny_model("llama"), [random_ids(5), random_ids(1)]
    expected = eager_scores(model, sequences)
    scores = headscope.score_heads(model.to(dtype), padded(sequences, "left"))
    assert (scores.counts["entropy"], scores.counts["previous_token"]) == (6, 4)
    assert_scores(scores, {"entropy": expected["entropy"]}, 10 * torch.finfo(dtype).eps)
    assert scores.info["dtype"] == str(dtype).removeprefix("torch.")


def test_an_unknown_attention_keyword_is_never_ignored():
    model = tiny_model("llama")
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"tilt": 2}), with_kwargs=True)
    scores = headscope.score_heads(model, SEQUENCES)
    assert "tilt" in scores.info["eager_because"]
    assert scores.backend == "eager"
    assert_scores(scores, eager_scores(model, SEQUENCES))
    with pytest.raises(ValueError, match="tilt"):
        headscope.score_heads(model, SEQUENCES, backend="cpu")


def test_models_that_cannot_be_followed_are_refused_by_name():
    with pytest.raises(ValueError, match=r"Bloom.*'cpu' backend"):
        headscope.score_heads(tiny_model("bloom"), SEQUENCES, backend="cpu")
    with pytest.raises(ValueError, match="Mamba"):
        headscope.score_heads(build("mamba", {"state_size": 4}), SEQUENCES)


@pytest.mark.parametrize(
    ("name", "limit"), [("gpt2", 256), ("roberta", 255), ("gptj", 256), ("opt", 256), ("mpt", 256)]
)
def test_a_table_of_positions_limits_the_length(name, limit):
    model = tiny_model(name)
    assert headscope.score_heads(model, random_ids(limit), layers=0).counts["entropy"] == limit
    with pytest.raises(ValueError, match=f"only {limit} positions"):
        headscope.score_heads(model, random_ids(limit + 1))


def test_check_notices_a_wrong_fused_pass(monkeypatch):
    model = tiny_model("mistral")
    assert headscope.check(model).distance < 1e-5
    assert "eager" in str(headscope.check(tiny_model("bloom")))
    monkeypatch.setattr(transformers.models.mistral.modeling_mistral, "repeat_kv", lambda x, n: x.repeat(1, n, 1, 1))
    assert not headscope.check(model).passed


def test_a_mask_of_minus_ten_thousand_is_causal():
    models = build("openai-gpt", {"n_positions": 64}), tiny_model("gpt2")
    old, new = (headscope.score_heads(model, SEQUENCES, spans={"late": (8, 12)}) for model in models)
    assert old.counts == new.counts
