"""The C++ extension, and how tensors reach it."""

import ctypes
import importlib
import os
import sys
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

C: Any = importlib.import_module("headscope_kernels._C")
INSTRUCTION_SETS: tuple[str, ...] = tuple(C.instruction_sets())  # those that this processor runs, best first
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def find_openmp() -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that torch runs on, or 0 if it has none.

    GNU's, LLVM's and Intel's runtimes all start a parallel region with that function. The search follows the loader's:
    on Linux a global library, such as one in LD_PRELOAD, comes before those that torch links.
    """
    libraries = [None, torch._C.__file__] if sys.platform == "linux" else [torch._C.__file__]
    for library in libraries:
        if function := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


USES_OPENMP: bool = C.use_openmp(find_openmp())


def instruction_set() -> str:
    return os.environ.get("HEADSCOPE_ISA") or INSTRUCTION_SETS[0]


def buffer(tensor: torch.Tensor | None, *, aligned: bool = True) -> object:
    """A CPU tensor's memory, as a DLPack capsule."""
    if tensor is None:
        return None
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:  # it may have no memory, or other values than that
        raise TypeError(f"the C++ kernels read plain tensors, not a {type(tensor).__name__}")
    # Weights mapped from a file may start at any byte, and the imaginary part of a conjugate is negated only on use.
    if (aligned and tensor.data_ptr() % tensor.itemsize) or tensor.is_neg():
        tensor = tensor.clone()
    return to_dlpack(tensor)
