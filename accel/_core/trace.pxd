from libc.stdint cimport int64_t, uint64_t

cdef enum:
    NEVER = -1  # in place of a position, which counts calls. Backward visits them from the last to the first.
    PERFECT = 100  # above any fidelity
    FLOPS_PER_BYTE = 10  # what moving a byte costs, between a CPU's figure and a GPU's in float32
    MOST_MOVED = 10  # bytes, for each one that a cheap replay frees: the tanh form of GELU, written out, takes 9

cdef struct ValueRecord:
    int64_t nbytes
    int born, last_read  # positions; its gradient lives between them
    int last_alive  # the last position at which the model itself holds it, if the forward pass has allocated it
    int last_seen  # the same, as far as a look before each call has shown
    int maker  # the position of the call that could make it again
    int first_saved, last_saved
    int readers  # calls that could be replayed from it
    bint differentiable
    int torch_saved_at  # the first position at which plain torch saves it
    int nodes_need  # a fidelity: the higher, the closer to forward's bits
    int external_escapes  # that came before it
    bint overwritten  # or out of sight
    bint held_anyway  # by nodes, whatever the plan says
    # For a step with other sizes.
    int source  # an earlier Value that it is taken to grow with
    double growth  # since the later ones were last rescaled
    # What has been done to it in this step.
    bint dropped, gone  # if gone, it can no longer be kept
    bint in_use  # the model still holds it, and may read it again
    int fidelity, need
    # The plan.
    bint replayed
    bint is_pinned  # its replay would make a later call's kept results useless
    int planned_need, best  # the fidelity that it must have, and that it can
    int needed_at, needed_until  # positions, in backward's order
    int last_user  # the last call that saves it or is replayed from it
    double price  # of having it in backward: kept, or replayed
    double crossing  # the bytes that it adds to a checkpoint before its last user

cdef struct CallRecord:
    uint64_t signature  # of all calls up to this one, but not of their sizes
    uint64_t kind  # a hash of this call's name and of the two before it
    int twin, repeats  # the last call of that kind and of the same sizes, as in the layer before; how many follow
    int first_value, first_read  # the next call's end these ranges
    double cost  # of a replay, in FLOPs
    int64_t gradients  # the bytes that its backward reads and makes
    int64_t weight_gradients  # those that it makes for weights, beyond as many again
    int64_t workspace  # what else its backward takes
    int64_t forward_workspace  # or 0 if nothing is known, and then a replay is given the other
    int64_t fixed  # the bytes that it keeps outside any Value
    int64_t copies  # of small operands, which its replay reads
    int64_t torch_fixed, torch_working  # what plain torch keeps outside any Value, and makes in its backward
    bint replayable, heavy, fusable
    bint from_one_run  # if an input that it has saved is rebuilt, it runs again, though all that it made is kept
    int needs, gives  # fidelities
    # The plan.
    bint replayed, possible
    int best  # the fidelity that its replay can have
    bint checkpoint  # no later call asks for a replay of this one, or of any before it
    int replayed_at
    double price  # of its replay, with what that needs and nothing else pays for
    double light_price  # the same, if it needs nothing heavy and nothing more kept


cdef class Trace:
    cdef ValueRecord* values
    cdef CallRecord* calls  # and one more: the call that is being recorded
    cdef int* reads  # the inputs of replayable calls
    cdef readonly int value_count, call_count, read_count
    cdef public bint counts_forward  # its peak too, which a plan can lower only in a step that is yet to come
    cdef public double weight_room  # the most of a call's `weight_gradients` that a plan leaves room for
    cdef public int doubted_at  # the position of a call of whose workspace, with those, a forecast counts only a part
    cdef public double most_guessed  # that part
    cdef readonly bint has_opaque_calls
    cdef bint has_demanding_saves  # that need more than the least fidelity, other than masks

    cpdef int add_value(self, int64_t nbytes, bint differentiable, bint made) except -1
    cpdef add_read(self, int index)
    cpdef add_save(self, int index, int need)
    cpdef describe_replay(self, double cost, bint heavy, bint fusable, int needs, int gives)
    cpdef end_call(self, int64_t gradients)
    cpdef bint has_signature(self, int position, uint64_t signature) noexcept
