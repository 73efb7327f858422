"""The output folder. run.json says which run it belongs to; results.json, written last, says that the run ended."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from headscope.core.files import WriteError, atomic_path, check_writable, is_replaceable
from headscope.studies.catalog import STUDIES

FORMAT = 1
RECORD = "run.json"
RESULTS = "results.json"
CHECKPOINTS = "checkpoints"
STAGE, TRAINING = ".stage.json", ".training.safetensors"  # the endings of the files in there
_REPLACEMENT = ".replacement"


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
def claim_folder(folder: Path, record: dict[str, Any], *, overwrite: bool) -> Iterator[Path]:
    """Holds `folder` for the run that `record` describes, and yields where to work. The same run's files stay.

    A run that overwrites another works aside, and replaces it only once it has finished.
    """
    if folder.exists() and not folder.is_dir():
        raise WriteError(f"{folder} is a file; the results need a folder")
    _refuse_foreign_files(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise WriteError(f"another study is running in {folder}; wait for it or choose another folder") from None
    with lock:
        aside = folder / _REPLACEMENT
        if overwrite and (_is_run(aside, record) or (_holds_work(folder) and not _is_unfinished(folder, record))):
            place = aside
            if aside.exists() and not _is_run(aside, record):
                shutil.rmtree(aside)
        else:
            place = folder
            _refuse_other_run(folder, record)
        (place / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        try:
            write_json(place / RECORD, record)
            yield place
        finally:
            if not _holds_work(place):
                _clear(place)
        if place == aside:
            _move_in(aside, folder, record)


def _move_in(aside: Path, folder: Path, record: dict[str, Any]) -> None:
    """Replaces the folder's run by the finished one. Cut off at any point, it goes on when called again."""
    for figure in _figures(aside):
        if (target := folder / figure.name) not in _figures(folder):
            check_writable(target)
    if not _is_unfinished(folder, record):
        _clear(folder)
    write_json(folder / RECORD, record)
    (folder / CHECKPOINTS).mkdir(exist_ok=True)
    for path in (*_checkpoints(aside), *_figures(aside), aside / RESULTS):
        path.replace(folder / path.relative_to(aside))
    shutil.rmtree(aside)


def _is_run(folder: Path, record: dict[str, Any]) -> bool:
    earlier = read_json(folder / RECORD)
    return earlier is not None and _difference(earlier, record) is None


def _is_unfinished(folder: Path, record: dict[str, Any]) -> bool:
    return _is_run(folder, record) and not (folder / RESULTS).exists()


def _figures(folder: Path) -> list[Path]:
    """Those of the folder's finished run."""
    names = (read_json(folder / RESULTS) or {}).get("figures", [])
    return [path for path in folder.glob("*.png") if path.name in names]


def _checkpoints(folder: Path) -> list[Path]:
    return [path for suffix in (STAGE, TRAINING) for path in (folder / CHECKPOINTS).glob(f"*{suffix}")]


def _holds_work(folder: Path) -> bool:
    return (folder / RESULTS).exists() or bool(_checkpoints(folder))


def _foreign_files(folder: Path) -> list[Path]:
    """In a folder with no run, the files that stand where a study's would."""
    figures = [path for path in folder.glob("*.png") if not (path.is_file() and is_replaceable(path))]
    return [*(folder / CHECKPOINTS).glob("[!.]*"), *figures]


def _refuse_foreign_files(folder: Path) -> None:
    foreign = [path for path in (folder / RESULTS, folder / RECORD) if not read_json(path)]
    if len(foreign) == 2:
        foreign += _foreign_files(folder)
    for path in filter(Path.exists, foreign):
        name = path.relative_to(folder)
        raise WriteError(f"{folder} holds {name}, which no study wrote; move it or choose another folder")


def _refuse_other_run(folder: Path, record: dict[str, Any]) -> None:
    earlier = read_json(folder / RESULTS) or read_json(folder / RECORD)
    if earlier and _holds_work(folder) and (reason := _difference(earlier, record)):
        raise WriteError(
            f"{folder} holds other results ({reason}); choose another folder, or replace them with --overwrite "
            "(overwrite=True in Python)"
        )


def _difference(earlier: dict[str, Any], record: dict[str, Any]) -> str | None:
    """What tells the two runs apart, or None if they are the same run."""
    if isinstance(settings := earlier["settings"], dict):
        earlier = {**earlier, "settings": {**STUDIES[record["study"]].added_settings, **settings}}
    sums = earlier.get("checksums")
    # A checksum that only the earlier run has, such as that of an ablation in force, is a difference too.
    absent = dict.fromkeys(sums) if isinstance(sums, dict) else {}
    return _first_difference(earlier, record | {"checksums": absent | record["checksums"]})


def _first_difference(earlier: dict[str, Any], record: dict[str, Any]) -> str | None:
    for key, here in record.items():
        there = earlier.get(key)
        if isinstance(here, dict) and isinstance(there, dict):
            if reason := _first_difference(there, here):
                return f"{key}: {reason}"
        elif here != there and not (isinstance(there, str) and here == Path(there).name):  # 0.1.0 kept whole paths
            return f"{key} is {there!r} there and {here!r} here"
    return None


def _clear(folder: Path) -> None:
    """Removes what a study wrote, and nothing else."""
    for path in (*_figures(folder), folder / RESULTS, *_checkpoints(folder)):
        path.unlink(missing_ok=True)
    if not _foreign_files(folder):  # beside the user's own files, the record shows that a study may use the folder
        (folder / RECORD).unlink(missing_ok=True)
    with suppress(OSError):
        (folder / CHECKPOINTS).rmdir()
