"""HeadScores: the result of `score_heads`."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from headscope.core.arguments import whole_number
from headscope.core.caching import cached
from headscope.core.head_values import HeadValues
from headscope.core.heads import Head, HeadLike, check_heads
from headscope.scores.definitions import definition
from headscope.scores.example_store import NOT_KEPT, ExampleStore
from headscope.scores.examples import HeadExamples
from headscope.scores.pattern_maps import PatternMaps
from headscope.scores.places import Places
from headscope.scores.tally import Tally

# Results that differ in one of these describe different things.
_SETTINGS = ("model", "revision", "dtype", "stack", "layers", "rows", "exclude_first", "ablation", "edits")
# So do results that differ in one of these, which not every result has: files of format 1 have no fingerprint.
_IDENTITIES = ("weights", "folder")
_SIZES = ("batch_rows", "sequences", "tokens")


class HeadScores(HeadValues):
    """The result of `score_heads`. `scores["induction"]` is that score's mean for each head, as [layers, heads].

    The mean is over the queries that count. `max_logit` is their maximum instead, and has no standard error. `a + b`
    merges the results of two batches, and `headscope.compare(a, b)` tests where they differ.

    Args:
        names: the scores' names, in the order of `tally`.
        tally: the running totals, from which the means and their errors are computed.
        places: the examples that were kept, if any.

    Attributes:
        counts: for each score's name, the number of queries behind it.
        per_token: for each name, every query's value, as [layers, heads, B, T]. It is empty without `per_token=True`.
        patterns: for each `Head` that `patterns=` named, its attention pattern.
        info: the model, dtype, settings, sizes and versions that produced the numbers.
    """

    _holds = (Tally, ExampleStore, PatternMaps)

    def __init__(
        self,
        names: Sequence[str],
        tally: Tally,
        info: dict[str, Any],
        per_token: dict[str, Tensor] | None = None,
        patterns: PatternMaps | None = None,
        places: ExampleStore | Places | None = None,
    ) -> None:
        values, definitions = tally.means(), map(definition, names) if tally.largest is not None else ()
        self._maxima = [n for n, defined in enumerate(definitions) if defined and defined.is_maximum]
        for n in self._maxima:
            values[n] = tally.maxima()[n]
        super().__init__(dict(zip(names, values, strict=True)), info)
        self.counts: dict[str, int] = dict(zip(names, tally.counts.tolist(), strict=True))
        self.per_token: dict[str, Tensor] = per_token or {}
        self.patterns: Any = {} if patterns is None else patterns
        self._names, self._tally = list(names), tally
        self._places = ExampleStore(places, NOT_KEPT) if isinstance(places, Places) else places  # of an older file

    @cached
    def stderr(self) -> dict[str, Tensor]:
        """For each name, the standard errors [layers, heads], with sequences as the independent units.

        They are NaN from fewer than two sequences.
        """
        errors = self._tally.standard_errors()
        errors[self._maxima] = float("nan")
        return dict(zip(self._names, errors, strict=True))

    @property
    def backend(self) -> str:
        """What ran: "cpu", "triton", "reference" or "eager"; several are joined by "+"."""
        return self.info["backend"]

    @property
    def stack(self) -> str | None:
        """For an encoder-decoder: "encoder", "decoder" or "cross"."""
        return self.info["stack"]

    @property
    def layers_without_attention(self) -> list[int]:
        """Those of the layers asked for that have no attention, as in hybrid models. Their scores are NaN."""
        return [layer for layer in self.info["layers"] if not self._tally.measured[layer].any()]

    def why_missing(self, name: str) -> str:
        """Returns the reason why a score is NaN for every head.

        Args:
            name: the score, such as "induction".
        """
        if self.counts[name]:
            return "the layers asked for have no attention"
        if name == "first_token" and self.info["exclude_first"]:
            return "no query counts, since exclude_first leaves the first token out"
        if name == "image_share":
            return "no query counts, since no query is text that follows an image"
        if (defined := definition(name)) and defined.needs_tokens:
            if defined.gram > 1:
                return f"no query counts, since no run of {defined.gram} tokens repeats at the queries"
            return (
                "no query counts, since no token repeats at the queries; use longer text, or the default random tokens"
            )
        return "no query counts, since none has its target"

    def examples(self, name: str, head: HeadLike, count: int | None = None) -> HeadExamples:
        """Returns the queries at which a head scored highest, with their text, strongest key and promoted tokens.

        Args:
            name: the score, such as "induction".
            head: the head, as (5, 1) or "5.1".
            count: return at most this many. By default, all that `examples=` kept.

        Returns:
            A list that prints as text and has `to_frame()`. Each `HeadExample` in it unpacks as (row, column, value).
        """
        [examples] = self.examples_for([(name, head)], count).values()
        return examples

    def examples_for(
        self, pairs: Iterable[tuple[str, HeadLike]], count: int | None = None
    ) -> dict[tuple[str, Head], HeadExamples]:
        """Returns `examples` for many scores and heads. Their promoted tokens come from one product, which is faster.

        Args:
            pairs: each a score's name and a head, as in [("induction", "5.5"), ("previous_token", "4.11")].
            count: return at most this many for each. By default, all that `examples=` kept.

        Returns:
            The examples by (name, `Head`).
        """
        count = count if count is None else whole_number("count", count)
        asked = [(name, check_heads([head], *self[name].shape)[0]) for name, head in pairs]
        if self._places is None:
            raise ValueError("no examples were kept; call score_heads with examples=, such as examples=10")
        found = self._places.read([(name, self._names.index(name), head) for name, head in asked], count, self.info)
        return dict(zip(asked, found, strict=True))

    def merge(self, other: "HeadScores") -> "HeadScores":
        """Returns the scores of both batches together, as if `other`'s rows had followed these. Also written `a + b`.

        Examples are merged if both have them, up to the smaller `examples=`.
        Per-token values and patterns are left out.

        Args:
            other: scores of the same model, weights and settings. Any others are refused.
        """
        if not isinstance(other, HeadScores):
            raise TypeError(f"HeadScores merge only with HeadScores, not {type(other).__name__}")
        mine, theirs = ({"scores": list(s), "shape": list(s._tally.measured.shape), **s.info} for s in (self, other))
        for setting in ("scores", "shape", *_SETTINGS):
            if mine.get(setting) != theirs.get(setting):
                raise ValueError(
                    f"cannot merge results that differ in {setting}: {mine.get(setting)} and {theirs.get(setting)}"
                )
        identities = {name: {mine.get(name), theirs.get(name)} - {None} for name in _IDENTITIES}
        if any(len(found) > 1 for found in identities.values()):
            raise ValueError(
                f"cannot merge results that differ in weights: both name {self.info['model']}, but they come from "
                "different checkpoints, training steps or edits of it. Keep them apart, as ScoreHistory does"
            )
        info = self.info | {name: value for name, found in identities.items() for value in found}
        info |= {size: self.info[size] + other.info[size] for size in _SIZES}
        if "patches" in mine or "patches" in theirs:
            info["patches"] = [grid for x in (mine, theirs) for grid in x.get("patches", [None] * x["batch_rows"])]
        info["backend"] = "+".join(sorted({*self.backend.split("+"), *other.backend.split("+")}))
        info["default_probe"] = self.info["default_probe"] and other.info["default_probe"]
        places = self._places and other._places and self._places.merged(other._places, self.info["batch_rows"])
        return HeadScores(list(self), self._tally + other._tally, info, places=places)

    __add__ = merge

    def title(self) -> str:
        """Returns one line that names the model, the size of the input and the settings."""
        info = self.info
        layers, heads = self._tally.measured.shape
        model = f"{info['model']} ({self.stack})" if self.stack else info["model"]
        tokens = "repeated random tokens" if info["default_probe"] else "tokens"
        sequences = "sequence" if info["sequences"] == 1 else "sequences"
        facts = [
            f"{model}: {layers} layers x {heads} heads",
            f"{info['tokens']:,} {tokens} in {info['sequences']:,} {sequences}",
            f"{info['dtype']} on the {self.backend} backend",
        ]
        if info["rows"] == "all":
            facts.append("all rows")
        if info["exclude_first"]:
            facts.append("first key excluded")
        if info["ablation"]:
            facts.append(f"ablated: {info['ablation']}")
        if info.get("edits"):
            facts.append(f"under {info['edits']}")
        if self.layers_without_attention:
            facts.append(f"no attention in layers {self.layers_without_attention}")
        return "; ".join(facts)
