"""`headscope.block_attention`: chosen heads and queries do not see chosen keys."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from headscope.batches.layout import Layout
from headscope.batches.positions import TokenChooser, follows_rows, read_positions, refuse_pair
from headscope.batches.types import TokenChoice
from headscope.core.devices import public_block
from headscope.core.types import HeadChoice, TokenizerLike
from headscope.engine.ablating import describe_positions, describe_units, layers_of, units_in
from headscope.engine.blocking import Blocking
from headscope.engine.calls import Call, EagerCall
from headscope.engine.edits import blocking_edit
from headscope.engine.in_force import editing
from headscope.engine.runner import Runner
from headscope.engine.sites import Site
from headscope.engine.trials import distance, failure_as_reason, final_state
from headscope.models.anatomy import anatomy_of
from headscope.models.tokens import Vocabulary


@public_block
def block_attention(
    model: nn.Module,
    heads: HeadChoice,
    *,
    keys: TokenChoice,
    queries: TokenChoice | None = None,
    stack: str | None = None,
    tokenizer: TokenizerLike | None = None,
) -> Iterator[None]:
    """Stops some heads from attending to some tokens inside a `with` block (attention knockout).

    The blocked logits are -inf, so the other keys share the weight. A query that is left with no key gives a zero
    output. The block holds in this thread, both for your own forward, backward and `generate` and for headscope's
    calls. Blocks nest, and the model is restored after an exception too.

    Args:
        model: A loaded model that uses eager or SDPA attention.
        heads: The heads to block: a list such as `[(5, 1), "6.9"]`, or a boolean mask [layers, heads] or
            [B, layers, heads] in which True means blocked.
        keys: The tokens to hide. Pass an index, a list of indices or a slice, which count each row's tokens without
            padding; integers [B, 1], one index for each row; a boolean mask [B, T]; or text, as a string, a `Passage`
            or a list with one for each row. Negative indices count from the prompt's end. Other indices, and a slice
            with no stop, also reach generated tokens.
        queries: The tokens that cannot see them, in any form that `keys` takes. By default all tokens, generated ones
            included.
        stack: Which attention to use in a model that has several stacks: "encoder" (the default), "decoder" or "cross"
            in an encoder-decoder; "text" (the default) or a tower such as "vision" in a model with towers.
        tokenizer: The tokenizer for text, or its hub name or folder. By default, the one saved with the model.

    Example:
        >>> with headscope.block_attention(model, ["3.1", "3.10"], keys="Paris", queries=-1):
        ...     logits = model(**tokenizer("Ada lives in Paris. Ada lives in", return_tensors="pt")).logits
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"block_attention takes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    if keys is None:
        raise ValueError("keys must name the tokens to hide; to hide them all, use headscope.ablate")
    refuse_pair("keys", keys)
    refuse_pair("queries", queries)
    runner = Runner(anatomy_of(model, stack))
    mask, vocabulary = Site(runner).mask(heads), Vocabulary(runner.anatomy, tokenizer)
    chosen = {name: read_positions(name, given, vocabulary) for name, given in (("keys", keys), ("queries", queries))}
    reason, sinks = runner.remember("blocking", partial(_try_blocking, runner))
    if reason:
        raise ValueError(f"cannot block the attention of {runner.anatomy.name}: {reason}")
    tokens = {name: TokenChooser(name, given) for name, given in chosen.items()}

    def rows(layer: int, layout: Layout) -> Tensor:
        return units_in(mask, layer, layout)[..., : runner.heads[layer]] & tokens["queries"](layout)[..., None]

    modules = {layer: runner.attention_modules[layer] for layer in layers_of(mask)}
    places = ", ".join(describe_positions(name, given) for name, given in chosen.items() if given is not None)
    edit = blocking_edit(
        Blocking(runner.anatomy, modules, runner.heads, rows, tokens["keys"], sinks),
        by_row=len(mask) > 1 or any(map(follows_rows, chosen.values())),
        description=f"blocking of {describe_units(mask)} ({'by row, ' if len(mask) > 1 else ''}{places})",
    )
    with editing(edit):
        yield
    for name in ("queries", "keys"):
        if tokens[name].missed:
            raise ValueError(f"{name} picked no real token of any pass, so nothing was blocked")


def _try_blocking(runner: Runner) -> tuple[str | None, set[int]]:
    """Why blocking fails in the model's own attention, if it does; and the layers that have sinks."""
    (trial, feed), modules, sinks = runner.on_trial(), runner.attention_modules, set[int]()

    def note_sink(layer: int, call: Call) -> None:
        if call.logits.shape[3] > call.keys if isinstance(call, EagerCall) else call.logits.sinks is not None:
            sinks.add(layer)

    def rows(layer: int, layout: Layout) -> Tensor:
        return (layout.positions[..., None] + torch.arange(trial.heads[layer])) % 3 != 1

    edit = blocking_edit(
        Blocking(trial.anatomy, modules, runner.heads, rows, lambda keys: keys.positions % 2 == 0, sinks)
    )
    with failure_as_reason() as failure:
        ours = final_state(trial.survey.rig(trial.finding), feed, note_sink, [edit])
        own = final_state(trial.survey.own_rig(trial.finding), feed, None, [edit])
        if (error := distance(own, ours)) > trial.tolerance:
            return f"with keys blocked, its own attention is off the right result by {error:.2g}", sinks
    return next(iter(failure), None), sinks
