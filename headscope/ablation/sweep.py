"""The exact effect of ablating each head, or each group of heads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from headscope.ablation.effects import GroupEffects, HeadEffects, RemovalCurves
from headscope.ablation.experiment import Experiment, Readings
from headscope.ablation.metrics import MetricLike
from headscope.ablation.replacement import Replacement, replace_heads
from headscope.ablation.spec import ablated_positions, head_mask, masked_layers
from headscope.core.arguments import whole_number
from headscope.core.devices import cpu_by_default
from headscope.core.heads import Head, HeadLike, check_heads, rank_heads
from headscope.core.progress import progress_bar
from headscope.engine.forward import MODEL_LOCK
from headscope.engine.projections import editing_heads, output_projections
from headscope.engine.speedups import tokens_per_pass
from headscope.models.loading import ModelLike


@cpu_by_default
def ablation_sweep(
    model: ModelLike,
    batch: Any = None,
    *,
    metric: MetricLike = "loss",
    at: Any = None,
    heads: Iterable[HeadLike] | None = None,
    groups: Mapping[Any, Iterable[HeadLike]] | Iterable[Iterable[HeadLike]] | None = None,
    mode: str = "zero",
    reference: Any = None,
    positions: Any = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> Any:
    """Ablates one head at a time. `["effect"]` is [layers, heads]: the mean metric, ablated minus clean.

    Args:
        batch: in any form that `score_heads` takes. `labels` in a mapping are as in transformers: the label in a
            column is predicted from the column before it, and -100 is not read.
        metric: "loss", "accuracy", "kl" (from the clean run), `logit_difference(right, wrong)`, or a function of
            logits [n, vocabulary] and a `Reading` that returns [n].
        at: where the metric is read: an index, indices or a slice among each row's real tokens, or a mask [B, T].
        heads: sweep only these; the others are NaN.
        groups: lists of heads, or a dict of them, to ablate one group at a time. The result is then `GroupEffects`.
        mode, reference, positions: as in `ablate`. The mean is by default over the batch itself.
    """
    if heads is not None and groups is not None:
        raise ValueError("give heads= or groups=, not both")
    experiment = Experiment(model, batch, metric, at, tokenizer)
    shape = (experiment.anatomy.layers, experiment.anatomy.heads)
    info = {"mode": mode, "method": "exact"}
    if groups is not None:
        named = groups.items() if isinstance(groups, Mapping) else enumerate(groups)
        checked = {name: check_heads(group, *shape) for name, group in named}
        clean, effects = _sweep(experiment, list(checked.values()), mode, reference, positions, progress)
        return GroupEffects(checked, effects.float(), clean, experiment.info(**info))
    swept = _all_heads(experiment) if heads is None else check_heads(heads, *shape)
    clean, effects = _sweep(experiment, [[head] for head in swept], mode, reference, positions, progress)
    effect = torch.full(shape, torch.nan, dtype=torch.float64)
    effect[tuple(torch.tensor(swept).T)] = effects
    return HeadEffects(effect, clean, experiment.info(**info))


@cpu_by_default
def removal_curves(
    model: ModelLike,
    batch: Any = None,
    *,
    by: Tensor | Iterable[HeadLike],
    counts: Sequence[int] = (0, 10, 20, 30, 40, 50),
    seeds: int | Iterable[int] = 5,
    metric: MetricLike = "loss",
    at: Any = None,
    mode: str = "zero",
    reference: Any = None,
    positions: Any = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> RemovalCurves:
    """The metric without the top K heads, against K random heads, for each K of `counts`.

    `by` is any score [layers, heads], or the heads in the order of removal. `seeds` is a number of seeds, or the
    seeds; each orders all heads at random. The other arguments are those of `ablation_sweep`.
    """
    experiment = Experiment(model, batch, metric, at, tokenizer)
    every, shape = _all_heads(experiment), (experiment.anatomy.layers, experiment.anatomy.heads)
    if isinstance(by, Tensor) and by.shape != shape:
        raise ValueError(f"by has shape {list(by.shape)}, but the model has {list(shape)} heads")
    ranked = rank_heads(by, len(every)) if isinstance(by, Tensor) else check_heads(by, *shape)
    counts = [whole_number("a count", count, 0) for count in counts]
    if not counts or max(counts) > len(ranked):
        raise ValueError(f"counts must be one or more of 0 to {len(ranked)}, the number of ranked heads, not {counts}")
    orders = [ranked]
    for seed in seeds if isinstance(seeds, Iterable) else range(whole_number("seeds", seeds)):
        shuffled = torch.randperm(len(every), generator=torch.Generator().manual_seed(whole_number("a seed", seed, 0)))
        orders.append([every[index] for index in shuffled.tolist()])
    groups = [order[:count] for order in orders for count in counts]
    clean, effects = _sweep(experiment, groups, mode, reference, positions, progress)
    curves = (clean + effects).float().view(len(orders), -1)
    return RemovalCurves(counts, ranked[: max(counts)], curves[0], curves[1:], experiment.info(mode=mode))


def _all_heads(experiment: Experiment) -> list[Head]:
    layers = output_projections(experiment.anatomy)
    return [Head(layer, head) for layer in layers for head in range(experiment.anatomy.heads)]


def _sweep(
    experiment: Experiment, groups: list[list[Head]], mode: str, reference: Any, positions: Any, progress: bool
) -> tuple[float, Tensor]:
    """The clean mean, and each group's effect on it."""
    if not groups:
        raise ValueError("there is nothing to sweep: name at least one head or group")
    anatomy, replay = experiment.anatomy, experiment.replay
    projections = output_projections(anatomy)
    masks = torch.cat([head_mask(group, anatomy, projections) for group in groups])
    where = ablated_positions(positions, experiment.batch)
    layers = masked_layers(masks)
    replacement = Replacement(mode, reference, layers, experiment.runner, experiment.vocabulary, experiment.batch)
    by_first_layer = defaultdict(list)
    for index, group in enumerate(groups):
        if group:
            by_first_layer[min(group).layer].append(index)

    clean_sum, effects = 0.0, torch.zeros(len(groups), dtype=torch.float64)
    total = experiment.count * sum(map(len, by_first_layer.values()))
    with progress_bar("ablating heads", "positions", total, show=progress) as bar:
        for readings in experiment.readings():
            micro = readings.micro
            residuals = replay.residuals(micro.inputs())
            clean_final = readings.of(residuals[-1])
            clean = experiment.values(readings, clean_final[None], clean_final).double()
            clean_sum += clean.sum().item()
            replacements = replacement.on(micro)
            resumable = replay.resumes_exactly(micro.inputs(), residuals)
            at_once = max(tokens_per_pass(anatomy.device) * 5 // 4 // micro.ids.numel(), 1)
            for layer, indices in by_first_layer.items():
                start = layer if resumable else 0
                for variants in torch.tensor(indices).tensor_split(-(-len(indices) // at_once)):
                    chosen = masks[variants][:, None, None] & (
                        True if where is None else micro.take(where)[..., None, None]
                    )
                    finals = _run_variants(experiment, readings, projections, chosen, replacements, start, residuals)
                    effects[variants] += (experiment.values(readings, finals, clean_final) - clean).sum(1)
                    bar.update(len(variants) * len(readings.rows))
    return clean_sum / experiment.count, effects / experiment.count


def _run_variants(
    experiment: Experiment,
    readings: Readings,
    projections: dict[int, torch.nn.Module],
    chosen: Tensor,
    replacements: dict[int, Tensor],
    start: int,
    residuals: list[Tensor],
) -> Tensor:
    """One pass from block `start` on, with a copy of the micro-batch for each variant: [variants, n, d].

    `chosen` broadcasts to [variants, b, t, layers, heads].
    """
    count = len(chosen)

    def edit(layer: int, z: Tensor) -> Tensor:
        return replace_heads(z.unflatten(0, (count, -1)), chosen[..., layer, :], replacements.get(layer)).flatten(0, 1)

    inputs = {name: tensor.repeat(count, 1) for name, tensor in readings.micro.inputs().items()}
    before = torch.cat([residuals[start - 1]] * count) if start else None
    edited = {layer: projections[layer] for layer in masked_layers(chosen.flatten(0, 2))}
    with MODEL_LOCK, editing_heads(edited, experiment.anatomy, edit):
        return readings.of(experiment.replay.resume(inputs, start, before).unflatten(0, (count, -1)))
