# cython: infer_types=True, nonecheck=False
"""A forward pass as bare numbers, in which a plan is marked."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from libc.math cimport INFINITY
from libc.string cimport memset


cdef void* with_room(void* items, int count, size_t size) except NULL:
    """Doubles an array whenever `count` reaches a power of two, and clears the item at `count`."""
    if count & (count - 1) == 0 and (count == 0 or count >= 64):
        items = PyMem_Realloc(items, max(64, 2 * count) * size)
        if items == NULL:
            raise MemoryError
    memset(<char*>items + count * size, 0, size)
    return items


cdef class Trace:
    """It outlives the step, and holds no tensor."""

    def __cinit__(self):
        self.calls, self.most_guessed = <CallRecord*>with_room(NULL, 0, sizeof(CallRecord)), INFINITY

    def __dealloc__(self):
        PyMem_Free(self.values)
        PyMem_Free(self.calls)
        PyMem_Free(self.reads)

    cpdef int add_value(self, int64_t nbytes, bint differentiable, bint made) except -1:
        """One that the current call has `made` and could make again, or else has met."""
        self.values = <ValueRecord*>with_room(self.values, self.value_count, sizeof(ValueRecord))
        cdef ValueRecord* value = &self.values[self.value_count]
        value.nbytes, value.differentiable, value.fidelity = nbytes, differentiable, PERFECT
        value.born = value.last_read = self.call_count
        value.maker = self.call_count if made else NEVER
        value.first_saved = value.last_saved = value.last_alive = value.torch_saved_at = NEVER
        self.value_count += 1
        return self.value_count - 1

    cpdef add_read(self, int index):
        self.reads = <int*>with_room(self.reads, self.read_count, sizeof(int))
        self.reads[self.read_count] = index
        self.read_count += 1
        self.values[index].readers += 1
        self.values[index].last_read = self.call_count

    cpdef add_save(self, int index, int need):
        cdef ValueRecord* value = &self.values[index]
        if value.first_saved == NEVER:
            value.first_saved = self.call_count
        value.last_saved = self.call_count
        value.nodes_need, value.need = max(value.nodes_need, need), max(value.need, need)
        self.has_demanding_saves |= need > 0 and value.differentiable

    cpdef describe_replay(self, double cost, bint heavy, bint fusable, int needs, int gives):
        cdef CallRecord* call = &self.calls[self.call_count]
        call.replayable, call.cost, call.heavy = True, cost, heavy
        call.fusable, call.needs, call.gives = fusable, needs, gives

    cpdef end_call(self, int64_t gradients):
        self.calls[self.call_count].gradients = gradients
        self.calls = <CallRecord*>with_room(self.calls, self.call_count + 1, sizeof(CallRecord))
        self.call_count += 1
        call = &self.calls[self.call_count]
        call.first_value, call.first_read = self.value_count, self.read_count

    cpdef bint has_signature(self, int position, uint64_t signature) noexcept:
        return position < self.call_count and self.calls[position].signature == signature

    def torchs_bytes(self, calls=None):
        """What plain torch holds after forward, and at most; or would, if it ended after so many `calls`."""
        cdef double held = 0, peak = 0
        cdef double* saved = <double*>PyMem_Calloc(self.call_count + 1, sizeof(double))
        if saved == NULL:
            raise MemoryError
        for index in range(self.value_count):
            if self.values[index].torch_saved_at != NEVER:
                saved[self.values[index].torch_saved_at] += self.values[index].nbytes
        for at in range(self.call_count + 1 if calls is None else min(<int>calls, self.call_count)):
            held += saved[at] + self.calls[at].torch_fixed
            peak = max(peak, held + self.calls[at].torch_working)
        PyMem_Free(saved)
        return held, peak

    def marks(self):
        """The plan, as a byte for each Value."""
        return bytes([self.values[index].replayed for index in range(self.value_count)])

    def allow_restores(self):
        """Lets a plan keep Values that are gone, at the price of making them again before backward."""
        cdef int best
        cdef bint possible
        for at in range(self.call_count):
            call = &self.calls[at]
            possible, best = call.replayable, call.gives
            for read in range(call.first_read, call[1].first_read):
                value = &self.values[self.reads[read]]
                possible &= not value.gone and value.fidelity >= call.needs
                best = min(best, value.fidelity)
            for index in range(call.first_value, call[1].first_value):
                value = &self.values[index]
                if possible and value.gone and value.maker == at:
                    value.gone, value.fidelity = False, max(best, value.need if value.dropped else 0)

    def rewind(self):
        """Forgets what was done to the Values, so that a plan for the next step is free to choose."""
        self.counts_forward = True
        for index in range(self.value_count):
            value = &self.values[index]
            value.gone, value.fidelity, value.need, value.in_use = value.overwritten, PERFECT, value.nodes_need, False

    def replayed_calls(self):
        return [position for position in range(self.call_count) if self.calls[position].replayed]
