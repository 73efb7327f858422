"""Where a model keeps its layers, and what input it can take."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from headscope.core.text import model_name

STACKS = ("encoder", "decoder", "cross")
# A model with a module or buffer of one of these names has a fixed table of positions.
_POSITION_TABLES = {"wpe", "position_embeddings", "embed_positions", "positions_embed", "pos_encoding"}


@dataclass(frozen=True)
class Anatomy:
    """One stack of attention layers, and the model around it."""

    model: nn.Module  # without wrappers
    body: nn.Module  # the part to run for attention alone
    blocks: nn.ModuleList | None  # one per layer; None where layers are known only by the order of their calls
    config: Any  # the text config; None for a module that is not from transformers
    layers: int
    heads: int
    vocabulary: int | None
    max_length: int | None  # the size of its table of positions, if it has one
    stack: str | None = None  # of an encoder-decoder
    equal_lengths: bool = False  # padding would change the result, so sequences of one length only may share a pass
    off_interface: bool = False  # one of transformers' own models that attends by hand; of others, a pass tells
    projections: dict[int, nn.Module] | None = None  # by layer, where a survey saw them follow attention

    @property
    def name(self) -> str:
        return model_name(getattr(self.model, "name_or_path", "") or "") or type(self.model).__name__

    @property
    def device(self) -> torch.device:
        """Where the ids go. Offloaded weights are on the meta device, and accelerate moves the input for them."""
        device = next(self.body.parameters(), torch.empty(0)).device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        return next((p.dtype for p in self.body.parameters() if p.is_floating_point()), torch.float32)

    @property
    def predicts_masked(self) -> bool:
        """Whether its logits are about the token at each position, rather than the next."""
        return type(self.model).__name__.endswith(("ForMaskedLM", "ForPreTraining"))

    @property
    def context(self) -> int | None:
        """The longest input that the model was built for."""
        return self.max_length or _first(self.config, "max_position_embeddings", "n_positions") or None


def is_transformers_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")  # slow to import, and loaded already if it matters
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DistributedDataParallel, PEFT and TransformerLens. Adapters stay in it."""
    if "_orig_mod" in model._modules:
        return unwrap(model.get_submodule("_orig_mod"))
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    wrapper: Any = model
    if hasattr(type(model), "get_base_model"):
        if wrapper.active_peft_config.is_prompt_learning:
            raise ValueError("PEFT prompt learning adds virtual tokens, which have no scores; pass its base model")
        return unwrap(wrapper.get_base_model())
    if type(model).__name__ == "TransformerBridge":
        return unwrap(wrapper.original_model)
    return model


def find_blocks(module: nn.Module, layers: int) -> nn.ModuleList | None:
    return next((m for m in module.modules() if isinstance(m, nn.ModuleList) and len(m) == layers), None)


def describe_transformers_model(model: Any, stack: str | None) -> Anatomy:
    config = model.config
    if model.main_input_name != "input_ids":
        raise ValueError(f"{type(model).__name__} takes {model.main_input_name}; headscope needs a model of token ids")
    body = model.base_model
    if config.is_encoder_decoder:
        stack = stack or "encoder"
        if stack not in STACKS:
            raise ValueError(f"unknown stack {stack!r}; choose from {', '.join(STACKS)}")
        side = "encoder" if stack == "encoder" else "decoder"
        holder = getattr(model, f"get_{side}")()
        body = holder if side == "encoder" else body
        config = getattr(config, side, config)
    elif stack is not None:
        raise ValueError(f"stack= is for encoder-decoders, and {type(model).__name__} has one stack")
    else:
        config = config.get_text_config()
        holder = body if config is model.config else model.get_decoder()
        side = "decoder" if getattr(config, "is_decoder", False) else "encoder"  # BART's decoder can stand alone
    layers = _first(config, f"{side}_layers", f"num_{side}_layers", "num_hidden_layers")
    heads = _first(config, f"{side}_attention_heads", f"num_{side}_attention_heads", "num_attention_heads")
    if not (layers and heads):
        raise ValueError(f"cannot follow {type(model).__name__}: its config names no attention layers or heads")
    modules = dict(holder.named_modules())
    rope_types = str([m.rope_type for m in modules.values() if "rope_type" in vars(m)])
    off_interface = type(model).__module__.startswith("transformers.") and not model._can_set_attn_implementation()
    # Two kinds of RoPE follow the batch's longest row, and some older encoders mix a token with the padding after it.
    reads_padding = off_interface or config.model_type in ("mobilebert", "convbert")
    return Anatomy(
        model,
        body,
        find_blocks(holder, layers),
        config,
        layers,
        heads,
        vocabulary=getattr(model.get_input_embeddings(), "num_embeddings", None) or config.vocab_size,
        max_length=_max_length(modules, config),
        stack=stack,
        equal_lengths=reads_padding or "dynamic" in rope_types or "longrope" in rope_types,
        off_interface=off_interface,
    )


def _first(config: Any, *names: str) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _max_length(modules: dict[str, nn.Module], config: Any) -> int | None:
    if config.model_type == "mpt":
        return config.max_seq_len
    for module in modules.values():
        for name in _POSITION_TABLES & {*module._modules, *module._buffers}:
            if size := getattr(config, "max_position_embeddings", None):
                # RoBERTa's positions start after its padding id.
                offset = getattr(getattr(module, name), "padding_idx", None) if name == "position_embeddings" else None
                return size if offset is None else size - offset - 1
    return None
