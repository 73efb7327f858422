"""Reading a user's text file line by line."""

import os
from pathlib import Path


def numbered_lines(path: str | os.PathLike[str]) -> list[tuple[str, str]]:
    """Each line, after its place as an error message names it."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{os.fspath(path)} is not UTF-8 text ({error}); save it as UTF-8") from None
    return [(f"line {number} of {os.fspath(path)}", line) for number, line in enumerate(text.split("\n"), 1)]
