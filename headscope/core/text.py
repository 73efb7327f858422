"""Names as they are shown and saved."""

import os
import re
import unicodedata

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


def model_name(source: str | os.PathLike[str]) -> str:
    """A hub name whole, and of a folder only its own name: the path to it may be private."""
    name = os.fspath(source)
    if name and (os.path.isdir(name) or not _HUB_NAME.fullmatch(name)):
        name = os.path.basename(os.path.abspath(name))
    return printable(name)
