"""The study `bridge`: previous-token heads reach induction heads through one subspace, which copying needs."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import headscope
from headscope.progress import progress_bar
from headscope.studies.copy_circuit import Circuit, CircuitSettings, copying_task, find_circuit, performance, ranked
from headscope.studies.figures import COLOURS, GREY, MARKERS, label, panels
from headscope.studies.legend import legend_below
from headscope.studies.run import Run
from headscope.studies.settings import setting

SIDES = {"key": "induction", "output": "previous_token"}  # what is projected, and in which heads
EDITS = ("keep", "remove")
PAIRS = {  # rows, columns, and whose subspaces are compared
    "between": ("previous_token", "induction", None),
    "induction": ("induction", "induction", "QK"),
    "previous_token": ("previous_token", "previous_token", "OV"),
}


@dataclass(frozen=True)
class Settings(CircuitSettings):
    rank: int | None = setting(None, "the headline rank; by default max(50, 10 * (width // 200))")
    ranks: tuple[int, ...] = setting((10, 25, 100, 200), "the curves' other ranks, as far as the heads span them")
    curve_sequences: int = setting(16, "sequences behind the curves, the output side and the random subspace")
    share: float = setting(0.25, "the top-scoring share of all heads that is projected", high=1)
    subspace_rank: int = setting(10, "directions of each head in the subspace score")


PRESETS = {
    "paper": {"ranks": (10, 20, 30, 40, 60, 80, 100, 150, 200, 250, 300), "curve_sequences": 100},
    "tiny": {"probe_sequences": 4, "pattern": 12, "sequences": 2, "curve_sequences": 2, "ranks": (10,)},
}


def match_heads(circuit: Circuit, settings: Settings, run: Run) -> dict[str, Any]:
    """The selected heads' diagonal and subspace scores, and as baselines those of other heads and of Gaussian ones."""
    weights, rank = circuit.weights, min(settings.subspace_rank, circuit.weights.d_head)
    subspace = partial(headscope.subspace_scores, weights, rank, progress=run.progress)
    diagonal = partial(headscope.diagonal_scores, weights, progress=run.progress)

    def others(kind: str) -> list[headscope.Head]:
        rest = [head for head in ranked(circuit.scores, kind) if head not in getattr(circuit, kind)]
        return [rest[index] for index in torch.randperm(len(rest))[: len(getattr(circuit, kind))].tolist()]

    unselected: dict[str, Any] = {"writers": others("previous_token"), "readers": others("induction")}
    return {
        "diagonal": diagonal(writers=circuit.previous_token, readers=circuit.induction),
        "subspace": {
            name: subspace(writers=getattr(circuit, rows), readers=getattr(circuit, columns), within=within)
            for name, (rows, columns, within) in PAIRS.items()
        },
        "baselines": {
            "diagonal_random_heads": diagonal(**unselected).mean(),
            "subspace_random_heads": subspace(**unselected).mean(),
            "subspace_gaussian": headscope.subspace_baseline(weights, rank, seed=run.seed),
        },
    }


def measure(settings: Settings, run: Run) -> dict[str, Any]:
    circuit = find_circuit(run, settings)
    width = circuit.weights.d_model
    limit = min(width, len(circuit.induction) * circuit.weights.d_head)
    rank = settings.rank or min(max(50, 10 * (width // 200)), limit)
    ranks = sorted({rank, *(other for other in settings.ranks if other <= limit)})
    bases = {"bridge": headscope.bridge_subspace(circuit.weights, circuit.induction, ranks[-1])}
    with run.seeded("random basis"):
        bases["random"] = torch.linalg.qr(torch.randn(width, rank)).Q
    tasks = {count: copying_task(run, settings, count) for count in (settings.sequences, settings.curve_sequences)}

    def projected(side: str, basis: Tensor, edit: str, count: int) -> dict[str, float]:
        heads = ranked(circuit.scores, SIDES[side])
        heads = heads[: max(int(settings.share * len(heads)), 1)]
        with headscope.project_heads(run.model, heads, basis, keep=edit == "keep", side=side):
            return performance(run, tasks[count])

    def stage(side: str, basis: str, edit: str, rank: int, count: int) -> dict[str, float]:
        bar.update()
        work = partial(projected, side, bases[basis][:, :rank], edit, count)
        return run.stage(f"{side}-{basis}-{edit}-{rank}-{count}", work)

    clean = {count: run.stage(f"clean-{count}", partial(performance, run, task)) for count, task in tasks.items()}
    summary = {"rank": rank, "clean": clean[settings.sequences]["accuracy"]}
    lines: dict[str, Any] = {side: {} for side in SIDES}
    total = len(EDITS) * (1 + len(SIDES) * (1 + len(ranks)))
    with progress_bar("projecting heads", "edit", total, show=run.progress) as bar:
        summary |= {edit: stage("key", "bridge", edit, rank, settings.sequences)["accuracy"] for edit in EDITS}
        for side, edit in product(SIDES, EDITS):
            points = [stage(side, "bridge", edit, each, settings.curve_sequences) for each in ranks]
            lines[side][edit] = {key: [point[key] for point in points] for key in points[0]}
            lines[side][f"random_{edit}"] = stage(side, "random", edit, rank, settings.curve_sequences)
            summary[f"{side}_random_{edit}"] = lines[side][f"random_{edit}"]["accuracy"]
    summary |= {f"output_{edit}": lines["output"][edit]["accuracy"][ranks.index(rank)] for edit in EDITS}

    matches = run.stage("matches", partial(match_heads, circuit, settings, run))
    for name, matrix in (("diagonal", matches["diagonal"]), ("subspace", matches["subspace"]["between"])):
        summary |= {f"best_{name}": np.max(matrix), f"mean_{name}": np.mean(matrix)}
    curves = {"ranks": ranks, "clean": clean[settings.curve_sequences], "projections": lines}
    return {
        "summary": summary | matches["baselines"] | circuit.summary(),
        "curves": curves | matches | circuit.describe(),
    }


def draw(results: dict[str, Any]) -> dict[str, Figure]:
    return {"projection": _projection(results), "matching": _matching(results), "head_scores": _head_scores(results)}


def _projection(results: dict[str, Any]) -> Figure:
    curves = results["curves"]
    figure, grid = panels(f"Keeping and removing the bridge: {results['model']}", 2, sharey=True)
    for axes, (side, kind) in zip(grid, SIDES.items(), strict=True):
        axes.axhline(curves["clean"]["accuracy"], color=GREY, linewidth=1, label="unedited")
        for edit, colour, marker in zip(EDITS, COLOURS, MARKERS, strict=False):
            lines = curves["projections"][side]
            style: dict[str, Any] = {"color": colour, "marker": marker}
            axes.plot(curves["ranks"], lines[edit]["accuracy"], "-", label=f"{edit} the bridge", **style)
            style |= {"markerfacecolor": "white", "linestyle": "", "label": f"{edit} a random subspace"}
            axes.plot(results["summary"]["rank"], lines[f"random_{edit}"]["accuracy"], **style)
        label(axes, "rank", "copying accuracy", f"{side.title()}s of the top {_words(kind)} heads", ylim=(-0.03, 1.03))
    legend_below(figure)
    return figure


def _matching(results: dict[str, Any]) -> Figure:
    curves, baselines = results["curves"], results["curves"]["baselines"]
    figure, grid = panels(f"How the selected heads match: {results['model']}", 2, 2)
    title = f"Diagonal score (random heads: {baselines['diagonal_random_heads']:.2f})"
    _matrix(grid[0], curves["diagonal"], curves["heads"], *PAIRS["between"][:2], title)
    for axes, (name, (rows, columns, _)) in zip(grid[1:], PAIRS.items(), strict=True):
        random_heads = f", random heads: {baselines['subspace_random_heads']:.2f}" * (name == "between")
        title = f"Subspace score\n(Gaussian: {baselines['subspace_gaussian']:.2f}{random_heads})"
        _matrix(axes, curves["subspace"][name], curves["heads"], rows, columns, title, vmin=0, vmax=1)
    return figure


def _matrix(axes: Axes, values: Any, heads: dict[str, Any], rows: str, columns: str, title: str, **scale: Any) -> None:
    _heat_map(axes, values, **scale)
    axes.set_xticks(range(len(heads[columns])), heads[columns], rotation=90)
    axes.set_yticks(range(len(heads[rows])), heads[rows])
    label(axes, f"{_words(columns)} head", f"{_words(rows)} head", title)


def _head_scores(results: dict[str, Any]) -> Figure:
    curves = results["curves"]
    figure, grid = panels(f"Head scores, with a dot on the selected heads: {results['model']}", 2)
    for axes, (kind, values) in zip(grid, curves["head_scores"].items(), strict=True):
        _heat_map(axes, values, vmin=0, vmax=1)
        layers, heads = zip(*(map(int, head.split(".")) for head in curves["heads"][kind]), strict=True)
        axes.scatter(heads, layers, 22, facecolors="white", edgecolors="black")
        axes.locator_params(integer=True)
        label(axes, "head", "layer", f"{_words(kind).capitalize()} score")
    return figure


def _heat_map(axes: Axes, values: Any, **scale: Any) -> None:
    axes.grid(False)
    axes.figure.colorbar(axes.imshow(np.array(values, dtype=float), aspect="auto", interpolation="nearest", **scale))


def _words(kind: str) -> str:
    return kind.replace("_", "-")
