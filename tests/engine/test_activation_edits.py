"""An edit lands on the rows and positions that it names, however the model is run, and edits compose."""

import copy

import pytest
import torch

import headscope
from eager import padded, snapshot
from hand_edits import direct_attribution, logits_with, logits_with_vector, outputs_of, replacing, token_losses
from letters import letter_tokenizer
from tiny import HEADS, LAYERS, WIDTH, random_ids, tiny_model

FIRST, SECOND = [(0, 1), (1, 4)], [(1, 2), (2, 0)]
ZEROED = dict.fromkeys(FIRST, 0.0)
LENGTH, NEW = 12, 5
PROMPT = random_ids(4, distinct=90).repeat(3)  # it repeats, so that prompt lookup has candidates
LENGTHS = (7, 12, 9)  # in no order, so that a call which sorts them must keep track
ROWS, CORRUPTED, OTHER = ([random_ids(n, seed=seed + n) for n in LENGTHS] for seed in (0, 100, 200))
VECTORS = torch.randn(len(ROWS), WIDTH, generator=torch.Generator().manual_seed(0))
WAYS_TO_GENERATE = {
    "cache": {},
    "no cache": {"use_cache": False},
    "chunked prefill": {"prefill_chunk_size": 5},
    "prompt lookup": {"prompt_lookup_num_tokens": 3},
    "prefilled cache": {},
    "static cache": {"cache_implementation": "static"},
}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.fixture
def model():
    model = tiny_model("llama")
    model.generation_config.eos_token_id = None
    return model


@torch.no_grad()
def generate(model, edit, way):
    """The ids that the model read under the edit, and the logits [NEW, vocabulary] of the tokens that it wrote."""
    options = {"max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True, **WAYS_TO_GENERATE[way]}
    if way == "prefilled cache":
        options["past_key_values"] = model(PROMPT[None, :7], use_cache=True).past_key_values
    with edit:
        output = model.generate(**padded([PROMPT]), do_sample=False, **options)
    return output.sequences[0, :-1], torch.cat(output.logits)


@pytest.mark.parametrize("way", WAYS_TO_GENERATE)
@pytest.mark.parametrize(
    ("positions", "meant"),
    [
        (-1, [LENGTH - 1]),
        ([-3, 8], [LENGTH - 3, 8]),
        (slice(-4, -1), slice(LENGTH - 4, LENGTH - 1)),
        (slice(LENGTH - 1, None), slice(LENGTH - 1, None)),
        (slice(-2, None), slice(LENGTH - 2, None)),
        (LENGTH + 1, [LENGTH + 1]),
    ],
    ids=str,
)
def test_positions_in_generate(model, way, positions, meant):
    ids, logits = generate(model, headscope.ablate(model, FIRST, positions=positions), way)
    assert_close(logits, logits_with(model, ids, ZEROED, meant)[LENGTH - 1 :])


@pytest.mark.parametrize("way", WAYS_TO_GENERATE)
def test_a_task_vector_in_generate(model, way):
    ids, logits = generate(model, headscope.patch_task_vector(model, VECTORS[0], 1), way)
    assert_close(logits, logits_with_vector(model, ids, VECTORS[0], 1, LENGTH - 1)[LENGTH - 1 :])


@pytest.mark.parametrize("use_cache", [True, False])
def test_each_prompt_of_each_generate_has_its_own_end(model, use_cache):
    options = {"max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True, "use_cache": use_cache}
    batches = [ROWS, ROWS[:1], ROWS[1:]]
    with headscope.ablate(model, FIRST, positions=-1):
        outputs = [model.generate(**padded(prompts, "left"), do_sample=False, **options) for prompts in batches]
    for prompts, output in zip(batches, outputs, strict=True):
        for row, prompt in enumerate(prompts):
            ids, end = torch.cat([prompt, output.sequences[row, -NEW:-1]]), len(prompt) - 1
            assert_close(torch.stack(output.logits)[:, row], logits_with(model, ids, ZEROED, [end])[end:])


def test_generating_again_from_the_same_prompt(model):
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    with headscope.ablate(model, FIRST, positions=-1):
        first = model.generate(PROMPT[None], **options).logits
        model(random_ids(1, 20))
        assert_close(model.generate(PROMPT[None], **options).logits, first)


@torch.no_grad()
def test_each_cache_keeps_its_own_prompt(model):
    with headscope.ablate(model, FIRST, positions=-1):
        caches = [model(row[None, :length]).past_key_values for row, length in zip(ROWS, (6, 3), strict=False)]
        actual = model(ROWS[0][None, 6:], past_key_values=caches[0]).logits[0]
    with headscope.ablate(model, FIRST, positions=5):
        assert_close(actual, model(ROWS[0][None]).logits[0, 6:])


@torch.no_grad()
def test_a_cache_from_before_the_block_is_the_start_of_a_new_prompt(model):
    cache = model(PROMPT[None, :8]).past_key_values
    with headscope.ablate(model, FIRST, positions=-1):
        expected = model(PROMPT[None]).logits[:, 8:]
        model.generate(PROMPT[None, :5], max_new_tokens=6)
        assert_close(model(PROMPT[None, 8:], past_key_values=cache).logits, expected)


@torch.no_grad()
def test_positions_past_a_hole_in_the_mask_are_the_same_for_all_callers(model):
    mask = torch.tensor([[1, 1, 1, 0, 0] + [1] * (LENGTH - 5)])
    batch = {"input_ids": PROMPT[None], "attention_mask": mask, "position_ids": torch.arange(LENGTH)[None]}
    with headscope.ablate(model, FIRST, positions=6):
        own = torch.nn.functional.cross_entropy(model(**batch).logits[0, :-1], PROMPT[1:], reduction="none")
        assert_close(headscope.evaluate(model, batch)[0, 5:-1], own[5:])


def assert_rows_have_logits(model, expected):
    """In the user's own forward, and in headscope's calls on the same batch."""
    batch = padded(ROWS)
    logits, losses = model(**batch).logits, headscope.evaluate(model, batch)
    expected_losses = [token_losses(each, ids) for each, ids in zip(expected, ROWS, strict=True)]
    for row, ids in enumerate(ROWS):
        assert_close(logits[row, : len(ids)], expected[row])
        assert_close(losses[row, : len(ids) - 1], expected_losses[row])
    mean = pytest.approx(torch.cat(expected_losses).mean().item(), abs=2e-5)
    assert headscope.ablation_sweep(model, batch, heads=[(2, 5)]).clean == mean
    assert headscope.attribute_heads(model, batch).clean == mean


def resampling(model, heads, reference):
    return headscope.ablate(model, heads, mode="resample", reference=padded(reference))


def test_resampling_holds_in_headscopes_calls(model):
    pairs = zip(ROWS, CORRUPTED, strict=True)
    expected = [logits_with(model, ids, outputs_of(model, corrupted, FIRST)) for ids, corrupted in pairs]
    with resampling(model, FIRST, CORRUPTED):
        assert_rows_have_logits(model, expected)


def test_nested_resampling_takes_each_reference_from_the_clean_model(model):
    expected = [
        logits_with(model, ids, outputs_of(model, corrupted, FIRST) | outputs_of(model, other, SECOND))
        for ids, corrupted, other in zip(ROWS, CORRUPTED, OTHER, strict=True)
    ]
    with resampling(model, FIRST, CORRUPTED), resampling(model, SECOND, OTHER):
        assert_rows_have_logits(model, expected)


def test_a_sweep_inside_resampling(model):
    def loss(more):
        pairs = zip(ROWS, CORRUPTED, strict=True)
        logits = [logits_with(model, ids, outputs_of(model, corrupted, FIRST) | more) for ids, corrupted in pairs]
        return torch.cat(list(map(token_losses, logits, ROWS))).mean()

    heads = [(0, 0), (0, 3), (1, 2), (2, 0)]
    expected = torch.stack([loss({head: 0.0}) - loss({}) for head in heads])
    with resampling(model, FIRST, CORRUPTED):
        effects = headscope.ablation_sweep(model, padded(ROWS), heads=heads)["effect"]
    assert_close(torch.stack([effects[head] for head in heads]), expected)


def test_direct_attribution_inside_resampling(model):
    pairs = zip(ROWS, CORRUPTED, strict=True)
    expected = [direct_attribution(model, ids, 20, 30, outputs_of(model, each, FIRST)) for ids, each in pairs]
    with resampling(model, FIRST, CORRUPTED):
        actual = headscope.direct_logit_attribution(model, padded(ROWS), 20, 30)["attribution"]
    assert_close(actual, torch.stack(expected).mean(0))


def test_a_mask_of_heads_by_row_holds_in_headscopes_calls(model):
    mask = torch.zeros(len(ROWS), LAYERS, HEADS, dtype=torch.bool)
    mask[[0, 1, 2], [0, 1, 0], [0, 1, 2]] = True
    expected = [logits_with(model, ids, {(row % 2, row): 0.0}) for row, ids in enumerate(ROWS)]
    scores = headscope.score_heads(model, padded(ROWS), ablate=mask)
    with headscope.ablate(model, mask):
        assert_rows_have_logits(model, expected)
        assert_close(headscope.score_heads(model, padded(ROWS))["entropy"], scores["entropy"])


def test_a_mask_of_positions_holds_in_headscopes_calls(model):
    columns = [2, 9, 5]
    expected = [logits_with(model, ids, ZEROED, [column]) for ids, column in zip(ROWS, columns, strict=True)]
    with headscope.ablate(model, FIRST, positions=torch.arange(max(LENGTHS)) == torch.tensor(columns)[:, None]):
        assert_rows_have_logits(model, expected)


def test_a_vector_for_each_row_holds_in_headscopes_calls(model):
    expected = [logits_with_vector(model, ids, vector, 0, 3) for ids, vector in zip(ROWS, VECTORS, strict=True)]
    with headscope.patch_task_vector(model, VECTORS, 0, at=3):
        assert_rows_have_logits(model, expected)


def test_an_edit_by_row_refuses_a_batch_of_another_shape(model):
    with resampling(model, FIRST, CORRUPTED), pytest.raises(ValueError, match=r"rows|shape"):
        headscope.evaluate(model, padded(ROWS[:2]))


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return found


def checkpointing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.train()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("pads", [(0, 0), (5, 0), (2, 4)])
def test_checkpointing_inside_a_block_gives_the_plain_gradients(model, reentrant, pads):
    rows = ROWS[:2]
    sum(logits_with(model, ids, ZEROED, [-1]).square().mean() for ids in rows).backward()
    expected = gradients(model)
    checkpointing(model, reentrant)
    with headscope.ablate(model, FIRST, positions=-1):
        batches = [padded([ids], width=len(ids) + count) for ids, count in zip(rows, pads, strict=True)]
        logits = [model(**batch, use_cache=False).logits[batch["attention_mask"].bool()] for batch in batches]
        sum(each.square().mean() for each in logits).backward()
    assert_close(gradients(model), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("positions", [None, -1])
def test_a_checkpointed_backward_after_the_block_is_refused(model, reentrant, positions):
    checkpointing(model, reentrant)
    with headscope.ablate(model, FIRST, positions=positions):
        loss = model(PROMPT[None], use_cache=False).logits.square().mean()
    with pytest.raises(ValueError, match="checkpoint"):
        loss.backward()


def test_a_plain_backward_after_the_block_is_right(model):
    with replacing(model, ZEROED, [-1]):
        model(PROMPT[None]).logits.square().mean().backward()
    expected = gradients(model)
    with headscope.ablate(model, FIRST, positions=-1):
        loss = model(PROMPT[None]).logits.square().mean()
    loss.backward()
    assert_close(gradients(model), expected)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: headscope.ablate(model, FIRST),
        lambda model: headscope.ablate(model, FIRST, positions=-1),
        lambda model: headscope.patch_task_vector(model, VECTORS[0], 1),
    ],
    ids=["ablate", "positions", "task vector"],
)
def test_a_copy_made_inside_a_block_is_clean(model, edit):
    clean = model(PROMPT[None]).logits
    with edit(model):
        twin = copy.deepcopy(model)
        assert torch.equal(twin(PROMPT[None]).logits, clean)
        assert not torch.allclose(model(PROMPT[None]).logits, clean)
    assert torch.equal(twin(PROMPT[None]).logits, clean)
    assert snapshot(twin)[1:] == snapshot(model)[1:]
    assert headscope.score_heads(twin, PROMPT).info["edits"] is None


@pytest.mark.slow
def test_a_finished_study_is_another_run_inside_a_block(model, tmp_path):
    def run(**options):
        options |= {"model": model, "tokenizer": letter_tokenizer(), "preset": "tiny", "progress": False}
        return headscope.run_study("removal", tmp_path, **options)

    clean = run()
    with headscope.ablate(model, FIRST):
        with pytest.raises(ValueError, match="overwrite"):
            run()
        assert run(overwrite=True)["curves"] != clean["curves"]


@pytest.mark.parametrize("inference", [False, True])
def test_autograd_does_not_keep_the_users_mask(inference):
    model, ids = tiny_model("gpt2"), PROMPT[None]
    weight = model.transformer.wte.weight
    with headscope.ablate(model, ["0.1"]):
        expected = torch.autograd.grad(model(ids, labels=ids).loss, weight)
    with torch.inference_mode(inference):
        mask = torch.arange(LAYERS * HEADS).view(LAYERS, HEADS) == 1
    with headscope.ablate(model, mask):
        loss = model(ids, labels=ids).loss
    with torch.inference_mode(inference):
        mask.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, weight), expected)
