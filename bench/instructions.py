"""Prints the Triton kernels' machine instructions for each logit, as one JSON object. It needs no GPU.

A key is chip:dtype:head size:loop, and a value is the loop's length over the logits that a thread has in one tile.

    none, nine     the fused pass's unmasked loop, with no scores and with all nine
    edge           its masked loop, with all nine
    targets        the product that gives a single-key score; a row takes BLOCK_M of its logits for each such score
    matches        the second pass's unmasked loop, for each pair of equal tokens: the copy and its successor
    matches_edge   its masked loop, likewise
    streak         the same pair where the copies stand side by side, so that one logit serves both scores

With `--text FILE`, the keys end in a length instead, and give all the instructions of all the launches over the
causal logits, on the file's first GPT-2 tokens. Code outside the loops counts once, as if no branch skipped any of
it, and streaks count as ordinary copies.
"""

import argparse
import json
from pathlib import Path

import torch

from compile_triton import compile_launch, launches, machine_code, tile_loops
from headscope_kernels.attention.copies import index_copies

SHAPES = ("bfloat16:64", "bfloat16:128", "bfloat16:256", "float32:64", "float32:128")
CASES = [f"{chip}:{shape}" for chip in (80, 90) for shape in SHAPES]
LENGTHS = (4096, 8192, 16384, 32768)
SINGLE_KEY_SCORES = 4
TARGETS = 3  # after the fused pass's unmasked loop, its masked one, and the one for values that are not finite
STREAK, COPIES, SUCCESSORS = 0, 2, 4  # the second pass's unmasked loops; each has its masked one next


class Kernel:
    """One compiled kernel's instructions, summed over a program's threads."""

    def __init__(self, case, name):
        launch = next(launch for launch in launches(case) if launch.kernel.__name__ == name)
        compiled, (self.rows, self.keys, warps, _) = compile_launch(launch), launch.tiling
        loops, threads = tile_loops(compiled), 32 * warps
        exponentials = sum("MUFU.EX2" in text for text in loops[0]) * threads
        if exponentials // (self.rows * self.keys) != 1:
            raise RuntimeError(f"the first loop of {name} in {case} does not take one tile at a time")
        self.loops = [len(loop) * threads for loop in loops]
        self.rest = len(machine_code(compiled)) * threads - sum(self.loops)

    def per_logit(self, loop):
        return self.loops[loop] / (self.rows * self.keys)

    def sweep(self, first, stop, loop=0):
        """The instructions in an unmasked loop and its masked one, for rows with these ranges of keys."""
        total = 0
        for low, high in zip(first.split(self.rows), stop.split(self.rows), strict=True):
            low, high = low[low < high].tolist(), high[low < high].tolist()
            if low:
                tiles = -((min(low) - max(high)) // self.keys)
                inner = max((min(high) - min(low)) // self.keys + (min(low) - max(low)) // self.keys, 0)
                total += inner * self.loops[loop] + (tiles - inner) * self.loops[loop + 1]
        return total


def kernels(case):
    plain, scored = (Kernel(f"{case}:{scores}", "rows_kernel") for scores in ("none", "nine"))
    return plain, scored, Kernel(f"{case}:nine", "matches_kernel")


def loop_counts(case):
    plain, scored, matches = kernels(case)
    return {
        "none": plain.per_logit(0),
        "nine": scored.per_logit(0),
        "edge": scored.per_logit(1),
        "targets": scored.per_logit(TARGETS),
        "matches": matches.per_logit(COPIES) + matches.per_logit(SUCCESSORS),
        "matches_edge": matches.per_logit(COPIES + 1) + matches.per_logit(SUCCESSORS + 1),
        "streak": matches.per_logit(STREAK),
    }


def text_counts(case, tokens):
    plain, scored, matches = kernels(case)
    counts = {}
    for length in (length for length in LENGTHS if length <= len(tokens)):
        causal = torch.zeros(length, dtype=torch.int64), torch.arange(1, length + 1)
        first, stop = index_copies(tokens[None, :length], 0, length).runs[0].unbind(1)
        parts = {
            "none": plain.sweep(*causal) + plain.rest * length / plain.rows,
            "fused": scored.sweep(*causal) + scored.rest * length / scored.rows,
            "targets": SINGLE_KEY_SCORES * scored.loops[TARGETS] * length / scored.keys,
            "matches": matches.rest * length / matches.rows
            + sum(matches.sweep(first, stop, loop) for loop in (COPIES, SUCCESSORS)),
        }
        parts["nine"] = parts["fused"] + parts["targets"] + parts["matches"]
        parts["matching_percent"] = 100 * int((stop - first).sum())
        counts |= {f"{name}:{length}": count / int(causal[1].sum()) for name, count in parts.items()}
    return counts


def gpt2_tokens(path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    return torch.tensor(tokenizer(path.read_text("utf-8"), verbose=False).input_ids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help="chip:dtype:head size")
    parser.add_argument("--text", type=Path)
    args = parser.parse_args()
    tokens = gpt2_tokens(args.text) if args.text else None
    table = {}
    for case in args.cases:
        counts = loop_counts(case) if tokens is None else text_counts(case, tokens)
        table |= {f"{case}:{name}": round(count, 2) for name, count in counts.items()}
    print(json.dumps(table, indent=1))
