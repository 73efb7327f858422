"""`headscope.attention`: the fused op with named scores, and the checks of its arguments."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from headscope.core.arguments import as_tensor, broadcast, integers, own_scores, positive_number, whole_number
from headscope.scores.definitions import choose_scores
from headscope.scores.plan import ScorePlan, kept_when_short
from headscope_kernels.attention import Logits, default_backend, load_backend
from headscope_kernels.attention.masks import key_ranges, mask_as_bias
from headscope_kernels.attention.problem import check_operands


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: Tensor | None = None,
    *,
    scores: str | Iterable[str] | None = None,
    causal: bool = True,
    scale: float | None = None,
    lengths: Any = None,
    key_lengths: Any = None,
    window: int | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    ablate: Any = None,
    targets: Mapping[str, Any] | None = None,
    spans: Mapping[str, tuple[Any, Any]] | None = None,
    exclude_first: bool = False,
    argmax: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """softmax(softcap(scale * q k^T) + bias) v and each row's scores, in one pass with no T x T tensor.

    Returns `out` [B, H, T, Dv] and a dict of float32 `rows` [B, H, T], which are NaN where a row does not count.
    It has no backward pass, and refuses tensors that need gradients.

    Args:
        q, k, v: [B, H, T, D], [B, G, S, D] and [B, G, S, Dv], with any strides. G divides H; D and Dv are at most 256.
            With causal=True, a q shorter than k holds the last T of the S positions, as with a KV cache.
        tokens: [B, S] ids of all positions, for the three scores about repeats.
        scores: the built-in scores to compute; by default all that apply.
        causal: False for bidirectional attention and cross-attention.
        scale: by default 1 / sqrt(D).
        lengths: [B] real tokens in each right-padded sequence, counted from position 0. The output of padding is zero.
        key_lengths: [B], for cross-attention, which is any call with this, or with causal=False and an S other than T.
        window: a row sees the keys less than this many positions away.
        softcap: logits become softcap * tanh(logits / softcap).
        bias: broadcasts to [B, H, T, S]. Floats are added to the logits; booleans keep the keys that are True.
        sinks: [H] logits that join each row's denominator only.
        ablate: booleans [H], [B, H] or [B, H, T]. True zeroes that head's output; its scores are still measured.
        targets: more scores, by name: the weight of one key per row. Positions broadcast to [B, T]; -1 means none.
        spans: more scores, by name: the mass on the keys in (start, stop), which broadcast likewise.
        exclude_first: measure the softmax taken without key 0. The output is unchanged.
        argmax: add `rows["argmax"]`, the int32 key of each row's largest weight, or -1.
        backend: "triton", "cpu" or "reference"; by default the fastest for the tensors' device.
    """
    check_operands(q, k, v)
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (q, k, v, bias, sinks)):
        raise ValueError(
            "headscope.attention has no backward pass, so gradients would be lost; call it under torch.no_grad(), or "
            "on detached tensors"
        )
    q, k, v = q.resolve_neg(), k.resolve_neg(), v.resolve_neg()  # kernels read memory, not a view's sign flag
    attend = load_backend(default_backend(q.device) if backend is None else backend)
    batch, heads, length, head_size = q.shape
    keys, device = k.shape[2], q.device
    cross = key_lengths is not None or (length > keys if causal else length != keys)
    if cross and (causal or window is not None):
        raise ValueError(f"cross-attention ({length} queries, {keys} keys) needs causal=False and no window")
    positions = length if cross else keys
    first_query = positions - length
    if tokens is not None:
        tokens = integers("tokens", tokens).to(device)
        if first_query and tokens.shape[-1:] != (keys,):  # one token for each row would broadcast
            raise ValueError(f"tokens has shape {list(tokens.shape)}, but must hold the ids of all {keys} positions")
        tokens = broadcast("tokens", tokens, (batch, positions), "[batch, positions]")
    own_targets, own_spans = own_scores(targets, spans, (batch, length), device)
    names = choose_scores(scores, [*own_targets, *own_spans], has_tokens=tokens is not None, cross=cross)

    form = (bool(causal), None if window is None else whole_number("window", window), first_query)
    if lengths is None and key_lengths is None:
        ranges, real, key_lengths = _unpadded_mask(device, length, batch, keys, *form)
    else:
        lengths = _lengths("lengths", lengths, batch, positions, device)
        key_lengths = _lengths("key_lengths", key_lengths, batch, keys, device) if cross else lengths
        ranges, real = _mask(length, lengths, key_lengths, *form)
    logits = Logits(
        q,
        k,
        ranges,
        scale=head_size**-0.5 if scale is None else positive_number("scale", scale),
        softcap=None if softcap is None else positive_number("softcap", softcap),
        bias=None if bias is None else _bias(bias, q, keys),
        sinks=None
        if sinks is None
        else broadcast("sinks", as_tensor("sinks", sinks).to(device).float(), (heads,), "[heads]"),
    )
    plan = ScorePlan(
        names,
        real,
        key_lengths,
        tokens=tokens,
        targets=own_targets,
        spans=own_spans,
        causal=causal,
        exclude_first=exclude_first,
        first_query=first_query,
    )
    request = dataclasses.replace(plan.request, argmax=True) if argmax else plan.request
    out, measured = attend(logits, v, request, None if ablate is None else _ablated(ablate, q))
    values = plan.values(measured).masked_fill_(plan.counts.unsqueeze(2).logical_not(), torch.nan)
    rows = dict(zip(plan.names, values.unbind(), strict=True))
    if measured.argmax is not None:
        rows["argmax"] = measured.argmax
    assert out is not None
    return out, rows


def _mask(
    length: int, lengths: Tensor | None, key_lengths: Tensor, causal: bool, window: int | None, first_query: int
) -> tuple[Tensor, Tensor]:
    """The key ranges [B, T, 2], and the rows [B, T] that have a key."""
    ranges = key_ranges(
        length, key_lengths, causal=causal, window=window, query_lengths=lengths, first_query=first_query
    )
    return ranges, ranges[..., 1] > 0


@kept_when_short
def _unpadded_mask(
    device: torch.device, length: int, batch: int, keys: int, causal: bool, window: int | None, first_query: int
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_mask`, and the key lengths [B]. All sequences share the memory of one."""
    key_lengths = torch.full((1,), keys, dtype=torch.int32, device=device)
    ranges, real = _mask(length, None, key_lengths, causal, window, first_query)
    return ranges.expand(batch, -1, -1), real.expand(batch, -1), key_lengths.expand(batch)


def _lengths(name: str, given: Any, batch: int, most: int, device: torch.device) -> Tensor:
    if given is None:
        return torch.full((batch,), most, dtype=torch.int32, device=device)
    lengths = broadcast(name, integers(name, given), (batch,), "[batch]")
    if lengths.min() < 0 or lengths.max() > most:
        raise ValueError(f"{name} must be between 0 and {most}, not {lengths.tolist()}")
    return lengths.to(device, torch.int32)


def _bias(bias: Any, q: Tensor, keys: int) -> Tensor:
    bias = as_tensor("bias", bias).to(q.device)
    if bias.dtype is not torch.bool and not bias.is_floating_point():
        raise TypeError(f"bias must be floats or booleans, not {bias.dtype}")
    return broadcast("bias", mask_as_bias(bias), (*q.shape[:3], keys), "[batch, heads, queries, keys]")


def _ablated(ablate: Any, q: Tensor) -> Tensor:
    mask = as_tensor("ablate", ablate).to(q.device)
    if mask.dtype is not torch.bool:
        raise TypeError(f"ablate must be booleans, where True zeroes a head, not {mask.dtype}")
    return broadcast("ablate", mask if mask.dim() > 2 else mask[..., None], q.shape[:3], "[batch, heads, queries]")
