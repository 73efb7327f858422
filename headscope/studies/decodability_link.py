"""The graded tasks of the study `decodability`: across many tasks, does decodability go with accuracy?

Each task's prompts are split in two. One half chooses the family's layer and gives the accuracy, and the other gives
the decodability, so that neither the choice of layer nor a prompt's luck can link the two.
"""

import operator
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from scipy import stats

import headscope
from headscope import tasks
from headscope.studies.intervals import mean_and_margin
from headscope.studies.run import Run

GRADED = "graded"


def survey_family(family: str, half: int, shots: int, neighbours: int, run: Run) -> dict[str, Any]:
    """A value for each rule, from `half` prompts each; "by_layer" is the family's overall decodability."""
    rules = tasks.GRADED_RULES[family]
    make = partial(tasks.graded_rule, run.tokenizer, family, shots=shots, seed=run.seed)
    shown = reduce(operator.add, (make(rule, 2 * half) for rule in rules))
    found = tasks.evaluate(run.model, shown, states=True, progress=False)
    assert found.states is not None
    choosing, held_out = (
        headscope.knn_decodability(states.flatten(1, 2), np.repeat(rules, half).tolist(), neighbours=neighbours)
        for states in found.states.unflatten(1, (len(rules), 2, half)).unbind(2)
    )
    layer = int(choosing.overall.argmax())
    mixed = reduce(operator.add, (make(rule, half, mixed=True) for rule in rules))
    return {
        "rules": rules,
        "best_layer": layer,
        "chance": held_out.chance,
        "by_layer": held_out.overall,
        "decodability": torch.stack([held_out.per_label[rule][layer] for rule in rules]),
        "accuracy": found.correct.view(len(rules), 2, half)[:, 0].double().mean(1),
        "mixed_accuracy": tasks.evaluate(run.model, mixed, progress=False).correct.view(-1, half).double().mean(1),
    }


def survey_graded(half: int, shots: int, neighbours: int, run: Run) -> dict[str, Any]:
    families = {}
    for family in run.progress_bar("graded tasks", "family", tasks.GRADED_RULES):
        found = run.stage(f"{GRADED}-{family}", partial(survey_family, family, half, shots, neighbours, run))
        pair = np.array([found["decodability"], found["accuracy"]])
        families[family] = found | {"correlation": correlation(pair, np.ones((pair.shape[1], 1)))}
    return {"families": families}


def correlation(pair: np.ndarray, controls: np.ndarray) -> list[float]:
    """Pearson's r of `pair` [2, n] once `controls` [n, k] are regressed out, and the ends of Fisher's 95% interval.

    The controls must span the constant. All three are NaN if they leave one of the pair with no variance.
    """
    coefficients, _, rank, _ = np.linalg.lstsq(controls, pair.T, rcond=None)
    residuals = pair - (controls @ coefficients).T
    if residuals.std(1).min() < 1e-9:
        return [np.nan] * 3
    r = np.corrcoef(residuals)[0, 1]
    return [r, *_interval(_fisher_z(r), stats.norm.ppf(0.975) / np.sqrt(len(controls) - rank - 2))]


def _fisher_z(r: Any) -> Any:
    return np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))


def _interval(z: float, margin: float) -> list[float]:
    return [np.tanh(z - margin), np.tanh(z + margin)]


def summarise_graded(curves: dict[str, Any]) -> dict[str, float]:
    families = list(curves["families"].values())
    decodability, accuracy, mixed = (
        np.concatenate([family[key] for family in families]) for key in ("decodability", "accuracy", "mixed_accuracy")
    )
    pair = np.stack([decodability, accuracy])
    membership = np.repeat(np.eye(len(families)), [len(family["rules"]) for family in families], axis=0)
    # A family's tasks compete for the same votes, so this interval counts only the families as independent.
    z, margin = mean_and_margin(_fisher_z([family["correlation"][0] for family in families]))
    correlations = {
        "correlation": correlation(pair, np.ones((len(accuracy), 1))),
        "within_correlation": correlation(pair, membership),
        "adjusted_correlation": correlation(pair, np.column_stack([membership, mixed])),
        "family_correlation": [np.tanh(z), *_interval(z, margin)],
    }
    summary = {"decodability": decodability.mean(), "accuracy": accuracy.mean(), "mixed_accuracy": mixed.mean()}
    summary["chance"] = families[0]["chance"]
    for name, values in correlations.items():
        summary |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
    return summary
