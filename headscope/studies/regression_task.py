"""Han et al.'s mixture of sparse regressions, the model that learns it in context, and classical baselines."""

import warnings
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso
from torch import Tensor, nn
from torch.nn import functional as F

from headscope.studies.transformer import Shape, Transformer

Readout = Literal["weights", "answer"]


class Prompts(NamedTuple):
    x: Tensor  # [prompts, examples, dimensions]
    y: Tensor  # [prompts, examples]
    w: Tensor  # [prompts, dimensions]
    basis: Tensor  # [prompts]

    def ending_after(self, seen: int) -> "Prompts":
        """The first `seen` examples, and one more to answer."""
        return self._replace(x=self.x[:, : seen + 1], y=self.y[:, : seen + 1])


def basis_masks(dimensions: int, bases: int, rank: int, overlap: int) -> Tensor:
    """[bases, dimensions] of 0 and 1. Each is a run of coordinates that shares `overlap` with the next, cyclically."""
    starts = torch.arange(bases)[:, None] * (rank - overlap)
    return ((torch.arange(dimensions) - starts) % dimensions < rank).float()


@dataclass(frozen=True)
class Mixture:
    masks: Tensor
    examples: int
    noise: float

    def prompts(self, basis: Tensor) -> Prompts:
        """One prompt on each of the given bases: y = w.x + noise, with x standard normal, and w so on its basis."""
        masks = self.masks[basis.to(self.masks.device)]
        w = torch.randn_like(masks) * masks
        x = torch.randn(len(w), self.examples, w.shape[1], device=w.device)
        clean = (x * w[:, None]).sum(-1)
        return Prompts(x, clean + self.noise * torch.randn_like(clean), w, basis)

    def balanced(self, per_basis: int) -> Prompts:
        """Ordered by basis."""
        return self.prompts(torch.arange(len(self.masks)).repeat_interleave(per_basis))


class Regressor(nn.Module):
    """Predicts each y from its x and the examples before it. The last token is the one that predicts the last y.

    "answer": the tokens are x0, y0, x1, ..., and the output at each x is its y.
    "weights": the tokens are zero, (x0, y0), (x1, y1), ..., and each output is a vector whose dot product with the next
    x is that x's y.
    """

    def __init__(self, readout: Readout, dimensions: int, examples: int, layers: int, heads: int, width: int) -> None:
        super().__init__()
        self.readout = readout
        outputs, length = (dimensions, examples) if readout == "weights" else (1, 2 * examples - 1)
        self.transformer = Transformer(Shape(dimensions + 1, outputs, length, layers, heads, width, continuous=True))

    def tokens(self, prompts: Prompts) -> Tensor:
        x, y = F.pad(prompts.x, (0, 1)), F.pad(prompts.y[..., None], (prompts.x.shape[-1], 0))
        if self.readout == "weights":
            return F.pad(x + y, (0, 0, 1, -1))
        return torch.stack([x, y], 2).flatten(1, 2)[:, :-1]

    def forward(self, prompts: Prompts) -> Tensor:
        outputs = self.transformer(self.tokens(prompts))
        return (outputs * prompts.x).sum(-1) if self.readout == "weights" else outputs[:, ::2, 0]


def baseline_predictions(prompts: Prompts, mixture: Mixture, lasso_alpha: float) -> dict[str, Tensor]:
    """Each [prompts, examples], as a Regressor's. "known_basis" is the posterior mean for one who is told the basis."""
    x, y = prompts.x.cpu().double(), prompts.y.cpu().double()
    on_basis = x * mixture.masks.cpu()[prompts.basis][:, None]
    estimates = {name: torch.zeros_like(x) for name in ("least_squares", "lasso", "known_basis")}
    for seen in range(1, x.shape[1]):
        inputs, relevant, answers = x[:, :seen], on_basis[:, :seen], y[:, :seen, None]
        covariance = relevant @ relevant.mT + mixture.noise**2 * torch.eye(seen)
        estimates["least_squares"][:, seen] = torch.linalg.lstsq(inputs, answers, driver="gelsd").solution[..., 0]
        estimates["known_basis"][:, seen] = (relevant.mT @ covariance.pinverse() @ answers)[..., 0]
        estimates["lasso"][:, seen] = _lasso(inputs.numpy(), y[:, :seen].numpy(), lasso_alpha)
    return {name: (w * x).sum(-1).to(prompts.y) for name, w in estimates.items()}


def _lasso(inputs: np.ndarray, answers: np.ndarray, alpha: float) -> Tensor:
    lasso = Lasso(alpha, fit_intercept=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # with very few examples, a few fits end at the step limit
        return torch.tensor(np.array([lasso.fit(x, y).coef_ for x, y in zip(inputs, answers, strict=True)]))
