"""Texts from .txt, .jsonl and .csv files, in constant memory."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

_PIECE_CHARACTERS = 2**20
_MAX_FIELD_CHARACTERS = 2**28
_TITLE_LINES = 20  # a table's header may stand this far down
_DELIMITERS = ",;\t|"


def read_texts(path: str | os.PathLike[str], column: str | None = None) -> Iterable[str]:
    """The texts of a UTF-8 file: one per line of .jsonl, one per row of .csv or .tsv, and any other file as one text.

    `column` names the field or column that holds the text, by default "text". An empty one gives an empty text.
    A plain file loses its leading and trailing blank lines, and past a million characters it comes in pieces.
    The file is read anew each time that the result is iterated.
    """
    return _Texts(Path(path), column)


@dataclass(frozen=True)
class _Texts:
    path: Path
    column: str | None

    def __iter__(self) -> Iterator[str]:
        return _read(self.path, self.column)


def _read(path: Path, column: str | None) -> Iterator[str]:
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
    start, widths = skipped + 1, set[int]()
    try:
        for row in rows:
            filled = [cell.strip().removeprefix("\ufeff") for cell in row]
            if any(filled) and filled != [name.strip() for name in header]:  # joined files repeat their header
                if len(header) == 1 and not widths and column in re.split(f"[{_DELIMITERS}]", row[0]):
                    raise ValueError(f"{path}: lines {skipped} and {start} both name {column!r}; keep only the header")
                widths.add(max(len(row), len(header)))
                shifted = len(widths) > 1 and index < len(header) - 1  # into a last column that is often empty
                if len(row) <= index or any(filled[len(header) :]) or shifted:
                    count = len(row) if len(row) != len(header) else f"an earlier row has {max(widths)}"
                    raise ValueError(
                        f"{path}, line {start}: {count} fields under {len(header)} columns; "
                        f"quote text that holds {delimiter!r}"
                    )
                if delimiter == "\t" and _holds_whole_rows(row):
                    raise csv.Error("a quote runs on into other rows")
                yield row[index]
            start = skipped + rows.line_num + 1
    except csv.Error as error:
        reason = "text follows a closing quote" if "expected after" in str(error) else error
        raise ValueError(
            f"{path}, line {start}: {reason}. A field that begins with a quote must end with one, and have the quotes "
            "inside it doubled; or save the texts as .jsonl"
        ) from None


def _holds_whole_rows(row: list[str]) -> bool:
    """Whether each line of a tab-separated record is a row by itself, as where a stray quote has joined several."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(row) - 1 and line[:1] != "\t" for line in lines)


def _naming(line: str, column: str) -> tuple[list[str], list[int], str]:
    """The line's cells, those that name the column, and the delimiter under which some do."""
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
        names = [name.strip().strip('"') for name in cells]
        matches = [i for i, name in enumerate(names) if name == column]
        if matches := matches or [i for i, name in enumerate(names) if name.casefold() == column.casefold()]:
            return cells, matches, delimiter
    return [], [], ""


def _find_header(lines: Iterator[str], path: Path, column: str) -> tuple[int, list[str], int, str]:
    """The header is the first line that names the column: its number, its cells, the column's index, the delimiter."""
    above: list[str] = []
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        header, matches, delimiter = _naming(line, column)
        if len(matches) > 1:
            raise ValueError(f"{path}, line {number}: {len(matches)} columns are named {column!r}")
        if matches:
            titles = (next(csv.reader([title], delimiter=delimiter), []) for title in above)
            fields = max((sum(bool(cell[:1].strip()) for cell in title) for title in titles), default=0)
            if fields >= len(header) > 1:  # a comma in a title has a space after it
                raise ValueError(
                    f"{path} has no column {column!r} in its first full row, though line {number} names it; "
                    f"it begins {above[0][:100]!r}. Name another column, or remove the lines above the header"
                )
            return number, header, matches[0], delimiter if len(header) > 1 else "\x1f"  # nothing splits one column
        above += [line.strip()[:10_000]] * bool(line.strip())
    first = above[0][:100] if above else ""
    raise ValueError(f"{path} has no column {column!r}; it begins {first!r}. Name the one with the text as column")
