"""CUDA without a GPU: the real kernels and launch code, over a stand-in for the driver.

While `emulating()` is on, CPU tensors go to the CUDA back end. Each kernel's NVVM IR is compiled for the host, and
also assembled for real GPUs and inspected, so every kernel that a test runs is known to build.

One fiber runs each CUDA thread. A test fails on a misaligned access, and on a shuffle or barrier that some threads
miss. It also fails if a kernel for one of `assembly.CAPABILITIES` spills, takes more than 128 registers, or is float32
and has float64 in it. No streams or speed are modelled, and of races only one order of the warps.

It needs Numba 0.62 or later, for LLVM's opaque pointers. accel itself does not.
"""

import contextlib
import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import torch

from accel._host.launch import backends
from accel._runtime import gate
from accel.cuda._backend import CudaBackend
from accel.cuda._driver import Driver

from . import assembly, host_code

HERE = Path(__file__).parent


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/libemulated.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", HERE / "driver.c", "-o", path], check=True)
        loaded = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    for name, callback in (("load_image", host_code.load_image), ("find_kernel", host_code.find_kernel)):
        ctypes.c_void_p.in_dll(loaded, name).value = ctypes.cast(callback, ctypes.c_void_p).value
    return loaded


def launches():
    return ctypes.c_long.in_dll(library(), "launches").value


class EmulatedBackend(CudaBackend):
    capturing = False

    def __init__(self):
        super().__init__(Driver(library(), 0), torch.device("cpu"))
        sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.glob("*.py")))).hexdigest()
        self.target += f" emulated {sources} {host_code.describe_host()} {assembly.CAPABILITIES}"

    def compile(self, spec):
        return host_code.compile_image(spec)

    def upload(self, table):
        return table.clone()

    def is_capturing(self):
        return self.capturing


@functools.cache
def _admitted_backend():
    gate.admit(gate.CPU, torch.device("cpu"), EmulatedBackend)
    assert gate.is_open(gate.CPU), gate.refusals[gate.CPU]
    return backends[gate.CPU]


@contextlib.contextmanager
def emulating():
    assert gate.is_open(gate.CPU)
    cpu = backends[gate.CPU]
    try:
        backends[gate.CPU] = _admitted_backend()
        yield backends[gate.CPU]
    finally:
        backends[gate.CPU] = cpu
        gate._usable[gate.CPU] = True
