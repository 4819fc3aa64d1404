"""Turns a call that has just run into an Op, with its arguments frozen so that a replay reads what the call read."""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from .._host.dlpack cimport CPU, ask, count_of, device_of, is_dense, is_real, span_of
from .._host.formulas cimport Formula
from .._host.tensors cimport (
    TensorMeta, are_many, copy_of_storage, fills_its_storage, get_dtype, has_storage, is_inference, is_tensor, meta_of,
    is_weight, nbytes_of, read_plain, read_view, requires_grad, shares_storage, storage_address, untyped_storage,
)
from .calls cimport ANY_OP, NEEDED_OP, why_bypassed
from .graph cimport ESCAPED, ROUNDED, SAME_BITS, SAME_CALLS, Operand, Slot, Value

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void* container)

import numbers

import torch

from .. import _torch
from .._host.launch import backends
from .._runtime import fingerprints

cdef tuple CONSTANTS = (int, float, str, torch.dtype, torch.device, torch.memory_format, torch.layout, numbers.Real)
cdef object any_autocast = _torch.any_autocast, get_num_threads = torch.get_num_threads
cdef object new_empty_strided = torch.Tensor.new_empty_strided
cdef dict NO_KEYWORDS = {}
cdef int64_t ops_so_far = 0
trusted_formulas = set()  # the kinds of call whose formula has been seen to give torch's result

cdef enum:
    SMALL = 8  # an operand this many times smaller than the result is copied
    ALIGNMENT = 16  # torch's CUDA kernels take another path for less, and may round in another way
    MOST_DEPTH = 16  # no cheap rebuild takes more calls than this, so longer histories are not recorded


cdef Op op_of(Policy policy, Call call, result, View* view):
    """One that is cheap to replay; or else any, if the call's Detail asks for that; or None. `result` is its first."""
    cdef Formula formula = call.formula
    cdef OpBuilder builder = OpBuilder.__new__(OpBuilder)
    builder.policy, builder.call, builder.result, builder.view = policy, call, result, view[0]
    arguments = call.args if formula is None else formula.operands
    arguments = arguments[:1] if (call.declared.copies if formula is None else formula.private) else arguments
    cdef dict keywords = NO_KEYWORDS if call.declared.copies or formula is not None else call.kwargs
    cdef bint may_be_cheap = (formula is not None or call.declared.repeats) and result is call.result
    if may_be_cheap and call.detail != NEEDED_OP:
        may_be_cheap = builder.looks_cheap(arguments) and (not keywords or builder.looks_cheap(keywords.values()))
    if not (may_be_cheap or call.detail == ANY_OP) or not fills_its_storage(result, view):
        return None
    cdef Op op = builder.build(True, arguments, keywords) if may_be_cheap else None
    if op is None and call.detail == ANY_OP and call.random_state is not False:
        # What needs no gradient is seldom saved, apart from autocast's copy of a frozen weight.
        if ask(requires_grad, result) or (call.declared.copies and any_autocast()):
            return builder.build(False, arguments, keywords)
    return op


@cython.final
@cython.no_gc
@cython.freelist(1)
cdef class OpBuilder:
    cdef Policy policy
    cdef Call call
    cdef Op op
    cdef object result
    cdef View view  # of the result
    cdef int tensors  # among the arguments
    cdef bint missing, sliced  # one of them is neither kept nor can be rebuilt; it is not even dense
    cdef list small  # the Operands to copy. Until `take_copies`, their `copy` is the original
    cdef list unwired  # those that need a fingerprint, each with its tensor
    cdef bint refused  # the call cannot be replayed
    cdef bint beside  # all the small tensors are on the result's device
    cdef bint uniform  # a kernel can read all the tensors, in the precision of the result

    cdef bint looks_cheap(self, arguments) except -1:
        """A quick test, which most calls fail. A lone input may yet come to be kept, as in `x * sigmoid(2 * x)`."""
        cdef View view
        cdef Value value
        for argument in arguments:
            if type(argument) is tuple or type(argument) is list:
                self.looks_cheap(argument)
            elif read_view(argument, &view):
                self.tensors += 1
                if not self.is_small(&view):
                    value = self.call.overwritten if argument is self.result else self.policy.ledger.find(argument)
                    if value is None or not (value.slots or (value.op is not None and value.op.is_cheap)):
                        self.missing, self.sliced = True, not is_dense(&view)
        return not self.missing or (self.tensors == 1 and not self.sliced)

    cdef Op build(self, bint is_cheap, arguments, dict keywords):
        global ops_so_far
        cdef Call call = self.call
        cdef Formula formula = call.formula
        cdef Operand operand
        cdef Op op = Op.__new__(Op)
        op.declaration, op.result = call.declared.source, meta_of(self.result, &self.view)
        op.is_cheap, op.inputs, op.depth = is_cheap, [], 1
        self.op, self.small, self.unwired, self.refused, self.beside, self.uniform = op, [], [], False, True, True
        if formula is None:
            op.args = self.freeze(arguments)
            op.kwargs = {name: self.freeze(each) for name, each in keywords.items()} if keywords else NO_KEYWORDS
            self.note_how_it_ran(op, call)
        else:
            op.args = [self.operand(each) if is_tensor(each) else each for each in arguments]
            op.args += formula.operands[len(arguments):]
            op.rule, op.gives = formula.rule, SAME_BITS if formula.exact else ROUNDED
            op.needs = ROUNDED if formula.smooth else SAME_BITS
        for operand in op.inputs:
            if not operand.value.slots and operand.value.op is not None:
                op.depth += operand.value.op.depth
        if self.refused or (is_cheap and (op.depth > MOST_DEPTH or 2 * op.copied > op.result.nbytes)):
            return None
        if (self.small or self.unwired) and not call.slots and why_bypassed() is not None:  # a tracer would see these
            return None
        if self.small:
            self.take_copies()
        for operand, tensor in self.unwired:
            operand.fingerprint = fingerprints.take(tensor)
        op.fusable = self.uniform and (formula is not None or call.declared.formula is not None)
        if not is_cheap and (op.depth > MOST_DEPTH or not op.fusable):  # a fused chain ends here
            op.fusable, op.depth = False, 1
        if op.fusable and formula is None and call.declared.formula_holds is not None:
            op.statistics = statistics_of(call, count_of(&self.view))
            op.fusable = formula_holds(op, call)
        PyObject_GC_UnTrack(<void*>op.args)  # the collector would walk these in vain
        PyObject_GC_UnTrack(<void*>op.inputs)
        op.position, op.sequence_nr, ops_so_far = self.policy.ledger.position - 1, ops_so_far, ops_so_far + 1
        return op

    cdef note_how_it_ran(self, Op op, Call call):
        op.func, op.gives, op.needs, op.work = call.func, SAME_BITS, call.needs, call.declared.work
        op.in_place, op.threads = call.written is not None, get_num_threads()
        op.autocast = _torch.autocast_dtype(op.result.device) if any_autocast() else None
        if call.declared.products is not None:
            op.is_heavy, op.gives, op.random_state = True, SAME_CALLS, call.random_state
            op.settings = call.declared.settings and [get() for get in call.declared.settings.getters]
            if call.routed:
                op.func, op.needs_autograd = call.declared.route, True

    cdef freeze(self, argument):
        if is_tensor(argument):
            return self.operand(argument)
        if isinstance(argument, (tuple, list)):
            return [self.freeze(each) for each in argument]
        if argument is None or isinstance(argument, CONSTANTS):
            return argument
        self.refused = True  # it may change

    cdef Operand operand(self, tensor):
        cdef View view
        cdef Op op = self.op
        cdef Value value = None
        cdef Operand operand = Operand.__new__(Operand)
        if not read_plain(tensor, &view) or not count_of(&view):
            self.refused = True
            return None
        cdef bint beside = device_of(&view) == device_of(&self.view)
        cdef bint overlaps = self.view.data <= view.data < self.view.data + op.result.nbytes
        self.uniform &= beside and is_real(&view) and (view.bits == 64) == (self.view.bits == 64)
        # Whether torch first rounds a 0-d tensor to the result's dtype depends on the op and the device.
        self.uniform &= view.ndim > 0 or ask(get_dtype, tensor) is op.result.dtype
        operand.nbytes = min(count_of(&view), span_of(&view)) * (view.bits // 8)
        operand.differentiable = not op.is_cheap and ask(requires_grad, tensor)
        if tensor is self.result:
            value = self.call.overwritten
        elif not overlaps and self.is_worth_copying(tensor, &view):
            operand.meta = meta_of(tensor, &view)
            operand.copy = tensor if is_dense(&view) else tensor.detach().as_strided((span_of(&view),), (1,))
            self.small.append(operand)
            self.beside &= beside
            op.copied += operand.nbytes
            return operand
        elif beside and not overlaps:
            if not op.is_cheap and self.can_read_in_place(tensor):
                operand.external = self.policy.ledger.external_of(tensor, &view, self.is_saved(tensor))
                op.externals = [*(op.externals or ()), operand.external]
                return operand
            value = None if op.is_cheap and is_weight(tensor) else self.source_of(tensor, &view)
        if value is None:
            self.refused = True
            return None
        if value.is_deep and value.op is None and value.storage is not None and not value.is_snapshot:
            value.live = PyWeakref_NewRef(tensor, None)  # so that it can be held
        if tensor is not self.result and may_be_written_unnoticed(value, tensor):
            self.unwired.append((operand, tensor))
        operand.whole = value.op is not None and op.result.fits(tensor, &view) and value.meta.fits(tensor, &view)
        operand.value, operand.meta = value, value.meta if operand.whole else meta_of(tensor, &view)
        op.inputs.append(operand)
        return operand

    cdef Value source_of(self, tensor, View* view):
        cdef Value value = self.policy.value_of(tensor, view)
        if value is None:
            return None
        if self.call.detail == NEEDED_OP and value.wire is not None:  # the call that made it may have gone unrecorded
            value.is_activation |= value.wire.is_since_birth
        if self.op.is_cheap and not (value.is_activation or ask(requires_grad, tensor)):
            # A buffer changes as silently as a weight does, and an input may be refilled (invariant 3).
            return value if storage_address(tensor) in self.policy.ledger.inputs and self.is_saved(tensor) else None
        if value.is_snapshot:
            return self.snapshot(value, tensor, view)
        if value.is_deep and not value.is_ours and not (self.op.is_cheap and self.is_saved(tensor)):
            if not ask(untyped_storage, tensor).resizable():
                return self.snapshot(value, tensor, view)
            value.needs_copy = True
        return value

    cdef Value snapshot(self, Value value, tensor, View* view):
        """Memory that cannot be resized is shared with numpy, which may refill it unseen at any time (invariant 7)."""
        if view.device_type != CPU or value.nbytes > SMALL * nbytes_of(view):
            return None
        if value.is_snapshot:
            take = fingerprints.take
            if value.tensor is not None and take(meta_of(tensor).within(value.tensor)) == take(tensor):
                return value
            self.policy.ledger.before_write(tensor, False)
            value = self.policy.value_of(tensor, view)
        value.is_snapshot, value.live = True, None
        value.hold(copy_of_storage(tensor))
        return value

    cdef bint is_saved(self, tensor) except -1:
        """By this call's own node."""
        cdef Slot slot
        for slot in self.call.slots:
            if slot.tensor is not None and has_storage(slot.tensor) and shares_storage(tensor, slot.tensor):
                return True
        return False

    cdef inline bint is_small(self, View* operand) noexcept:
        return span_of(operand) * SMALL <= count_of(&self.view)

    cdef bint is_worth_copying(self, tensor, View* view) except -1:
        """Where all calls are recorded, less is copied: tiny tensors, and vectors such as running statistics."""
        if self.op.is_cheap:
            return self.is_small(view)
        if view.ndim == 1 and self.view.ndim > 1:
            return True
        return not are_many(span_of(view), view) and (self.is_small(view) or not self.can_read_in_place(tensor))

    cdef bint can_read_in_place(self, tensor) except -1:
        """Whether it is not ours, and a change to it would spoil torch's gradient too (invariant 7)."""
        if ask(is_inference, tensor) or self.call.declared.updates_others:
            return False
        if is_weight(tensor):  # under autocast, half of a model's memory could else be the casts of its weights
            return self.is_saved(tensor) or any_autocast()
        cdef Value value = self.policy.ledger.find(tensor)
        return value is not None and not (value.is_ours or value.state == ESCAPED) and self.is_saved(tensor)

    cdef take_copies(self):
        """On a GPU, vectors of one kind, such as a norm's weights and statistics, share one buffer and one launch."""
        cdef Operand operand
        cdef int64_t offset = 0
        if self.beside and getattr(backends.get(device_of(&self.view)), "on_host", False):
            for operand in self.small:
                operand.copy, operand.meta = copy_on_host(operand.copy, operand.meta), operand.meta.at(0)
            return
        _torch.set_grad_enabled(False)
        try:
            is_joined = len(self.small) > 1 and not any_autocast() and are_alike_vectors(self.small)
            joined = torch.cat([operand.copy for operand in self.small]) if is_joined else None
            for operand in self.small:
                operand.copy, operand.meta = joined if is_joined else operand.copy.clone(), operand.meta.at(offset)
                offset += <int64_t>operand.meta.shape[0] if is_joined else 0
        finally:
            _torch.set_grad_enabled(True)


cdef bint may_be_written_unnoticed(Value value, tensor) except -1:
    """Through a pointer that is older than its tripwire (invariant 8)."""
    if value.op is not None or value.is_snapshot or (value.wire is not None and value.wire.is_since_birth):
        return False
    return not value.needs_copy or (ask(requires_grad, tensor) and not is_weight(tensor))


cdef bint are_alike_vectors(list operands) except -1:
    cdef Operand operand
    cdef TensorMeta first = (<Operand>operands[0]).meta
    for operand in operands:
        if operand.meta.strides != (1,) or operand.nbytes % ALIGNMENT:
            return False
        if operand.meta.dtype is not first.dtype or operand.meta.device is not first.device:
            return False
    return True


cdef copy_on_host(tensor, TensorMeta meta):
    cdef View source, target
    copy = new_empty_strided(tensor, meta.shape, meta.strides)  # keywords would take half as long again
    if read_view(tensor, &source) and read_view(copy, &target):
        memcpy(target.data, source.data, span_of(&target) * (target.bits // 8))
    return copy


cdef list statistics_of(Call call, int64_t elements):
    """The float tensors that a norm has saved and not been given, with fewer than so many elements."""
    cdef Slot slot
    cdef View view
    cdef list found = []
    for slot in call.slots:
        if not slot.is_argument and read_view(slot.tensor, &view) and is_real(&view) and 0 < count_of(&view) < elements:
            if not any([each is slot.tensor for each in call.kwargs.values()]):
                found.append(slot.tensor)
    return found


cdef bint formula_holds(Op op, Call call) except -1:
    """What a node saves is not promised, so the first call of each kind is compared with its formula."""
    kind = (
        op.func, op.result.dtype, op.result.device, tuple([ask(get_dtype, each) for each in op.statistics]),
        tuple([each for each in call.kwargs.values() if type(each) is bool]),
    )
    if kind not in trusted_formulas and call.declared.formula_holds(op, call.result, call.args, call.kwargs):
        trusted_formulas.add(kind)
    return kind in trusted_formulas
