# Tensors as DLPack views. Everything is inline, so each module carries its own copy and none links to another.

from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from *:
    """
    /* Calls a method or reads a property without the interpreter's checks, which cost as much as the
       call itself. The caller has checked the tensor's type. */
    static inline PyObject* ask(PyObject* member, PyObject* tensor) {
        if (Py_IS_TYPE(member, &PyMethodDescr_Type)) {
            PyMethodDef* method = ((PyMethodDescrObject*)member)->d_method;
            if (method->ml_flags == METH_NOARGS) return method->ml_meth(tensor, NULL);
        } else if (Py_IS_TYPE(member, &PyGetSetDescr_Type)) {
            PyGetSetDef* property = ((PyGetSetDescrObject*)member)->d_getset;
            return property->get(tensor, property->closure);
        }
        return PyObject_CallOneArg(member, tensor);
    }
    """
    object ask(object member, object tensor)

cdef enum:
    CPU = 1
    CUDA = 2
    ROCM = 10
    INT = 0
    UINT = 1
    FLOAT = 2
    BFLOAT = 4
    COMPLEX = 5

ctypedef struct View:  # DLTensor
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

ctypedef struct Exchange:  # DLPackExchangeAPI, major version 1
    uint32_t major
    uint32_t minor
    void* previous
    void* allocator
    void* managed_from_object
    void* managed_to_object
    int (*view)(void*, View*) except -1
    int (*stream)(int32_t, int32_t, void**) except -1


cdef inline Exchange* exchange_of(object tensor_type) except NULL:
    capsule = getattr(tensor_type, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        raise ImportError("accel needs torch 2.10 or later, for its DLPack exchange API")
    cdef Exchange* api = <Exchange*>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
    while api != NULL and api.major != 1:
        api = <Exchange*>api.previous
    if api == NULL:
        raise ImportError("this torch has no version 1 of the DLPack exchange API, which accel needs")
    return api


cdef inline tuple plain_types_of(object torch):
    """What the readers below need of torch: the two plain classes, and the test for the negative bit."""
    return torch.Tensor, torch.nn.Parameter, torch.Tensor.is_neg


cdef inline bint read_view(Exchange* api, tuple plain_types, object tensor, View* view) except -1:
    """Fills `view`, if this is an ordinary tensor with memory on the CPU or a CUDA device."""
    return read_on_any_device(api, plain_types, tensor, view) and (view.device_type == CPU or view.device_type == CUDA)


cdef inline bint read_on_any_device(Exchange* api, tuple plain_types, object tensor, View* view) except -1:
    kind = type(tensor)
    if kind is not plain_types[0] and kind is not plain_types[1]:
        return False
    try:
        api.view(<PyObject*>tensor, view)
    except (RuntimeError, BufferError, ValueError, TypeError):  # no storage: sparse, nested, batched, meta
        return False
    if view.data == NULL:
        return False
    view.data += view.byte_offset
    return True


cdef inline bint read_plain(Exchange* api, tuple plain_types, object tensor, View* view) except -1:
    """The gate: fills `view`, and says whether the bytes that it points to are the tensor's values."""
    return read_view(api, plain_types, tensor, view) and not is_lazy(plain_types, tensor, view)


cdef inline bint is_lazy(tuple plain_types, object tensor, View* view) except -1:
    """Whether it has a negative or a conjugate bit, which DLPack drops without a word."""
    return ask(plain_types[2], tensor) or (view.code == COMPLEX and tensor.is_conj())


cdef inline bint was_freed(View* view, int64_t storage_offset) noexcept nogil:
    """Whether it is a view into a storage without memory, so that its address is only its offset."""
    return <int64_t>view.data == storage_offset * (view.bits * view.lanes // 8)


cdef inline int64_t count_of(View* view) noexcept nogil:
    cdef int64_t count = 1
    cdef int dim
    for dim in range(view.ndim):
        count *= view.shape[dim]
    return count


cdef inline int64_t span_of(View* view) noexcept nogil:
    """The elements from its first to its last."""
    cdef int64_t last = 0
    cdef int dim
    for dim in range(view.ndim):
        last += (view.shape[dim] - 1) * view.strides[dim]
    return last + 1


cdef inline bint is_real(View* view) noexcept nogil:
    return (view.code == FLOAT or view.code == BFLOAT) and view.bits >= 16


cdef inline bint is_discrete(View* view) noexcept nogil:
    """Integers, bools and 8-bit floats: rounding moves them by a whole step, or not at all."""
    return not is_real(view) and view.code != COMPLEX


cdef inline int device_of(View* view) noexcept nogil:
    """-1 for the CPU and the index for a CUDA device, as `Tensor.get_device` has it. Any other gets less than -1."""
    return view.device_id if view.device_type == CUDA else -1 if view.device_type == CPU else -2 - view.device_id


cdef inline bint is_contiguous(View* view) noexcept nogil:
    cdef int64_t expected = 1
    cdef int dim
    for dim in range(view.ndim - 1, -1, -1):
        if view.shape[dim] != 1 and view.strides[dim] != expected:
            return False
        expected *= view.shape[dim]
    return True


cdef inline bint is_dense(View* view) noexcept nogil:
    """Whether the elements fill one block of memory, in any order of dims."""
    cdef int64_t covered = 1, count = count_of(view)
    cdef int dim
    while covered < count:
        for dim in range(view.ndim):
            if view.shape[dim] > 1 and view.strides[dim] == covered:
                covered *= view.shape[dim]
                break
        else:
            return False
    return True


cdef inline bint same_shape(View* first, View* second) noexcept nogil:
    cdef int dim
    if first.ndim != second.ndim:
        return False
    for dim in range(first.ndim):
        if first.shape[dim] != second.shape[dim]:
            return False
    return True


cdef inline bint same_layout(View* first, View* second) noexcept nogil:
    cdef int dim
    if not same_shape(first, second) or device_of(first) != device_of(second):
        return False
    for dim in range(first.ndim):
        if first.shape[dim] != 1 and first.strides[dim] != second.strides[dim]:
            return False
    return True
