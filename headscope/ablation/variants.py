"""Running a batch once for each group of ablated heads: the engine of every sweep."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from headscope.batches.sequences import Batch, MicroBatch, tokens_per_pass
from headscope.core.heads import Head
from headscope.core.transfers import select
from headscope.engine.ablating import Ablation, Ablator, head_mask
from headscope.engine.replay import Replay
from headscope.engine.rig import HALF
from headscope.models.tokens import Vocabulary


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
        self._own_clean = runner.anatomy.arithmetic in HALF and not runner.finding.route.upcast

    def run(self, micro: MicroBatch, places: tuple[Tensor, ...]) -> Iterator[Variants]:
        """First the clean run alone, and then the groups, each from the block of its first head on."""
        replay, ablator, feed = self._replay, self._ablator, micro.feed
        residuals = replay.residuals(feed)
        clean = select(residuals[-1], places)
        yield Variants(torch.zeros(0, dtype=torch.long), clean[None][:0], clean)

        outputs = ablator.replacement.for_rows(micro.rows)
        at_once = max(tokens_per_pass(replay.runner.anatomy.device) * 5 // 4 // micro.ids.numel(), 1)
        for start, indices in self._by_start.items():
            for groups in torch.tensor(indices).tensor_split(-(-len(indices) // at_once)):
                masks = ablator.mask[groups]
                if self._own_clean and len(groups) > 1:
                    masks = torch.cat([masks, torch.zeros_like(masks[:1])])
                before = torch.cat([residuals[start - 1]] * len(masks)) if start else None
                final = replay.resume(feed.repeated(len(masks)), [ablator.edit(outputs, masks)], start, before)
                states = select(final.unflatten(0, (len(masks), -1)).movedim(0, 2), places).transpose(0, 1)
                yield Variants(groups, states[: len(groups)], states[-1] if len(masks) > len(groups) else clean)
