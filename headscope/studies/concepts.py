"""The study `concepts`: as a model learns a mixture of regressions in context, its states sort the prompts by basis."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor
from torch.nn import functional as F

from headscope import knn_decodability, patch_task_vector, residual_states
from headscope.plots.style import whole_ticks
from headscope.studies.figures import GREY, MARKERS, label, panels
from headscope.studies.regression_task import Mixture, Prompts, Readout, Regressor, baseline_predictions, basis_masks
from headscope.studies.run import Run
from headscope.studies.settings import require_at_most, setting
from headscope.studies.trainer import Recipe, train

PREDICTORS = {
    "model": "transformer",
    "least_squares": "least squares",
    "lasso": "Lasso",
    "known_basis": "told the basis",
}
PATCHES = {"positive": "its own basis's mean", "other": "another basis's mean", "negative": "the null task's mean"}
EXTENTS = {"whole": "Whole state replaced", "partial": "Only where the means differ"}


@dataclass(frozen=True)
class Settings:
    dimensions: int = setting(16, "coordinates of x")
    bases: int = setting(4, "bases in the mixture", low=2)
    rank: int = setting(4, "coordinates in a basis")
    overlap: int = setting(0, "coordinates that a basis shares with the next", low=0)
    examples: int = setting(20, "examples in a prompt", low=2)
    noise: float = setting(0.1, "the standard deviation of the noise on y")
    readout: Readout = setting("weights", "the model outputs weights for the next x, or the answer itself")
    layers: int = setting(4, "layers")
    heads: int = setting(4, "heads in a layer")
    width: int = setting(64, "the model's width")
    learning_rate: float = setting(3e-3, "Adam's learning rate")
    schedule: bool = setting(True, "warm up for 100 steps, clip gradients to norm 1, and cool down over the last third")
    batch: int = setting(64, "fresh prompts in a step")
    steps: int = setting(4000, "training steps")
    evaluate_every: int = setting(200, "steps between measurements")
    probe_prompts: int = setting(100, "prompts of each basis behind decodability and the task vectors", low=10)
    test_prompts: int = setting(250, "prompts of each basis behind each error")
    patch_after: int = setting(8, "examples before the answer that is patched")
    lasso_alpha: float = setting(0.03, "the Lasso baseline's penalty", low=1e-6)

    def __post_init__(self) -> None:
        require_at_most(self, "rank", self.dimensions - 1, "a basis must leave a dimension out")
        require_at_most(self, "overlap", self.rank - 1, "bases must differ")
        require_at_most(self, "bases", self.dimensions // (self.rank - self.overlap), "raise dimensions or overlap")
        require_at_most(self, "patch_after", self.examples - 1, "one less than examples")


PRESETS = {
    "paper": {"readout": "answer", "layers": 12, "heads": 8, "width": 256, "learning_rate": 1e-4, "schedule": False}
    | {"batch": 128, "steps": 80_000, "evaluate_every": 500},
    "tiny": {"dimensions": 6, "bases": 3, "rank": 2, "examples": 10, "layers": 2, "heads": 2, "width": 32}
    | {"learning_rate": 1e-2, "batch": 32, "steps": 400, "probe_prompts": 40, "test_prompts": 30, "patch_after": 4},
}


def last_states(model: Regressor, prompts: Prompts) -> Tensor:
    """[layers, prompts, width]: the residual stream after each layer, at the token that predicts the last answer."""
    return residual_states(model.transformer, model.tokens(prompts), progress=False)


def patching_errors(model: Regressor, probes: Prompts, tests: Prompts) -> dict[str, Any]:
    """The last answer's error on `tests`, for each layer, with mean states from `probes` patched in.

    A mean holds no prompt's own w, so "whole" erases that too. "partial" replaces only the part of the state in the
    bases - 1 directions along which the bases' means differ.
    """
    bases = int(probes.basis.max()) + 1
    means = last_states(model, probes).unflatten(1, (bases, -1)).mean(2)
    unrelated = probes.y.flatten()[torch.randperm(probes.y.numel())].view_as(probes.y)
    null = last_states(model, probes._replace(y=unrelated)).mean(1, keepdim=True)
    vectors = {
        "positive": means[:, tests.basis],
        "other": means[:, (tests.basis + torch.randint(1, bases, tests.basis.shape)) % bases],
        "negative": null.expand(-1, len(tests.basis), -1),
    }

    def error() -> float:
        return F.mse_loss(model(tests)[:, -1], tests.y[:, -1]).item()

    def patched_error(layer: int, states: Tensor) -> float:
        with patch_task_vector(model.transformer, states, layer):
            return error()

    own, directions = last_states(model, tests), torch.linalg.qr((means[:, 1:] - means[:, :1]).mT).Q
    errors: dict[str, Any] = {"unpatched": error(), "whole": {}, "partial": {}}
    for kind, mean in vectors.items():
        for extent, patches in {"whole": mean, "partial": own + (mean - own) @ directions @ directions.mT}.items():
            errors[extent][kind] = [patched_error(layer, states) for layer, states in enumerate(patches)]
    return errors


@torch.no_grad()
def measure(settings: Settings, run: Run) -> dict[str, Any]:
    masks = basis_masks(settings.dimensions, settings.bases, settings.rank, settings.overlap)
    mixture = Mixture(masks.to(run.device), settings.examples, settings.noise)
    probes, tests = mixture.balanced(settings.probe_prompts), mixture.balanced(settings.test_prompts)
    sizes = {key: getattr(settings, key) for key in ("dimensions", "examples", "layers", "heads", "width")}
    model = Regressor(settings.readout, **sizes).to(run.device)
    initial_states = last_states(model, probes)

    def loss() -> Tensor:
        prompts = mixture.prompts(torch.randint(settings.bases, (settings.batch,)))
        return F.mse_loss(model(prompts), prompts.y)

    def evaluate() -> dict[str, Any]:
        found = knn_decodability(last_states(model, probes), probes.basis)
        return {
            "loss": (model(tests) - tests.y).square().view(settings.bases, -1).mean(1),
            "decodability_by_layer": found.overall,
            "decodability_by_basis": [by_layer[found.overall.argmax()] for by_layer in found.per_label.values()],
        }

    schedule: dict[str, Any] = (
        {"warmup": 100, "cooldown": settings.steps // 3, "clip": 1.0} if settings.schedule else {}
    )
    recipe = Recipe(settings.steps, settings.learning_rate, settings.evaluate_every, **schedule)
    training = train(run, "regressor", model, recipe, loss, evaluate)

    predictions = {"model": model(tests), **baseline_predictions(tests, mixture, settings.lasso_alpha)}
    errors = {name: (predicted - tests.y).square().mean(0) for name, predicted in predictions.items()}
    patching = patching_errors(model, *(prompts.ending_after(settings.patch_after) for prompts in (probes, tests)))
    first, last = (training["decodability_by_layer"][index] for index in (0, -1))
    best = int(np.argmax(last))
    projection = TSNE(perplexity=min(30, settings.probe_prompts), random_state=run.seed)
    states = {"before": initial_states[best], "after": last_states(model, probes)[best]}
    summary = {
        "initial_decodability": max(first),
        "final_decodability": max(last),
        "best_layer": best,
        "chance": 1 / settings.bases,
        "true_weights_decodability": knn_decodability(probes.w, probes.basis).overall,
        "initial_loss": np.mean(training["loss"][0]),
        "final_loss": np.mean(training["loss"][-1]),
        **{f"{name}_error": error[settings.patch_after] for name, error in errors.items()},
        **{f"{extent}_{kind}_patch_error": patching[extent][kind][best] for extent in EXTENTS for kind in PATCHES},
    }
    pictures = {when: projection.fit_transform(cloud.numpy()) for when, cloud in states.items()}
    curves = {"training": training, "error_by_examples": errors, "patching": patching, "states_2d": pictures}
    return {"summary": summary, "curves": curves}


def draw(results: dict[str, Any]) -> dict[str, Figure]:
    parts = {"training": _draw_training, "states": _draw_states, "errors": _draw_errors, "patching": _draw_patching}
    return {name: part(results) for name, part in parts.items()}


def _draw_training(results: dict[str, Any]) -> Figure:
    training = results["curves"]["training"]
    figure, grid = panels("Learning a mixture of sparse regressions", 3)
    columns = [
        ("loss", "basis", "squared error", "Loss, over all examples"),
        ("decodability_by_basis", "basis", "decodability", "Decodability at the best layer"),
        ("decodability_by_layer", "layer", "decodability", "Decodability by layer"),
    ]
    for axes, (key, line, quantity, title) in zip(grid, columns, strict=True):
        for number, values in enumerate(np.transpose(training[key])):
            axes.plot(training["step"], values, label=f"{line} {number}")
        if key != "loss":
            axes.axhline(results["summary"]["chance"], color=GREY, linewidth=1, label="chance")
        label(axes, "training step", quantity, title, ylim=(0, None if key == "loss" else 1.02))
    return figure


def _draw_states(results: dict[str, Any]) -> Figure:
    figure, grid = panels(f"States after layer {results['summary']['best_layer']}, one point for each prompt", 2)
    for axes, (when, points) in zip(grid, results["curves"]["states_2d"].items(), strict=True):
        for basis, cloud in enumerate(np.split(np.array(points), results["settings"]["bases"])):
            marker = MARKERS[basis % (len(MARKERS) - 1)]  # out of step with the colours, once they repeat
            axes.plot(*cloud.T, marker, markersize=3, linewidth=0, label=f"basis {basis}" if when == "after" else None)
        label(axes, "t-SNE 1", "t-SNE 2", f"{when.capitalize()} training", xticks=[], yticks=[])
    grid[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, markerscale=2)
    return figure


def _draw_errors(results: dict[str, Any]) -> Figure:
    errors = results["curves"]["error_by_examples"]
    figure, (axes,) = panels("The trained model against baselines")
    for key, name in PREDICTORS.items():
        axes.plot(errors[key], label=name)
    # Least squares has no finite mean error where the examples are about as many as the dimensions.
    label(axes, "examples seen", "squared error", ylim=(0, 1.3 * errors["lasso"][0]))
    whole_ticks(axes.xaxis)
    return figure


def _draw_patching(results: dict[str, Any]) -> Figure:
    patching, seen = results["curves"]["patching"], results["settings"]["patch_after"]
    figure, grid = panels(f"Patching in a mean state after {seen} examples", 2)
    for axes, (extent, title) in zip(grid, EXTENTS.items(), strict=True):
        for marker, (kind, name) in zip(MARKERS, PATCHES.items(), strict=False):
            axes.plot(patching[extent][kind], marker=marker, label=name)
        axes.axhline(patching["unpatched"], color=GREY, linewidth=1, label="unpatched")
        label(axes, "patched layer", "squared error", title)
        whole_ticks(axes.xaxis)
    grid[0].legend().remove()
    return figure
