"""No writer destroys a file or leaks a path."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import headscope
from headscope.cli import main
from headscope.core.files import atomic_path
from headscope.core.text import model_name
from letters import letter_tokenizer
from tiny import tiny_model

ESCAPE = "\x1b[31m"


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "private-client" / "model"
    tiny_model("gpt2").save_pretrained(path)
    letter_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def scores():
    return headscope.score_heads(tiny_model("gpt2"), [5, 6, 5])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", ["score", "report"])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "hard", "soft"])
def test_no_command_replaces_a_file_of_the_model(folder, capsys, command, name):
    os.link(folder / "model.safetensors", folder / "hard")
    (folder / "soft").symlink_to("model.safetensors")
    before = contents(folder)
    assert main([command, str(folder), "--out", str(folder / name)]) == 1
    assert "not one of headscope's results" in capsys.readouterr().err
    assert contents(folder) == before


def test_only_results_and_empty_files_are_replaced(scores, tmp_path):
    path = tmp_path / "notes"
    path.write_text("<!DOCTYPE html><title>mine</title>")
    with pytest.raises(ValueError, match="not one of headscope's results"):
        scores.save(path)
    assert "mine" in path.read_text()
    path.write_text("")
    scores.save(path)
    (scores + scores).save(path)
    assert headscope.load(path).counts["entropy"] == 6


@pytest.mark.slow
def test_a_report_replaces_a_report_but_never_its_text(folder, tmp_path):
    corpus, page = tmp_path / "corpus.csv", tmp_path / "page.html"
    corpus.write_text("id,body\n1,one two one two\n")
    options = {"ablation": "none", "composition": False}
    for text in (headscope.read_texts(corpus, "body"), list(headscope.read_texts(corpus, "body"))):
        with pytest.raises(ValueError, match="cannot write"):
            headscope.report(folder, text, out=corpus, **options)
    assert corpus.read_text() == "id,body\n1,one two one two\n"
    headscope.report(folder, "one", out=page, **options)
    assert headscope.report(folder, "two", out=page, **options).html == page.read_text(encoding="utf-8")
    assert "private-client" not in page.read_text(encoding="utf-8")
    os.link(page, tmp_path / "link.html")
    with pytest.raises(ValueError, match="it is the input"):
        headscope.report(folder, headscope.read_texts(tmp_path / "link.html"), out=page, **options)


def test_a_tilde_is_the_home_folder(scores, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    scores.save("~/scores")
    (tmp_path / "a.txt").write_text("one")
    assert (tmp_path / "scores").exists()
    assert headscope.load("~/scores").counts == scores.counts
    assert list(headscope.read_texts("~/a.txt")) == ["one"]


def test_the_next_save_clears_what_a_killed_one_left_but_not_a_running_one(scores, tmp_path):
    script = """
import os, pathlib, sys
from headscope.core.files import atomic_path
with atomic_path(pathlib.Path(sys.argv[1])) as temporary:
    temporary.with_name(".tmp-of-a-library").write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "killed"]).returncode == 9
    assert list(tmp_path.iterdir())
    with atomic_path(tmp_path / "running") as temporary:
        temporary.write_text("whole")
        scores.save(tmp_path / "next")
    assert {path.name for path in tmp_path.iterdir()} == {"running", "next"}
    assert (tmp_path / "running").read_text() == "whole"


def test_a_file_reaches_the_disk_before_it_replaces_another(scores, tmp_path, monkeypatch):
    path, flushed = tmp_path / "scores", []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append((Path(file.name).read_bytes(), path.read_bytes())))
    scores.save(path)
    old = path.read_bytes()
    assert flushed == []
    (scores + scores).save(path)
    assert flushed == [(path.read_bytes(), old)]
    with atomic_path(tmp_path / "checkpoint") as temporary:
        temporary.write_text("new")
    assert flushed[1][0] == b"new"


def test_a_historys_new_step_reaches_the_disk(scores, tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(Path(file.name).read_bytes()))
    headscope.ScoreHistory(tmp_path).add(3, scores)
    assert flushed == [(tmp_path / "step-00000003.safetensors").read_bytes()]


def test_saving_works_without_locks_and_then_clears_nothing(scores, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with atomic_path(tmp_path / "running") as temporary:
        temporary.write_text("whole")
        assert temporary.parent.stat().st_mode & 0o077 == 0  # nobody else can read it meanwhile
        scores.save(tmp_path / "next")
    assert {path.name for path in tmp_path.iterdir()} == {"running", "next"}


def test_any_view_is_saved_as_its_values_and_a_loaded_result_needs_its_file_no_more(tmp_path):
    x = torch.arange(6.0, requires_grad=True).view(2, 3)
    views = {"whole": x, "same": x, "row": x[1:], "turned": x.T, "half": x.bfloat16(), "empty": torch.empty(0, 3)}
    views |= {"repeated": x[:1].expand(2, 3), "negated": (x * 1j).conj().imag, "conjugate": (x * 1j).conj()}
    headscope.HeadValues({"x": x}, views).save(path := tmp_path / "values")
    loaded = headscope.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(loaded.info, views, atol=0, rtol=0)


@pytest.mark.slow
def test_scores_are_saved_though_nobody_reads_the_output(folder, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "headscope", "score", folder, "--json", "--out", tmp_path / "scores"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
    assert headscope.load(tmp_path / "scores").info["model"] == "model"


def test_results_name_only_the_models_own_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = headscope.load_model("private-client/model")
    monkeypatch.chdir(folder)
    for source in (model, folder, f"{folder}/", "."):
        scores = headscope.score_heads(source, "abab")
        assert scores.info["model"] == "model"
    scores.save(tmp_path / "scores")
    assert b"private-client" not in (tmp_path / "scores").read_bytes()


@pytest.mark.parametrize(
    ("source", "name"),
    [("openai-community/gpt2", "openai-community/gpt2"), ("/gone/client/run-1", "run-1"), ("../a/b", "b"), ("", "")],
)
def test_model_names(source, name):
    assert model_name(source) == name


def test_escape_codes_in_names_are_shown_as_text(folder, tmp_path, capsys):
    model, text = folder.rename(folder.with_name(f"m{ESCAPE}")), tmp_path / f"t{ESCAPE}.csv"
    text.write_text(f"id,{ESCAPE}\n1,abab\n")
    for words, status in [
        (["score", model], 0),
        (["score", model, "--text", text], 1),
        (["score", model, "--text", f"missing{ESCAPE}"], 1),
        (["score", model, "--out", text], 1),
        (["score", model / "missing"], 1),
    ]:
        capsys.readouterr()
        assert main(list(map(str, words))) == status
        shown = "".join(capsys.readouterr())
        assert "\x1b" not in shown
        assert r"\x1b[31m" in shown
    for call in (lambda: list(headscope.read_texts(text)), lambda: headscope.load(Path(text))):
        with pytest.raises(ValueError, match=r"t\\x1b\[31m"):
            call()
