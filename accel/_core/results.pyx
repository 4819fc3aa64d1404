"""Finds what a call has made, and gives it Values with the call's Op behind them.

Most calls have a lone result, and only those are replayed without a budget. Under one, a call's results are all the
large storages that it writes to, returns, or makes on the way and saves, as attention does its log-sum-exp.
"""

from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t

from .._host.dlpack cimport ask, count_of, is_discrete, is_real, span_of
from .._host.tensors cimport (
    all_of_storage, are_worth_following, fills_its_storage, has_storage, is_inference, is_ordinary, is_weight, meta_of,
    read_large, read_plain, read_view, storage_address, storage_nbytes, tensors_in, untyped_storage,
)
from .calls cimport ANY_OP, CHEAP_OP
from .graph cimport LIKELY_SAME_BITS, SAME_BITS, External, Operand, Slot, Value, is_made_from_nothing
from .nodes cimport SlotGroup
from .operands cimport any_op_of, lone_op_of
from .signs cimport sign_of_result

from .. import _torch
from .._runtime import summaries

cdef enum:
    FEW = 8  # indices that are this many times smaller than the floats behind them are kept, as a router's are


cdef bint has_lone_result(Ledger ledger, Call call, View* view) except -1:
    """Whether an Op is wanted, and the call is pure and has filled a large storage with its one result."""
    cdef bint is_pure = call.formula is not None or call.declared.repeats
    if call.detail == ANY_OP:
        is_pure |= call.declared.products is not None or call.declared.reads_no_values
    if call.detail < CHEAP_OP or not is_pure:
        return False
    if not read_large(call.result, view) or not (is_real(view) or call.detail == ANY_OP):
        return False
    if ledger.find(call.result) is not None or ask(is_inference, call.result):
        return False
    if call.written is None and call.has_argument_in(call.result):
        return False
    return fills_its_storage(call.result, view) and (call.written is None or call.kwargs.get("out") is None)


cdef Op add_lone_result(Policy policy, Call call, View* view, list slots):
    cdef Op op = lone_op_of(policy, call, view)
    if op is None:
        return None
    cdef Value value = policy.ledger.begin(call.result, view)
    value.op, value.meta, value.live, value.is_activation = op, op.result, PyWeakref_NewRef(call.result, None), True
    call.op = op
    if call.detail == ANY_OP:
        call.made, value.sign = [(value, call.result)], sign_of_result(call, op)
        value.has_gaps = call.declared.leaves_empty or (call.overwritten is not None and call.overwritten.has_gaps)
        if slots and not (op.is_cheap or op.rule is not None or call.routed or op.in_place):
            add_values(policy.ledger, call, op, saved_anew(policy.ledger, call, slots, 1, set()))
            if len(call.made) > 1:
                op.results, op.fusable = [PyWeakref_NewRef(each, None) for each, _ in call.made], False
    return op


cdef Op add_results(Policy policy, Call call, list slots, list small, bint is_grouped):
    """The Op comes back even if it has no Value, where a SlotGroup may want it.

    Of what the call saves, `small` tensors count too: a recurrent layer has some for each step of a sequence.
    """
    cdef Ledger ledger = policy.ledger
    cdef list written = [tensor for _, tensor, _ in call.rewritten.values()] if call.rewritten else []
    cdef list returned = tensors_in(call.result), found = []
    cdef set addresses = set()
    cdef Value value
    cdef View view
    if call.refused or not (call.args or call.findings is not None):
        return None
    for output_nr, tensor in enumerate(written):
        if ledger.find(tensor) is None:
            found.append((output_nr, all_of_storage(tensor)))
    for output_nr, tensor in enumerate(returned, len(written)):
        if read_large(tensor, &view) and is_new(ledger, call, tensor, addresses):
            found.append((output_nr, tensor))
    cdef int shown = len(found)
    if (slots or (small and found)) and not call.routed:
        found += saved_anew(ledger, call, slots + small, len(written) + len(returned), addresses)
    if not (found or (is_grouped and slots)) or not can_be_replayed(call):
        return None
    like = max([tensor for _, tensor in found], key=size_of) if found else (<Slot>slots[0]).tensor
    cdef Op op = any_op_of(policy, call, like)
    if op is None:
        return None
    call.made = []
    if is_grouped and not call.declared.repeats and (call.findings is not None or op.inputs):
        add_summaries(call, op, found[:shown], len(written) + len(returned))
    found = [each for position, each in enumerate(found) if position >= shown or may_be_dropped(call, op, each[1])]
    add_values(ledger, call, op, found)
    for value, tensor in call.made:
        value.has_gaps = has_gaps(call, op, tensor)
        value.is_returned = len(written) <= value.output_nr < len(written) + len(returned)
        value.is_order = op.needs == LIKELY_SAME_BITS and value.output_nr < len(written) + len(returned)
        if value.output_nr < len(written):  # the flat view is about to go
            value.live = PyWeakref_NewRef(_torch.base_of(written[value.output_nr]), None)
        if value.output_nr == 0 and (not written or call.overwritten is not None):
            value.sign = sign_of_result(call, op)
    op.results = [PyWeakref_NewRef(value, None) for value, _ in call.made]
    call.op = op if call.made else None
    return op


def size_of(tensor):
    return storage_nbytes(tensor)


cdef bint can_be_replayed(Call call) except -1:
    if call.written is not None and not call.rewritten:  # its old values are not to be had
        return False
    for value, tensor, _ in call.rewritten.values() if call.rewritten else ():
        if storage_nbytes(tensor) != (<Value>value).nbytes:  # `out=` may grow
            return False
    if call.routed and (call.declared.keeps_input_instead or call.consult(call.declared.draws)):
        return False  # a route takes no random state
    return call.consult(call.declared.pure) and not call.declared.updates_others


cdef bint is_new(Ledger ledger, Call call, tensor, set addresses) except -1:
    """Whether the call has allocated its storage. That is added to the `addresses`, and new only once."""
    cdef View view
    if not (read_plain(tensor, &view) and are_worth_following(span_of(&view), &view)) or ask(is_inference, tensor):
        return False
    cdef object address = storage_address(tensor)
    if address in addresses or address in ledger.values or is_weight(tensor):
        return False
    if call.has_argument_in(tensor) if call.findings is None else address not in call.findings.private:
        return False
    addresses.add(address)
    return ask(untyped_storage, tensor).resizable()


cdef list saved_anew(Ledger ledger, Call call, list slots, int first_nr, set addresses):
    cdef Slot slot
    cdef set wanted = set(slots)
    return [
        (output_nr, slot.tensor)
        for output_nr, slot in enumerate(call.slots, first_nr)
        if slot in wanted and is_new(ledger, call, slot.tensor, addresses)
    ]


cdef add_values(Ledger ledger, Call call, Op op, list found):
    cdef View view
    cdef Value value
    for output_nr, tensor in found:
        read_view(tensor, &view)
        value = ledger.begin(tensor, &view)
        value.op, value.meta, value.output_nr = op, meta_of(tensor, &view), output_nr
        value.live, value.is_activation = PyWeakref_NewRef(tensor, None), True
        call.made.append((value, tensor))


cdef bint may_be_dropped(Call call, Op op, tensor) except -1:
    """For a tensor that later calls can read. If it has indices that were read off floats, those must not shift."""
    cdef View view
    cdef Operand operand
    cdef int64_t floats = 0
    if not (read_view(tensor, &view) and is_discrete(&view)):
        return True
    for operand in op.inputs:
        if operand.meta.dtype.is_floating_point or operand.meta.dtype.is_complex:
            floats = max(floats, operand.nbytes)
    if not floats:
        return True
    if FEW * storage_nbytes(tensor) <= floats:
        return False
    cdef int need = SAME_BITS if call.declared.copies else LIKELY_SAME_BITS
    op.needs = max(op.needs, need)
    return True


cdef bint has_gaps(Call call, Op op, tensor) except -1:
    """Whether some of a result may be any bits, as in a buffer that began empty and is being filled."""
    cdef Operand operand
    cdef object address = storage_address(tensor)
    if call.findings is None:
        return call.declared.leaves_empty or any([operand.value.has_gaps for operand in op.inputs])
    if call.rewritten and address in call.rewritten:
        return (<Value>call.rewritten[address][0]).has_gaps
    return address in call.findings.padded


cdef add_summaries(Call call, Op op, list shown, int first_nr):
    """Of what it writes to or returns, and of what it saves. Scratch memory that a kernel has had is not compared."""
    cdef View view
    cdef Slot slot
    cdef list checked = [each for each in shown if read_view(each[1], &view) and not is_discrete(&view)]
    cdef set addresses = {storage_address(tensor) for _, tensor in shown}
    for output_nr, slot in enumerate(() if call.findings is None else call.slots, first_nr):
        if slot not in call.findings.held and read_plain(slot.tensor, &view) and count_of(&view):
            address = <object>storage_address(slot.tensor)
            if address in call.findings.computed and address not in addresses and is_made_by(call, slot.tensor):
                checked.append((output_nr, slot.tensor))
    precision = summaries.precision_of([tensor for _, tensor in checked] + tensors_in((call.args, call.kwargs)))
    op.checks = [(nr, summaries.take(tensor, precision)) for nr, tensor in checked if not has_gaps(call, op, tensor)]


cdef bint group_slots(Ledger ledger, Call call, Op op) except -1:
    """For a node that may compare what it saved. Returns whether it can take its inputs from an inexact replay.

    Call before the Slots are linked. If the node has saved something that its call made, too, that must then come from
    a run on those very inputs (invariant 1).
    """
    cdef Slot slot
    cdef Operand operand
    cdef External external
    cdef list held = [] if call.findings is None else call.findings.held
    cdef list slots = [slot for slot in call.slots if slot not in held], inputs = [], made = []
    cdef int first_nr = len(call.rewritten or ()) + len(tensors_in(call.result))
    for output_nr, slot in enumerate(call.slots, first_nr):
        is_made = is_made_by(call, slot.tensor)
        if slot in held:
            if is_made and slot.tensor.is_floating_point():
                op = None  # no replay can reach it
            continue
        value = None if is_made or not is_ordinary(slot.tensor) else ledger.find(slot.tensor)
        inputs.append(value if value is not None and (<Value>value).is_ours else None)
        made.append(output_nr if is_made else None)
    cdef bint may_compare = any(inputs) and any([is_made_by(call, slot.tensor) for slot in call.slots])
    if not (may_compare or call.findings is not None):
        return True
    cdef SlotGroup group = SlotGroup(slots, None if call.findings is None else call.declared.name)
    if not may_compare or op is None or op.in_place or call.routed:
        return not may_compare
    cdef list readable = [ledger.find(slot.tensor) if is_ordinary(slot.tensor) else None for slot in slots]
    cdef dict constants = {}
    for operand in op.inputs:
        if operand.value in readable:
            inputs[readable.index(operand.value)] = operand.value
        elif operand.value.op is not None and is_made_from_nothing(operand.value.op):
            constants[operand.value] = operand.value.op
        else:
            return False
    for external in op.externals or ():
        if not external.seal():
            return False
    group.compare_within(op, inputs, made, constants)
    return True


cdef bint is_made_by(Call call, saved) except -1:
    if not is_ordinary(saved) or is_weight(saved) or not saved.numel():
        return False
    if call.rewritten and storage_address(saved) in call.rewritten:
        return True
    for tensor in tensors_in((call.args, call.kwargs, () if call.findings is None else call.findings.found)):
        if has_storage(tensor) and storage_address(tensor) == storage_address(saved):
            return False
    return True
