"""The score, check and ablate commands, and what loading refuses."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

import headscope
from headscope.cli import main
from tiny import HEADS, LAYERS, build


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    build("gpt2", {"vocab_size": 50257, "n_positions": 64}).save_pretrained(path)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(path)
    return str(path)


def run(capsys, *words):
    capsys.readouterr()
    return main([str(word) for word in words]), *capsys.readouterr()


def test_score_prints_the_top_heads_and_saves(folder, tmp_path, capsys):
    status, out, _ = run(capsys, "score", folder, "--top", 2, "--out", tmp_path / "s.safetensors")
    scores = headscope.score_heads(folder)
    assert (status, out) == (0, scores.table(2) + "\n")
    assert torch.equal(headscope.load(tmp_path / "s.safetensors")["induction"], scores["induction"])


def test_json_stands_alone_and_long_text_is_split(folder, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("id;body\n1;one two three\n2;\n", encoding="utf-8")
    _, out, err = run(capsys, "score", folder, "--json", "--text", tmp_path / "a.csv", "--column", "body")
    assert json.loads(out) == headscope.score_heads(folder, "one two three").to_dict()
    assert json.loads(out)["induction"] == [[None] * HEADS] * LAYERS
    assert "skipped 1 empty" in err
    (tmp_path / "a.txt").write_text(" word" * 150, encoding="utf-8")
    _, out, _ = run(capsys, "score", folder, "--text", tmp_path / "a.txt", "--dtype", "bfloat16")
    assert "150 tokens in 3 sequences; bfloat16" in out
    assert "split 1 into windows of at most 64 tokens" in out


def test_check_and_ablate(folder, capsys):
    assert "agrees with eager attention" in run(capsys, "check", folder)[1]
    effect = json.loads(run(capsys, "ablate", folder, "--heads", "1.2", "--json")[1])["effect"]
    probe = headscope.repeated_tokens(folder, sequences=4, length=25)
    assert effect == headscope.ablation_sweep(folder, probe, heads=[(1, 2)], at=slice(26, None)).to_dict()["effect"]
    together = json.loads(run(capsys, "ablate", folder, "--together", "1.2", "0.1", "--json")[1])
    expected = headscope.ablation_sweep(folder, probe, groups=[["1.2", "0.1"]], at=slice(26, None))
    assert together == {"1.2 0.1": expected.effect.item()}
    assert "first order" in run(capsys, "ablate", folder, "--estimate")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--text", "missing.txt"], "missing.txt"),
        (["--text", "empty.txt"], "holds no text"),
        (["--text", "empty.txt", "--out", "empty.txt"], "it is the input"),
        (["--out", "nowhere/s.safetensors"], "does not exist"),
        (["--device", "abacus"], "cannot use the device"),
        (["--column", "text"], "needs --text"),
        (["--window", "8"], "needs --text"),
    ],
)
def test_faults_take_one_line(folder, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n")
    status, out, err = run(capsys, "score", folder, *words)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_loading_refuses_pickles_remote_code_and_missing_weights(tmp_path):
    model = build("gpt2", {})
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="safetensors"):
        headscope.load_model(tmp_path)
    kept = {name: x.clone() for name, x in model.state_dict().items() if "h.1.attn" not in name}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks 4 weights"):
        headscope.load_model(tmp_path)
    safetensors.torch.save_file(
        {name: x[:5].clone() for name, x in model.state_dict().items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match="but its config says"):
        headscope.load_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-5])
    with pytest.raises(ValueError, match="safetensors"):
        headscope.load_model(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('remote code ran')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(ValueError, match="custom code"):
        headscope.load_model(tmp_path)


def test_imports_stay_light():
    script = """
import contextlib, sys, headscope.cli
for command in headscope.cli.COMMANDS:
    with contextlib.suppress(SystemExit):
        headscope.cli.main([command, "--help"])
assert "torch" not in sys.modules
import headscope_kernels.attention.cpu, headscope_kernels.attention.reference
assert "transformers" not in sys.modules
headscope.attention
assert not {"triton", "matplotlib", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_a_fault_after_loading_takes_one_line_of_a_real_process(folder):
    command = [sys.executable, "-m", "headscope", "ablate", folder, "--heads", "99.0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "unknown head 99.0" in done.stderr


def test_torchrun_shares_the_work_and_prints_once(folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    out = subprocess.check_output(
        [*launcher, "--master-port=29641", "-m", "headscope", "score", folder, "--json"], text=True
    )
    torch.testing.assert_close(torch.tensor(json.loads(out)["entropy"]), headscope.score_heads(folder)["entropy"])
