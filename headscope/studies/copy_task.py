"""Song et al.'s synthetic copying task: random tokens in which one pattern stands twice."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

UNSCORED = 4  # queries at the start of the second copy, where a model cannot yet know that it is one


class Patterns(NamedTuple):
    tokens: Tensor  # [count, longest]
    lengths: Tensor  # [count]


class Sequences(NamedTuple):
    tokens: Tensor  # [count, length]
    scored: Tensor  # [count, length - 1]: the queries whose next token the first copy gives away


def power_law(vocabulary: int) -> Tensor:
    """Token i, counted from 1, has weight 1 / (i + 2.7)."""
    return 1 / (torch.arange(1, vocabulary + 1) + 2.7)


@dataclass(frozen=True)
class CopyTask:
    frequencies: Tensor  # [vocabulary], in any scale
    length: int
    shortest: int
    longest: int

    def patterns(self, count: int) -> Patterns:
        return Patterns(self._tokens(count, self.longest), torch.randint(self.shortest, self.longest + 1, (count,)))

    def sequences(self, count: int, pool: Patterns | None = None) -> Sequences:
        """Each has a fresh pattern, or one of the pool's, twice at random places with a gap between."""
        if pool is None:
            patterns, lengths = self.patterns(count)
        else:
            chosen = torch.randint(len(pool.lengths), (count,))
            patterns, lengths = pool.tokens[chosen], pool.lengths[chosen]
        lengths = lengths[:, None]
        first, shift = (torch.rand(count, 2) * (self.length - 2 * lengths)).long().sort().values.split(1, dim=1)
        in_first, in_second = (torch.arange(self.length) - start for start in (first, shift + lengths + 1))
        place = torch.where(in_second >= 0, in_second, in_first)
        copied = patterns.gather(1, place.clamp(0, self.longest - 1))
        tokens = torch.where((place >= 0) & (place < lengths), copied, self._tokens(count, self.length))
        return Sequences(tokens, ((in_second >= UNSCORED) & (in_second < lengths - 1))[:, :-1])

    def _tokens(self, *shape: int) -> Tensor:
        return torch.multinomial(self.frequencies, shape[0] * shape[1], replacement=True).view(shape)


def copy_error(logits: Tensor, sequences: Sequences) -> float:
    """The share of scored queries whose top token is wrong. `logits` is [count, length - 1, vocabulary]."""
    wrong = logits.argmax(-1).cpu() != sequences.tokens[:, 1:]
    return wrong[sequences.scored].float().mean().item()
