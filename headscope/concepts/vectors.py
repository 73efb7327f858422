"""Task vectors: a task's mean residual state, and patching one into the model's own forward pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headscope.batches.layout import Layout
from headscope.batches.positions import chosen_tokens, follows_rows, indexed_positions, read_positions, rows_of
from headscope.batches.types import BatchLike, TokenChoice
from headscope.concepts.states import Probe
from headscope.core.arguments import as_tensor
from headscope.core.devices import cpu_by_default, public_block
from headscope.core.layers import one_layer
from headscope.core.transfers import select, to_device
from headscope.core.types import Labels, ProcessorLike, TokenizerLike
from headscope.engine.edits import digest, stream_edit
from headscope.engine.in_force import editing
from headscope.models.anatomy import block_anatomy
from headscope.models.loading import ModelLike
from headscope.models.tokens import Vocabulary


@cpu_by_default
def task_vectors(
    model: ModelLike,
    batch: BatchLike,
    labels: Labels,
    layer: int,
    *,
    at: TokenChoice = -1,
    blocks: Iterable[nn.Module] | None = None,
    stack: str | None = None,
    tokenizer: TokenizerLike | None = None,
    processor: ProcessorLike | None = None,
    progress: bool = True,
) -> dict[Any, Tensor]:
    """Computes each label's task vector: the mean residual state of its prompts after one layer.

    Args:
        model: A loaded model, or the hub name or folder to load one from.
        batch: The prompts: token ids [B, T] or [T], one or more strings or chats, images, sounds, a mapping such as a
            tokenizer returns, or an iterable of these.
        labels: One label for each prompt, such as the name of its task. Where `at` reads several tokens of a prompt,
            there may be one label for each state instead.
        layer: The layer whose output is read.
        at: The tokens whose states are read; by default each prompt's last. Pass an index, a list of indices or a
            slice, which count each row's tokens without padding; integers [B, 1], one index for each row; a boolean
            mask [B, T]; or text, as a string, a `Passage` or a list with one for each row.
        blocks: For a module of your own, its layers in order. By default, its largest `nn.ModuleList`.
        stack: Which stack to use in a model that has several: "encoder" (the default) or "decoder" in an
            encoder-decoder; "text" (the default) or a tower such as "vision" in a model with towers.
        tokenizer: The tokenizer for text, or its hub name or folder. By default, the one saved with the model.
        processor: The processor for images and audio, or its hub name or folder. By default, the model's own.
        progress: Whether to show a progress bar once the work has taken 2 seconds.

    Returns:
        A dict from each label to its vector, float32 [width].

    Example:
        >>> prompts = ["Spain: Madrid, Italy:", "Peru: Lima, Japan:", "Spain: Spanish, Italy:", "Peru: Spanish, Japan:"]
        >>> labels = ["capital", "capital", "language", "language"]
        >>> headscope.task_vectors(model, prompts, labels, layer=4)["capital"].shape
        torch.Size([768])
    """
    anatomy = block_anatomy(model, blocks, stack)
    layer, probe = one_layer(layer, anatomy.layers), Probe(anatomy, batch, at, tokenizer, processor)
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
    at: TokenChoice = -1,
    blocks: Iterable[nn.Module] | None = None,
    stack: str | None = None,
    tokenizer: TokenizerLike | None = None,
) -> Iterator[None]:
    """Replaces the residual state after one layer with a vector, inside a `with` block.

    The patch holds in this thread, both for your own forward and `generate` and for headscope's calls. Generated tokens
    do not count as part of the prompt. Nor do the answers in `tasks.evaluate`, or in a batch with `labels` that
    headscope reads.

    Args:
        model: A loaded model.
        vector: The new state: [width] for all rows, or [B, width] with one for each row.
        layer: The layer whose output is replaced.
        at: The tokens whose state is replaced; by default each prompt's last. Pass an index, a list of indices or a
            slice, which count each row's tokens without padding; integers [B, 1], one index for each row; a boolean
            mask [B, T]; or text, as a string, a `Passage` or a list with one for each row.
        blocks: For a module of your own, its layers in order. By default, its largest `nn.ModuleList`.
        stack: Which stack to use in a model that has several: "encoder" (the default) or "decoder" in an
            encoder-decoder; "text" (the default) or a tower such as "vision" in a model with towers.
        tokenizer: The tokenizer for text, or its hub name or folder. By default, the one saved with the model.

    Example:
        >>> vector = headscope.task_vectors(model, ["Spain: Madrid, Italy:"], ["capital"], layer=4)["capital"]
        >>> with headscope.patch_task_vector(model, vector, layer=4):
        ...     logits = model(**tokenizer(" Sweden:", return_tensors="pt")).logits
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"a patch changes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    anatomy = block_anatomy(model, blocks, stack)
    layer, vectors = one_layer(layer, anatomy.layers), as_tensor("vector", vector)
    if vectors.dim() not in (1, 2) or not vectors.isfinite().all():
        raise ValueError(f"vector must be finite, and [width] or [batch, width], not {list(vectors.shape)}")
    at = read_positions("at", at, Vocabulary(anatomy, tokenizer))

    def patch(_: int, stream: Tensor, layout: Layout) -> Tensor:
        if vectors.shape[-1] != stream.shape[2]:
            raise ValueError(f"vector has shape {list(vectors.shape)}, but the states are {list(stream.shape[::2])}")
        if layout.unlabelled is not None:
            layout = dataclasses.replace(layout, lengths=layout.unlabelled)
        if not follows_rows(at):
            _check_picks(at, layout)
        new = vectors if vectors.dim() == 1 else select(vectors, [rows_of("vector", len(vectors), layout)])[:, None]
        here = to_device(chosen_tokens("at", at, layout), stream.device)
        return torch.where(here[..., None], to_device(new.to(stream.dtype), stream.device), stream)

    content = vectors.detach().cpu().double().numpy().tobytes()
    description = f"a patch after layer {layer} ({digest(content, vectors.shape, at)})"
    by_row = vectors.dim() == 2 or follows_rows(at)
    with editing(stream_edit(anatomy, [layer], patch, by_position=True, by_row=by_row, description=description)):
        yield


def _check_picks(at: Any, layout: Layout) -> None:
    picks = (indexed_positions("at", at, layout.lengths) >= 0).any(1)
    for row in (~picks).nonzero()[:1, 0]:
        row = row if layout.rows is None else layout.rows[row]
        raise ValueError(f"at={at!r} picks no token of the prompt in row {row}, which is too short")
