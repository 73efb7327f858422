"""Greedy continuations through the model's own KV cache. What all the prompts of a pass begin with is run once.

There is no padding: a row that is still inside its prompt is fed that prompt's next token. So every family numbers
its positions rightly, and nothing in a generation config can make the decoding other than greedy.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headscope.batches.layout import Feed, Layout, Prompt
from headscope.core.transfers import to_device
from headscope.engine.branches import Ids, common_length
from headscope.engine.runner import Runner

Finished = Callable[[list[int]], bool]


@torch.no_grad()
def continue_greedily(runner: Runner, prompts: Sequence[Ids], limit: int, finished: Finished) -> list[list[int]]:
    """Each prompt's new tokens: `limit` of them, or fewer if `finished` says so or the model's positions run out."""
    anatomy, shortest = runner.anatomy, min(map(len, prompts))
    shared = min(common_length(min(prompts), max(prompts)), shortest - 1)
    lengths = torch.tensor([[len(prompt)] for prompt in prompts])
    rows, active = [list(prompt) for prompt in prompts], list(range(len(prompts)))
    whole = list(map(Prompt, prompts))
    parameters = anatomy.model_arguments
    options: dict[str, Any] = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})
    cache_name = "cache" if "cache" in parameters else "past_key_values"  # renamed within transformers 5

    rope = getattr(anatomy.config, "rope_parameters", None) or {}
    # Past this length LongRoPE turns every key by other angles, so the cached ones no longer hold.
    short = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None

    def step(fed: list[int], start: int, stop: int, cache: Any) -> tuple[list[int], Any]:
        if anatomy.whole_rows or (short and start <= short < stop):
            start, cache = 0, None
        ids, mask = torch.tensor([rows[row][start:stop] for row in fed]), torch.ones(len(fed), stop, dtype=torch.long)
        keys = Layout(torch.arange(stop).expand_as(mask), lengths[fed]).with_prompts([whole[row] for row in fed])
        queries = dataclasses.replace(keys, positions=keys.positions[:, start:])
        feed = Feed({"input_ids": ids, "attention_mask": mask}, queries, keys=keys)
        output = runner.run_unseen(feed, **options, **{cache_name: cache})
        caches = [value for value in output.values() if hasattr(value, "reorder_cache")]
        if not caches:
            raise ValueError(f"{anatomy.name} keeps no cache, which generating needs")
        return output.logits[:, -1].argmax(1).tolist(), caches[0]

    cache, start = None, 0
    if shared and len(prompts) > 1 and runner.can_share_tokens:
        cache, start = step([0], 0, shared, None)[1], shared
        cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long, device=anatomy.device))
    stop = shortest
    while active:
        guesses, cache = step(active, start, stop, cache)
        going = []
        for place, (row, best) in enumerate(zip(active, guesses, strict=True)):
            if len(rows[row]) == stop:
                rows[row].append(best)
            new = rows[row][len(prompts[row]) :]
            if not new or not (len(new) >= limit or stop == anatomy.max_length or finished(new)):
                going.append(place)
        if 0 < len(going) < len(active):
            cache.reorder_cache(to_device(torch.tensor(going), anatomy.device))
        active, start, stop = [active[place] for place in going], stop, stop + 1
    return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]
