"""Named tensors that are read only when asked for: from safetensors files, or from a loaded model."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

Tensors = dict[str, Callable[[], Tensor]]

# What PEFT, torch.compile, TransformerLens and FSDP's checkpointing add to the names of the modules that they wrap.
_WRAPPERS = re.compile(r"\.(base_layer|_orig_mod|_original_component|_checkpoint_wrapped_module)(?=\.|$)")


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def checkpoint_tensors(name: str | os.PathLike[str], revision: str | None = None) -> Tensors:
    """The tensors of a folder or hub model. A shard is downloaded when one of its tensors is first read."""
    name = os.fspath(name)
    saved_at = {path.name: path.stat().st_mtime_ns for path in Path(name).glob("*.safetensors")}

    @functools.cache
    def find(file: str) -> str | None:
        return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)

    def open_file(file: str) -> safe_open:
        if (path := find(file)) is None:
            raise ValueError(f"the checkpoint {name!r} lacks the file {file}")
        if file in saved_at and Path(path).stat().st_mtime_ns != saved_at[file]:
            raise ValueError(f"{path} has changed since head_weights was called; call it again")
        try:
            return safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(f"{path} is cut short or is not a safetensors file ({error})") from error

    def read(file: str, key: str) -> Tensor:
        # Opened anew each time: the pages of a mapped file leave memory with the last tensor that uses them.
        with open_file(file) as opened:
            try:
                return opened.get_tensor(key)
            except SafetensorError as error:
                raise ValueError(f"cannot read {key} from {file} of {name!r} ({error})") from error

    if Path(name, "adapter_config.json").is_file():
        raise ValueError(f"{name!r} holds an adapter; load the model with its adapter and pass that in")
    if find(SAFE_WEIGHTS_NAME):
        with open_file(SAFE_WEIGHTS_NAME) as opened:
            files = dict.fromkeys(opened.keys(), SAFE_WEIGHTS_NAME)
    elif index := find(SAFE_WEIGHTS_INDEX_NAME):
        files = _read_index(index)
    else:
        raise ValueError(f"{name!r} has no safetensors weights; load the model yourself and pass it in")
    return {key: functools.partial(read, file, key) for key, file in files.items()}


def _read_index(path: str) -> dict[str, str]:
    try:
        files = dict(json.loads(Path(path).read_bytes())["weight_map"])
        outside = [file for file in files.values() if Path(file).name != file]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a safetensors index with a weight_map ({error!r})") from error
    if outside:
        raise ValueError(f"{path} names the shard {outside[0]!r}, which is outside its folder")
    return files


def module_in_use(module: Any) -> nn.Module:
    """The copy of a module that PEFT's LN tuning runs in its place; or else the module itself."""
    if "ln_tuning_layers" not in module._modules:
        return module
    active = () if module.merged or module.disable_adapters else module.active_adapters
    copies = (module.ln_tuning_layers[name] for name in active if name in module.ln_tuning_layers)
    return next(copies, module.base_layer)


def model_tensors(model: nn.Module, watch: bool) -> Tensors:
    """The tensors that the model holds now, uncopied, with active LoRA adapters added in and tuned norms in place."""

    tensors: Tensors = {}
    modules = list(model.named_modules(remove_duplicate=False))
    for name, module in modules:
        tensors |= _own_tensors(name, module, watch)
    for name, module in modules:
        if not module._modules:
            continue
        if (in_use := module_in_use(module)) is not module:
            for inner_name, inner in in_use.named_modules(prefix=name, remove_duplicate=False):
                tensors |= _own_tensors(inner_name, inner, watch)
        if _is_plain_lora(module):
            name = plain_name(name)
            tensors = {key: read for key, read in tensors.items() if not key.startswith(f"{name}.lora_")}
            if not (module.merged or module.disable_adapters):
                tensors[f"{name}.weight"] = _with_lora(tensors[f"{name}.weight"], module)
    return tensors


def _own_tensors(name: str, module: nn.Module, watch: bool) -> Tensors:
    if not (module._parameters or module._buffers):
        return {}
    prefix, plain = (f"{name}.", f"{plain_name(name)}.") if name else ("", "")
    held = (*module._parameters.items(), *module._buffers.items())
    return {plain + key: _reader(prefix + key, tensor, watch) for key, tensor in held if tensor is not None}


def _reader(name: str, tensor: Tensor, watch: bool) -> Callable[[], Tensor]:
    """Reads the tensor. With `watch`, not if it has since changed in place: layers of different steps must not mix."""
    plain = type(tensor) in (Tensor, nn.Parameter)
    tensor = tensor.detach() if plain else tensor  # a subclass keeps its type, so that it is refused if read
    if not watch:
        return lambda: tensor

    # Fused optimisers change a tensor without counting up its version, so some of its bits are kept too.
    version, live, kept = None if tensor.is_inference() else tensor._version, None, None
    if plain and tensor.dim() == 2 and tensor.layout is torch.strided and not tensor.is_meta:
        live = tensor.as_strided((min(*tensor.shape, 64),), (sum(tensor.stride()),))  # the start of the diagonal
        kept = live.clone()
    return functools.partial(_unchanged, name, tensor, version, live, kept)


def _unchanged(name: str, tensor: Tensor, version: int | None, live: Tensor | None, kept: Tensor | None) -> Tensor:
    is_same = version is None or tensor._version == version
    if is_same and live is not None and kept is not None:
        is_same = torch.equal(_bits(live), _bits(kept))
    if not is_same:
        raise ValueError(f"{name} has changed since head_weights was called; call it again")
    return tensor


def _bits(vector: Tensor) -> Tensor:
    return vector[:, None].view(torch.uint8)


def _is_plain_lora(module: nn.Module) -> bool:
    return (
        "lora_A" in module._modules
        and not getattr(module, "lora_variant", None)
        and not any(getattr(module, "lora_bias", {}).values())
    )


def _with_lora(base: Callable[[], Tensor], module: Any) -> Callable[[], Tensor]:
    active = [name for name in module.active_adapters if name in module.lora_A or name in module.lora_embedding_A]

    @torch.no_grad()
    def read() -> Tensor:
        weight = base()
        if type(weight) is not Tensor or weight.element_size() < 2:  # quantised: left to be refused
            return weight
        return sum((module.get_delta_weight(name).float() for name in active), weight.float())

    return read
