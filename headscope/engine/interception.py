"""Catching attention off transformers' interface: calls of scaled_dot_product_attention, and eager softmaxes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headscope.core.transfers import to_device
from headscope.engine.calls import Call, CannotFollow, EagerCall, is_causal_mask
from headscope.engine.interface import fused_call
from headscope_kernels.attention.masks import key_ranges

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)


class Interception(TorchFunctionMode):
    """Hands `visit` each attention call of the current thread.

    `expect` gives the real rows [B, T] and the number of keys of the next call: a softmax of another shape is not
    attention. With `heads` known, logits folded to [B * H, T, S] are recognised too.
    """

    def __init__(
        self,
        visit: Callable[[Call], None],
        expect: Callable[[], tuple[Tensor, int]],
        backend: str | None,
        heads: int | None,
    ) -> None:
        super().__init__()
        self._visit, self._expect, self._backend, self._heads = visit, expect, backend, heads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func in _SOFTMAXES:
            self._observe(*args, **kwargs)
        return func(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,  # scores describe the model without dropout
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if query.dim() == 3:  # one head
            mask = attn_mask[:, None] if attn_mask is not None and attn_mask.dim() == 3 else attn_mask
            return self._attend(query[:, None], key[:, None], value[:, None], mask, 0, is_causal, scale=scale)[:, 0]
        if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
            attn_mask, is_causal = None, True
        lengths = torch.full((len(key),), key.shape[-2], device=query.device)
        ranges = key_ranges(query.shape[-2], lengths, causal=is_causal)
        backend = None if self._backend == "eager" else self._backend
        call = fused_call(query, key, value, ranges, is_causal, backend, scale=scale, bias=attn_mask)
        if call.logits.bias is not None:
            call.causal = is_causal or is_causal_mask(call.logits.bias)
        self._visit(call)
        return call.output()

    def _observe(self, input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> None:
        real, keys = self._expect()
        logits = input
        if self._heads and logits.dim() == 3 and len(logits) == len(real) * self._heads:
            logits = logits.unflatten(0, (len(real), self._heads))
        if logits.dim() != 4 or dim not in (-1, input.dim() - 1):
            return
        if (len(logits), logits.shape[2]) == real.shape and logits.shape[3] in (keys, keys + 1):
            if self._backend not in (None, "eager"):
                raise CannotFollow("it computes its attention by hand")
            self._visit(EagerCall(logits, keys, to_device(real, logits.device)))
