"""The stage of gpu.py that times each kernel alone in other tilings, beside the one in the launcher's settings."""

from functools import partial

from triton.runtime.errors import OutOfResources

from gpu_rows import Row, Shape, milliseconds, prepared
from headscope_kernels.attention.gpu.launches import plan
from headscope_kernels.attention.gpu.settings import Tiling, chip_of

HALF = [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 4), (64, 64, 4, 3), (64, 128, 4, 2)]
FLOAT32 = [(128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 3), (128, 16, 8, 2), (64, 64, 4, 1), (64, 32, 4, 2)]
REVISITS = [(64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3), (128, 64, 8, 3)]
SWEEPS = [  # the most useful first, in case time runs out
    ("rows_kernel", Shape("bfloat16", 128, 16384), HALF),
    ("rows_kernel", Shape("bfloat16", 64, 16384), [*HALF, (128, 64, 4, 3)]),
    ("matches_kernel", Shape("bfloat16", 128, 16384), REVISITS),
    ("rows_kernel", Shape("bfloat16", 128, 4096), HALF),
    ("rows_kernel", Shape("bfloat16", 64, 4096), HALF),
    ("matches_kernel", Shape("bfloat16", 128, 4096), REVISITS),
    ("rows_kernel", Shape("float32", 64, 8192), FLOAT32),
    ("rows_kernel", Shape("float32", 128, 8192), FLOAT32),
    ("rows_kernel", Shape("bfloat16", 256, 8192), [(128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 3), (64, 32, 4, 2)]),
]


def time_kernel(options, kernel, shape, tiling):
    """The launches before it run once, as they are, to give it its inputs."""
    q, k, v, tokens = shape.operands(options)
    logits, request = prepared(q, k, tokens)
    for launch in plan(logits, v, request, None, chip_of(q.device))[2]:
        chosen = launch.kernel.__name__ == kernel
        grid, arguments = launch.tiled(tiling if chosen and tiling else launch.tiling)
        call = partial(launch.kernel[grid], **arguments)
        try:
            if chosen:
                return milliseconds(call, options)
            call()
        except OutOfResources as error:
            return f"does not fit: {error.name}"
    raise ValueError(f"no launch of {kernel}")


def sweep(options):
    for kernel, shape, tilings in SWEEPS:
        run = partial(time_kernel, options, kernel, shape)
        yield Row(f"{kernel}, {shape}", "as set", partial(run, None))
        for tiling in tilings:
            what = "{} x {}, {} warps, {} stages".format(*tiling)
            yield Row(f"{kernel}, {shape}", what, partial(run, Tiling(*tiling)))
