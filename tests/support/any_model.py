"""A tiny random model of nearly any type in transformers, made by shrinking the type's default config."""

import copy
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCAB, LAYERS, HEADS, WIDTH = 97, 4, 4, 64
MAX_PARAMETERS = 40_000_000

# kind -> (its auto class, its model types)
KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}

# Each size, and the names that configs have for it.
_SIZES = [
    (VOCAB, "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input"),
    (10, "entity_vocab_size pronunciation_vocab_size shape_vocab_size"),
    (WIDTH, "hidden_size d_model n_embd dim emb_dim embed_dim lru_width out_hidden_size projection_dim"),
    (WIDTH, "embedding_size word_embed_proj_dim input_embedding_size output_embedding_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers depth"),
    (LAYERS, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (HEADS, "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (16, "head_dim d_kv d_head dim_head kv_channels attention_head_dim swa_head_dim"),
    (32, "global_head_dim"),
    (96, "intermediate_size intermediate_size_mlp dense_intermediate_size hidden_dim d_inner n_inner"),
    (96, "ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_ff dff dim_ff"),
    # Windows are shorter than the tests' sequences.
    (8, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size local_attention"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts zero_expert_num"),
    (32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    (32, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    (1, "n_group topk_group first_k_dense_replace"),
    # Latent and sparse attention
    (16, "kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim v_head_dim index_head_dim"),
    (8, "qk_rope_head_dim rotary_dim index_topk"),
    (2, "o_groups index_num_heads"),
    (24, "index_n_heads"),  # with few, keys tie at a score of 0, and which of them is kept depends on the padding
    # Linear attention and state spaces
    (4, "linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads"),
    (8, "linear_key_head_dim linear_value_head_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size"),
    (8, "mamba_chunk_size chunk_size"),
    (16, "linear_head_dim mamba_d_head mamba_head_dim"),
    (128, "mamba_d_ssm"),
    (1, "mamba_n_groups n_groups"),
    # Extras beside the layers
    (8, "hidden_size_per_layer_input laurel_rank"),
    (0, "num_kv_shared_layers num_nextn_predict_layers num_mtp_layers"),
]
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
_TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}

_SHARED_KV = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_BERT = {"model_type": "bert"} | {
    name: _SMALL[name]
    for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
# What shrinking cannot guess, and options that bring a type's distinctive layers into so small a model.
_OPTIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deberta": _RELATIVE,
    "deberta-v2": _RELATIVE,
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "initializer_range": 0.15},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "encoder-decoder": {"encoder": _BERT, "decoder": {**_BERT, "is_decoder": True, "add_cross_attention": True}},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 1, "mask_token_id": 2, "position_embedding_type": "rotary"},
    "gemma3n_text": {**_SHARED_KV, "activation_sparsity_pattern": [0.0] * LAYERS},
    "gemma4_text": _SHARED_KV,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "laguna": {"num_attention_heads_per_layer": [4, 6, 4, 6]},
    "led": {"attention_window": 8},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": {**_CONVOLUTIONS, "num_dense_layers": 1},
    "longcat_flash": {"num_layers": 2, "num_hidden_layers": 4},
    "longformer": {"attention_window": 8},
    "mamba2": {"num_heads": 8},
    "mobilebert": {"normalization_type": "layer_norm"},  # with none, random weights reach 1e7
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
        "use_mamba_kernels": False,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4, "use_mamba_kernels": False},
    "zaya": {"num_experts_per_tok": 1},
}


class NotBuildable(Exception):
    """No small config was found with which this type's own forward runs on token ids."""


def any_model(model_type, kind="causal", auto_class=None, **options):
    """A fresh model with its language-model head, in float32 and eval mode, on eager attention."""
    if model_type == "mra":
        raise NotBuildable("without its CUDA kernel, MRA's attention returns zeros")
    if auto_class is None and model_type not in KINDS[kind][1]:
        raise NotBuildable(f"this release of transformers has no {kind} {model_type}")
    errors = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            default = transformers.AutoConfig.for_model(model_type)
        except Exception as error:
            raise NotBuildable(f"{model_type} has no default config") from error
        settings = _shrunk(default)
        if kind == "causal" and hasattr(default, "is_decoder"):
            settings["is_decoder"] = True
        for attempt in _attempts(settings):
            try:
                config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(attempt | options))
                return _instance(auto_class or KINDS[kind][0], config)
            except Exception as error:
                errors.append(f"{type(error).__name__}: {error}")
    raise NotBuildable(errors[0])


def _shrunk(config):
    """The settings that make this config small."""
    values = config.to_dict()
    depth = next((values[name] for name in ("num_hidden_layers", "num_layers", "n_layer") if name in values), None)
    settings = {}
    for name, value in values.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
        elif name in _SMALL and (type(value) is int or (value is None and name in ("num_key_value_heads", "head_dim"))):
            settings[name] = _SMALL[name]
        elif name in _TOKENS and value is not None:
            settings[name] = _TOKENS[name]
        elif isinstance(value, list | tuple) and len(value) == depth:
            settings[name] = [_SMALL[name]] * LAYERS if name in _SMALL else _one_of_each(value)
    if "kv_lora_rank" in settings:  # latent attention shares no KV heads, and its head_dim is the part that turns
        settings |= {name: size for name, size in (("num_key_value_heads", HEADS), ("head_dim", 8)) if name in settings}
    return settings | _OPTIONS.get(config.model_type, {})


def _one_of_each(by_layer):
    """A setting for each of LAYERS layers, in which the kinds of layer take turns."""
    kinds = [kind for index, kind in enumerate(by_layer) if kind not in by_layer[:index]]
    return [kinds[layer % len(kinds)] for layer in range(LAYERS)]


def _attempts(settings):
    """The settings, and then repairs for the constraints that shrinking most often breaks."""
    yield settings
    yield {name: value for name, value in settings.items() if name != "head_dim"}
    yield settings | {"num_key_value_heads": HEADS}
    yield {name: value for name, value in settings.items() if not isinstance(value, list)}
    yield settings | _TOKENS
    for sections in ([2, 3, 3], [1, 1, 2], [1, 1, 0]):  # multimodal RoPE, over all, half or a quarter of a head
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}}
        yield settings | ({"text_config": settings["text_config"] | rope} if "text_config" in settings else rope)


@torch.no_grad()
def _instance(auto_class, config):
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in auto_class.from_config(copy.deepcopy(config)).parameters())
    if size > MAX_PARAMETERS:
        raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager").float().eval()
    for name, parameter in model.named_parameters():  # large enough that attention is far from uniform
        if parameter.is_floating_point() and "A_log" not in name:
            if parameter.dim() > 1:
                parameter.normal_(std=0.15)
            else:
                parameter.add_(0.2 * torch.randn_like(parameter))
    ids = torch.randint(3, VOCAB, (1, 12))
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    if not model(input_ids=ids, use_cache=False, **decoder).logits.isfinite().all():
        raise FloatingPointError("its logits are not finite")
    return model
