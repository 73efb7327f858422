"""A model's anatomy: read from a transformers config, or found by running a user's own module on a few tokens."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from headscope.engine.calls import Call, CannotFollow
from headscope.engine.forward import prepared
from headscope.engine.interception import Interception
from headscope.models.loading import ModelLike, as_model
from headscope.models.structure import Anatomy, describe_transformers_model, is_transformers_model, unwrap

_SURVEY_LENGTH = 3


def anatomy_of(model: ModelLike, stack: str | None = None) -> Anatomy:
    module = unwrap(as_model(model))
    if is_transformers_model(module):
        return describe_transformers_model(module, stack)
    if stack is not None:
        raise ValueError("stack= is for transformers' encoder-decoders")
    return _survey(module)


def _survey(model: nn.Module) -> Anatomy:
    name = type(model).__name__
    ids = torch.zeros(1, _SURVEY_LENGTH, dtype=torch.long, device=next(model.parameters(), torch.empty(0)).device)
    active: list[nn.Module] = []  # the modules now running, outermost first
    calls: list[tuple[int, list[nn.Module]]] = []  # heads, and the modules around the call
    tables: dict[str, int] = {}
    projections: dict[int, nn.Module] = {}

    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        active.append(module)
        if isinstance(module, nn.Embedding) and args:
            looked_up = args[0].flatten().tolist()
            if looked_up in ([0] * _SURVEY_LENGTH, list(range(_SURVEY_LENGTH))):
                tables.setdefault("positions" if looked_up[-1] else "tokens", module.num_embeddings)
        elif isinstance(module, nn.Linear) and calls and calls[-1][1][-1] in active:
            projections.setdefault(len(calls) - 1, module)

    def leave(*_: Any) -> None:
        active.pop()

    def visit(call: Call) -> None:
        calls.append((call.shape[1], list(active)))

    with prepared(model) as modules, torch.no_grad(), ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        try:
            with Interception(visit, lambda: (ids == 0, _SURVEY_LENGTH), None, None):
                model(ids)
        except CannotFollow as reason:
            raise ValueError(f"cannot follow {name}: {reason}") from None
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise TypeError(f"cannot follow {name}: calling it on token ids [batch, length] failed: {error}") from error
    if not calls:
        raise ValueError(
            f"cannot follow {name}: it calls neither scaled_dot_product_attention nor a softmax over "
            "[batch, heads, queries, keys]"
        )
    blocks, layers = _find_blocks(modules, [around for _, around in calls])
    heads = max(count for count, _ in calls)
    return Anatomy(
        model,
        body=model,
        blocks=blocks,
        config=None,
        layers=len(calls if blocks is None else blocks),
        heads=heads,
        vocabulary=tables.get("tokens"),
        max_length=tables.get("positions"),
        equal_lengths=True,  # there is no way to hand it a mask
        projections={layers[call]: module for call, module in projections.items() if calls[call][0] == heads},
    )


def _find_blocks(modules: list[nn.Module], calls: list[list[nn.Module]]) -> tuple[Any, list[int]]:
    """The list of modules in which each call has a block of its own, if there is one, and each call's layer."""
    for blocks in modules:
        if isinstance(blocks, nn.ModuleList | nn.Sequential):
            layers = [index for around in calls for index, block in enumerate(blocks) if block in around]
            if len(layers) == len(set(layers)) == len(calls) and not any(isinstance(b, nn.Embedding) for b in blocks):
                return blocks, layers
    return None, list(range(len(calls)))
