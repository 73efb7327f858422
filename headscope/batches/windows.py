"""Cutting texts to a model's context."""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from headscope.batches.chats import Chat, is_chat
from headscope.batches.types import ChatLike
from headscope.core.arguments import whole_number
from headscope.core.types import TokenizerLike
from headscope.models.anatomy import anatomy_of
from headscope.models.loading import ModelLike
from headscope.models.tokens import Tokenized, Vocabulary

_DEFAULT_WINDOW = 2048  # for a model that states no context length
_GROUP_TEXTS, _GROUP_CHARACTERS = 256, 2**18  # reading ahead stops at either


class Windows:
    """Cuts texts into windows that fit a model's context. Pass it to any call as the batch.

    No token is dropped. Each window gets the tokenizer's special tokens. A chat counts as one text, and has only the
    special tokens that its template writes. The counts below grow as the windows are made.

    Texts are tokenized in groups of up to 256, or fewer if they are long. A stream is never read further ahead than
    the number of texts already used.

    Args:
        model: A loaded model, or the hub name or folder to load one from.
        texts: A string or a chat, or an iterable of them, such as `read_texts` returns.
        size: The most tokens in a window, special tokens included. By default, the model's context length, or 2,048 if
            it states none.
        tokenizer: The tokenizer for text, or its hub name or folder. By default, the one saved with the model.

    Attributes:
        texts: The number of texts read.
        empty: How many of them were empty, and so skipped.
        split: How many of them needed several windows.
        windows: The number of windows made.

    Example:
        >>> windows = headscope.Windows(model, ["One, two, three, four, five."], size=4)
        >>> scores = headscope.score_heads(model, windows)
        >>> windows.summary()
        'read 1 text; split 1 into windows of at most 4 tokens, for 3 in all'
    """

    def __init__(
        self,
        model: ModelLike,
        texts: str | ChatLike | Iterable[str | ChatLike],
        size: int | None = None,
        *,
        tokenizer: TokenizerLike | None = None,
    ):
        anatomy = anatomy_of(model)
        self._vocabulary = Vocabulary(anatomy, tokenizer)
        self._texts = [texts] if isinstance(texts, str) or is_chat(texts) else texts
        smallest = self._vocabulary.tokenizer.num_special_tokens_to_add() + 1
        self.size = whole_number("size", (anatomy.context or _DEFAULT_WINDOW) if size is None else size, smallest)
        if anatomy.max_length and self.size > anatomy.max_length:
            raise ValueError(
                f"a window has {self.size:,} tokens, but {anatomy.name} has only {anatomy.max_length:,} positions"
            )
        self.texts = self.empty = self.split = self.windows = 0  # counted while they are read
        # Of each text: its first window, and how many of its own tokens a window holds beside the special ones.
        self._first_rows, self._steps = array("q"), array("q")

    def __iter__(self) -> Iterator[dict[str, list[list[int]]]]:
        if self.texts and isinstance(self._texts, Iterator):
            raise ValueError("these texts come from an iterator, which was read already; pass a list, or read_texts()")
        self.texts = self.empty = self.split = self.windows = 0
        self._first_rows, self._steps = array("q"), array("q")
        for opening, body, closing in self._tokenized():
            self._first_rows.append(self.windows)
            self._steps.append(step := self.size - len(opening) - len(closing))
            self.texts += 1
            if not body:
                self.empty += 1
                continue
            windows = [opening + body[i : i + step] + closing for i in range(0, len(body), step)]
            self.split += len(windows) > 1
            self.windows += len(windows)
            yield {"input_ids": windows, "attention_mask": [[1] * len(window) for window in windows]}

    def _tokenized(self) -> Iterator[Tokenized]:
        for strings, others in _groups(self._texts):
            filled = [string for string in strings if string.strip()]
            found = iter(self._vocabulary.tokenize(filled) if filled else ())
            for string in strings:
                yield next(found) if string.strip() else Tokenized([], [], [])
            for other in others:
                if not is_chat(other):
                    raise TypeError(f"Windows cuts strings and chats, and these texts hold a {type(other).__name__}")
                yield Tokenized([], Chat(other).ids(self._vocabulary, f"text {self.texts}"), [])

    def locate(self, row: int, column: int) -> tuple[int, int]:
        """Finds the text that a token of a window came from, such as for a place that `HeadScores.examples` gives.

        Args:
            row: The window's number, counted through all the texts.
            column: The token's index in that window.

        Returns:
            The text's number, and the token's index in the whole tokenized text.
        """
        if whole_number("row", row, 0) >= self.windows:
            raise ValueError(f"{self.windows:,} windows have been read, so there is no row {row}")
        text = bisect.bisect_right(self._first_rows, row) - 1
        return text, (row - self._first_rows[text]) * self._steps[text] + column

    def summary(self) -> str:
        """Returns one line that says how many texts were read, split and skipped."""
        notes = ["read 1 text" if self.texts == 1 else f"read {self.texts:,} texts"]
        if self.split:
            notes += [f"split {self.split:,} into windows of at most {self.size:,} tokens, for {self.windows:,} in all"]
        if self.empty:
            notes += [f"skipped {self.empty:,} empty"]
        return "; ".join(notes)


def _groups(texts: Iterable[Any]) -> Iterator[tuple[list[str], list[Any]]]:
    """Runs of strings to tokenize in one call, each with the item that ended it if that is no string.

    Reading a stream may be slow, so its runs start with one text and double.
    """
    most = _GROUP_TEXTS if isinstance(texts, list | tuple) else 1
    strings: list[str] = []
    size = 0
    try:
        for text in texts:
            if is_string := isinstance(text, str):
                strings.append(text)
                size += len(text)
            if not is_string or len(strings) == most or size >= _GROUP_CHARACTERS:
                yield strings, [] if is_string else [text]
                most, strings, size = min(most + len(strings), _GROUP_TEXTS), [], 0
    except Exception:  # the texts before a faulty one still count
        yield strings, []
        raise
    yield strings, []
