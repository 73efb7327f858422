"""The first-order estimate of every head's ablation effect, from one backward pass."""

from typing import Any

import torch
from torch import Tensor

from headscope.ablation.effects import HeadEffects
from headscope.ablation.experiment import Experiment, Readings
from headscope.ablation.metrics import MetricLike
from headscope.ablation.replacement import Replacement
from headscope.ablation.spec import ablated_positions
from headscope.core.devices import cpu_by_default
from headscope.core.progress import progress_bar
from headscope.core.transfers import Downloads, select, to_device
from headscope.engine.forward import MODEL_LOCK
from headscope.engine.projections import editing_heads, output_projections
from headscope.models.loading import ModelLike


@cpu_by_default
def attribute_heads(
    model: ModelLike,
    batch: Any = None,
    *,
    metric: MetricLike = "loss",
    at: Any = None,
    mode: str = "zero",
    reference: Any = None,
    positions: Any = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> HeadEffects:
    """`ablation_sweep` to first order: `["effect"]` is the sum of gradient . (replacement - output) for each head.

    The arguments are those of `ablation_sweep`. No gradient is left on the model.
    """
    with torch.inference_mode(False), torch.enable_grad():
        experiment = Experiment(model, batch, metric, at, tokenizer)
        if reason := experiment.metric.no_gradient:
            raise ValueError(f"{experiment.metric.name} has no useful gradient, since {reason}; use ablation_sweep")
        anatomy, layers = experiment.anatomy, list(output_projections(experiment.anatomy))
        where = ablated_positions(positions, experiment.batch)
        replacement = Replacement(mode, reference, layers, experiment.runner, experiment.vocabulary, experiment.batch)
        effect = torch.full((anatomy.layers, anatomy.heads), torch.nan, dtype=torch.float64)
        effect[layers], clean_sum = 0, 0.0
        bar = progress_bar("attributing to heads", "positions", experiment.count, show=progress)
        with bar, Downloads() as downloads:
            for readings in experiment.readings():
                micro = readings.micro
                counted = torch.where(micro.real if where is None else micro.real & micro.take(where))
                replacements = replacement.on(micro)
                total, outputs, gradients = _gradients(experiment, readings)
                clean_sum += total
                for (layer, z), gradient in zip(outputs.items(), gradients, strict=True):
                    change = to_device(replacements.get(layer, z.new_zeros(())).float(), z.device) - z.detach().float()
                    downloads.add(effect[layer], select((gradient * change).sum(3), counted).sum(0))
                bar.update(len(readings.rows))
    if not effect[layers].isfinite().all():
        raise ValueError("a gradient is not finite (NaN or inf); try float32")
    info = experiment.info(mode=mode, method="first order")
    return HeadEffects(effect / experiment.count, clean_sum / experiment.count, info)


def _gradients(experiment: Experiment, readings: Readings) -> tuple[float, dict[int, Tensor], tuple[Tensor, ...]]:
    """The metric's sum, the heads' outputs by layer, and the sum's gradients with respect to those."""
    anatomy, replay, run = experiment.anatomy, experiment.replay, experiment.runner.forward_with_gradients
    outputs: dict[int, Tensor] = {}

    def keep(layer: int, z: Tensor) -> Tensor:
        outputs[layer] = z if outputs else z.detach().requires_grad_()
        return outputs[layer]

    with MODEL_LOCK, editing_heads(output_projections(anatomy), anatomy, keep):
        final = readings.of(replay.residuals(readings.micro.inputs(), run)[-1])
    total = 0.0
    slopes: list[Tensor] = []
    for part in experiment.chunks(len(final)):  # each chunk's logits are gone before the next are made
        piece = final[part].detach().requires_grad_()
        logits = replay.logits(piece, run)
        value = experiment.apply(logits, readings, part, logits.detach).sum()
        if not value.requires_grad:
            raise ValueError(f"{experiment.metric.name} has no gradient; use ablation_sweep")
        total += value.item()
        slopes += torch.autograd.grad(value, piece)
    return total, outputs, torch.autograd.grad(final, list(outputs.values()), torch.cat(slopes))
