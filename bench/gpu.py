"""Times the Triton kernel beside its peers, on real models' shapes with random weights, and prints one table.

`--device cpu --shrink 64` tries the script itself without a GPU.
"""

import argparse
import statistics
import time
from functools import partial

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import headscope
import peers

SHAPES = {"Llama-3.2-1B": (32, 8, 64), "Llama-3-8B": (32, 8, 128)}  # heads, KV heads, head size
LENGTHS = (4096, 16384, 131072)
EAGER_UP_TO = 16384


def flash(*tensors):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return peers.sdpa(*tensors)


def milliseconds(function, rounds=5):
    """The median, after a round that compiles; NaN if memory runs out."""
    times = []
    try:
        for _ in range(rounds + 1):
            start = time.perf_counter()
            function()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start))
    except torch.OutOfMemoryError:
        return float("nan")
    return statistics.median(times[1:])


def row(label, *times):
    """The first time is flash attention's, and the others are also shown as multiples of it."""
    cells = [f"{t:10.2f} {t / times[0]:5.2f}x" if t == t else f"{'-':>17}" for t in times]
    print(f"{label:<34}", *cells)


def time_op(device, shrink):
    for name, (heads, kv_heads, size) in SHAPES.items():
        for length in LENGTHS:
            tensors = peers.operands(1, heads, kv_heads, length // shrink, size, torch.bfloat16, device)
            ours = [partial(headscope.attention, scores=scores) for scores in ((), peers.SINGLE_KEY, None)]
            times = [milliseconds(partial(tool, *tensors)) for tool in (flash, *ours, peers.flash_and_gathers)]
            eager = milliseconds(partial(peers.chunked_eager, *tensors, 1024), 2) if length <= EAGER_UP_TO else None
            row(f"op, {name}, {length // shrink}", *times, eager or float("nan"))


def time_model(device, shrink):
    width, layers = 4096 // shrink, max(32 // shrink, 2)
    config = transformers.LlamaConfig(
        vocab_size=128256 // shrink,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device(device):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    for length in (LENGTHS[0], LENGTHS[-1]):
        ids = torch.randint(3, 1000, (1, length // shrink), device=device)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            bare = milliseconds(partial(model, ids, use_cache=False), 1)
        times = [
            milliseconds(partial(headscope.score_heads, model, ids, scores=scores, progress=False), 1)
            for scores in (peers.SINGLE_KEY, None)
        ]
        row(f"whole model, Llama-3-8B, {length // shrink}", bare, float("nan"), *times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide lengths and widths by this")
    args = parser.parse_args()
    print(torch.cuda.get_device_name(args.device) if args.device != "cpu" else "CPU", "- bfloat16, milliseconds")
    columns = (
        "flash, no scores",
        "ours, no scores",
        "ours, single-key",
        "ours, all nine",
        "flash + gathers",
        "chunked eager",
    )
    print(" " * 34, *(f"{column:>17}" for column in columns))
    with torch.no_grad():
        time_op(args.device, args.shrink)
        time_model(args.device, args.shrink)
