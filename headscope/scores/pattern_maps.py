"""PatternMaps: the result of `attention_patterns`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.core.arguments import check_fits
from headscope.core.devices import cpu_by_default
from headscope.core.heads import Head, as_head
from headscope.core.result import Result

if TYPE_CHECKING:
    import pandas

_BYTES_PER_FRAME_ROW = 48  # at the peak, while pandas builds the index


class TopKeys(NamedTuple):
    weights: Tensor  # largest first
    keys: Tensor  # columns of the batch; -1 where the weight is 0


class PatternMaps(dict[Head, Any], Result):
    """Head -> its pattern. `kind` is "weights" (of `pool` x `pool` blocks), "top_keys" or "received".

    `ids` [B, T] are the keys' tokens, and `queries` [B, Q] the column of each query; both hold -1 for padding.
    `query_ids` [B, Q] are the queries' tokens.
    """

    _holds = (TopKeys,)
    info: dict[str, Any]
    tokenizer: Any = None  # labels the tokens in plots; it is not saved

    def __init__(
        self,
        maps: dict[Head, Any],
        kind: str,
        pool: int,
        ids: Tensor,
        queries: Tensor,
        query_ids: Tensor,
        info: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(maps)
        self.kind, self.pool, self.ids, self.queries, self.query_ids = kind, pool, ids, queries, query_ids
        self.info = info or {}

    @property
    def _maps(self) -> dict[Head, Any]:
        return dict(self)

    def __missing__(self, key: Any) -> Any:
        if (head := as_head(key)) not in self:
            raise KeyError(f"no pattern was kept for head {head}; ask for it with patterns=")
        return self[head]

    @cpu_by_default
    def to_frame(self) -> "pandas.DataFrame":
        """The column "weight", indexed by (layer, head, row, query, key), without padding.

        Queries and keys are columns of the batch; a pooled block goes by its first. Received attention has no query.
        """
        import pandas

        tables: dict[Head, pandas.DataFrame] = {}
        for head, pattern in self.items():
            weights, places = self._entries(pattern)
            if not tables:
                size = _BYTES_PER_FRAME_ROW * len(self) * len(weights)
                check_fits("a table of these patterns", size, "keep fewer heads, or use queries=, pool= or top_k=")
            index = pandas.MultiIndex.from_arrays([place.numpy() for place in places.values()], names=list(places))
            tables[head] = pandas.DataFrame({"weight": weights.numpy()}, index)
        return pandas.concat(tables, names=Head._fields) if tables else pandas.DataFrame()

    def _entries(self, pattern: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """One head's weights on real tokens, and where each stands."""
        if self.kind == "received":
            rows, keys = torch.where(self.ids >= 0)
            return pattern[rows, keys], {"row": rows, "key": keys}
        queries = self._first_in_blocks(self.queries)
        if self.kind == "top_keys":
            weights, keys = pattern
        else:
            columns = torch.arange(self.ids.shape[1]).where(self.ids >= 0, -1)
            weights, keys = pattern, self._first_in_blocks(columns)[:, None].expand_as(pattern)
        rows, lines, _ = places = torch.where((queries >= 0)[..., None] & (keys >= 0))
        return weights[places], {"row": rows, "query": queries[rows, lines], "key": keys[places]}

    def _first_in_blocks(self, columns: Tensor) -> Tensor:
        """The first real column of each `pool` of columns [B, n], or -1."""
        blocks = F.pad(columns, (0, -columns.shape[1] % self.pool), value=-1).unflatten(1, (-1, self.pool))
        return blocks.take_along_dim((blocks >= 0).int().argmax(2, keepdim=True), 2)[..., 0]

    def __repr__(self) -> str:
        first = next(iter(self.values()), self.ids[:0])
        shape = list((first.weights if isinstance(first, TopKeys) else first).shape)
        heads = ", ".join(map(repr, list(self)[:8])) + ", ..." * (len(self) > 8)
        return f"PatternMaps({self.kind} {shape} for {len(self)} heads: {heads})"
