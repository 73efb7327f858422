"""The output folder. run.json says which run it belongs to; results.json, written last, says that the run ended."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from headscope.files import atomic_path

FORMAT = 1
RECORD = "run.json"
RESULTS = "results.json"
CHECKPOINTS = "checkpoints"


def plain(value: Any, *, keep_nan: bool = False) -> Any:
    """Tensors, arrays, tuples and paths as JSON's types. Unless kept, NaN and infinities become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item, keep_nan=keep_nan) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, keep_nan=keep_nan) for item in value]
    if isinstance(value, float) and not (keep_nan or math.isfinite(value)):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def write_json(path: Path, value: Any, *, keep_nan: bool = False) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(plain(value, keep_nan=keep_nan), indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any] | None:
    """The file's contents if a study wrote it, else None."""
    try:
        contents = json.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, ValueError):
        return None
    return contents if isinstance(contents, dict) and {"format", "study", "settings"} <= contents.keys() else None


@contextmanager
def claim_folder(folder: Path, record: dict[str, Any], *, overwrite: bool) -> Iterator[None]:
    """Holds `folder` for the run that `record` describes. What the same run left there stays, to be resumed."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; the results need a folder")
    if not (read_json(folder / RECORD) or read_json(folder / RESULTS)):
        _refuse_foreign_files(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another study is running in {folder}; wait for it or choose another folder") from None
    with lock:
        if overwrite:
            _clear(folder)
        else:
            _refuse_other_run(folder, record)
        write_json(folder / RECORD, record)
        (folder / CHECKPOINTS).mkdir(exist_ok=True)
        yield


def _refuse_foreign_files(folder: Path) -> None:
    for path in (folder / RESULTS, folder / RECORD, folder / CHECKPOINTS, *folder.glob("*.png")):
        if path.exists():
            raise ValueError(f"{folder} holds {path.name}, which no study wrote; move it or choose another folder")


def _refuse_other_run(folder: Path, record: dict[str, Any]) -> None:
    finished = (folder / RESULTS).exists()
    if not finished and not any((folder / CHECKPOINTS).glob("[!.]*")):
        return  # the earlier run ended before it had anything to keep
    earlier = read_json(folder / (RESULTS if finished else RECORD))
    if reason := _difference(earlier, record) if earlier else f"its {RESULTS} is unreadable":
        raise ValueError(
            f"{folder} holds other results ({reason}); choose another folder, or replace them with --overwrite "
            "(overwrite=True in Python)"
        )


def _difference(earlier: dict[str, Any], record: dict[str, Any]) -> str | None:
    for key, here in record.items():
        there = earlier.get(key)
        if isinstance(here, dict) and isinstance(there, dict):
            if reason := _difference(there, here):
                return f"{key}: {reason}"
        elif here != there:
            return f"{key} is {there!r} there and {here!r} here"
    return None


def _clear(folder: Path) -> None:
    """Removes what a study wrote, and nothing else."""
    figures = (read_json(folder / RESULTS) or {}).get("figures", [])
    if (folder / CHECKPOINTS).exists():
        shutil.rmtree(folder / CHECKPOINTS)
    for path in folder.glob("*.png"):
        if path.name in figures:
            path.unlink()
    (folder / RESULTS).unlink(missing_ok=True)
