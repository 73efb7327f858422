"""The layout of any model's weights: found by looking at the model, or for a checkpoint taken from its family."""

import dataclasses
import os
from typing import Any

from torch import nn

from headscope.engine.ends import find_ends
from headscope.engine.layer_search import LayerSearch
from headscope.engine.runner import Runner
from headscope.engine.trials import failure_as_reason
from headscope.models.anatomy import anatomy_of
from headscope.models.checkpoint import checkpoint_tensors, model_tensors
from headscope.models.families import FAMILIES
from headscope.models.loading import ModelLike, load_config, load_model
from headscope.models.named_layout import named_layout
from headscope.models.structure import unwrap
from headscope.models.weight_layout import UNQUANTISED, Ends, Layer, Layout


def open_layout(model: ModelLike, revision: str | None = None, stack: str | None = None) -> Layout:
    """Of a loaded model, a hub name or a folder. A checkpoint is loaded only if its type has no row of FAMILIES.

    Reading a loaded model's weight fails if it has changed since.
    """
    if isinstance(model, str | os.PathLike):
        name, (config, revision) = os.fspath(model), load_config(model, revision)
        _refuse_quantised(config)
        if stack is None and not config.is_encoder_decoder and config.get_text_config().model_type in FAMILIES:
            return named_layout(name, config.get_text_config(), checkpoint_tensors(name, revision))
        return dataclasses.replace(open_layout(load_model(name, revision=revision), None, stack), name=name)
    if revision is not None:
        raise ValueError("revision= chooses a version on the hub, so it needs a name and not a loaded model")
    return layout_of(weights_runner(model, stack), watch=True)


def weights_runner(model: Any, stack: str | None) -> Runner:
    """For a loaded model whose weights are to be read."""
    if getattr(model, "_weights_processed", False):
        raise ValueError(
            "TransformerLens has rewritten this model's weights; pass its W_Q, W_K, W_V and W_O to "
            "HeadWeights.from_tensors, or use the model by its name"
        )
    if not (isinstance(model, nn.Module) and hasattr(getattr(unwrap(model), "config", None), "model_type")):
        raise TypeError(
            f"expected a transformers model, a hub name or a folder, not {type(model).__name__}; "
            "for a module of your own use HeadWeights.from_tensors"
        )
    _refuse_quantised(unwrap(model).config)
    if all(weight.is_meta for weight in model.parameters()):
        raise ValueError("the model's weights are offloaded or were never loaded; pass its name or folder instead")
    return Runner(anatomy_of(model, stack))


def _refuse_quantised(config: Any) -> None:
    if (settings := getattr(config, "quantization_config", None)) is None:
        return
    method = (settings if isinstance(settings, dict) else vars(settings)).get("quant_method", "unknown method")
    family = FAMILIES.get(config.model_type)
    if not (family and family.expert_quantisation and method == family.expert_quantisation):
        raise ValueError(f"the model is quantised ({getattr(method, 'value', method)}); {UNQUANTISED}")


def layout_of(runner: Runner, *, watch: bool = False) -> Layout:
    """With `watch`, each read checks that the weight has not changed, which makes the host wait for a GPU."""
    anatomy, model = runner.anatomy, runner.anatomy.model
    name, tensors = getattr(model.config, "name_or_path", ""), model_tensors(model, watch)
    blank = Layout(name, anatomy.config, tensors, anatomy.layers, {}, Ends())

    def find() -> tuple[dict[int, Layer], Ends] | str:
        with failure_as_reason() as failure:
            if anatomy.blocks is None:
                raise ValueError("it has no list with a block for each layer")
            layers = LayerSearch(runner, blank).layers()
            return layers, find_ends(runner, tensors, next(iter(layers.values())).output.outputs)
        return failure[0]

    if runner.heads and isinstance(found := runner.remember(f"layout {runner.weights}", find), str):
        raise ValueError(
            f"cannot read the weights of {anatomy.name}: {found}. HeadWeights.from_tensors takes them as tensors"
        )
    return dataclasses.replace(blank, attention=found[0], ends=found[1])
