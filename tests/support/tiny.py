"""Tiny random models of many families, with weights large enough that attention is far from uniform."""

import torch
import transformers

VOCAB, LAYERS, HEADS, WIDTH = 97, 3, 6, 48

_COMMON = {
    "vocab_size": VOCAB,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "hidden_size": WIDTH,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PLAIN = {"intermediate_size": 64, "max_position_embeddings": 256}
_GROUPED = {**_PLAIN, "num_key_value_heads": 2}
_WIDE = {**_GROUPED, "head_dim": 16}  # not hidden_size / heads
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}

# name -> (model type, config)
DECODERS = {
    "gpt2": ("gpt2", {"n_positions": 256}),
    "gpt2_layer_scaled": ("gpt2", {"n_positions": 256, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", _PLAIN),
    "gptj": ("gptj", {"n_positions": 256, "rotary_dim": 4}),
    "phi": ("phi", _PLAIN),
    "llama": ("llama", _WIDE),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 5}),
    "qwen2": ("qwen2", {**_GROUPED, **_WINDOWED, "use_sliding_window": True}),
    "smollm3": ("smollm3", {**_GROUPED, "no_rope_layers": [1, 0, 1]}),
    "phi3": ("phi3", _GROUPED),
    "qwen3": ("qwen3", _WIDE),
    "olmo2": ("olmo2", _GROUPED),
    "gemma": ("gemma", _WIDE),
    "gemma2": ("gemma2", {**_WIDE, **_WINDOWED, "attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 12}),
    "gemma3": ("gemma3_text", {**_WIDE, **_WINDOWED, "attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 12}),
    "gpt_oss": ("gpt_oss", {**_WIDE, **_WINDOWED, **_EXPERTS, "max_position_embeddings": 131072}),
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": WIDTH, "max_position_embeddings": 256}),
    "opt_post_norm": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "falcon": ("falcon", {}),
    "falcon_grouped": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon_alibi": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}),
    "gpt_neo": ("gpt_neo", {"attention_types": [[["global", "local", "global"], 1]], "window_size": 5}),
    "bloom": ("bloom", {}),
    "mpt": ("mpt", {"max_seq_len": 256}),
}
ENCODERS = {
    "bert": ("bert", _PLAIN),
    "roberta": ("roberta", _PLAIN),
    "distilbert": ("distilbert", {"hidden_dim": 64}),
}
ENCODER_DECODERS = {
    "t5": ("t5", {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
}


def build(model_type, options, auto_class=transformers.AutoModelForCausalLM, seed=0):
    config = transformers.AutoConfig.for_model(model_type, **{**_COMMON, **options})
    torch.manual_seed(seed)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # gains, biases and sinks all move off their defaults
                parameter.add_(0.3 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.17)
    return model


def tiny_model(name, seed=0):
    """A fresh model with its language-model head, on eager attention."""
    if name in ENCODERS:
        return build(*ENCODERS[name], transformers.AutoModelForMaskedLM, seed)
    if name in ENCODER_DECODERS:
        return build(*ENCODER_DECODERS[name], transformers.AutoModelForSeq2SeqLM, seed)
    return build(*DECODERS[name], seed=seed)


def random_ids(*shape, seed=0, distinct=12):
    """Ids from a small range, so that tokens repeat. None is special."""
    return torch.randint(3, 3 + distinct, shape, generator=torch.Generator().manual_seed(seed))
