from libc.stdint cimport int64_t, uintptr_t

from accel._host.dlpack cimport View

# Members of Tensor, for `ask`.
cdef object detach, get_base, get_dtype, is_inference, is_leaf, requires_grad, untyped_storage

cdef bint is_tensor(value) noexcept
cdef bint is_ordinary(tensor) except -1
cdef int64_t version_of(tensor) except -1
cpdef bint is_weight(tensor) except -1
cpdef list tensors_in(value)

# Each fills the view, and returns whether the tensor is of its kind.
cdef bint read_view(tensor, View* view) except -1  # an ordinary one with memory, on any device
cdef bint read_plain(tensor, View* view) except -1  # with no lazy sign, which a TensorMeta would lose
cdef bint read_any_large(tensor, View* view) except -1  # a large one, of which only the size may be used
cdef bint read_large(tensor, View* view) except -1  # a plain one that is large, and so worth following
cdef bint find_large(values, View* view) except -1  # the first large one in nested tuples and lists

cdef bint are_many(int64_t elements, View* like) noexcept
cdef bint are_worth_following(int64_t elements, View* like) noexcept  # where a budget cannot be met otherwise
cdef void follow_small_tensors(bint wanted) noexcept  # on this thread, those then count as many
cdef int64_t nbytes_of(View* view) noexcept
cdef uintptr_t stream_of(View* view) except? 1

cdef bint has_storage(tensor) except -1
cdef uintptr_t storage_address(tensor) except 0
cdef int64_t storage_nbytes(tensor) except -1
cdef bint fills_its_storage(tensor, View* view) except -1
cdef bint shares_storage(tensor, other) except -1
cdef bint lies_in(tensor, storage) except -1
cdef all_of_storage(tensor)
cdef copy_of_storage(tensor)

cdef TensorMeta meta_of(tensor, View* view=*)


cdef class TensorMeta:
    cdef readonly tuple shape, strides
    cdef readonly int64_t offset
    cdef readonly int64_t nbytes  # of its elements, which is more than it spans if it is expanded
    cdef readonly object dtype, device
    cdef bytes geometry  # the shape and the strides again, quicker to compare
    cdef int device_number
    cdef bint is_conjugate  # lazily

    cdef bint fits(self, tensor, View* view) except -1
    cdef bint is_reshaped(self, TensorMeta whole) except -1
    cpdef bint describes(self, tensor) except -1
    cdef TensorMeta at(self, int64_t offset)
    cpdef empty(self)
    cdef within(self, alias)
