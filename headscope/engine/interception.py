"""Catching attention off transformers' interface: calls of scaled_dot_product_attention, and eager softmaxes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headscope.core.transfers import to_device
from headscope.engine.calls import Call, CannotFollow, EagerCall, FusedCall, is_causal_mask
from headscope.engine.interface import fused_call
from headscope_kernels.attention.masks import key_ranges

SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm, torch.einsum)


class Interception(TorchFunctionMode):
    """Hands `visit` each attention call of the current thread.

    `expect` gives the mask [B, T] and the number of keys of the next call: a softmax of another shape is not
    attention. With `heads` known, logits folded to [B * H, T, S] are recognised too. With `strict`, the weights
    that multiply the values must be the softmax's, which makes the host wait in every layer.
    """

    def __init__(
        self,
        visit: Callable[[Call], None],
        expect: Callable[[], tuple[Tensor, int]],
        backend: str | None,
        heads: int | None,
        strict: bool,
    ) -> None:
        super().__init__()
        self._visit, self._expect, self._backend, self._heads = visit, expect, backend, heads
        self._strict = strict
        self._weights: Tensor | None = None  # the latest softmax's, with `strict`
        self._late_sink: list[Tensor] = []  # some logits, their log-sum-exp, and the argument of the next sigmoid

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        call = self._observe(*args, **kwargs) if func in SOFTMAXES else None
        if call is not None and call.blocked:
            if call.logits.shape[3] > args[0].shape[-1]:
                raise ValueError("no key can be blocked in a model that applies its sinks after the softmax")
            result = call.blocked.softmax(lambda logits: func(logits, *args[1:], **kwargs), args[0])
        else:
            result = func(*args, **kwargs)
        if func in (torch.logsumexp, Tensor.logsumexp):
            self._late_sink = [args[0], result]
        elif func in (torch.sigmoid, Tensor.sigmoid) and len(self._late_sink) == 2:
            self._late_sink.append(args[0])
        elif func in _PRODUCTS and self._weights is not None:
            _check_unchanged(self._weights, args)
        if call is not None and call.ablated is not None:
            result = result.masked_fill(call.ablated.reshape(*result.shape[:-1], 1), 0)
        if call is not None and self._strict:
            self._weights = result[..., : call.keys].clone()
        return result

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
        backend = None if self._backend == "eager" else self._backend
        call = sdpa_call(query, key, value, attn_mask, is_causal, scale, backend)
        self._visit(call)
        return call.output()[:, 0] if query.dim() == 3 else call.output()

    def _observe(self, input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> EagerCall | None:
        (mask, keys), logits, sink, self._late_sink = self._expect(), input, self._late_sink, []
        # Scaling a row's output by sigmoid(log-sum-exp - sink) is the same as one more logit.
        if len(sink) == 3 and sink[0] is input and sink[1].shape == sink[2].shape == input.shape[:-1]:
            logits = torch.cat([input, (sink[1] - sink[2]).to(input.dtype)[..., None]], -1)
        if self._heads and logits.dim() == 3 and len(logits) == len(mask) * self._heads:
            logits = logits.unflatten(0, (len(mask), -1))
        if logits.dim() != 4 or dim not in (-1, input.dim() - 1):
            return None
        if (len(logits), logits.shape[2]) != mask.shape or logits.shape[3] not in (keys, keys + 1):
            return None
        if self._backend not in (None, "eager"):
            raise CannotFollow("it computes its attention by hand")
        real = mask.flip(1).cumsum(1).flip(1) > 0  # a masked token before a real one is a query too
        call = EagerCall(logits, keys, to_device(real, logits.device))
        self._visit(call)
        return call


def sdpa_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    backend: str | None,
) -> FusedCall:
    """From the arguments of scaled_dot_product_attention."""
    if query.dim() == 3:  # one head
        query, key, value = query[:, None], key[:, None], value[:, None]
        mask = mask[:, None] if mask is not None and mask.dim() == 3 else mask
    if mask is not None and type(mask).__name__ == "CausalBias":
        mask, is_causal = None, True
    lengths = torch.full((len(key),), key.shape[-2], device=query.device)
    ranges = key_ranges(query.shape[-2], lengths, causal=is_causal)
    call = fused_call(query, key, value, ranges, is_causal, backend, scale=scale, bias=mask)
    if call.logits.bias is not None:
        call.causal = is_causal or is_causal_mask(call.logits.bias)
    return call


def _check_unchanged(weights: Tensor, operands: Any) -> None:
    """Queries have the weights' shape too where a head is as wide as the text is long, but they have both signs."""
    used = next((x for x in operands if isinstance(x, Tensor)), None)
    if used is not None and used.shape[-2:] == weights.shape[-2:] and used.numel() == weights.numel():
        error = (used.reshape(weights.shape).float() - weights.float()).nan_to_num().abs().max()
        if error > 0.01 and not (used < 0).any():
            raise CannotFollow("it changes its attention weights after the softmax")
