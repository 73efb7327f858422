"""Where each token stood before, by one sort of each sequence."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope_kernels.attention.problem import MAX_LENGTH, CopyIndex
from headscope_kernels.extension import C, buffer

NO_COPY = -(2**30)  # still negative after any position is added


class Copies(NamedTuple):
    latest: Tensor  # [B, T] int32: the latest j < i with the same token, or NO_COPY
    labels: Tensor  # [B, T] int32: the tokens renumbered from 0, so that ids of any size fit `Request.tokens`


def find_copies(tokens: Tensor) -> Copies:
    """For int64 tokens [B, T]."""
    if not tokens.is_cpu:
        return reference_copies(tokens)
    latest, labels = torch.empty_like(tokens, dtype=torch.int32), torch.empty_like(tokens, dtype=torch.int32)
    C.copies(buffer(tokens), buffer(latest), buffer(labels), NO_COPY, torch.get_num_threads())
    return Copies(latest, labels)


def find_gram_copies(tokens: Tensor, n: int) -> Copies:
    """As `find_copies`, for the n tokens that end at each position. One with fewer before it has no copy."""
    copies, length, n = find_copies(tokens), 1, min(n, tokens.shape[1])
    while length < n:  # two grams that may overlap make a longer one
        step, labels = min(length, n - length), copies.labels.long()
        unique = torch.arange(-step, 0, device=tokens.device).expand(len(tokens), -1)
        copies = find_copies(torch.cat([unique, labels[:, :-step]], 1) * MAX_LENGTH + labels)
        length += step
    return copies


def reference_copies(tokens: Tensor) -> Copies:
    ordered, order = tokens.sort(stable=True)
    repeats = ordered[:, 1:] == ordered[:, :-1]
    earlier = F.pad(order[:, :-1].where(repeats, NO_COPY), (1, 0), value=NO_COPY).int()
    ranks = F.pad((~repeats).cumsum(1, dtype=torch.int32), (1, 0))
    return Copies(earlier.scatter(1, order, earlier), ranks.scatter(1, order, ranks))


def index_copies(labels: Tensor, first_query: int, queries: int) -> CopyIndex:
    """For labels [B, S], and `queries` rows from position `first_query` on. The host does not wait for the device."""
    labels = labels.contiguous()
    ordered, order = labels.sort(stable=True)
    own, rows = ordered, order
    if queries < labels.shape[1]:
        own, rows = labels[:, first_query : first_query + queries].contiguous().sort(stable=True)
    places = order.scatter(1, order, torch.arange(order.shape[1], device=order.device).expand_as(order))
    runs = torch.stack([torch.searchsorted(ordered, own), places.gather(1, rows + first_query)], 2)
    return CopyIndex(order.int(), rows.int(), runs.int())
