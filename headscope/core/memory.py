"""How much more memory this process may take."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# controller (none in version 2) -> the files of its limit and its usage, and the prefix of its totals in memory.stat
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_bytes(device: torch.device | None = None) -> int:
    """What a GPU has left; or the least of what the machine, the container and the process have left."""
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limited = [*_left_to_process(), *_left_to_groups()] if sys.platform == "linux" else []
    return max(0, min([psutil.virtual_memory().available, *limited]))


def _left_to_process() -> Iterator[int]:
    """Under `ulimit -v` and `ulimit -d`."""
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - taken


def _left_to_groups() -> Iterator[int]:
    """Under the process's control group and each group above it. Cached files count as free: the kernel drops them."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _GROUP_FILES:
            continue
        limit, usage, prefix = _GROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (_GROUPS / controller / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # a group that is hidden from the container, or whose limit is "max"
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
