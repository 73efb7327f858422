"""Any result as one safetensors file: its tensors, and a JSON header that says how they fit together.

docs/results.md describes the format. Reading builds only classes that the caller lists, whatever the file says.
A class whose constructor does not suit its file defines `_contents()` and the class method `_from_contents`.
"""

import inspect
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
from torch import Tensor

from headscope.core.devices import cpu_by_default
from headscope.core.files import FORMAT_PREFIX, PathLike, atomic_path, check_writable
from headscope.core.format_1 import upgraded_header
from headscope.core.heads import Head
from headscope.core.text import printable

FORMAT_VERSION = 2


def write_result(result: Any, path: PathLike, derived: dict[str, Tensor]) -> None:
    target, encoder = check_writable(path), _Encoder(type(result))
    encoder.encode(derived, "")
    metadata = {
        "format": FORMAT_PREFIX + type(result).__name__,
        "format_version": str(FORMAT_VERSION),
        "header": json.dumps(encoder.encode(result, "")),
    }
    with atomic_path(target) as temporary:
        safetensors.torch.save_file(encoder.tensors, temporary, metadata)


@cpu_by_default
def read_result(path: PathLike, results: Iterable[type]) -> Any:
    """The result in a file, which must be of one of these classes."""
    path, kinds = os.path.expanduser(path), {FORMAT_PREFIX + kind.__name__: kind for kind in results}
    name = printable(path)
    if os.path.isdir(path):
        raise IsADirectoryError(f"{name} is a folder; name one file, or read a folder of steps with ScoreHistory")
    if not os.path.exists(path):
        raise FileNotFoundError(f"there is no file {name}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            kind, version = metadata.get("format", ""), metadata.get("format_version", "")
            if not kind.startswith(FORMAT_PREFIX):
                raise ValueError(f"{name} is a safetensors file, but not one of headscope's results")
            if version not in ("1", str(FORMAT_VERSION)):
                raise ValueError(
                    f"{name} has format version {printable(version)}, and this headscope reads up to version "
                    f"{FORMAT_VERSION}; upgrade it"
                )
            if kind not in kinds:
                raise ValueError(f"{name} holds a {printable(kind)}, and only these can be read: {', '.join(kinds)}")
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is cut short, or is not a safetensors file: {printable(error)}") from None
    try:
        header = json.loads(metadata["header"])
        header = upgraded_header(header, tensors) if version == "1" else header
        result = _decode(header, tensors, _classes(kinds[kind]))
        if not (isinstance(result.info, dict) and type(result) is kinds[kind]):
            raise TypeError(f"its header does not describe a {kind}")
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} is damaged: {error!r}") from error
    return result


def _classes(kind: type) -> dict[str, type]:
    """By name, all that may stand in a file of this class."""
    found = {"Head": Head, kind.__name__: kind}
    for part in getattr(kind, "_holds", ()):
        found |= _classes(part)
    return found


def _contents(value: Any) -> dict[str, Any]:
    if hasattr(value, "_contents"):
        return value._contents()
    names = inspect.signature(type(value)).parameters
    return {name: getattr(value, name if hasattr(value, name) else f"_{name}") for name in names}


class _Encoder:
    """Turns a result into JSON's types. What JSON lacks becomes an object whose "$" names the type."""

    def __init__(self, kind: type) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._classes = set(_classes(kind).values())
        self._taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # storage -> its spans of memory

    def encode(self, value: Any, place: str) -> Any:
        """`place` is the path to the value inside the result, which names a tensor in the file."""
        if type(value) in self._classes:
            return {"$": type(value).__name__, **self.encode(_contents(value), place)}
        if isinstance(value, Tensor):
            return {"$": "tensor", "name": self._keep(value, place)}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{place}{index}/") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$": "tuple", "items": items}
        if not isinstance(value, dict):
            raise TypeError(f"cannot save the {type(value).__name__} at {place[:-1]} of this result")
        values = {key: self.encode(item, f"{place}{key}/") for key, item in value.items()}
        if all(isinstance(key, str) and key != "$" for key in value):
            return values
        return {"$": "dict", "items": [[self._encode_key(key), item] for key, item in values.items()]}

    def _encode_key(self, key: Any) -> Any:
        """A label or a group's name may be any object. One of the user's own class is saved as its text."""
        if isinstance(key, tuple) and not isinstance(key, Head):
            return {"$": "tuple", "items": list(map(self._encode_key, key))}
        key = key.item() if isinstance(key, np.generic) else key
        return self.encode(key, "") if key is None or isinstance(key, str | int | float | Head) else str(key)

    def _keep(self, tensor: Tensor, place: str) -> str:
        name = printable(place[:-1])
        while name in self.tensors:  # as for the labels 1 and "1"
            name += "'"
        tensor = tensor.detach().cpu().resolve_neg().contiguous()
        start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        taken = self._taken[tensor.untyped_storage().data_ptr()]
        # safetensors refuses tensors that overlap, and copying them all would double the memory.
        if any(start < other_stop and other_start < stop for other_start, other_stop in taken):
            tensor = tensor.clone()
        else:
            taken.append((start, stop))
        self.tensors[name] = tensor
        return name


def _decode(value: Any, tensors: dict[str, Tensor], classes: dict[str, type]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors, classes) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _decode(item, tensors, classes) for key, item in value.items() if key != "$"}
    match value.get("$"):
        case None:
            return fields
        case "tensor":
            return tensors[fields["name"]]
        case "tuple":
            return tuple(fields["items"])
        case "dict":
            return dict(fields["items"])
        case name:
            return getattr(classes[name], "_from_contents", classes[name])(**fields)
