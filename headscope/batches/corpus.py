"""Texts, chats and records from .txt, .jsonl and .csv files, in constant memory."""

from __future__ import annotations

import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from headscope.batches.chats import check_chat, is_chat
from headscope.batches.lines import PIECE, Lines, decoded, is_text
from headscope.batches.tables import DELIMITERS, read_column, read_rows
from headscope.core.files import PathLike
from headscope.core.text import printable

_UNREADABLE = (".json", ".gz", ".zip", ".parquet", ".xlsx", ".xls", ".docx", ".pdf", ".rtf")
_KINDS = {".jsonl": "json", ".ndjson": "json", ".jl": "json", ".csv": "table", ".tsv": "table", ".txt": "plain"}
_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*"')
_decode_strict_json = msgspec.json.Decoder().decode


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
    return FileTexts((path if isinstance(path, Path) else Path(path)).expanduser(), column)


@dataclass(frozen=True)
class FileTexts:
    path: Path
    column: str | None

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(_read(self.path, self.column))


def read_records(path: str | os.PathLike[str], spellings: Sequence[str]) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    """Each row of a table or object of JSON Lines: its place as a message names it, and its fields' names and values.

    A table's header is found by one of its columns, which has one of `spellings`.
    """
    path, name = Path(path).expanduser(), printable(path)
    with _opened(path, ".jsonl or .csv") as file:
        lines = Lines(file, name)
        if _kind(path, lines, spellings[0]) != "json" and not _JSON_OBJECT.match(_start(lines)):
            yield from ((f"{name}, line {number}", row) for number, row in read_rows(lines, spellings))
            return
        for number, record, _ in _json_values(lines):
            if not isinstance(record, dict):
                raise ValueError(f"{name}, line {number}: expected one JSON object, not {record!r:.60}")
            yield f"{name}, line {number}", list(record.items())


def _opened(path: Path, formats: str) -> io.FileIO:
    if path.suffix.lower() in _UNREADABLE:
        raise ValueError(f"cannot read {printable(path)}: save it as {formats}")
    return open(path, "rb", buffering=0)


def _read(path: Path, column: str | None) -> Iterator[Iterable[Any]]:
    """The file's texts in groups, so that no Python code need run for each row of a table."""
    with _opened(path, ".txt, .jsonl or .csv") as file:
        lines = Lines(file, name := printable(path))
        kind = _kind(path, lines, column)
        if kind == "json":
            yield _json_lines(lines, column)
        elif kind == "table":
            yield from read_column(lines, column or "text")
        elif column is None:
            yield _plain(lines)
        else:
            raise ValueError(f"{name} is read as plain text, so it has no column {column!r}; name it .csv or .jsonl")


def _start(lines: Lines) -> str:
    return "".join(lines.top(5, whole=False)).lstrip()


def _kind(path: Path, lines: Lines, column: str | None) -> str:
    """By the last known ending, as in a.jsonl.00. Where there is none, as for a pipe, by how the file starts."""
    named = next((_KINDS[end.lower()] for end in reversed(path.suffixes) if end.lower() in _KINDS), None)
    if named == "json":
        return named
    start = _start(lines)
    first_line = start.partition("\n")[0]
    if _JSON_OBJECT.match(start):
        fields = [column] if column else ["text", "messages"]
        is_record = first_line.rstrip().endswith("}") and any(f'"{field}"' in first_line for field in fields)
        return "json" if named is None or is_record else named
    if named:
        return named
    cells = re.split(f"[{DELIMITERS}]", first_line.replace('"', ""))
    return "table" if column is not None or (len(cells) > 1 and "text" in cells) else "plain"


def _plain(lines: Lines) -> Iterator[str]:
    first = next(itertools.dropwhile(str.isspace, iter(lines.read, "")), "")
    piece, size = [first], len(first)
    while more := lines.read(PIECE - size):
        if size >= PIECE and not more.isspace():
            yield "".join(piece)
            piece, size = [], 0
        piece.append(more)
        size += len(more)
    yield "".join(piece).rstrip()


def _json_values(lines: Lines) -> Iterator[tuple[int, Any, bool]]:
    """Each line's number and value, and whether that is strict JSON, whose strings hold no half of a surrogate pair."""
    for number, line in enumerate(itertools.chain.from_iterable(lines.undecoded()), 1):
        try:
            yield number, _decode_strict_json(line), True
        except (msgspec.DecodeError, ValueError, RecursionError):
            # Python writes more than the standard allows, such as NaN. Files joined with `cat` keep their marks.
            if not (text := decoded(line, lines.name, number)).isspace():
                yield number, _lenient_json(text.removeprefix("\ufeff"), f"{lines.name}, line {number}"), False


def _lenient_json(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"{where}: JSONL needs one JSON object on each line ({reason})") from None


def _json_lines(lines: Lines, column: str | None) -> Iterator[Any]:
    usual = column or "text"
    for number, record, is_strict in _json_values(lines):
        text = record.get(usual) if type(record) is dict else record
        if is_strict and type(text) is str and "\0" not in text:
            yield text
        else:
            yield _text_or_chat(record, column, is_strict, f"{lines.name}, line {number}")


def _text_or_chat(record: Any, column: str | None, is_strict: bool, where: str) -> Any:
    if isinstance(record, dict):
        field = column or ("messages" if "messages" in record and "text" not in record else "text")
        if field not in record:
            raise ValueError(f"{where}: no field {field!r} among {list(record)}; name one as column")
        record = "" if record[field] in (None, []) else record[field]
    if is_chat(record) and (is_strict or is_text(json.dumps(record, ensure_ascii=False))):
        check_chat(record, where)
    elif not (isinstance(record, str) and is_text(record)):
        raise ValueError(f"{where}: expected text or a chat, not {record!r:.60}")
    return record
