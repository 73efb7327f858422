"""Head scores of saved checkpoints, or of a hub model's revisions."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from headscope.batches.probes import repeated_tokens
from headscope.core.arguments import whole_number
from headscope.core.progress import progress_bar
from headscope.models.loading import load_config, load_model
from headscope.scores.scoring import score_heads
from headscope.training.history import ScoreHistory, repeatable

Source = str | os.PathLike[str]

_MENTIONS_STEP = re.compile(r"(?:step|checkpoint|ckpt|iter)s?[-_=]?(?=\d)", re.IGNORECASE)
_STEP = re.compile(rf"{_MENTIONS_STEP.pattern}(\d+)(?![\da-z]|\.\d|[_,]\d{{3}}(?!\d))", re.IGNORECASE)


def score_checkpoints(
    checkpoints: Source | Iterable[Source],
    batch: Any = None,
    *,
    revisions: Iterable[str] | None = None,
    steps: Iterable[int] | None = None,
    folder: Source | None = None,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    progress: bool = True,
    **options: Any,
) -> ScoreHistory:
    """Scores one checkpoint after another on the same batch. Only one is in memory at a time.

    Args:
        checkpoints: model folders or hub names; a Trainer's output folder; or one hub name, with `revisions`.
        steps: by default read from names such as "checkpoint-500" and "step1000", or else 0, 1, 2 and so on.
        folder: also save each step here. It must hold no steps yet.
        batch, options: as for `score_heads`.
    """
    sources = _sources(checkpoints, revisions)
    numbers = _steps(_step_names(sources), steps)
    history = ScoreHistory(folder)
    if len(history):
        raise ValueError(
            f"{history.folder} holds scores already; read them with ScoreHistory, or choose another folder"
        )
    for name, revision in sources:  # a mistyped name is refused before the work starts
        load_config(name, revision)
    batch = repeatable(batch)
    pairs = list(zip(numbers, sources, strict=True))
    for step, (name, revision) in progress_bar("scoring checkpoints", "checkpoint", steps=pairs, show=progress):
        model = load_model(name, revision=revision, device=device, dtype=dtype)
        if batch is None:  # made once, since only some checkpoints may hold the tokenizer
            batch = repeated_tokens(model, tokenizer=options.get("tokenizer"))
        history.add(step, score_heads(model, batch, progress=False, **options))
        del model
    return history


def _sources(checkpoints: Any, revisions: Any) -> list[tuple[Source, str | None]]:
    single = isinstance(checkpoints, str | os.PathLike)
    if revisions is not None:
        if not single or isinstance(revisions, str):
            raise TypeError("revisions must be a list of names, such as ['step1000'], and go with one hub name")
        if Path(checkpoints).is_dir():
            raise ValueError(f"{os.fspath(checkpoints)} is a folder, and only hub models have revisions")
        found = [(checkpoints, revision) for revision in revisions]
    elif single:
        inside = sorted(path for path in Path(checkpoints).expanduser().glob("*") if _MENTIONS_STEP.search(path.name))
        found = [(path, None) for path in inside if (path / "config.json").is_file()]
        if not found and any((path / "adapter_config.json").is_file() for path in inside):
            raise ValueError(f"{checkpoints} holds adapters; load each onto its base model and call log_head_scores")
    else:
        found = [(name, None) for name in checkpoints]
    if not found:
        raise ValueError(
            f"found no checkpoints in {checkpoints!r}; pass a list of model folders, a folder that holds some such as "
            "checkpoint-500, or a hub name with revisions="
        )
    if not all(isinstance(name, str | os.PathLike) and isinstance(revision, str | None) for name, revision in found):
        raise TypeError("checkpoints and revisions must be names; for a loaded model, use headscope.log_head_scores")
    return found


def _step_names(sources: list[tuple[Source, str | None]]) -> list[str]:
    """A model may stand one folder below its step, as in checkpoint-500/hf."""
    names = [revision or Path(name).name for name, revision in sources]
    parents = [Path(name).parent.name for name, _ in sources]
    return parents if len(set(parents)) == len(parents) and not any(map(_MENTIONS_STEP.search, names)) else names


def _steps(names: list[str], given: Iterable[int] | None) -> list[int]:
    if given is not None:
        steps = [whole_number("a step", step, 0) for step in given]
    elif any(map(_MENTIONS_STEP.search, names)):
        steps = [_step_in(name) for name in names]
    else:
        steps = list(range(len(names)))
    if not len(names) == len(steps) == len(set(steps)):
        raise ValueError(f"the {len(names)} checkpoints need as many different steps, not {steps}; pass steps=")
    return steps


def _step_in(name: str) -> int:
    numbers = set(map(int, _STEP.findall(name)))
    if len(numbers) != 1:
        raise ValueError(f"cannot tell the step of {name!r} from its name; pass steps=")
    return numbers.pop()
