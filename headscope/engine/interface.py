"""Our attention and mask functions on transformers' attention interface, for the length of one pass."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headscope.engine.calls import CannotFollow, FusedCall
from headscope.engine.masks import HeadscopeMask
from headscope_kernels.attention import Logits
from headscope_kernels.attention.masks import key_ranges, mask_as_bias
from headscope_kernels.attention.problem import check_operands

OFF_INTERFACE = "it is not on transformers' attention interface"

# Any other keyword may matter only on long inputs, where comparing a short one with the model's own result is no proof.
_FAMILIAR = {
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
        if unknown := [name for name, given in keywords.items() if given is not None and name not in _FAMILIAR]:
            raise CannotFollow(f"its attention takes the keyword {unknown[0]!r}, which may change the result")
        if attention_mask is None:
            causal = bool(getattr(module, "is_causal", False) if (said := keywords.get("is_causal")) is None else said)
            if causal or keywords.get("sliding_window"):
                raise CannotFollow("it leaves its mask to its attention function")
            lengths = torch.full((len(key),), key.shape[2], device=query.device)
            ranges, bias = key_ranges(query.shape[2], lengths, causal=False), position_bias
        elif isinstance(attention_mask, HeadscopeMask):
            ranges, causal = attention_mask.resolve(query, key)
            bias = attention_mask.with_holes(position_bias, query.device)
        else:
            raise CannotFollow("it builds a dense mask of its own")
        options: dict[str, Any] = {"scale": scaling, "bias": bias, "softcap": softcap, "sinks": s_aux}
        call = fused_call(query, key, value, ranges, causal, backend, **options)
        visit(call)
        return call.output().transpose(1, 2), None

    return attend


def own_attention_functions(config: Any, modules: list[nn.Module]) -> list[Any]:
    """Those that the model's attention implementation stands for. Each modelling file has an eager one of its own."""
    if config is None:
        return []
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if function := ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation):
        return [function]
    files = dict.fromkeys(kind.__module__ for kind in dict.fromkeys(map(type, modules)))
    return list(filter(None, (getattr(sys.modules.get(name), "eager_attention_forward", None) for name in files)))


def is_stock(function: Any) -> bool:
    """Whether its code is transformers' own. A wrapper can take on a function's name and module, but not its file."""
    code = getattr(function.func if isinstance(function, partial) else function, "__code__", None)
    return code is not None and code.co_filename.startswith(sys.modules["transformers"].__path__[0] + os.sep)


@contextmanager
def fused_attention(
    visit: Callable[[FusedCall], None], backend: str | None, mask: Callable[..., HeadscopeMask]
) -> Iterator[str]:
    """Registers our functions under a name of their own, which only the configs of one twin will hold."""
    from transformers import AttentionInterface, AttentionMaskInterface

    attend = _attention_function(visit, backend)
    name = f"headscope-{id(attend)}"  # transformers matches by substring, so no "flash", "sdpa" or "flex"
    try:
        AttentionInterface.register(name, attend)
        AttentionMaskInterface.register(name, mask)
        yield name
    except (AttributeError, TypeError, KeyError) as error:
        if HeadscopeMask.__name__ in str(error):
            raise CannotFollow("it needs its mask as a dense tensor") from error
        if error.args == (name,):
            raise CannotFollow(OFF_INTERFACE) from error
        raise
    finally:
        AttentionInterface._global_mapping.pop(name, None)
        AttentionMaskInterface._global_mapping.pop(name, None)
