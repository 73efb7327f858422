"""What `removal`, `shuffle` and `bridge` share: the paper's copying task, its head scores and its choice of heads."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import headscope
from headscope import tasks
from headscope.studies.run import Run
from headscope.studies.settings import setting

MEASURES = {"accuracy": "copying accuracy", "probability": "probability of the right token"}
_TASK_SEED, _PROBE_SEED = 42, 2024  # the paper's, to which the run's seed is added


@dataclass(frozen=True)
class ProbeSettings:
    probe_sequences: int = setting(50, "twice-repeated sequences on which the heads are scored")
    pattern: int = setting(25, "random ids in each repeat", low=5)


@dataclass(frozen=True)
class CircuitSettings(ProbeSettings):
    sequences: int = setting(100, "sequences in the copying task")
    heads: int = setting(10, "induction heads, and previous-token heads, to select", low=2)
    candidates: int = setting(25, "top-scoring heads of each kind among which to select", low=2)
    threshold: float = setting(1.5, "the diagonal score that a selected pair must reach")
    rope_distance: int = setting(24, "with RoPE, the distance from key to query at which QK is read", low=0)


@dataclass(frozen=True)
class Circuit:
    scores: headscope.HeadValues
    weights: headscope.HeadWeights
    previous_token: list[headscope.Head]
    induction: list[headscope.Head]
    matched: bool  # False if too few pairs reach the threshold, so that the best of the rest were taken

    def describe(self) -> dict[str, Any]:
        heads = {kind: list(map(str, getattr(self, kind))) for kind in ("induction", "previous_token")}
        return {"heads": heads, "head_scores": dict(self.scores)}

    def summary(self) -> dict[str, float]:
        best = {f"best_{kind}_score": values.nan_to_num().max().item() for kind, values in self.scores.items()}
        return best | {"circuit_found": int(self.matched)}


def _vocabulary(run: Run) -> Any:
    return run.model.get_input_embeddings().num_embeddings if run.tokenizer is None else run.tokenizer


def copying_task(run: Run, settings: ProbeSettings, count: int) -> tasks.Task:
    return tasks.copying(_vocabulary(run), count, length=settings.pattern, seed=(_TASK_SEED + run.seed) % 2**32)


def deal(task: tasks.Task, seeds: int, split: bool) -> list[tasks.Task]:
    """What each seed is tested on. Split, the seeds together cost one evaluation, and still cover every example."""
    cuts = [len(task) * index // seeds for index in range(seeds + 1)]
    return [task[start:stop] if split else task for start, stop in pairwise(cuts)]


def performance(run: Run, task: tasks.Task) -> dict[str, float]:
    found = tasks.evaluate(run.model, task, progress=False)
    return {name: getattr(found, name) for name in MEASURES}


def head_scores(run: Run, settings: ProbeSettings) -> headscope.HeadValues:
    """Induction and previous-token scores, taken without the first key."""

    def score() -> dict[str, Tensor]:
        seed = (_PROBE_SEED + run.seed) % 2**32
        probe = tasks.copying_probe(_vocabulary(run), settings.probe_sequences, length=settings.pattern, seed=seed)
        # The paper's target stands at a fixed distance. That of "induction" moves where an id was drawn twice.
        columns = torch.arange(probe["input_ids"].shape[1])
        keys = (columns + 1 - settings.pattern).where(columns >= len(columns) - settings.pattern, -1)
        targets = {"copy": keys[None]}  # [1, T], since [T] is ambiguous in a probe with as many rows as columns
        found = headscope.score_heads(
            run.model, probe, scores="previous_token", targets=targets, exclude_first=True, progress=run.progress
        )
        return {"induction": found["copy"], "previous_token": found["previous_token"]}

    return headscope.HeadValues({kind: torch.tensor(rows) for kind, rows in run.stage("scores", score).items()}, {})


def ranked(scores: headscope.HeadValues, kind: str) -> list[headscope.Head]:
    """All the heads, best first."""
    return scores.top(kind, scores[kind].numel())


def find_circuit(run: Run, settings: CircuitSettings) -> Circuit:
    weights = headscope.head_weights(run.model, rope_distance=settings.rope_distance, device=run.device)
    scores = head_scores(run, settings)
    if (total := len(ranked(scores, "induction"))) < 4:  # some layers may have no attention
        raise ValueError(f"the model has {total} heads, and this study needs at least 4")
    count = min(settings.heads, total // 2)  # as many again must be left outside
    writers, readers = (scores.top(kind, max(settings.candidates, count)) for kind in ("previous_token", "induction"))
    selected = headscope.select_heads(weights, writers, readers, count, threshold=settings.threshold)
    matched = min(map(len, selected)) >= 2
    if not matched:
        selected = headscope.select_heads(weights, writers, readers, count, threshold=-torch.inf)
    return Circuit(scores, weights, *selected, matched)
