ctypedef void (*Hook)(void* storage) noexcept nogil

cdef bint has_hooks() noexcept nogil
cdef void* storage_of(tensor) noexcept
cdef Hook hook_of(void* storage) noexcept nogil
cdef void set_hook(void* storage, Hook hook) noexcept nogil
