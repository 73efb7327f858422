"""The study `removal`: tasks that need the context suffer when the top induction heads go, more than for others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from matplotlib.figure import Figure

import headscope
from headscope import tasks
from headscope.studies.copy_circuit import MEASURES, ProbeSettings, copying_task, deal, head_scores, performance, ranked
from headscope.studies.figures import COLOURS, GREY, label, panels, plot_band
from headscope.studies.intervals import interval
from headscope.studies.legend import legend_below
from headscope.studies.run import Run
from headscope.studies.settings import require_at_most, setting

TaskName = Literal["copying", "fuzzy_copying", "ioi", "ioi_symbols", "icl", "icl_permuted", "icl_symbols", "gsm8k"]
TASKS = get_args(TaskName)


@dataclass(frozen=True)
class Settings(ProbeSettings):
    tasks: tuple[TaskName, ...] = setting(TASKS, "the tasks to evaluate")
    counts: tuple[int, ...] = setting((10, 20, 50), "numbers of heads to remove, at most all")
    prompts: int = setting(100, "prompts in each task")
    seeds: int = setting(5, "random orders of the heads")
    split: bool = setting(True, "deal the prompts out among the seeds, rather than give every seed all of them")
    icl_shots: int = setting(20, "demonstrations in classification", low=0)
    icl_queries: int = setting(10, "classification prompts that share their demonstrations")
    gsm8k_file: Path | None = setting(None, "JSONL with questions and answers; by default problems are generated")
    gsm8k_prompts: int = setting(20, "problems to solve")
    gsm8k_shots: int = setting(4, "worked problems before each", low=0)
    gsm8k_curve: bool = setting(False, "solve the problems at every count, and not only at the largest")

    def __post_init__(self) -> None:
        if self.split:
            for name in {"gsm8k_prompts" if task == "gsm8k" else "prompts" for task in self.tasks}:
                require_at_most(self, "seeds", getattr(self, name), f"with split, each needs one of the {name}")


PRESETS = {
    "paper": {"counts": (10, 20, 30, 40, 50), "split": False, "icl_queries": 1}
    | {"gsm8k_prompts": 100, "gsm8k_shots": 10, "gsm8k_curve": True},
    "tiny": {"probe_sequences": 4, "pattern": 12, "counts": (20,), "prompts": 4, "seeds": 2, "icl_shots": 6}
    | {"gsm8k_prompts": 2, "gsm8k_shots": 1},
}


def make_tasks(settings: Settings, run: Run) -> dict[str, tasks.Task]:
    if run.tokenizer is None and set(settings.tasks) != {"copying"}:
        raise ValueError("found no tokenizer, which every task but copying needs; pass one, or set tasks=copying")
    common: dict[str, Any] = {"tokenizer": run.tokenizer, "count": settings.prompts, "seed": run.seed}
    icl = partial(tasks.classification, shots=settings.icl_shots, queries=settings.icl_queries, **common)
    problems: dict[str, Any] = {
        "count": settings.gsm8k_prompts,
        "problems": settings.gsm8k_file,
        "shots": settings.gsm8k_shots,
    }
    makers: dict[str, Callable[[], tasks.Task]] = {
        "copying": partial(copying_task, run, settings, settings.prompts),
        "fuzzy_copying": partial(tasks.fuzzy_copying, **common),
        "ioi": partial(tasks.ioi, **common),
        "ioi_symbols": partial(tasks.ioi, symbols=True, **common),
        "icl": icl,
        "icl_permuted": partial(icl, labels="permuted"),
        "icl_symbols": partial(icl, labels="symbols"),
        "gsm8k": partial(tasks.gsm8k, **common | problems),
    }
    return {name: makers[name]() for name in settings.tasks}


def measure(settings: Settings, run: Run) -> dict[str, Any]:
    chosen = make_tasks(settings, run)
    top = ranked(head_scores(run, settings), "induction")
    counts = sorted({min(count, len(top)) for count in settings.counts})
    in_order = sorted(top)
    with run.seeded("orders"):
        orders = [[in_order[index] for index in torch.randperm(len(top))] for _ in range(settings.seeds)]

    def without(heads: list[headscope.Head], task: tasks.Task) -> dict[str, float]:
        with headscope.ablate(run.model, heads):
            return performance(run, task)

    def removing(name: str, count: int) -> dict[str, Any]:
        first, shares = without(top[:count], chosen[name]), deal(chosen[name], len(orders), settings.split)
        rest = [without(order[:count], share) if count else first for order, share in zip(orders, shares, strict=True)]
        return {key: {"top": first[key], "random": [each[key] for each in rest]} for key in MEASURES}

    plan = {name: [0, *(counts[-1:] if name == "gsm8k" and not settings.gsm8k_curve else counts)] for name in chosen}
    points: dict[str, dict[int, Any]] = {name: {} for name in chosen}
    # Unedited first, so that a task which does not fit the model is refused early.
    steps = sorted(((count, name) for name in chosen for count in plan[name]), key=lambda step: step[0])
    for count, name in run.progress_bar("removing heads", "point", steps):
        points[name][count] = run.stage(f"{name}-{count}", partial(removing, name, count))

    summary: dict[str, Any] = {"removed": counts[-1]}
    curves = {name: _curves(chosen[name], points[name]) for name in chosen}
    for name, curve in curves.items():
        accuracy = curve["accuracy"]
        summary |= {name: accuracy["top"][0], f"{name}_top": accuracy["top"][-1]}
        summary |= {f"{name}_random": accuracy["mean"][-1], f"{name}_random_ci": accuracy["margin"][-1]}
    if "copying" in curves:
        summary |= {
            f"copying_top_{k}": v for k, v in zip(counts, curves["copying"]["accuracy"]["top"][1:], strict=True)
        }
    return {"summary": summary, "curves": {"heads": list(map(str, top[: counts[-1]])), "tasks": curves}}


def _curves(task: tasks.Task, points: dict[int, Any]) -> dict[str, Any]:
    curves = {"title": task.name, "prompts": len(task), "chance": task.chance, "counts": list(points)}
    for key in MEASURES:
        by_seed = np.array([point[key]["random"] for point in points.values()]).T
        curves[key] = {"top": [point[key]["top"] for point in points.values()], "random": by_seed} | interval(by_seed)
    return curves


def draw(results: dict[str, Any]) -> dict[str, Figure]:
    figures = {"removal": _draw(results, "accuracy")}
    if set(results["curves"]["tasks"]) != {"gsm8k"}:
        figures["removal_probability"] = _draw(results, "probability")
    return figures


def _draw(results: dict[str, Any], key: str) -> Figure:
    # Worked problems have no probability.
    curves = [curve for curve in results["curves"]["tasks"].values() if not np.isnan(curve[key]["top"]).all()]
    columns = min(len(curves), 4)
    figure, grid = panels(f"Removing induction heads: {results['model']}", columns, -(-len(curves) // columns))
    for axes, curve in zip(grid, curves, strict=False):
        counts, values = curve["counts"], curve[key]
        axes.plot(counts, values["top"], "o-", color=COLOURS[1], label="top induction heads", clip_on=False)
        style = {"color": COLOURS[0], "linestyle": "--", "marker": "s", "markerfacecolor": "white"}
        plot_band(axes, counts, values["mean"], values["margin"], "random heads, with 95% interval", **style)
        if curve["chance"] and key == "accuracy":
            axes.axhline(curve["chance"], color=GREY, linestyle=":", label="chance")
        title = f"{curve['title'][0].upper()}{curve['title'][1:]}, n={curve['prompts']}"
        label(axes, "heads removed", key if key == "accuracy" else "probability of the answer", title, ylim=(0, 1.03))
    for axes in grid[len(curves) :]:
        axes.set_visible(False)
    legend_below(figure)
    return figure
