"""The refusal of a result that does not fit holds under a process's and a container's limit."""

import sys

import psutil
import pytest

import headscope
from headscope.core import memory
from tiny import build, random_ids

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")


@pytest.mark.parametrize(("kind", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_pattern_above_the_limit_of_the_process_is_refused(kind, used):
    model, process, kind = build("gpt2", {"n_positions": 4096}), psutil.Process(), getattr(psutil, kind)
    headscope.score_heads(model, random_ids(8))
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), used) + 5 * 10**8, before[1]))
    try:
        with pytest.raises(ValueError, match=r"would take 1\.6 GB, and 0\.5 GB are free"):
            headscope.attention_patterns(model, random_ids(4096))
    finally:
        process.rlimit(kind, before)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job\n",
            {
                "pod/job/memory.max": "max\n",
                "pod/memory.max": "1000\n",
                "pod/memory.current": "700\n",
                "pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
            },
        ),
        (
            "5:cpu,cpuacct:/\n4:memory:/docker/hidden\n0::/\n",
            {
                "memory/memory.limit_in_bytes": "1000\n",
                "memory/memory.usage_in_bytes": "700\n",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
            },
        ),
    ],
)
def test_a_containers_limit_counts_and_its_cached_files_are_free(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.free_bytes() == 500
