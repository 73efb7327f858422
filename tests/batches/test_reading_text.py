"""Special tokens, sentence pairs and padding are read as their writer meant them."""

import pytest
import torch
from torch.utils.data import DataLoader

import headscope
from eager import assert_scores
from letters import letter_tokenizer
from tiny import build, random_ids, tiny_model


def ids_read(model, batch, **options):
    return headscope.attention_patterns(model, batch, ["0.0"], received=True, **options).ids.tolist()


@pytest.mark.parametrize("text", ["ab", "<s>ab", "<s>ab</s>", "ab</s>"])
def test_special_tokens_that_a_text_spells_out_are_not_added_again(text):
    model, tokenizer = tiny_model("llama"), letter_tokenizer("<s> $A </s>")
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    assert ids_read(model, text, tokenizer=tokenizer) == [[1, a, b, 2]]
    assert ids_read(model, headscope.Windows(model, text, 3, tokenizer=tokenizer)) == [[1, a, 2], [1, b, 2]]
    report = headscope.report(model, text, tokenizer=tokenizer, ablation="none", composition=False)
    assert report.text_scores.info["tokens"] == 4


def test_a_tasks_rendered_prompt_has_one_bos():
    tokenizer = letter_tokenizer("<s> $A")
    first, second = headscope.tasks.from_text(tokenizer, ["<s>ab", "ab"], ["c", "c"]).examples
    assert first == second
    assert list(first.prompt) == tokenizer("ab")["input_ids"]


PAIRS = [("ab", "cde"), ("fgh", "i")]


def test_tuples_of_two_strings_are_sentence_pairs():
    model, tokenizer = tiny_model("bert"), letter_tokenizer("<s> $A </s>")
    first, second = map(list, zip(*PAIRS, strict=True))
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    encoded = tokenizer(first, second, padding=True)
    assert encoded["token_type_ids"][0][-1] == 1
    expected = headscope.score_heads(model, encoded)
    for batch in (PAIRS, tuple(PAIRS), iter(PAIRS), [PAIRS[:1], PAIRS[1:]], {"text": first, "text_pair": second}):
        scores = headscope.score_heads(model, batch, tokenizer=tokenizer)
        assert scores.info["sequences"] == 2
        assert_scores(scores, expected)
    for texts in ([["ab", "cde"], ["fgh", "i"]], ("a", "b", "c", "d"), iter([("a", "b", "c"), ("d",)])):
        assert headscope.score_heads(model, texts, tokenizer=tokenizer).info["sequences"] == 4


@pytest.mark.parametrize("batch", [["a", PAIRS[0]], [PAIRS[0], ("a", "b", "c")], DataLoader(PAIRS, batch_size=2)])
def test_pairs_mixed_with_other_forms_are_refused(batch):
    with pytest.raises(TypeError, match=r"pairs|on their side"):
        headscope.score_heads(tiny_model("bert"), batch, tokenizer=letter_tokenizer())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("stack", ["decoder", "cross"])
def test_padded_labels_are_not_scored(side, stack):
    model, tokenizer = tiny_model("t5"), letter_tokenizer("$A </s>")
    batch = tokenizer(["abc", "d"], text_target=["e", "fghij"], padding=True, padding_side=side, return_tensors="pt")
    scores = headscope.score_heads(model, batch, stack=stack)
    assert scores.info["tokens"] == 2 + 6
    batch["labels"][batch["labels"] == 0] = -100
    assert_scores(scores, headscope.score_heads(model, batch, stack=stack), 0)


OWN_PAD, EOS_PAD = {}, {"pad_token_id": None, "bos_token_id": 2}  # the pad id is 0; or there is only 2, as in GPT-2


@pytest.mark.parametrize(
    ("ids", "batch"),
    [
        (OWN_PAD, [[5, 6, 7, 8], [0, 5, 6, 7]]),
        (OWN_PAD, [[5, 6, 7, 0], [5, 6, 7, 0]]),
        (OWN_PAD, [5, 6, 7, 0]),
        (EOS_PAD, [[5, 6, 7, 8], [2, 5, 6, 7]]),
        (EOS_PAD, [[5, 6, 7, 8], [5, 6, 7, 2]]),
        (EOS_PAD, [[2, 6, 7, 8], [2, 2, 6, 7]]),
        (EOS_PAD, [[5, 2, 7, 8], [5, 6, 2, 2]]),
        (EOS_PAD, [5, 6, 2, 2]),
    ],
)
def test_one_or_two_pads_without_a_mask_are_refused(ids, batch):
    with pytest.raises(ValueError, match=r"looks padded.*attention_mask"):
        headscope.score_heads(build("gpt2", ids), batch)


@pytest.mark.parametrize(
    "batch",
    [
        [[5, 2, 7, 8], [2, 5, 6, 7], [5, 6, 7, 2]],
        [[5, 2, 2, 8], [5, 6, 2, 2]],
        [[2, 5, 6, 2], [2, 7, 8, 2]],
        [[5, 6, 2], [5, 6, 7, 8]],
        [5, 6, 7, 2],
        [torch.tensor([[5, 2, 7], [5, 6, 7]]), torch.tensor([[5, 6, 2], [5, 6, 7]])],
    ],
)
def test_an_eos_in_text_is_not_padding(batch):
    tokens = sum(torch.as_tensor(part).numel() for part in batch)
    assert headscope.score_heads(build("gpt2", EOS_PAD), batch).info["tokens"] == tokens


def test_one_target_for_each_row_of_a_square_batch_is_ambiguous():
    model, ids, columns = tiny_model("gpt2"), random_ids(4, 4), torch.tensor([0, 1, 0, 2])
    for own in ({"targets": {"own": columns}}, {"spans": {"own": (0, columns.tolist())}}):
        with pytest.raises(ValueError, match=r"ambiguous.*\[1, 4\].*\[4, 1\]"):
            headscope.score_heads(model, ids, **own)
    scores = headscope.score_heads(model, ids, targets={"own": columns[:, None]}, per_token=True, patterns=["1.2"])
    torch.testing.assert_close(scores.per_token["own"][1, 2, :, 3], scores.patterns[1, 2][range(4), 3, columns])
