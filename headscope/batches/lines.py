"""The lines of a UTF-8 file: one at a time as text, or many at a time as bytes."""

import codecs
import io
import itertools
import sys
from collections.abc import Iterator

import numpy as np

PIECE = 2**20  # the most characters of one line that `Lines.read` returns
_BLOCK = 2**19  # the most bytes that are read from the file at once
_NEWLINE, _RETURN = b"\n\r"


class Lines:
    """Reads a file as Python's text mode does, but also shows the bytes, which are faster to search than to decode.

    It never waits on a pipe for more than the line that is asked for.
    """

    def __init__(self, file: io.RawIOBase, name: str) -> None:
        self.name = name  # the file's, for messages
        self.count = 0  # of the lines that were read
        self._blocks = _blocks(file)
        self._data, self._at = b"", 0  # the unread bytes start at `_at`
        self.fill(PIECE)
        if self._data.startswith(codecs.BOM_UTF8):
            self._at = len(codecs.BOM_UTF8)

    def __iter__(self) -> Iterator[str]:
        return iter(self.read_line, "")

    def read_line(self) -> str:
        """The next line, however long it is."""
        return self._take(self._line_end(sys.maxsize))

    def read(self, size: int = 0) -> str:
        """Whole lines of at most `size` bytes in all. If there is none: one line, or a piece of a very long one."""
        if end := self._data.rfind(b"\n", self._at, self._at + max(size, 0)) + 1:
            count = np.count_nonzero(np.frombuffer(self._data, np.uint8)[self._at : end] == _NEWLINE)
            return self._take(end, int(count))
        end = self._line_end(4 * PIECE)  # a character has up to 4 bytes
        if end - self._at > PIECE:
            piece = self._data[self._at : end].decode(errors="surrogateescape")[:PIECE]
            end = self._at + len(piece.encode(errors="surrogateescape"))
        return self._take(end)

    def top(self, count: int, *, whole: bool) -> list[str]:
        """The file's first lines, or pieces of lines. They stay unread."""
        found = list(itertools.islice(iter(self.read_line if whole else self.read, ""), count))
        self._data, self._at, self.count = "".join(found).encode() + self.unread(), 0, 0
        return found

    def undecoded(self) -> Iterator[io.BytesIO]:
        """The remaining lines in groups, unchecked and uncounted."""
        while self._line_end(sys.maxsize) > self._at:
            start, self._at = self._at, self._data.rfind(b"\n", self._at) + 1 or len(self._data)
            yield io.BytesIO(self._data[start : self._at])

    def unread(self) -> bytes:
        """What has come from the file and is not read yet, unchecked. It may end inside a line."""
        return self._data[self._at :]

    def skip(self, size: int, count: int) -> None:
        """Marks `count` lines of `size` bytes in all as read."""
        self._at += size
        self.count += count

    def fill(self, limit: int) -> bool:
        """Takes in more of the file, until another line ends or `limit` bytes are unread. Returns whether any came."""
        parts = [unread := self.unread()]
        size = len(unread)
        while size < limit and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            size += len(block)
            if b"\n" in block:
                break
        self._data, self._at = b"".join(parts), 0
        return size > len(unread)

    def _line_end(self, limit: int) -> int:
        if end := self._data.find(b"\n", self._at) + 1:
            return end
        self.fill(limit)
        return self._data.find(b"\n") + 1 or len(self._data)

    def _take(self, end: int, count: int = 0) -> str:
        text = decoded(self._data[self._at : end], self.name, self.count + 1)
        self._at = end
        self.count += count or text.endswith("\n")
        return text


def is_text(string: str) -> bool:
    return "\0" not in string and (string.isascii() or string.encode(errors="replace").decode() == string)


def decoded(data: bytes, name: str, number: int) -> str:
    """The text of some lines of the file `name`, the first of which has this number."""
    try:
        if 0 not in data:
            return data.decode()
    except UnicodeDecodeError:
        pass
    number += [*map(is_text, data.decode(errors="surrogateescape").split("\n"))].index(False)
    raise ValueError(f"{name}, line {number}: not UTF-8 text, or it holds a NUL; save the file as UTF-8")


def _blocks(file: io.RawIOBase) -> Iterator[bytes]:
    """The file's bytes, with a newline in place of each Windows or old Mac line end."""
    ends_in_return = False
    while block := file.read(_BLOCK):
        block = block.removeprefix(b"\n") if ends_in_return else block
        ends_in_return = block.endswith(b"\r")
        if _RETURN in block:
            codes = np.frombuffer(block, np.uint8)
            if ends_in_return or ((codes[:-1] == _RETURN) & (codes[1:] != _NEWLINE)).any():
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            else:
                block = block.replace(b"\r", b"")  # a search for one byte is many times faster than for two
        yield block
