"""Names as they are shown and saved."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterable

_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of some scripts and emoji
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def printable(value: object) -> str:
    """Spells out control characters, which a terminal would obey or which reorder text. Newlines and tabs stay."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(
        escaped(c) if unicodedata.category(c) in ("Cc", "Cf", "Cs") and c not in "\n\t" + _JOINERS else c for c in text
    )


def unknown_score(name: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(name), known, 1)
    return f"unknown score {name!r}; {f'did you mean {close[0]!r}? ' if close else ''}choose from {', '.join(known)}"


def model_name(source: str | os.PathLike[str]) -> str:
    """A hub name whole, and of a folder only its own name: the path to it may be private."""
    name = os.fspath(source)
    if name and (os.path.isdir(name) or not _HUB_NAME.fullmatch(name)):
        name = os.path.basename(os.path.abspath(name))
    return printable(name)
