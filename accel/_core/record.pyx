"""Sees each call of a converted forward pass, makes it, and records as much of it as the policy wants."""

from cpython.object cimport PyObject_Call
from libc.stdint cimport int64_t

from accel._core.calls cimport (
    ANY_OP, BACKWARD, CHEAP_OP, NEEDED_OP, NOTHING, QUERY, UNKNOWN, VIEW, WRITES, CompiledDeclaration, why_bypassed,
)
from accel._core.describe cimport describe, narrowed
from accel._core.graph cimport ESCAPED, Value
from accel._core.replay cimport adopt_orphans
from accel._host.dlpack cimport View, ask, device_of, is_contiguous, is_dense, is_real
from accel._host.tensors cimport (
    find_large, get_dtype, is_leaf, is_tensor, is_weight, nbytes_of, read_any_large, read_large, read_view,
    requires_grad, storage_nbytes, tensors_in, untyped_storage,
)

from functools import partial

import torch

from accel import _torch
from accel._core import repeat, replay
from accel._core.policy import DropCheap
from accel._runtime import gate

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, is_grad_enabled = torch.is_grad_enabled
cdef object to = Tensor.to, contiguous = Tensor.contiguous, reshape = Tensor.reshape, get_item = Tensor.__getitem__
cdef object push_saved_hooks = _torch.push_saved_hooks, pop_saved_hooks = _torch.pop_saved_hooks
cdef object any_autocast = _torch.any_autocast, unpack = replay.unpack
cdef dict NO_KEYWORDS = {}
cdef dict known_declarations = {}  # by callable

cdef enum:
    NO_DEVICE = -2


cdef class Recorder:
    """torch takes a mode off its stack while the mode handles a call, so the calls made here are plain ones."""

    def __init__(self, ThreadState thread, list orphans, replayer, declaration_of):
        """`declaration_of(Recorder)` is that of accel's own ops."""
        self.thread, self.replayer, self.declaration_of = thread, replayer, declaration_of
        self.ledger, self.device, self.cast_weights = Ledger(orphans), NO_DEVICE, set()
        self.policy = DropCheap(self.ledger)

    def is_idle(self):
        """Whether it has met no large tensor on a device with kernels."""
        return self.device == NO_DEVICE

    def set_policy(self, Policy policy not None):
        """Lets the one before it finish."""
        cdef Policy before = self.policy
        self.policy, self.cast_weights = policy, set()
        self.ledger.wires.trip_broken()  # before what replays read is copied
        cdef void* outer = self.ledger.wires.enter(())
        try:
            with _torch.outside_torch_function():
                before.finish()
                adopt_orphans(self.ledger.orphans)
        finally:
            self.ledger.wires.leave(outer)

    def close(self):
        """Ends the recording. What the nodes hold lives on."""
        try:
            self.set_policy(DropCheap(self.ledger))
        finally:
            with _torch.outside_torch_function():
                self.ledger.close()

    def dispatch(self, mode, func, types, tuple args, dict kwargs):
        """Makes one of torch's calls."""
        cdef CompiledDeclaration declared = declared_of(self, func)
        cdef bint plain = True
        kwargs = NO_KEYWORDS if kwargs is None else kwargs
        if declared.effect == QUERY:
            return PyObject_Call(func, args, kwargs)
        for kind in types:
            plain &= kind is Tensor or kind is Parameter
        if (plain and only_views(declared, func, args, kwargs)) or not self.thread.is_wanted():
            return PyObject_Call(func, args, kwargs)
        cdef Call call = new_call(declared, func, args, kwargs)
        cdef void* outer = self.ledger.wires.enter(args, kwargs)
        try:
            if declared.effect >= BACKWARD or not plain:
                return call_blindly(self, call)
            result = PyObject_Call(func, args, kwargs) if func is get_item else call_known(self, call, mode)
            self.ledger.note_births(result, args, kwargs)
            return result
        finally:
            call.clear()
            self.ledger.wires.leave(outer)

    # What accel's own ops tell it: see `accel._runtime.watch`.

    def watch(self, run, written=None, formula=None):
        cdef Call call = self.current
        if call is not None:  # it serves a call that is being recorded
            if written is not call.written:
                before_writes(self.ledger, written)
            result = run()
            call.announced, call.formula = result, formula
            return result
        if self.blind or not self.thread.is_wanted():
            return run()
        call = new_call(declared_of(self, Recorder), partial(self.watch, run, written, formula), (), NO_KEYWORDS)
        call.written, call.detail = written, max(CHEAP_OP, self.policy.detail_for(call, NULL))
        cdef void* outer = self.ledger.wires.enter((written,))
        try:
            with _torch.outside_torch_function():
                if why_bypassed() is None:
                    result = record(self, call, True)
                else:
                    before_writes(self.ledger, written)
                    result = run()
                self.ledger.note_births(result, (written,), NO_KEYWORDS)
                return result
        finally:
            call.clear()
            self.ledger.wires.leave(outer)

    def announce(self, result, formula):
        if self.current is not None:
            self.current.announced, self.current.formula = result, formula

    def note_mask(self, sources, remake):
        if self.current is not None:
            self.current.mask = sources, remake

    def note_loss(self, int64_t logits):
        self.policy.note_bytes(0, logits, 2 * logits)  # torch keeps a tensor of that size, and makes two in backward

    def note_copy(self, int64_t nbytes):
        if self.current is not None:
            self.policy.note_bytes(nbytes, 0, 0)

    def narrowed(self, tensor):
        return narrowed(self.ledger, tensor)


cdef CompiledDeclaration declared_of(Recorder recorder, func):
    cdef CompiledDeclaration declared
    try:
        declared = known_declarations.get(func)
    except TypeError:  # it has no hash
        declared = func = None
    if declared is None:
        declared = CompiledDeclaration(recorder.declaration_of(func))
        if declared.effect != UNKNOWN:  # of which there may be no end
            known_declarations[func] = declared
    return declared


cdef inline Call new_call(CompiledDeclaration declared, func, tuple args, dict kwargs):
    cdef Call call = Call.__new__(Call)
    call.declared, call.func, call.args, call.kwargs = declared, func, args, kwargs
    return call


cdef inline bint only_views(CompiledDeclaration declared, func, tuple args, dict kwargs) except -1:
    """Most calls of `to`, `contiguous` and `reshape` have nothing to copy. An index may make a copy."""
    cdef View view
    if declared.effect == VIEW:
        return func is not get_item and "out" not in kwargs
    if kwargs or not declared.moves:
        return False
    if func is to:
        return len(args) == 2 and args[1] is ask(get_dtype, args[0])
    return (func is contiguous or func is reshape) and read_view(args[0], &view) and is_contiguous(&view)


cdef call_blindly(Recorder recorder, Call call):
    cdef bint was_blind = recorder.blind
    if call.declared.effect == BACKWARD:
        recorder.policy.forget_ops()
    else:
        with _torch.outside_torch_function():
            for tensor in tensors_in((call.args, call.kwargs)):
                recorder.ledger.before_write(tensor, True, call.func is untyped_storage)
    recorder.blind = True
    cdef void* outer = recorder.ledger.wires.distrust()
    try:
        return PyObject_Call(call.func, call.args, call.kwargs)
    finally:
        recorder.blind = was_blind
        recorder.ledger.wires.leave(outer)


cdef call_known(Recorder recorder, Call call, mode):
    cdef CompiledDeclaration declared = call.declared
    cdef tuple args = call.args
    cdef dict kwargs = call.kwargs
    cdef View view
    if not args or (kwargs and kwargs.get("out") is not None):
        before_writes(recorder.ledger, kwargs["out"] if args else kwargs)
        return PyObject_Call(call.func, args, kwargs)
    if declared.composite is not None and is_grad_enabled():
        # A composite first looks at the call. If it takes it, it returns what makes it from calls that we see.
        if (make := call.consult(declared.composite)) is not None and why_bypassed() is None:
            with mode:
                return make()
    for argument in (*args[1:], *kwargs.values()) if declared.updates_others else ():
        if read_any_large(argument, &view):  # small tensors are copied rather than followed
            recorder.ledger.before_write(argument, False)
    call.written = args[0] if declared.effect == WRITES or (kwargs and kwargs.get("inplace")) else None
    if find_large(args, &view) or (kwargs and find_large(kwargs.values(), &view)):
        call.detail = max(recorder.policy.detail_for(call, &view), NOTHING if declared.route is None else CHEAP_OP)
    if call.detail != NOTHING:
        hooks = may_save_large(declared, args)
        # The result of any other call can only be dropped by a later one of these, which then asks.
        if hooks or declared.route is not None or recorder.was_bypassed:
            recorder.was_bypassed = why_bypassed() is not None
        if not recorder.was_bypassed and is_grad_enabled() and has_kernels(recorder, device_of(&view)):
            copy_first(recorder, call)
            return record(recorder, call, hooks)
        recorder.policy.note_bypass(is_grad_enabled() and _torch.top_saved_hooks(False) is not None)
    before_writes(recorder.ledger, call.written)
    call.result = PyObject_Call(call.func, args, kwargs)
    recorder.policy.note_results(call)
    return call.result


cdef inline bint has_kernels(Recorder recorder, int device) except -1:
    if device != recorder.device and gate.has_kernels(device):
        recorder.device = device
    return device == recorder.device


cdef bint may_save_large(CompiledDeclaration declared, tuple args) except -1:
    """A product keeps a factor only for the other one's gradient."""
    cdef View view
    if not (declared.saves_factors and len(args) == 2):
        return declared.saves
    for factor, other in ((args[0], args[1]), (args[1], args[0])):
        if is_tensor(other) and ask(requires_grad, other) and read_any_large(factor, &view):
            return True
    return False


cdef before_writes(Ledger ledger, written):
    for tensor in () if written is None else tensors_in(written):
        ledger.before_write(tensor, False)


cdef record(Recorder recorder, Call call, bint hooks):
    cdef View view
    call.slots = []
    if recorder.ledger.orphans:
        adopt_orphans(recorder.ledger.orphans)
    recorder.policy.begin_call(call)
    if call.written is not None:
        if read_large(call.written, &view) and is_real(&view) and is_dense(&view):
            if storage_nbytes(call.written) == nbytes_of(&view):
                call.overwritten = recorder.policy.value_of(call.written, &view)
        before_writes(recorder.ledger, call.written)
    if hooks:
        push_saved_hooks(call, unpack)
    recorder.current = call
    try:
        # A mask would not follow the unseen writes that torch's saved tensor does.
        if call.declared.route is not None and not has_escaped(recorder.ledger, call.args[0]):
            call.result = call.consult(call.declared.route)
            call.routed = call.result is not None
        if call.result is None:
            if call.detail == ANY_OP and call.consult(call.declared.draws):
                call.random_state = repeat.random_state(call.args[0].device)
            call.result = PyObject_Call(call.func, call.args, call.kwargs)
    finally:
        recorder.current = None
        if hooks:
            pop_saved_hooks()
    describe(recorder.policy, call, recorder.replayer)
    recorder.policy.end_call(call)
    return call.result


cdef bint has_escaped(Ledger ledger, tensor) except -1:
    cdef View view
    cdef Value value = ledger.find(tensor) if ledger.escapes and read_large(tensor, &view) else None
    return value is not None and value.state == ESCAPED


# Copies that torch would make out of our sight, where they could not be rebuilt, nor anything from them.

cdef copy_first(Recorder recorder, Call call):
    if call.declared.autocast is not None and call.written is None and any_autocast():
        call.args = tuple([cast_first(recorder, call, argument) for argument in call.args])
    if call.declared.flattens_batches and call.detail == ANY_OP and len(call.args) == 2:
        first, second = call.args
        call.args = flatten_first(recorder, call, first, second), flatten_first(recorder, call, second, first)


cdef cast_first(Recorder recorder, Call call, argument):
    cdef View view
    cdef Value value
    if not read_large(argument, &view) or (call.detail != ANY_OP and is_weight(argument)):
        return argument
    if (dtype := call.declared.autocast(argument)) is None:
        return argument
    if dtype is not torch.float32 and ask(is_leaf, argument):
        if call.detail != ANY_OP or id(argument) in recorder.cast_weights:
            return argument
        if ask(requires_grad, argument):  # from its second use on, autocast's cache holds one copy for all
            recorder.cast_weights.add(id(argument))
    elif dtype is not torch.float32 and call.detail < NEEDED_OP:
        value = recorder.policy.value_of(argument, &view)
        if value is None or not (value.slots or value.op is not None):  # the copy could not be rebuilt anyway
            return argument
    return record_copy(recorder, call, to, (argument, dtype))


cdef flatten_first(Recorder recorder, Call call, factor, other):
    """A batched product copies a factor whose batch dims, all but the last two, cannot be viewed as one."""
    cdef View view, others
    cdef int dim, inner = -1
    if read_large(factor, &view) and read_view(other, &others) and others.ndim > 2:
        for dim in reversed(range(view.ndim - 2)):
            if view.shape[dim] > 1:
                if inner >= 0 and view.strides[dim] != view.shape[inner] * view.strides[inner]:
                    return record_copy(recorder, call, contiguous, (factor,))
                inner = dim
    return factor


cdef record_copy(Recorder recorder, Call reader, func, tuple args):
    cdef Call call = new_call(declared_of(recorder, func), func, args, NO_KEYWORDS)
    call.detail = reader.detail
    recorder.ledger.note_births(record(recorder, call, False), args, NO_KEYWORDS)
    return call.result
