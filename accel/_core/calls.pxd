from libc.stdint cimport int64_t, uint64_t

from .._host.dlpack cimport View
from .graph cimport Op, Value

cpdef enum Effect:  # what a callable may do to its arguments
    QUERY  # changes nothing, and makes nothing that could be saved
    VIEW  # returns views, or something that is not worth following
    READS
    WRITES  # to its first argument, with a new version
    BACKWARD  # runs autograd, whose hooks go unseen
    OPAQUE  # unknown code that computes: a Function or a custom op. Without a budget it counts as UNKNOWN
    UNKNOWN  # may write to any argument, now or later, unseen

cpdef enum SignRule:  # how a result's Sign follows from those of the float tensors that the call reads
    NO_RULE
    OF_OPERANDS  # it is the least of them, as in a copy or a mean
    OF_PRODUCT  # the same, but a number is an operand too
    OF_SUM  # of two operands that are not negative, one may be a number

cdef enum Detail:  # how much of a call is recorded
    NOTHING
    SAVES  # what its nodes save
    CHEAP_OP  # and an Op, if a replay looks cheap
    NEEDED_OP  # and an Op however it looks, since the last pass replayed it
    ANY_OP  # and an Op, whatever a replay costs

cpdef why_bypassed()
cdef why_intercepted()  # the same, but for the grad mode
cdef bint has_unusual(values) except -1
cdef int64_t bytes_in(values) except -1
cdef bint gathers(index) except -1


cdef inline uint64_t mixed(uint64_t signature, uint64_t number) noexcept:
    return (signature ^ (signature >> 29) ^ number) * 0x9E3779B97F4A7C15ULL


cdef class CompiledDeclaration:  # `Declaration` explains the fields
    cdef object source, name, smooth, continuous, reads_only_shape, autocast, route, composite, formula, formula_holds
    cdef object products, draws, settings, torch_keeps, footprint, pure, varies, sign
    cdef int sign_rule, pole_in
    cdef uint64_t number  # a hash of its name
    cdef Effect effect
    cdef bint saves, saves_factors, saves_only_inputs, saves_result, saves_copy, repeats, copies, moves
    cdef bint updates_others, flattens_batches, keeps_input_instead, from_one_run, reads_no_values, leaves_empty
    cdef double work, workspace, temporaries
    cdef frozenset keywords
    cdef CompiledDeclaration otherwise, as_opaque  # the latter where a subclass or a sparse layout serves it
    cdef dict writes_on_device  # if it is opaque: by kind of call and place, whether the first one wrote to a tensor


cdef class Findings:
    cdef object function  # its class, if it is a Function
    cdef bint had_subclasses
    cdef list device_modes, attributes
    cdef dict fingerprints  # from before the call, by the id of a tensor
    cdef list found  # the ordinary tensors that it reads apart from its arguments, or inside those
    cdef list held  # the Slots for what its node holds out of accel's reach
    cdef set private  # the addresses of the new storages that only its results and its node have
    cdef set computed  # those of the new storages that one of torch's ops has filled
    cdef set padded  # those that began empty, and that such ops have written to only in part
    cdef int64_t temporaries  # the most bytes that such ops had allocated at once, beyond what outlives the call


cdef class Call:
    cdef CompiledDeclaration declared
    cdef Detail detail, required  # how much of it is recorded; how much must be in the next pass, whatever is dropped
    cdef object func, written, result
    cdef tuple args
    cdef dict kwargs
    cdef list slots
    cdef object spared  # a tensor that torch would keep, and that it does not
    cdef Value overwritten  # the Value that `written` had, if that fills its storage
    cdef dict rewritten  # for any write, by address: the Value, a tensor in it, and whether that needed a gradient
    cdef object random_state  # before it, if it draws
    cdef bint has_kernels, has_gradients  # on its device; turned on
    cdef bint is_on_small  # tensors alone, so it has run without hooks
    cdef bint refused  # it must never be replayed
    cdef Findings findings  # of an opaque call
    cdef list made  # each Value that its Op makes, with a tensor in it
    cdef bint routed  # one of accel's ops has served it
    cdef object announced, formula  # that op's result, and its Formula or a function that gives it
    cdef tuple mask  # the arguments of `note_mask`
    cdef int needs  # the Fidelity of what it reads or saves
    cdef Op op

    cdef consult(self, trait)
    cdef uint64_t signature(self, View* large) except? 0
    cdef bint has_argument_in(self, tensor) except -1
    cdef void clear(self) noexcept
