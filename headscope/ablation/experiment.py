"""A model, a batch and a metric read at some positions: what the sweep and attribution start from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.ablation.metrics import MetricLike, Reading, as_metric
from headscope.batches.positions import chosen_positions
from headscope.batches.reading import read_batch
from headscope.batches.sequences import MicroBatch, micro_batches
from headscope.core.devices import cpu_by_default
from headscope.core.transfers import select, to_device
from headscope.engine.forward import Runner
from headscope.engine.provenance import provenance
from headscope.engine.replay import Replay
from headscope.models.loading import ModelLike
from headscope.models.survey import anatomy_of
from headscope.models.tokens import Vocabulary


@dataclass(frozen=True)
class Readings:
    """The n positions of one micro-batch that are read."""

    micro: MicroBatch
    chosen: Tensor  # [b, t] booleans
    rows: Tensor  # [n], as are the rest
    columns: Tensor
    answers: Tensor

    def of(self, activations: Tensor) -> Tensor:
        """[..., n, d] from [..., b, t, d]."""
        rows, columns = (to_device(index, activations.device) for index in torch.where(self.chosen))
        return activations[..., rows, columns, :]


class Experiment:
    def __init__(self, model: ModelLike, batch: Any, metric: MetricLike, at: Any, tokenizer: Any) -> None:
        self.anatomy = anatomy = anatomy_of(model)
        self.metric = as_metric(metric)
        self.runner, self.vocabulary = Runner(anatomy), Vocabulary(anatomy, tokenizer)
        self.replay = Replay(self.runner)
        self.batch = read_batch(batch, self.vocabulary)
        self.metric.check(self.batch.rows, anatomy.vocabulary)
        if self.batch.unused_labels and self.metric.needs_answers:
            raise ValueError(
                f"labels must have the shape of the ids, {list(self.batch.shape)}, unshifted and with -100 where "
                "nothing is read; without them, every next token is read"
            )

        self._answers = torch.full(self.batch.shape, -1)
        for sequence in self.batch.sequences:
            labels = sequence.ids if sequence.labels is None else sequence.labels.clamp(min=-1)
            if not anatomy.predicts_masked:
                self._answers[sequence.row, sequence.columns] = F.pad(labels[1:], (0, 1), value=-1)
            elif sequence.labels is not None:
                self._answers[sequence.row, sequence.columns] = labels
        if anatomy.vocabulary and self._answers.max() >= anatomy.vocabulary:
            raise ValueError(f"the label {int(self._answers.max())} is outside the vocabulary of {anatomy.name}")

        real = self.batch.laid_out() >= 0
        at = self.metric.default_at if at is None else at
        self._chosen = real if at is None else chosen_positions("at", at, real)
        if self.metric.needs_answers:
            self._chosen = self._chosen & (self._answers >= 0)
        self.count = int(self._chosen.sum())
        if not self.count:
            hint = (
                "a masked language model needs `labels`" if anatomy.predicts_masked else "a last token has no next one"
            )
            raise ValueError(f"{self.metric.name} is read at no position" + f"; {hint}" * self.metric.needs_answers)

    def readings(self) -> Iterator[Readings]:
        """Of each micro-batch. Sequences in which nothing is read are not run."""
        read = (s for s in self.batch.sequences if self._chosen[s.row, s.columns].any())
        for micro in micro_batches(read, self.anatomy):
            chosen = micro.take(self._chosen) & micro.real
            rows, columns = micro.places(chosen)
            yield Readings(micro, chosen, rows, columns, self._answers[rows, columns])

    def values(self, readings: Readings, finals: Tensor, clean: Tensor) -> Tensor:
        """The metric [variants, n], from the last block's outputs [variants, n, d]. `clean` is [n, d]."""
        variants = len(finals)
        values = []
        for part in self.chunks(finals.shape[:2].numel()):  # a chunk holds all the variants of a few positions
            read = part // variants
            logits = self.replay.logits(select(finals, (part % variants, read)))
            values.append(self.apply(logits, readings, read, cache(partial(self._clean_logits, clean, read))))
        return torch.cat(values).view(-1, variants).T

    def _clean_logits(self, clean: Tensor, read: Tensor) -> Tensor:
        return select(self.replay.logits(clean[read[0] : read[-1] + 1]), [read - read[0]])

    def chunks(self, count: int) -> tuple[Tensor, ...]:
        """Indices, in parts of even size: a small last one would read the whole unembedding for little."""
        return torch.arange(count).tensor_split(-(-count // self.replay.chunk))

    def apply(self, logits: Tensor, readings: Readings, read: Tensor, clean_logits: Callable[[], Tensor]) -> Tensor:
        """The metric of logits [len(read), vocabulary] at those of the readings."""
        rows, columns, answers = (
            to_device(x[read], logits.device) for x in (readings.rows, readings.columns, readings.answers)
        )
        values = self.metric.function(logits, Reading(rows, columns, answers, clean_logits))
        if not isinstance(values, Tensor) or values.shape != rows.shape:
            got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"a metric must return one value for each of its {len(rows)} positions, not {got}")
        values = values.float().cpu()
        if not values.isfinite().all():
            raise ValueError(f"{self.metric.name} is not finite at some position (NaN or inf)")
        return values

    def info(self, **settings: Any) -> dict[str, Any]:
        return provenance(self.runner) | {"metric": self.metric.name, "positions_read": self.count, **settings}


@cpu_by_default
def evaluate(
    model: ModelLike, batch: Any = None, *, metric: MetricLike = "loss", at: Any = None, tokenizer: Any = None
) -> Tensor:
    """The metric at each position, as [B, T] with NaN where it is not read; `.nanmean()` gives what a sweep reports.

    It runs on headscope's fast pass, never holds all the logits, and sees any enclosing `ablate` or weight edit.
    The arguments are those of `ablation_sweep`.
    """
    experiment = Experiment(model, batch, metric, at, tokenizer)
    values = torch.full(experiment.batch.shape, torch.nan, dtype=torch.float32)
    for readings in experiment.readings():
        final = readings.of(experiment.replay.resume(readings.micro.inputs()))
        values[readings.rows, readings.columns] = experiment.values(readings, final[None], final)[0]
    return values
