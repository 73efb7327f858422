"""What a model's tokens mean: its tokenizer, and its special ids."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from torch import Tensor

from headscope.core.arguments import integers
from headscope.models.loading import given_tokenizer, load_tokenizer
from headscope.models.structure import Anatomy

_load_once = lru_cache(maxsize=4)(load_tokenizer)


class Vocabulary:
    """The tokenizer is the given one, else the one saved with the model. It is loaded only when needed."""

    def __init__(self, anatomy: Anatomy, tokenizer: Any = None) -> None:
        self.anatomy = anatomy
        self._given = given_tokenizer(tokenizer)

    @cached_property
    def found_tokenizer(self) -> Any:
        name = getattr(self.anatomy.model, "name_or_path", "")
        if self._given is not None or not name:
            return self._given
        try:
            return _load_once(name)
        except ValueError:
            return None

    @property
    def tokenizer(self) -> Any:
        if self.found_tokenizer is None:
            raise ValueError(f"found no tokenizer for {self.anatomy.name}; pass tokenizer=, or token ids")
        return self.found_tokenizer

    def encode(self, part: str | Sequence[int]) -> list[int]:
        """The ids of a piece of a prompt, with no special token added."""
        ids = (
            self.tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]
            if isinstance(part, str)
            else part
        )
        ids = integers("token ids", ids).flatten()
        self.check(ids)
        return ids.tolist()

    def check(self, ids: Tensor) -> None:
        size = self.anatomy.vocabulary
        for extreme in map(int, ids.aminmax() if ids.numel() else ()):
            if extreme < 0 or (size and extreme >= size):
                known = f"0 to {size - 1}" if size else "0 and up"
                raise ValueError(f"token id {extreme} is outside the vocabulary of {self.anatomy.name} ({known})")

    def _configured(self, kind: str) -> list[int]:
        value = getattr(self.anatomy.config, f"{kind}_token_id", None)
        return [value] if isinstance(value, int) else list(value or ())

    def _ids(self, kind: str) -> list[int]:
        from_tokenizer = getattr(self.found_tokenizer, f"{kind}_token_id", None)
        ids = self._configured(kind) + ([] if from_tokenizer is None else [from_tokenizer])
        return [i for i in ids if i >= 0 and (self.anatomy.vocabulary is None or i < self.anatomy.vocabulary)]

    @property
    def bos(self) -> int | None:
        return next(iter(self._ids("bos") or self._ids("cls")), None)

    @property
    def decoder_start(self) -> int:
        return next(iter(self._ids("decoder_start") or self._ids("bos") or self._ids("pad")), 0)

    @property
    def padding_ids(self) -> set[int]:
        """People pad with EOS where the model has no pad id."""
        return {*self._ids("pad"), *(() if self._configured("pad") else self._ids("eos"))}

    def ordinary_ids(self) -> tuple[int, set[int]]:
        """How many ids the model was trained on (embeddings are often padded past that), and the special ones."""
        tokenizer = self.found_tokenizer
        sizes = [size for size in (self.anatomy.vocabulary, tokenizer is not None and len(tokenizer)) if size]
        if not sizes:
            raise ValueError(f"cannot tell the vocabulary of {self.anatomy.name}; pass a batch of ids")
        special = {*self._ids("bos"), *self._ids("eos"), *self._ids("pad"), *getattr(tokenizer, "all_special_ids", ())}
        added = getattr(tokenizer, "added_tokens_decoder", {})
        return min(sizes), special | {i for i, token in added.items() if token.special}
