"""Head scores during a run of transformers' Trainer."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from headscope.core.arguments import whole_number
from headscope.training.history import ScoreHistory, largest_values, log_head_scores, repeatable

logger = logging.getLogger(__name__)


class HeadScoreCallback(TrainerCallback):
    """Scores the heads before training, every `every` steps and at the end, into `history`. The run is unchanged.

    Each score's largest value also goes to the trainer's `state.log_history`, as "heads/NAME".

    Args:
        folder: also save each step here. One that holds another run's steps is refused.
        report: called with those values and the step, as `wandb.log` takes them.
        batch, options: as for `score_heads`.
    """

    def __init__(
        self,
        every: int = 100,
        batch: Any = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        report: Callable[[dict[str, float], int], Any] | None = None,
        **options: Any,
    ) -> None:
        self.every, self.history = whole_number("every", every), ScoreHistory(folder)
        self._batch, self._report, self._options = repeatable(batch), report, options
        self._scored: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if len(self.history) and not (state.global_step and self._continues_history(state, context)):
            where = self.history.folder or "this callback"
            raise ValueError(f"{where} holds the head scores of another run; resume that run, or use a new one")
        if state.global_step not in self.history.steps:
            self._score(state, context)  # bad options fail here at the latest, before any training

    def on_step_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if state.global_step % self.every == 0 or control.should_training_stop:
            self._score_or_warn(state, context)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        # Early stopping decides after the step has ended. By on_train_end, the best checkpoint may have been loaded.
        if control.should_training_stop and self._scored != state.global_step:
            self._score_or_warn(state, context)

    def _continues_history(self, state: Any, context: dict[str, Any]) -> bool:
        """Whether the resumed run logged what the history holds, or holds the weights of one of its steps."""
        now = log_head_scores(context["model"], state.global_step, None, self._batch, **self._options)
        logged = {entry["step"]: entry for entry in state.log_history if now.keys() <= entry.keys()}
        logged.setdefault(state.global_step, now)
        matches = [
            math.isclose(value, logged[step].get(name, math.nan), rel_tol=1e-3)
            for step in logged.keys() & self.history.steps
            for name, value in largest_values(self.history.at(step)).items()
        ]
        return bool(matches) and all(matches)

    def _score_or_warn(self, state: Any, context: dict[str, Any]) -> None:
        try:
            self._score(state, context)
        except (ValueError, OSError) as error:  # an overflow or a full disk must not end the training
            logger.warning("no head scores at step %d: %s", state.global_step, error)

    def _score(self, state: Any, context: dict[str, Any]) -> None:
        """Every process runs the pass, since a sharded model needs them all, and the first one keeps the result."""
        step = self._scored = state.global_step
        history = self.history if state.is_world_process_zero else None
        largest = log_head_scores(context["model"], step, history, self._batch, overwrite=True, **self._options)
        if state.is_world_process_zero:
            state.log_history.append({**largest, "step": step})
            if self._report is not None:
                self._report(largest, step)
