"""Texts, chats and records from .txt, .jsonl and .csv files, in constant memory."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from headscope.batches.chats import check_chat, is_chat
from headscope.batches.tables import DELIMITERS, read_column, read_rows
from headscope.core.files import PathLike
from headscope.core.text import printable

_PIECE_CHARACTERS = 2**20
_UNREADABLE = (".json", ".gz", ".zip", ".parquet", ".xlsx", ".xls", ".docx", ".pdf", ".rtf")
_KINDS = {".jsonl": "json", ".ndjson": "json", ".jl": "json", ".csv": "table", ".tsv": "table", ".txt": "plain"}
_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*"')


def read_texts(path: PathLike, column: str | None = None) -> Iterable[Any]:
    """Reads the texts of a UTF-8 file one at a time, in constant memory.

    A .jsonl file has one text on each line. A line may also hold a chat: by itself, in the text's field, or in
    "messages". A .csv or .tsv file has one text in each row. A pipe, or a file with another ending, is read as one of
    these if it starts like one. Any other file is one text, without the blank lines at its ends, and comes in pieces if
    it has more than a million characters.

    Args:
        path: The file to read.
        column: The field or column that holds the text; by default "text". An empty field gives an empty text.

    Returns:
        An iterable of strings, with a list of messages for each chat. Each iteration reads the file anew.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("corpus.csv").write_text("id,body\\n1,Hello there.\\n")
        >>> list(headscope.read_texts("corpus.csv", column="body"))
        ['Hello there.']
    """
    return FileTexts(Path(path).expanduser(), column)


@dataclass(frozen=True)
class FileTexts:
    path: Path
    column: str | None

    def __iter__(self) -> Iterator[Any]:
        return _read(self.path, self.column)


def read_records(path: str | os.PathLike[str], spellings: Sequence[str]) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    """Each row of a table or object of JSON Lines: its place as a message names it, and its fields' names and values.

    A table's header is found by one of its columns, which has one of `spellings`.
    """
    path, name = Path(path).expanduser(), printable(path)
    with _opened(path, name, ".jsonl or .csv") as (start, pieces):
        lines = _whole_lines(pieces)
        if _kind(path, start, spellings[0]) != "json" and not _JSON_OBJECT.match(start):
            yield from ((f"{name}, line {number}", row) for number, row in read_rows(lines, name, spellings))
            return
        for number, record in _json_values(lines, name):
            if not isinstance(record, dict):
                raise ValueError(f"{name}, line {number}: expected one JSON object, not {record!r:.60}")
            yield f"{name}, line {number}", list(record.items())


@contextmanager
def _opened(path: Path, name: str, formats: str) -> Iterator[tuple[str, Iterator[str]]]:
    """How the file starts, and all its pieces."""
    if path.suffix.lower() in _UNREADABLE:
        raise ValueError(f"cannot read {name}: save it as {formats}")
    # Bytes that are not UTF-8 become lone surrogates, so that _pieces can say where they stand.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        pieces = _pieces(file, name)
        start = list(itertools.islice(pieces, 5))  # a pipe can be read only once
        yield "".join(start).lstrip(), itertools.chain(start, pieces)


def _read(path: Path, column: str | None) -> Iterator[Any]:
    name = printable(path)
    with _opened(path, name, ".txt, .jsonl or .csv") as (start, pieces):
        kind = _kind(path, start, column)
        if kind == "json":
            yield from _json_lines(_whole_lines(pieces), name, column)
        elif kind == "table":
            yield from read_column(_whole_lines(pieces), name, column or "text")
        elif column is None:
            yield from _plain(pieces)
        else:
            raise ValueError(f"{name} is read as plain text, so it has no column {column!r}; name it .csv or .jsonl")


def _kind(path: Path, start: str, column: str | None) -> str:
    """By the last known ending, as in a.jsonl.00. Where there is none, as for a pipe, by how the file starts."""
    named = next((_KINDS[end.lower()] for end in reversed(path.suffixes) if end.lower() in _KINDS), None)
    if _JSON_OBJECT.match(start):
        first_line = start.partition("\n")[0].rstrip()
        fields = [column] if column else ["text", "messages"]
        is_record = first_line.endswith("}") and any(f'"{field}"' in first_line for field in fields)
        return "json" if named is None or is_record else named
    cells = re.split(f"[{DELIMITERS}]", start.partition("\n")[0].replace('"', ""))
    return named or ("table" if column is not None or (len(cells) > 1 and "text" in cells) else "plain")


def is_text(string: str) -> bool:
    return "\0" not in string and (string.isascii() or string.encode(errors="replace").decode() == string)


def _pieces(file: TextIO, name: str) -> Iterator[str]:
    """Its lines, with the very long ones in several pieces."""
    number = 1
    for piece in iter(partial(file.readline, _PIECE_CHARACTERS), ""):
        if not is_text(piece):
            raise ValueError(f"{name}, line {number}: not UTF-8 text, or it holds a NUL; save the file as UTF-8")
        number += piece[-1] == "\n"
        yield piece


def _whole_lines(pieces: Iterator[str]) -> Iterator[str]:
    for piece in pieces:
        if piece[-1] == "\n":
            yield piece
            continue
        line = [piece]
        while piece and not piece.endswith("\n"):
            line.append(piece := next(pieces, ""))
        yield "".join(line)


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


def _json_values(lines: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            record = json.loads(line.removeprefix("\ufeff"))  # files joined with `cat` keep their marks
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise ValueError(f"{name}, line {number}: JSONL needs one JSON object on each line ({reason})") from None
        yield number, record


def _json_lines(lines: Iterator[str], name: str, column: str | None) -> Iterator[Any]:
    for number, record in _json_values(lines, name):
        if isinstance(record, dict):
            field = column or ("messages" if "messages" in record and "text" not in record else "text")
            if field not in record:
                raise ValueError(f"{name}, line {number}: no field {field!r} among {list(record)}; name one as column")
            record = "" if (value := record[field]) is None or value == [] else value
        if not (isinstance(record, str) and is_text(record)):
            if not (is_chat(record) and is_text(json.dumps(record, ensure_ascii=False))):
                raise ValueError(f"{name}, line {number}: expected text or a chat, not {record!r:.60}")
            check_chat(record, f"{name}, line {number}")
        yield record
