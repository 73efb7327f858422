"""A short text that tells a model's weights from other weights, in any process and on any device.

It is a checksum of every row's sum. That reads all the weights, so each one's sums are kept until it changes. torch
counts most changes in `_version`, but not those through `.data` or by a fused optimiser. So each call also reads every
vector, and a few numbers of each head's part of every matrix. What escapes both is an uncounted change to a part of a
matrix narrower than a head, in a model that has been measured before.
"""

import io
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headscope_kernels.linalg import without_autocast

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size; they add exactly in any order

Line = tuple[tuple[int], tuple[int]]  # a sample's size and its stride
State = tuple[int, int, int, torch.dtype]  # what torch tells of a weight: its id, version, size and dtype


class _Read(NamedTuple):
    """A weight's bits, on the CPU."""

    sample: bytes
    row_sums: bytes


class _Known(NamedTuple):
    states: list[State]
    lines: dict[State, Line | None]  # for each weight that can be read; None for a vector
    reads: dict[State, _Read]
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
    weights = {(id(x), -1 if x.is_inference() else x._version, x.numel(), x.dtype): x for x in tensors}
    known = _KNOWN.get(owner) or _Known([], {}, {})
    if known.states != list(weights):
        by_dtype = sorted(weights.items(), key=lambda item: str(item[1].dtype))
        lines = {state: _line(weight, heads) for state, weight in by_dtype if _is_readable(weight)}
        known = _Known(list(weights), lines, known.reads)
    if not known.lines:
        return None
    with without_autocast(), torch.inference_mode():
        parts = [weights[state].as_strided(*line) if line else weights[state] for state, line in known.lines.items()]
        samples = [_bits(joined) for joined in _joined(parts)]
        if _are_equal(samples, known.samples):
            return known.checksum
        reads = {} if vouched is not None else _read(weights, known.lines, _as_bytes(parts), known.reads)
    columns = zip(*reads.values(), strict=True)
    total = zlib.crc32(b"".join(itertools.chain(*columns))) if vouched is None else vouched
    _KNOWN[owner] = known._replace(reads=reads, samples=samples, checksum=total)
    return total


def _read(
    weights: dict[State, Tensor], states: Iterable[State], sampled: list[bytes], earlier: dict[State, _Read]
) -> dict[State, _Read]:
    """Only those that have changed; but all, once any has changed uncounted."""
    samples = dict(zip(states, sampled, strict=True))
    kept = {state: earlier[state] for state in samples if state in earlier}
    if any(read.sample != samples[state] for state, read in kept.items()):
        kept = {}
    bits = {state: _bits(weights[state].data) for state in samples if state not in kept}
    sums = _as_bytes([each.sum(-1, dtype=each.dtype).flatten() for each in bits.values()])
    kept |= {state: _Read(samples[state], found) for state, found in zip(bits, sums, strict=True)}
    return {state: kept[state] for state in samples}


def _as_bytes(vectors: list[Tensor]) -> list[bytes]:
    whole = io.BytesIO(b"".join(_bits(joined).cpu().numpy().tobytes() for joined in _joined(vectors)))
    return [whole.read(vector.nbytes) for vector in vectors]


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
    """One for each run of a device and a dtype, so that the host seldom waits."""
    return (torch.cat(list(run)) for _, run in itertools.groupby(vectors, attrgetter("device", "dtype")))
