"""The results of sweeps and attribution."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from headscope.core.head_values import HeadValues
from headscope.core.heads import Head
from headscope.core.result import Result, frame

if TYPE_CHECKING:
    import pandas


class HeadEffects(HeadValues):
    """`["effect"]` is [layers, heads]: the metric with that head ablated, minus `clean`."""

    def __init__(self, effect: Tensor, clean: float, info: dict[str, Any]) -> None:
        super().__init__({"effect": effect.float()}, info)
        self.effect, self.clean = self["effect"], clean

    def title(self) -> str:
        info = self.info
        return (
            f"{info['model']}: change in {info['metric']} from {self.clean:.4f} under {info['mode']} ablation "
            f"({info['method']}), over {info['positions_read']:,} positions"
        )


@dataclass(frozen=True, eq=False)
class GroupEffects(Result):
    """`effect` is [groups], in the order of `groups`: the metric with that whole group ablated, minus `clean`."""

    groups: dict[Any, list[Head]]
    effect: Tensor
    clean: float
    info: dict[str, Any]

    def __getitem__(self, key: Any) -> Tensor:
        """One group's effect by its name, or all of them as "effect"."""
        return self.effect if key == "effect" else dict(zip(self.groups, self.effect, strict=True))[key]

    def to_frame(self) -> "pandas.DataFrame":
        """One row per group, with its "effect" and its "heads"."""
        heads = [" ".join(map(repr, group)) for group in self.groups.values()]
        return frame({"group": self.groups}, [("effect", self.effect)]).assign(heads=heads)

    def to_dict(self) -> dict[str, float]:
        """Each group's effect by its name, ready for JSON."""
        return dict(zip(map(str, self.groups), self.effect.tolist(), strict=True))

    def __repr__(self) -> str:
        lines = [f"  {name}: {effect:+.4f}" for name, effect in zip(self.groups, self.effect.tolist(), strict=True)]
        return "\n".join([f"{self.info['model']}: change in {self.info['metric']} from {self.clean:.4f}", *lines])


@dataclass(frozen=True, eq=False)
class RemovalCurves(Result):
    """The metric with the first K of `heads` ablated, and with K random heads, for each K of `counts`."""

    counts: list[int]
    heads: list[Head]
    top: Tensor  # [counts]
    random: Tensor  # [seeds, counts]
    info: dict[str, Any]

    def to_frame(self) -> "pandas.DataFrame":
        """One row per count of heads removed; a column "top", and "random_0", "random_1" and so on for the seeds."""
        random = ((f"random_{index}", curve) for index, curve in enumerate(self.random))
        return frame({"removed": self.counts}, [("top", self.top), *random])

    def __repr__(self) -> str:
        columns = zip(
            self.counts, self.top.tolist(), *map(Tensor.tolist, torch.aminmax(self.random, dim=0)), strict=True
        )
        lines = [f"  {k:>5}  {top:8.4f}  {low:8.4f} to {high:.4f}" for k, top, low, high in columns]
        return "\n".join([f"{self.info['model']}: {self.info['metric']}", "  heads       top    random", *lines])
