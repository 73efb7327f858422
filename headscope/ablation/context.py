"""`headscope.ablate`: ablation during the user's own forward, backward and generate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import nn

from headscope.batches.positions import follows_rows
from headscope.batches.types import BatchLike, TokenChoice
from headscope.core.devices import public_block
from headscope.core.heads import HeadLike
from headscope.core.types import Array, Labels, ProcessorLike, TokenizerLike
from headscope.engine.ablating import Ablation, Ablator
from headscope.engine.in_force import editing
from headscope.engine.runner import Runner
from headscope.engine.wiring import wiring_of
from headscope.models.anatomy import anatomy_of
from headscope.models.tokens import Vocabulary


@public_block
def ablate(
    model: nn.Module,
    heads: Iterable[HeadLike | int] | Array,
    *,
    mode: str = "zero",
    reference: BatchLike | None = None,
    positions: TokenChoice | None = None,
    site: str = "z",
    templates: Labels | None = None,
    stack: str | None = None,
    tokenizer: TokenizerLike | None = None,
    processor: ProcessorLike | None = None,
) -> Iterator[None]:
    """Ablates or patches heads inside a `with` block.

    The ablation holds in this thread, both for your own forward, backward and `generate` and for headscope's calls.
    Blocks nest. The weights are never touched, and the model is restored after an exception too.

    Args:
        model: A loaded model.
        heads: The heads to ablate: a list such as `[(5, 1), "6.9"]`, or a boolean mask [layers, heads] or
            [B, layers, heads] in which True means ablated. At a layer's site, a list of layers.
        mode: What replaces the activation: "zero"; "mean", its mean over all tokens of `reference`; "position-mean",
            its mean over the tokens of `reference` at the same position; or "resample", its value at the same token of
            `reference` (activation patching).
        reference: The batch that the replacements come from, which every mode but "zero" needs. For "resample", these
            are the corrupted prompts, each as long as its clean one.
        positions: The tokens at which the activation is replaced; by default all. Pass an index, a list of indices or a
            slice, which count each row's tokens without padding; integers [B, 1], one index for each row; a boolean
            mask [B, T]; or text, as a string, a `Passage` or a list with one for each row. Negative indices count from
            the prompt's end. Other indices, and a slice with no stop, also reach generated tokens.
        site: Which activation is replaced. "z" is a head's output, and "q", "k" and "v" are its projections, before any
            norm or RoPE. The other sites belong to a whole layer: "attention" and "mlp" are what those parts add to the
            residual stream, and "residual" is the stream after the layer.
        templates: For "position-mean", one label for each row, which holds for both the batch and `reference`. Each
            mean is then taken over the rows with the same label.
        stack: Which attention to use in a model that has several stacks: "encoder" (the default), "decoder" or "cross"
            in an encoder-decoder; "text" (the default) or a tower such as "vision" in a model with towers.
        tokenizer: The tokenizer for text, or its hub name or folder. By default, the one saved with the model.
        processor: The processor for images and audio, or its hub name or folder. By default, the model's own.

    Example:
        >>> with headscope.ablate(model, ["3.1", "3.10"]):
        ...     logits = model(**tokenizer("One, two. One,", return_tensors="pt")).logits
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"ablate changes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    runner = Runner(anatomy_of(model, stack))
    if site == "mlp" and any(wiring.flat_mlp for wiring in wiring_of(runner).values()):
        raise ValueError(f"the MLPs of {runner.anatomy.name} lose track of their rows; use ablation_sweep with groups=")
    ablator = Ablator(
        Ablation(heads, mode, reference, positions, site, templates),
        runner,
        Vocabulary(runner.anatomy, tokenizer, processor),
        None,
    )
    with editing(ablator.edit(ablator.replacement.for_any_caller())):
        yield
    if ablator.tokens.missed and not follows_rows(positions):
        raise ValueError("positions picked no real token of any prompt, so nothing was ablated")
