"""`headscope.attention`: the fused op with named scores, and the checks of its arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from headscope.core.arguments import Offset, as_tensor, broadcast, integers, own_scores, positive_number, whole_number
from headscope.core.types import Integers
from headscope.scores.definitions import choose_scores
from headscope.scores.plan import ScorePlan, kept_when_short
from headscope_kernels.attention import Logits
from headscope_kernels.attention.autograd import attend, register_op, save_for_gradients, saved_gradients
from headscope_kernels.attention.masks import key_ranges, mask_as_bias
from headscope_kernels.attention.problem import allocate_output, check_operands

_DEFAULT_SCORES = {
    (has_tokens, cross): choose_scores(None, [], has_tokens=has_tokens, cross=cross)
    for has_tokens in (False, True)
    for cross in (False, True)
}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: Tensor | None = None,
    *,
    scores: str | Iterable[str] | None = None,
    causal: bool = True,
    scale: float | None = None,
    lengths: Integers | None = None,
    key_lengths: Integers | None = None,
    window: int | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    ablate: Integers | None = None,
    targets: Mapping[str, Integers | Offset] | None = None,
    spans: Mapping[str, tuple[Integers, Integers] | Integers] | None = None,
    exclude_first: bool = False,
    argmax: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Computes attention, and scores of each query's attention weights, in one pass with no T x T tensor.

    The output is softmax(softcap(scale * q k^T) + bias) v. Here B is the batch size, H the number of query heads, G the
    number of KV heads, T the number of queries and S the number of keys.

    Args:
        q: The queries, [B, H, T, D], in float32, float16 or bfloat16 and with any strides. D is at most 256. With
            `causal`, a q that is shorter than k holds the last T of the S positions, as with a KV cache.
        k: The keys, [B, G, S, D]. G must divide H.
        v: The values, [B, G, S, Dv]. Dv is at most 256.
        tokens: The token ids of all positions, [B, S]. "duplicate_token", "prefix_matching" and "induction" need them.
        scores: The names of the built-in scores to compute; by default all of `headscope.SCORES` that apply. You may
            also ask for "max_logit" and, for any n, names such as "prefix_matching_2gram".
        causal: Whether a query sees only the keys up to its own position. Pass False for bidirectional attention and
            for cross-attention.
        scale: The factor on q k^T; by default 1 / sqrt(D).
        lengths: The number of real tokens in each right-padded sequence, [B], counted from position 0. The output for
            padding is zero. By default, there is no padding.
        key_lengths: For cross-attention, the number of real keys in each sequence, [B]. A call is cross-attention if it
            passes this, or if `causal` is False and S differs from T.
        window: The width of a sliding window: a query sees only the keys less than this many positions away. By
            default, there is no limit.
        softcap: If given, each logit becomes softcap * tanh(logit / softcap).
        bias: A tensor that broadcasts to [B, H, T, S]. Floats are added to the logits, and booleans keep the keys that
            are True.
        sinks: Learned attention sinks: one logit for each head, [H], which joins only the softmax's denominator.
        ablate: A boolean mask [H], [B, H] or [B, H, T] in which True zeroes a head's output. Its scores are still
            measured.
        targets: Your own scores by name, each the weight on one key for every query. Give the keys' positions, which
            broadcast to [B, T] with -1 for none, or an `Offset` from the query.
        spans: Your own scores by name, each the total weight on several keys. Give (start, stop), each of which
            broadcasts to [B, T], or a boolean mask of the keys, [B, S] or [S].
        exclude_first: Whether the scores measure the softmax taken without the first key. The output is unchanged.
        argmax: Whether to add "argmax" to the scores: the position of each query's largest weight as int32, or -1 if it
            sees no key.
        backend: The kernel to run: "triton", "cpu" or "reference". By default, the fastest for the tensors' device.

    Returns:
        The output [B, H, T, Dv], and a dict of scores, each float32 [B, H, T] with NaN for the queries at which it is
        not defined. The output has gradients with respect to q, k, v, `bias` and `sinks`. The scores have none.

    Example:
        >>> q, k, v = torch.randn(3, 2, 4, 100, 64)
        >>> out, scores = headscope.attention(q, k, v, lengths=[100, 60])
        >>> out.shape, scores["entropy"].shape
        (torch.Size([2, 4, 100, 64]), torch.Size([2, 4, 100]))
    """
    q, k, v = _operands(q, k, v)
    (batch, heads, length, _), keys, device = q.shape, k.shape[2], q.device
    cross = _is_cross(length, keys, causal, key_lengths)
    if cross and (causal or window is not None):
        raise ValueError(f"cross-attention ({length} queries, {keys} keys) needs causal=False and no window")
    positions = length if cross else keys
    if tokens is not None:
        tokens = integers("tokens", tokens).to(device)
        if positions != length and tokens.shape[-1:] != (keys,):  # one token for each row would broadcast
            raise ValueError(f"tokens has shape {list(tokens.shape)}, but must hold the ids of all {keys} positions")
        tokens = broadcast("tokens", tokens, (batch, positions), "[batch, positions]")
    own_targets, own_spans = own_scores(targets, spans, (batch, length), device, keys=keys, cross=cross)
    target_keys = [
        own if isinstance(own, Tensor) else own.positions(positions - length, (batch, length), device)
        for own in own_targets.values()
    ]
    key_sets = {name: span for name, span in own_spans.items() if span.dtype is torch.bool}
    ranges = {name: span for name, span in own_spans.items() if name not in key_sets}
    if scores is None and not (own_targets or own_spans):
        names = _DEFAULT_SCORES[tokens is not None, cross]
    else:
        names = choose_scores(scores, [*own_targets, *own_spans], has_tokens=tokens is not None, cross=cross)
    if bias is not None:
        bias = _bias(bias, q, keys)
    if sinks is not None:
        sinks = broadcast("sinks", as_tensor("sinks", sinks).to(device).float(), (heads,), "[heads]")

    # A short call takes less time than PyTorch's dispatcher, so it goes through that only if something is watching.
    is_traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
    if not is_traced and _has_tangents(q, k, v, bias, sinks):
        raise ValueError("headscope.attention has no forward-mode derivatives; use backward() or torch.autograd.grad")
    run = torch.ops.headscope.attention.default if is_traced else _attend
    out, values, counts, largest_keys, _, _ = run(
        q,
        k,
        v,
        bias,
        sinks,
        None if ablate is None else _ablated(ablate, q),
        None if scale is None else positive_number("scale", scale),
        None if softcap is None else positive_number("softcap", softcap),
        backend,
        " ".join(names),
        torch.stack(target_keys) if target_keys else None,
        torch.stack(list(ranges.values())) if ranges else None,
        torch.stack(list(key_sets.values())) if key_sets else None,
        bool(argmax),
        tokens,
        _for_each_sequence("lengths", lengths, batch),
        _for_each_sequence("key_lengths", key_lengths, batch),
        bool(causal),
        None if window is None else whole_number("window", window),
        bool(exclude_first),
    )
    values.masked_fill_(counts.unsqueeze(2).logical_not(), torch.nan)  # not in the op, since opcheck takes no NaN
    rows = dict(zip((*names, *own_targets, *ranges, *key_sets), values.unbind(), strict=True))
    for name in own_spans:  # back in the caller's order
        rows[name] = rows.pop(name)
    if argmax:
        rows["argmax"] = largest_keys
    return out, rows


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    ablated: Tensor | None,
    scale: float | None,
    softcap: float | None,
    backend: str | None,
    scores: str,
    targets: Tensor | None,
    spans: Tensor | None,
    key_sets: Tensor | None,
    argmax: bool,
    tokens: Tensor | None,
    lengths: Tensor | None,
    key_lengths: Tensor | None,
    causal: bool,
    window: int | None,
    exclude_first: bool,
    *,
    for_backward: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Any, Any, Tensor]:
    """All that reads the tensors' values. The results are those of `_SCHEMA`, with the shapes of `_op_shapes`.

    `scores` holds the built-in names, with spaces between them. The targets [N, B, T], spans [N, B, T, 2] and sets of
    keys [N, B, S] follow.
    """
    (batch, _, length, _), keys, device = q.shape, k.shape[2], q.device
    cross = _is_cross(length, keys, causal, key_lengths)
    positions = length if cross else keys
    first_query = positions - length
    if lengths is None and key_lengths is None:
        ranges, real, key_lengths = _unpadded_mask(device, length, batch, keys, causal, window, first_query)
    else:
        lengths = _lengths("lengths", lengths, batch, positions, device)
        key_lengths = _lengths("key_lengths", key_lengths, batch, keys, device) if cross else lengths
        ranges, real = _mask(length, lengths, key_lengths, causal, window, first_query)
    own_spans = [span for stack in (spans, key_sets) if stack is not None for span in stack]
    plan = ScorePlan(
        tuple(scores.split()),
        real,
        key_lengths,
        tokens=tokens,
        targets={} if targets is None else {f"target {n}": target for n, target in enumerate(targets)},
        spans={f"span {n}": span for n, span in enumerate(own_spans)},
        causal=causal,
        exclude_first=exclude_first,
        first_query=first_query,
    )
    request = plan.request
    if argmax or for_backward:
        request = dataclasses.replace(request, argmax=argmax, normaliser=for_backward)
    out, measured = attend(Logits(q, k, ranges, _scale(scale, q), softcap, bias, sinks), v, request, ablated, backend)
    assert out is not None
    return out, plan.values(measured), plan.counts, measured.argmax, measured.normaliser, ranges


def _op(*arguments: Any) -> tuple[Tensor, ...]:
    """`_attend` as an op, whose results must all be new tensors."""
    out, values, counts, argmax, normaliser, ranges = _attend(*arguments, for_backward=True)
    argmax = ranges.new_empty(0) if argmax is None else argmax
    return out, values, counts.contiguous(), argmax, normaliser, ranges.clone(memory_format=torch.contiguous_format)


def _op_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    scores, targets, spans, key_sets, argmax = others[6:11]
    count = len(scores.split()) + sum(own.shape[0] for own in (targets, spans, key_sets) if own is not None)
    batch, heads, length, _ = q.shape
    return (
        allocate_output(q, v, q.dtype),
        q.new_empty((count, batch, heads, length), dtype=torch.float32),
        q.new_empty((count, batch, length), dtype=torch.bool),
        q.new_empty((batch, heads, length) if argmax else (0,), dtype=torch.int32),
        q.new_empty((batch, heads, length, 2), dtype=torch.float32),
        q.new_empty((batch, length, 2), dtype=torch.int32),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, bias, sinks, ablated, scale, softcap, backend = inputs[:9]
    out, values, _, _, normaliser, ranges = output
    ctx.mark_non_differentiable(values, normaliser)
    logits = Logits(q, k, ranges, _scale(scale, q), softcap, bias, sinks)
    save_for_gradients(ctx, logits, v, ablated, out, normaliser, backend)


_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? ablated, float? scale, float? softcap, "
    "str? backend, str scores, Tensor? targets, Tensor? spans, Tensor? key_sets, bool argmax, Tensor? tokens, "
    "Tensor? lengths, Tensor? key_lengths, bool causal, SymInt? window, bool exclude_first) "
    "-> (Tensor out, Tensor values, Tensor counts, Tensor largest_keys, Tensor normaliser, Tensor key_ranges)"
)
register_op("attention", _SCHEMA, _op, _op_shapes, saved_gradients, _save)


def _operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor) and not q.dtype == k.dtype == v.dtype:
        kind = q.device.type  # under autocast, a norm or RoPE often leaves only some of the three in float32
        if torch.is_autocast_enabled(kind):
            q, k, v = (x.to(torch.get_autocast_dtype(kind)) if x.dtype is torch.float32 else x for x in (q, k, v))
    check_operands(q, k, v)
    return q.resolve_neg(), k.resolve_neg(), v.resolve_neg()  # kernels read memory, not a view's sign flag


def _has_tangents(*operands: Tensor | None) -> bool:
    if forward_ad._current_level < 0:  # nearly always, and much quicker to ask
        return False
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in operands)


def _is_cross(length: int, keys: int, causal: bool, key_lengths: Any) -> bool:
    return key_lengths is not None or (length > keys if causal else length != keys)


def _scale(given: float | None, q: Tensor) -> float:
    return q.shape[3] ** -0.5 if given is None else given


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


def _for_each_sequence(name: str, given: Any, batch: int) -> Tensor | None:
    return None if given is None else broadcast(name, integers(name, given), (batch,), "[batch]")


def _lengths(name: str, lengths: Tensor | None, batch: int, most: int, device: torch.device) -> Tensor:
    if lengths is None:
        return torch.full((batch,), most, dtype=torch.int32, device=device)
    if lengths.min() < 0 or lengths.max() > most:
        raise ValueError(f"{name} must be between 0 and {most}, not {lengths.tolist()}")
    return lengths.to(device, torch.int32)


def _bias(bias: Any, q: Tensor, keys: int) -> Tensor:
    """With four axes, but not expanded, so that its gradient has only its own size."""
    bias = as_tensor("bias", bias).to(q.device)
    if bias.dtype is not torch.bool and not bias.is_floating_point():
        raise TypeError(f"bias must be floats or booleans, not {bias.dtype}")
    broadcast("bias", bias, (*q.shape[:3], keys), "[batch, heads, queries, keys]")
    return mask_as_bias(bias)[(None,) * (4 - bias.dim())]


def _ablated(ablate: Any, q: Tensor) -> Tensor:
    mask = as_tensor("ablate", ablate).to(q.device)
    if mask.dtype is not torch.bool:
        raise TypeError(f"ablate must be booleans, where True zeroes a head, not {mask.dtype}")
    return broadcast("ablate", mask if mask.dim() > 2 else mask[..., None], q.shape[:3], "[batch, heads, queries]")
