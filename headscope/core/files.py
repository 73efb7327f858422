"""Writing files whole or not at all."""

import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def check_writable(path: str | os.PathLike[str], inputs: Iterable[str | None] = ()) -> None:
    """Worth calling before long work. `inputs` are files that the work reads, and must not replace."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it is a folder or a device; name a file")
    if any(name and Path(name).resolve() == target for name in inputs):
        raise ValueError(f"cannot write {os.fspath(path)}: it is the input; name another file")


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path to write to. It replaces `path` when the block ends, unless the block fails."""
    check_writable(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        temporary.touch(0o600 if target.exists() else 0o666)
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        temporary.chmod(mode | stat.S_IWUSR)  # safetensors writes a new file, which only its owner can read
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
