from libc.stdint cimport uint8_t

ctypedef void (*Hook)(void* storage) noexcept nogil

cdef enum:
    STORAGE_WORD = 2  # of a C++ tensor, after its virtual table and its count of references

cdef int impl_word
# Offsets in bytes, or 0 where unknown. torch looks at the switches only while the first one is set.
cdef int checks_at, lock_at, hook_at


cdef inline bint has_hooks() noexcept nogil:
    return hook_at != 0


cdef inline void* storage_of(tensor) noexcept:
    """NULL if it has none. Only where `has_hooks`."""
    return (<void***><void*>tensor)[impl_word][STORAGE_WORD]


cdef inline Hook hook_of(void* storage) noexcept nogil:
    return (<Hook*>(<char*>storage + hook_at))[0]


cdef inline void set_hook(void* storage, Hook hook) noexcept nogil:
    (<Hook*>(<char*>storage + hook_at))[0] = hook
    if hook != NULL:
        (<uint8_t*>storage)[checks_at] = True
