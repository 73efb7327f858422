"""What the built-in tasks ask, read back from their tokens, and the readers of users' files."""

import json
import operator
import re
from decimal import Decimal

import numpy as np
import pytest

from headscope import tasks
from headscope.models.loading import load_tokenizer
from headscope.tasks import words
from headscope.tasks.arithmetic import final_number
from letters import letter_tokenizer

LETTERS = letter_tokenizer()
TAGS = {"noun": "NOUN", "adjective": "ADJ", "verb": "VERB", "adverb": "ADV", "preposition": "ADP", "pronoun": "PRON"}


@pytest.fixture(scope="module")
def bpe():
    return load_tokenizer("openai-community/gpt2")


def texts(task):
    decode = task.tokenizer.decode
    return [(decode(prompt), decode(answer), list(map(decode, rivals))) for prompt, answer, rivals in task.examples]


def test_copying_has_the_papers_sequences_and_queries(bpe):
    np.random.seed(42)
    drawn = np.random.randint(0, 50257, 100 * 25).reshape(100, 25)
    batch = tasks.copying(bpe).batch
    assert (batch["input_ids"].numpy() == np.tile(drawn, 3)).all()
    assert ((batch["labels"][:, 1:] >= 0).nonzero()[:, 1].unique() == np.arange(53, 74)).all()
    np.random.seed(2024)
    assert (tasks.copying_probe(50257)["input_ids"].numpy() == np.tile(np.random.randint(0, 50257, (50, 25)), 2)).all()


def test_a_bos_is_kept_and_an_eos_is_not():
    tokenizer = letter_tokenizer("<s> $A </s>")
    assert texts(tasks.from_text(tokenizer, ["ab"], [" c"])) == [("<s>ab", " c", [])]
    [(prompt, answer, _)] = tasks.copying(tokenizer, 1, length=6).examples
    assert (prompt[0], len(prompt), answer) == (1, 1 + 12 + 4, prompt[5:7])


def test_a_token_that_spans_prompt_and_answer_belongs_to_the_answer(bpe):
    spaced = tasks.from_text(bpe, ["It is "], ["blue"], [["red"]])
    assert spaced.examples == tasks.from_text(bpe, ["It is"], [" blue"], [[" red"]]).examples
    assert texts(spaced) == [("It is", " blue", [" red"])]


def test_fuzzy_copying_asks_for_the_last_word_in_upper_case():
    for prompt, answer, _ in texts(tasks.fuzzy_copying(LETTERS, 5)):
        every = (prompt + answer).split()
        assert len(set(every)) == 20
        assert [word.upper() for word in every[:10]] == every[10:]
        assert answer == f" {every[-1]}"


@pytest.mark.parametrize("symbols", [False, True])
def test_ioi_asks_for_the_one_who_is_named_once(symbols):
    for prompt, answer, [rival] in texts(tasks.ioi(LETTERS, 30, symbols=symbols)):
        assert (prompt.count(answer.strip()), prompt.count(rival.strip())) == (1, 2)
        assert answer.strip().isalpha() != symbols


def test_ioi_takes_own_templates_and_names():
    task = tasks.ioi(LETTERS, 8, names=["Ia", "Io"], templates=["{B}, {A}: {B} to "])
    assert {prompt + answer for prompt, answer, _ in texts(task)} == {"Ia, Io: Ia to Io", "Io, Ia: Io to Ia"}


@pytest.mark.parametrize("labels", ["plain", "permuted", "symbols"])
def test_classification_labels_an_unseen_word_as_its_class_was_labelled(labels):
    class_of = {word: name for name, members in words.CLASSES.items() for word in members}
    task = tasks.classification(LETTERS, 12, labels=labels, queries=4)
    for prompt, answer, rivals in texts(task):
        *shown, (query, _) = (item.split(" is ") for item in prompt.split(", "))
        labelling = {(class_of[word], label) for word, label in shown}
        assert (len(shown), len(labelling), len(dict(shown) | {query: ""})) == (20, 3, 21)
        assert dict(labelling)[class_of[query]] == answer
        assert {answer, *rivals} == {label for _, label in labelling}
        assert {name == label for name, label in labelling} == {labels == "plain"}
        assert (answer in words.CLASSES) == (labels != "symbols")
    assert len({prompt.rsplit(",", 1)[0] for prompt, _, _ in texts(task)}) == 3
    assert len(set(task.examples)) == 12
    assert task.chance == pytest.approx(1 / 3)


def test_classification_takes_own_classes_and_a_template():
    task = tasks.classification(
        LETTERS, 2, shots=2, classes={"x": ["a", "b"], "y": ["c", "d"]}, template="{word}={label};"
    )
    for prompt, answer, _ in texts(task):
        assert re.fullmatch("(([ab]=x|[cd]=y);){3}", f"{prompt}{answer};")


@pytest.mark.parametrize("name", tasks.OPERATORS)
def test_bitwise_answers_follow_the_truth_table(name):
    table = {"AND": "0001", "NAND": "1110", "OR": "0111", "NOR": "1000", "XOR": "0110", "XNOR": "1001"}[name]
    for prompt, answer, _ in texts(tasks.bitwise(LETTERS, name, 5)):
        lines = [line.split() for line in (prompt + answer).splitlines()]
        assert len({(a, b) for a, b, _, _ in lines}) == 5
        for a, b, _, result in lines:
            assert result == "".join(table[int(x + y, 2)] for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("part", tasks.PARTS_OF_SPEECH)
def test_part_of_speech_asks_for_the_first_such_word(part):
    for prompt, answer, _ in texts(tasks.part_of_speech(LETTERS, part, 5, shots=2)):
        for sentence, word in (line.split(" -> ") for line in (prompt + answer).splitlines()):
            assert word == next(each for each in sentence.split() if each in words.LEXICON[TAGS[part]])


def test_no_word_of_the_grammar_has_two_tags():
    every = [word for listed in words.LEXICON.values() for word in set(listed)]
    assert len(every) == len(set(every))


def test_more_shots_extend_the_same_prompt_and_null_answers_follow_no_rule():
    shorter, longer = (texts(tasks.bitwise(LETTERS, "null", 40, shots=shots)) for shots in (2, 3))
    assert all(more[0].startswith(fewer[0] + fewer[1]) for fewer, more in zip(shorter, longer, strict=True))
    assert len({answer for _, answer, _ in shorter}) > 16


def test_the_seed_decides_the_examples():
    for make in (tasks.ioi, tasks.fuzzy_copying, tasks.classification, tasks.gsm8k, tasks.copying):
        assert make(LETTERS, 3, seed=1) == make(LETTERS, 3, seed=1) != make(LETTERS, 3, seed=2)


def test_generated_problems_add_up():
    signs = {"+": operator.add, "-": operator.sub, "*": operator.mul}
    task = tasks.gsm8k(LETTERS, 12, shots=3)
    for prompt, answer, _ in texts(task):
        question = prompt.rsplit("Question: ", 1)[1]
        assert (prompt.count("####"), prompt.count(question)) == (3, 1)
        steps = re.findall(r"(\d+) ([-+*]) (\d+) = (\d+)", answer)
        assert all(signs[sign](int(a), int(b)) == int(result) for a, sign, b, result in steps)
        assert final_number(answer) == int(steps[-1][3])
        assert re.findall(r"\d+", question) == [steps[0][0], *(step[2] for step in steps)]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4\n#### 7\n", "7"),
        ("#### $1,250.50.", "1250.5"),
        ("####-3", "-3"),
        ("#### 5\n\nQuestion: x\n#### 6", "5"),
        ("no idea\n\nQuestion: x\n#### 6", None),
        ("#### 12,5", None),
        ("#### 10/4", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


def test_problems_from_a_file_as_windows_saves_it(tmp_path):
    problems = [{"question": f"What is {n} + 1?", "answer": f"{{It}} is\n#### {n + 1}", "id": n} for n in range(5)]
    path = tmp_path / "problems.jsonl"
    path.write_bytes("\r\n\r\n".join(map(json.dumps, problems)).encode("utf-8-sig"))
    task = tasks.gsm8k(LETTERS, 3, problems=path, shots=2)
    assert task == tasks.gsm8k(LETTERS, 3, problems=problems, shots=2)
    for prompt, answer, _ in texts(task):
        assert final_number(answer) == int(re.findall(r"is (\d)", prompt)[-1]) + 1
    with pytest.raises(ValueError, match="5 different problems, too few to show 2 and ask 4"):
        tasks.gsm8k(LETTERS, 4, problems=path, shots=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2 of .* is not JSON"),
        ("[1]", "line 2 of .* must be an object"),
        ('{"question": "q", "answer": "7"}', "####"),
    ],
)
def test_a_bad_line_of_problems_is_named(tmp_path, line, message):
    path = tmp_path / "problems.jsonl"
    path.write_text('{"question": "q", "answer": "#### 1"}\n' + line)
    with pytest.raises(ValueError, match=message):
        tasks.gsm8k(LETTERS, 1, problems=path, shots=0)


def conllu(*sentences):
    lines = []
    for sentence in sentences:
        rows = [item.split("/") for item in sentence.split()]
        lines += ["# text = ...", *("\t".join([number, word, "_", tag, *"______"]) for number, word, tag in rows), ""]
    return "\n".join(lines)


def test_sentences_from_a_conllu_file(tmp_path):
    path = tmp_path / "tagged.conllu"
    text = conllu("1-2/Cats'll/_ 1/Cats/NOUN 2/'ll/AUX 2.1/do/VERB 3/nap/VERB", "1/Go/VERB", "1/Feed/VERB 2/#/NOUN")
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    sentences = tasks.read_conllu(path)
    assert sentences[0] == (("Cats", "NOUN"), ("'ll", "AUX"), ("nap", "VERB"))
    task = tasks.part_of_speech(LETTERS, "verb", 3, shots=1, sentences=sentences, among=["noun", "verb"])
    for prompt, answer, _ in texts(task):
        assert set((prompt + answer).splitlines()) == {"Cats 'll nap -> nap", "Feed # -> Feed"}
    with pytest.raises(ValueError, match=r"only 0 sentences .* each of noun, adjective"):
        tasks.part_of_speech(LETTERS, "verb", sentences=sentences)
    path.write_text(text.replace("\t", " "))
    with pytest.raises(ValueError, match=r"line 2 of .* separated by tabs"):
        tasks.read_conllu(path)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tasks.ioi(LETTERS, templates=["{A} and {C}"]), ValueError, "must hold {A}, {B}"),
        (lambda: tasks.ioi(LETTERS, names="Ann"), TypeError, "list of strings"),
        (lambda: tasks.ioi(LETTERS, 0), ValueError, "count must be at least 1"),
        (lambda: tasks.fuzzy_copying(LETTERS, words=["a", "A"], length=2), ValueError, "at least 2 different"),
        (lambda: tasks.classification(LETTERS, shots=100), ValueError, "at least 35 different"),
        (lambda: tasks.classification(LETTERS, shots=0, classes={"x": ["a"], "y": ["a"]}), ValueError, "two classes"),
        (lambda: tasks.bitwise(LETTERS, "and"), ValueError, "must be one of AND"),
        (lambda: tasks.bitwise(LETTERS, "AND", bits=1), ValueError, "4 pairs"),
        (lambda: tasks.from_text(LETTERS, ["a", "b"], ["c"]), ValueError, "2 prompts, but 1 answers"),
        (lambda: tasks.from_text(LETTERS, ["a"], ["c"], [["c"]]), ValueError, "same tokens"),
        (lambda: tasks.from_text(LETTERS, [""], ["c"]), ValueError, "at least one token"),
        (lambda: tasks.Task("own", [("text", "answer")]), TypeError, "from_text"),
        (lambda: tasks.ioi(LETTERS, 1) + tasks.copying(9, 1), ValueError, "judged differently"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=re.escape(message)):
        make()


@pytest.mark.parametrize("number", ["1 000", "1'200", "1.000,5", "1e3", "5 1/2", "2.5/3"])
def test_an_answer_that_would_be_cut_short_is_refused(number):
    with pytest.raises(ValueError, match="#### NUMBER"):
        tasks.gsm8k(LETTERS, 1, shots=0, problems=[{"question": "?", "answer": f"#### {number}"}])


def test_a_template_must_ask_before_it_answers():
    with pytest.raises(ValueError, match="show what is asked"):
        tasks.classification(LETTERS, 2, template="{label}: {word}\n")
    with pytest.raises(ValueError, match="show what is asked"):
        tasks.bitwise(LETTERS, "OR", 2, template="{answer} <- {input}\n")
