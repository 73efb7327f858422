"""Writing files whole or not at all, and never over a file that headscope did not write."""

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from headscope.core.text import printable

PathLike = str | os.PathLike[str]
"""The path of a file or a folder."""

FORMAT_PREFIX = "headscope."  # of "format" in a saved result's metadata
FIGURE_METADATA = {"Software": "headscope"}
_SCRATCH_PREFIX, _SCRATCH_SUFFIX = ".headscope-", ".partial"
_REPORT_OR_FIGURE = re.compile(rb"<!DOCTYPE html>.*<title>headscope report</title>|\x89PNG.*Software\0headscope", re.S)


class WriteError(OSError, ValueError):
    """An OSError, as a failed write is, and a ValueError, as every refusal is."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def is_replaceable(path: Path) -> bool:
    """Whether nothing is there, or an empty file, or a result, report or figure of headscope's."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        start = file.read(1024)
    if not start or _REPORT_OR_FIGURE.match(start):
        return True
    try:
        with safe_open(path, "numpy") as saved:
            return (saved.metadata() or {}).get("format", "").startswith(FORMAT_PREFIX)
    except SafetensorError:
        return False


def check_writable(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> Path:
    """Where the file goes, with `~` and links resolved. `inputs` are files that the work reads.

    Worth calling before long work.
    """
    target = Path(path).expanduser().resolve()
    sources = [Path(name).expanduser() for name in inputs if name]
    if not target.parent.is_dir():
        raise FileNotFoundError(printable(f"cannot write {path}: the folder {target.parent} does not exist"))
    if target.exists() and not target.is_file():
        raise WriteError(f"cannot write {path}: it is a folder or a device; name a file")
    if target.exists() and any(source.exists() and source.samefile(target) for source in sources):
        raise WriteError(f"cannot write {path}: it is the input; name another file")
    if not is_replaceable(target):
        raise WriteError(f"cannot write {path}: it is not one of headscope's results; name another file, or delete it")
    return target


@contextmanager
def atomic_path(target: Path, *, flush_new: bool = True) -> Iterator[Path]:
    """A temporary path to write to. It replaces `target` when the block ends, unless the block fails.

    The file reaches the disk before it replaces another, so that a power cut leaves one of the two whole. If there is
    no other, `flush_new` decides. A path that the user named goes through `check_writable` first.
    """
    folder, name = os.path.split(target)
    try:
        _clear_abandoned(folder)
        # A folder, since safetensors makes a temporary file of its own beside the one that it is given.
        scratch = os.path.join(folder, f"{_SCRATCH_PREFIX}{os.urandom(16).hex()}{_SCRATCH_SUFFIX}")
        with _owning(scratch) as new_file_mode:
            os.mkdir(scratch, 0o700)
            yield (temporary := Path(scratch, name))
            replaces = os.path.exists(target)
            # safetensors makes a file that only its owner can read.
            os.chmod(temporary, (os.stat(target).st_mode if replaces else new_file_mode) | stat.S_IWUSR)
            if replaces or flush_new:
                with open(temporary, "rb+", buffering=0) as written:
                    os.fsync(written)
            temporary.replace(target)
    except (OSError, SafetensorError) as error:
        raise WriteError(f"cannot write {target}: {getattr(error, 'strerror', None) or error}") from error


def _clear_abandoned(folder: str) -> None:
    with suppress(PermissionError):  # a folder may take files and yet not list them
        for name in os.listdir(folder or os.curdir):
            if name.startswith(_SCRATCH_PREFIX) and name.endswith(_SCRATCH_SUFFIX):
                with suppress(OSError), _owning(os.path.join(folder, name), is_new=False):
                    pass  # the lock is free only if its writer was killed


@contextmanager
def _owning(scratch: str, *, is_new: bool = True) -> Iterator[int]:
    """Holds a scratch folder's lock for the block, and then removes both. Gives the lock file's mode."""
    with open(scratch.removesuffix(_SCRATCH_SUFFIX) + ".lock", "ab", buffering=0) as lock:
        # Some network file systems have no locks. There, nobody can take another's folder for abandoned.
        with suppress(OSError) if is_new else nullcontext():
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield os.fstat(lock.fileno()).st_mode
        finally:
            try:
                os.rmdir(scratch)
            except OSError:
                shutil.rmtree(scratch, ignore_errors=True)
            with suppress(FileNotFoundError):
                os.unlink(lock.name)
