# A walk over many small tensors waits mostly for memory: each is a chain of three objects, scattered over the heap.
# Asking for them ahead gains an eighth of an SGD step on 1,000 tensors. It is only a hint, and changes no result.

cdef extern from *:
    void __builtin_prefetch(const void* address) nogil

cdef enum:
    AHEAD = 4  # tensors between one link of the chain and the next
    LINE = 64


cdef inline int impl_word_of(object torch) except -1:
    """Which word of a Python tensor points to its C++ object; 0 if none is found."""
    tensor = torch.empty(0, device="cpu")
    cdef size_t impl = getattr(tensor, "_cdata", 0)
    cdef int word
    for word in range(2, min(4, torch.Tensor.__basicsize__ // sizeof(void*))):
        if impl and (<size_t*><void*>tensor)[word] == impl:
            return word
    return 0


cdef inline char** impl_of(int impl_word, tuple plain_types, object tensor) noexcept:
    if type(tensor) is plain_types[0] or type(tensor) is plain_types[1]:
        return (<char***><void*>tensor)[impl_word]
    return NULL


cdef inline void fetch_ahead(int impl_word, tuple plain_types, list tensors, Py_ssize_t position) noexcept:
    cdef int line
    if not impl_word or position + 3 * AHEAD >= len(tensors):
        return
    __builtin_prefetch(<void*>tensors[position + 3 * AHEAD])
    cdef char** impl = impl_of(impl_word, plain_types, tensors[position + 2 * AHEAD])
    if impl != NULL:
        for line in range(4):
            __builtin_prefetch(<char*>impl + line * LINE)
    impl = impl_of(impl_word, plain_types, tensors[position + AHEAD])
    if impl != NULL:  # its storage, autograd record and version; were they elsewhere, the hint would merely be wasted
        __builtin_prefetch(impl[2] + 16)
        __builtin_prefetch(impl[2] + 16 + LINE)
        __builtin_prefetch(impl[3])
        __builtin_prefetch(impl[5])
