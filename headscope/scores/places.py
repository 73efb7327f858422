"""Each head's best queries so far, in a fixed amount of memory, and the rule that ranks them.

Queries rank by their value, but one with a flaw comes after all that have none or a lesser one.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The flaws, as bits, from the least to the worst.
CROWDED = 1  # its sequence has a third of the list already
REPEAT = 2  # a better example has the same query token and key token
RESTING = 4  # its strongest key is the first token, for a score that this inflates
FEW_KEYS = 8  # it sees fewer than ENOUGH_KEYS
TRIVIAL = RESTING | FEW_KEYS
ENOUGH_KEYS = 8

BEFORE, AFTER = 12, 4  # the tokens that are shown around a query or a key
CONTEXT = BEFORE + AFTER + 2  # with the token itself, and one more, which tells whether the text goes on
NO_ID, OUTSIDE = -1, -2  # in a context: a token such as an image patch, and a place beyond the sequence's ends
PROMOTED = 5  # tokens for each example
_EMPTY = -(2**62)


def priority(values: Tensor, flaws: Tensor) -> Tensor:
    """An int64 that is larger for the better query. float32's bits are in its order, once negative ones are flipped."""
    bits = values.view(torch.int32)
    return (bits.where(bits >= 0, bits ^ 0x7FFFFFFF) - (flaws.long() << 32)).where(values > -torch.inf, _EMPTY)


def choose(k: int, values: Tensor, flaws: Tensor, sequences: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the k best of the candidates [..., n], and their flaws. `tokens` [..., n, 2] are query and key."""
    unknown = -1 - torch.arange(values.shape[-1], device=values.device)
    pairs = ((tokens[..., 0].long() << 32) + tokens[..., 1]).where(tokens.amin(-1) >= 0, unknown)
    crowded = _better_in_group(sequences, priority(values, flaws & TRIVIAL)) >= -(-k // 3)
    flaws = flaws | crowded * CROWDED
    flaws = flaws | (_better_in_group(pairs, priority(values, flaws)) > 0) * REPEAT
    best = priority(values, flaws).argsort(dim=-1, descending=True, stable=True)[..., :k]
    return best, flaws.gather(-1, best)


def _better_in_group(groups: Tensor, priorities: Tensor) -> Tensor:
    """For each candidate, how many others of its group come before it."""
    order = priorities.argsort(dim=-1, descending=True, stable=True)
    grouped, within = groups.gather(-1, order).sort(dim=-1, stable=True)
    ranks = torch.arange(groups.shape[-1], device=groups.device) - torch.searchsorted(grouped, grouped)
    return torch.empty_like(ranks).scatter_(-1, order.gather(-1, within), ranks)


@dataclass
class Places:
    """Every tensor begins with [scores, layers, heads, k]. The best come first."""

    values: Tensor  # -inf in a slot that no query has filled
    rows: Tensor
    columns: Tensor
    flaws: Tensor
    starts: Tensor  # the first column of its sequence, since a packed row holds several
    key_columns: Tensor  # of its strongest key; -1 where it has none
    weights: Tensor  # on that key
    positions: Tensor  # [..., 2]: of the query and the key in their sequences; -1 where that was not kept
    contexts: Tensor  # [..., 2, CONTEXT]: the ids around the query and the key
    outputs: Tensor  # [..., size]: the head's z times the scales of the norms between it and the logits
    promoted: Tensor  # [..., PROMOTED] ids; -1 until they are computed
    logits: Tensor  # [..., PROMOTED]

    @classmethod
    def empty(cls, shape: tuple[int, ...], size: int = 0) -> "Places":
        def full(value: float, dtype: torch.dtype, *more: int) -> Tensor:
            return torch.full((*shape, *more), value, dtype=dtype, device="cpu")

        return cls(
            values=full(-torch.inf, torch.float32),
            rows=full(-1, torch.long),
            columns=full(-1, torch.long),
            flaws=full(0, torch.long),
            starts=full(0, torch.long),
            key_columns=full(-1, torch.long),
            weights=full(0, torch.float32),
            positions=full(-1, torch.int32, 2),
            contexts=full(OUTSIDE, torch.int32, 2, CONTEXT),
            outputs=full(0, torch.float32, size),
            promoted=full(-1, torch.int32, PROMOTED),
            logits=full(0, torch.float32, PROMOTED),
        )

    @classmethod
    def _from_contents(cls, **fields: Tensor) -> "Places":
        """Older files have only values, rows and columns."""
        return cls(**vars(cls.empty(fields["values"].shape)) | fields)

    def _contents(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "outputs"}

    def add(self, layers: list[int], new: "Places") -> None:
        """Takes in the best of these layers in one pass."""
        place = slice(None), torch.tensor(layers), slice(new.values.shape[2])
        here = Places(*(x[place] for x in vars(self).values()))
        for into, merged in zip(vars(self).values(), vars(here.merged(new)).values(), strict=True):
            into[place] = merged.to(into.dtype)

    def merged(self, other: "Places", row_offset: int = 0, k: int | None = None) -> "Places":
        """The best k of both; by default as many as these have room for."""
        axis, size = self.values.dim() - 1, max(self.outputs.shape[-1], other.outputs.shape[-1])
        mine, theirs = (vars(x) | {"outputs": F.pad(x.outputs, (0, size - x.outputs.shape[-1]))} for x in (self, other))
        theirs["rows"] = other.rows + row_offset
        both = Places(*(torch.cat([x, theirs[name]], axis) for name, x in mine.items()))
        sequences, tokens = (both.rows << 32) + both.starts, both.contexts[..., BEFORE]
        best, flaws = choose(k or self.values.shape[axis], both.values, both.flaws, sequences, tokens)
        slots = torch.arange(both.values.numel()).view(both.values.shape).gather(-1, best)
        chosen = Places(*(x.flatten(0, axis)[slots] for x in vars(both).values()))
        chosen.flaws = flaws
        return chosen
