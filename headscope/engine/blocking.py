"""Blocking keys for chosen heads and queries: which pairs, and how each kind of attention leaves them out."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headscope.batches.layout import Layout
from headscope.core.devices import cpu_by_default
from headscope.core.transfers import to_device
from headscope.models.structure import Anatomy
from headscope_kernels.attention import Logits

MOST_BLOCKINGS = 31  # in one layer: each takes a bit of an int32

# Eager attention masks with a very negative number rather than -inf. Real logits stay far above these.
_MASKED_BELOW = {torch.float16: -3e4}
_MASKED_BELOW_DEFAULT = -1e8


def unmasked(logits: Tensor) -> Tensor:
    return ~(logits < _MASKED_BELOW.get(logits.dtype, _MASKED_BELOW_DEFAULT))


@dataclass(frozen=True, eq=False)
class Blocking:
    anatomy: Anatomy
    modules: Mapping[int, nn.Module]  # the user's own attention modules, by layer
    heads: Mapping[int, int]  # how many each layer has
    rows: Callable[[int, Layout], Tensor]  # a layer's blocked heads at each query, [b, t, heads]
    keys: Callable[[Layout], Tensor]  # [b, S]
    sinks: Collection[int]  # the layers whose eager softmax has a sink's logit after those of the keys


class Blocked(NamedTuple):
    """As `Logits.blocked`. The keys are all the columns of the rows so far, of which a cache may hold only the last."""

    rows: Tensor  # [b, heads, t]
    keys: Tensor  # [b, S]

    def for_call(self, keys: int, device: torch.device) -> "Blocked":
        """For a call with this many keys. A static cache has spare ones at its end."""
        held = self.keys
        if keys != held.shape[1]:
            held = F.pad(held, (0, max(keys - held.shape[1], 0)))[:, -keys:]
        return Blocked(to_device(self.rows, device), to_device(held, device))

    def pairs(self) -> Tensor:
        """Booleans [b, heads, t, S]."""
        return self.rows[..., None] & self.keys[:, None, None] != 0

    def on(self, logits: Logits) -> Logits:
        """A dense mask gets a true -inf, or a row that is left with no key would turn to those that it hides."""
        bias = logits.bias
        if bias is not None:
            stored = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]
            bias = stored.masked_fill(~unmasked(stored), -torch.inf).expand(bias.shape)
        return dataclasses.replace(logits, bias=bias, blocked=(self.rows, self.keys))

    def softmax(self, softmax: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
        """The model's own, of logits [b, heads, t, S], which may be folded or end in a sink's."""
        pairs, keys = self.pairs(), self.keys.shape[1]
        pairs = F.pad(pairs, (0, logits.shape[-1] - keys)).view(logits.shape)
        no_key = pairs.any(-1, keepdim=True) & ~(unmasked(logits) & ~pairs)[..., :keys].any(-1, keepdim=True)
        return softmax(logits.masked_fill(pairs & ~no_key, -torch.inf)).masked_fill(no_key, 0)


class RunningLayer:
    """The blockings that hold in the attention module that is now running."""

    def __init__(self) -> None:
        self.blockings: dict[Blocking, tuple[Tensor, Tensor]] = {}

    @cpu_by_default
    def add(self, blocking: Blocking, layer: int, queries: Layout, keys: Layout) -> None:
        if len(self.blockings) == MOST_BLOCKINGS:
            raise ValueError(
                f"more than {MOST_BLOCKINGS} blocks of block_attention are open on layer {layer}; give one block all "
                "the heads that lose the same keys"
            )
        self.blockings[blocking] = blocking.rows(layer, queries).mT, blocking.keys(keys)

    def clear(self, *_: object) -> None:
        self.blockings = {}

    def blocked(self) -> Blocked | None:
        """On the CPU."""
        if not (pairs := self.blockings.values()):
            return None
        rows, keys = ([x.int() << bit for bit, x in enumerate(side)] for side in zip(*pairs, strict=True))
        return Blocked(sum(rows[1:], rows[0]).contiguous(), sum(keys[1:], keys[0]))
