"""Roles: a head has one when its score on the default probe reaches the role's threshold."""

import dataclasses
import math
import numbers
from collections.abc import Mapping

from headscope.core.head_values import HeadValues
from headscope.core.heads import Head, rank_heads


@dataclasses.dataclass(frozen=True)
class Role:
    name: str
    mark: str  # on the map, which shows a head's first role
    score: str
    threshold: float


ROLES = (
    Role("previous-token", "P", "previous_token", 0.4),
    Role("duplicate", "D", "duplicate_token", 0.25),  # such heads often give as much to the token itself
    Role("induction", "I", "prefix_matching", 0.4),
    Role("sink", "s", "first_token", 0.7),
    Role("diffuse", "~", "entropy", 3.0),  # as if spread evenly over 20 keys
)


def choose_roles(thresholds: Mapping[str, float] | None) -> list[Role]:
    names = [role.name for role in ROLES]
    if not isinstance(thresholds, Mapping | None):
        raise TypeError(f"thresholds must be a dict such as {{'induction': 0.3}}, not {thresholds!r}")
    given = dict(thresholds or {})
    for name, value in given.items():
        if name not in names:
            raise ValueError(f"unknown role {name!r}; choose from {', '.join(names)}")
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise ValueError(f"the threshold of {name} must be a finite number, not {value!r}")
    return [dataclasses.replace(role, threshold=float(given.get(role.name, role.threshold))) for role in ROLES]


def heads_with(role: Role, scores: HeadValues) -> list[Head]:
    """Best first."""
    values = scores[role.score]
    return rank_heads(values, int((values >= role.threshold).sum()))
