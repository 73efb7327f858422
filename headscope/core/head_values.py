"""Named numbers for every head: what the results of scoring, ablation and attribution share."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from headscope.core.heads import Head, check_heads, rank_heads
from headscope.core.result import Result, frame
from headscope.core.text import printable, unknown_score

if TYPE_CHECKING:
    import pandas


class UnknownScore(KeyError, ValueError):
    """A KeyError, as mappings raise, and a ValueError, as all bad input does."""

    def __str__(self) -> str:
        return self.args[0]


class HeadValues(Mapping[str, Tensor], Result):
    """name -> float32 [layers, heads], NaN where a head was not measured. `info` says what produced the numbers."""

    __eq__, __hash__ = object.__eq__, object.__hash__
    info: dict[str, Any]

    def __init__(self, maps: Mapping[str, Tensor], info: dict[str, Any]) -> None:
        self._maps, self.info = dict(maps), info

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._maps:
            raise UnknownScore(unknown_score(name, self._maps))
        return self._maps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._maps)

    def __len__(self) -> int:
        return len(self._maps)

    def of(self, head: Any) -> dict[str, float]:
        """All the values of one head, given as (5, 1) or "5.1"."""
        return {name: values[check_heads([head], *values.shape)[0]].item() for name, values in self.items()}

    def top(self, name: str, count: int = 5, *, largest: bool = True) -> list[Head]:
        """The heads with the largest (or smallest) values, best first."""
        if self[name].isnan().all():
            raise ValueError(f"no head can be ranked by {name!r}: {self.why_missing(name)}")
        return rank_heads(self[name], count, largest=largest)

    def why_missing(self, name: str) -> str:
        return "it was measured on none"

    def to_frame(self) -> "pandas.DataFrame":
        """One row per head, indexed by (layer, head), and one column per name."""
        layers, heads = next((values.shape for values in self.values()), (0, 0))
        return frame({"layer": range(layers), "head": range(heads)}, self.items())

    def _derived(self) -> dict[str, Tensor]:
        return {f"scores/{name}": values for name, values in self.items()}

    def to_dict(self) -> dict[str, list[list[float | None]]]:
        """Plain lists, with None for NaN, ready for JSON."""
        return {
            name: [[x if x == x else None for x in row] for row in values.tolist()] for name, values in self.items()
        }

    def title(self) -> str:
        return f"{type(self).__name__} of {self.info['model']}"

    def table(self, count: int = 5) -> str:
        """The top heads by each name, as text; and the bottom ones too, where values are negative."""
        lines = {}
        for name, values in self.items():
            for label, largest in ({"highest ": True, "lowest ": False} if (values < 0).any() else {"": True}).items():
                ranked = rank_heads(values.where((values < 0) != largest, torch.nan), count, largest=largest)
                cells = [f"{head!r:>5} {values[head]:<7.{3 if abs(values[head]) < 100 else 1}f}" for head in ranked]
                lines[label + name] = f"none: {self.why_missing(name)}" if values.isnan().all() else " ".join(cells)
        width = max(map(len, lines), default=0)
        rows = [f"  {label:<{width}}  {line}".rstrip() for label, line in lines.items()]
        return printable("\n".join([self.title(), *rows]))

    def __repr__(self) -> str:
        return self.table()
