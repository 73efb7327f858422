"""One column out of many rows of a table at once, where nothing about the rows is unusual.

Regular rows are UTF-8, have equally many fields, and have quotes only around a field or doubled inside one. All other
rows are left to the standard library's parser, which also finds their faults. pandas and Arrow cannot do this job,
since they read `"Hello," she said` as a text without its quotes.
"""

from typing import NamedTuple

import numpy as np

_QUOTE, _NEWLINE, _TAB, _SPACE = b'"\n\t '
_LAST_ASCII = 127


class Rows(NamedTuple):
    texts: list[str]
    size: int  # in bytes
    lines: int
    doubtful: list[str]  # the whole rows whose text is blank or is the column's name


def regular_rows(block: bytes, delimiter: str, width: int, place: int, column: str) -> Rows | None:
    """The whole rows that `block` starts with, or None unless they are regular. `place` is the column's index."""
    if 0 in block:
        return None
    codes = np.frombuffer(block, np.uint8, block.rfind(b"\n") + 1)
    is_mark = codes == _QUOTE
    is_mark |= codes == ord(delimiter)
    is_mark |= codes == _NEWLINE
    marks = _places(is_mark)
    kinds = codes.take(marks)
    is_quote = kinds == _QUOTE

    quotes = marks.compress(is_quote)
    before = codes.take(quotes - 1)  # before the first byte stands the last, a newline
    if ord(delimiter) in before or _NEWLINE in before:
        # Quotes open and close in turn. A doubled one closes its field and opens it again at once.
        opening, closing = quotes[::2], quotes[1::2]
        if not (is_mark.take(opening - 1).all() and is_mark.take(closing + 1).all()):
            return None
        is_text, doubled = np.logical_xor.accumulate(is_quote) | is_quote, closing[codes.take(closing + 1) == _QUOTE]
    else:  # no field begins with a quote, so all of them are text
        is_text, doubled = is_quote, quotes[:0]
    if ord(delimiter) == _TAB and _TAB in kinds.compress(is_text):  # a stray quote may have joined two rows
        return None

    field_ends = marks.compress(~is_text)
    last_fields = (codes.take(field_ends) == _NEWLINE).nonzero()[0]
    if not len(last_fields):
        return Rows([], 0, 0, [])
    if (last_fields != np.arange(width - 1, width * len(last_fields), width)).any():
        return None
    bounds = np.concatenate([[0], field_ends[: last_fields[-1] + 1] + 1])  # field i is bounds[i] : bounds[i + 1] - 1
    size = int(bounds[-1])
    starts, stops = bounds[place:-1:width], bounds[place + 1 :: width] - 1
    has_quotes = codes.take(starts) == _QUOTE
    starts, stops = starts + has_quotes, stops - has_quotes
    try:
        texts = _texts(block, codes[:size], starts, stops, doubled)
    except UnicodeDecodeError:
        return None

    first = codes.take(starts)
    suspects = (starts == stops) | (first <= _SPACE) | (first > _LAST_ASCII) | (first == column.encode()[0])
    doubtful = [
        block[bounds[row * width] : bounds[(row + 1) * width]].decode()
        for row in suspects.nonzero()[0].tolist()
        if texts[row].strip().removeprefix("\ufeff") in ("", column)
    ]
    return Rows(texts, size, int(np.count_nonzero(kinds[: marks.searchsorted(size)] == _NEWLINE)), doubtful)


def _places(mask: np.ndarray) -> np.ndarray:
    """`flatnonzero` in two steps. Their masks are dense, and on those it has no branch to mispredict."""
    octets = np.packbits(mask)
    filled = (octets != 0).nonzero()[0]
    bits = np.unpackbits(octets.take(filled)).view(bool).nonzero()[0]
    return filled.take(bits >> 3) * 8 + (bits & 7)


def _texts(block: bytes, codes: np.ndarray, starts: np.ndarray, stops: np.ndarray, doubled: np.ndarray) -> list[str]:
    """Each block[start:stop], without the bytes at `doubled`. It checks that all of the rows, `codes`, are UTF-8."""
    is_ascii = block.isascii()
    if not is_ascii:
        edges = np.concatenate([[0], np.stack([starts, stops], 1).ravel()])
        if np.maximum.reduceat(codes, edges)[::2].max() > _LAST_ASCII:  # outside the texts, which are decoded below
            block[: len(codes)].decode()
    if len(doubled):
        block = _without(block, doubled)
        starts, stops = starts - doubled.searchsorted(starts), stops - doubled.searchsorted(stops)
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    if is_ascii:
        text = block.decode()
        return [text[start:stop] for start, stop in spans]
    return [block[start:stop].decode() for start, stop in spans]


def _without(block: bytes, places: np.ndarray) -> bytes:
    """`block` holds no NUL. Removing that one byte is 20 times faster than replacing a pair of quotes."""
    codes = np.frombuffer(block, np.uint8).copy()
    codes[places] = 0
    return codes.tobytes().replace(b"\0", b"")
