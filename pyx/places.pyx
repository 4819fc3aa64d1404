"""Where a tensor lies in its storage, so that the same view can be taken of a rebuilt one."""

from libc.stdint cimport int64_t

from dlpack cimport Exchange, View, count_of, exchange_of

import torch

from accel._host.views import prefer_huge_pages

cdef Exchange* api = exchange_of(torch.Tensor)
cdef object empty_strided = torch.empty_strided


cdef class Place:
    """A tensor without its values. The tensor must be an ordinary one, as `views.plain_device` tells."""

    cdef readonly tuple shape, strides
    cdef public int64_t offset
    cdef readonly int64_t nbytes  # of its elements, which is more than it spans if it is expanded
    cdef readonly object dtype, device

    def __init__(self, tensor, offset=None):
        cdef View view
        cdef int dim
        api.view(<void*>tensor, &view)
        self.shape = tuple([view.shape[dim] for dim in range(view.ndim)])
        self.nbytes = count_of(&view) * (view.bits // 8)
        self.strides, self.dtype, self.device = tensor.stride(), tensor.dtype, tensor.device
        self.offset = tensor.storage_offset() if offset is None else offset

    def matches(self, Place other):
        """Whether both walk their storages in the same way."""
        return self.offset == other.offset and self.shape == other.shape and self.strides == other.strides

    def empty(self):
        return prefer_huge_pages(empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device))

    def within(self, alias):
        """The tensor at this place in the storage of `alias`, with the same version counter."""
        if alias.dtype is not self.dtype:
            count = alias.untyped_storage().nbytes() // alias.itemsize
            alias = alias.as_strided((count,), (1,), 0).view(self.dtype)
        elif alias.stride() == self.strides and alias.storage_offset() == self.offset and alias.shape == self.shape:
            return alias
        return alias.as_strided(self.shape, self.strides, self.offset)
