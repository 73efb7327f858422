"""Our attention and mask functions on transformers' attention interface, for the length of one pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from headscope.engine.calls import CannotFollow, FusedCall
from headscope.engine.masks import HeadscopeMask
from headscope_kernels.attention import Logits
from headscope_kernels.attention.masks import mask_as_bias
from headscope_kernels.attention.problem import check_operands

NAME = "headscope"  # transformers matches names by substring, so it must not hold "flash", "sdpa" or "flex"
OFF_INTERFACE = "it is not on transformers' attention interface"

# Keywords that do not change the result: the mask says the same, or they steer other parts of the model.
_HARMLESS = {
    "cache_position", "deterministic", "is_causal", "output_attentions", "output_hidden_states",
    "output_router_logits", "position_ids", "return_dict", "sliding_window", "token_type_ids", "use_cache",
}  # fmt: skip


def fused_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: Tensor,
    causal: bool,
    backend: str | None,
    *,
    scale: float | None,
    bias: Tensor | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> FusedCall:
    if torch.is_autocast_enabled(q.device.type):  # RoPE may leave q and k wider than v
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    try:
        check_operands(q, k, v)
    except (TypeError, ValueError) as error:
        raise CannotFollow(str(error)) from None
    if scale is not None and not scale > 0:
        raise CannotFollow(f"it scales its logits by {scale}")
    logits = Logits(
        q,
        k,
        ranges,
        scale=q.shape[3] ** -0.5 if scale is None else float(scale),
        softcap=float(softcap) if softcap else None,
        bias=None if bias is None else mask_as_bias(bias).expand(*q.shape[:3], k.shape[2]),
        sinks=None if sinks is None else sinks.float().reshape(q.shape[1]),
    )
    return FusedCall(logits, v, causal, backend)


def _attention_function(visit: Callable[[FusedCall], None], backend: str | None) -> Callable[..., tuple[Tensor, None]]:
    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        position_bias: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, None]:
        if unknown := [name for name, given in keywords.items() if given is not None and name not in _HARMLESS]:
            raise CannotFollow(f"its attention takes the keyword {unknown[0]!r}, which may change the result")
        if not isinstance(attention_mask, HeadscopeMask):
            raise CannotFollow("it builds a dense mask of its own")
        ranges, causal = attention_mask.resolve(query, key)
        options: dict[str, Any] = {"scale": scaling, "bias": position_bias, "softcap": softcap, "sinks": s_aux}
        call = fused_call(query, key, value, ranges, causal, backend, **options)
        visit(call)
        return call.output().transpose(1, 2), None

    return attend


@contextmanager
def implementation(modules: list[nn.Module], name: str) -> Iterator[None]:
    """Sets the attention implementation on every config: T5, for one, holds a copy per stack."""
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    fields = [vars(c) for c in configs.values() if "_attn_implementation_internal" in getattr(c, "__dict__", ())]
    before = [field["_attn_implementation_internal"] for field in fields]
    try:
        for field in fields:
            field["_attn_implementation_internal"] = name
        yield
    finally:
        for field, value in zip(fields, before, strict=True):
            field["_attn_implementation_internal"] = value


@contextmanager
def fused_attention(
    modules: list[nn.Module], visit: Callable[[FusedCall], None], backend: str | None
) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    try:
        AttentionInterface.register(NAME, _attention_function(visit, backend))
        AttentionMaskInterface.register(NAME, HeadscopeMask)
        with implementation(modules, NAME):
            yield
    except (AttributeError, TypeError, KeyError) as error:
        if HeadscopeMask.__name__ in str(error):
            raise CannotFollow("it needs its mask as a dense tensor") from error
        if error.args == (NAME,):
            raise CannotFollow(OFF_INTERFACE) from error
        raise
    finally:
        AttentionInterface._global_mapping.pop(NAME, None)
        AttentionMaskInterface._global_mapping.pop(NAME, None)
