"""Sequences that begin alike, run as one tree: a prefix that they share is computed once.

A tree is laid out in one row, depth first. Each token gets its depth as its position, and sees only its ancestors.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headscope.core.transfers import to_device
from headscope.engine.calls import Call, FusedCall
from headscope.engine.replay import Replay
from headscope.engine.speedups import tokens_per_pass
from headscope.engine.steps import is_watched, marking_prompts
from headscope.models.structure import Anatomy
from headscope_kernels.attention.problem import DTYPES

Ids = tuple[int, ...]

# Families that learn of a token's place only from position_ids, and mix tokens only in the fused attention.
_BRANCHING = {
    "gpt2", "gpt_neox", "phi", "phi3", "llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "gemma", "gemma2",
    "gemma3_text", "gpt_oss", "opt",
}  # fmt: skip
_FULL_ROW = 512  # a longer tree costs more in attention than it saves, unless its trunk is long too


class Line(NamedTuple):
    prompt: Ids
    continuation: Ids


@dataclass
class Tree:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    paths: dict[Line, list[int]] = field(default_factory=dict)  # the columns of each line's tokens

    def __len__(self) -> int:
        return len(self.tokens)


def _tree_limit(anatomy: Anatomy) -> float:
    """The most tokens that a tree of several lines may hold."""
    known = type(anatomy.model).__module__.startswith("transformers.") and anatomy.config.model_type in _BRANCHING
    if not known or anatomy.equal_lengths or anatomy.dtype not in DTYPES or is_watched(anatomy):
        return 0
    return getattr(anatomy.config, "sliding_window", None) or torch.inf  # a window counts columns


def grow_trees(lines: Iterable[Line], anatomy: Anatomy) -> list[Tree]:
    """Where the model cannot run a tree, each line gets one to itself."""
    limit = _tree_limit(anatomy)
    trees: list[Tree] = []
    previous: Ids = ()
    path: list[int] = []
    for ids, line in sorted((line.prompt + line.continuation, line) for line in set(lines)):
        common = common_length(previous, ids)
        if not common or len(trees[-1]) + len(ids) - common > min(limit, max(_FULL_ROW, 2 * common)):
            trees.append(Tree())
            common = 0
        tree = trees[-1]
        path = path[:common] + list(range(len(tree), len(tree) + len(ids) - common))
        tree.tokens += ids[common:]
        tree.depths += range(common, len(ids))
        tree.paths[line], previous = path, ids
    return trees


def common_length(first: Ids, second: Ids) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def group_trees(trees: list[Tree], anatomy: Anatomy) -> Iterator[list[Tree]]:
    """Trees of like size, a pass's worth at a time."""
    budget = tokens_per_pass(anatomy.device)
    slack = 0 if anatomy.equal_lengths else budget // 16
    group: list[Tree] = []
    for tree in sorted(trees, key=len, reverse=True):
        padded = (len(group) + 1) * len(group[0]) if group else 0
        if padded > budget or padded - sum(map(len, group)) - len(tree) > slack:
            yield group
            group = []
        group.append(tree)
    if group:
        yield group


def run_trees(replay: Replay, trees: list[Tree]) -> Tensor:
    """The last block's output [trees, columns, d], from one pass."""
    anatomy = replay.runner.anatomy
    ids, depths = _padded([tree.tokens for tree in trees]), _padded([tree.depths for tree in trees])
    inputs = {"input_ids": ids, "attention_mask": _padded([[1] * len(tree) for tree in trees])}
    if all(tree.depths[-1] == len(tree) - 1 for tree in trees):
        prompts = torch.tensor([len(next(iter(tree.paths)).prompt) for tree in trees])
        with marking_prompts(torch.arange(ids.shape[1]) < prompts[:, None]):
            return replay.resume(inputs)
    bias = _ancestor_bias(to_device(depths, anatomy.device))

    def restrict(_: int, call: Call) -> None:
        if not isinstance(call, FusedCall) or call.logits.bias is not None or not call.causal:
            raise ValueError(f"{anatomy.name} does not attend as others of its family do")
        call.logits = dataclasses.replace(call.logits, bias=bias.to(call.device).expand(call.shape))
        call.output()

    run = partial(replay.runner.forward, layers=range(anatomy.layers), observe=restrict)
    return replay.resume(inputs | {"position_ids": depths}, run=run)


def _padded(rows: list[list[int]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def _ancestor_bias(depths: Tensor) -> Tensor:
    """[b, 1, t, t], for the keys j <= i: j is an ancestor of i if all that follow it up to i are deeper than it."""
    columns = torch.arange(depths.shape[1], device=depths.device)
    left_subtree = (depths[:, :, None] <= depths[:, None, :]) & (columns[:, None] > columns)
    return torch.where(left_subtree.cumsum(1, dtype=torch.int32) > 0, -torch.inf, 0.0).float()[:, None]
