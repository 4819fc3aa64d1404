"""Ways to multiply a tensor by -0.5 that bump no version, and that no mode is shown."""

import ctypes
import sys
import warnings

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

# From source, since torch 2.16 has no `torch.jit.script`.
with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
    scripts = torch.jit.CompilationUnit("""
def scale(h: Tensor) -> int:
    h.data.mul_(-0.5)
    return 0

def forked(h: Tensor) -> None:
    torch.jit._wait(torch.jit._fork(scale, h))

def total(h: Tensor) -> Tensor:
    return h.sum()

def grow(h: Tensor) -> None:
    h.data.resize_([2 * h.numel()]).mul_(-0.5)
""")


def by_capsule(tensor):
    torch.from_dlpack(to_dlpack(tensor)).mul_(-0.5)


def by_address(tensor):
    """As an extension does. The tensor is dense, and float64."""
    with torch._C.DisableTorchFunction():
        memory = (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())
    np.frombuffer(memory)[...] *= -0.5


def by_a_worker(tensor):
    """As an extension does that takes its pointer inside `parallel_for`, and never lets go of the GIL."""
    libc, libtorch = ctypes.PyDLL(None), ctypes.CDLL(torch._C.__file__)
    mutable_data_ptr = libtorch._ZNK2at10TensorBase16mutable_data_ptrIdEEPT_v
    with torch._C.DisableTorchFunction():
        worker, handle, address = ctypes.c_ulong(), ctypes.c_void_p(tensor._cdata), ctypes.c_void_p()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # or Python might hand the GIL over between the two calls
    libc.pthread_create(ctypes.byref(worker), None, mutable_data_ptr, ctypes.byref(handle))
    libc.pthread_join(worker, ctypes.byref(address))
    sys.setswitchinterval(interval)
    np.frombuffer((ctypes.c_double * tensor.numel()).from_address(address.value))[...] *= -0.5


class MarksNothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        by_capsule(tensor)
        return tensor.new_zeros(())


WRITES = {"script": scripts.scale, "capsule": by_capsule, "address": by_address, "function": MarksNothing.apply}
