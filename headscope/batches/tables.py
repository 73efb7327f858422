"""The rows of a .csv or .tsv file, as spreadsheets and people save them."""

import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # a table's header may stand this far down
_MAX_FIELD_CHARACTERS = 2**28


def _own_parser() -> Any:
    """A second instance of the standard library's parser, whose limit on a field's size is ours alone."""
    spec: Any = importlib.util.find_spec("_csv")
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(_MAX_FIELD_CHARACTERS)
    return parser


csv = _own_parser()


class _Header(NamedTuple):
    line: int  # counted from 1
    cells: list[str]
    place: int  # of the column, among the cells
    delimiter: str


def read_column(lines: Iterator[str], name: str, column: str) -> Iterator[str]:
    """The column's text in each row. `name` is the file's, for messages."""
    top = list(itertools.islice(lines, _TITLE_LINES))
    header = _find_header(top, name, column)
    return (row[header.place] if row else "" for _, row in _rows(top, lines, name, header))


def read_rows(lines: Iterator[str], name: str, spellings: Sequence[str]) -> Iterator[tuple[int, list[tuple[str, str]]]]:
    """Each row's line, and its cells with their columns' names. The header names a column in one of `spellings`."""
    top = list(itertools.islice(lines, _TITLE_LINES))
    column = next((column for line in top for column in spellings if _naming(line, column)[1]), None)
    if column is None:
        first = next((line.strip() for line in top if line.strip()), "")
        raise ValueError(f"{name} has no header with a column {spellings[0]!r}; it begins {first[:100]!r}")
    header = _find_header(top, name, column)
    names = [cell.strip('"') for cell in _stripped(header.cells)]
    for number, row in _rows(top, lines, name, header):
        if any(_stripped(row)):
            yield number, list(itertools.zip_longest(names, row, fillvalue=""))


def _rows(top: list[str], lines: Iterator[str], name: str, found: _Header) -> Iterator[tuple[int, list[str]]]:
    """The rows under the header, each with its first line's number."""
    skipped, header, index, delimiter = found
    names = _stripped(header)
    alone = sum(map(bool, names)) == 1
    body = itertools.chain(top[skipped:], lines)
    rows = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=header[-1].startswith(" "))
    start, widths, blanks = skipped + 1, set[int](), 0
    try:
        for row in rows:
            cells = _stripped(row)
            if not any(cells) and row != [""]:
                blanks += alone  # in a lone column it is an empty text, unless only such rows follow
            # Joined files repeat their header. In a lone column that is a text, unless a byte-order mark leads it.
            elif cells != names or (alone and not row[0].startswith("\ufeff")):
                widths.add(max(len(row), len(header)))
                shifted = len(widths) > 1 and index < len(header) - 1  # into a last column that is often empty
                if len(row) <= index or any(cells[len(header) :]) or shifted:
                    count = len(row) if len(row) != len(header) else f"an earlier row has {max(widths)}"
                    raise ValueError(
                        f"{name}, line {start}: {count} fields under {len(header)} columns; "
                        f"quote text that holds {delimiter!r}"
                    )
                if delimiter == "\t" and _holds_whole_rows(row):
                    raise csv.Error("a quote runs on into other rows")
                if blanks:
                    yield from itertools.repeat((start, []), blanks)
                yield start, row
                blanks = 0
            start = skipped + rows.line_num + 1
    except csv.Error as error:
        reason = "text follows a closing quote" if "expected after" in str(error) else error
        raise ValueError(
            f"{name}, line {start}: {reason}. A field that begins with a quote must end with one, and have the quotes "
            "inside it doubled; or save the texts as .jsonl"
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip().removeprefix("\ufeff") for cell in cells]


def _holds_whole_rows(row: list[str]) -> bool:
    """Whether each line of a tab-separated record is a row by itself, as where a stray quote has joined several."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(row) - 1 and line[:1] != "\t" for line in lines)


def _naming(line: str, column: str) -> tuple[list[str], list[int], str]:
    """The line's cells, those that name the column, and the delimiter under which some do."""
    for delimiter in DELIMITERS:
        cells = _cells(line, delimiter)
        names = [name.strip().strip('"') for name in cells]
        matches = [i for i, name in enumerate(names) if name == column]
        if matches := matches or [i for i, name in enumerate(names) if name.casefold() == column.casefold()]:
            return cells, matches, delimiter
    return [], [], ""


def _find_header(top: list[str], name: str, column: str) -> _Header:
    """The first of the file's top lines that names the column, and is not a title."""
    above: list[str] = []
    for number, line in enumerate(top, 1):
        cells, matches, delimiter = _naming(line, column)
        if len(matches) > 1:
            raise ValueError(f"{name}, line {number}: {len(matches)} columns are named {column!r}")
        if matches and not _is_title(cells, top[number:], delimiter):
            titles = (_cells(title, delimiter) for title in above)
            fields = max((sum(bool(cell[:1].strip()) for cell in title) for title in titles), default=0)
            if fields >= len(cells) > 1:  # a comma in a title has a space after it
                raise ValueError(
                    f"{name} has no column {column!r} in its first full row, though line {number} names it; "
                    f"it begins {above[0][:100]!r}. Name another column, or remove the lines above the header"
                )
            header = _Header(number, cells, matches[0], delimiter if len(cells) > 1 else "\x1f")  # nothing splits one
            _refuse_second_header(header, top, name, column)
            return header
        if line.strip():
            above.append(line.strip())
    first = above[0][:100] if above else ""
    raise ValueError(f"{name} has no column {column!r}; it begins {first!r}. Name the one with the text as column")


def _is_title(cells: list[str], below: list[str], delimiter: str) -> bool:
    """A spreadsheet saves a title as one cell and then empty ones, above rows that are fuller."""
    if len(cells) == 1 or any(_stripped(cells[1:])):
        return False
    return any(sum(map(bool, _stripped(row))) > 1 for row in csv.reader(below, delimiter=delimiter))


def _refuse_second_header(header: _Header, top: list[str], name: str, column: str) -> None:
    """Refuses a header that may be a title, if the next row may be the header."""
    filled = ((n, line) for n, line in enumerate(top, 1) if n > header.line and line.strip(DELIMITERS + " \n"))
    number, line = next(filled, (0, ""))
    cells, matches, _ = _naming(line, column)
    if len(header.cells) == 1:
        doubtful = any(not cells[match].startswith(" ") for match in matches)  # in a sentence, a space follows a comma
    else:
        plain = header.cells[header.place].strip() == column and header.cells[-1].strip()
        doubtful = not plain and matches not in ([], [header.place])
    if doubtful:
        raise ValueError(f"{name}: lines {header.line} and {number} both name {column!r}; keep only the header")
