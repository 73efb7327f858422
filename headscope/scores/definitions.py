"""The named scores, each defined once in terms of what the kernels measure. A new score is one more row here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from headscope.core.text import unknown_score


class Key(NamedTuple):
    """One key for each row: `offset` after the query, the sequence's start, or the token's latest earlier copy."""

    anchor: Literal["query", "start", "latest_copy"]
    offset: int = 0


@dataclass(frozen=True)
class Definition:
    """A row counts from `first_row` on, if the last key that it reads exists."""

    summary: str
    statistic: str  # one of the kernels' STATISTICS; "target" is the weight on the last key
    last_key: Key | None = None
    first_row: int = 0

    @property
    def needs_tokens(self) -> bool:
        return self.last_key is not None and self.last_key.anchor == "latest_copy"

    @property
    def self_attention_only(self) -> bool:
        return self.last_key is not None and self.last_key.anchor != "start"


DEFINITIONS = {
    "previous_token": Definition("weight on the previous token", "target", Key("query", -1)),
    "current_token": Definition("weight on the token itself", "target", Key("query"), first_row=1),
    "first_token": Definition("weight on the first token", "target", Key("start"), first_row=1),
    "duplicate_token": Definition("weight on earlier copies of the token", "copies", Key("latest_copy")),
    "prefix_matching": Definition("weight on the tokens after those copies", "successors", Key("latest_copy", 1)),
    "induction": Definition("weight on the token after the latest copy", "target", Key("latest_copy", 1)),
    "entropy": Definition("entropy of the weights, in nats", "entropy"),
    "distance": Definition("mean distance to the keys, in tokens", "distance"),
    "max_weight": Definition("the largest weight", "max_weight"),
}
SCORES = tuple(DEFINITIONS)


def choose_scores(
    asked: str | Iterable[str] | None, own: Iterable[str], *, has_tokens: bool = True, cross: bool = False
) -> tuple[str, ...]:
    """The built-in scores to compute: by default all that apply. `own` names the caller's targets and spans."""

    def obstacle(name: str) -> str | None:
        if cross and DEFINITIONS[name].self_attention_only:
            return "has no meaning in cross-attention"
        return "needs tokens" if DEFINITIONS[name].needs_tokens and not has_tokens else None

    own = list(own)
    for name in own:
        if not isinstance(name, str) or name in (*SCORES, "argmax") or own.count(name) > 1:
            raise ValueError(f"each target and span needs a name of its own, as a string; {name!r} cannot be used")
    if asked is None:
        return SCORES if has_tokens and not cross else tuple(name for name in SCORES if not obstacle(name))
    names = tuple(name for name in dict.fromkeys([asked] if isinstance(asked, str) else asked) if name not in own)
    for name in names:
        if name not in DEFINITIONS:
            raise ValueError(unknown_score(name, SCORES))
        if reason := obstacle(name):
            raise ValueError(f"the score {name!r} {reason}")
    return names
