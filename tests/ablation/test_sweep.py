"""The sweep, attribution and direct paths, against plain forward passes."""

import pytest
import torch
import torch.nn.functional as F

import headscope
from eager import padded, snapshot
from tiny import DECODERS, HEADS, LAYERS, VOCAB, build, random_ids, tiny_model

SEQUENCES = [random_ids(length, seed=length) for length in (12, 7, 9)]
CORRUPTED = [random_ids(length, seed=1) for length in (12, 7, 9)]
RIGHT, WRONG = torch.tensor([4, 5, 6]), 9


def near(value):
    return pytest.approx(float(value), abs=1e-5)


@torch.no_grad()
def all_logits(model):
    batch = padded(SEQUENCES)
    return [logits[: len(ids)] for logits, ids in zip(model(**batch).logits, SEQUENCES, strict=True)]


def mean_loss(logits, clean=None, first=0):
    pairs = zip(logits, SEQUENCES, strict=True)
    return torch.cat([F.cross_entropy(x[first:-1], ids[first + 1 :], reduction="none") for x, ids in pairs]).mean()


def kl(logits, clean):
    return F.kl_div(torch.cat(logits).log_softmax(1), torch.cat(clean).softmax(1), reduction="batchmean")


def difference(logits, clean=None):
    return torch.stack([x[-1, right] - x[-1, WRONG] for x, right in zip(logits, RIGHT, strict=True)]).mean()


@pytest.mark.parametrize("name", DECODERS)
def test_every_family(name):
    model = tiny_model(name)
    effects, clean = headscope.ablation_sweep(model, padded(SEQUENCES, "left")), mean_loss(all_logits(model))
    assert effects.clean == near(clean)
    for head in [(0, 1), (1, 5), (2, 0)]:
        with headscope.ablate(model, [head]):
            assert effects["effect"][head] == near(mean_loss(all_logits(model)) - clean)


CASES = {
    "some positions": ({"at": slice(4, None)}, {}, lambda logits, clean: mean_loss(logits, first=4)),
    "kl": ({"metric": "kl"}, {}, kl),
    "difference": ({"metric": headscope.logit_difference(RIGHT, WRONG)}, {}, difference),
    "function": ({"metric": lambda x, at: x.amax(1)}, {}, lambda logits, clean: torch.cat(logits).amax(1).mean()),
    "mean": ({}, {"mode": "mean", "reference": CORRUPTED}, mean_loss),
    "resample": ({}, {"mode": "resample", "reference": CORRUPTED, "positions": [2, 3]}, mean_loss),
}


@pytest.mark.parametrize("case", CASES)
def test_metrics_and_modes_for_groups(case, monkeypatch):
    monkeypatch.setattr("headscope.engine.replay._CHUNK_POSITIONS", (5, 10))  # several chunks of logits
    metric, ablation, expected = CASES[case]
    model, groups = tiny_model("gemma2"), {"low": [(0, 1), (2, 2)], "high": [(1, 0)], "too": [(1, 3)], "none": []}
    effects = headscope.ablation_sweep(model, SEQUENCES, groups=groups, **metric, **ablation)
    clean = all_logits(model)
    for name, heads in groups.items():
        with headscope.ablate(model, heads, **ablation):
            change = expected(all_logits(model), clean) - expected(clean, clean)
        assert effects[name] == near(change)


def test_evaluate_gives_each_position_and_honours_labels():
    model, batch = tiny_model("gpt2"), padded(SEQUENCES)
    logits = model(**batch).logits.detach()
    labels = logits.argmax(2).roll(1, 1).where(batch["attention_mask"].bool(), -100)
    labels[:, :3], labels[0, 5] = -100, labels[0, 5] + 1
    accuracy = headscope.evaluate(model, batch | {"labels": labels}, metric="accuracy")
    assert torch.equal(~accuracy.isnan(), (labels >= 0).roll(-1, 1))
    assert (accuracy == 0).nonzero().tolist() == [[0, 4]]
    assert headscope.evaluate(model, batch | {"labels": labels}).nanmean() == near(
        model(**batch, labels=labels).loss.item()
    )


def test_a_decoders_label_that_is_not_read_keeps_its_place():
    model, labels = tiny_model("t5"), random_ids(1, 9, seed=1)
    labels[0, [3, 4, 8]] = -100
    batch = {"input_ids": random_ids(1, 6), "labels": labels}
    assert headscope.evaluate(model, batch).nanmean() == near(model(**batch).loss.item())


def test_a_masked_language_model():
    model, ids = tiny_model("bert"), random_ids(2, 9)
    batch = {"input_ids": ids, "labels": ids.where(torch.arange(9) % 4 == 0, -100)}
    effects = headscope.ablation_sweep(model, batch, heads=[(1, 2)])
    with headscope.ablate(model, [(1, 2)]):
        assert effects.clean + effects["effect"][1, 2] == near(model(**batch).loss.item())
    with pytest.raises(ValueError, match="needs `labels`"):
        headscope.ablation_sweep(model, ids)


def test_the_users_hooks_apply_once():
    model = tiny_model("llama")
    for block in model.model.layers:
        block.register_forward_hook(lambda _, args, output: output + 0.5)
    effects = headscope.ablation_sweep(model, SEQUENCES, heads=[(2, 1)])
    with headscope.ablate(model, [(2, 1)]):
        assert effects.clean + effects["effect"][2, 1] == near(mean_loss(all_logits(model)))


def test_removal_curves():
    model, score = tiny_model("llama"), torch.arange(LAYERS * HEADS).view(LAYERS, HEADS).float()
    curves = headscope.removal_curves(model, SEQUENCES, by=score, counts=[0, 2, LAYERS * HEADS], seeds=3)
    assert curves.heads[:2] == [(2, 5), (2, 4)]
    assert curves.top[0] == near(mean_loss(all_logits(model)))
    with headscope.ablate(model, curves.heads[:2]):
        assert curves.top[1] == near(mean_loss(all_logits(model)))
    torch.testing.assert_close(curves.random[:, ::2], curves.top[::2].expand(3, 2))
    assert len(set(curves.random[:, 1].tolist())) == 3


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "bloom"])
@pytest.mark.parametrize("mode", ["zero", "resample"])
def test_attribution_is_the_slope_towards_the_ablation(name, mode):
    model = tiny_model(name).train()
    before, batch = snapshot(model), padded(SEQUENCES)
    with torch.inference_mode():
        estimate = headscope.attribute_heads(model, batch, mode=mode, reference=CORRUPTED if mode != "zero" else None)
    assert snapshot(model) == before

    model.eval()
    suffixes = ("attn.c_proj", "o_proj", "self_attention.dense")
    projections = [module for path, module in model.named_modules() if path.endswith(suffixes)]
    gates, targets = torch.zeros(LAYERS, HEADS, requires_grad=True), {}

    def blend(projection, args):
        z, gate = args[0].unflatten(2, (HEADS, -1)), gates[projections.index(projection), :, None]
        target = targets.setdefault(projection, z.detach() * (mode != "zero"))
        return (z + gate * (target - z)).flatten(2)

    for projection in projections:
        projection.register_forward_pre_hook(blend)
    model(**padded(CORRUPTED))
    model(**batch, labels=batch["input_ids"].where(batch["attention_mask"].bool(), -100)).loss.backward()
    torch.testing.assert_close(estimate["effect"], gates.grad)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama", "gemma3", "olmo2", "opt"])
def test_direct_attribution_is_the_whole_effect_of_a_last_layer_head_under_frozen_norms(name):
    """With the last MLP silenced, a last-layer head reaches the logits only directly."""
    model = tiny_model(name)
    modules = dict(model.named_modules())
    last = {path: module for path, module in modules.items() if f".{LAYERS - 1}." in path}
    silenced = next(module for path, module in last.items() if path.endswith((".mlp", ".fc2")))
    silenced.register_forward_hook(lambda _, args, output: output * 0)
    direct = headscope.direct_logit_attribution(model, SEQUENCES, RIGHT, WRONG)["attribution"]
    centred = headscope.direct_logit_attribution(model, SEQUENCES)["attribution"]

    scales = {}

    def freeze(norm, args, output):
        x, bias = args[0], getattr(norm, "bias", None)
        bias, x = (0, x) if bias is None else (bias, x - x.mean(-1, keepdim=True))
        scale = (x.square().mean(-1, keepdim=True) + (getattr(norm, "eps", None) or norm.variance_epsilon)).sqrt()
        return (output - bias) * scale / scales.setdefault(norm, scale) + bias

    def next_token_logit(logits):
        pairs = zip(logits, SEQUENCES, strict=True)
        return torch.cat([x[:-1].take_along_dim(ids[1:, None], 1)[:, 0] - x[:-1].mean(1) for x, ids in pairs]).mean()

    for module in modules.values():
        if "Norm" in type(module).__name__:
            module.register_forward_hook(freeze)
    clean = all_logits(model)
    with headscope.ablate(model, [(LAYERS - 1, 2)]):
        ablated = all_logits(model)
    assert direct[-1, 2] == near(difference(clean) - difference(ablated))
    assert centred[-1, 2] == near(next_token_logit(clean) - next_token_logit(ablated))


def test_the_copying_score_by_its_definition():
    model, ids, kept = tiny_model("llama"), torch.randperm(VOCAB - 3, generator=torch.manual_seed(0))[:9] + 3, []
    projection = model.model.layers[1].self_attn.o_proj
    with projection.register_forward_pre_hook(lambda _, args: kept.append(args[0][0])):
        weights = model(ids[None], output_attentions=True).attentions[1][0, 2]
    logits = model.lm_head(kept[0][:, 32:48] @ projection.weight[:, 32:48].T * model.model.norm.weight)
    shares = []
    for i in range(2, 9):
        context = logits[i, ids[1 : i + 1]]
        raised = (context - context.mean()).relu()
        shares.append((raised[weights[i, 1:].argmax()] / raised.sum()).item())
    assert headscope.copying_scores(model, ids)["copying"][1, 2] == near(sum(shares) / 7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: headscope.ablation_sweep(m, SEQUENCES, metric="f1"), "unknown metric"),
        (lambda m: headscope.ablation_sweep(m, SEQUENCES, metric=lambda x, at: x.sum()), "one value for each"),
        (lambda m: headscope.ablation_sweep(m, SEQUENCES, metric=headscope.logit_difference([1, 2], 3)), "3 rows"),
        (lambda m: headscope.ablation_sweep(m, SEQUENCES, metric=headscope.logit_difference(VOCAB, 3)), "vocabulary"),
        (lambda m: headscope.ablation_sweep(m, SEQUENCES, at=-1), "no next one"),
        (lambda m: headscope.ablation_sweep(m, SEQUENCES, heads=[(0, HEADS)]), "unknown head"),
        (lambda m: headscope.evaluate(m, dict.fromkeys(["input_ids", "shift_labels"], SEQUENCES[0])), "shift_labels"),
        (lambda m: headscope.ablation_sweep(m.model, SEQUENCES), "language-model head"),
        (lambda m: headscope.attribute_heads(m, SEQUENCES, metric="kl"), "no useful gradient"),
        (lambda m: headscope.removal_curves(m, SEQUENCES, by=[(0, 0)], counts=[2]), "counts must be"),
        (
            lambda m: headscope.path_patching(tiny_model("t5"), SEQUENCES, ["1.0.q"], reference=SEQUENCES),
            "has no graph",
        ),
        (lambda m: headscope.direct_logit_attribution(tiny_model("opt_post_norm"), SEQUENCES), "no path is direct"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny_model("llama"))


def test_a_metric_of_one_argument_is_told_what_it_must_take():
    with pytest.raises(TypeError, match="takes two arguments"):
        headscope.evaluate(tiny_model("llama"), SEQUENCES, metric=lambda logits: logits[:, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": [0] * 8 + [1] * 4}, "looks like a mask"),
        ({"at": torch.tensor([5, 3, 4])}, "For one index in each row"),
        ({"batch": {"input_ids": random_ids(3, 12), "labels": random_ids(3, 11)}}, "shape of the ids"),
        ({"batch": {"input_ids": random_ids(3, 12), "labels": RIGHT}}, "shape of the ids"),
    ],
)
def test_positions_and_labels_that_could_be_misread_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        headscope.evaluate(tiny_model("llama"), **{"batch": SEQUENCES} | options)


def test_models_whose_logits_cannot_be_replayed_are_refused():
    looped = tiny_model("llama")
    once = looped.model.forward
    looped.model.forward = lambda **inputs: once(**inputs | {"input_ids": None, "inputs_embeds": once(**inputs)[0]})
    with pytest.raises(ValueError, match="cannot replay"):
        headscope.ablation_sweep(looped, SEQUENCES)
    options = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32, "num_kv_shared_layers": 0}
    options |= {"vocab_size_per_layer_input": VOCAB, "activation_sparsity_pattern": [0.0] * LAYERS}
    with pytest.raises(ValueError, match="cannot replay"):  # it has four residual streams
        headscope.ablation_sweep(build("gemma3n_text", options), SEQUENCES)


def test_the_sweep_survives_a_late_fall_back_to_eager_attention():
    model = tiny_model("llama")
    expected = headscope.ablation_sweep(model, SEQUENCES, heads=["1.1", "2.2"])["effect"]
    attention = model.model.layers[2].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"tilt": 2}), with_kwargs=True)
    found = headscope.ablation_sweep(model, SEQUENCES, heads=["1.1", "2.2"])["effect"]
    torch.testing.assert_close(found, expected, equal_nan=True)


@torch.no_grad()
def test_an_enclosing_ablation_and_the_users_hooks_act_as_in_the_models_own_pass():
    model, ids = tiny_model("gpt2"), random_ids(4, 12)
    batch = {"input_ids": ids, "labels": ids.where(torch.arange(12) >= 6, -100)}
    model.transformer.h[1].register_forward_hook(lambda _, args, out: out.index_fill(1, torch.tensor([10]), 1.0))
    for positions in (slice(4, None), torch.arange(4, 8), ids == 50):
        with headscope.ablate(model, ["0.1", "0.2"], positions=positions):
            expected = model(**batch).loss
        if getattr(positions, "ndim", 1) == 1:
            with headscope.ablate(model, ["0.1", "0.2"], positions=positions):
                assert headscope.evaluate(model, batch).nanmean() == near(expected)
    assert headscope.evaluate(model, batch).nanmean() == near(expected)  # the mask picked nothing


def test_an_unknown_group_names_the_known_ones():
    effects = headscope.ablation_sweep(tiny_model("gpt2"), random_ids(8), groups={"a": ["0.1"], "b": ["1.1"]})
    assert effects["b"] == effects["effect"][1]
    with pytest.raises(KeyError, match="unknown group 'c'; choose from 'effect', 'a', 'b'"):
        effects["c"]
