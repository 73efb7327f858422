"""Long files give their texts and name their faults, and tokenizing texts in groups does not show in the results."""

import copy
import csv
import io
import itertools
import json
import os
import random
import tracemalloc

import pytest

import headscope
from letters import letter_tokenizer
from spellers import trained_tokenizer
from tiny import build, tiny_model

PARTS = ["text", "word ", " ", "é", "…", "😀", '"', '""', ",", ";", "\n", "\u3000"]
ROWS = "".join(f'{number},"row, {number}\nends",x\n' for number in range(30)).encode()


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(headscope.read_texts(tmp_path / name))

    return read


def random_texts(count, seed=0):
    choose = random.Random(seed)
    return ["".join(choose.choices(PARTS, k=choose.randrange(7))) for _ in range(count)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("delimiter", "place"), [(",", 0), (";", 1), ("\t", 2)])
def test_a_table_gives_the_texts_that_were_written(read, line_end, delimiter, place):
    texts, file = random_texts(100, place), io.StringIO()
    rows = [["id", "note"], *([number, note] for number, note in enumerate(random_texts(100, 9)))]
    for row, text in zip(rows, ["text", *texts], strict=True):
        row.insert(place, text)
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    assert read("a.csv", "\ufeff" + file.getvalue().replace("\n", line_end)) == texts


@pytest.mark.parametrize("row", ["\n", ",,\n", ' ,"\n",\u3000\n', "id,text,note\n", '\ufeffid, text ,"note"\n'])
def test_blank_rows_and_repeated_headers_far_down_are_skipped(read, row):
    found = read("a.csv", b"id,text,note\n" + ROWS + row.encode() + ROWS)
    assert found == [f"row, {number}\nends" for number in range(30)] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'1,"Hello," she said,x\n', "text follows a closing quote"),
        (b"1,Hello, world,x\n", "4 fields under 3 columns"),
        (b"1\n2,x\n", "1 fields under 3 columns"),
        (b"1,Caf\xe9,x\n", "not UTF-8"),
        (b"1,fine,Caf\xe9\n", "not UTF-8"),
        (b"\xe9,fine,x\n", "not UTF-8"),
        (b"1,a\0b,x\n", "not UTF-8 text, or it holds a NUL"),
    ],
)
def test_faults_far_down_are_named_with_their_line(read, row, message):
    with pytest.raises(ValueError, match=f"line 62: {message}"):
        read("a.csv", b"id,text,note\n" + ROWS + row + ROWS)


def test_a_quote_that_joins_rows_far_down_is_found(read):
    with pytest.raises(ValueError, match="line 32: a quote runs on"):
        read("a.tsv", "id\ttext\n" + "1\tfine\n" * 30 + '2\t"Hello\n3\tbye"\n')


def test_plain_text_is_cut_between_lines_and_its_faults_are_found(read, monkeypatch):
    monkeypatch.setattr("headscope.batches.corpus._PIECE_CHARACTERS", 10)
    expected = ["one\ntwo\nthree\n\n", "é" * 10, "éé\nend"]
    assert read("a.txt", " \r\n" + "".join(expected).replace("\n", "\r\n") + "\n") == expected
    with pytest.raises(ValueError, match="line 32: not UTF-8"):
        read("a.txt", b"a\n" * 31 + b"\xe9\nb\n")


def test_json_lines_take_all_that_python_writes_but_only_text_as_text(read):
    texts, others = random_texts(40), itertools.cycle([1, float("nan"), 2**70, "\ud800"])
    content = "".join(f"{json.dumps({'text': text, 'other': next(others)})}\r\n" for text in texts)
    assert read("a.jsonl", f"{content}\ufeff{content}") == texts * 2
    for text in ("\ud800", "\0", [{"role": "user", "content": "\ud800"}]):
        with pytest.raises(ValueError, match="line 41: expected text"):
            read("a.jsonl", content + json.dumps({"text": text}))
    with pytest.raises(ValueError, match="line 41: not UTF-8"):
        read("a.jsonl", content.encode() + b'{"text": "a", "other": "\xe9"}')


@pytest.mark.parametrize(("top", "line"), [("id,text\n", "1,one\n"), ("", '{"text": "one"}\n')])
def test_an_open_pipe_gives_what_it_holds(top, line):
    reader, writer = os.pipe()
    os.write(writer, (top + line * 30).encode())
    texts = iter(headscope.read_texts(f"/dev/fd/{reader}"))
    assert list(itertools.islice(texts, 30)) == ["one"] * 30
    os.write(writer, line.replace("one", "two").encode())
    assert next(texts) == "two"
    os.close(reader), os.close(writer)


@pytest.mark.parametrize(("name", "line"), [("a.csv", '1,"{}"\r'), ("a.jsonl", '"{}"\n'), ("a.txt", "{}")])
def test_memory_does_not_grow_with_the_file(tmp_path, name, line):
    peaks = []
    for count in (15_000, 30_000):
        (tmp_path / name).write_text("id,text\n" * (name == "a.csv") + line.format("words" * 200) * count)
        tracemalloc.start()
        size = sum(map(len, headscope.read_texts(tmp_path / name)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert size == 1000 * count
    assert peaks[1] < peaks[0] + 1_000_000


@pytest.mark.parametrize("kind", [list, iter])
def test_windows_of_many_texts_are_those_of_each_alone(kind):
    tokenizer, chat = trained_tokenizer("wordpiece"), [{"role": "user", "content": "ask anna why not"}]
    model, texts = build("llama", {"vocab_size": len(tokenizer)}), random_texts(600)
    texts[5:5], texts[300:300] = [chat], [chat, chat]
    expected = []
    for text in texts:
        if text is chat:
            expected.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        elif tokenizer(text, add_special_tokens=False)["input_ids"]:
            expected.append(tokenizer(text)["input_ids"])
    windows = headscope.Windows(model, kind(texts), 128, tokenizer=tokenizer)
    assert [part["input_ids"] for part in windows] == [[ids] for ids in expected]
    assert (windows.texts, windows.empty) == (len(texts), len(texts) - len(expected))


@pytest.mark.parametrize(
    ("text", "count", "furthest"), [("ab", 800, 255), ("a" + " " * 2**17, 4, 1)], ids=["short", "long"]
)
def test_windows_read_a_stream_only_a_little_ahead(text, count, furthest):
    taken = []
    endless = (taken.append(number) or text for number in itertools.count())
    windows = headscope.Windows(tiny_model("llama"), endless, tokenizer=letter_tokenizer())
    for used, _ in enumerate(itertools.islice(windows, count), 1):
        assert windows.texts == used
        assert len(taken) - used <= min(used - 1, furthest)


def test_windows_give_the_texts_before_a_fault(tmp_path):
    (tmp_path / "a.jsonl").write_text('"ab"\n' * 5 + "7\n")
    for texts, error in [(headscope.read_texts(tmp_path / "a.jsonl"), ValueError), (["ab"] * 5 + [7], TypeError)]:
        windows = iter(headscope.Windows(tiny_model("llama"), texts, tokenizer=letter_tokenizer()))
        assert len(list(itertools.islice(windows, 5))) == 5
        with pytest.raises(error):
            next(windows)


def test_texts_get_the_ids_of_a_plain_call_whatever_was_called_before():
    tokenizer, texts = trained_tokenizer("wordpiece"), ["she left at noon", "ask", "why [SEP] not"]
    model, expected = build("llama", {"vocab_size": len(tokenizer)}), tokenizer(texts)["input_ids"]

    class Backwards(type(tokenizer)):
        def __call__(self, texts, **options):
            return super().__call__(texts[::-1], **options)

    def ids(tokenizer):
        return [part["input_ids"][0] for part in headscope.Windows(model, texts, 64, tokenizer=tokenizer)]

    for options in ({}, {"padding": True}, {"truncation": True, "max_length": 3}, {"split_special_tokens": True}):
        tokenizer(texts, **options)
        assert ids(tokenizer) == expected
    (backwards := copy.copy(tokenizer)).__class__ = Backwards
    assert ids(backwards) == expected[::-1]
