"""The Triton kernels compile for real chips, within their limits. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from routes import needs_triton

SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # per block
CASES = {
    75: ["float16:128:all"],
    80: ["bfloat16:64:all", "bfloat16:128:all", "bfloat16:256:all"],
    89: ["bfloat16:128:single", "float32:256:all"],
    90: ["bfloat16:64:all", "bfloat16:128:all", "bfloat16:256:all", "bfloat16:128:extras", "float32:64:all"],
}


@needs_triton
@pytest.mark.parametrize("chip", CASES)
def test_kernels_fit_the_chip(chip):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), str(chip), *CASES[chip]]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(CASES[chip])
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[chip], kernel
        assert kernel["reused"], f"another length compiles it again: {kernel}"
        assert not (kernel["spills_in_a_loop"] and re.fullmatch(r"bfloat16:\d+:(all|single)", kernel["case"])), kernel
        if kernel["case"].startswith("bfloat16"):
            assert kernel["wgmma"] == (chip == 90), kernel
            assert kernel["pipelined"] or kernel["kernel"] != "rows_kernel", kernel
