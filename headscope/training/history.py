"""Head scores by training step, and recording them without changing the run."""

import os
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from headscope.core.arguments import whole_number
from headscope.core.heads import Head
from headscope.core.result import Result
from headscope.core.storage import read_result
from headscope.scores.results import HeadScores
from headscope.scores.scoring import score_heads

if TYPE_CHECKING:
    import pandas

_FILE = re.compile(r"step-(\d+)\.safetensors")


class ScoreHistory(Result):
    """`history["induction"]` is [steps, layers, heads], in the order of `steps`; `at(step)` is one `HeadScores`.

    With a folder, each step is saved there as it is added, and the steps that the folder holds already are read.
    """

    _holds = (HeadScores,)

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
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
    def _from_contents(cls, steps: dict[int, HeadScores]) -> "ScoreHistory":
        history = cls()
        for step, scores in steps.items():
            history.add(step, scores)
        return history

    @property
    def info(self) -> dict[str, Any]:
        """That of the last step, and the "steps"."""
        return (self.at(self.steps[-1]).info if self._scores else {}) | {"steps": self.steps}

    @property
    def steps(self) -> list[int]:
        return sorted(self._scores)

    @property
    def names(self) -> list[str]:
        return list(next(iter(self._scores.values()), ()))

    def __len__(self) -> int:
        return len(self._scores)

    def __getitem__(self, name: str) -> Tensor:
        if not self._scores:
            raise ValueError("the history is empty: no step has been scored")
        return torch.stack([self._scores[step][name] for step in self.steps])

    def at(self, step: int) -> HeadScores:
        if step not in self._scores:
            raise ValueError(f"step {step!r} was not scored; see history.steps")
        return self._scores[step]

    def add(self, step: int, scores: HeadScores, *, overwrite: bool = False) -> None:
        step = whole_number("step", step, 0)
        if step in self._scores and not overwrite:
            where = f"{self.folder} holds" if self.folder else "the history holds"
            raise ValueError(f"{where} step {step} already; pass overwrite=True if this run resumes that one")
        earlier = next(iter(self._scores.values()), scores)
        if (theirs := _layout(earlier)) != (ours := _layout(scores)):
            raise ValueError(f"the history's steps have {theirs}, and this one has {ours}; start another history")
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            scores.save(self.folder / f"step-{step:08d}.safetensors")
        self._scores[step] = scores

    def to_frame(self) -> "pandas.DataFrame":
        """One row per (step, layer, head), and one column per score."""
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
    batch: Any = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, float]:
    """Scores the model as it is now, and returns each score's largest value as {"heads/induction": 0.93, ...}.

    The run goes on as if this had not been called: weights, gradients, train mode and random state stay as they are.

    Args:
        history: gets every head's scores under this step.
        batch, options: as for `score_heads`. The default probe is the same at every call.
        overwrite: replace this step if the history has it, as it may when a run resumes from an earlier checkpoint.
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
