"""`score_heads` on real models. It computes nine scores; the peers compute three, and skip the language-model head."""

from functools import lru_cache, partial

import pytest
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import headscope
import peers
from headscope.models.anatomy import anatomy_of
from headscope_kernels.linear import linear

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
}
CASES = [
    ("distilgpt2", 24, 90),
    ("distilgpt2", 3, 1000),
    ("gpt2", 1, 16),
    ("gpt2", 32, 100),
    ("gpt2", 4, 1024),
    ("pythia", 1, 2048),
    ("smollm2", 7, 333),
    ("smollm2", 1, 3700),
]
SHORT_PROMPTS = {
    "two_layers": None,
    "pythia_70m": "EleutherAI/pythia-70m",
    "t5_small": "google-t5/t5-small",
    "distilgpt2": MODELS["distilgpt2"],
    "smollm2": MODELS["smollm2"],
    "smollm2_bfloat16": MODELS["smollm2"],
}


@lru_cache(maxsize=1)
def load(name):
    return headscope.load_model(MODELS[name])


@lru_cache(maxsize=1)
def load_lens(name):
    return TransformerBridge.boot_transformers(MODELS[name], device="cpu", dtype=torch.float32)


def random_ids(batch, length):
    return torch.randint(1000, 3000, (batch, length), generator=torch.manual_seed(0))


def linear_floor(model, tokens):
    """As many multiplications as the linear layers that scoring needs, in one shape that runs at the best rate."""
    config = model.config
    below_last = sum(weight.numel() for weight in anatomy_of(model).blocks[:-1].parameters() if weight.dim() == 2)
    shared = getattr(config, "num_key_value_heads", config.num_attention_heads) / config.num_attention_heads
    rows = round(tokens * (below_last + config.hidden_size**2 * (1 + 2 * shared)) / (768 * 3072))
    x, weight = torch.randn(min(rows, 1020), 768), torch.randn(3072, 768)
    parts = [x] * (rows // len(x)) + [x[: rows % len(x)]]
    return lambda: [linear(part, weight).shape for part in parts]


@pytest.mark.parametrize("tool", ["headscope", "linear_floor", "bare_forward", "eager_hooks", "transformer_lens"])
@pytest.mark.parametrize(("name", "batch", "length"), CASES)
def test_score_heads(timed, name, batch, length, tool):
    model, ids = load(name), random_ids(batch, length)
    model.set_attn_implementation("eager" if tool == "eager_hooks" else "sdpa")
    run = {
        "headscope": partial(headscope.score_heads, model, ids, progress=False),
        "linear_floor": linear_floor(model, ids.numel()) if tool == "linear_floor" else None,
        "bare_forward": partial(model.base_model, ids, use_cache=False),
        "eager_hooks": partial(peers.eager_hooks, model, ids),
        "transformer_lens": partial(peers.lens_hooks, load_lens(name) if tool == "transformer_lens" else None, ids),
    }[tool]
    timed(
        f"{name}, {batch} x {length}",
        run,
        20 if ids.numel() < 100 else 5 if tool in ("headscope", "linear_floor") else 2,
    )


@pytest.mark.parametrize("form", ["scores_alone", "pool", "top_k"])
@pytest.mark.parametrize(("name", "batch", "length"), [*CASES[:2], CASES[-1]])
def test_scores_with_small_patterns_of_all_heads(timed, name, batch, length, form):
    patterns = {"pool": headscope.Patterns(pool=64), "top_k": headscope.Patterns(top_k=16)}.get(form)
    run = partial(headscope.score_heads, load(name), random_ids(batch, length), patterns=patterns, progress=False)
    timed(f"small patterns: {name}, {batch} x {length}", run, 4)


@pytest.mark.parametrize("tool", ["headscope", "output_attentions"])
@pytest.mark.parametrize(("name", "batch", "length"), CASES[:2])
def test_whole_patterns_of_all_heads(timed, name, batch, length, tool):
    model, ids = load(name), random_ids(batch, length)
    model.set_attn_implementation("eager")
    run = {
        "headscope": partial(headscope.attention_patterns, model, ids, progress=False),
        "output_attentions": partial(model.base_model, ids, use_cache=False, output_attentions=True),
    }[tool]
    timed(f"whole patterns: {name}, {batch} x {length}", run, 3)


def short_prompt_model(name):
    if name == "two_layers":
        sizes = {"vocab_size": 4000, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).eval()
    return headscope.load_model(SHORT_PROMPTS[name], dtype=torch.bfloat16 if "bfloat16" in name else torch.float32)


@pytest.mark.parametrize("tool", ["headscope", "output_attentions"])
@pytest.mark.parametrize("name", SHORT_PROMPTS)
def test_a_short_prompt(timed, name, tool):
    """Where a call's fixed cost shows."""
    model, ids = short_prompt_model(name), random_ids(1, 9)
    model.set_attn_implementation("eager")
    stack = model.get_encoder() if model.config.is_encoder_decoder else model.base_model

    def plain():
        masks, patterns = peers.copy_masks(ids), stack(ids, use_cache=False, output_attentions=True).attentions
        return [peers.three_scores(weights.float(), masks) for weights in patterns]

    ours = partial(headscope.score_heads, model, ids, progress=False)
    timed(f"short prompt: {name}", ours if tool == "headscope" else plain, 50)
