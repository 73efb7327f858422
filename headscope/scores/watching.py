"""`headscope.watch`: scores of whatever the user runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from headscope.batches.types import Spans, Targets, TokenChoice
from headscope.core.devices import cpu_by_default, public_block
from headscope.core.layers import Layers, check_layers
from headscope.core.types import TokenizerLike
from headscope.engine.attended import Attended, Backlog
from headscope.engine.calls import Call, EagerCall
from headscope.engine.catching import uncaught
from headscope.engine.in_force import Block, FollowingBlock, blocks_in_force, following
from headscope.engine.listening import Expected, Listener
from headscope.engine.runner import Runner
from headscope.engine.steps import calling_frames
from headscope.engine.transcripts import Transcript, Transcripts, Turn
from headscope.engine.trials import final_state
from headscope.models.anatomy import anatomy_of
from headscope.models.tokens import Vocabulary
from headscope.models.walking import modules_of
from headscope.scores.ledger import Ledger, Wanted
from headscope.scores.results import HeadScores
from headscope.scores.rounds import Round
from headscope.scores.scoring import check_options

# A call with this many new tokens in a row is measured as it runs. Shorter ones wait, until they reach either limit.
_AT_ONCE = 32
_MOST_STEPS, _MOST_BYTES = 512, 2**27


@public_block
def watch(
    model: nn.Module,
    *,
    generated: bool = False,
    tokenizer: TokenizerLike | None = None,
    scores: str | Iterable[str] | None = None,
    layers: Layers = None,
    rows: str = "counted",
    exclude_first: bool = False,
    query_mask: TokenChoice | None = None,
    targets: Targets | None = None,
    spans: Spans | None = None,
    per_token: bool = False,
    examples: int = 0,
    stack: str | None = None,
    backend: str | None = None,
) -> Iterator[Watched]:
    """Scores the heads on whatever you run in the block: a forward pass, a training step, `generate` or a pipeline.

    The model's output does not change by a bit. Each token that the model runs in this thread counts once as a query,
    and padding does not. The block's value has the result, as `.scores`.

    Args:
        model: a loaded model.
        generated: if True, only generated tokens count as queries, and the default scores include "lookback".
        tokenizer: the tokenizer for tokens chosen by text, and for examples. By default, the one saved with the model.
        scores: the names of the scores to compute. By default, all of `headscope.SCORES`. Beside those of
            `score_heads` there is "lookback": at each generated token, c / (c + n), where c is the mean weight on a
            token of the prompt and n is the mean weight on a generated token.
        layers: the layers to score, as a number, a slice or a list. By default, all. The others' scores are NaN.
        rows: "counted" averages each score over the queries for which it is defined. "all" averages over all real
            queries, and one that has no key to score counts as 0.
        exclude_first: if True, measure the softmax taken without the first key.
        query_mask: the queries that count. By default, all. Give a boolean mask [B, T] or [T]; an index, indices or a
            slice among each row's real tokens; or text of the prompt, as a string or a `Passage`, or one for each row.
        targets: your own scores, by name, each the weight on one key. Give the key as columns of the batch ([B, T], [T]
            or one number), as a `headscope.Offset` from the query, or as the text of one token of the prompt.
        spans: your own scores, by name, each the total weight on several keys. Give the keys as (start, stop) columns
            of the batch, as a boolean mask [B, T] or [T], or as text of the prompt.
        per_token: if True, also keep each query's values, as [layers, heads, B, T]. The rows of several batches are
            stacked.
        examples: how many of its highest-scoring queries to keep for each head and score, up to 1,000. They have their
            text and their strongest key, but no promoted tokens.
        stack: for an encoder-decoder, "encoder" (the default), "decoder" or "cross". For a model with towers, "text"
            (the default) or a tower such as "vision".
        backend: the kernel that computes the scores: "cpu", "triton" or "reference". By default, that of the device.

    Returns:
        A context manager. Its value has `.scores`, the `HeadScores` so far, and `.ids`.

    Example:
        >>> inputs = tokenizer("The code is 4711. What is the code?", return_tensors="pt")
        >>> with headscope.watch(model, generated=True, spans={"source": "The code is 4711."}) as seen:
        ...     output = model.generate(**inputs, max_new_tokens=4)
        >>> readers = seen.scores.top("source")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"watch takes a loaded model, not a {type(model).__name__}; see headscope.load_model")
    check_options(rows, examples)
    runner = Runner(anatomy_of(model, stack))
    chosen = sorted(set(check_layers(layers, runner.anatomy.layers)))
    wanted = Wanted(generated, scores, chosen, rows, exclude_first, query_mask, targets, spans, per_token, examples)
    with _bookkeeping():
        block = _Watch(runner, Ledger(wanted, runner, Vocabulary(runner.anatomy, tokenizer), backend))
    try:
        with following(block, runner.anatomy), block.listener.listening(block):
            yield Watched(block)
    finally:
        block.close()


class Watched:
    """The value of a `watch` block. It can be read inside the block, and after it."""

    def __init__(self, block: _Watch) -> None:
        self._block = block

    @property
    def scores(self) -> HeadScores:
        """The scores over every query that the model has run so far."""
        return self._block.scores()

    @property
    def ids(self) -> Tensor:
        """The token ids [B, T], with -1 for padding. They are kept only with `per_token` or `examples`, in whose layout
        they are."""
        return self._block.settled().ids()

    def __repr__(self) -> str:
        return "Watched(read the result as .scores)"


@contextmanager
def _bookkeeping() -> Iterator[None]:
    """Ours is the same under any of the user's modes."""
    with torch.inference_mode(False), torch.no_grad(), uncaught():
        yield


class _Watch(FollowingBlock):
    def __init__(self, runner: Runner, ledger: Ledger) -> None:
        super().__init__()
        self._ledger, self._transcripts = ledger, Transcripts(runner.anatomy)
        self._modules = modules_of(runner.anatomy.wrapper)
        self._causal, has_eager_sink = runner.remember("watching", lambda: _kind_of_attention(runner))
        self.listener = Listener(runner, [n for n in ledger.wanted.layers if n in runner.heads], self._causal)
        if has_eager_sink or not runner.heads.keys() & ledger.wanted.layers:
            reason = "it has sinks off the fused route" if has_eager_sink else "the layers asked for have no attention"
            raise self.listener.refusal(f"{reason}; use headscope.score_heads")
        self._turn: Turn | None = None
        self._round: Round | None = None  # of that turn, if it is measured as it runs
        self._edits: list[Block] = []
        # The steps that wait: their first column, and the transcript at the last of them.
        self._backlogs: dict[int, Backlog] = {}
        self._waiting: tuple[int, Transcript] | None = None
        self._steps = self._bytes = 0
        self._scores: HeadScores | None = None

    @cpu_by_default
    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _in_backward():
            return
        failed, self._turn, self._round, self.listener.expected = self._turn, None, None, None
        turn = self._transcripts.begin(module, args, kwargs)
        transcript, edits = turn.transcript, [block for block in blocks_in_force(self._modules) if block.note]
        # A quantised cache changes the keys that it holds.
        waits = turn.continues and transcript.width - transcript.first < _AT_ONCE and not _is_quantised(turn.cache)
        joins = self._waiting and self._waiting[1].first_row == transcript.first_row and edits == self._edits
        if failed or not (waits and joins) or self._steps >= _MOST_STEPS or self._bytes >= _MOST_BYTES:
            self._flush()
        self._ledger.keys.check_width(transcript.width)
        if not turn.continues:
            self._ledger.close_all_but(self._transcripts.may_continue())
        if not waits:
            with _bookkeeping():
                self._round = self._ledger.round(transcript, transcript.first, self._causal)
        self._turn, self._edits = turn, edits
        if self._round is None or self._round.parts:
            (rows, count), cached = turn.step.shape, turn.step.cached
            columns = transcript.width if transcript.source is None else transcript.source.shape[1]
            receive = self._keep if waits else self._measure
            self.listener.expected = Expected(rows, cached, count, columns, transcript.first - cached, receive)

    def _keep(self, layer: int, attended: Attended) -> None:
        assert self._turn is not None
        self._bytes += attended.q.nbytes + (0 if attended.bias is None else attended.bias.nbytes)
        backlog = self._backlogs.get(layer) or self._backlogs.setdefault(layer, Backlog())
        backlog.add(attended, overwritten=self._turn.overwrites)

    @cpu_by_default
    def _measure(self, layer: int, attended: Attended) -> None:
        assert self._round is not None
        with _bookkeeping():
            self._round.measure(layer, attended)

    @cpu_by_default
    def end(self, arguments: list[Any], output: Any) -> None:
        (turn, now), expected, self.listener.expected = (self._turn, self._round), self.listener.expected, None
        if turn is None or output is None or _in_backward():  # a call that failed leaves its turn behind
            return
        if expected:
            self.listener.check_heard(expected)
        if now:
            self._add(now, turn.transcript)
        else:
            self._waiting = (self._waiting or [turn.transcript.first])[0], turn.transcript
            self._steps += 1
        self._transcripts.end(turn, output)
        self._ledger.notes |= dict.fromkeys(block.note for block in self._edits)
        self._turn = self._round = self._scores = None

    def _add(self, finished: Round, transcript: Transcript) -> None:
        with _bookkeeping():
            finished.finish()
            if not finished.masks_understood:
                raise self.listener.refusal(
                    "its mask does not give each query one run of the tokens of its own sequence. If the rows are "
                    "packed, pass use_cache=False, without which the model does not keep them apart"
                )
            self._ledger.add(finished, transcript)

    def _flush(self) -> None:
        waiting, backlogs, steps = self._waiting, self._backlogs, self._steps
        self._waiting, self._backlogs, self._steps, self._bytes = None, {}, 0, 0
        if waiting:
            with _bookkeeping():
                late = self._ledger.round(waiting[1], waiting[0], self._causal)
                for layer in list(backlogs):
                    late.measure(layer, backlogs.pop(layer).joined(steps))
            self._add(late, waiting[1])

    @cpu_by_default
    def settled(self) -> Ledger:
        if self._turn and any(calling_frames("torch.nn.modules.module")):
            raise ValueError("the scores of watch cannot be read in the middle of a call of the model")
        self._flush()
        return self._ledger

    @cpu_by_default
    def scores(self) -> HeadScores:
        if self._scores is None:
            with _bookkeeping():
                self._scores = self.settled().scores()
        return self._scores

    def close(self) -> None:
        self._turn = self._round = self.listener.expected = None
        self.settled()


def _in_backward() -> bool:
    """Checkpointing may run a whole call again."""
    return torch._C._current_autograd_node() is not None


def _is_quantised(cache: Any) -> bool:
    return "Quantized" in type(cache).__name__


def _kind_of_attention(runner: Runner) -> tuple[bool, bool]:
    """Whether it is causal; and whether it has a sink that only its softmax shows."""
    (trial, feed), first, calls = runner.on_trial(), min(runner.heads), dict[int, Call]()
    final_state(trial.survey.rig(trial.finding), feed, calls.__setitem__)
    return bool(calls[first].causal), any(
        isinstance(call, EagerCall) and call.logits.shape[3] > call.keys for call in calls.values()
    )
