"""Advancing torch's CPU generator by hand, under the lock that torch's own ops take.

`get_state` and `set_state` each take that lock alone, so another thread's op could draw between them.
"""

from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy

import torch

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)

cdef enum:
    WORDS = 624  # of a Mersenne Twister's state

cdef struct Twister:  # at::mt19937_data_pod
    uint64_t seed
    int32_t left  # one more than the words that are left
    uint8_t seeded
    uint32_t next
    uint32_t words[WORDS]

cdef struct Generator:  # the start of at::CPUGeneratorImpl
    void* virtual_table
    uint64_t references
    pthread_mutex_t lock
    uint64_t device, dispatch_keys
    void* python_object
    Twister twister


cdef inline Generator* inside(generator) except NULL:
    return <Generator*><uintptr_t>generator._cdata


def knows_layout():
    """Whether this torch's generator lies in memory as declared here. If not, call nothing else."""
    cdef uint32_t seed = 0x5EED
    probe = torch.Generator("cpu").manual_seed(seed)
    cdef Twister* twister = &inside(probe).twister
    return twister.seed == twister.words[0] == seed and twister.left == 1


def read(generator):
    """The twister's words, as bytes, and how many of them are spent."""
    cdef Generator* shared = inside(generator)
    cdef Twister twister
    with nogil:
        pthread_mutex_lock(&shared.lock)
        twister = shared.twister
        pthread_mutex_unlock(&shared.lock)
    return (<char*>twister.words)[:sizeof(twister.words)], WORDS + 1 - twister.left


def advance(generator, const char* read_words, int read_used, const int32_t[::1] words, int used):
    """Sets the twister's state if it still is what `read` gave. Returns whether it did."""
    cdef Generator* shared = inside(generator)
    cdef Twister* twister = &shared.twister
    cdef bint is_unchanged
    with nogil:
        pthread_mutex_lock(&shared.lock)
        is_unchanged = twister.left == WORDS + 1 - read_used and not memcmp(twister.words, read_words, 4 * WORDS)
        if is_unchanged:
            memcpy(twister.words, &words[0], 4 * WORDS)
            twister.next, twister.left = used, WORDS + 1 - used
        pthread_mutex_unlock(&shared.lock)
    return is_unchanged
