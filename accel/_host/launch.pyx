"""Packs a kernel's arguments into 64-bit slots and runs it: on torch's thread pool, or through the CUDA driver."""

from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport int64_t, uint8_t, uintptr_t
from libc.string cimport memcmp

from accel._host.tripwires cimport quiet_exchange
from accel._host.dlpack cimport CPU, Exchange, View, device_of
from accel._host.threads cimport RangeFunction, run_on_demand, run_ranges

import os

import torch

cdef extern from *:
    """
    #ifdef _OPENMP
    #define BUILT_WITH_OPENMP 1
    #else
    #define BUILT_WITH_OPENMP 0
    #endif
    """
    const int BUILT_WITH_OPENMP

cdef enum:
    MAX_SLOTS = 384
    HEADER = 3  # items, pieces of a row, columns
    ABSENT = 255  # kinds of argument; a tensor's kind is its DLPack type code
    INTEGER = 254
    REAL = 253

cdef enum Sharing:  # of a grid among the CPU's threads
    SERIAL
    EVEN
    ON_DEMAND

ctypedef int (*LaunchKernel)(
    void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**
) noexcept nogil
ctypedef int (*PushContext)(void*) noexcept nogil
ctypedef int (*PopContext)(void**) noexcept nogil

cdef Exchange* api = quiet_exchange()
cdef object Tensor = torch.Tensor
cdef object torch_threads = torch.get_num_threads
cdef bint forked = False
cdef int64_t launched = 0

backends = {}  # device number -> the back end that compiles for it, or None where torch's ops are used


def _note_fork():
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


cpdef int thread_count() except -1:
    """A forked child inherits the pool's bookkeeping but not its threads, and would wait for them for ever."""
    return torch_threads() if BUILT_WITH_OPENMP and not forked else 1


def launch_count():
    """How many kernels this process has launched, which tells a kernel's result from torch's."""
    return launched


cdef class Variant:
    """A kernel compiled for one device and one set of argument types."""

    cdef void* function
    cdef int64_t span  # columns in one item of work; 0 for a whole row
    cdef bint single  # whether Python floats travel as float32
    cdef object owner  # keeps the code loaded

    cdef int run(self, int64_t* slots, int count, Sharing sharing, View* where) except -1:
        raise NotImplementedError


cdef class CpuVariant(Variant):
    def __init__(self, uintptr_t function, span, single, owner):
        self.function, self.span, self.single, self.owner = <void*>function, span, single, owner

    cdef int run(self, int64_t* slots, int count, Sharing sharing, View* where) except -1:
        cdef int threads = 1 if sharing == SERIAL else thread_count()
        with nogil:
            if sharing == ON_DEMAND and threads > 1:
                run_on_demand(<RangeFunction>self.function, slots, slots[0], threads)
            else:
                run_ranges(<RangeFunction>self.function, slots, slots[0], threads)
        return 0


cdef class CudaVariant(Variant):
    cdef int64_t threads_per_item, block
    cdef void* context
    cdef LaunchKernel launch
    cdef PushContext push
    cdef PopContext pop

    def __init__(self, uintptr_t function, span, single, threads_per_item, block, driver):
        self.function, self.span, self.single, self.owner = <void*>function, span, single, driver
        self.threads_per_item, self.block = threads_per_item, block
        self.context = <void*><uintptr_t>driver.context
        self.launch = <LaunchKernel><uintptr_t>driver.address("cuLaunchKernel")
        self.push = <PushContext><uintptr_t>driver.address("cuCtxPushCurrent_v2")
        self.pop = <PopContext><uintptr_t>driver.address("cuCtxPopCurrent_v2")

    cdef int run(self, int64_t* slots, int count, Sharing sharing, View* where) except -1:
        cdef void* pointers[MAX_SLOTS]
        cdef void* stream = NULL
        cdef void* popped
        cdef int index, status
        cdef int64_t blocks = (slots[0] * self.threads_per_item + self.block - 1) // self.block
        if blocks >> 31:
            raise ValueError(f"a grid of {blocks} blocks is more than CUDA allows")
        for index in range(count):
            pointers[index] = &slots[index]
        if where.device_type != CPU:
            api.stream(where.device_type, where.device_id, &stream)
        with nogil:
            # Autograd's threads may have no context, or that of another device.
            status = self.push(self.context)
            if status == 0:
                status = self.launch(self.function, blocks, 1, 1, self.block, 1, 1, 0, stream, pointers, NULL)
                self.pop(&popped)
        if status:
            self.owner.check(status, "cuLaunchKernel")
        return 0


cdef class Launcher:
    """Calling it runs a kernel over rows x columns, compiling once for each device and set of argument types.

    Tensors must have passed the gate. Their pointers are read afresh at every call.
    """

    cdef readonly object kernel
    cdef int64_t grain, on_demand_from
    cdef Variant last  # the one that ran last; it is among `last_variants`, for arguments of `last_kinds`
    cdef dict last_variants
    cdef bytes last_kinds

    def __init__(self, kernel):
        self.kernel, self.grain, self.on_demand_from = kernel, kernel.grain, kernel.on_demand_from

    def __call__(self, int64_t rows, int64_t columns, *args):
        global launched
        cdef int64_t slots[MAX_SLOTS]
        cdef uint8_t kinds[2 * MAX_SLOTS]
        cdef View view, first
        cdef bint placed = False
        cdef int index, count = len(args)
        cdef Variant variant
        if rows <= 0 or columns <= 0:
            return
        if count > MAX_SLOTS - HEADER:
            raise ValueError(f"a kernel takes at most {MAX_SLOTS - HEADER} arguments, not {count}")
        for index in range(count):
            arg = args[index]
            slots[HEADER + index] = kinds[2 * index + 1] = 0
            if type(arg) is float:
                kinds[2 * index] = REAL
            elif type(arg) is int:
                kinds[2 * index] = INTEGER
                slots[HEADER + index] = arg
            elif arg is None:
                kinds[2 * index] = ABSENT
            elif PyObject_TypeCheck(arg, <PyTypeObject*>Tensor):
                api.view(<void*>arg, &view)
                if view.data == NULL:
                    raise RuntimeError(f"argument {index} of a kernel has no memory: was its storage freed?")
                if not placed:
                    first, placed = view, True
                elif device_of(&view) != device_of(&first):
                    raise RuntimeError(f"expected all tensors on one device, but argument {index} is on {arg.device}")
                kinds[2 * index], kinds[2 * index + 1] = view.code, view.bits
                slots[HEADER + index] = <int64_t>(view.data + view.byte_offset)
            else:
                raise TypeError(f"a kernel takes tensors, ints, floats and None, not {arg!r}")
        if not placed:
            raise TypeError("a kernel needs a tensor to say where it runs")

        backend = backends[device_of(&first)]
        cdef dict variants = backend.variants
        variant = self.last
        if (
            variants is not self.last_variants or len(self.last_kinds) != 2 * count
            or memcmp(<char*>self.last_kinds, kinds, 2 * count)
        ):
            key = (self, <bytes>kinds[:2 * count])
            if (variant := variants.get(key)) is None:
                variant = variants[key] = backend.load(self.kernel, args)
            self.last, self.last_variants, self.last_kinds = variant, variants, key[1]

        for index in range(count):
            if kinds[2 * index] == REAL:
                if variant.single:
                    (<float*>&slots[HEADER + index])[0] = <double>args[index]
                else:
                    (<double*>&slots[HEADER + index])[0] = args[index]
        slots[1] = (columns + variant.span - 1) // variant.span if variant.span else 1
        slots[0] = rows * slots[1]
        slots[2] = columns
        launched += 1
        cdef int64_t work = rows * columns
        cdef Sharing sharing = SERIAL if work < self.grain else EVEN if work < self.on_demand_from else ON_DEMAND
        variant.run(slots, HEADER + count, sharing, &first)
