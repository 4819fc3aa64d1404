# Questions about a tensor, and its Place in its storage.

cdef Exchange* api = quiet_exchange()
cdef tuple plain_types = plain_types_of(torch)
cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object empty_strided = torch.empty_strided, detach = Tensor.detach, is_inference = Tensor.is_inference
cdef object untyped_storage = Tensor.untyped_storage, storage_offset = Tensor.storage_offset
cdef object storage_nbytes = torch.UntypedStorage.nbytes, torchs_storage_address = _torch.storage_address
cdef object has_storage = _torch.has_storage
cdef object get_version = _torch.VERSION, get_base = _torch.BASE
cdef object get_dtype = Tensor.dtype, requires_grad = Tensor.requires_grad, is_leaf = Tensor.is_leaf
cdef dict devices = {}  # by number

# Smaller tensors are left to torch: following one costs some 10 µs, and would save 16 KiB.
cdef int64_t fewest_elements = 4096
FEWEST_ELEMENTS = fewest_elements
cdef int64_t fewest_bytes[2]  # on the CPU and on a GPU


def set_fewest_bytes(bint on_gpu, int64_t nbytes):
    fewest_bytes[on_gpu] = nbytes


cdef inline bint are_many(int64_t elements, View* like) noexcept:
    return elements >= fewest_elements and elements * (like.bits // 8) >= fewest_bytes[like.device_type != CPU]


cdef inline bint is_large(View* view) noexcept:
    return are_many(count_of(view), view)


cdef inline bint is_tensor(value) noexcept:
    return PyObject_TypeCheck(value, <PyTypeObject*>Tensor)


cdef inline uintptr_t raw_storage_address(tensor) except 0:
    cdef void* storage = storage_of(tensor) if has_hooks() else NULL
    return <uintptr_t>torchs_storage_address(tensor) if storage == NULL else <uintptr_t>storage


cdef inline storage_address(tensor):
    return raw_storage_address(tensor)


cdef inline int64_t version_of(tensor) except -1:
    return ask(get_version, tensor)


cdef inline bint read_large(tensor, View* view) except -1:
    return read_plain(api, plain_types, tensor, view) and is_large(view)


cdef inline int64_t nbytes_of(View* view) noexcept:
    return count_of(view) * (view.bits // 8)


cdef int64_t span_of(View* view) noexcept:
    """The elements from its first to its last."""
    cdef int64_t last = 0
    cdef int dim
    for dim in range(view.ndim):
        last += (view.shape[dim] - 1) * view.strides[dim]
    return last + 1


cdef bint has_flat_batches(View* view) noexcept:
    """Whether all dims but the last two can be viewed as one."""
    cdef int dim, inner = -1
    for dim in reversed(range(view.ndim - 2)):
        if view.shape[dim] > 1:
            if inner >= 0 and view.strides[dim] != view.shape[inner] * view.strides[inner]:
                return False
            inner = dim
    return True


cdef uintptr_t stream_of(View* view) except? 1:
    cdef void* stream = NULL
    if view.device_type != CPU:
        api.stream(view.device_type, view.device_id, &stream)
    return <uintptr_t>stream


cpdef bint is_weight(tensor) except -1:
    """An optimizer may change a weight, and FSDP may free it, with no new version (invariant 3)."""
    cdef PyTypeObject* kind = <PyTypeObject*>Parameter
    return PyObject_TypeCheck(tensor, kind) or PyObject_TypeCheck(ask(get_base, tensor), kind)


cdef bint fills_its_storage(tensor, View* view) except -1:
    """Whether this is a float tensor that a replay could make anew."""
    return is_real(view) and is_dense(view) and ask(storage_nbytes, ask(untyped_storage, tensor)) == nbytes_of(view)


cdef copy_of_storage(alias):
    """A private tensor with all of the storage of a detached one."""
    return alias.as_strided((ask(storage_nbytes, ask(untyped_storage, alias)) // alias.itemsize,), (1,), 0).clone()


cdef bint shares_storage(tensor, values) except -1:
    """Whether it lies in the storage of any tensor in nested tuples and lists."""
    cdef uintptr_t address = raw_storage_address(tensor)
    for value in values:
        if type(value) is tuple or type(value) is list:
            if shares_storage(tensor, value):
                return True
        elif is_tensor(value) and (not has_any_storage(value) or raw_storage_address(value) == address):
            return True
    return False


cdef inline bint has_any_storage(tensor) except -1:
    return (has_hooks() and storage_of(tensor) != NULL) or has_storage(tensor)


cdef bint find_large(values, int* device) except -1:
    """Whether nested tuples and lists have a large tensor, and its device."""
    cdef View view
    for value in values:
        if type(value) is tuple or type(value) is list:
            if find_large(value, device):
                return True
        elif read_view(api, plain_types, value, &view) and is_large(&view):
            device[0] = device_of(&view)
            return True
    return False


cpdef list tensors_in(value):
    """The tensors in nested tuples, lists and dicts."""
    if is_tensor(value):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Place:
    """An ordinary tensor without its values, so that the same view can be taken of a rebuilt one."""

    cdef readonly tuple shape, strides
    cdef readonly int64_t offset
    cdef readonly int64_t nbytes  # of its elements, which is more than it spans if it is expanded
    cdef readonly object dtype, device

    cdef bint fits(self, tensor, View* view) except -1:
        """Whether the tensor walks its storage in this way."""
        return self.has_steps_of(view) and <int64_t>ask(storage_offset, tensor) == self.offset

    cdef bint is_like(self, tensor, View* view) except -1:
        """Whether the tensor has this layout and dtype, wherever it starts."""
        return self.has_steps_of(view) and ask(get_dtype, tensor) is self.dtype

    cdef bint has_steps_of(self, View* view) except -1:
        return holds(self.shape, view.shape, view.ndim) and holds(self.strides, view.strides, view.ndim)

    cdef bint is_reshaped(self, Place whole) except -1:
        """Whether this is contiguous, and covers the same storage as `whole`."""
        cdef int64_t covered = 1
        cdef Py_ssize_t dim
        for dim in reversed(range(len(self.shape))):
            if <int64_t>self.strides[dim] != covered:
                return False
            covered *= <int64_t>self.shape[dim]
        return self.nbytes == whole.nbytes and self.dtype is whole.dtype

    cpdef empty(self):
        fresh = empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return prefer_huge_pages(fresh)

    cdef within(self, alias):
        """The tensor at this place in the storage of `alias`, with the same version counter."""
        cdef View view
        if ask(get_dtype, alias) is not self.dtype:
            count = alias.untyped_storage().nbytes() // alias.itemsize
            alias = alias.as_strided((count,), (1,), 0).view(self.dtype)
        elif read_view(api, plain_types, alias, &view) and self.fits(alias, &view):
            return alias
        return alias.as_strided(self.shape, self.strides, self.offset)


cdef enum:
    RECENT = 256

cdef list recent_tuples = [()] * RECENT  # by hash


cdef tuple tuple_of(int64_t* numbers, int count):
    """A model has few shapes. Sharing their tuples spares the allocator, the collector and the CPU's cache."""
    cdef uint64_t mixed = count
    cdef int index
    for index in range(count):
        mixed = (mixed ^ <uint64_t>numbers[index]) * 0x9E3779B97F4A7C15ULL
    cdef Py_ssize_t place = (mixed >> 32) % RECENT
    cdef tuple known = recent_tuples[place]
    if not holds(known, numbers, count):
        known = recent_tuples[place] = tuple([numbers[index] for index in range(count)])
    return known


cdef inline bint holds(tuple known, int64_t* numbers, int count) except -1:
    cdef int index
    if len(known) != count:
        return False
    for index in range(count):
        if <int64_t>known[index] != numbers[index]:
            return False
    return True


cdef inline bint has_dim_of_one(View* view) noexcept:
    cdef int dim
    for dim in range(view.ndim):
        if view.shape[dim] == 1:
            return True
    return False


cdef Place place_of(tensor):
    cdef Place place = Place.__new__(Place)
    cdef View view
    api.view(<void*>tensor, &view)
    place.shape = tuple_of(view.shape, view.ndim)
    # DLPack is free to change the stride of a dim of size 1, from which a convolution picks its memory format.
    place.strides = tensor.stride() if has_dim_of_one(&view) else tuple_of(view.strides, view.ndim)
    place.offset, place.nbytes, place.dtype = ask(storage_offset, tensor), nbytes_of(&view), ask(get_dtype, tensor)
    place.device = devices.get(device_of(&view))
    if place.device is None:
        place.device = devices[device_of(&view)] = tensor.device
    return place
