"""What kernels may touch, read from DLPack views; and allocation of their outputs."""

from libc.stdint cimport int64_t, uintptr_t

from accel._host.tripwires cimport quiet_exchange
from accel._host.dlpack cimport (
    CPU, Exchange, View, ask, count_of, device_of, is_dense, is_real, plain_types_of,
    read_plain, same_layout, was_freed,
)

import torch

cdef extern from *:
    """
    #ifdef __linux__
    #include <sys/mman.h>
    static void advise_huge_pages(void* start, size_t size) { madvise(start, size, MADV_HUGEPAGE); }
    #else
    static void advise_huge_pages(void* start, size_t size) {}
    #endif
    """
    void advise_huge_pages(void* start, size_t size) nogil

cdef Exchange* api = quiet_exchange()
cdef tuple plain_types = plain_types_of(torch)
cdef object torch_empty_like = torch.empty_like
cdef object as_strided_copy = torch.as_strided_copy
cdef object is_leaf = torch.Tensor.is_leaf, dtype_of = torch.Tensor.dtype, new_tuple = tuple.__new__
cdef object storage_offset = torch.Tensor.storage_offset
cdef dict homes = {}  # by device number

cdef uintptr_t HUGE_PAGE = 2 << 20
# Faulting in fresh 4 KiB pages costs more than a kernel. From this size on, numpy asks for huge pages too.
cdef int64_t WORTH_HUGE_PAGES = 4 << 20


def real_device(tensor):
    """The device number of a non-empty float tensor whose memory kernels may touch, else None."""
    cdef View view
    if read_plain(api, plain_types, tensor, &view) and is_real(&view) and count_of(&view):
        return device_of(&view)
    return None


def plain_device(tensor):
    """As `real_device`, for any dtype."""
    cdef View view
    if read_plain(api, plain_types, tensor, &view) and count_of(&view):
        return device_of(&view)
    return None


def dense(tensor):
    cdef View view
    return read_plain(api, plain_types, tensor, &view) and is_dense(&view)


def memory_of(tensor):
    """`plain_device`, the address, the size of an element, their count and `dense`; or None if nothing may be read."""
    cdef View view
    if not read_plain(api, plain_types, tensor, &view) or not count_of(&view):
        return None
    if was_freed(&view, ask(storage_offset, tensor)):
        return None
    return device_of(&view), <uintptr_t>view.data, view.bits * view.lanes // 8, count_of(&view), is_dense(&view)


def alike(first, second):
    """Whether one flat index reaches the same element of both tensors."""
    cdef View one, other
    return (
        read_plain(api, plain_types, first, &one)
        and read_plain(api, plain_types, second, &other)
        and same_layout(&one, &other)
    )


cpdef prefer_huge_pages(tensor):
    """Returns a fresh dense tensor, after asking for huge pages under it if it is large."""
    cdef View view
    api.view(<void*>tensor, &view)
    cdef int64_t size = count_of(&view) * (view.bits // 8)
    cdef uintptr_t start = (<uintptr_t>view.data + HUGE_PAGE - 1) & ~(HUGE_PAGE - 1)
    if view.device_type == CPU and size >= WORTH_HUGE_PAGES:
        advise_huge_pages(<void*>start, (<uintptr_t>view.data + size - start) & ~(HUGE_PAGE - 1))
    return tensor


cpdef empty_like(tensor):
    return prefer_huge_pages(torch_empty_like(tensor))


cpdef result_like(tensor):
    """As `empty_like`, but dims of size 1 get the strides that torch's elementwise ops give them."""
    cdef View view
    cdef int dim
    api.view(<void*>tensor, &view)
    for dim in range(view.ndim):
        if view.shape[dim] == 1:
            for memory_format in (torch.contiguous_format, torch.channels_last):
                if tensor.is_contiguous(memory_format=memory_format):
                    return prefer_huge_pages(torch_empty_like(tensor, memory_format=memory_format))
            break
    return empty_like(tensor)


def result_and_source(tensor, bint keeps_strides):
    """A fresh dense tensor like this one, and where to read the values in its layout: there, if they need a copy."""
    cdef View one, other
    result = empty_like(tensor) if keeps_strides else result_like(tensor)
    api.view(<void*>result, &one)
    api.view(<void*>tensor, &other)
    return result, (tensor if same_layout(&one, &other) else result.copy_(tensor))


def empty_link(tensor):
    """A tensor with this one's history that keeps no memory alive. A view would hold on to its base."""
    if ask(is_leaf, tensor):  # the graph holds on to it anyway
        return tensor
    return as_strided_copy(tensor, (0,), (0,))  # `narrow_copy` is faster, but has no derivative in torch 2.11


cdef launch_flat(launch, output, tuple first, tuple second, tuple scalars):
    cdef View view
    api.view(<void*>output, &view)
    launch(1, count_of(&view), output, *first, *second, *scalars)


def launch_like(launch, tensor, tuple planes, tuple scalars):
    """Runs a flat kernel over a dense tensor and planes in its order, into a fresh tensor."""
    result = empty_like(tensor)
    launch_flat(launch, result, (tensor,), planes, scalars)
    return result


cpdef tuple planes_for(tensor, int planes):
    """That many buffers of one bit for each element."""
    cdef View view
    api.view(<void*>tensor, &view)
    new_words, words = home_of(&view, tensor).new_words, ((count_of(&view) + 31) >> 5,)
    return (new_words(words, (1,)),) if planes == 1 else tuple([new_words(words, (1,)) for _ in range(planes)])


def launch_with_planes(launch, output, int planes, source, tuple scalars):
    """Runs a flat kernel that writes `output` and fresh planes, and returns those."""
    found = planes_for(output, planes)
    launch_flat(launch, output, found, (source,), scalars)
    return found


def layout_of(kind, tensor):
    """`kind(shape, strides, dtype, device)` for a named tuple, without the Python of its constructor."""
    cdef View view
    cdef int dim
    api.view(<void*>tensor, &view)
    shape = tuple([view.shape[dim] for dim in range(view.ndim)])
    return new_tuple(kind, (shape, tensor.stride(), ask(dtype_of, tensor), home_of(&view, tensor).device))


cdef class Home:
    """A device, and the fastest way to allocate words on it."""

    cdef object device, new_words


cdef Home home_of(View* view, object tensor):
    cdef Home found = homes.get(device_of(view))
    if found is None:
        found = Home()
        with torch.inference_mode(False):
            found.device, found.new_words = tensor.device, tensor.new_empty(0, dtype=torch.int32).new_empty_strided
        homes[device_of(view)] = found
    return found
