"""Quick questions about a tensor and its storage, which `convert` asks at every call."""

cimport cython
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport uint64_t

from accel._host cimport dlpack, fields
from accel._host.dlpack cimport COMPLEX, CPU, CUDA, ROCM, ask, count_of, device_of
from accel._host.storages cimport has_hooks, storage_of
from accel._host.tripwires cimport quiet_exchange

from array import array

import torch

from accel import _torch
from accel._host.views import prefer_huge_pages

cdef extern from *:
    """static __thread int follows_small;"""
    bint follows_small

cdef enum:
    SMALLER = 16  # than a large tensor: below that, following one takes about as much memory as it has

cdef dlpack.Exchange* api = quiet_exchange()
cdef tuple plain_types = dlpack.plain_types_of(torch)
cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, empty_strided = torch.empty_strided
cdef object storage_offset = Tensor.storage_offset, get_nbytes = torch.UntypedStorage.nbytes
detach, is_inference, untyped_storage = Tensor.detach, Tensor.is_inference, Tensor.untyped_storage
get_dtype, requires_grad, is_leaf = Tensor.dtype, Tensor.requires_grad, Tensor.is_leaf
get_base = _torch.BASE
cdef object get_version = _torch.VERSION, is_neg = Tensor.is_neg

# Smaller tensors are left to torch: following one costs some 10 µs, and would save 16 KiB.
cdef int64_t fewest_elements = 4096
FEWEST_ELEMENTS = fewest_elements
cdef int64_t fewest_bytes[2]  # on the CPU and on a GPU
cdef list recent = [None] * 256  # TensorMetas, by hash
# DLPack is free to change the stride of a dim of size 1, from which a convolution picks its memory format.
cdef bint views_keep_strides
with _torch.outside_all_modes():
    views_keep_strides = torch.from_dlpack(empty_strided((1, 2, 1), (7, 1, 5), device="cpu")).stride() == (7, 1, 5)


def set_fewest_bytes(bint on_gpu, int64_t nbytes):
    fewest_bytes[on_gpu] = nbytes


cdef bint is_tensor(value) noexcept:
    return PyObject_TypeCheck(value, <PyTypeObject*>Tensor)


cdef bint is_ordinary(tensor) except -1:
    """Neither of a subclass, nor sparse."""
    return (type(tensor) is Tensor or type(tensor) is Parameter) and has_storage(tensor)


cdef int64_t version_of(tensor) except -1:
    cdef int64_t version = fields.known_version(tensor) if type(tensor) is Tensor or type(tensor) is Parameter else -1
    return ask(get_version, tensor) if version < 0 else version


cdef inline bint is_negative(tensor) except -1:
    """For one that `read_view` has taken, as the next is too."""
    if fields.keys_word:
        return fields.words_of(tensor)[fields.keys_word] & fields.negative_key != 0
    return ask(is_neg, tensor)


cdef inline int64_t offset_of(tensor) except -1:
    if fields.offset_word:
        return <int64_t>fields.words_of(tensor)[fields.offset_word]
    return ask(storage_offset, tensor)


cpdef bint is_weight(tensor) except -1:
    """A parameter, or a view of one. An optimizer may change it, and FSDP may free it, with no new version."""
    cdef PyTypeObject* kind = <PyTypeObject*>Parameter
    return PyObject_TypeCheck(tensor, kind) or PyObject_TypeCheck(ask(get_base, tensor), kind)


cpdef list tensors_in(value):
    """The tensors in nested tuples, lists and dicts."""
    if is_tensor(value):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, (tuple, list)) else []


cdef bint read_view(tensor, View* view) except -1:
    return dlpack.read_on_any_device(api, plain_types, tensor, view)


cdef bint read_plain(tensor, View* view) except -1:
    return read_view(tensor, view) and not is_negative(tensor)


cdef bint read_any_large(tensor, View* view) except -1:
    return read_view(tensor, view) and are_many(count_of(view), view)


cdef bint read_large(tensor, View* view) except -1:
    return read_any_large(tensor, view) and not is_negative(tensor)


cdef bint find_large(values, View* view) except -1:
    for value in values:
        if type(value) is tuple or type(value) is list:
            if find_large(value, view):
                return True
        elif read_any_large(value, view):
            return True
    return False


cdef bint are_many(int64_t elements, View* like) noexcept:
    return reach_limits(SMALLER * elements if follows_small else elements, like)


cdef bint are_worth_following(int64_t elements, View* like) noexcept:
    return reach_limits(SMALLER * elements, like)


cdef void follow_small_tensors(bint wanted) noexcept:
    global follows_small
    follows_small = wanted


cdef inline bint reach_limits(int64_t elements, View* like) noexcept:
    return elements >= fewest_elements and elements * (like.bits // 8) >= fewest_bytes[like.device_type != CPU]


cdef int64_t nbytes_of(View* view) noexcept:
    return count_of(view) * (view.bits // 8)


cdef uintptr_t stream_of(View* view) except? 1:
    cdef void* stream = NULL
    if view.device_type == CUDA or view.device_type == ROCM:
        api.stream(view.device_type, view.device_id, &stream)
    return <uintptr_t>stream


cdef bint has_storage(tensor) except -1:
    return (has_hooks() and storage_of(tensor) != NULL) or _torch.has_storage(tensor)


cdef uintptr_t storage_address(tensor) except 0:
    cdef void* storage = storage_of(tensor) if has_hooks() else NULL
    return <uintptr_t>_torch.storage_address(tensor) if storage == NULL else <uintptr_t>storage


cdef int64_t storage_nbytes(tensor) except -1:
    return ask(get_nbytes, ask(untyped_storage, tensor))


cdef bint fills_its_storage(tensor, View* view) except -1:
    return dlpack.is_dense(view) and storage_nbytes(tensor) == nbytes_of(view)


cdef bint shares_storage(tensor, other) except -1:
    """Whether it may lie in the storage of the other one, or of any in nested tuples, lists and dicts."""
    if is_tensor(other):
        return not has_storage(other) or storage_address(other) == storage_address(tensor)
    if type(other) is dict:
        for each in (<dict>other).values():
            if shares_storage(tensor, each):
                return True
    elif isinstance(other, (tuple, list)):
        for each in other:
            if shares_storage(tensor, each):
                return True
    return False


cdef bint lies_in(tensor, storage) except -1:
    return is_tensor(tensor) and ask(untyped_storage, tensor) is storage


cdef all_of_storage(tensor):
    """As a detached vector."""
    flat = ask(detach, tensor).as_strided((storage_nbytes(tensor) // tensor.itemsize,), (1,), 0)
    return flat.conj() if flat.is_conj() else flat


cdef copy_of_storage(tensor):
    return all_of_storage(tensor).clone()


@cython.no_gc
cdef class TensorMeta:
    """An ordinary tensor without its values, so that the same view can be taken of a rebuilt one."""

    cdef bint fits(self, tensor, View* view) except -1:
        """Whether the tensor walks its storage in this way."""
        if len(self.geometry) != 16 * view.ndim:
            return False
        cdef int64_t* numbers = <int64_t*><char*>self.geometry
        for dim in range(view.ndim):
            if numbers[dim] != view.shape[dim] or numbers[view.ndim + dim] != view.strides[dim]:
                return False
        if view.code == COMPLEX and tensor.is_conj() != self.is_conjugate:
            return False
        return offset_of(tensor) == self.offset

    cdef bint is_reshaped(self, TensorMeta whole) except -1:
        """Whether this is contiguous, and covers the same storage as `whole`."""
        cdef int64_t covered = 1
        for dim in reversed(range(len(self.shape))):
            if <int64_t>self.strides[dim] != covered:
                return False
            covered *= <int64_t>self.shape[dim]
        return self.nbytes == whole.nbytes and self.dtype is whole.dtype

    cpdef bint describes(self, tensor) except -1:
        cdef View view
        return read_plain(tensor, &view) and self.fits(tensor, &view) and ask(get_dtype, tensor) is self.dtype

    cdef TensorMeta at(self, int64_t offset):
        if offset == self.offset:
            return self
        cdef TensorMeta moved = TensorMeta.__new__(TensorMeta)
        moved.shape, moved.strides, moved.dtype, moved.device = self.shape, self.strides, self.dtype, self.device
        moved.offset, moved.nbytes, moved.is_conjugate = offset, self.nbytes, self.is_conjugate
        moved.geometry = self.geometry
        return moved

    cpdef empty(self):
        fresh = empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        if self.is_conjugate:
            return fresh.conj()
        return prefer_huge_pages(fresh) if self.nbytes >> 20 else fresh

    cdef within(self, alias):
        """This view of the storage of `alias`, with the same version counter."""
        cdef View view
        if ask(get_dtype, alias) is not self.dtype:
            alias = all_of_storage(alias).view(self.dtype)
        elif read_view(alias, &view) and self.fits(alias, &view):
            return alias
        alias = alias.as_strided(self.shape, self.strides, self.offset)
        return alias.conj() if self.dtype.is_complex and alias.is_conj() != self.is_conjugate else alias


cdef TensorMeta meta_of(tensor, View* view=NULL):
    """A model has few layouts. Sharing them spares the allocator and the CPU's cache."""
    cdef View own
    if view == NULL:
        api.view(<void*>tensor, view := &own)
    cdef uint64_t mixed = view.bits
    for dim in range(view.ndim):
        mixed = (mixed ^ view.shape[dim] ^ view.strides[dim] << 32) * 0x9E3779B97F4A7C15ULL
    cdef TensorMeta meta = recent[mixed >> 56]
    if meta is not None and meta.device_number == device_of(view) and ask(get_dtype, tensor) is meta.dtype:
        if meta.fits(tensor, view) and (views_keep_strides or meta.strides == tensor.stride()):
            return meta
    meta = TensorMeta.__new__(TensorMeta)
    meta.shape = tuple([view.shape[dim] for dim in range(view.ndim)])  # a tracer would make `tensor.shape` tensors
    meta.strides, meta.offset, meta.nbytes = tensor.stride(), tensor.storage_offset(), nbytes_of(view)
    meta.dtype, meta.device, meta.device_number = tensor.dtype, tensor.device, device_of(view)
    meta.is_conjugate = view.code == COMPLEX and tensor.is_conj()
    meta.geometry = array("q", meta.shape + meta.strides).tobytes()
    recent[mixed >> 56] = meta
    return meta
