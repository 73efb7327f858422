"""Models and tokenizers by hub name or folder. No remote code runs and no pickle is opened."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file, extract_commit_hash

from headscope.core.devices import cpu_by_default
from headscope.core.files import PathLike
from headscope.core.text import printable
from headscope.core.types import Device

ModelLike = nn.Module | str | os.PathLike[str]
"""A loaded model, or the hub name or folder to load one from."""

_UNUSED = ("pooler", "masked_spec_embed")  # weights that no attention depends on outside training


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' load report and bar in this thread alone. What matters in the report is raised as an error.

    No setting changes, so other threads' messages and bars go on as before.
    """
    quiet = {threading.get_ident()}

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread not in quiet or record.levelno >= logging.ERROR

    def make_bar(factory: Any, args: Any, options: dict[str, Any]) -> Any:
        if threading.get_ident() in quiet:
            return factory(*args, **{**options, "disable": True})
        return users_hook(factory, args, options) if users_hook else factory(*args, **options)

    users_hook = None
    with ExitStack() as stack:
        stack.callback(quiet.clear)
        users_hook = transformers.utils.logging.set_tqdm_hook(make_bar)
        stack.callback(transformers.utils.logging.set_tqdm_hook, users_hook)
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(is_shown)
            stack.callback(handler.removeFilter, is_shown)
        yield


def check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, ImportError) as error:
        raise ValueError(f"cannot use the device {str(device)!r}: {error}") from error


def load_config(name: str | os.PathLike[str], revision: str | None = None) -> tuple[Any, str | None]:
    """With the commit that a hub model's revision stands for, so that its other files can be of the same version."""
    try:
        if not os.path.exists(name):
            revision = (
                extract_commit_hash(cached_file(os.fspath(name), CONFIG_NAME, revision=revision), None) or revision
            )
        return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False), revision
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot load {os.fspath(name)!r} as a hub name or a model folder: {printable(error)}"
        ) from None


@cpu_by_default
def load_model(
    name: PathLike,
    *,
    device: Device = "cpu",
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
) -> Any:  # as nn.Module, type checkers would refuse `model.generate(...)`
    """Loads a transformers model from safetensors files. No remote code runs, and no pickle is opened.

    Args:
        name: The model's name on the Hugging Face hub, such as "openai-community/gpt2", or its folder.
        device: The device to put the model on, such as "cpu" or "cuda".
        dtype: The dtype of the weights. The default is float32, whatever the checkpoint holds.
        revision: The branch, tag or commit of a hub model. By default, its main branch.

    Returns:
        The model in eval mode, as an instance of the class that the checkpoint names.

    Example:
        >>> model = headscope.load_model("distilbert/distilgpt2")
    """
    device = check_device(device)
    config, commit = load_config(name, revision)
    saved_as = (config.architectures or ["AutoModel"])[0]
    model_class = getattr(transformers, saved_as, transformers.AutoModel)
    try:
        with quietly():
            model, report = model_class.from_pretrained(
                os.path.abspath(name) if os.path.isdir(name) else _with_safetensors(os.fspath(name), commit),
                config=config,
                dtype=dtype,
                revision=commit,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # refused below, by name
            )
    except (OSError, SafetensorError) as error:
        raise ValueError(
            f"cannot load safetensors weights for {os.fspath(name)!r}; to use other files, load the model yourself "
            f"and pass it in ({printable(error)})"
        ) from None
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED)):
        raise ValueError(f"the checkpoint {os.fspath(name)!r} lacks {len(missing)} weights, such as {missing[0]}")
    if mismatched := sorted(report["mismatched_keys"]):
        key, saved, expected = mismatched[0]
        raise ValueError(f"{key} of {os.fspath(name)!r} has shape {list(saved)}, but its config says {list(expected)}")
    model.headscope_revision = revision  # results record it, and transformers does not
    return model.to(device).eval()


def _with_safetensors(name: str, revision: str | None) -> str:
    """Asked for safetensors that a hub repo lacks, transformers would send the user's token to a conversion service."""
    for file in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
        if cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False):
            return name
    raise FileNotFoundError(f"it has no {SAFE_WEIGHTS_NAME}")


def as_model(model: ModelLike) -> nn.Module:
    """The module itself, or the model of that name or folder."""
    if isinstance(model, str | os.PathLike):
        return load_model(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, a hub name or a folder, not {type(model).__name__}")
    return model


def given_tokenizer(tokenizer: Any) -> Any:
    """That of a hub name or a folder; anything else, None too, as it is."""
    return load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer


@contextmanager
def needing_media_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        reason = " ".join(str(error).split()).partition(". ")[0]
        raise ImportError(f"the processor of {name} needs pip install 'headscope[media]' ({reason})") from None


def load_processor(name: str | os.PathLike[str]) -> Any:
    """What turns images or audio, and perhaps text, into a model's inputs."""
    try:
        with quietly(), needing_media_extra(os.fspath(name)):
            try:
                processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
            except (OSError, ValueError, TypeError):  # a speech encoder that writes no text comes with no tokenizer
                processor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"found no processor for {os.fspath(name)!r}; pass processor=") from error
    if isinstance(processor, transformers.PreTrainedTokenizerBase):
        raise ValueError(f"found only a tokenizer for {os.fspath(name)!r}; pass processor=")
    return processor


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    try:
        with quietly():
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise ValueError(f"found no tokenizer for {os.fspath(name)!r}; pass tokenizer=") from error
    # In a folder with no tokenizer files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError(f"found no tokenizer for {os.fspath(name)!r}; pass tokenizer=")
    return tokenizer
