"""`headscope.ablate`: ablation during the user's own forward, backward and generate."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headscope.ablation.replacement import Replacement, head_outputs, replace_heads
from headscope.ablation.spec import check_mask_rows, describe, head_mask, masked_layers
from headscope.batches.positions import chosen_positions, is_mask, on_host
from headscope.batches.sequences import Batch, micro_batches
from headscope.core.devices import public_block
from headscope.core.transfers import select
from headscope.engine.forward import IN_OUR_PASS, Runner
from headscope.engine.patching import under_edit
from headscope.engine.projections import editing_heads, output_projections
from headscope.engine.steps import Step, following_steps
from headscope.models.survey import anatomy_of
from headscope.models.tokens import Vocabulary


@public_block
def ablate(
    model: nn.Module,
    heads: Any,
    *,
    mode: str = "zero",
    reference: Any = None,
    positions: Any = None,
    stack: str | None = None,
    tokenizer: Any = None,
) -> Iterator[None]:
    """Within the block, the given heads write zeros (or a replacement) before the output projection.

    Blocks nest. The weights are never touched, and the model is restored after an exception too.

    Args:
        heads: a list of heads, or a boolean mask [layers, heads] or [B, layers, heads] in which True means ablated.
        mode: "zero"; "mean", each head's mean output over the real tokens of `reference`; or "resample", its output
            at the same token of `reference`, a corrupted batch of the same lengths (activation patching).
        positions: ablate only here: an index, indices or a slice among each prompt's real tokens, or a mask [B, T].
            With this, and with "resample", tokens that `generate` adds through its cache are left alone.
        stack: for an encoder-decoder: "encoder" (the default), "decoder" or "cross".
        tokenizer: for a reference given as text, if none is saved with the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"ablate changes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    anatomy = anatomy_of(model, stack)
    projections = output_projections(anatomy)
    mask = head_mask(heads, anatomy, projections)
    layers, positions = masked_layers(mask), on_host(positions)
    by_row = len(mask) > 1 or mode == "resample" or (positions is not None and is_mask(positions))
    runner = Runner(anatomy)
    replacement = Replacement(mode, reference, layers, runner, Vocabulary(anatomy, tokenizer), Batch([], 0, 0))
    corrupted = _corrupted_outputs(runner, replacement.corrupted, layers) if mode == "resample" else None
    step, picked = Step(), set[bool]()

    def edit(layer: int, z: Tensor) -> Tensor:
        if by_row and IN_OUR_PASS.get():
            raise ValueError(
                "this ablation follows the rows of your own batch, which headscope's calls reorder; hand it to the "
                "call itself, as in score_heads(..., ablate=Ablation(...))"
            )
        check_mask_rows(mask, len(z))
        chosen, new = mask[:, None, layer], replacement.on(None).get(layer)
        if positions is not None or corrupted is not None:
            prompt = step.prompt(z)
            where = prompt if positions is None else chosen_positions("positions", positions, prompt)
            picked.add(bool(where.any()))
            chosen = chosen & step.current(where, z)[..., None]
            if corrupted is not None:
                new = step.current(_align(corrupted[layer], replacement.corrupted, prompt), z)
        return replace_heads(z, chosen, new)

    with under_edit(anatomy.model, f"ablation of {describe(mask, mode, positions)}"), ExitStack() as exits:
        if positions is not None or corrupted is not None:
            exits.enter_context(following_steps(anatomy, step))
        exits.enter_context(editing_heads({layer: projections[layer] for layer in layers}, anatomy, edit))
        yield
    if picked == {False} and not is_mask(positions):
        raise ValueError("positions picked no real token of any prompt, so nothing was ablated")


def _corrupted_outputs(runner: Runner, corrupted: Batch, layers: list[int]) -> dict[int, Tensor]:
    """By layer, [real tokens, heads, size], in the order of the batch."""
    outputs: dict[tuple[int, int], Tensor] = {}
    for micro in micro_batches(corrupted.sequences, runner.anatomy):
        for layer, z in head_outputs(runner, micro, layers).items():
            outputs |= {(layer, id(s)): z[b, : len(s)] for b, s in enumerate(micro.sequences)}
    return {layer: torch.cat([outputs[layer, id(s)] for s in corrupted.sequences]) for layer in layers}


def _align(outputs: Tensor, corrupted: Batch, prompt: Tensor) -> Tensor:
    """Those outputs in the layout of the prompt, whose real tokens are `prompt` [B, T]."""
    expected, lengths = (corrupted.laid_out() >= 0).sum(1).tolist(), prompt.sum(1).tolist()
    if lengths != expected:
        raise ValueError(f"the rows have {lengths} real tokens, but those of the corrupted batch have {expected}")
    return select(F.pad(outputs, (0, 0, 0, 0, 1, 0)), [prompt.flatten().cumsum(0).view_as(prompt) * prompt])
