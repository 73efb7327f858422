"""Running a causal model on just the last positions of a pass, with the keys and values of a clean run before them."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from headscope.batches.layout import Feed
from headscope.engine.calls import Call, FusedCall
from headscope.engine.edits import Edit
from headscope.engine.replay import Replay
from headscope.engine.runner import Runner
from headscope.engine.trials import SAME, distance, failure_as_reason, with_other_ending
from headscope_kernels.attention import Logits


class CleanRun:
    """One pass without further edits, from which others restart. With `keep`, they can also skip its first columns."""

    def __init__(self, replay: Replay, feed: Feed, keep: bool) -> None:
        self._replay, self._feed = replay, feed
        self._attention: dict[int, tuple[Logits, Tensor]] = {}
        run = partial(replay.runner.run, observe=self._keep, layers=replay.runner.heads) if keep else None
        self.residuals = replay.residuals(feed, run=run)
        self.has_keys = keep and _is_plain(replay.runner)  # the pass may have shown otherwise

    def _keep(self, layer: int, call: Call) -> None:
        if isinstance(call, FusedCall) and call.v is not None:
            self._attention[layer] = call.logits, call.v

    def rerun(self, copies: int, edits: Sequence[Edit], layer: int = 0, first: int = 0) -> Tensor:
        """The last block's output [copies, b, t - first, d], from block `layer` and column `first` on."""
        feed, run = self._feed, None
        if first:
            feed, runner = feed.from_column(first), self._replay.runner
            run = partial(runner.run, observe=partial(self._extend, copies, first), layers=runner.heads)
        before = torch.cat([self.residuals[layer - 1][:, first:]] * copies) if layer else None
        return self._replay.resume(feed.repeated(copies), edits, layer, before, run).unflatten(0, (copies, -1))

    def _extend(self, copies: int, first: int, layer: int, call: Call) -> None:
        clean, values = self._attention[layer]
        if not isinstance(call, FusedCall) or call.v is None or clean.bias is not None:
            raise ValueError(f"{self._replay.runner.anatomy.name} attends otherwise on part of a sequence")

        def joined(earlier: Tensor, own: Tensor) -> Tensor:
            earlier = earlier[:, :, :first].expand(copies, -1, -1, -1, -1)
            return torch.cat([earlier, own.unflatten(0, (copies, -1))], 3).flatten(0, 1)

        ranges = clean.key_ranges[:, first:].repeat(copies, 1, 1)
        call.logits = dataclasses.replace(call.logits, k=joined(clean.k, call.logits.k), key_ranges=ranges)
        call.v = joined(values, call.v)


def runs_suffixes(replay: Replay) -> bool:
    """Whether its tokens meet only in attention, see no later one, and take their places from position_ids."""
    runner = replay.runner

    def find() -> bool:
        trial, feed = runner.on_trial()
        on_trial, first = Replay(trial, replay.last), feed.inputs["input_ids"].shape[1] // 2
        with failure_as_reason():
            clean = CleanRun(on_trial, feed, keep=True)
            whole, suffix = clean.residuals[-1], clean.rerun(1, (), first=first)[0]
            causal = distance(on_trial.resume(with_other_ending(feed, first))[:, :first], whole[:, :first]) <= SAME
            # The first token of the suffix is the one that would miss a convolution's or a recurrence's state most.
            return causal and distance(suffix[:, :1], whole[:, first : first + 1]) <= trial.tolerance
        return False

    return _is_plain(runner) and runner.remember(f"suffixes to {replay.last}", find)


def _is_plain(runner: Runner) -> bool:
    return runner.route.attention == "fused" and runner.anatomy.stack is None and not runner.needs_whole_rows
