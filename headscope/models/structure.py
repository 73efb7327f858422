"""Where a model keeps its layers, and what input it can take."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from headscope.core.caching import cached
from headscope.core.text import model_name

STACKS = ("encoder", "decoder", "cross")
# A model with a module or buffer of one of these names has a fixed table of positions.
_POSITION_TABLES = {"wpe", "position_embeddings", "embed_positions", "positions_embed", "pos_encoding"}


@dataclass(frozen=True)
class Anatomy:
    """One stack of attention layers, and the model around it."""

    model: nn.Module  # without wrappers
    wrapper: nn.Module  # what is called: the model, with any wrapper that takes part in the computation
    holder: nn.Module  # the part of the model that holds the stack
    blocks: nn.ModuleList | None  # one per layer; None where layers are known only by the order of their calls
    config: Any  # the text config; None for a module that is not from transformers
    layers: int  # for a user's own module, these two are 0 until a `Runner` has watched it
    heads: int
    vocabulary: int | None
    max_length: int | None  # the size of its table of positions, if it has one
    stack: str | None = None  # of an encoder-decoder
    equal_lengths: bool = False  # padding would change the result, so sequences of one length only may share a pass
    whole_rows: bool = False  # it looks for something in a row's ids, so it must always be given all of them
    takes_ids: bool = True  # False for a user's own module of which only the blocks are wanted

    @property
    def name(self) -> str:
        return model_name(getattr(self.model, "name_or_path", "") or "") or type(self.model).__name__

    @cached
    def device(self) -> torch.device:
        """Where the ids go. Offloaded weights are on the meta device, and accelerate moves the input for them."""
        device = next(self.holder.parameters(), torch.empty(0)).device
        return torch.device("cpu") if device.type == "meta" else device

    @cached
    def dtype(self) -> torch.dtype:
        return next((p.dtype for p in self.holder.parameters() if p.is_floating_point()), torch.float32)

    @property
    def arithmetic(self) -> torch.dtype:
        """The dtype of its products, which autocast may set."""
        kind = self.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if autocast else self.dtype

    @property
    def window(self) -> int | None:
        """The fewest keys to which any of its layers may be limited."""
        sizes = (_first(self.config, name) for name in ("sliding_window", "attention_chunk_size", "local_attention"))
        return min(filter(None, sizes), default=None)

    @property
    def context(self) -> int | None:
        """The longest input that the model was built for."""
        return self.max_length or _first(self.config, "max_position_embeddings", "n_positions") or None


def is_transformers_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")  # slow to import, and loaded already if it matters
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def unwrap(model: nn.Module, *, keep_adapters: bool = False) -> nn.Module:
    """The model inside torch.compile, DistributedDataParallel, TransformerLens and PEFT, whose layers stay in it."""
    wrapper: Any = model
    if "_orig_mod" in model._modules:
        inside = wrapper._orig_mod
    elif isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inside = model.module
    elif type(model).__name__ == "TransformerBridge":
        inside = wrapper.original_model
    elif hasattr(type(model), "get_base_model") and not keep_adapters:
        if wrapper.active_peft_config.is_prompt_learning:
            raise ValueError("PEFT prompt learning adds virtual tokens, which have no scores; pass its base model")
        inside = wrapper.get_base_model()
    else:
        return model
    return unwrap(inside, keep_adapters=keep_adapters)


def find_blocks(module: nn.Module, layers: int) -> nn.ModuleList | None:
    """The first list of that length, outside any tower that reads images."""
    if isinstance(module, nn.ModuleList) and len(module) == layers:
        return module
    parts = (part for part in module.children() if getattr(part, "main_input_name", None) != "pixel_values")
    return next((blocks for part in parts if (blocks := find_blocks(part, layers)) is not None), None)


def describe_transformers_model(model: Any, wrapper: Any, stack: str | None) -> Anatomy:
    config = model.config
    if model.main_input_name != "input_ids":
        raise ValueError(f"{type(model).__name__} takes {model.main_input_name}; headscope needs a model of token ids")
    if config.is_encoder_decoder:
        stack = stack or "encoder"
        if stack not in STACKS:
            raise ValueError(f"unknown stack {stack!r}; choose from {', '.join(STACKS)}")
        side = "encoder" if stack == "encoder" else "decoder"
        holder = getattr(model, f"get_{side}")()
        config = getattr(config, side, config)
    elif stack is not None:
        raise ValueError(f"stack= is for encoder-decoders, and {type(model).__name__} has one stack")
    else:
        config = config.get_text_config()
        holder = model.base_model if config is model.config else model.get_decoder()
        side = "decoder" if getattr(config, "is_decoder", False) else "encoder"  # BART's decoder can stand alone
    layers = _first(config, f"{side}_layers", f"num_{side}_layers", "num_hidden_layers")
    heads = _first(config, f"{side}_attention_heads", f"num_{side}_attention_heads", "num_attention_heads")
    if not (layers and heads):
        raise ValueError(f"cannot follow {type(model).__name__}: its config names no attention layers or heads")
    modules = list(holder.modules())
    rope_types = str([m.rope_type for m in modules if "rope_type" in vars(m)])
    adapter = None if wrapper is model else wrapper.active_peft_config
    return Anatomy(
        model,
        wrapper,
        holder,
        find_blocks(holder, layers),
        config,
        layers,
        heads,
        vocabulary=getattr(model.get_input_embeddings(), "num_embeddings", None) or config.vocab_size,
        max_length=_max_length(modules, config),
        stack=stack,
        equal_lengths="dynamic" in rope_types or "longrope" in rope_types,  # they follow the batch's longest row
        whole_rows=bool(getattr(adapter, "alora_invocation_tokens", None)),
    )


def _first(config: Any, *names: str) -> int:
    # A setting that varies by layer cannot be read as an attribute.
    values = (getattr(config, "__dict__", {}).get(name) or getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _max_length(modules: list[nn.Module], config: Any) -> int | None:
    if hasattr(config, "max_seq_len") and not hasattr(config, "max_position_embeddings"):  # the size of MPT's ALiBi
        return config.max_seq_len
    for module in modules:
        for name in _POSITION_TABLES & {*module._modules, *module._buffers}:
            if size := getattr(config, "max_position_embeddings", None):
                # RoBERTa's positions start after its padding id.
                offset = getattr(getattr(module, name), "padding_idx", None) if name == "position_embeddings" else None
                return size if offset is None else size - offset - 1
    return None
