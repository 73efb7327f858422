"""Texts from .txt, .jsonl and .csv files, in constant memory, and cutting them to a model's context."""

import csv
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from headscope.arguments import whole_number
from headscope.models.loading import ModelLike
from headscope.models.survey import anatomy_of
from headscope.models.tokens import Vocabulary

_PIECE_CHARACTERS = 2**20
_MAX_FIELD_CHARACTERS = 2**28
_TITLE_LINES = 20  # a table's header may stand this far down
_DEFAULT_WINDOW = 2048  # for a model that states no context length


def read_texts(path: str | os.PathLike[str], column: str | None = None) -> Iterator[str]:
    """The texts of a UTF-8 file: one per line of .jsonl, one per row of .csv or .tsv, and any other file as one text.

    `column` names the field or column that holds the text, by default "text". An empty one gives an empty text.
    A plain file loses its leading and trailing blank lines, and past a million characters it comes in pieces.
    """
    path = Path(path)
    kind = path.suffix.lower()
    if kind in (".json", ".gz", ".zip", ".parquet", ".xlsx", ".xls", ".docx", ".pdf", ".rtf"):
        raise ValueError(f"cannot read {path}: save it as .txt, .jsonl or .csv")
    reader = {".jsonl": _json_lines, ".ndjson": _json_lines, ".csv": _table, ".tsv": _table}.get(kind)
    if reader is None and column is not None:
        raise ValueError(f"{path} is read as plain text, so it has no column {column!r}; name it .csv or .jsonl")
    # Bytes that are not UTF-8 become lone surrogates, so that _lines can say where they stand.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = _lines(file, path, -1 if reader else _PIECE_CHARACTERS)
        yield from reader(lines, path, column or "text") if reader else _plain(lines)


def _is_text(string: str) -> bool:
    return "\0" not in string and (string.isascii() or string.encode(errors="replace").decode() == string)


def _lines(file: TextIO, path: Path, longest: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(longest), ""), 1):
        if not _is_text(line):
            raise ValueError(f"{path}, line {number}: not UTF-8 text, or it holds a NUL; save the file as UTF-8")
        yield line


def _plain(lines: Iterator[str]) -> Iterator[str]:
    piece: list[str] = []
    size = 0
    for line in itertools.dropwhile(str.isspace, lines):
        if size >= _PIECE_CHARACTERS and not line.isspace():
            yield "".join(piece)
            piece, size = [], 0
        piece.append(line)
        size += len(line)
    yield "".join(piece).rstrip()


def _json_lines(lines: Iterator[str], path: Path, column: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            record = json.loads(line.removeprefix("\ufeff"))  # files joined with `cat` keep their marks
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise ValueError(f"{path}, line {number}: JSONL needs one JSON object on each line ({reason})") from None
        if isinstance(record, dict):
            if column not in record:
                raise ValueError(f"{path}, line {number}: no field {column!r} among {list(record)}; name one as column")
            record = "" if record[column] is None else record[column]
        if not (isinstance(record, str) and _is_text(record)):
            raise ValueError(f"{path}, line {number}: expected text, not {record!r:.60}")
        yield record


def _table(lines: Iterator[str], path: Path, column: str) -> Iterator[str]:
    skipped, header, index, delimiter = _find_header(lines, path, column)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARACTERS))
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=header[-1].startswith(" "))
    start = skipped + 1
    try:
        for row in rows:
            filled = [cell.strip().removeprefix("\ufeff") for cell in row]
            if any(filled) and filled != [name.strip() for name in header]:  # joined files repeat their header
                if len(row) <= index or any(filled[len(header) :]):
                    raise csv.Error(
                        f"{len(row)} fields under {len(header)} columns; quote text that holds {delimiter!r}"
                    )
                yield row[index]
            start = skipped + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {start}: {error}") from None


def _find_header(lines: Iterator[str], path: Path, column: str) -> tuple[int, list[str], int, str]:
    """The header is the first line that names the column: its number, its cells, the column's index, the delimiter."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        first = first or line.strip()
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
            names = [name.strip().strip('"') for name in header]
            matches = [i for i, name in enumerate(names) if name == column]
            matches = matches or [i for i, name in enumerate(names) if name.casefold() == column.casefold()]
            if len(matches) > 1:
                raise ValueError(f"{path}, line {number}: {len(matches)} columns are named {column!r}")
            if matches:  # with one column, no character separates fields
                return number, header, matches[0], delimiter if len(header) > 1 else "\x1f"
    raise ValueError(
        f"{path} has no column {column!r}; it begins {first[:100]!r}. Name the one with the text as column"
    )


class Windows:
    """Texts as a stream of batches, with each text cut into windows of at most `size` tokens. No token is dropped.

    `size` is by default the model's context length. Each window gets the tokenizer's special tokens.
    """

    def __init__(self, model: ModelLike, texts: str | Iterable[str], size: int | None = None, *, tokenizer: Any = None):
        anatomy = anatomy_of(model)
        self._tokenizer = Vocabulary(anatomy, tokenizer).tokenizer
        self._texts = [texts] if isinstance(texts, str) else texts
        smallest = self._tokenizer.num_special_tokens_to_add() + 1
        self.size = whole_number("size", (anatomy.context or _DEFAULT_WINDOW) if size is None else size, smallest)
        self.texts = self.empty = self.split = self.windows = 0  # counted while they are read

    def __iter__(self) -> Iterator[dict[str, list[list[int]]]]:
        self.texts = self.empty = self.split = self.windows = 0
        for text in self._texts:
            self.texts += 1
            if not text.strip():
                self.empty += 1
                continue
            encoded = self._tokenizer(text, return_special_tokens_mask=True, verbose=False)
            ids, added = encoded["input_ids"], [*encoded["special_tokens_mask"], 0]
            first, stop = added.index(0), len(ids) - [*added[-2::-1], 0].index(0)
            step = self.size - (len(ids) - (stop - first))
            windows = [ids[:first] + ids[i : min(i + step, stop)] + ids[stop:] for i in range(first, stop, step)]
            self.split += len(windows) > 1
            self.windows += len(windows)
            yield {"input_ids": windows, "attention_mask": [[1] * len(window) for window in windows]}

    def summary(self) -> str:
        """What became of the texts."""
        notes = [f"read {self.texts:,} text{'s' * (self.texts != 1)}"]
        if self.split:
            notes += [f"split {self.split:,} into windows of at most {self.size:,} tokens, for {self.windows:,} in all"]
        return "; ".join(notes + [f"skipped {self.empty:,} empty"] * bool(self.empty))
