"""Files of format 1, which release 0.1.0 wrote for `HeadScores` alone."""

import zlib
from collections.abc import Collection
from typing import Any

from headscope.core.text import model_name


def upgraded_header(header: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Today's header for the same result. `names` are those of the file's tensors."""

    def group(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): _tensor(name) for name in names if name.startswith(prefix)}

    info = dict(header["info"])
    if (short := model_name(info["model"])) != info["model"]:
        # The path is dropped. Its checksum still keeps two folders of one name from merging.
        info |= {"model": short, "folder": f"{zlib.crc32(ascii(info['model']).encode()):08x}"}
    patterns = None
    if saved := header["patterns"]:
        maps = []
        for layer, head in saved["heads"]:
            pattern = _tensor(f"patterns/{layer}.{head}")
            if saved["kind"] == "top_keys":
                pattern = {"$": "TopKeys", "weights": pattern, "keys": _tensor(f"top_keys/{layer}.{head}")}
            maps.append([{"$": "Head", "layer": layer, "head": head}, pattern])
        patterns = {"$": "PatternMaps", "maps": {"$": "dict", "items": maps}, "info": info, **group("layout/")}
        patterns |= {"kind": saved["kind"], "pool": saved["pool"]}
    per_token = [[name, _tensor(f"per_token/{name}")] for name in header["names"] if f"per_token/{name}" in names]
    return {
        "$": "HeadScores",
        "names": header["names"],
        "tally": {"$": "Tally", **group("tally/")},
        "info": info,
        "per_token": {"$": "dict", "items": per_token},
        "patterns": patterns,
        "places": {"$": "Places", **group("places/")} if "places/values" in names else None,
    }


def _tensor(name: str) -> dict[str, Any]:
    return {"$": "tensor", "name": name}
