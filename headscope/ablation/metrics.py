"""Metrics: a number for each position that is read, from the logits there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.core.arguments import integers
from headscope.core.transfers import to_device


@dataclass(frozen=True)
class Reading:
    """The n positions whose logits a metric is given."""

    rows: Tensor  # [n], of the batch
    columns: Tensor  # [n]
    answers: Tensor  # [n]: the token to predict, which is the next one or the batch's label; -1 if there is none
    _clean_logits: Callable[[], Tensor] = field(repr=False)

    @property
    def clean_logits(self) -> Tensor:
        """[n, vocabulary] without ablation. They are computed only if read."""
        return self._clean_logits()


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[[Tensor, Reading], Tensor]  # float32 logits [n, vocabulary] -> [n]
    needs_answers: bool = False
    default_at: Any = None  # None: all positions
    no_gradient: str | None = None  # why a gradient says nothing about it
    tokens: tuple[Tensor, ...] = ()  # ids that it reads: one for all rows, or one per row

    def check(self, rows: int, vocabulary: int | None) -> None:
        for ids in self.tokens:
            if len(ids) not in (1, rows):
                raise ValueError(f"{self.name} has {len(ids)} tokens, but the batch has {rows} rows")
            if ids.min() < 0 or (vocabulary and ids.max() >= vocabulary):
                raise ValueError(f"{self.name} names a token outside the vocabulary: {ids.tolist()}")


def tokens_for(ids: Tensor, rows: Tensor) -> Tensor:
    return to_device(ids, rows.device)[rows if len(ids) > 1 else rows * 0]


def _pick(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.take_along_dim(ids[:, None], 1)[:, 0]


def _kl(logits: Tensor, at: Reading) -> Tensor:
    clean = at.clean_logits.log_softmax(1)
    return (clean.exp() * (clean - logits.log_softmax(1))).where(clean > -torch.inf, 0).sum(1)


_BUILT_IN = (
    Metric("loss", lambda logits, at: F.cross_entropy(logits, at.answers, reduction="none"), needs_answers=True),
    Metric(
        "accuracy",
        lambda logits, at: (logits.argmax(1) == at.answers).float(),
        needs_answers=True,
        no_gradient="it is a step function",
    ),
    Metric("kl", _kl, no_gradient="the clean run is its minimum"),
)
METRICS = {metric.name: metric for metric in _BUILT_IN}


def logit_difference(right: Any, wrong: Any) -> Metric:
    """The logit of `right` minus that of `wrong`: token ids, one for all rows or one per row.

    It is read at each row's last real token, unless `at=` says otherwise.
    """
    ids = tuple(integers(name, given).cpu().reshape(-1) for name, given in (("right", right), ("wrong", wrong)))

    def difference(logits: Tensor, at: Reading) -> Tensor:
        return _pick(logits, tokens_for(ids[0], at.rows)) - _pick(logits, tokens_for(ids[1], at.rows))

    return Metric("logit difference", difference, default_at=-1, tokens=ids)


MetricLike = str | Metric | Callable[[Tensor, Reading], Tensor]


def as_metric(metric: MetricLike) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        return Metric(getattr(metric, "__name__", "metric"), metric)
    if metric not in METRICS:
        raise ValueError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}, logit_difference(), a function")
    return METRICS[metric]
