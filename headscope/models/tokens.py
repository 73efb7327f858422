"""What a model's tokens mean: its tokenizer, and its special ids."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from headscope.core.arguments import integers
from headscope.core.caching import cached
from headscope.models.loading import given_tokenizer, load_processor, load_tokenizer
from headscope.models.spelling import Speller
from headscope.models.structure import Anatomy


class Tokenized(NamedTuple):
    """A text's ids, apart from the special ones that the tokenizer puts around every text."""

    opening: list[int]
    body: list[int]
    closing: list[int]

    @property
    def ids(self) -> list[int]:
        return self.opening + self.body + self.closing


def _take_apart(ids: list[int], added: list[int]) -> Tokenized:
    start = [*added, 0].index(0)
    stop = max(start, len(ids) - [*reversed(added), 0].index(0))
    opening, body, closing = ids[:start], ids[start:stop], ids[stop:]
    if body[: len(opening)] == opening:
        body = body[len(opening) :]
    if closing and body[-len(closing) :] == closing:
        body = body[: -len(closing)]
    return Tokenized(opening, body, closing)


def saved_tokenizer(source: str) -> Any:
    """The tokenizer of a hub name or a folder, or None. It is loaded again only once the folder's files change."""
    return _load_once(source, _version(source))


def _version(source: str) -> object:
    files = os.scandir(source) if os.path.isdir(source) else ()
    stats = ((file.name, file.stat()) for file in files if file.is_file())
    return frozenset((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in stats)


@lru_cache(maxsize=4)
def _load_once(source: str, version: object) -> Any:
    try:
        return load_tokenizer(source)
    except ValueError:
        return None


@lru_cache(maxsize=4)
def _processor_once(source: str, version: object) -> Any:
    return load_processor(source)


class Vocabulary:
    """The tokenizer and the processor are the given ones, else those saved with the model, loaded when needed."""

    def __init__(self, anatomy: Anatomy, tokenizer: Any = None, processor: Any = None) -> None:
        self.anatomy = anatomy
        self._processor = load_processor(processor) if isinstance(processor, str | os.PathLike) else processor
        self._given = getattr(self._processor, "tokenizer", None) if tokenizer is None else given_tokenizer(tokenizer)

    @cached
    def processor(self) -> Any:
        if self._processor is not None:
            return self._processor
        if not (name := os.fspath(getattr(self.anatomy.model, "name_or_path", ""))):
            raise ValueError(f"found no processor for {self.anatomy.name}; pass processor=, or the model's own inputs")
        return _processor_once(name, _version(name))

    @cached
    def found_tokenizer(self) -> Any:
        name = getattr(self.anatomy.model, "name_or_path", "") if self.anatomy.reads_ids else ""
        return self._given if self._given is not None or not name else saved_tokenizer(os.fspath(name))

    @property
    def tokenizer(self) -> Any:
        if self.found_tokenizer is None:
            raise ValueError(f"found no tokenizer for {self.anatomy.name}; pass tokenizer=, or token ids")
        return self.found_tokenizer

    @cached
    def speller(self) -> Speller:
        if self.found_tokenizer is None:
            raise ValueError(f"found no tokenizer for {self.anatomy.name}, and finding text needs one; pass tokenizer=")
        return Speller(self.found_tokenizer)

    def tokenize(self, texts: list[str]) -> list[Tokenized]:
        """With the tokenizer's special tokens once, also where a text spells them out, as a rendered chat does."""
        encoded = self.tokenizer(texts, return_special_tokens_mask=True, verbose=False)
        return list(map(_take_apart, encoded["input_ids"], encoded["special_tokens_mask"]))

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

    def word_id(self, word: str) -> int:
        """The one token that this text is after a word. Some tokenizers spell the start of a text otherwise."""
        lead, both = self.encode("a"), self.encode(f"a{word}")
        ids = both[len(lead) :] if word[:1].isspace() and both[: len(lead)] == lead else self.encode(word)
        if len(ids) != 1 or (ids[0] == self.tokenizer.unk_token_id and word.strip() != self.tokenizer.unk_token):
            pieces = self.tokenizer.convert_ids_to_tokens(ids)
            raise ValueError(f"{word!r} is not one token of {self.anatomy.name}, but {pieces}; name one, or pass ids")
        return ids[0]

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

    def is_boundary(self, token: int) -> bool:
        """Whether this id begins or ends a text."""
        return any(token in ids(kind) for ids in (self._configured, self._ids) for kind in ("bos", "eos"))

    def padding_ids(self, *, ask_tokenizer: bool) -> set[int]:
        """People pad with EOS where the model has no pad id."""
        ids = self._ids if ask_tokenizer or self._given is not None else self._configured
        return {*ids("pad"), *(() if self._configured("pad") else ids("eos"))}

    def ordinary_ids(self) -> tuple[int, set[int]]:
        """How many ids the model was trained on (embeddings are often padded past that), and the special ones."""
        tokenizer = self.found_tokenizer
        sizes = [size for size in (self.anatomy.vocabulary, tokenizer is not None and len(tokenizer)) if size]
        if not sizes:
            raise ValueError(f"cannot tell the vocabulary of {self.anatomy.name}; pass a batch of ids")
        special = {*self._ids("bos"), *self._ids("eos"), *self._ids("pad"), *getattr(tokenizer, "all_special_ids", ())}
        added = getattr(tokenizer, "added_tokens_decoder", {})
        return min(sizes), special | {i for i, token in added.items() if token.special}
