"""Hooks, patches and state that users give a model count as in its own forward, and no call leaves a trace on it."""

import functools

import pytest
import torch
import torch.nn.utils.prune
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import headscope
from headscope.models.walking import forward_signature
from tiny import WIDTH, random_ids, tiny_model

IDS = random_ids(1, 60, distinct=60)  # longer than a trial
VECTOR = 3 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
STOCK_EAGER = modeling_llama.eager_attention_forward
REPLACED_FORWARD = None


@pytest.fixture
def model():
    return tiny_model("llama")


def own_loss(model):
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return model(IDS, labels=IDS).loss.item()


def assert_own_loss(model, tolerance=2e-5):
    before = own_loss(model)
    assert headscope.evaluate(model, IDS).nanmean().item() == pytest.approx(before, abs=tolerance)
    assert own_loss(model) == before


def hook_that_sets_an_attribute(model):
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda module, _: setattr(module, "scaling", 0.01))
        layer.self_attn.register_forward_hook(lambda module, *_: setattr(module, "scaling", 0.25))


def hook_that_reads_what_the_forward_kept(model):
    model.model.layers[1].mlp = Recorder(model.model.layers[1].mlp)
    model.model.layers[1].register_forward_hook(lambda block, _, output: output + block.mlp.latest)


def hook_that_sets_another_modules_weight(model):
    def silence(root, _):
        root.model.layers[1].self_attn.o_proj.weight = nn.Parameter(0 * root.model.layers[1].self_attn.o_proj.weight)

    model.register_forward_pre_hook(silence)


def hook_on_a_compiled_block(model):
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    model.model.layers[1].register_forward_hook(lambda _, __, output: output + VECTOR)


def hook_that_the_model_needs(model):
    mlp = model.model.layers[1].mlp
    mlp.down_proj = nn.Linear(8, WIDTH)
    mlp.down_proj.register_forward_pre_hook(lambda _, args: (args[0][..., :8],))


def pruning_and_then_a_cast(model):
    torch.nn.utils.prune.l1_unstructured(model.model.layers[1].self_attn.o_proj, "weight", 0.5)
    model.double()


def forward_kept_in_a_global(model):
    global REPLACED_FORWARD
    REPLACED_FORWARD = model.model.layers[1].forward
    model.model.layers[1].forward = lambda *args, **options: 2 * REPLACED_FORWARD(*args, **options)


def attention_made_bidirectional(model):
    model.set_attn_implementation("sdpa")
    headscope.evaluate(model, IDS)
    model.model.layers[1].self_attn.is_causal = False


class Recorder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.shapes = inner, []
        self.register_buffer("tokens", torch.zeros(()))

    def forward(self, x):
        self.shapes.append(x.shape[:2])
        self.tokens += x.shape[:2].numel()
        self.latest = x
        return self.inner(x)


@pytest.mark.parametrize(
    "change",
    [
        hook_that_sets_an_attribute,
        hook_that_reads_what_the_forward_kept,
        hook_that_sets_another_modules_weight,
        pytest.param(hook_on_a_compiled_block, marks=pytest.mark.slow),
        hook_that_the_model_needs,
        pruning_and_then_a_cast,
        forward_kept_in_a_global,
        attention_made_bidirectional,
    ],
)
def test_a_change_after_the_first_call_counts(model, change):
    headscope.score_heads(model, IDS)
    clean = own_loss(model)
    change(model)
    assert own_loss(model) != pytest.approx(clean, abs=1e-4)
    assert_own_loss(model)
    with headscope.ablate(model, [(1, 2)]):
        assert_own_loss(model)


def test_a_module_that_keeps_count_sees_no_trial(model):
    recorder = model.model.layers[0].mlp = Recorder(model.model.layers[0].mlp)
    headscope.score_heads(model, IDS)
    assert (recorder.shapes, recorder.tokens) == ([IDS.shape], IDS.numel())


def test_a_hook_that_edits_after_the_last_block_is_refused(model):
    def steer_last_token(_, __, output):
        return torch.cat([output[:, :-1], output[:, -1:] + VECTOR], 1)

    model.model.norm.register_forward_hook(steer_last_token)
    with pytest.raises(ValueError, match="hook"):
        headscope.evaluate(model, IDS)


def late_mask(length):
    """Causal, and different from that only past the length of a trial."""
    seen = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
    seen[..., 40:, 5:30] = False
    return seen


def test_a_patched_eager_function_counts(model, monkeypatch):
    def patched(module, query, key, value, mask, **options):
        return STOCK_EAGER(module, query, key, value, torch.where(late_mask(key.shape[2]), mask, -torch.inf), **options)

    headscope.score_heads(model, IDS)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", patched)
    assert_own_loss(model)
    assert not headscope.attention_patterns(model, IDS, [(1, 0)])[1, 0][0, 40:, 5:30].any()


def test_a_function_that_passes_for_sdpa_counts(model, monkeypatch):
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]

    @functools.wraps(stock)
    def patched(module, query, key, value, _, **options):
        return stock(module, query, key, value, late_mask(key.shape[2]), **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", patched)
    model.set_attn_implementation("sdpa")
    assert_own_loss(model)


def test_weights_changed_after_the_softmax_are_refused(model, monkeypatch):
    def patched(module, query, key, value, mask, **options):
        weights = STOCK_EAGER(module, query, key, value, mask, **options)[1].tril(-1)
        return (weights @ modeling_llama.repeat_kv(value, module.num_key_value_groups)).transpose(1, 2), weights

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", patched)
    with pytest.raises(ValueError, match="after the softmax"):
        headscope.score_heads(model, IDS)


def test_half_precision_hides_no_departure_in_one_layer(model):
    model.bfloat16().set_attn_implementation("sdpa")
    attention = model.model.layers[2].self_attn
    attention.is_causal = False
    attention.o_proj.weight.data /= 10  # so that the output moves less than bfloat16's rounding moves it
    assert headscope.attention_patterns(model, IDS, [(2, 0)])[2, 0][0].triu(1).sum() > 10


def test_a_forward_that_switches_autocast_on(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as mixed-precision training leaves it
    scores = headscope.score_heads(model, IDS)
    assert (scores.backend, scores.info["dtype"]) == ("cpu", "bfloat16")
    assert_own_loss(model, tolerance=0.05)


def test_hooks_that_were_numbered_in_another_process_keep_their_arguments(model, monkeypatch):
    """A model from torch.load has such hooks, and new ones get the same numbers."""
    expected = headscope.ablation_sweep(model, IDS, mode="mean").effect
    first = torch.utils.hooks.RemovableHandle.next_id
    for _ in range(300):
        model.model.layers[1].mlp.register_forward_pre_hook(lambda module, args: None)
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", first)
    torch.testing.assert_close(headscope.ablation_sweep(model, IDS, mode="mean").effect, expected)


def test_a_static_forward_has_all_its_arguments():
    class Doubling(nn.Module):
        @staticmethod
        def forward(x, factor=2):
            return x * factor

    assert list(forward_signature(Doubling()).parameters) == ["x", "factor"]
