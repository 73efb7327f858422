"""Head scores by training step, and recording them without changing the run."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from headscope.batches.types import BatchLike
from headscope.core.arguments import whole_number
from headscope.core.files import PathLike
from headscope.core.heads import Head
from headscope.core.result import Result
from headscope.core.storage import read_result, write_result
from headscope.scores.options import ScoreOptions
from headscope.scores.results import HeadScores
from headscope.scores.scoring import score_heads

if TYPE_CHECKING:
    import pandas

_FILE = re.compile(r"step-(\d+)\.safetensors")


class ScoreHistory(Result):
    """Every head's scores at several steps of training.

    `history["induction"]` is [steps, layers, heads], in the order of `steps`, and `len(history)` counts the steps.

    Args:
        folder: A folder in which each step is saved as it is added. The steps that it holds already are read. By
            default, the history is kept only in memory.

    Example:
        >>> history = headscope.ScoreHistory()
        >>> history.add(0, headscope.score_heads(model, "One, two. One, two."))
        >>> history["induction"].shape
        torch.Size([1, 6, 12])
    """

    _holds = (HeadScores,)

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()
        self._scores: dict[int, HeadScores] = {}
        if self.folder is not None and self.folder.exists():
            if not self.folder.is_dir():
                raise ValueError(f"{self.folder} is a file; a history needs a folder")
            matches = ((_FILE.fullmatch(path.name), path) for path in self.folder.iterdir())
            self._scores = {int(match[1]): read_result(path, [HeadScores]) for match, path in matches if match}

    def _contents(self) -> dict[str, Any]:
        return {"steps": self._scores}

    @classmethod
    def _from_contents(cls, steps: dict[int, HeadScores]) -> ScoreHistory:
        history = cls()
        for step, scores in steps.items():
            history.add(step, scores)
        return history

    @property
    def info(self) -> dict[str, Any]:
        """The `info` of the last step's scores, with the list of all steps under "steps"."""
        return (self.at(self.steps[-1]).info if self._scores else {}) | {"steps": self.steps}

    @property
    def steps(self) -> list[int]:
        """The steps that were scored, in ascending order."""
        return sorted(self._scores)

    @property
    def names(self) -> list[str]:
        """The names of the scores that each step holds."""
        return list(next(iter(self._scores.values()), ()))

    def __len__(self) -> int:
        return len(self._scores)

    def __getitem__(self, name: str) -> Tensor:
        if not self._scores:
            raise ValueError("the history is empty: no step has been scored")
        return torch.stack([self._scores[step][name] for step in self.steps])

    def at(self, step: int) -> HeadScores:
        """Returns the `HeadScores` of one step.

        Args:
            step: One of `steps`.
        """
        if step not in self._scores:
            raise ValueError(f"step {step!r} was not scored; see history.steps")
        return self._scores[step]

    def add(self, step: int, scores: HeadScores, *, overwrite: bool = False) -> None:
        """Adds one step's scores, and saves them if the history has a folder.

        Args:
            step: The training step, from 0.
            scores: What `score_heads` returned. It must have the same scores, shape, `rows` and `exclude_first` as the
                other steps.
            overwrite: Whether to replace the step if the history holds it already, as it may when a run resumes from an
                earlier checkpoint. Otherwise that is an error.
        """
        step = whole_number("step", step, 0)
        if step in self._scores and not overwrite:
            where = f"{self.folder} holds" if self.folder else "the history holds"
            raise ValueError(f"{where} step {step} already; pass overwrite=True if this run resumes that one")
        earlier = next(iter(self._scores.values()), scores)
        if (theirs := _layout(earlier)) != (ours := _layout(scores)):
            raise ValueError(f"the history's steps have {theirs}, and this one has {ours}; start another history")
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            # A run resumes from this folder after a crash, and one incomplete file would keep it from opening.
            write_result(scores, self.folder / f"step-{step:08d}.safetensors", scores._derived(), flush_new=True)
        self._scores[step] = scores

    def to_frame(self) -> pandas.DataFrame:
        """Returns a pandas table with one row for each (step, layer, head), and one column for each score."""
        import pandas

        frames = {step: self._scores[step].to_frame() for step in self.steps}
        return pandas.concat(frames, names=["step", *Head._fields]) if frames else pandas.DataFrame()

    def __repr__(self) -> str:
        if not self._scores:
            return "An empty ScoreHistory"
        first, last = self.steps[0], self.steps[-1]
        return f"Head scores at {len(self)} steps from {first:,} to {last:,}. At the last, {self.at(last)!r}"


def _layout(scores: HeadScores) -> dict[str, Any]:
    """What the steps of one history must agree in."""
    settings = {name: scores.info[name] for name in ("rows", "exclude_first")}
    return {"scores": list(scores), "shape": [list(values.shape) for values in scores.values()][:1], **settings}


@contextmanager
def keeping_random_state(model: nn.Module, batch: Any) -> Iterator[None]:
    """Even starting on a DataLoader draws a number, and a dataset may use Python's or NumPy's generator."""
    devices = {weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")}
    sampler = getattr(getattr(batch, "batch_sampler", None), "sampler", getattr(batch, "sampler", None))
    with ExitStack() as stack:
        for holder in (batch, sampler):
            if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices, device_type=next(iter(devices), torch.device("cpu")).type))
        yield


def log_head_scores(
    model: nn.Module,
    step: int,
    history: ScoreHistory | None = None,
    batch: BatchLike | None = None,
    *,
    overwrite: bool = False,
    **options: Unpack[ScoreOptions],
) -> dict[str, float]:
    """Scores the heads of a model during your own training loop.

    The run goes on as if this had not been called: the weights, the gradients, train mode and the random state stay as
    they are.

    Args:
        model: The model that is being trained.
        step: The training step, from 0.
        history: A `ScoreHistory` that gets every head's scores under this step. By default, they are not kept.
        batch: The input to score: token ids [B, T] or [T], one or more strings or chats, images, sounds, a mapping such
            as a tokenizer returns, or an iterable of these. By default, `repeated_tokens(model)`, which is the same at
            every step.
        overwrite: Whether to replace the step if the history holds it already, as it may when a run resumes from an
            earlier checkpoint. Otherwise that is an error.
        **options: Keyword arguments for `score_heads`, such as `scores` (which to compute), `layers`, `exclude_first`
            and `tokenizer`.

    Returns:
        Each score's largest value over all heads, for a logger, as in `{"heads/induction": 0.93, ...}`.

    Example:
        >>> history = headscope.ScoreHistory()
        >>> list(headscope.log_head_scores(model, 0, history, "One, two. One, two.", scores=["induction"]))
        ['heads/induction']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model that is being trained, not a {type(model).__name__}")
    if not isinstance(history, ScoreHistory | None):
        raise TypeError(f"history must be a headscope.ScoreHistory, not a {type(history).__name__}")
    options.setdefault("progress", False)
    with keeping_random_state(model, batch):
        scores = score_heads(model, batch, **options)
    if history is not None:
        history.add(step, scores, overwrite=overwrite)
    return largest_values(scores)


def largest_values(scores: HeadScores) -> dict[str, float]:
    defined = {name: values[~values.isnan()] for name, values in scores.items()}
    return {f"heads/{name}": values.max().item() for name, values in defined.items() if len(values)}


def repeatable(batch: Any) -> Any:
    """The batch in a form that can be read again."""
    return list(batch) if isinstance(batch, Iterator) and not hasattr(batch, "readline") else batch
