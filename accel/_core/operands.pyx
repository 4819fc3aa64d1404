"""Turns a call that has just run into an Op, with its arguments frozen so that a replay reads what the call read."""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

from .._host.dlpack cimport CPU, ask, count_of, device_of, is_dense, is_discrete, is_real, span_of
from .._host.formulas cimport Formula
from .._host.tensors cimport (
    TensorMeta, are_many, are_worth_following, copy_of_storage, get_dtype, has_storage, is_inference, is_ordinary,
    is_tensor, is_weight, meta_of, nbytes_of, read_large, read_plain, read_view, requires_grad, shares_storage,
    storage_address, tensors_in, untyped_storage,
)
from .calls cimport ANY_OP, NEEDED_OP, why_intercepted
from .graph cimport (
    ESCAPED, LIKELY_SAME_BITS, ROUNDED, SAME_BITS, SAME_CALLS, External, Operand, Slot, Value, may_hold_operands,
)

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void* container)

import numbers

import torch

from .. import _torch
from .._host.launch import backends
from .._runtime import fingerprints
from . import arguments as unusual

cdef tuple CONSTANTS = (
    int, float, str, torch.dtype, torch.device, torch.memory_format, torch.layout, numbers.Number, type(Ellipsis)
)
cdef object any_autocast = _torch.any_autocast, get_num_threads = torch.get_num_threads
cdef object new_empty_strided = torch.Tensor.new_empty_strided
cdef dict NO_KEYWORDS = {}
cdef int64_t ops_so_far = 0
trusted_formulas = set()  # the kinds of call whose formula has been seen to give torch's result

cdef enum:
    SMALL = 8  # an operand this many times smaller than the result is copied
    ALIGNMENT = 16  # torch's CUDA kernels take another path for less, and may round in another way
    MOST_ITEMS = 1024  # of a list, such as that of `torch.tensor`
    MOST_DEPTH = 16  # no cheap rebuild takes more calls than this, so longer histories are not recorded


cdef Op lone_op_of(Policy policy, Call call, View* view):
    """For a call with one result: an Op that is cheap to replay; or else any, if its Detail asks for that; or None."""
    cdef Formula formula = call.formula
    cdef OpBuilder builder = OpBuilder.__new__(OpBuilder)
    builder.policy, builder.call, builder.result, builder.view = policy, call, call.result, view[0]
    builder.is_lone = True
    arguments = call.args if formula is None else formula.operands
    arguments = arguments[:1] if (call.declared.copies if formula is None else formula.private) else arguments
    cdef dict keywords = NO_KEYWORDS if call.declared.copies or formula is not None else call.kwargs
    cdef bint may_be_cheap = formula is not None or call.declared.repeats
    if may_be_cheap and call.detail != NEEDED_OP:
        may_be_cheap = builder.looks_cheap(arguments) and (not keywords or builder.looks_cheap(keywords.values()))
    cdef Op op = builder.build(True, arguments, keywords) if may_be_cheap else None
    return builder.build(False, arguments, keywords) if op is None and call.detail == ANY_OP else op


cdef Op any_op_of(Policy policy, Call call, like):
    """For any other call, whatever it returns or writes to. `like` is the largest tensor that it makes or saves."""
    cdef OpBuilder builder = OpBuilder.__new__(OpBuilder)
    builder.policy, builder.call, builder.result, builder.operands = policy, call, like, {}
    read_view(like, &builder.view)
    cdef Op op = builder.build(False, call.args, call.kwargs)
    if op is not None and not builder.tensors and call.findings is None:  # the defaults may be others by then
        op.kwargs = op.kwargs | {"device": op.result.device}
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
    cdef bint is_lone  # else `result` only tells the size and the device
    cdef bint reads_floats
    cdef dict operands  # of an opaque call, by the id of the tensor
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
                if self.call.detail == ANY_OP and is_discrete(&view) and are_many(span_of(&view), &view):
                    if self.is_small(&view):  # a graph's edges are not to be copied for each layer
                        self.missing = self.sliced = True
                if not self.is_small(&view):
                    value = self.call.overwritten if argument is self.result else self.policy.ledger.find(argument)
                    if value is None or not (value.slots or (value.op is not None and value.op.is_cheap)):
                        self.missing, self.sliced = True, not is_dense(&view)
        return not self.missing or (self.tensors == 1 and not self.sliced)

    cdef Op build(self, bint is_cheap, arguments, dict keywords):
        global ops_so_far
        cdef Call call = self.call
        cdef Formula formula = call.formula if self.is_lone else None
        cdef Operand operand
        cdef Op op = Op.__new__(Op)
        op.declaration, op.result = call.declared.source, meta_of(self.result, &self.view)
        op.is_cheap, op.inputs, op.depth, op.has_lone_result = is_cheap, [], 1, self.is_lone
        self.op, self.small, self.unwired, self.refused, self.beside = op, [], [], call.refused, True
        self.uniform = self.is_lone and call.has_kernels and is_real(&self.view)
        if formula is None:
            op.args = [self.freeze(each) for each in arguments]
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
        if (self.small or self.unwired) and not call.slots and why_intercepted() is not None:
            return None  # a tracer would see these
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
        op.in_place, op.threads = self.is_lone and call.written is not None, get_num_threads()
        op.autocast = _torch.autocast_dtype(op.result.device) if any_autocast() else None
        op.had_gradients, op.random_state = call.has_gradients, call.random_state
        if call.declared.products is not None or (not call.declared.repeats and self.reads_floats):
            op.is_heavy, op.gives = True, SAME_CALLS if call.consult(call.declared.varies) else LIKELY_SAME_BITS
            if call.routed and call.declared.products is not None:
                op.func, op.needs_autograd = call.declared.route, True
        if call.declared.settings is not None:
            op.settings = [get() for get in call.declared.settings.getters]
        if self.is_lone and self.reads_floats and is_discrete(&self.view):
            op.needs = SAME_BITS
        if call.rewritten and not self.is_lone:
            op.overwritten = [value for value, _, _ in call.rewritten.values()]
        if call.findings is not None:
            op.function, op.had_subclasses = call.findings.function, call.findings.had_subclasses
            op.device_modes, op.is_heavy, op.gives = call.findings.device_modes, True, LIKELY_SAME_BITS
            op.attributes = call.findings.attributes
            op.found = [self.external(tensor, False) for tensor in call.findings.found]

    cdef freeze(self, argument):
        if is_tensor(argument):
            if self.call.findings is None:
                return self.operand(argument)
            if id(argument) not in self.operands:  # unknown code may ask whether two arguments are one
                self.operands[id(argument)] = self.operand(argument)
            return self.operands[id(argument)]
        kind = type(argument)
        if kind is tuple and not may_hold_operands(argument):
            return argument
        if (kind is tuple or kind is list) and len(argument) <= MOST_ITEMS:
            return kind([self.freeze(each) for each in argument])
        if argument is None or kind is float or isinstance(argument, CONSTANTS):
            return argument
        if kind is dict:
            return {name: self.freeze(each) for name, each in argument.items()}
        if isinstance(argument, tuple) and hasattr(kind, "_make"):
            return kind._make([self.freeze(each) for each in argument])
        if kind is slice:
            self.refused |= bool(tensors_in((argument.start, argument.stop, argument.step)))
        elif self.call.findings is not None:  # unknown code gets the object again, and its results are checked
            self.refused |= any([self.policy.ledger.find(each) is not None for each in tensors_in(argument)])
        elif kind is not torch.Size and not (kind is torch.Generator and self.call.random_state is not None):
            self.refused = True  # it may change
        return argument

    cdef Operand operand(self, tensor):
        cdef View view
        cdef Op op = self.op
        cdef Value value = None
        cdef Operand operand = Operand.__new__(Operand)
        self.tensors += 1
        if not read_plain(tensor, &view) or not count_of(&view):
            return self.as_given(operand, tensor)
        if self.call.declared.reads_no_values:
            operand.given = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
            return operand
        self.reads_floats |= not is_discrete(&view)
        cdef bint beside = device_of(&view) == device_of(&self.view)
        cdef bint overlaps = self.is_lone and self.view.data <= view.data < self.view.data + op.result.nbytes
        self.uniform &= beside and is_real(&view) and (view.bits == 64) == (self.view.bits == 64)
        # Whether torch first rounds a 0-d tensor to the result's dtype depends on the op and the device.
        self.uniform &= view.ndim > 0 or ask(get_dtype, tensor) is op.result.dtype
        operand.nbytes = min(count_of(&view), span_of(&view)) * (view.bits // 8)
        if self.call.has_gradients and (not op.is_cheap or self.call.declared.from_one_run):
            operand.differentiable = ask(requires_grad, tensor)
        cdef tuple rewritten = None
        if self.call.rewritten and not self.is_lone:
            rewritten = self.call.rewritten.get(storage_address(tensor))
        cdef bint is_written = rewritten is not None or (self.is_lone and tensor is self.result)
        if is_written:
            value = self.call.overwritten if rewritten is None else rewritten[0]
            operand.differentiable &= rewritten is None or rewritten[2]
        elif self.call.findings is not None and (is_weight(tensor) or _torch.has_attributes(tensor)):
            return self.as_given(operand, tensor)  # it may read their attributes
        elif not overlaps and self.is_worth_copying(tensor, &view):
            operand.meta = meta_of(tensor, &view)
            operand.copy = tensor if is_dense(&view) else tensor.detach().as_strided((span_of(&view),), (1,))
            operand.copy = operand.copy.conj() if operand.meta.is_conjugate else operand.copy  # the bytes as they are
            self.small.append(operand)
            self.beside &= beside
            op.copied += operand.nbytes
            if not op.is_cheap and (view.ndim > 1 or is_discrete(&view)) and are_worth_following(span_of(&view), &view):
                op.copied_activations += 0 if is_weight(tensor) else operand.nbytes
            return operand
        elif beside and not overlaps:
            if not op.is_cheap and self.can_read_in_place(tensor):
                operand.external = self.external(tensor, self.is_saved(tensor))
                return operand
            value = None if op.is_cheap and is_weight(tensor) else self.source_of(operand, tensor, &view)
        if value is None:
            self.refused = True
            return None
        if value.is_deep and value.op is None and value.storage is not None and not value.is_snapshot:
            value.live = PyWeakref_NewRef(tensor, None)  # so that it can be held
        if not is_written and may_be_written_unnoticed(operand, value, tensor):
            self.unwired.append((operand, tensor))
        if value.op is not None and op.result.fits(tensor, &view):
            operand.whole = value.meta is op.result or value.meta.fits(tensor, &view)
        operand.value, operand.meta = value, value.meta if operand.whole else meta_of(tensor, &view)
        op.inputs.append(operand)
        return operand

    cdef Operand as_given(self, Operand operand, tensor):
        """An empty tensor; or for unknown code, one that lasts. `Findings.found` has what lies inside a subclass."""
        cdef Value value
        if self.op.is_cheap:
            self.refused = True
        elif is_ordinary(tensor) and not tensor.numel():
            operand.given = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        elif self.call.findings is None or not (unusual.is_lasting(tensor) or is_foreign(self.policy, tensor)):
            self.refused = True
        else:
            operand.given = tensor
            if is_ordinary(tensor):
                operand.external = self.external(tensor, self.is_saved(tensor))
        self.uniform = False
        return operand

    cdef External external(self, tensor, bint is_saved):
        cdef View view
        if not read_plain(tensor, &view) or ask(is_inference, tensor):
            self.refused = True
            return None
        cdef External external = self.policy.ledger.external_of(tensor, &view, is_saved)
        if external.fingerprint is None and self.call.findings is not None:
            external.fingerprint = self.call.findings.fingerprints.get(id(tensor))
        # torch's gradient would survive a write to it. Under autocast that is every weight, so those are sealed later.
        if not (is_saved or (is_weight(tensor) and any_autocast())):
            external.seal()
        self.op.externals = [*(self.op.externals or ()), external]
        return external

    cdef Value source_of(self, Operand operand, tensor, View* view):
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
            operand.needs_copy = True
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
        if view.ndim == 1 and self.view.ndim > 1 and not is_discrete(view):
            return True
        return not are_many(span_of(view), view) and (self.is_small(view) or not self.can_read_in_place(tensor))

    cdef bint can_read_in_place(self, tensor) except -1:
        """Whether it is not ours, and a hash should guard it rather than a copy (invariant 7)."""
        if ask(is_inference, tensor) or self.call.declared.updates_others:
            return False
        if is_weight(tensor):
            return self.is_saved(tensor) or any_autocast() or self.prepares_a_weight(tensor)
        cdef Value value = self.policy.ledger.find(tensor)
        if value is None or value.is_ours:
            return False
        if value.state != ESCAPED and self.is_saved(tensor):  # a change would spoil torch's gradient too
            return True
        if storage_address(tensor) in self.policy.ledger.inputs or not is_foreign(self.policy, tensor):
            return False
        if self.call.findings is not None:
            return True
        return ask(untyped_storage, tensor).resizable() and self.prepares_a_weight(tensor)

    cdef bint prepares_a_weight(self, tensor) except -1:
        """As a cast or a dequantisation does. Copies of all that those read could be half of a model's memory."""
        cdef View view
        if self.call.declared.copies and tensor.dtype is self.op.result.dtype and not is_weight(tensor):
            return False  # a buffer is cloned because it is about to change
        for each in tensors_in((self.call.args, self.call.kwargs)):
            if read_large(each, &view) and ask(requires_grad, each) and not is_weight(each):
                return False
            if each.dtype in (torch.int32, torch.int64) and tensor.is_floating_point():  # as for an embedding
                return False
        return self.call.declared.products is None

    cdef take_copies(self):
        """On a GPU, vectors of one kind, such as a norm's weights and statistics, share one buffer and one launch."""
        cdef Operand operand
        cdef int64_t offset = 0
        if self.beside and getattr(backends.get(device_of(&self.view)), "on_host", False):
            for operand in self.small:
                operand.copy, operand.meta = self.copy_on_host(operand), operand.meta.at(0)
            return
        _torch.set_grad_enabled(False)
        try:
            joined = None
            if is_joined := len(self.small) > 1 and are_alike_vectors(self.small):
                with _torch.outside_autocast():  # which may refuse to join the other half type
                    joined = torch.cat([operand.copy for operand in self.small])
            for operand in self.small:
                operand.copy, operand.meta = joined if is_joined else operand.copy.clone(), operand.meta.at(offset)
                offset += <int64_t>operand.meta.shape[0] if is_joined else 0
        finally:
            _torch.set_grad_enabled(self.call.has_gradients)

    cdef copy_on_host(self, Operand operand):
        """Where all calls are recorded, those that read the same values share a copy, as of rotary angles."""
        cdef View source, target
        cdef TensorMeta meta = operand.meta
        cdef dict copies = self.policy.ledger.copies
        read_view(operand.copy, &source)
        cdef size_t nbytes = span_of(&source) * (source.bits // 8)
        # Unknown code, and ops that update statistics, may write to theirs in a replay.
        cdef bint may_write = self.call.findings is not None or self.call.declared.updates_others
        cdef bint may_share = copies is not None and not may_write
        copy = copies.get(<size_t>source.data) if may_share else None
        if copy is not None and read_view(copy, &target) and ask(get_dtype, copy) is meta.dtype:
            if span_of(&target) == span_of(&source) and memcmp(target.data, source.data, nbytes) == 0:
                self.op.copied -= operand.nbytes
                self.op.copied_activations = min(self.op.copied_activations, self.op.copied)
                return copy
        copy = new_empty_strided(operand.copy, meta.shape, meta.strides)  # keywords would take half as long again
        if read_view(copy, &target):
            memcpy(target.data, source.data, nbytes)
        if may_share and not (ask(requires_grad, operand.copy) or meta.is_conjugate):
            copies[<size_t>source.data] = copy
        return copy


cdef bint is_foreign(Policy policy, tensor) except -1:
    """Whether it is from before this forward pass, as far as can be told."""
    if not unusual.has_own_memory(tensor) or tensor.requires_grad:
        return False
    cdef Value value = policy.ledger.find(tensor)
    return value is None or not value.is_ours


cdef bint may_be_written_unnoticed(Operand operand, Value value, tensor) except -1:
    """Through a pointer that is older than its tripwire (invariant 8)."""
    if value.op is not None or value.is_snapshot or (value.wire is not None and value.wire.is_since_birth):
        return False
    return not operand.needs_copy or (ask(requires_grad, tensor) and not is_weight(tensor))


cdef bint are_alike_vectors(list operands) except -1:
    cdef Operand operand
    cdef TensorMeta first = (<Operand>operands[0]).meta
    for operand in operands:
        if operand.meta.strides != (1,) or operand.nbytes % ALIGNMENT:
            return False
        if operand.meta.dtype is not first.dtype or operand.meta.device is not first.device:
            return False
    return True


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
