"""KernelSpec -> Numba CUDA kernel -> PTX -> cubin. It needs no driver and no nvcc.

Everything that depends on the versions of numba-cuda and nvJitLink is here.
"""

from typing import Any

import numpy as np

from .._lanes.kernel import BLOCK, KernelSpec
from ._team import CudaTeam

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 registers it at import, and numpy 2.5 has dropped it
    np.row_stack = np.vstack  # type: ignore[attr-defined]

from cuda.bindings import nvjitlink
from numba import cuda, types
from numba.cuda.extending import intrinsic


def numba_kernel(spec: KernelSpec, capability: tuple[int, int]) -> tuple[Any, Any]:
    """The kernel as a Python function for Numba, and its signature. Each slot becomes one parameter."""
    shift = spec.threads.bit_length() - 1

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slots = [builder.extract_value(args[0], index) for index in range(spec.slot_count)]
        team = CudaTeam(context, builder, spec, slots, args[1])
        team.rounds_bfloat = capability >= (8, 0)
        team.emit()

    @intrinsic
    def do_item(typing_context, slots, item):  # type: ignore[no-untyped-def]
        return types.void(slots, types.int64), emit

    def do_grid(slots: Any) -> None:
        item = (types.int64(cuda.blockIdx.x) * BLOCK + cuda.threadIdx.x) >> shift
        if item < slots[0]:
            do_item(slots, item)

    return do_grid, types.void(types.UniTuple(types.int64, spec.slot_count))


def compile_ptx(spec: KernelSpec, capability: tuple[int, int]) -> str:
    return cuda.compile_ptx(*numba_kernel(spec, capability), cc=capability, launch_bounds=BLOCK)[0]


def assemble(ptx: str, capability: tuple[int, int], verbose: bool = False) -> tuple[bytes, str]:
    """A cubin, which a driver older than the compiler still loads; and if `verbose`, the assembler's report.

    That of CUDA 12 then also writes to the terminal.
    """
    options = ["-arch=sm_{}{}".format(*capability), "-no-cache", *["-verbose", "-Xptxas=-v"] * verbose]
    handle = nvjitlink.create(len(options), options)
    try:
        source = ptx.encode() + b"\0"
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        report = bytearray(nvjitlink.get_info_log_size(handle))
        nvjitlink.get_info_log(handle, report)
    finally:
        nvjitlink.destroy(handle)
    return bytes(cubin), report.decode(errors="replace")


def compile_image(spec: KernelSpec, capability: tuple[int, int]) -> tuple[str, bytes]:
    """The kernel's name, and the cubin that has it."""
    ptx = compile_ptx(spec, capability)
    return ptx.partition(".entry ")[2].partition("(")[0], assemble(ptx, capability)[0]
