"""Fine-tuning some layers of a pretrained model with LoRA. The model itself is never changed."""

import copy
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from headscope.studies.run import Run
from headscope.studies.settings import setting
from headscope.studies.trainer import Curves, Recipe, train
from headscope.studies.transformer import Linear

_MEASUREMENTS = 4  # of the held-out loss


@dataclass(frozen=True)
class LoraSettings:
    lora_rank: int = setting(16, "the rank of each adapter")
    lora_alpha: float = setting(16.0, "adapters are scaled by this over their rank")
    lora_dropout: float = setting(0.1, "on the adapters' inputs", high=1)
    learning_rate: float = setting(1e-3, "AdamW's peak learning rate")
    steps: int = setting(60, "steps of fine-tuning")
    batch: int = setting(4, "prompts in a step")


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ValueError("fine-tuning needs peft: install 'headscope[studies]', or set tune=none") from None
    return peft


def with_adapters(model: nn.Module, layers: Container[int], settings: LoraSettings) -> nn.Module:
    """A twin that shares the model's weights, with an adapter on every linear map of these layers."""
    frozen = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    twin = copy.deepcopy(model, frozen)
    targets = {}
    for name, module in twin.named_modules():
        layer = re.search(r"\.(\d+)\.", name)
        if isinstance(module, nn.Linear | Conv1D) and layer and int(layer[1]) in layers:
            targets[name] = module
        if type(module) is nn.Linear:
            module.__class__ = Linear
    peft = import_peft()
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    return peft.get_peft_model(twin, config)


def answer_loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """The mean loss on the tokens that have labels, which are the only ones to be unembedded."""
    width = int(batch["attention_mask"].sum(1).max())
    ids, mask, labels = (batch[key][:, :width].to(model.device) for key in ("input_ids", "attention_mask", "labels"))
    read = labels[:, 1:] >= 0
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][read][None]):
        logits = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], use_cache=False).logits[0]
    return F.cross_entropy(logits.float(), labels[:, 1:][read])


def fine_tune(
    run: Run, name: str, layers: Container[int], data: dict[str, Tensor], settings: LoraSettings
) -> tuple[nn.Module, Curves]:
    """Trains on random rows of `data`, but for one batch that is held out. Returns the tuned twin and its losses."""
    with run.seeded("adapters", name):
        model = with_adapters(run.model, layers, settings)
    with run.seeded("order"):
        held_out, training = torch.randperm(len(data["input_ids"])).tensor_split([settings.batch])

    def loss(rows: Tensor) -> Tensor:
        return answer_loss(model, {key: tensor[rows] for key, tensor in data.items()})

    def step() -> Tensor:
        return loss(training[torch.randperm(len(training))[: settings.batch]])

    steps, every = settings.steps, -(-settings.steps // _MEASUREMENTS)
    recipe = Recipe(steps, settings.learning_rate, every, warmup=steps // 10, cooldown=steps // 3, clip=1.0)
    return model, train(run, name, model, recipe, step, lambda: {"loss": loss(held_out)})
