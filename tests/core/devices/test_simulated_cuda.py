"""The simulator refuses what CUDA refuses, sees each kind of wait, and leaves nothing behind."""

import pytest
import torch

from simulated_cuda import simulated_cuda

REFUSED = {
    "a CPU operand": lambda x: x + torch.ones(3),
    "two GPUs": lambda x: torch.cat([x, x.to("cuda:1")]),
    "a view on the other GPU": lambda x: x[1:] * x.to("cuda:1")[1:],
    "adding to a CPU scalar": lambda x: torch.zeros(()).add_(x.sum()),
    "GPU indices into a CPU tensor": lambda x: torch.ones(3)[x.long()],
    "CPU values at indices": lambda x: x.__setitem__([0, 1], torch.ones(2)),
    "a product of integers": lambda x: x.long() @ x.long(),
    "NumPy": lambda x: x.numpy(),
    "a CPU generator": lambda x: x.normal_(generator=torch.Generator()),
    "a third GPU": lambda x: x.to("cuda:2"),
}
WAITING = {
    "a number": lambda x: float(x[0]),
    "a condition": lambda x: bool(x.any()),
    "a download": lambda x: x.cpu(),
    "a download to pageable memory": lambda x: torch.empty(3).copy_(x, non_blocking=True),
    "an upload": lambda x: torch.ones(3).to(x),
    "a tensor from a list": lambda x: torch.tensor([1], device=x.device),
    "a mask": lambda x: x[x > 0],
    "CPU indices": lambda x: x[[0, 1]],
    "a slice's bound": lambda x: x[: x.long().max()],
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_device_rules_hold(name):
    with simulated_cuda(), pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
        REFUSED[name](torch.ones(3, device="cuda"))


@pytest.mark.parametrize("name", WAITING)
def test_a_wait_is_logged_with_its_place(name):
    with simulated_cuda() as cuda:
        WAITING[name](torch.ones(3, device="cuda"))
    assert [place.split(":")[0] for place in cuda.waits] == [__name__]


def test_a_non_blocking_download_arrives_when_its_own_device_is_waited_for():
    with simulated_cuda() as cuda:
        host = (torch.ones(3).pin_memory().to("cuda:1", non_blocking=True) * 2).to("cpu", non_blocking=True)
        assert (cuda.waits, cuda.launches) == ([], {"copy": 2, "mul": 1})
        torch.cuda.synchronize("cuda:0")
        assert host.isnan().all()
        torch.cuda.synchronize("cuda:1")
        assert host.tolist() == [2, 2, 2]


def test_nothing_outlasts_the_block():
    before = torch.Generator, torch.cuda.synchronize
    with simulated_cuda():
        x = torch.ones(3, device="cuda")
        assert x.is_cuda
    assert x.is_cpu
    assert (torch.Generator, torch.cuda.synchronize) == before
