from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uintptr_t

from .._host.tensors cimport TensorMeta
from .._host.tripwires cimport Wire

cpdef enum Fidelity:  # of a rebuilt tensor to that of forward (invariant 1)
    ROUNDED  # right to rounding, as from a fused chain
    SAME_CALLS  # what torch could have given: a convolution may pick another algorithm, or add in another order
    LIKELY_SAME_BITS  # as from a matrix product: nothing is known to vary, and a fingerprint will tell if it has
    SAME_BITS

cpdef enum Sign:  # of all elements
    UNSIGNED  # or unknown
    NOT_NEGATIVE
    POSITIVE

cpdef enum State:
    UNUSED  # nothing in backward needs it
    KEPT  # its tensor is held, for a node or a replay
    DROPPED  # backward will replay its op
    REBUILT  # dropped, and its replay's tensor is held until each user has had it
    ESCAPED  # unseen code may write to its storage at any time, so nothing may rely on it

cdef dict demands_of(list dropping, int need)
cdef bint drop(list dropping, list roots) except -1
cdef let_go(Slot slot)
cdef check_unchanged(tensor, int64_t version)


cdef inline deref(reference):
    return None if reference is None else reference()


cdef inline bint may_hold_operands(argument) except -1:
    """Most tuples are a convolution's strides or the like."""
    if type(argument) is not tuple:
        return isinstance(argument, (tuple, list, dict))
    for each in <tuple>argument:
        if type(each) is not int:
            return True
    return False


cdef inline bint is_made_from_nothing(Op op) except -1:
    """As zeros are."""
    return not (op.inputs or op.externals or op.is_heavy or op.is_cheap or op.rule or op.declaration.copies)


cdef class Value:
    cdef object __weakref__
    # Only the transitions below write these.
    cdef readonly State state
    cdef readonly int slots, readers  # its users: Slots that stand for it; operands of dropped Values that lie in it
    cdef readonly int need  # the Fidelity that those need
    cdef int fidelity  # less than SAME_BITS if it is kept, but as a rebuilt tensor
    cdef object tensor  # if KEPT for readers, an alias; if REBUILT, what the replay made
    cdef int64_t tensor_version
    cdef int unserved  # users that have yet to get the rebuilt tensor
    cdef PyObject* newest  # heads the list of its Slots, which it does not own
    cdef list dependents  # weakly: its readers, unless it is deep
    # How it was made.
    cdef Op op  # while it may yet be dropped
    cdef TensorMeta meta
    cdef int output_nr  # among the storages that the call writes to, the tensors that it returns, and those it saves
    cdef bint is_deep  # its replays may be as long as the model, so invariants 6 and 7 hold in place of 2 to 5
    # What the ledger knows of its storage.
    cdef readonly int64_t nbytes
    cdef object storage, live  # weakly, until it is overwritten: the storage, and a tensor in it
    cdef object dtype
    cdef int64_t version
    cdef int left_at  # the ledger's clock when the storage died or was overwritten
    cdef uintptr_t stream
    cdef Wire wire
    cdef bint is_activation  # it needs a gradient, or a recorded call made it
    cdef bint is_ours  # this forward pass has allocated it
    cdef bint needs_copy  # a reader's Operand says so
    cdef bint is_snapshot  # `tensor` is a copy from the start
    cdef object suspect  # its live tensor, if `tensor` is a copy that must be found equal to that
    cdef tuple widened_from  # if its values came from a half type: that dtype, and weakly the tensor and its Value
    cdef int sign
    cdef bint has_gaps  # it began empty, so some of it may be any bits
    cdef bint is_returned  # by its call, beside other tensors
    cdef bint is_order  # indices or the like, which its op has read off floats: a fingerprint is taken once it is read
    cdef list orphans  # it joins these when its last node is discarded, so that only replays hold it
    # The policy's notes.
    cdef int index  # in the trace
    cdef int64_t first_saved  # a position
    cdef double traffic  # the bytes that its rebuild moves, with those of its dropped ancestors
    cdef bint is_late_checkpoint  # it is dropped, and is to be kept from the first replay on that passes through it
    cdef bint is_behind_late_checkpoints  # or is one
    cdef bint matters  # it is dropped or read, so the next pass must record who saves it
    cdef readonly str saved_by, refusal

    cdef inline bint is_dropped(self) noexcept:
        return self.state == DROPPED or self.state == REBUILT

    cdef inline void forget_op(self) noexcept:
        self.op = self.op if self.is_dropped() else None

    cdef save(self, Slot slot, int need)
    cdef hold(self, tensor)
    cdef keep(self, rebuilt=*)
    cdef keep_for_good(self, tensor)
    cdef void demand(self, int need) noexcept
    cdef void cache(self, rebuilt, int users) noexcept
    cdef void count_use(self) noexcept
    cdef void uncache(self) noexcept
    cdef release_if_unused(self)
    cdef void escape(self) noexcept

    cdef list linked_slots(self)
    cdef bint has_a_slot_without_it(self) noexcept
    cdef unchanged_original(self)
    cdef obtainable(self)


cdef class Slot:
    cdef object __weakref__
    cdef Value value
    cdef PyObject* older
    cdef PyObject* newer
    cdef int64_t position  # of its call
    cdef object tensor
    cdef int64_t version
    cdef bint is_argument, differentiable, used
    cdef bint is_substitute  # for something that torch keeps, and that a write to this tensor would not reach
    cdef TensorMeta meta  # once it has let go of the tensor, or if it holds a mask
    cdef object original  # weakly: that tensor, if it was an argument of the call; or its storage
    cdef object derive  # makes what the node gets: from `tensor`, or without one from `meta` and `original`
    cdef object read_mask  # of a Slot that holds a mask: reads that off the Value's tensor
    cdef object on_escape  # of a Slot that no node holds: it only watches an operand behind another Slot's mask
    cdef list watchers  # such Slots
    cdef object group  # the SlotGroup that gives it to its node, if any

    cdef link(self, Value value)
    cdef void unlink(self) noexcept


cdef class External:
    cdef object tensor  # as the call got it: FSDP and others swap its `.data`
    cdef object fingerprint  # taken when a replay comes to rely on it
    cdef int64_t version
    cdef TensorMeta meta
    cdef bint is_saved  # by the node of each call that read it
    cdef object original  # if `tensor` is a copy, taken before a write to this

    cdef bint is_intact(self) except -1
    cdef bint seal(self) except -1


cdef class Operand:
    cdef Value value  # it lies in this, in a private `copy`, or in an `external` tensor
    cdef object copy
    cdef External external
    cdef object given  # or else it is this very object, which unknown code gets again
    cdef TensorMeta meta
    cdef int64_t nbytes  # that the op reads
    cdef bint whole  # it is all of the Value, in the layout of the op's result
    cdef bint differentiable
    cdef bint needs_copy  # the Value is not ours, and the call's own node does not read it
    cdef object fingerprint  # if someone may have a pointer to the Value that its tripwire knows nothing of


cdef class Op:
    cdef list inputs, externals  # the Operands that lie in Values; the Externals of the others
    cdef list results  # weakly: its Values, unless it only returns one
    cdef list overwritten  # the Values that it writes to, unless it is `in_place`
    cdef list found  # the Externals that it reaches by itself, as through a closure or inside a subclass
    cdef list checks  # of its results: (output_nr, TensorSummary or fingerprint)
    cdef object group  # weakly: the SlotGroup that may want what a replay saves
    cdef int64_t position, sequence_nr  # of its call; of this among all Ops
    # What a replay costs and gives.
    cdef bint is_cheap  # else only a plan replays it
    cdef bint is_heavy  # a matrix product or the like
    cdef bint fusable  # a rule gives its result, to rounding
    cdef double work  # its arithmetic, counted in passes over its result
    cdef int64_t copied  # the bytes of its private copies
    cdef int64_t copied_activations  # of those, what it would not copy if small tensors were followed
    cdef int depth  # calls behind it that nothing keeps, itself included
    cdef int gives, needs  # the best Fidelity that a replay can have; the least that its inputs must have
    # What a replay needs. accel's own ops have a `rule`, and torch's a `func`.
    cdef readonly object declaration, func, autocast, settings, random_state
    # For unknown code: its class if it is a Function; a list; those that its other arguments had.
    cdef readonly object function, device_modes, attributes
    cdef readonly bint had_gradients, had_subclasses  # turned on
    cdef readonly TensorMeta result  # the first
    cdef readonly list statistics
    cdef readonly bint has_lone_result  # it returns just that tensor, which fills a storage
    cdef readonly bint in_place  # of its first argument
    cdef readonly int threads
    cdef object rule, replayer
    cdef list args
    cdef dict kwargs
    cdef bint needs_autograd  # it would take another path without, or what it saves is among its results

    cpdef bint needs_no_setup(self) except -1
