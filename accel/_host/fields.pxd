from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    VERSION_AT = 4  # in 32-bit words of a version counter, after its virtual table and its counts of references

cdef int impl_word
# Places in words of a C++ tensor, or 0 where unknown.
cdef int offset_word, keys_word, counter_word
cdef uint64_t negative_key


cdef inline uint64_t* words_of(tensor) noexcept:
    return (<uint64_t**><void*>tensor)[impl_word]


cdef inline int64_t known_version(tensor) noexcept:
    """-1 if that takes torch, as for an inference tensor."""
    cdef uint32_t* counter = <uint32_t*>words_of(tensor)[counter_word] if counter_word else NULL
    return -1 if counter == NULL else <int64_t>counter[VERSION_AT]
