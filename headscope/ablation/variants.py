"""Running a batch once for each group of ablated heads: the engine of every sweep."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from headscope.batches.sequences import Batch, MicroBatch, tokens_per_pass
from headscope.core.heads import Head
from headscope.core.transfers import select, to_device
from headscope.engine.ablating import Ablation, Ablator, head_mask
from headscope.engine.replay import Replay
from headscope.engine.suffixes import CleanRun, runs_suffixes
from headscope.models.tokens import Vocabulary
from headscope.models.twin import HALF

_KEYS_PER_TOKEN = 16  # this many earlier keys and values take the room of one token that is run


class Variants(NamedTuple):
    """The last block's outputs at the n places that are read, from one pass."""

    groups: Tensor  # [v]: which groups were ablated
    states: Tensor  # [v, n, d]
    clean: Tensor  # [n, d]: without ablation. It is the same tensor for as long as it rounds the same


class Sweep:
    """`ablation.heads` holds the groups."""

    def __init__(self, replay: Replay, ablation: Ablation, vocabulary: Vocabulary, batch: Batch) -> None:
        groups: list[list[Head]] = ablation.heads
        if not groups:
            raise ValueError("there is nothing to sweep: name at least one head or group")
        self._replay, runner = replay, replay.runner
        masks = torch.cat([head_mask(group, runner) for group in groups])
        self._ablator = Ablator(masks, ablation, runner, vocabulary, batch)
        self._by_start = defaultdict(list)
        for index, group in enumerate(groups):
            if group:
                self._by_start[replay.restarts()[min(group).layer]].append(index)
        self.count = sum(map(len, self._by_start.values()))
        # A GPU rounds half precision by the size of the batch, so each pass needs a clean run of its own.
        self._own_clean = runner.arithmetic in HALF

    def run(self, micro: MicroBatch, places: tuple[Tensor, ...]) -> Iterator[Variants]:
        """First the clean run alone, and then the groups, each from its first block and position on."""
        replay, ablator = self._replay, self._ablator
        first = self._first_column(micro)
        run = CleanRun(replay, micro.feed, keep=first > 0)
        clean = select(run.residuals[-1], places)
        yield Variants(torch.zeros(0, dtype=torch.long), clean[None][:0], clean)

        first = first if run.has_keys else 0
        (rows, columns), outputs = places, ablator.replacement.for_rows(micro.rows)
        rerun, suffix = to_device(columns[:, None] >= first, clean.device), (rows, (columns - first).clamp(min=0))
        tokens = max(micro.ids[:, first:].numel(), micro.ids.numel() // _KEYS_PER_TOKEN)
        at_once = max(tokens_per_pass(replay.runner.anatomy.device) * 5 // 4 // tokens, 1)
        for start, indices in self._by_start.items():
            for groups in torch.tensor(indices).tensor_split(-(-len(indices) // at_once)):
                masks = ablator.mask[groups]
                if self._own_clean and (first or len(masks) > 1):
                    masks = torch.cat([masks, torch.zeros_like(masks[:1])])
                final = run.rerun(len(masks), [ablator.edit(outputs, masks)], start, first)
                states = select(final.movedim(0, 2), suffix).transpose(0, 1)
                states = states.where(rerun, clean) if first else states
                yield Variants(groups, states[: len(groups)], states[-1] if len(masks) > len(groups) else clean)

    def _first_column(self, micro: MicroBatch) -> int:
        """Before it, no token's state can change."""
        changed = self._ablator.tokens(micro.layout) & self._ablator.replacement.differs(micro)
        first = min(changed.any(0).nonzero()[:1, 0].tolist(), default=micro.ids.shape[1] - 1)
        return first if first and micro.attended.equal(micro.real) and runs_suffixes(self._replay) else 0
