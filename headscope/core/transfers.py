"""Copies between the host and a GPU that do not make the host wait.

While the host waits it queues no work, so the GPU runs dry. `.to(device)`, `.cpu()`, and indexing with a mask or with
CPU indices all wait; code that runs once for each layer uses this module instead.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

MAX_PINNED_BYTES = 2**30  # of downloads that the host has not used yet


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, queued behind the GPU's work."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def select(tensor: Tensor, indices: Iterable[Tensor]) -> Tensor:
    """`tensor[indices]`, for integer indices that are on the host. Turn a mask into such with `torch.where(mask)`."""
    return tensor[tuple(to_device(index, tensor.device) for index in indices)]


class Downloads:
    """A block in which results stream to the host. It waits once for each GPU, at its end.

        with Downloads() as downloads:
            for layer in layers:
                downloads.store(results, layer, compute(layer))

    The GPU's memory is free for reuse at once. Past `MAX_PINNED_BYTES`, the host waits and uses what has come.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[Callable[..., Any], list[Tensor]]] = []
        self._devices: set[torch.device] = set()
        self._bytes = 0

    def __enter__(self) -> "Downloads":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        if error is None:
            self._finish()

    def then(self, use: Callable[..., Any], *tensors: Tensor) -> None:
        """Calls `use` with the tensors on the CPU once they are there, which for CPU tensors is now."""
        if not self._pending and all(tensor.is_cpu for tensor in tensors):
            use(*tensors)
            return
        gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._devices |= gpus
        self._pending.append((use, [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]))
        self._bytes += sum(tensor.nbytes for tensor in tensors)
        if not self._devices or self._bytes > MAX_PINNED_BYTES:
            self._finish()

    def store(self, into: Tensor, index: Any, values: Tensor) -> None:
        """`into[index] = values`, in the dtype of `into`."""
        self.then(lambda arrived: into.__setitem__(index, arrived.to(into.dtype)), values)

    def add(self, into: Tensor, values: Tensor) -> None:
        """`into += values`."""
        self.then(into.add_, values)

    def _finish(self) -> None:
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()
        pending, self._pending, self._devices, self._bytes = self._pending, [], set(), 0
        for use, tensors in pending:
            use(*tensors)
