"""`headscope.ablate`: ablation during the user's own forward, backward and generate."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from headscope.batches.positions import is_mask
from headscope.core.devices import public_block
from headscope.engine.ablating import Ablation, Ablator, head_mask
from headscope.engine.in_force import editing
from headscope.engine.runner import Runner
from headscope.models.anatomy import anatomy_of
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

    It holds in this thread, for your own calls of the model and for headscope's. Blocks nest. The weights are never
    touched, and the model is restored after an exception too.

    Args:
        heads: a list of heads, or a boolean mask [layers, heads] or [B, layers, heads] in which True means ablated.
        mode: "zero"; "mean", each head's mean output over the real tokens of `reference`; or "resample", its output
            at the same token of `reference`, a corrupted batch of the same lengths (activation patching).
        positions: ablate only here: an index, indices or a slice among each prompt's real tokens, or a mask [B, T].
            Negative numbers count from the prompt's end; others, and a slice with no stop, reach generated tokens too.
        stack: for an encoder-decoder: "encoder" (the default), "decoder" or "cross".
        tokenizer: for a reference given as text, if none is saved with the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"ablate changes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    runner = Runner(anatomy_of(model, stack))
    ablation = Ablation(heads, mode, reference, positions)
    ablator = Ablator(head_mask(heads, runner), ablation, runner, Vocabulary(runner.anatomy, tokenizer), None)
    with editing(ablator.edit(ablator.replacement.for_any_caller())):
        yield
    if ablator.picked == {False} and not is_mask(positions):
        raise ValueError("positions picked no real token of any prompt, so nothing was ablated")
