"""Compiles the Triton kernels for a chip that need not be present, exactly as the launcher would call them.

    python tests/kernels/compile_triton.py 90 bfloat16:64:all bfloat16:128:extras

prints one JSON line per kernel. A case is dtype:head size:features. Run it without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from headscope_kernels.attention import Logits, PatternRequest, Request, gpu


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launches(capability, dtype, size, features, length):
    def ints(*shape):
        return torch.empty(shape, dtype=torch.int32)

    q, k = (torch.empty(2, length, heads, size, dtype=dtype).transpose(1, 2) for heads in (9, 3))
    single = {"targets": ints(4, 2, length), "max_weight": True}
    nine = {**single, "tokens": ints(2, length), "entropy": True, "distance": True}
    chosen = (ints(2), ints(2, length), ints(2))
    patterns = (PatternRequest(*chosen), PatternRequest(*chosen, 64, 64), PatternRequest(*chosen, top=8))
    extras = {**nine, "spans": ints(1, 2, length, 2), "argmax": True, "exclude_first": True, "patterns": patterns}
    request = Request(**{"none": {}, "single": single, "all": nine, "extras": extras}[features])
    options, ablated = {}, None
    if features == "extras":
        options = {
            "softcap": 30.0,
            "sinks": torch.empty(9),
            "bias": q.new_empty(1, 9, length, length).expand(2, -1, -1, -1),
        }
        ablated = torch.empty(2, 9, length, dtype=torch.bool)
    return gpu.plan(Logits(q, k, ints(2, length, 2), 0.1, **options), k, request, ablated, capability)[2]


def compile_launch(launch):
    return launch.kernel.warmup(grid=(launch.programs,), **launch.arguments)


def spills_in_a_loop(assembly):
    code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", assembly)]
    jumps = [(int(jump[1], 16), address) for address, text in code if (jump := re.search(r"BRA.*0x(\w+)", text))]
    spills = [address for address, text in code if re.search(r"\b(LDL|STL)\b", text)]
    return any(start <= spill <= end for start, end in jumps for spill in spills)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name], text=True
        )
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "spills_in_a_loop": spills_in_a_loop(usage),
        "wgmma": "wgmma" in compiled.asm["ptx"],
        "pipelined": "cp.async" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    capability = int(sys.argv[1])
    triton.runtime.driver.set_active(AbsentGpu(capability))
    for case in sys.argv[2:]:
        dtype, size, features = case.split(":")
        plans = [launches(capability, getattr(torch, dtype), int(size), features, n) for n in (1024, 208)]
        if features != "extras":  # a bias has strides that depend on the length
            plans[1] = launches(capability, getattr(torch, dtype), int(size), features, 203)
        for launch, other_length in zip(*plans, strict=True):
            compiled = compile_launch(launch)
            print(json.dumps({"case": case, **describe(compiled), "reused": compile_launch(other_length) is compiled}))
