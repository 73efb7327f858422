"""Running totals of row scores. Totals from any split of a corpus add up to those of the whole."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headscope.core.estimates import standard_error
from headscope.scores.sequence_sums import SequenceSums


@dataclass
class Tally:
    """With s a sequence's sum of one score and c its count of rows, these are sums over the sequences.

    For a score that is a maximum, s is the sequence's maximum, and only `largest` and the counts have a meaning.
    """

    _holds = (SequenceSums,)

    sums: Tensor  # s: [scores, layers, heads], float64, as are the next two
    squares: Tensor  # s^2
    products: Tensor  # s c
    counts: Tensor  # c: [scores], int64, as is the next
    sequences: Tensor  # 1 where c > 0
    count_squares: Tensor  # c^2: [scores], float64
    measured: Tensor  # [layers, heads] booleans
    largest: Tensor | None = None  # of all s: [scores, layers, heads], float64; older files have none
    by_sequence: SequenceSums | None = None  # likewise

    @classmethod
    def empty(cls, scores: int, layers: int, heads: int) -> "Tally":
        maps = torch.zeros(3, scores, layers, heads, dtype=torch.float64)
        counts, sequences = torch.zeros(2, scores, dtype=torch.long)
        measured, largest = torch.zeros(layers, heads).bool(), torch.full_like(maps[0], -torch.inf)
        by_sequence = SequenceSums.empty(scores, layers, heads)
        return cls(maps[0], maps[1], maps[2], counts, sequences, counts.double(), measured, largest, by_sequence)

    def add(self, hashes: list[int], sums: dict[int, Tensor], counts: Tensor) -> None:
        """One pass, on the CPU: by layer, sums [scores, sequences, heads]; counts [scores, sequences]."""
        laid_out, seen = np.zeros((len(hashes), *self.sums.shape)), np.zeros(self.measured.shape, bool)
        for layer, found in sums.items():  # in NumPy, whose indexing costs less
            laid_out[:, :, layer, : found.shape[2]] = found.numpy().swapaxes(0, 1)
            seen[layer, : found.shape[2]] = True
        s, measured = torch.from_numpy(laid_out), torch.from_numpy(seen)
        self.sums += s.sum(0)
        self.squares += s.square().sum(0)
        self.products += (s * counts.T[..., None, None]).sum(0)
        self.measured |= measured
        if self.largest is not None:
            self.largest = self.largest.maximum(s.amax(0).where(measured, -torch.inf))
        if self.by_sequence is not None:
            keys = torch.tensor(hashes, dtype=torch.long)
            self.by_sequence += SequenceSums(keys, keys, counts.T, s.float())
        self.counts += counts.sum(1)
        self.sequences += (counts > 0).sum(1)
        self.count_squares += counts.double().square().sum(1)

    def __add__(self, other: "Tally") -> "Tally":
        largest = None if self.largest is None or other.largest is None else self.largest.maximum(other.largest)
        pairs = ((name, mine, vars(other)[name]) for name, mine in vars(self).items() if name != "largest")
        sums: dict[str, Any] = {name: None if x is None or y is None else x + y for name, x, y in pairs}
        return Tally(**sums, largest=largest)

    def _exact_means(self) -> Tensor:
        return (self.sums / self.counts[:, None, None]).where(self.measured, torch.nan)

    def means(self) -> Tensor:
        return self._exact_means().float()

    def maxima(self) -> Tensor:
        assert self.largest is not None
        return self.largest.where(self.largest > -torch.inf, torch.nan).float()

    def standard_errors(self) -> Tensor:
        """Of a ratio of sums, with sequences as the independent units: rows of one sequence are not independent."""
        sizes = (x[:, None, None].double() for x in (self.counts, self.count_squares, self.sequences))
        return standard_error(self._exact_means(), self.squares, self.products, *sizes).float()
