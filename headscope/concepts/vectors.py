"""Task vectors: a task's mean residual state, and patching one into the model's own forward pass."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headscope.batches.positions import chosen_positions, is_mask, on_host
from headscope.concepts.states import Probe, one_layer
from headscope.core.arguments import as_tensor
from headscope.core.devices import cpu_by_default, public_block
from headscope.core.transfers import to_device
from headscope.engine.forward import IN_OUR_PASS
from headscope.engine.patching import digest, under_edit
from headscope.engine.residuals import block_anatomy, editing_stream
from headscope.engine.steps import BEFORE_LABELS, Step, following_steps
from headscope.models.loading import ModelLike


@cpu_by_default
def task_vectors(
    model: ModelLike,
    batch: Any,
    labels: Any,
    layer: int,
    *,
    at: Any = -1,
    blocks: Iterable[nn.Module] | None = None,
    stack: str | None = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> dict[Any, Tensor]:
    """{label: the mean state [width] of its prompts after that block}. Other arguments are as in `residual_states`."""
    anatomy = block_anatomy(model, blocks, stack)
    layer, probe = one_layer(layer, anatomy.layers), Probe(anatomy, batch, at, tokenizer)
    members: dict[Any, list[int]] = {}
    for index, name in enumerate(probe.check_labels(labels)[0]):
        members.setdefault(name.item() if isinstance(name, Tensor) else name, []).append(index)
    states = probe.states([layer], progress)[0]
    return {name: states[indices].mean(0) for name, indices in members.items()}


@public_block
def patch_task_vector(
    model: nn.Module,
    vector: Tensor,
    layer: int,
    *,
    at: Any = -1,
    blocks: Iterable[nn.Module] | None = None,
    stack: str | None = None,
) -> Iterator[None]:
    """Within the block, the residual state after that block is replaced by `vector` at the prompt's last token.

    It applies to your own forward and `generate`, and to headscope's calls. Tokens that `generate` adds through its
    cache are left alone, as are the answers in `tasks.evaluate`, and in a labelled batch that headscope reads.

    Args:
        vector: [width], or [B, width] with one for each row.
        at: an index, indices or a slice among each prompt's real tokens, or a mask [B, T].
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"a patch changes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    anatomy = block_anatomy(model, blocks, stack)
    layer, vectors = one_layer(layer, anatomy.layers), as_tensor("vector", vector)
    if vectors.dim() not in (1, 2) or not vectors.isfinite().all():
        raise ValueError(f"vector must be finite, and [width] or [batch, width], not {list(vectors.shape)}")
    by_row = vectors.dim() == 2 or is_mask(at)
    step, at = Step(), on_host(at)

    def edit(_: int, stream: Tensor) -> Tensor:
        if by_row and IN_OUR_PASS.get():
            raise ValueError(
                "this patch follows the rows of your own batch, which headscope's calls reorder; give it one vector "
                "and an index, or call the model yourself"
            )
        if vectors.shape not in (stream.shape[2:], stream.shape[::2]):
            raise ValueError(f"vector has shape {list(vectors.shape)}, but the states are {list(stream.shape[::2])}")
        labelled = BEFORE_LABELS.get()
        chosen = chosen_positions("at", at, step.prompt(stream) if labelled is None else labelled)
        if not is_mask(at) and not chosen.any(1).all():
            raise ValueError(
                f"at={at!r} picks no token of row {int(chosen.any(1).byte().argmin())}, which is too short"
            )
        here = to_device(step.current(chosen, stream), stream.device)
        return torch.where(here[..., None], to_device(vectors.to(stream.dtype), stream.device).unsqueeze(-2), stream)

    noted = under_edit(anatomy.model, f"a patch after layer {layer} ({digest(vectors.tolist(), at)})")
    with noted, following_steps(anatomy, step), editing_stream(anatomy, [layer], edit, first=True):
        yield
