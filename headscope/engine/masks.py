"""transformers' masks as ranges of keys. A mask comes as an opaque predicate, which is matched to known forms."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from headscope.core.devices import cpu_by_default
from headscope.core.transfers import to_device
from headscope.engine.calls import CannotFollow
from headscope_kernels.attention.masks import key_ranges, mask_as_bias

_PAIRS_AT_ONCE = 2**22


class HeadscopeMask:
    """What the model hands from our mask function to our attention function, in place of a T x T tensor.

    It is worked out on first use: models also build masks that none of their layers reads.
    """

    def __init__(
        self,
        *,
        batch_size: int,
        kv_length: int,
        mask_function: Callable[..., Tensor],
        attention_mask: Tensor | None = None,
        local_size: int | None = None,
        use_vmap: bool = False,
        device: torch.device | str = "cpu",
        holes: bool = False,
        every_row: bool = False,
        most_keys: int | None = None,
        **_: Any,
    ) -> None:
        if most_keys is not None:  # a trial gives the blocks only the first tokens
            kv_length, attention_mask = (
                min(kv_length, most_keys),
                None if attention_mask is None else attention_mask[:, :most_keys],
            )
        self._batch, self._keys, self._device = batch_size, kv_length, torch.device(device)
        self._predicate, self._padding = mask_function, attention_mask
        self._local_size, self._custom, self._every_row = local_size, use_vmap, every_row
        self._holes = holes and attention_mask is not None  # some keys before a row's last real one are masked
        self._form: dict[str, Any] | None = None
        self._resolved: dict[torch.device, tuple[Tensor, bool]] = {}

    def resolve(self, q: Tensor, k: Tensor) -> tuple[Tensor, bool]:
        """The key ranges [B, T, 2] on q's device, and whether the mask is causal."""
        if k.shape[:3:2] != (self._batch, self._keys):
            raise CannotFollow("its keys do not match its mask")
        if q.device not in self._resolved:
            padding = torch.ones(self._batch, self._keys, device=q.device) if self._padding is None else self._padding
            lengths = (padding.flip(1).cumsum(1) > 0).sum(1) if self._holes else padding.sum(1)
            lengths = to_device(lengths, q.device)
            if self._every_row:
                ranges, causal = self._read_ranges(q.shape[2])
                ranges = to_device(ranges, q.device).minimum(lengths[:, None, None]).int()
            else:
                form = self._form = self._form or self._recognise(q.shape[2])
                causal = form["causal"]
                ranges = key_ranges(q.shape[2], lengths, query_lengths=lengths if causal else None, **form)
            self._resolved[q.device] = ranges, causal
        return self._resolved[q.device]

    def with_holes(self, bias: Tensor | None, device: torch.device) -> Tensor | None:
        """The bias, with -inf at the masked keys that lie inside the ranges."""
        if not self._holes or self._padding is None:
            return bias
        holes = mask_as_bias(self._padding[:, None, None].to(device))
        return holes if bias is None else bias + holes

    def _seen(self, rows: Tensor) -> Tensor:
        """What the predicate says of these queries. It broadcasts to [B, rows, S]."""
        j = torch.arange(self._keys)
        indices = torch.arange(self._batch)[:, None, None], rows.new_zeros(1, 1, 1), rows[None, :, None], j[None, None]
        return self._predicate(*(to_device(index, self._device) for index in indices))

    @cpu_by_default
    def _read_ranges(self, queries: int) -> tuple[Tensor, bool]:
        """The ranges of any mask in which each query sees one run of keys, and whether the first sees none later."""
        parts = []
        for rows in torch.arange(queries).split(max(_PAIRS_AT_ONCE // (self._batch * self._keys), 1)):
            seen = self._seen(rows).expand(self._batch, len(rows), self._keys).byte()
            parts.append(torch.stack([seen.argmax(2), self._keys - seen.flip(2).argmax(2), seen.sum(2)], 2))
        found = torch.cat(parts, 1).cpu()
        if not torch.equal(found[..., 1] - found[..., 0], found[..., 2]):
            raise CannotFollow("its mask lets a query see several runs of keys")
        return found[..., :2], bool(found[:, 0, 1].max() == 1)

    @cpu_by_default
    def _recognise(self, queries: int) -> dict[str, Any]:
        """The known form that agrees with the predicate on sampled rows, which include those where forms part ways."""
        if self._custom:
            raise CannotFollow("it adds a mask of its own, which needs a dense tensor")
        rows, forms = _known_forms(queries, self._keys, self._local_size)
        seen, j = self._seen(rows).cpu(), torch.arange(self._keys)
        for form, first, stop in forms:
            if (seen == ((j >= first) & (j < stop))).all():
                return form
        raise CannotFollow("its mask is not causal, bidirectional, windowed or chunked")


@lru_cache(maxsize=1024)
def _known_forms(
    queries: int, keys: int, size: int | None
) -> tuple[Tensor, list[tuple[dict[str, Any], Tensor, Tensor]]]:
    """Some rows, and each form with its first keys and its stops in those. `size` is that of a window or a chunk."""
    forms: list[dict[str, Any]] = [{"causal": False}, {"causal": True}]
    sample = {0, 1, queries - 1, *range(0, queries, max(queries // 12, 1))}
    if size:
        forms += [{"causal": True, "window": size}, {"causal": True, "chunk": size}]
        forms += [{"causal": False, "window": size + 1}]
        sample |= {size - 1, size, size + 1, 2 * size}
    rows = torch.tensor(sorted(row for row in sample if row < queries))
    ranges = (key_ranges(queries, torch.tensor([keys]), **form)[:, rows] for form in forms)
    return rows, [(form, each[..., :1], each[..., 1:]) for form, each in zip(forms, ranges, strict=True)]
