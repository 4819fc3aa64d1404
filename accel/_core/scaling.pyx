# cython: infer_types=True, nonecheck=False
"""Foretells the sizes of a step from those of its first calls, and from the trace of a past step with the same calls.

Layers repeat. So once the first one has run, the sizes of all others are known, whether they grow with a sequence's
length, with its square, or not at all. Any other tensor is taken to grow as an earlier one of its size, or its input.
"""

from libc.math cimport fabs

from .trace cimport NEVER, CallRecord


cpdef link_alike(Trace trace):
    """Sets each call's `twin` and `repeats`, and each Value's `source`."""
    cdef dict last_call = {}, last_value = {}
    for at in range(trace.call_count):
        call = &trace.calls[at]
        sizes = tuple([trace.values[index].nbytes for index in range(call.first_value, call[1].first_value)])
        key = call.kind, call.gradients, sizes
        call.twin, call.repeats, last_call[key] = last_call.get(key, NEVER), 0, at
        for index in range(call.first_value, call[1].first_value):
            value = &trace.values[index]
            if call.twin != NEVER:
                value.source = trace.calls[call.twin].first_value + index - call.first_value
            else:
                value.source = last_value.get(value.nbytes, largest_input(trace, call))
            value.growth, last_value[value.nbytes] = 1, index
    for at in reversed(range(trace.call_count)):
        if trace.calls[at].twin != NEVER:
            trace.calls[trace.calls[at].twin].repeats = trace.calls[at].repeats + 1


cdef int largest_input(Trace trace, CallRecord* call) noexcept:
    """Among those that earlier calls have met. Without one, it is the last of their Values."""
    cdef int found = NEVER
    for read in range(call.first_read, call[1].first_read):
        index = trace.reads[read]
        if index < call.first_value and (found == NEVER or trace.values[index].nbytes > trace.values[found].nbytes):
            found = index
    return call.first_value - 1 if found == NEVER else found


cdef double take_sizes(Trace past, Trace live, int at) noexcept:
    """Those of one call. Returns by how many bytes that call and its repeats were foretold wrongly."""
    cdef CallRecord* old = &past.calls[at]
    cdef CallRecord* new = &live.calls[at]
    cdef double kept = fabs(new.fixed - old.fixed) + fabs(new.torch_fixed - old.torch_fixed)
    cdef double working = fabs(new.gradients + new.workspace - old.gradients - old.workspace)
    for index in range(old.first_value, old[1].first_value):
        value, nbytes = &past.values[index], live.values[index].nbytes
        kept += fabs(nbytes - value.nbytes)
        value.growth, value.nbytes = <double>nbytes / max(1, value.nbytes), nbytes
    scale_call(old, new, 1)
    old.heavy, old.fusable, old.needs, old.gives = new.heavy, new.fusable, new.needs, new.gives
    old.from_one_run, old.weight_gradients = new.from_one_run, new.weight_gradients
    return kept * (1 + old.repeats) + working


cdef void rescale(Trace past, int start) noexcept:
    """The calls from this one on, by what `take_sizes` has found of those before."""
    for at in range(start, past.call_count):
        call = &past.calls[at]
        for index in range(call.first_value, call[1].first_value):
            value = &past.values[index]
            value.growth = 1 if value.source == NEVER else past.values[value.source].growth
            value.nbytes = <long long>(value.nbytes * value.growth + 0.5)
        if call.twin != NEVER:
            scale_call(call, &past.calls[call.twin], 1)
        else:
            index = call.first_value if call.first_value < call[1].first_value else largest_input(past, call)
            scale_call(call, call, 1 if index == NEVER else past.values[index].growth)
    for index in range(past.value_count):
        past.values[index].growth = 1


cdef inline void scale_call(CallRecord* call, CallRecord* like, double growth) noexcept:
    call.cost, call.copies = like.cost * growth, <long long>(like.copies * growth + 0.5)
    call.gradients = <long long>(like.gradients * growth + 0.5)
    call.workspace = <long long>(like.workspace * growth + 0.5)
    call.forward_workspace = <long long>(like.forward_workspace * growth + 0.5)
    call.fixed = <long long>(like.fixed * growth + 0.5)
    call.torch_fixed = <long long>(like.torch_fixed * growth + 0.5)
    call.torch_working = <long long>(like.torch_working * growth + 0.5)


cdef void take_state(Trace past, Trace live) noexcept:
    """What has been done so far in the live step, which binds a plan for the rest."""
    for index in range(min(past.value_count, live.value_count)):
        old, new = &past.values[index], &live.values[index]
        old.gone, old.dropped, old.fidelity = old.gone or new.gone, new.dropped, new.fidelity
        old.need = max(old.need, new.need)
