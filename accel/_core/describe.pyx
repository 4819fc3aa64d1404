"""Enters a call that has just run into the graph: a Value behind each Slot, and an Op behind its results."""

from cpython.weakref cimport PyWeakref_NewRef

from .._host.dlpack cimport View, ask, is_real
from .._host.formulas cimport Formula
from .._host.tensors cimport (
    TensorMeta, detach, get_dtype, is_weight, meta_of, read_large, read_plain, read_view, shares_storage,
    untyped_storage, version_of,
)
from .calls cimport ANY_OP, CHEAP_OP, SAVES
from .graph cimport ROUNDED, SAME_BITS, SAME_CALLS, Op, Slot, Value, deref
from .ledger cimport copy_in_place_of
from .results cimport add_lone_result, add_results, group_slots, has_lone_result
from .signs cimport is_clear_of_its_pole

from functools import partial

import torch

from . import stand_ins
from .ledger import old_values_at

cdef object float32 = torch.float32


cdef describe(Policy policy, Call call, replayer):
    """Inputs come first, since whether a result can be rebuilt depends on which of them are kept."""
    cdef Slot slot
    cdef Value value
    cdef View view, made
    cdef list later = []  # the Slots whose Values may be made by the call
    cdef list small = []  # those that get a Value only if the call has made it, or if they are part of a large one
    cdef Op op
    if call.args and call.result is call.args[0] and call.written is None and not (call.slots or call.rewritten):
        return
    if call.announced is not call.result or type(call.formula) is not Formula:
        call.formula = call.formula() if call.announced is call.result and call.formula is not None else None
    cdef Formula formula = call.formula
    cdef bint has_masks = formula is not None and formula.masked is not None
    cdef bint is_lone = has_lone_result(policy.ledger, call, &made), is_any = call.detail == ANY_OP
    call.needs = need_of(call, formula) if is_lone or is_any or call.slots else SAME_BITS
    if is_any and call.needs == SAME_BITS and is_clear_of_its_pole(policy.ledger, call):
        call.needs = SAME_CALLS
    cdef bint is_grouped = is_any and call.needs == SAME_BITS and call.declared.from_one_run and not has_masks
    call.needs = SAME_CALLS if is_grouped else call.needs
    for slot in () if has_masks else call.slots:
        tensor = slot.tensor
        if not read_large(tensor, &view):
            if is_any and not (is_lone and (is_grouped or not slot.differentiable or is_weight(tensor))):
                small.append(slot)
        elif is_weight(tensor) or version_of(tensor) != slot.version:
            continue
        elif slot.differentiable and reads_only_shape(call, slot) and not shares_storage(tensor, call.result):
            call.spared, call.required = tensor, SAVES
            slot.meta, slot.original = meta_of(tensor, &view), PyWeakref_NewRef(ask(untyped_storage, tensor), None)
            slot.tensor, slot.derive = None, stand_ins.blank
        elif is_grouped or (is_any and not is_lone) or (is_lone and shares_storage(tensor, call.result)):
            later.append(slot)
        elif is_any and policy.ledger.find(tensor) is None and not call.has_argument_in(tensor):
            if is_copy_of_overwritten(policy.ledger, call, tensor, &view):
                attach(policy, call, slot, &view)
            else:
                later.append(slot)
        else:
            attach(policy, call, slot, &view)
    if is_lone:
        op = add_lone_result(policy, call, &made, later)
    else:
        op = add_results(policy, call, later, small, is_grouped) if is_any else None
    if op is not None:
        op.replayer = replayer
    policy.note_results(call)
    if is_grouped and call.slots and not group_slots(policy.ledger, call, op):
        call.needs = SAME_BITS
    if is_lone and call.declared.moves and note_widening(policy.ledger, call, &made):
        call.required = CHEAP_OP
    for slot in later:
        read_view(slot.tensor, &view)
        attach(policy, call, slot, &view)
    for slot in small:
        value = policy.ledger.find(slot.tensor) if read_plain(slot.tensor, &view) else None
        if value is not None and value.is_ours and version_of(slot.tensor) == slot.version:
            if not is_grouped or (op is not None and value.op is op):  # a replay reads a copy of a small input
                attach(policy, call, slot, &view)
    if call.args and call.mask is not None:
        watch_operands(policy.ledger, call)
    elif call.args and has_masks:
        link_masks(policy, call, formula)


cdef int need_of(Call call, Formula formula) except -1:
    if call.declared.reads_no_values:
        return ROUNDED
    if not call.args and formula is not None and formula.masked is None:  # accel's own norms
        return ROUNDED if formula.smooth else SAME_BITS
    if call.consult(call.declared.smooth):
        return ROUNDED
    return SAME_CALLS if call.consult(call.declared.continuous) else SAME_BITS


cdef attach(Policy policy, Call call, Slot slot, View* view):
    cdef Value value = call.overwritten
    if not is_copy_of_overwritten(policy.ledger, call, slot.tensor, view):
        value = policy.value_of(slot.tensor, view)
    slot.is_substitute = call.routed and call.declared.keeps_input_instead and slot is call.slots[0]
    if value is None:
        if slot.is_substitute:
            copy_in_place_of(slot, slot.tensor)
        return
    if slot.is_substitute:
        policy.ledger.substituted.append(PyWeakref_NewRef(value, None))
    value.is_activation |= slot.differentiable
    if call.findings is not None and slot in call.findings.held:
        value.keep_for_good(slot.tensor)
    if not value.slots:
        value.saved_by = call.declared.name
    policy.save(call, slot, value, view)


cdef bint is_copy_of_overwritten(Ledger ledger, Call call, saved, View* view) except -1:
    """An in-place op that needs its input saves a clone, which can be rebuilt as the input could."""
    if call.overwritten is None or not call.declared.saves_copy:
        return False
    if saved.dtype is not call.written.dtype or call.has_argument_in(saved):
        return False
    return ledger.find(saved) is None and meta_of(call.written).fits(saved, view)


cdef bint reads_only_shape(Call call, Slot slot) except -1:
    """A node that has saved a second tensor with a gradient, such as a weight, reads each for the other's."""
    for other in call.slots:
        if other is not slot and (<Slot>other).differentiable:
            return False
    return call.consult(call.declared.reads_only_shape)


cdef link_masks(Policy policy, Call call, Formula formula):
    """To the tensor that torch would have kept instead."""
    cdef Slot slot
    cdef View view
    if call.written is not None and call.declared.saves_copy:
        return  # torch keeps a copy, which nobody can reach
    cdef bint is_argument = call.written is None and not call.declared.saves_result
    tensor = formula.operands[0] if is_argument else call.result
    cdef Value value = policy.value_of(tensor, &view) if read_large(tensor, &view) else None
    if value is None:
        return
    call.spared = tensor
    cdef TensorMeta result = call.op.result if call.op is not None and call.op.has_lone_result else meta_of(call.result)
    for plane, slot in enumerate(call.slots):
        slot.read_mask = partial(stand_ins.read_mask, formula.masked, formula.operands[1:], result, plane)
        slot.meta = meta_of(tensor) if is_argument else result
        slot.original = PyWeakref_NewRef(tensor, None) if is_argument else None
        slot.link(value)


cdef watch_operands(Ledger ledger, Call call):
    """For a mask that was read off another mask, or off several operands."""
    cdef Slot slot
    cdef View view
    cdef list watchers = []
    mask = stand_ins.MaskOfOperands(*call.mask)
    for position, tensor in enumerate(call.mask[0]):
        if tensor is None or is_weight(tensor) or not read_view(tensor, &view):
            continue
        if (value := ledger.value_of(tensor, &view)) is None:
            mask.expose(position, tensor, partial(old_values_at, meta_of(tensor), tensor, None))
            continue
        watchers.append(slot := Slot.__new__(Slot))
        slot.on_escape, slot.meta = partial(mask.expose, position), meta_of(tensor)
        slot.original = PyWeakref_NewRef(tensor, None)
        slot.link(value)
    for plane, slot in enumerate(call.slots):
        slot.derive, slot.watchers = partial(mask.read, plane), watchers


# Language models cast half-type logits to float32 for their loss, which can keep the half type's values instead.

cdef bint note_widening(Ledger ledger, Call call, View* made) except -1:
    """For a call that only moves the values of its first argument. Returns whether they came from a half type."""
    cdef View view
    argument, result = call.args[0], call.result
    if ask(get_dtype, result) is not float32 or not read_large(argument, &view) or not is_real(&view):
        return False
    cdef Value source = ledger.find(argument), value
    if view.bits != 16 and (source is None or source.widened_from is None):
        return False
    source, value = ledger.value_of(argument, &view), ledger.value_of(result, made)
    if value is None or (view.bits != 16 and source is None):
        return False
    value.widened_from = ask(get_dtype, argument) if view.bits == 16 else source.widened_from[0], None, None
    if view.bits == 16 and call.declared.copies and source is not None and argument.stride() == result.stride():
        if not is_weight(argument):
            value.widened_from = argument.dtype, PyWeakref_NewRef(argument, None), PyWeakref_NewRef(source, None)
    return True


cdef narrowed(Ledger ledger, tensor):
    """A detached half-type tensor with the same values, or None: a view of the original if that is unchanged."""
    cdef View view
    cdef Value value = ledger.value_of(tensor, &view) if read_large(tensor, &view) else None
    if value is None or value.widened_from is None:
        return None
    dtype, original, source = value.widened_from
    original, source = deref(original), deref(source)
    if source is None or not read_large(original, &view) or ledger.value_of(original, &view) is not source:
        return ask(detach, tensor).to(dtype)
    offset = original.storage_offset() + tensor.storage_offset()
    return ask(detach, original).as_strided(tensor.shape, tensor.stride(), offset)
