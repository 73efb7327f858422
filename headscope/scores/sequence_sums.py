"""Each sequence's own sums, which `compare` needs to pair two results, in a bounded amount of memory.

A sequence goes by a hash of its content, so nothing depends on the order of a corpus or on how it was split. Copies of
one sequence form one group. Past MOST_GROUPS different sequences, those whose hashes end alike do.
"""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from headscope.batches.sequences import TokenSequence

MOST_GROUPS = 256


@dataclass
class SequenceSums:
    keys: Tensor  # [groups], rising: a sequence's hash, or once `folded` its remainder
    digests: Tensor  # [groups]: the sum of its sequences' hashes, which may overflow
    counts: Tensor  # [groups, scores]: the queries that count
    sums: Tensor  # [groups, scores, layers, heads], float32
    folded: bool = False

    @classmethod
    def empty(cls, scores: int, layers: int, heads: int) -> "SequenceSums":
        keys, counts = torch.zeros(0, dtype=torch.long), torch.zeros(0, scores, dtype=torch.long)
        return cls(keys, keys.clone(), counts, torch.zeros(0, scores, layers, heads, dtype=torch.float32))

    def __add__(self, other: "SequenceSums") -> "SequenceSums":
        keys = torch.cat([self.keys, other.keys])
        folded = self.folded or other.folded or (len(keys) > MOST_GROUPS and len(keys.unique()) > MOST_GROUPS)
        keys, groups = (keys % MOST_GROUPS if folded else keys).unique(return_inverse=True)

        def added(mine: Tensor, theirs: Tensor) -> Tensor:
            total = mine.new_zeros(len(keys), *mine.shape[1:]).index_add_(0, groups[: len(mine)], mine)
            return total.index_add_(0, groups[len(mine) :], theirs)

        digests, counts = added(self.digests, other.digests), added(self.counts, other.counts)
        return SequenceSums(keys, digests, counts, added(self.sums, other.sums), folded)

    def has_the_sequences_of(self, other: "SequenceSums") -> bool:
        return self.keys.equal(other.keys) and self.digests.equal(other.digests)


def content_hash(*parts: object) -> int:
    """Of the tensors among these, as an int64 that is the same in every process."""
    digest = hashlib.blake2b(digest_size=7)
    for part in parts:
        if isinstance(part, Tensor):
            values = (part.detach().float() if part.is_floating_point() else part.long()).cpu().numpy()
            digest.update(repr(values.shape).encode() + values.tobytes())
    return int.from_bytes(digest.digest(), "little")


def sequence_hash(sequence: TokenSequence) -> int:
    """Of its tokens, embeddings, images and audio, and those of its source."""
    parts: list[object] = []
    for each in filter(None, (sequence, sequence.source)):
        parts += each.ids, each.extras.get("inputs_embeds"), *(tree_leaves(each.media.pieces) if each.media else ())
    return content_hash(*parts)
