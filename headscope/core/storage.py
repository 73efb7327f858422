"""Any result as one safetensors file: its tensors, and a JSON header that says how they fit together.

docs/results.md describes the format. Reading builds only classes that the caller lists, whatever the file says.
A class whose constructor does not suit its file defines `_contents()` and the class method `_from_contents`.
"""

import functools
import inspect
import json
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import safetensors
from torch import Tensor

from headscope.core.devices import cpu_by_default
from headscope.core.files import FORMAT_PREFIX, PathLike, atomic_path, check_writable
from headscope.core.format_1 import upgraded_header
from headscope.core.heads import Head
from headscope.core.text import printable

FORMAT_VERSION = 2
_SCALARS = {str, int, float, bool}  # a header may hold many thousands


def write_result(result: Any, path: PathLike, derived: dict[str, Tensor], *, flush_new: bool = False) -> None:
    target, encoder = check_writable(path), _Encoder(type(result))
    encoder.encode(derived, "")
    metadata = {
        "format": FORMAT_PREFIX + type(result).__name__,
        "format_version": str(FORMAT_VERSION),
        "header": json.dumps(encoder.encode(result, "")),
    }
    specs = {name: _spec(tensor) for name, tensor in encoder.tensors.items()}
    with atomic_path(target, flush_new=flush_new) as temporary:
        safetensors.serialize_file(specs, temporary, metadata)


def _spec(tensor: Tensor) -> safetensors.TensorSpec:
    """Where a tensor's bytes are. Unlike `safetensors.torch.save_file`, this lets tensors share memory."""
    start, dtype = tensor.data_ptr(), str(tensor.dtype).removeprefix("torch.")
    size = tensor.nbytes if start else 0  # with no memory it is empty, or safetensors refuses it
    return safetensors.TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=start or 1, data_len=size)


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
            return _built(file, kinds[kind], name)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is cut short, or is not a safetensors file: {printable(error)}") from None


def _built(file: Any, kind: type, name: str) -> Any:
    @functools.cache
    def tensor(key: str) -> Tensor:
        return file.get_tensor(key).clone()  # a view would change with the file

    metadata = file.metadata()
    try:
        header = metadata["header"]
        if metadata["format_version"] == "1":
            header = json.dumps(upgraded_header(json.loads(header), file.keys()))
        result = json.loads(header, object_hook=functools.partial(_decode, tensor, _classes(kind)))
        if not (isinstance(result.info, dict) and type(result) is kind):
            raise TypeError(f"its header does not describe a {metadata['format']}")
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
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
    return {name: getattr(value, name if hasattr(value, name) else f"_{name}") for name in _arguments(value.__class__)}


@functools.cache
def _arguments(kind: type) -> tuple[str, ...]:
    return tuple(inspect.signature(kind).parameters)


class _Encoder:
    """Turns a result into JSON's types. What JSON lacks becomes an object whose "$" names the type."""

    def __init__(self, kind: type) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._classes = set(_classes(kind).values())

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
            items = [x if type(x) in _SCALARS else self.encode(x, f"{place}{index}/") for index, x in enumerate(value)]
            return items if isinstance(value, list) else {"$": "tuple", "items": items}
        if not isinstance(value, dict):
            raise TypeError(f"cannot save the {type(value).__name__} at {place[:-1]} of this result")
        values = {key: x if type(x) in _SCALARS else self.encode(x, f"{place}{key}/") for key, x in value.items()}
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
        self.tensors[name] = tensor.detach().cpu().resolve_neg().resolve_conj().contiguous()
        return name


def _decode(tensor: Callable[[str], Tensor], classes: dict[str, type], fields: dict[str, Any]) -> Any:
    """What a JSON object stands for. The objects inside it are decoded already."""
    match fields.pop("$", None):
        case None:
            return fields
        case "tensor":
            return tensor(fields["name"])
        case "tuple":
            return tuple(fields["items"])
        case "dict":
            return dict(fields["items"])
        case name:
            return getattr(classes[name], "_from_contents", classes[name])(**fields)
