"""A short text that tells a model's weights from other weights, in any process and on any device.

It is a checksum of every row's sum, which reads all the weights, so it is kept until they change. torch counts most
changes in `_version`, but not those through `.data` or by a fused optimiser. So each call also reads every vector, and
a few numbers of each head's part of every matrix. What escapes both is an uncounted change to a part of a matrix
narrower than a head, in a model that has been measured before.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headscope_kernels.linalg import without_autocast

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size; they add exactly in any order

Line = tuple[tuple[int], tuple[int]]  # a sample's size and its stride


class _Known(NamedTuple):
    state: list[Any]  # what torch tells of each parameter
    lines: dict[int, Line | None]  # for each parameter that can be read; None for a vector
    samples: Sequence[Tensor] = ()
    checksum: int = 0


_KNOWN: WeakKeyDictionary[object, _Known] = WeakKeyDictionary()


def fingerprint(model: nn.Module, heads: int) -> str | None:
    """None if no weight can be read, as where all are sharded. A GPU is waited for, so call this outside a pass."""
    weights, adapters = _gather(model)
    found = checksum(model, weights, heads)
    return None if found is None else f"{zlib.crc32(repr(adapters).encode(), found):08x}"


def checksum(owner: object, tensors: Iterable[Tensor], heads: int, vouched: int | None = None) -> int | None:
    """It is kept for as long as `owner` lives. A caller that knows it already saves the reading with `vouched`."""
    weights = {id(weight): weight for weight in tensors}
    state = [(key, weight.is_inference() or weight._version, weight.numel()) for key, weight in weights.items()]
    known = _KNOWN.get(owner)
    if known is None or known.state != state:
        known = _Known(state, {key: _line(weight, heads) for key, weight in weights.items() if _is_readable(weight)})
    if not known.lines:
        return None
    with without_autocast(), torch.inference_mode():
        parts = [weights[key].as_strided(*line) if line else weights[key] for key, line in known.lines.items()]
        samples = [_bits(joined) for joined in _joined(parts)]
        if not _are_equal(samples, known.samples):
            total = _read(samples, [weights[key] for key in known.lines]) if vouched is None else vouched
            known = _KNOWN[owner] = known._replace(samples=samples, checksum=total)
    return known.checksum


def _read(samples: list[Tensor], weights: list[Tensor]) -> int:
    total, bits = 0, (_bits(weight.data) for weight in weights)
    for joined in (*samples, *_joined(each.sum(-1, dtype=each.dtype).flatten() for each in bits)):
        total = zlib.crc32(joined.cpu().numpy().data, total)
    return total


def _gather(model: nn.Module) -> tuple[list[Tensor], list[Any]]:
    """The parameters, and which of PEFT's adapters are on."""
    modules: list[Any] = [model]
    weights: list[Tensor | None] = []
    adapters = []
    while modules:  # depth first, so that each device's layers stay together; model.modules() is slower
        if (module := modules.pop()) is not None:
            own = module.__dict__
            modules += own["_modules"].values()
            weights += own["_parameters"].values()
            if "_disable_adapters" in own:
                adapters.append((module.disable_adapters, module.active_adapters, own.get("scaling")))
    return [weight for weight in weights if weight is not None], adapters


def _is_readable(weight: Tensor) -> bool:
    """Offloaded, sharded and quantised weights are not."""
    plain = type(weight.data) is Tensor and weight.layout is torch.strided and not weight.is_meta
    dense = plain and (weight.is_contiguous() or (weight.dim() == 2 and weight.T.is_contiguous()))
    return dense and weight.numel() > 0 and weight.is_floating_point() and weight.element_size() > 1


def _line(weight: Tensor, heads: int) -> Line | None:
    """A slanted line through a matrix's memory, which crosses every head's band of rows and its band of columns."""
    if weight.dim() == 1:
        return None
    bands = 4 * heads  # more than a fused projection of q, k and v has
    size, columns = weight.numel(), max(weight.stride()[-2:], default=1)
    step = size // columns // bands * columns + -(-columns // bands)
    return (-(-size // step),), (step,)


def _bits(values: Tensor) -> Tensor:
    return values.view(_INTEGERS[values.element_size()])


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    same_form = [(x.device, x.dtype) for x in first] == [(x.device, x.dtype) for x in second]
    return same_form and all(map(torch.equal, first, second))


def _joined(vectors: Iterable[Tensor]) -> Iterator[Tensor]:
    """One for each device, so that the host waits once for it."""
    return (torch.cat(list(run)) for _, run in itertools.groupby(vectors, lambda vector: vector.device))
