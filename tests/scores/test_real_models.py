"""Published values, and real checkpoints against their own eager attention."""

import numpy as np
import pytest
import torch
import transformers

import headscope
from eager import assert_scores, eager_patterns, eager_scores

pytestmark = [pytest.mark.hub, pytest.mark.slow]

TEXT = "When Mary and John went to the store, John gave a drink to Mary. Then Mary and John went home."


@pytest.fixture(scope="module")
def song_scores(gpt2):
    ids = torch.from_numpy(np.random.RandomState(2024).randint(50257, size=(50, 25))).repeat(1, 2)
    return headscope.score_heads(gpt2, ids, exclude_first=True)


def test_gpt2_gives_the_scores_that_song_et_al_released(song_scores):
    for head, released in {(5, 1): 0.987, (6, 9): 0.966, (5, 5): 0.958, (7, 10): 0.920}.items():
        assert song_scores["induction"][head] == pytest.approx(released, abs=0.01)
    assert song_scores.top("previous_token", 1) == [(4, 11)]
    assert song_scores["previous_token"][4, 11] == pytest.approx(0.989, abs=0.01)


def test_gpt2_copies_by_its_induction_heads(gpt2, song_scores):
    """The first 20 of their 100 sequences; bench/test_ablation_speed.py checks the figures on all."""
    ids = torch.from_numpy(np.random.RandomState(42).randint(50257, size=(20, 25))).repeat(1, 3)
    accuracy = []
    for count in (0, 10, 20):
        with headscope.ablate(gpt2, song_scores.top("induction", count)):
            accuracy.append(headscope.evaluate(gpt2, ids, metric="accuracy", at=slice(53, 74)).nanmean().item())
    assert accuracy[0] > 0.97
    assert 0.45 < accuracy[1] < 0.65
    assert accuracy[2] < 0.03


def test_name_movers_lead_the_direct_attribution(gpt2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2.name_or_path)
    pairs = [(" Mary", " John"), (" Tom", " Alice"), (" Sarah", " David"), (" Paul", " Laura")]
    pairs += [pair[::-1] for pair in pairs]
    template = "When{} and{} went to the market,{} gave a basket to"
    prompts = [template.format(*order, giver) for taker, giver in pairs for order in ((taker, giver), (giver, taker))]
    right, wrong = (torch.tensor([tokenizer.encode(pair[i])[0] for pair in pairs]).repeat_interleave(2) for i in (0, 1))
    direct = headscope.direct_logit_attribution(gpt2, prompts, right, wrong)
    assert set(direct.top("attribution", 3)) == {(9, 9), (9, 6), (10, 0)}
    assert set(direct.top("attribution", 2, largest=False)) == {(10, 7), (11, 10)}


def test_retrieval_credit_needs_the_right_key_and_the_right_prediction(gpt2):
    parts = {"haystack": list(range(1000, 1030)), "needle": [2000, 2001], "question": [2000, 2001]}
    answer = list(range(3000, 3800, 100))
    result = headscope.retrieval_scores(gpt2, lengths=[51], depths=[0.5], answer=answer, **parts)
    ids = [50256, *parts["haystack"][:15], 2000, 2001, *answer, *parts["haystack"][15:], 2000, 2001, *answer]
    eager = transformers.AutoModelForCausalLM.from_pretrained(gpt2.name_or_path, attn_implementation="eager")
    looks = eager_patterns(eager, ids)[:, :, -9:-1].argmax(3) == torch.arange(18, 26)
    right = gpt2(torch.tensor([ids])).logits[0, -9:-1].argmax(1) == torch.tensor(answer)
    assert 0 < right.float().mean() == result.accuracy.item() < 1
    torch.testing.assert_close(result["retrieval"], (looks & right).float().mean(2))
    assert (5, 1) in headscope.retrieval_scores(gpt2, lengths=[200], depths=[0.3]).top("retrieval", 5)


# Pythia's logits pass 100,000, where float32 resolves 0.008: two orders of summation then differ by this much.
@pytest.mark.parametrize(("name", "tolerance"), [("EleutherAI/pythia-70m", 2e-3), ("HuggingFaceTB/SmolLM2-135M", 1e-4)])
def test_checkpoints_by_name_load_as_float32_and_match_eager(name, tolerance):
    scores = headscope.score_heads(name, TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    assert (scores.info["dtype"], scores.info["model"], scores.backend) == ("float32", name, "cpu")
    assert_scores(
        scores, eager_scores(model, [transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)]), tolerance
    )
