"""Where a model keeps its layers, and what input it can take."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from headscope.core.caching import cached
from headscope.core.text import model_name
from headscope.models.walking import forward_signature, modules_of

STACKS = ("encoder", "decoder", "cross")
# A model with a module or buffer of one of these names has a fixed table of positions.
_POSITION_TABLES = {"wpe", "position_embeddings", "embed_positions", "positions_embed", "pos_encoding"}


@dataclass(frozen=True)
class Anatomy:
    """One stack of attention layers, and the model around it."""

    model: nn.Module  # without wrappers
    wrapper: nn.Module  # what is called: the model with any wrapper that takes part in the computation, or a tower
    holder: nn.Module  # the part of the model that holds the stack
    blocks: nn.ModuleList | None  # one per layer; None where layers are known only by the order of their calls
    config: Any  # the stack's config; None for a module that is not from transformers
    layers: int  # for a user's own module, these two are 0 until a `Runner` has watched it
    heads: int
    vocabulary: int | None
    max_length: int | None  # the size of its table of positions, if it has one
    stack: str | None = None  # of an encoder-decoder, or a tower for images or audio
    equal_lengths: bool = False  # padding would change the result, so sequences of one length only may share a pass
    whole_rows: bool = False  # it looks for something in a row's ids, so it must always be given all of them
    takes_ids: bool = True  # False for a user's own module of which only the blocks are wanted
    stacks: tuple[str, ...] = ()  # the names of all the model's, if it has several
    reads_ids: bool = True  # False where the tokens are made from images or audio
    source: "Anatomy | None" = None  # a decoder's encoder, if that reads no ids
    towers: tuple[nn.Module, ...] = ()  # those that feed a language model

    @cached
    def name(self) -> str:
        return model_name(getattr(self.model, "name_or_path", "") or "") or type(self.model).__name__

    @property
    def title(self) -> str:
        return f"the {self.stack or self.stacks[0]} stack of {self.name}" if self.stacks else self.name

    @property
    def generates(self) -> bool:
        """Whether `generate` would add tokens to this stack."""
        return self.reads_ids and self.stack != "encoder"

    @property
    def runs_alone(self) -> bool:
        """Whether it is a tower that is called without the rest of the model."""
        return self.wrapper is self.holder and self.holder is not self.model

    @cached
    def model_arguments(self) -> frozenset[str]:
        return frozenset(forward_signature(self.model).parameters)

    @cached
    def arguments(self) -> frozenset[str]:
        """The names of those that `wrapper` takes."""
        return frozenset(forward_signature(self.holder).parameters) if self.runs_alone else self.model_arguments

    @cached
    def placeholders(self) -> dict[str, int]:
        """The ids that stand in a prompt for a piece of an "image", a "video" or "audio"."""
        config = getattr(self.model, "config", None) if self.towers else None
        ids = {kind: _first(config, f"{kind}_token_id", f"{kind}_token_index") for kind in ("image", "video", "audio")}
        return {kind: token for kind, token in ids.items() if token}

    def text_only(self, ids: Tensor) -> Tensor:
        """With -1 for the placeholders."""
        marks = torch.tensor(list(self.placeholders.values()), dtype=ids.dtype, device=ids.device)
        return ids.masked_fill(torch.isin(ids, marks), -1)

    @property
    def first_block(self) -> nn.Module:
        if self.blocks is None:
            raise ValueError(f"cannot follow {self.title}: it has no list with a block for each layer")
        return self.blocks[0]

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
    def movable_columns(self) -> float:
        """Up to this many columns, only `position_ids` place a token. Llama 4 scales later queries by their column."""
        by_column = getattr(self.config, "attn_temperature_tuning", False)
        return self.config.floor_scale - 1 if by_column else torch.inf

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


def _media_blocks(module: nn.Module, layers: int) -> nn.ModuleList | None:
    """A list of convolutions may be as long. A trial then shows whether each block of this one attends."""
    lists = (part for part in module.modules() if isinstance(part, nn.ModuleList) and len(part) == layers)
    return next((blocks for blocks in lists if any(isinstance(part, nn.Linear) for part in blocks.modules())), None)


def _towers(model: Any) -> dict[str, nn.Module]:
    """The parts that have a config of their own with layers, by that config's name: "vision" for `vision_config`."""

    def built_from(module: nn.Module, config: Any) -> nn.Module | None:
        found = (part if _holds(part, config) else built_from(part, config) for part in module.children())
        return next(filter(None, found), None)

    configs = {name: getattr(model.config, name, None) for name in model.config.sub_configs}
    parts = {name: built_from(model, config) for name, config in configs.items() if _layers_and_heads(config)[0]}
    return {name.removesuffix("_config"): part for name, part in parts.items() if part is not None}


def _holds(module: nn.Module, config: Any) -> bool:
    return type(vars(module).get("config")) is type(config)


def _layers_and_heads(config: Any, side: str = "encoder") -> tuple[int, int]:
    layers = _first(config, f"{side}_layers", f"num_{side}_layers", "num_hidden_layers", "depth")
    heads = _first(config, f"{side}_attention_heads", f"num_{side}_attention_heads", "num_attention_heads", "num_heads")
    return layers, heads


def describe_transformers_model(model: Any, wrapper: Any, stack: str | None) -> Anatomy:
    config, has_ids = model.config, model.main_input_name == "input_ids"
    if config.is_encoder_decoder:
        side = "encoder" if _chosen(stack, STACKS) == "encoder" else "decoder"
        holder, alone = getattr(model, f"get_{side}")(), side == "encoder" and not has_ids
        source = None if has_ids or alone else describe_transformers_model(model, wrapper, "encoder")
        fields = {"stack": stack or "encoder", "stacks": STACKS, "reads_ids": not alone, "source": source}
        return _describe(model, holder if alone else wrapper, holder, getattr(config, side, config), side, **fields)

    text, towers = config.get_text_config(), _towers(model)
    language = [name for name, tower in towers.items() if text is not config and _holds(tower, text)]
    has_text = has_ids or bool(language)
    towers = {name: tower for name, tower in towers.items() if name not in language}
    stacks = ("text", *towers) if has_text else tuple(towers)
    if len(stacks) < 2 and stack is not None:
        raise ValueError(f"stack= is for encoder-decoders and models with towers; {type(model).__name__} has one stack")
    if len(stacks) > 1 and (name := _chosen(stack, stacks)) in towers:
        tower = towers[name]
        return _describe(model, tower, tower, tower.config, stack=name, stacks=stacks, reads_ids=False)
    if not has_text:
        holder = model.base_model if _layers_and_heads(config)[0] or not towers else towers[stacks[0]]
        return _describe(model, wrapper, holder, holder.config, reads_ids=False)
    holder = model.base_model if text is config else model.get_decoder()
    side = "decoder" if getattr(text, "is_decoder", False) else "encoder"  # BART's decoder can stand alone
    if towers and hasattr(model, "get_text_features"):  # as in CLIP, whose towers never meet
        return _describe(model, holder, holder, text, side, stacks=stacks)
    return _describe(model, wrapper, holder, text, side, stacks=stacks if towers else (), towers=tuple(towers.values()))


def _chosen(stack: str | None, stacks: tuple[str, ...]) -> str:
    if stack is not None and stack not in stacks:
        raise ValueError(f"unknown stack {stack!r}; choose from {', '.join(stacks)}")
    return stack or stacks[0]


def _describe(model: Any, wrapper: Any, holder: Any, config: Any, side: str = "encoder", **fields: Any) -> Anatomy:
    (layers, heads), reads_ids = _layers_and_heads(config, side), fields.get("reads_ids", True)
    if hasattr(config, "depths") and not reads_ids:
        raise ValueError(
            f"cannot follow {type(model).__name__}: it works in stages, on windows or on fewer and fewer tokens, so "
            "its heads have no pattern over one sequence"
        )
    if not (layers and heads):
        raise ValueError(f"cannot follow {type(model).__name__}: its config names no attention layers or heads")
    modules = modules_of(holder)
    rope_types = str([m.rope_type for m in modules if "rope_type" in vars(m)])
    adapter = None if wrapper in (model, holder) else wrapper.active_peft_config
    vocabulary = max_length = None
    if reads_ids:
        table = (holder if wrapper is holder or fields.get("source") else model).get_input_embeddings()
        vocabulary = getattr(table, "num_embeddings", None) or config.vocab_size
        max_length = _max_length(modules, config)
    return Anatomy(
        model,
        wrapper,
        holder,
        (find_blocks if reads_ids else _media_blocks)(holder, layers),
        config,
        layers,
        heads,
        vocabulary,
        max_length,
        equal_lengths="dynamic" in rope_types or "longrope" in rope_types,  # they follow the batch's longest row
        whole_rows=bool(getattr(adapter, "alora_invocation_tokens", None)),
        **fields,
    )


def _first(config: Any, *names: str) -> int:
    # A setting that varies by layer cannot be read as an attribute.
    values = (getattr(config, "__dict__", {}).get(name) or getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _max_length(modules: list[nn.Module], config: Any) -> int | None:
    if hasattr(config, "max_seq_len") and not hasattr(config, "max_position_embeddings"):  # the size of MPT's ALiBi
        return config.max_seq_len
    for module in (module for module in modules if module._modules or module._buffers):
        for name in _POSITION_TABLES.intersection((*module._modules, *module._buffers)):
            if size := _first(config, "max_position_embeddings", "max_target_positions"):
                # RoBERTa's positions start after its padding id.
                offset = getattr(getattr(module, name), "padding_idx", None) if name == "position_embeddings" else None
                return size if offset is None else size - offset - 1
    return None
