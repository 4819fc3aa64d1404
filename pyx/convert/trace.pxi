# A forward pass as bare numbers, from which a budget's plan is made. It outlives the step, and holds no tensor.
# A position counts calls. Backward visits them from the last to the first.

cdef enum:
    NEVER = -1  # in place of a position

cdef struct ValueRecord:
    int64_t nbytes
    int born, last_read  # positions; its gradient lives between them
    int maker  # the position of the call that could make it again
    int first_saved, last_saved
    int readers  # calls that could be replayed from it
    bint differentiable
    int nodes_need  # a Fidelity
    bint retired  # overwritten, or out of sight
    bint pinned  # nodes hold it whatever the plan says
    # What has been done to it in this step.
    bint gone  # it can no longer be kept
    bint in_use  # the model still holds it, and may read it again
    bint dropped
    int fidelity, need  # as a Value's
    # The plan.
    bint replayed
    int planned_need, best  # the Fidelity that it must have, and that it can
    int due, last_due  # where backward needs it first, and where last
    int last_user  # the last call that saves it or is replayed from it
    double price  # of having it in backward: kept, or replayed
    double crossing  # the bytes that it adds to a cut before its last user

cdef struct CallRecord:
    uint64_t signature  # of all calls up to this one
    int first_value, first_read  # the next call's end these ranges
    double cost  # of a replay, in FLOPs
    int64_t gradients  # the bytes that its backward reads and makes
    int64_t workspace  # what else it takes while it runs, forward or backward
    int64_t fixed  # the bytes that it keeps outside any Value
    int64_t copies  # of small operands, which its replay reads
    bint replayable, heavy, fusable
    int needs, gives  # as an Op's
    # The plan.
    bint replayed, possible
    int best  # the Fidelity that its replay can have
    bint cut  # no later call asks for a replay of this one, or of any before it
    int due
    double price  # of its replay, with what that needs and nothing else pays for
    double light_price  # the same, if it needs nothing heavy and nothing more kept


cdef void* with_room(void* items, int count, size_t size) except NULL:
    """Doubles an array whenever `count` reaches a power of two, and clears the item at `count`."""
    if count & (count - 1) == 0 and (count == 0 or count >= 64):
        items = PyMem_Realloc(items, max(64, 2 * count) * size)
        if items == NULL:
            raise MemoryError
    memset(<char*>items + count * size, 0, size)
    return items


@cython.final
@cython.no_gc
cdef class Trace:
    cdef ValueRecord* values
    cdef CallRecord* calls  # and one more, which ends the ranges
    cdef int* reads  # the inputs of replayable calls
    cdef readonly int value_count, call_count
    cdef int read_count
    cdef bint has_demanding_saves  # that need more than ROUNDED, other than masks

    def __cinit__(self):
        self.calls = <CallRecord*>with_room(NULL, 0, sizeof(CallRecord))

    def __dealloc__(self):
        PyMem_Free(self.values)
        PyMem_Free(self.calls)
        PyMem_Free(self.reads)

    cdef inline CallRecord* current(self) noexcept:
        """The call that is being recorded."""
        return &self.calls[self.call_count]

    cpdef int add_value(self, int64_t nbytes, bint differentiable, bint made) except -1:
        """One that the current call has `made` and could make again, or else has met."""
        self.values = <ValueRecord*>with_room(self.values, self.value_count, sizeof(ValueRecord))
        cdef ValueRecord* value = &self.values[self.value_count]
        value.nbytes, value.differentiable, value.fidelity = nbytes, differentiable, SAME_BITS
        value.born = value.last_read = self.call_count
        value.maker = self.call_count if made else NEVER
        value.first_saved = value.last_saved = NEVER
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
        self.has_demanding_saves |= need > ROUNDED and value.differentiable

    cpdef describe_replay(self, double cost, bint heavy, bint fusable, int needs, int gives):
        cdef CallRecord* call = self.current()
        call.replayable, call.cost, call.heavy = True, cost, heavy
        call.fusable, call.needs, call.gives = fusable, needs, gives

    cpdef end_call(self, int64_t gradients):
        self.current().gradients = gradients
        self.calls = <CallRecord*>with_room(self.calls, self.call_count + 1, sizeof(CallRecord))
        self.call_count += 1
        self.current().first_value, self.current().first_read = self.value_count, self.read_count

    cdef void rewind(self) noexcept:
        """Forgets what was done to the Values, so that a plan for the next step is free to choose."""
        cdef ValueRecord* value
        cdef int index
        for index in range(self.value_count):
            value = &self.values[index]
            value.gone, value.fidelity, value.need = value.retired, SAME_BITS, value.nodes_need
            value.in_use = False

    def replayed_calls(self):
        return [position for position in range(self.call_count) if self.calls[position].replayed]
