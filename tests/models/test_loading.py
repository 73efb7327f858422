"""Loading refuses what is unsafe or damaged, and changes nothing that the rest of the process can see."""

import io
import json
import logging
import os
import threading

import huggingface_hub.utils
import pytest
import safetensors.torch
import torch
import transformers

import headscope
from headscope.models import checkpoint, loading
from letters import letter_tokenizer
from tiny import build, tiny_model


def settings():
    return (
        huggingface_hub.utils.are_progress_bars_disabled(),
        transformers.logging.is_progress_bar_enabled(),
        transformers.logging.get_verbosity(),
        dict(os.environ),
    )


def test_loading_is_quiet_and_other_threads_see_no_change(tmp_path, monkeypatch, capfd, caplog):
    caplog.set_level(logging.WARNING, "transformers")
    tiny_model("gpt2").save_pretrained(tmp_path)
    load, seen, log, bar = transformers.GPT2LMHeadModel.from_pretrained, [], io.StringIO(), io.StringIO()
    logger = transformers.logging.get_logger("transformers.modeling_utils")
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [logging.StreamHandler(log)])

    def look():
        seen.append(settings())
        logger.warning("from another thread")
        list(transformers.logging.tqdm(range(3), file=bar))

    def watched(*args, **kwargs):
        logger.warning("from the load")
        (thread := threading.Thread(target=look)).start()
        thread.join()
        return load(*args, **kwargs)

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "from_pretrained", watched)
    capfd.readouterr()
    with huggingface_hub.utils.disable_progress_bars():
        before = settings()
        headscope.load_model(tmp_path)
        assert seen == [before] == [settings()]
    assert (log.getvalue(), capfd.readouterr().err) == ("from another thread\n", "")
    assert ("3/3" in bar.getvalue()) == transformers.logging.is_progress_bar_enabled()


def test_a_hub_model_without_safetensors_is_refused_before_transformers_would_convert_it(monkeypatch):
    monkeypatch.setattr(loading, "load_config", lambda *_: (transformers.GPT2Config(architectures=["GPT2Model"]), None))
    monkeypatch.setattr(loading, "cached_file", lambda *args, **kwargs: None)
    monkeypatch.setattr(transformers.GPT2Model, "from_pretrained", lambda *args, **kwargs: pytest.fail("it loaded"))
    with pytest.raises(ValueError, match=r"it has no model\.safetensors"):
        headscope.load_model("some/pickles")


def test_a_folder_saved_again_gives_its_new_tokenizer(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    model = headscope.load_model(tmp_path)
    with pytest.raises(ValueError, match="found no tokenizer"):
        headscope.score_heads(model, "abc")
    for template, tokens in [(None, 3), ("<s> $A", 4), ("<s> $A </s>", 5)]:
        letter_tokenizer(template).save_pretrained(tmp_path)
        assert headscope.score_heads(model, "abc").info["tokens"] == tokens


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


@pytest.mark.hub
def test_the_files_of_a_hub_model_are_all_of_one_commit(monkeypatch):
    asked, find = [], checkpoint.cached_file
    monkeypatch.setattr(
        checkpoint, "cached_file", lambda *args, **kwargs: asked.append(kwargs) or find(*args, **kwargs)
    )
    headscope.head_weights("distilbert/distilgpt2")
    assert {len(each["revision"]) for each in asked} == {40}
