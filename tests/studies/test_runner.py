"""The studies' shared machinery, driven through a stand-in study."""

import contextlib
import errno
import itertools
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest
import torch
from filelock import FileLock

import headscope
from headscope.cli import main
from headscope.studies import catalog, run_study
from headscope.studies.figures import label, panels
from headscope.studies.intervals import mean_and_margin
from headscope.studies.settings import choose_settings, describe_settings, setting
from letters import letter_tokenizer
from tiny import tiny_model


@dataclass(frozen=True)
class Settings:
    size: int = setting(3, "numbers to draw")
    rate: float = setting(0.5, "a share", high=1)
    pools: tuple[int, ...] = setting((1, 2), "a list", low=0)
    kind: Literal["a", "b"] = setting("a", "a choice")
    flag: bool = setting(False, "a switch")
    data: Path | None = setting(None, "a file")


@pytest.fixture
def study(monkeypatch):
    """Registered as "toy", and as "toy-model" for a pretrained model. It is interrupted before stage `stop_at`."""

    def stage(name, size):
        if toy.stop_at == name:
            raise KeyboardInterrupt
        toy.ran.append(name)
        return torch.rand(size)

    def measure(settings, run):
        curves = {name: run.stage(name, lambda name=name: stage(name, settings.size)) for name in ("first", "second")}
        return {"summary": {"total": sum(curves["second"]), "undefined": float("nan")}, "curves": curves}

    def draw(results):
        figure, (axes,) = panels("Toy")
        axes.plot(results["curves"]["first"], label="first")
        label(axes, "index", "value")
        return {results["settings"]["kind"]: figure}

    toy = SimpleNamespace(
        Settings=Settings, PRESETS={"tiny": {"size": 2}}, measure=measure, draw=draw, ran=[], stop_at=None
    )
    for name, row in {"toy": catalog.Study("a toy"), "toy-model": catalog.Study("a toy", "unused")}.items():
        monkeypatch.setitem(catalog.STUDIES, name, row)
        monkeypatch.setitem(sys.modules, f"headscope.studies.{name.replace('-', '_')}", toy)
    return toy


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_writes_strict_json_and_figures_and_leaves_the_generator_alone(study, tmp_path):
    before = torch.get_rng_state()
    results = run_study("toy", tmp_path / "new" / "out", preset="tiny", seed=4, rate=0.25)
    assert torch.equal(torch.get_rng_state(), before)
    assert results == json.loads((tmp_path / "new/out/results.json").read_text(), parse_constant=pytest.fail)
    assert results["settings"] == {"size": 2, "rate": 0.25, "pools": [1, 2], "kind": "a", "flag": False, "data": None}
    assert results["summary"] == {"total": sum(results["curves"]["second"]), "undefined": None}
    assert (results["format"], results["seed"], results["figures"]) == (1, 4, ["a.png"])
    assert results["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert (tmp_path / "new/out/a.png").read_bytes().startswith(b"\x89PNG")


def test_resumes_without_repeating_a_stage_and_ends_as_an_unbroken_run(study, tmp_path):
    study.stop_at = "second"
    with pytest.raises(KeyboardInterrupt):
        run_study("toy", tmp_path / "broken")
    with pytest.raises(ValueError, match="seed is 0 there and 1 here"):
        run_study("toy", tmp_path / "broken", seed=1)
    study.stop_at = None
    resumed = run_study("toy", tmp_path / "broken")
    assert resumed == run_study("toy", tmp_path / "broken")
    assert study.ran == ["first", "second"]
    assert resumed == run_study("toy", tmp_path / "whole")
    assert resumed["curves"] != run_study("toy", tmp_path / "other", seed=1)["curves"]


def test_other_results_are_replaced_only_on_request(study, tmp_path):
    first = run_study("toy", tmp_path)
    (tmp_path / "mine.png").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"kind is 'a' there and 'b' here.*--overwrite"):
        run_study("toy", tmp_path, kind="b")
    assert contents(tmp_path) == before
    assert run_study("toy", tmp_path, kind="b", seed=1, overwrite=True)["curves"] != first["curves"]
    assert {path.name for path in tmp_path.glob("*.png")} == {"b.png", "mine.png"}


def test_a_run_that_kept_nothing_does_not_block_the_folder(study, tmp_path):
    study.stop_at = "first"
    with pytest.raises(KeyboardInterrupt):
        run_study("toy", tmp_path)
    study.stop_at = None
    assert run_study("toy", tmp_path, seed=1)["seed"] == 1


@pytest.mark.parametrize("name", ["results.json", "a.png", "checkpoints/mine.safetensors"])
def test_files_that_no_study_wrote_are_never_replaced(study, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match="no study wrote"):
        run_study("toy", tmp_path, overwrite=True)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_two_runs_cannot_share_a_folder(study, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="another study is running"):
        run_study("toy", tmp_path)


def test_changed_weights_or_input_files_make_another_run(study, tmp_path):
    model, data = torch.nn.Linear(2, 2), tmp_path / "data.txt"
    data.write_text("one")
    run_study("toy-model", tmp_path / "out", model=model, data=data)
    model.bias.data += 1
    with pytest.raises(ValueError, match="checksums: weights"):
        run_study("toy-model", tmp_path / "out", model=model, data=data)
    data.write_text("two")
    with pytest.raises(ValueError, match="checksums: data"):
        run_study("toy-model", tmp_path / "out", model=model, data=data)


def test_a_run_under_an_ablation_is_not_taken_for_the_unedited_one(study, tmp_path):
    model = tiny_model("gpt2")
    with headscope.ablate(model, ["1.2"]):
        run_study("toy-model", tmp_path, model=model)
    with pytest.raises(ValueError, match="checksums: edits"):
        run_study("toy-model", tmp_path, model=model)


def test_a_models_name_stays_text_in_a_figures_title():
    figure, _ = panels("a$_$ 日")
    figure.draw_without_rendering()
    assert figure.get_suptitle() == r"a\$_\$ \u65e5"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sise": 3}, "unknown setting 'sise'; this study has size, rate"),
        ({"size": 0}, "size must be a whole number of at least 1, not 0"),
        ({"size": 2.5}, "whole number, not 2.5"),
        ({"size": True}, "whole number, not True"),
        ({"rate": "nan"}, "from 0 to 1"),
        ({"pools": "1,x"}, "not 'x'"),
        ({"pools": []}, "at least one"),
        ({"kind": "c"}, "one of a, b"),
        ({"flag": "maybe"}, "one of true, false"),
        ({"data": "absent.txt"}, "must name a file"),
        ({"preset": "huge"}, "unknown preset"),
        ({"seed": -1}, "seed must be"),
        ({"device": "abacus"}, "cannot use the device"),
        ({"model": "gpt2"}, "trains a model of its own"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(study, tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_study("toy", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_shown_settings_can_be_passed_back(study):
    settings = choose_settings(study, "tiny", {"pools": [0, 7], "flag": True})
    shown = dict(line.split()[0].split("=") for line in describe_settings(settings).splitlines())
    assert choose_settings(study, "default", shown) == settings == Settings(size=2, pools=(0, 7), flag=True)


def test_command_line(study, tmp_path, capsys):
    command = ["study", "toy", "--out", str(tmp_path)]
    assert main([*command, "--set", "size=5", "pools=3,4", "--set", "flag=true"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert [results["settings"][name] for name in ("size", "pools", "flag")] == [5, [3, 4], True]
    assert capsys.readouterr().out.split() == ["total", f"{results['summary']['total']:.4g}", "undefined", "-"]
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0


@pytest.mark.slow
def test_help_lists_the_studies_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "headscope", "study", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in catalog.STUDIES)
    assert "torch" not in done.stderr


def test_interval_against_the_t_table():
    mean, margin = mean_and_margin([1, 2, 3])
    assert (mean, margin) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)


def test_a_failed_overwrite_keeps_the_earlier_results_and_can_be_resumed(study, tmp_path):
    first = run_study("toy", tmp_path)
    (tmp_path / "checkpoints/mine.safetensors").write_text("mine")
    study.stop_at = "second"
    with pytest.raises(KeyboardInterrupt):
        run_study("toy", tmp_path, seed=1, overwrite=True)
    assert run_study("toy", tmp_path) == first
    study.stop_at, study.ran = None, []
    assert run_study("toy", tmp_path, seed=1, overwrite=True) == run_study("toy", tmp_path, seed=1)
    assert study.ran == ["second"]
    names = {str(path.relative_to(tmp_path)) for path in contents(tmp_path)}
    kept = {f"checkpoints/{name}" for name in ("first.stage.json", "second.stage.json", "mine.safetensors")}
    assert names == {"results.json", "run.json", "a.png", *kept}


def test_a_run_that_failed_at_once_leaves_no_claim_on_the_folder(study, tmp_path):
    study.stop_at = "first"
    with pytest.raises(KeyboardInterrupt):
        run_study("toy", tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_run_cut_off_at_any_write_resumes(study, tmp_path, monkeypatch, overwrite):
    """Nothing is written after the failure, as after a kill."""
    whole = run_study("toy", tmp_path / "whole", seed=1)
    figure = (tmp_path / "whole/a.png").read_bytes()
    monkeypatch.setattr(study, "draw", lambda _: {"a": SimpleNamespace(savefig=lambda p, **_: p.write_bytes(figure))})
    for allowed in itertools.count():
        out, writes = tmp_path / str(allowed), itertools.count()
        if overwrite:
            run_study("toy", out)

        def failing(real, writes=writes, allowed=allowed):
            def write(file, *args, **kwargs):
                if file.suffix != ".lock" and next(writes) >= allowed:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real(file, *args, **kwargs)

            return write

        study.ran = []
        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(Path, "replace", failing(Path.replace))
            patch.setattr(Path, "unlink", failing(Path.unlink))
            run_study("toy", out, seed=1, overwrite=overwrite)
            break
        assert run_study("toy", out, seed=1, overwrite=overwrite) == whole
        assert len(study.ran) <= 3  # only a stage whose own write failed runs again
        assert {path.name for path in contents(out)} == {path.name for path in contents(tmp_path / "whole")}
    assert allowed >= 5


def test_a_first_run_under_overwrite_resumes(study, tmp_path):
    study.stop_at = "second"
    with pytest.raises(KeyboardInterrupt):
        run_study("toy", tmp_path, overwrite=True)
    study.stop_at = None
    run_study("toy", tmp_path, overwrite=True)
    assert study.ran == ["first", "second"]


def test_a_users_picture_is_not_replaced_by_a_figure_of_its_name(study, tmp_path):
    first = run_study("toy", tmp_path)
    (tmp_path / "b.png").write_text("mine")
    with pytest.raises(ValueError, match="not one of headscope's results"):
        run_study("toy", tmp_path, kind="b", overwrite=True)
    assert (tmp_path / "b.png").read_text() == "mine"
    assert run_study("toy", tmp_path) == first


def test_results_hold_no_paths_and_folders_that_do_still_resume(study, tmp_path):
    model, data, out = torch.nn.Linear(2, 2), tmp_path / "data.txt", tmp_path / "out"
    model.name_or_path = str(tmp_path / "model")
    data.write_text("one")
    results = run_study("toy-model", out, model=model, data=data, tokenizer=letter_tokenizer())
    assert (results["model"], results["settings"]["data"]) == ("model", "data.txt")
    assert not any(str(tmp_path).encode() in content for content in contents(out).values())
    (out / "results.json").unlink()
    record = json.loads((out / "run.json").read_text())
    record["model"], record["settings"]["data"] = model.name_or_path, str(data)
    (out / "run.json").write_text(json.dumps(record))
    assert run_study("toy-model", out, model=model, data=data, tokenizer=letter_tokenizer()) == results
    assert study.ran == ["first", "second"]
