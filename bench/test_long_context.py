"""Time and peak memory against length, each in a fresh process. Run with -s to see the memory.

The model has the width and heads of Pythia-70m (512, 8) and two layers: memory does not depend on the depth.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest


def kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(length, case):
    import torch
    import transformers

    import headscope

    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 8}
    window = 512 if case == "window" else None
    model = transformers.MistralModel(
        transformers.MistralConfig(vocab_size=1000, num_hidden_layers=2, sliding_window=window, **shape)
    )
    ids = torch.randint(3, 1000, (2 if case == "padded" else 1, length))
    mask = torch.ones_like(ids)
    mask[1:, : length * 3 // 4] = 0
    headscope.score_heads(model, ids[:, :64])
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = kilobytes("VmRSS"), time.perf_counter()
    headscope.score_heads(model, {"input_ids": ids, "attention_mask": mask}, progress=False)
    return {"seconds": time.perf_counter() - start, "megabytes": (kilobytes("VmHWM") - before) / 1000}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("case", ["plain", "padded", "window"])
def test_memory_is_linear(case):
    command = [sys.executable, __file__, case]
    results = {n: json.loads(subprocess.check_output([*command, str(n)])) for n in (1024, 4096, 16384, 65536)}
    for length, result in results.items():
        print(
            f"{case:>7} {length:>6} tokens: {result['seconds']:6.2f} s, {result['megabytes']:5.0f} MB above the model"
        )
    assert results[65536]["megabytes"] < 1500


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[2]), sys.argv[1])))
