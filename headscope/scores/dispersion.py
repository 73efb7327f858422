"""Attention dispersion (Zsamboki et al., arXiv 2510.08341): how each head's weights spread as the context grows."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.batches.reading import first_and_all
from headscope.batches.sequences import MicroBatch
from headscope.batches.types import BatchLike
from headscope.core.arguments import whole_number
from headscope.core.devices import cpu_by_default
from headscope.core.estimates import standard_error
from headscope.core.head_values import HeadValues, UnknownScore
from headscope.core.layers import Layers, check_layers
from headscope.core.progress import progress_bar
from headscope.core.result import Result, frame
from headscope.core.text import unknown_score
from headscope.core.transfers import Downloads, to_device
from headscope.core.types import ProcessorLike, TokenizerLike
from headscope.engine.calls import Call
from headscope.engine.provenance import provenance
from headscope.engine.runner import Runner
from headscope.models.anatomy import anatomy_of
from headscope.models.loading import ModelLike
from headscope.models.tokens import Vocabulary
from headscope.scores.plan import ScorePlan

if TYPE_CHECKING:
    import pandas

MEASURES = ("entropy", "max_weight", "effective_keys")


@dataclass(frozen=True, eq=False)
class Dispersion(Result):
    """How widely each head spreads its attention, against the query's position. `dispersion_curves` returns it.

    Attributes:
        curves: The measures by name, each [layers, heads, points] and averaged over the sequences. "entropy" is in
            nats, "max_weight" is a query's largest weight, and "effective_keys" is exp(entropy), which is n for uniform
            attention over n keys. Indexing the result by a name gives the same tensor.
        positions: The mean position of each point's queries, [points].
        counts: The number of queries that each point averages, [points].
        info: The model, settings and versions that produced the numbers.
        stderr: The standard errors of `curves` over the sequences, by the same names. They are NaN at points that only
            one sequence reaches, and the dict is empty if there was only one sequence.
    """

    curves: dict[str, Tensor]
    positions: Tensor
    counts: Tensor
    info: dict[str, Any]
    stderr: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.curves:
            raise UnknownScore(unknown_score(name, self.curves))
        return self.curves[name]

    def summary(self) -> HeadValues:
        """Sums up each head's curves over the later half of the points.

        Returns:
            `HeadValues` with the mean of each measure, and "growth", each [layers, heads]. Growth is the slope of
            log(effective keys) against log(position + 1). It is 1 for uniform causal attention, and 0 for a head that
            stays as sharp as it was.
        """
        later = slice(len(self.counts) // 2, None)
        weights = self.counts[later].double() / self.counts[later].sum()
        maps = {name: (values[..., later] * weights).sum(2) for name, values in self.curves.items()}
        x = self.positions[later].double().log1p()
        x -= (x * weights).sum()
        maps["growth"] = (self["effective_keys"][..., later].double().log() * x * weights).sum(2) / (x**2 @ weights)
        return HeadValues({name: values.float() for name, values in maps.items()}, self.info)

    def to_frame(self) -> pandas.DataFrame:
        """Returns a pandas table with one row for each (layer, head, position), and one column for each measure."""
        layers, heads, _ = self["entropy"].shape
        axes = {"layer": range(layers), "head": range(heads), "position": self.positions.tolist()}
        return frame(axes, self.curves.items())

    def __repr__(self) -> str:
        title = (
            f"{self.info['model']}: dispersion at {len(self.counts):,} points, up to position {self.positions[-1]:,g}"
        )
        return "\n".join([f"{title}; over their later half:", *self.summary().table().splitlines()[1:]])


@dataclass
class _Totals:
    """Sums for each bin of positions. They grow as longer sequences arrive."""

    bin_size: int
    exclude_first: bool
    sums: Tensor  # [measures, layers, heads, bins]
    measured: Tensor  # [layers, heads]
    # With n a sequence's queries in a bin, and s its sum there: the totals of n, its positions, n^2 and n > 0.
    rows: Tensor = field(default_factory=lambda: torch.zeros(4, 0, dtype=torch.float64))
    moments: Tensor | None = None  # the totals of s^2 and s n; one long sequence is spared their memory
    sequences: int = 0
    causal: bool = False

    def _binned(self, values: Tensor) -> Tensor:
        values = F.pad(values.double(), (0, -values.shape[-1] % self.bin_size))
        return values.unflatten(-1, (-1, self.bin_size)).sum(-1)

    def start(self, micro: MicroBatch) -> Tensor:
        """Returns n, [sequences, bins]."""
        self.sequences += len(micro.sequences)
        if self.moments is None and self.sequences > 1:
            self.moments = torch.stack([self.sums.square(), self.sums * self.rows[0]])
        positions = torch.arange(micro.real.shape[1])
        counted = micro.attended & (positions >= self.exclude_first)
        n = self._binned(counted)
        rows = torch.stack([n, self._binned(counted * positions), n.square(), n.sign()]).sum(1)
        if (more := rows.shape[1] - self.rows.shape[1]) > 0:
            self.sums, self.rows = F.pad(self.sums, (0, more)), F.pad(self.rows, (0, more))
            self.moments = None if self.moments is None else F.pad(self.moments, (0, more))
        self.rows[:, : rows.shape[1]] += rows
        return n

    def add(self, micro: MicroBatch, n: Tensor, downloads: Downloads, layer: int, call: Call) -> None:
        real = to_device(micro.attended, call.device)
        options: dict[str, Any] = {"tokens": None, "targets": {}, "spans": {}, "exclude_first": self.exclude_first}
        # Only the caller's own targets and spans depend on `causal`.
        plan = ScorePlan(("entropy", "max_weight"), real, real.sum(1), causal=False, **options)
        entropy, largest = plan.values(call.measure(plan.request))
        values = torch.stack([entropy, largest, entropy.exp()]).where(plan.counts[0, :, None], 0)
        causal = call.causal
        causal = causal if isinstance(causal, Tensor) else torch.tensor(causal)
        downloads.then(partial(self._add_sums, layer, n), values, causal)

    def _add_sums(self, layer: int, n: Tensor, values: Tensor, causal: Tensor) -> None:
        s = self._binned(values)  # [measures, sequences, heads, bins]
        heads, bins = s.shape[2:]
        self.sums[:, layer, :heads, :bins] += s.sum(1)
        if self.moments is not None:
            self.moments[:, :, layer, :heads, :bins] += torch.stack([s.square().sum(1), (s * n[:, None]).sum(1)])
        self.measured[layer, :heads], self.causal = True, bool(causal)


@cpu_by_default
def dispersion_curves(
    model: ModelLike,
    batch: BatchLike | None = None,
    *,
    layers: Layers = None,
    bin_size: int = 1,
    exclude_first: bool = False,
    tokenizer: TokenizerLike | None = None,
    processor: ProcessorLike | None = None,
    stack: str | None = None,
    backend: str | None = None,
    progress: bool = True,
) -> Dispersion:
    """Measures how each head's attention spreads as the context grows (Zsamboki et al., arXiv 2510.08341).

    One fused pass gives the entropy, the largest weight and the effective number of keys at each position. Only their
    sums are kept, so the batch may be a stream of any size.

    Args:
        model: A loaded model, or the hub name or folder to load one from.
        batch: The input: token ids [B, T] or [T], one or more strings or chats, images, sounds, a mapping such as a
            tokenizer returns, or an iterable of these. By default, `repeated_tokens(model)`.
        layers: The layers to measure, as a number, a slice or a list; by default all. The others are NaN.
        bin_size: How many consecutive positions are averaged into one point.
        exclude_first: Whether to measure the softmax taken without the first key. An attention sink there hides how the
            rest of the weight spreads. The model's output is unchanged.
        tokenizer: The tokenizer for text, or its hub name or folder. By default, the one saved with the model.
        processor: The processor for images and audio, or its hub name or folder. By default, the model's own.
        stack: Which attention to use in a model that has several stacks: "encoder" (the default), "decoder" or "cross"
            in an encoder-decoder; "text" (the default) or a tower such as "vision" in a model with towers.
        backend: What computes the attention: "cpu", "triton", "reference" or "eager". By default, the fastest that
            suits the model. A backend that you name is never replaced by another.
        progress: Whether to show a progress bar once the work has taken 2 seconds.

    Returns:
        `Dispersion`, whose `["entropy"]`, `["max_weight"]` and `["effective_keys"]` are [layers, heads, points].

    Example:
        >>> headscope.dispersion_curves(model, "One, two. One, two.", bin_size=2)["entropy"].shape
        torch.Size([6, 12, 4])
    """
    anatomy = anatomy_of(model, stack)
    first, parts = first_and_all(batch, Vocabulary(anatomy, tokenizer, processor))
    runner = Runner(anatomy, first, backend)
    shape = (runner.anatomy.layers, runner.anatomy.heads)
    chosen = check_layers(layers, shape[0])
    sums = torch.zeros(len(MEASURES), *shape, 0, dtype=torch.float64)
    totals = _Totals(whole_number("bin_size", bin_size), bool(exclude_first), sums, torch.zeros(shape).bool())
    sequences = (s for part in parts for s in part.sequences)
    with progress_bar("measuring dispersion", "tokens", show=progress) as bar:
        for micro in runner.micro_batches(None, sequences):
            n = totals.start(micro)
            with Downloads() as downloads:
                runner.run(micro.feed, (), partial(totals.add, micro, n, downloads), chosen, stop=True)
            bar.update(micro.tokens)

    filled = totals.rows[0] > 0
    if not filled.any():
        raise ValueError("with exclude_first no row is left, since each sequence has one token")
    counts, positions, *sizes = totals.rows[:, filled]
    means, stderr = (totals.sums[..., filled] / counts).where(totals.measured[..., None], torch.nan), {}
    if totals.moments is not None:
        squares, products = totals.moments[..., filled]
        stderr = dict(zip(MEASURES, standard_error(means, squares, products, counts, *sizes).float(), strict=True))
    info = provenance(runner) | {name: vars(totals)[name] for name in ("bin_size", "exclude_first", "causal")}
    curves = dict(zip(MEASURES, means.float(), strict=True))
    return Dispersion(curves, (positions / counts).float(), counts.long(), info, stderr)
