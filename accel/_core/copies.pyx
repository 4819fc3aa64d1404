"""The private copies of small operands on the CPU. They share blocks, since a tensor for each would take 2 µs."""

cimport cython
from libc.string cimport memcpy

from .._host.dlpack cimport View, ask, span_of
from .._host.tensors cimport get_dtype, read_view

import torch

cdef enum:
    ALIGNMENT = 64  # torch's own, on which a kernel's rounding may depend
    LARGEST_BLOCK = 32 << 10


@cython.final
cdef class HostCopies:
    cdef add(self, Operand operand):
        """Puts a copy in place of the tensor that its `copy` is."""
        cdef View view
        read_view(operand.copy, &view)
        cdef int64_t itemsize = view.bits // 8, nbytes = span_of(&view) * itemsize
        if self.block is None or self.used + nbytes > self.size or ask(get_dtype, self.block) is not operand.meta.dtype:
            self.begin_block(operand.copy, nbytes)
        memcpy(self.start + self.used, view.data, nbytes)
        operand.copy, operand.meta = self.block, operand.meta.at(self.used // itemsize)
        self.used += (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT

    cdef begin_block(self, like, int64_t least):
        """Blocks grow with the copies in a row that have one dtype, so that little of them stays unused."""
        cdef View view
        self.total = self.total + self.used if self.block is not None and self.block.dtype is like.dtype else 0
        cdef int64_t elements = max(least, min(self.total // 4, LARGEST_BLOCK)) // like.itemsize
        self.block = torch.Tensor.new_empty(like, (elements,))
        read_view(self.block, &view)
        self.start, self.used, self.size = view.data, 0, elements * like.itemsize
