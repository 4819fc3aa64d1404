"""Writes a forward pass down as a Trace: what it allocates, what torch would keep, and what each replay would cost."""

from cpython.ref cimport Py_REFCNT
from libc.math cimport INFINITY

from .._host.dlpack cimport ask, count_of, is_discrete, is_real
from .._host.tensors cimport (
    all_of_storage, are_many, are_worth_following, get_base, is_inference, is_leaf, is_tensor, is_weight, nbytes_of,
    read_any_large, read_large, read_view, requires_grad, storage_address, tensors_in, untyped_storage,
)
from .calls cimport bytes_in, mixed
from .graph cimport KEPT, External, Op, Operand, Slot, deref, is_made_from_nothing
from .trace cimport FLOPS_PER_BYTE, NEVER, CallRecord, ValueRecord

import math

from torch import float64

from .. import _torch
from .._runtime import fingerprints

cdef double LAUNCH_COST = FLOPS_PER_BYTE * 20_000
cdef Py_ssize_t MOST_KINDS = 4096, MOST_VARIABLES = 16


cdef class Accounts:
    def __init__(self, Ledger ledger, dict expansions):
        self.ledger, self.trace, self.values, self.saved = ledger, Trace(), [], []
        self.small_saved, self.expansions, self.in_variables = set(), expansions, []

    cdef double expect_footprint(self, Call call) except -1:
        """The bytes that a call is about to allocate: as declared, or as the last one of its kind did, or a guess."""
        self.given = max(1, bytes_in(call.args))
        expansion = self.expansions.get(next_kind(self, call))
        try:
            if call.declared.footprint is not None:
                return call.consult(call.declared.footprint)
            if expansion is None and (dry_run := call.declared.source.dry_run) is not None:
                return dry_run(call.func, call.args, call.kwargs)
        except Exception:
            pass  # the arguments are rare, or wrong: then the call itself says so
        if expansion is None and call.findings is not None:
            expansion = self.expansions.get(call.declared.number)
        if expansion is not None:
            return <double>expansion * self.given
        cdef bint makes_several = call.findings is not None or call.declared.products is not None
        return 2 * max(self.recent, self.given) if makes_several else self.given

    cdef Value value_of(self, tensor, View* view):
        """The ledger's, for a tensor that the current call uses."""
        cdef Value value = self.ledger.value_of(tensor, view)
        if value is None:
            return None
        if value.index == NEVER:
            base = ask(get_base, tensor)
            if not (value.is_ours or ask(is_leaf, tensor if base is None else base)):
                if storage_address(tensor) not in self.ledger.inputs:
                    self.ledger.claim(value)
            value.keep_for_good(tensor)
            follow(self, value, ask(requires_grad, tensor))
        elif self.trace.values[value.index].external_escapes != self.ledger.external_escapes:
            value.keep_for_good(tensor)  # invariant 7
        self.trace.values[value.index].last_read = self.trace.call_count
        if value.is_order and value.op is not None and self.trace.values[value.index].born != self.trace.call_count:
            value.is_order = False
            if is_discrete(view):
                check = value.output_nr, fingerprints.take(all_of_storage(tensor))
                value.op.checks = [*(value.op.checks or ()), check]
        return value

    cdef look_for_variables(self):
        """Notes which of the last Values the model still holds. If a node holds one too, its death will not tell."""
        cdef Value value
        cdef list held = []
        for value in self.in_variables[-MOST_VARIABLES:] + self.values[self.first_unseen:]:
            if is_in_use(value):
                self.trace.values[value.index].last_seen = self.trace.call_count
                held.append(value)
        self.in_variables, self.first_unseen = held, len(self.values)

    cdef begin_call(self, Call call):
        self.signature = mixed(self.signature, call.declared.number)
        self.kind = next_kind(self, call)
        self.gradients = self.weight_gradients = 0
        self.ledger.clock = self.trace.call_count + 1
        del self.saved[:]
        meet_arguments(self, call.args)
        if call.kwargs:
            meet_arguments(self, call.kwargs.values())
        self.first_new = self.trace.value_count

    cdef note_save(self, Call call, Value value, tensor, View* view):
        if not value.is_ours and value.index >= self.first_new and not call.has_argument_in(tensor):
            if call.args or not is_real(view):  # accel's own ops show no arguments
                self.ledger.claim(value)
        if value.is_ours:
            self.trace.add_save(value.index, call.needs)
            self.saved.append(value)
            if not (is_mask(call, view) or (call.routed and call.declared.keeps_input_instead)):
                note_torchs_save(self, value)

    cdef void note_bytes(self, int64_t ours, int64_t torchs, int64_t torchs_gradients) noexcept:
        """That the current call keeps outside any Value, here and in torch; and that torch's backward of it makes."""
        record = &self.trace.calls[self.trace.call_count]
        record.fixed, record.torch_fixed = record.fixed + ours, record.torch_fixed + torchs
        record.torch_working = max(record.torch_working, torchs_gradients)
        self.unfollowed += ours
        self.torch_held += torchs
        self.torch_peak = max(self.torch_peak, self.torch_held + torchs_gradients)

    cdef note_results(self, Call call):
        """Claims what any call has allocated, and describes its Op if it has one."""
        cdef View view
        cdef Value value
        for value, tensor in call.made or ():
            if call.written is None or call.rewritten or (call.overwritten is not None and call.overwritten.is_ours):
                self.ledger.claim(value)
            follow(self, value, call.has_gradients and needs_gradient(call, tensor))
            self.trace.values[value.index].maker = self.trace.call_count
        if call.made and call.made[0][1] is call.result:
            return describe_replay(self, call, call.op)
        for tensor in call.result if isinstance(call.result, (tuple, list)) else (call.result,):
            if read_any_large(tensor, &view) and self.ledger.find(tensor) is None:
                # One that cannot be resized has its memory from numpy or the like.
                if call.args and not (call.has_argument_in(tensor) or ask(is_inference, tensor)):
                    if ask(untyped_storage, tensor).resizable():
                        self.ledger.claim(self.ledger.begin(tensor, &view))
        if call.op is not None:
            describe_replay(self, call, call.op)

    cdef end_call(self, Call call):
        record = &self.trace.calls[self.trace.call_count]
        cdef View view
        cdef Slot slot
        for slot in call.slots:  # those with no Value of their own
            if slot.value is None or slot.read_mask:
                note_unfollowed(self, call, slot.tensor, slot.is_argument or call.op is None)
        if call.declared.saves_factors and not call.slots and len(call.args) == 2:  # it ran without hooks
            for factor, other in ((call.args[0], call.args[1]), (call.args[1], call.args[0])):
                if is_tensor(factor) and is_tensor(other) and ask(requires_grad, other):
                    note_unfollowed(self, call, factor, True)
        elif call.is_on_small and call.declared.products is not None:
            for factor in tensors_in(call.args):
                if ask(requires_grad, factor):
                    note_unfollowed(self, call, factor, True)
        note_spared(self, call.spared)
        self.trace.has_opaque_calls |= call.findings is not None
        cdef int64_t made = nbytes_of(&view) if read_any_large(call.result, &view) else 0
        if not made:
            self.gradients += bytes_of_gradients(call.result if call.written is None else call.written)
        elif ask(requires_grad, call.result):
            self.gradients += made if call.args else 2 * made
            if call.declared.moves and call.op is None and call.written is None and call.has_argument_in(call.result):
                self.gradients = 0  # it has only viewed its input, and so does its backward
            if call.declared.saves_factors and len(call.slots) == 2:  # a broadcast factor's is summed only afterwards
                self.gradients = max(self.gradients, 3 * made)
            if call.routed and call.declared.torch_keeps is not None:
                note_replaced(self, call, &view)
        if self.saved and self.gradients and not call.routed:
            self.gradients += <int64_t>(call.declared.temporaries * max(made, (<Value>self.saved[0]).nbytes))
        # A weight's gradient is outside the budget. But it is first made apart, which is noticed in a tight one.
        record.weight_gradients = max(0, self.weight_gradients - self.gradients)
        self.gradients += self.weight_gradients - record.weight_gradients
        guess_workspace(self, call, record, made)
        record.from_one_run = call.op is not None and call.op.group is not None
        self.note_bytes(0, 0, self.gradients + record.workspace)
        if call.routed and call.declared.keeps_input_instead:  # its gradient overwrites that, unless the user has it
            record.workspace, self.gradients = record.workspace + self.gradients, 0
        if self.given:
            learn_expansion(self, call, record)
        counts = self.trace.value_count | <uint64_t>len(self.saved) << 32 | <uint64_t>(call.op is None) << 63
        others = self.trace.read_count | <uint64_t>self.ledger.external_escapes << 32 | <uint64_t>(made > 0) << 63
        self.signature = mixed(mixed(self.signature, counts), others + (<uint64_t>(self.gradients > 0) << 62))
        record.signature, record.kind, self.recent = self.signature, self.kind, 0.9 * self.recent
        self.trace.end_call(self.gradients)

    cdef update_trace(self):
        """Tells the trace what has become of each Value."""
        cdef Value value
        self.unfollowed = self.unsaved = 0
        for position in range(self.trace.call_count):
            self.unfollowed += self.trace.calls[position].fixed + self.trace.calls[position].copies
        for value in self.values:
            record = &self.trace.values[value.index]
            if value.op is None:
                record.maker = NEVER
            if record.last_saved != NEVER and not value.slots:
                record.held_anyway, record.first_saved, record.last_saved = value.storage is None, NEVER, NEVER
                if record.torch_saved_at != NEVER and not record.held_anyway:  # its nodes were discarded
                    record.torch_saved_at = NEVER
                    self.torch_held -= value.nbytes
                    self.torch_peak -= value.nbytes
            record.last_alive = last_alive(self, value, record)
            if value.is_ours and record.torch_saved_at == NEVER and deref(value.storage) is not None:
                self.unsaved += value.nbytes if value.state != KEPT or is_in_use(value) else 0
            record.overwritten = value.storage is None and not value.slots  # an in-place op may have saved a copy
            record.need, record.dropped, record.in_use = value.need, value.is_dropped(), False
            record.gone, record.fidelity = False, value.fidelity
            if value.is_dropped():
                update_dropped(self.trace, value, record)
            else:
                record.gone = not value.slots and value.obtainable() is None
                if value.tensor is not None and deref(value.storage) is None:
                    self.unfollowed += value.nbytes


cdef bint is_in_use(Value value) except -1:
    """Whether the model seems still to hold it. It may err."""
    cdef Slot slot
    cdef int in_slots = 0
    if (original := deref(value.live)) is None:
        return False
    for slot in value.linked_slots():
        in_slots += slot.tensor is original
    return Py_REFCNT(original) > 1 + (_torch.references_to(original) > 0) + in_slots


cdef inline uint64_t next_kind(Accounts accounts, Call call) noexcept:
    return accounts.kind << 22 ^ call.declared.number >> 42


cdef guess_workspace(Accounts accounts, Call call, CallRecord* record, int64_t result):
    cdef Slot slot
    cdef int64_t inner = 0, largest = 0  # of the tensors that it has made and saved; the latter has a gradient
    for slot in call.slots if len(accounts.saved) > 2 else ():
        if slot.value is not None and slot.value.index >= accounts.first_new:
            inner, largest = inner + slot.value.nbytes, max(largest, slot.differentiable * slot.value.nbytes)
    record.workspace = <int64_t>(call.declared.workspace * accounts.gradients)
    if call.findings is None:
        record.forward_workspace = min(record.workspace, accounts.gradients)
        if record.workspace and call.declared.footprint is not None and call.result.dtype is float64:
            record.forward_workspace = max(0, call.consult(call.declared.footprint) - result)  # far more, on the CPU
            record.workspace = max(record.workspace, record.forward_workspace)
        if largest > 2 * result:  # the weights of attention that is not fused
            record.workspace += max(0, 2 * largest - accounts.gradients)
            record.forward_workspace += 5 * largest // 4
    elif call.findings.function is not None and _torch.is_compiled_graph(call.findings.function):
        record.workspace = record.forward_workspace = max(record.workspace, 3 * inner // 4)  # it is a whole block
    elif call.findings.temporaries > record.workspace:  # as the tiles of a fused loss, which its backward makes again
        record.workspace = record.forward_workspace = call.findings.temporaries


cdef learn_expansion(Accounts accounts, Call call, CallRecord* record):
    cdef double taken = record.workspace
    for index in range(accounts.first_new, accounts.trace.value_count):
        taken += accounts.trace.values[index].nbytes
    if len(accounts.expansions) >= MOST_KINDS:
        accounts.expansions.clear()
    for key in (accounts.kind, call.declared.number):
        accounts.expansions[key] = max(taken / accounts.given, accounts.expansions.get(key, 0))
    accounts.given = 0


cdef int last_alive(Accounts accounts, Value value, ValueRecord* record) except -2:
    if not value.is_ours:
        return NEVER
    if value.storage is None:  # a write has made it another Value
        return record.last_read - 1
    cdef int position = max(record.last_read, record.last_seen, value.left_at - 1)
    cdef Value other
    cdef CallRecord* maker
    if value.storage() is not None and value.state != KEPT:
        return NEVER  # it outlives forward, whatever a plan does
    if value.is_returned:  # results that are unpacked into variables mostly go together
        maker = &accounts.trace.calls[record.born]
        for index in range(maker.first_value, maker[1].first_value):
            other = accounts.values[index]
            position = max(position, other.left_at - 1) if other.is_returned else position
    return position


cdef update_dropped(Trace trace, Value value, ValueRecord* record):
    """A cheap Value can be rebuilt now and kept after all, so that dearer ones before it can go."""
    cdef Operand operand
    cdef bint is_dear = not (value.op.is_cheap or is_made_from_nothing(value.op))
    cdef int best = value.op.gives
    for operand in value.op.inputs:
        is_dear |= operand.value.is_dropped() and operand.value.traffic == INFINITY
        best = min(best, trace.values[operand.value.index].fidelity)
    if is_dear or value.traffic == INFINITY:
        value.traffic = INFINITY if is_dear else 0  # so that no cheap rebuild comes to rely on a dear one
    if value.unchanged_original() is None:
        record.gone, record.fidelity = is_dear, max(best, value.need)


cdef bint needs_gradient(Call call, made) except -1:
    if call.rewritten and (rewritten := call.rewritten.get(storage_address(made))) is not None:
        made = rewritten[1]
    return ask(requires_grad, made)


cdef int64_t bytes_of_gradients(result) except -1:
    cdef View view
    cdef int64_t total = 0
    for tensor in () if result is None else tensors_in(result):
        total += nbytes_of(&view) if read_any_large(tensor, &view) and ask(requires_grad, tensor) else 0
    return total


cdef follow(Accounts accounts, Value value, bint differentiable):
    value.index = accounts.trace.add_value(value.nbytes, differentiable, False)
    value.is_deep, value.orphans = True, None
    accounts.trace.values[value.index].external_escapes = accounts.ledger.external_escapes
    accounts.values.append(value)
    if value.is_ours:
        accounts.largest, accounts.recent = max(accounts.largest, value.nbytes), max(accounts.recent, value.nbytes)


cdef meet_arguments(Accounts accounts, arguments):
    cdef View view
    cdef Value value
    for argument in arguments:
        if type(argument) is tuple or type(argument) is list:
            meet_arguments(accounts, argument)
        elif read_large(argument, &view):
            gradient = nbytes_of(&view) if ask(requires_grad, argument) else 0
            if is_weight(argument):
                accounts.weight_gradients += gradient
                # That of one expert in a stack is padded to the whole, and then added to those of the others.
                if gradient and (base := ask(get_base, argument)) is not None and read_view(base, &view):
                    accounts.weight_gradients += 3 * nbytes_of(&view) if nbytes_of(&view) > gradient else 0
                continue
            accounts.gradients += gradient
            value = accounts.value_of(argument, &view)
            accounts.signature = mixed(accounts.signature, NEVER if value is None else value.index)


cdef describe_replay(Accounts accounts, Call call, Op op):
    cdef Trace trace = accounts.trace
    cdef Operand operand
    cdef External external
    cdef Value value
    cdef double moved = 0, flops = 0, rows = 0
    for value, _ in call.made:
        moved += value.nbytes
    for operand in op.inputs:
        moved += operand.nbytes
        value = operand.value
        if op.device_modes is not None and len(operand.meta.shape) > 1:
            rows = max(rows, math.prod(operand.meta.shape) / operand.meta.shape[len(operand.meta.shape) - 1])
        if value.is_ours or operand.needs_copy or value.is_snapshot or not value.slots:  # else it costs us nothing
            trace.add_read(value.index)
    for external in op.externals or ():
        moved += 3 * external.meta.nbytes  # and twice for its fingerprint
        if rows and len(external.meta.shape) > 1:  # unknown code is taken to multiply by each matrix
            flops += 2 * rows * math.prod(external.meta.shape)
    if call.declared.products is not None:
        value = call.made[0][0]
        flops = 2.0 * (value.meta.nbytes // <int>value.dtype.itemsize) * (call.consult(call.declared.products) or 1)
    moved = moved * (1 + call.declared.workspace) + op.work * op.result.nbytes
    trace.describe_replay(LAUNCH_COST + flops + FLOPS_PER_BYTE * moved, op.is_heavy, op.fusable, op.needs, op.gives)
    trace.calls[trace.call_count].copies = op.copied
    accounts.unfollowed += op.copied
    accounts.small += op.copied_activations


cdef note_unfollowed(Accounts accounts, Call call, saved, bint could_be_dropped):
    """A mask, or a small tensor."""
    cdef View view
    if not read_view(saved, &view) or is_weight(saved):
        return
    if is_mask(call, &view):
        accounts.note_bytes(nbytes_of(&view), 0, 0)
    elif not are_many(count_of(&view), &view):
        if could_be_dropped and are_worth_following(count_of(&view), &view):
            if (address := <object><size_t>view.data) in accounts.small_saved:  # as rotary angles are, by each layer
                return
            accounts.small_saved.add(address)
            accounts.small += nbytes_of(&view)
        accounts.note_bytes(nbytes_of(&view), nbytes_of(&view), 0)


cdef note_replaced(Accounts accounts, Call call, View* result):
    """One of accel's ops has kept bits where torch keeps tensors."""
    if call.result is call.args[0] and call.written is None:
        return
    for kept in call.declared.torch_keeps(call.result, *call.args, **call.kwargs):
        note_spared(accounts, kept)
    if not call.slots:  # dropout saves its bits under no hook of ours
        accounts.note_bytes(count_of(result) // 8, 0, 0)


cdef note_spared(Accounts accounts, kept):
    """torch would keep this tensor, or so many bytes, and we do not."""
    cdef View view
    if type(kept) is int:
        accounts.note_bytes(0, kept, 0)
    elif read_large(kept, &view) and (value := accounts.value_of(kept, &view)) is not None:
        note_torchs_save(accounts, value)


cdef void note_torchs_save(Accounts accounts, Value value) noexcept:
    if value.is_ours and accounts.trace.values[value.index].torch_saved_at == NEVER:
        accounts.trace.values[value.index].torch_saved_at = accounts.trace.call_count
        accounts.torch_held += value.nbytes


cdef inline bint is_mask(Call call, View* saved) noexcept:
    return (call.routed or not call.args) and not is_real(saved)
