"""The fingerprint of a tensor that is too small to be worth a launch."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from accel._host.dlpack cimport COMPLEX, CPU, View, ask, is_dense, was_freed
from accel._host.tensors cimport nbytes_of, read_plain

import torch

cdef object storage_offset = torch.Tensor.storage_offset

cdef enum:
    MOST_BYTES = 32 << 10  # which the host hashes in the 5 µs that a launch would take

cdef uint64_t ODD = 0x9E3779B97F4A7C15ULL


cdef inline uint64_t stirred(uint64_t state, uint64_t word) noexcept nogil:
    """One to one in each of the two, so a change to a single word always shows."""
    state = (state ^ word) * ODD
    return state ^ (state >> 32)


cpdef of_small(tensor):
    """None unless it is small and dense, with memory on the CPU."""
    cdef View view
    if read_plain(tensor, &view) and view.device_type == CPU and view.code != COMPLEX:
        if 0 < nbytes_of(&view) <= MOST_BYTES and is_dense(&view) and not was_freed(&view, ask(storage_offset, tensor)):
            return of_bytes(view.data, nbytes_of(&view))


cdef int64_t of_bytes(char* address, size_t count) noexcept:
    cdef uint64_t[4] states = [1, 2, 3, 4]  # four chains hide the time of a multiplication
    cdef uint64_t[4] words
    cdef size_t start, lane
    for start in range(0, count, 32):
        if count - start < sizeof(words):
            words = [0, 0, 0, 0]
            memcpy(words, address + start, count - start)
        else:
            memcpy(words, address + start, sizeof(words))
        for lane in range(4):
            states[lane] = stirred(states[lane], words[lane])
    return <int64_t>stirred(stirred(stirred(stirred(0, states[0]), states[1]), states[2]), states[3])
