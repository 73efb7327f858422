"""Metrics: a number for each position that is read, from the logits there."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.core.arguments import integers
from headscope.core.transfers import to_device
from headscope.core.types import Array, Integer
from headscope.models.tokens import Vocabulary

Answers = Integer | str | Array | Collection[Integer | str]
"""One token for all rows, or one for each row, as ids or as words of one token."""


@dataclass(frozen=True)
class Reading:
    """Tells a metric function where its n rows of logits come from. It is the function's second argument.

    Attributes:
        rows: The row of the batch that each position is in, [n].
        columns: Each position's column in the batch, [n].
        answers: The token to predict at each position, [n]: the next token, or the batch's label. It is -1 where there
            is none.
        _clean_logits: The function that computes `clean_logits`. It is for headscope's own use.

    Example:
        >>> def answer_logit(logits, reading):
        ...     return logits.gather(1, reading.answers[:, None])[:, 0]
        >>> values = headscope.evaluate(model, "One, two, three", metric=answer_logit, at=-2)
    """

    rows: Tensor
    columns: Tensor
    answers: Tensor
    _clean_logits: Callable[[], Tensor] = field(repr=False)

    @property
    def clean_logits(self) -> Tensor:
        """The logits of the clean run at these positions, [n, vocabulary]. They are computed only if you read them."""
        return self._clean_logits()


@dataclass(frozen=True)
class Metric:
    """A metric, as `logit_difference` and `Task.metric` make it. Pass it as the `metric` argument of a call.

    Its value is either a `function` of all the logits, or the sum of the logits of `tokens`, each times its weight.
    """

    name: str
    function: Callable[[Tensor, Reading], Tensor] | None = None  # float32 logits [n, vocabulary] -> [n]
    needs_answers: bool = False
    default_at: Any = None  # None: all positions
    no_gradient: str | None = None  # why a gradient says nothing about it
    flat_when_clean: bool = False  # the clean run is its minimum
    tokens: tuple[Any, ...] = ()  # those that it reads. Each is ids or words: one for all rows, or one per row
    weights: Tensor | None = None  # [rows or 1, tokens]

    def for_batch(self, rows: int, vocabulary: Vocabulary, classes: dict[str, int] | None = None) -> Metric:
        """Checked, and with ids in place of words. A classifier's words are the names of its `classes`."""
        size = vocabulary.anatomy.vocabulary if classes is None else len(classes)
        tokens = tuple(
            torch.tensor([_word_id(word, vocabulary, classes) for word in each]) if isinstance(each, list) else each
            for each in self.tokens
        )
        for ids in tokens:
            if len(ids) not in (1, rows):
                raise ValueError(f"{self.name} has {len(ids)} tokens, but the batch has {rows} rows")
            if ids.min() < 0 or (size and ids.max() >= size):
                known = "the vocabulary" if classes is None else f"the {size} classes"
                raise ValueError(f"{self.name} names a token outside {known}: {ids.tolist()}")
        return dataclasses.replace(self, tokens=tokens)

    def columns(self, rows: Tensor) -> Tensor:
        """[n, tokens]: the logits that it reads in these rows [n]."""
        return torch.stack([tokens_for(ids, rows) for ids in self.tokens], 1)


def _word_id(word: str, vocabulary: Vocabulary, classes: dict[str, int] | None) -> int:
    if classes is not None:
        if word not in classes:
            names = ", ".join(map(repr, [name for name in classes if word in name] or classes))
            raise ValueError(f"{vocabulary.anatomy.name} has no class {word!r}; choose from {names:.200}")
        return classes[word]
    return vocabulary.word_id(word)


def tokens_for(ids: Any, rows: Tensor) -> Tensor:
    return to_device(ids, rows.device)[rows if len(ids) > 1 else rows * 0]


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
    Metric("kl", _kl, flat_when_clean=True),
)
METRICS = {metric.name: metric for metric in _BUILT_IN}


def logit_difference(right: Answers, wrong: Answers) -> Metric:
    """Makes a metric: the logit of a right answer minus the logit of a wrong one.

    It is read at each row's last token, unless the call that uses it is given `at`.

    Args:
        right: The right answer: a token id or a word such as " Mary" for all rows, or a list or tensor with one for
            each row. A word must be one token, so mind its leading space. For a classifier, pass the number or the name
            of a class.
        wrong: The wrong answer, as one id or word for all rows, or one for each row.

    Returns:
        A metric, for the `metric` argument of `evaluate`, the sweeps and the calls on circuits.

    Example:
        >>> metric = headscope.logit_difference(" Mary", " John")
        >>> value = headscope.evaluate(model, "When Mary and John met, John waved to", metric=metric).nanmean()
    """
    tokens = _ids_or_words("right", right), _ids_or_words("wrong", wrong)
    return Metric("logit difference", default_at=-1, tokens=tokens, weights=torch.tensor([[1.0, -1.0]], device="cpu"))


def _ids_or_words(name: str, given: Any) -> Tensor | list[str]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, Tensor) and hasattr(given, "__len__") and np.ndim(given) == 1:
        given = list(given)  # a column of a table, too
        if given and all(isinstance(word, str) for word in given):
            return given
    return integers(name, given).cpu().reshape(-1)


MetricLike = str | Metric | Callable[[Tensor, Reading], Tensor]
"""The name "loss", "accuracy" or "kl"; the result of `logit_difference`; or a function that takes logits
[n, vocabulary] and a `Reading`, and returns one value for each position, [n]."""


def _check_takes_two(function: Callable[..., Tensor]) -> None:
    try:
        with suppress(ValueError):  # a built-in may have no signature
            inspect.signature(function, follow_wrapped=False).bind(None, None)
    except TypeError:
        raise TypeError(
            "a metric takes two arguments, the logits [n, vocabulary] and a Reading, as in "
            "lambda logits, at: logits[:, 262]"
        ) from None


def as_metric(metric: MetricLike) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        _check_takes_two(metric)
        return Metric(getattr(metric, "__name__", "metric"), metric)
    if metric not in METRICS:
        raise ValueError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}, logit_difference(), a function")
    return METRICS[metric]
