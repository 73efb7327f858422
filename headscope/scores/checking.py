"""Checking the fused pass against a model's own eager attention."""

from dataclasses import dataclass

import torch

from headscope.batches.probes import repeated_tokens
from headscope.core.devices import cpu_by_default
from headscope.models.loading import ModelLike, as_model
from headscope.scores.patterns import Patterns
from headscope.scores.scoring import score_heads

# Rounding alone stays well under these; a wrong mask, scale or head mapping lands far above.
_TOLERANCE = {"float32": 0.005, "float16": 0.1, "bfloat16": 0.25}


@dataclass(frozen=True)
class Check:
    model: str
    backend: str
    eager_because: str | None  # why the model has no fused pass to check
    distance: float  # the mean total variation distance between the two passes' rows, in the worst head
    largest_weight_error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.distance <= self.tolerance

    def __str__(self) -> str:
        if self.eager_because:
            return f"{self.model} is measured by its own eager attention, at distance 0, since {self.eager_because}"
        verdict = "agrees" if self.passed else "DISAGREES"
        rounds = not self.passed and self.tolerance > _TOLERANCE["float32"]
        hint = "; half precision may round this model's eager logits that far, so check it in float32" * rounds
        return (
            f"{self.model}: the {self.backend} backend {verdict} with eager attention: "
            f"distance {self.distance:.1e} in the worst head (limit {self.tolerance}), "
            f"largest error in a weight {self.largest_weight_error:.1e}{hint}"
        )


@cpu_by_default
def check(model: ModelLike, *, stack: str | None = None, backend: str | None = None) -> Check:
    """Compares every head's pattern on two short sequences: fused and padded, against eager and unpadded."""
    model = as_model(model)
    probe = repeated_tokens(model, sequences=2, length=12)
    batch = [probe[0], probe[1, :-7]]
    fused, eager = (
        score_heads(model, batch, scores=(), patterns=Patterns(), stack=stack, backend=route, pass_tokens=tokens)
        for route, tokens in ((backend, None), ("eager", 1))
    )
    if eager.backend != "eager":
        raise ValueError(f"{eager.info['model']} has no eager attention to compare with")
    errors = torch.stack([(fused.patterns[head] - weights).abs() for head, weights in eager.patterns.items()])
    distance = errors.sum((1, 2, 3)).max().item() / 2 / sum(map(len, batch))
    info = fused.info
    tolerance = _TOLERANCE.get(info["dtype"], _TOLERANCE["float32"])
    return Check(info["model"], fused.backend, info["eager_because"], distance, errors.max().item(), tolerance)
