"""HeadScores as safetensors files. The format is described in docs/scores.md."""

import dataclasses
import json
import os
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from headscope.core.devices import cpu_by_default
from headscope.core.files import atomic_path, check_writable
from headscope.core.heads import Head
from headscope.core.text import printable
from headscope.scores.patterns import PatternMaps, TopKeys
from headscope.scores.results import HeadScores
from headscope.scores.tally import Places, Tally

FORMAT = "headscope.HeadScores"
FORMAT_VERSION = 1
_PATTERN_LAYOUT = ("ids", "queries", "query_ids")


def save(scores: HeadScores, path: str | os.PathLike[str]) -> None:
    groups: dict[str, dict[str, Tensor]] = {
        "scores": dict(scores),  # for other readers: `load` derives them from the tally
        "tally": vars(scores._tally),
        "per_token": scores.per_token,
        "places": vars(scores._places) if scores._places else {},
    }
    header: dict[str, Any] = {"names": list(scores), "info": scores.info, "patterns": None}
    if isinstance(patterns := scores.patterns, PatternMaps):
        header["patterns"] = {"heads": list(patterns), "kind": patterns.kind, "pool": patterns.pool}
        top = patterns.kind == "top_keys"
        groups["patterns"] = {repr(head): kept.weights if top else kept for head, kept in patterns.items()}
        groups["top_keys"] = {repr(head): kept.keys for head, kept in patterns.items() if top}
        groups["layout"] = {name: getattr(patterns, name) for name in _PATTERN_LAYOUT}
    tensors = {f"{group}/{name}": x.contiguous() for group, named in groups.items() for name, x in named.items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "header": json.dumps(header)}
    with atomic_path(check_writable(path)) as temporary:
        safetensors.torch.save_file(tensors, temporary, metadata)


@cpu_by_default
def load(path: str | os.PathLike[str]) -> HeadScores:
    """Reads what `HeadScores.save` wrote."""
    path = os.path.expanduser(path)
    name = printable(path)
    if os.path.isdir(path):
        raise IsADirectoryError(f"{name} is a folder; name one file, or read a folder of steps with ScoreHistory")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{name} is a safetensors file, but not one of headscope's results")
            if metadata.get("format_version") != str(FORMAT_VERSION):
                raise ValueError(
                    f"{name} has format version {metadata.get('format_version')}, and this headscope reads version "
                    f"{FORMAT_VERSION}; upgrade it"
                )
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is cut short, or is not a safetensors file: {error}") from None
    try:
        return _assemble(json.loads(metadata["header"]), tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} is damaged: {error!r}") from error


def _assemble(header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> HeadScores:
    def group(prefix: str, kind: Any) -> Any:
        return kind(**{field.name: tensors[f"{prefix}/{field.name}"] for field in dataclasses.fields(kind)})

    patterns = None
    if saved := header["patterns"]:
        maps: dict[Head, Any] = {head: tensors[f"patterns/{head}"] for head in map(Head._make, saved["heads"])}
        if saved["kind"] == "top_keys":
            maps = {head: TopKeys(weights, tensors[f"top_keys/{head}"]) for head, weights in maps.items()}
        patterns = PatternMaps(maps, saved["kind"], saved["pool"], *(tensors[f"layout/{n}"] for n in _PATTERN_LAYOUT))
    names = header["names"]
    per_token = {name: tensors[f"per_token/{name}"] for name in names if f"per_token/{name}" in tensors}
    places = group("places", Places) if "places/values" in tensors else None
    return HeadScores(names, group("tally", Tally), header["info"], per_token, patterns, places)
