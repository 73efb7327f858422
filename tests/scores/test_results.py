"""HeadScores: reading, merging and saving."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import headscope
from eager import assert_scores
from tiny import HEADS, LAYERS, random_ids, tiny_model

SEQUENCES = [random_ids(length, seed=length) for length in (14, 6, 11, 20, 9)]


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def scores(model):
    return headscope.score_heads(model, SEQUENCES, per_token=True, patterns=[(1, 2)], examples=4)


def test_reading(scores):
    best = scores.top("induction", 3)
    assert [scores["induction"][head] for head in best] == scores["induction"].flatten().topk(3).values.tolist()
    assert str(headscope.Head(5, 1)) == "5.1"
    assert f"{best[0]} {scores['induction'][best[0]]:.3f}" in repr(scores)
    assert (scores["entropy"].dtype, type(scores.counts["entropy"])) == (torch.float32, int)
    frame = scores.to_frame()
    assert frame.shape == (LAYERS * HEADS, 9)
    assert frame.loc[(2, 4)].to_dict() == scores.of("2.4")
    with pytest.raises(ValueError, match="did you mean 'entropy'"):
        scores["entrpy"]
    assert "entrpy" not in scores


def test_a_score_with_no_row_says_why(model):
    scores = headscope.score_heads(model, [3, 4, 5])
    assert scores["induction"].isnan().all()
    assert scores.counts["induction"] == 0
    assert scores.to_dict()["induction"][0][0] is None
    assert "no token repeats" in repr(scores)
    with pytest.raises(ValueError, match="no token repeats"):
        scores.top("induction")


def test_standard_errors_treat_sequences_as_the_units(model):
    scores = headscope.score_heads(model, random_ids(7, 10), per_token=True)
    means = scores.per_token["entropy"].mean(3)
    torch.testing.assert_close(scores.stderr["entropy"], means.std(2) / 7**0.5)
    assert headscope.score_heads(model, SEQUENCES[0]).stderr["entropy"].isnan().all()


def test_parts_merge_into_the_whole(model, scores):
    first, second = (headscope.score_heads(model, iter(part), examples=4) for part in (SEQUENCES[:2], SEQUENCES[2:]))
    merged = first + second
    assert_scores(merged, scores)
    assert_scores(merged.stderr, scores.stderr)
    assert (merged.counts, merged.info) == (scores.counts, scores.info)
    assert [p[:2] for p in merged.examples("entropy", "1.1")] == [p[:2] for p in scores.examples("entropy", "1.1")]
    with pytest.raises(ValueError, match="differ in exclude_first"):
        first.merge(headscope.score_heads(model, SEQUENCES, exclude_first=True))


@pytest.mark.parametrize("form", [{}, {"top_k": 2}, {"received": True}, {"pool": 4}])
def test_a_file_holds_everything(model, tmp_path, form):
    wanted = headscope.Patterns([(1, 2), (0, 0)], **form)
    scores = headscope.score_heads(model, SEQUENCES, per_token=True, patterns=wanted, examples=2, spans={"a/b": (0, 3)})
    scores.save(tmp_path / "s.safetensors")
    loaded = headscope.load(tmp_path / "s.safetensors")
    loaded.save(tmp_path / "s.safetensors")
    for part in (dict, lambda s: s.stderr, lambda s: s.per_token, lambda s: dict(s.patterns), lambda s: s.patterns.ids):
        torch.testing.assert_close(part(loaded), part(scores), atol=0, rtol=0, equal_nan=True)
    assert (loaded.info, loaded.counts, repr(loaded)) == (scores.info, scores.counts, repr(scores))
    assert loaded.examples("a/b", (0, 1)) == scores.examples("a/b", (0, 1))
    assert [path.name for path in tmp_path.iterdir()] == ["s.safetensors"]


@pytest.mark.parametrize("form", ["weights", "pooled", "received", "top-keys"])
def test_every_part_of_a_file_of_format_version_1_opens_and_saves_again(form, tmp_path):
    """Written by release 0.1.0, from the model folder /tmp/private/model."""
    path = Path(__file__).parent / "data" / f"{form}-format-1.safetensors"
    tensors, old = safetensors.torch.load_file(path), headscope.load(path)
    old.save(tmp_path / "again")
    assert b"private" not in (tmp_path / "again").read_bytes()
    for scores in (old, headscope.load(tmp_path / "again")):
        patterns = scores.patterns
        found = {f"scores/{name}": values for name, values in scores.items()}
        found |= {f"per_token/{name}": values for name, values in scores.per_token.items()}
        found |= {f"layout/{name}": getattr(patterns, name) for name in ("ids", "queries", "query_ids")}
        for head, kept in patterns.items():
            top = form == "top-keys"
            found |= (
                {f"patterns/{head}": kept.weights, f"top_keys/{head}": kept.keys} if top else {f"patterns/{head}": kept}
            )
        expected = {name: x for name, x in tensors.items() if not name.startswith(("tally", "places"))}
        torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
        assert [place.value for place in scores.examples("a/b", "0.1")] == tensors["places/values"][1, 0, 1].tolist()
        assert (patterns.pool, patterns.info["model"]) == (2 if form == "pooled" else 1, "model")


def test_files_of_format_version_1_merge_as_they_did(tmp_path):
    data = Path(__file__).parent / "data"
    first, second = (headscope.load(data / f"{form}-format-1.safetensors") for form in ("weights", "pooled"))
    assert (first + second).counts["entropy"] == 2 * first.counts["entropy"]
    moved = (data / "pooled-format-1.safetensors").read_bytes().replace(b"/tmp/private", b"/tmp/another")
    (tmp_path / "moved").write_bytes(moved)
    with pytest.raises(ValueError, match="differ in weights"):
        first + headscope.load(tmp_path / "moved")
    second.info["weights"] = "0123abcd"  # as a result of today has
    assert (first + second).info["weights"] == "0123abcd"


def test_a_file_of_format_version_1_opens():
    """Written by release 0.1.0, from a model whose attention is uniform, on the ids 5 6 5 6 and 5 6."""
    scores = headscope.load(Path(__file__).parent / "data" / "scores-format-1.safetensors")
    assert scores["induction"].tolist() == [[pytest.approx(7 / 24)] * 2]
    assert (scores.counts["entropy"], scores.backend) == (6, "cpu")
    assert scores.per_token["max_weight"][0, 0, 0].tolist() == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])
    assert scores.patterns[0, 1].keys[0, 2].tolist() == [0, 1]
    assert scores.examples("entropy", (0, 0))[0][:2] == (0, 3)


def test_a_failed_save_keeps_the_old_file(scores, tmp_path, monkeypatch):
    def write_half(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("no space left")

    path = tmp_path / "s.safetensors"
    scores.save(path)
    old = path.read_bytes()
    monkeypatch.setattr(safetensors, "serialize_file", write_half)
    with pytest.raises(OSError, match="no space"):
        scores.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_other_files_are_refused(scores, tmp_path):
    path = tmp_path / "s.safetensors"
    scores.save(path)
    whole, ours = path.read_bytes(), {"format": "headscope.HeadScores", "format_version": "1"}
    for content, message in [
        (whole[:-9], "cut short"),
        (b"", "cut short"),
        (b"layer,head\n" * 9, "not a safetensors file"),
        (safetensors.torch.save({"weight": torch.ones(1)}), "not one of headscope's"),
        (safetensors.torch.save({"x": torch.ones(1)}, ours | {"format_version": "3"}), "format version 3"),
        (safetensors.torch.save({"x": torch.ones(1)}, ours | {"header": json.dumps({})}), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            headscope.load(path)


def test_a_saved_file_has_the_usual_permissions_and_keeps_its_own(tmp_path):
    scores, path = headscope.score_heads(tiny_model("gpt2"), SEQUENCES), tmp_path / "scores.safetensors"
    (tmp_path / "plain").touch()
    scores.save(path)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    scores.save(path)
    assert path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(IsADirectoryError, match="is a folder"):
        headscope.load(tmp_path)
