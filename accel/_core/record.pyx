"""Sees each call of a converted forward pass, makes it, and records as much of it as the policy wants."""

cimport cython
from cpython.object cimport PyObject_Call
from libc.stdint cimport int64_t

from .._host.dlpack cimport View, ask, device_of, is_contiguous
from .._host.frames cimport ThreadState
from .._host.tensors cimport (
    fills_its_storage, find_large, get_dtype, is_leaf, is_tensor, is_weight, read_any_large, read_large, read_view,
    requires_grad, tensors_in, untyped_storage,
)
from .calls cimport (
    ANY_OP, BACKWARD, CHEAP_OP, NOTHING, QUERY, UNKNOWN, VIEW, WRITES, Call, CompiledDeclaration,
    why_bypassed,
)
from .describe cimport describe, narrowed
from .graph cimport ESCAPED, Value
from .ledger cimport Ledger
from .policy cimport Policy
from .replay cimport adopt_orphans

from functools import partial

import torch

from .. import _torch
from .._runtime import gate
from . import repeat, replay
from .policy import DropCheap

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, is_grad_enabled = torch.is_grad_enabled
cdef object to = Tensor.to, contiguous = Tensor.contiguous, reshape = Tensor.reshape, get_item = Tensor.__getitem__
cdef object push_saved_hooks = _torch.push_saved_hooks, pop_saved_hooks = _torch.pop_saved_hooks
cdef object any_autocast = _torch.any_autocast, unpack = replay.unpack
cdef dict NO_KEYWORDS = {}
cdef dict known_declarations = {}  # by callable

cdef enum:
    NO_DEVICE = -2


@cython.final
cdef class Recorder:
    """torch takes a mode off its stack while the mode handles a call, so the calls made here are plain ones."""

    cdef readonly Ledger ledger
    cdef Policy policy
    cdef ThreadState thread
    cdef object replayer, declaration_of
    cdef Call current
    cdef bint blind  # inside an unknown call, whose inner calls go unseen
    cdef bint was_bypassed  # what `why_bypassed` said last
    cdef int device  # the last one that was found to have kernels
    cdef set cast_weights  # by id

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
        cdef CompiledDeclaration declared = self.declared_of(func)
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
                return self.call_blindly(call)
            result = PyObject_Call(func, args, kwargs) if func is get_item else self.call_known(call, mode)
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
        call = new_call(self.declared_of(Recorder), partial(self.watch, run, written, formula), (), NO_KEYWORDS)
        call.written, call.detail = written, max(CHEAP_OP, self.policy.detail_for(call, NULL))
        cdef void* outer = self.ledger.wires.enter((written,))
        try:
            with _torch.outside_torch_function():
                if why_bypassed() is None:
                    result = self.record(call, True)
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

    # Making a call.

    cdef CompiledDeclaration declared_of(self, func):
        cdef CompiledDeclaration declared
        try:
            declared = known_declarations.get(func)
        except TypeError:  # it has no hash
            declared = func = None
        if declared is None:
            declared = CompiledDeclaration(self.declaration_of(func))
            if declared.effect != UNKNOWN:  # a program may make new functions without end
                known_declarations[func] = declared
        return declared

    cdef call_blindly(self, Call call):
        cdef bint was_blind = self.blind
        if call.declared.effect == BACKWARD:
            self.policy.forget_ops()
        else:
            with _torch.outside_torch_function():
                for tensor in tensors_in((call.args, call.kwargs)):
                    self.ledger.before_write(tensor, True, call.func is untyped_storage)
        self.blind = True
        cdef void* outer = self.ledger.wires.distrust()
        try:
            return PyObject_Call(call.func, call.args, call.kwargs)
        finally:
            self.blind = was_blind
            self.ledger.wires.leave(outer)

    cdef call_known(self, Call call, mode):
        cdef CompiledDeclaration declared = call.declared
        cdef tuple args = call.args
        cdef dict kwargs = call.kwargs
        cdef View view
        if not args or (kwargs and kwargs.get("out") is not None):
            before_writes(self.ledger, kwargs["out"] if args else kwargs)
            return PyObject_Call(call.func, args, kwargs)
        if declared.composite is not None and is_grad_enabled():
            # A composite first looks at the call. If it takes it, it returns what makes it from calls that we see.
            if (make := call.consult(declared.composite)) is not None and why_bypassed() is None:
                with mode:
                    return make()
        for argument in (*args[1:], *kwargs.values()) if declared.updates_others else ():
            if read_any_large(argument, &view):  # small tensors are copied rather than followed
                self.ledger.before_write(argument, False)
        call.written = args[0] if declared.effect == WRITES or (kwargs and kwargs.get("inplace")) else None
        if find_large(args, &view) or (kwargs and find_large(kwargs.values(), &view)):
            call.detail = max(self.policy.detail_for(call, &view), NOTHING if declared.route is None else CHEAP_OP)
        if call.detail != NOTHING:
            hooks = may_save_large(declared, args)
            # Asking takes time, and a call with no hooks needs no answer: only a later one could drop its result.
            if hooks or declared.route is not None or self.was_bypassed:
                self.was_bypassed = why_bypassed() is not None
            if not self.was_bypassed and is_grad_enabled() and self.has_kernels(device_of(&view)):
                self.copy_first(call)
                return self.record(call, hooks)
            self.policy.note_bypass(is_grad_enabled() and _torch.top_saved_hooks(False) is not None)
        before_writes(self.ledger, call.written)
        call.result = PyObject_Call(call.func, args, kwargs)
        self.policy.note_results(call)
        return call.result

    cdef inline bint has_kernels(self, int device) except -1:
        if device != self.device and gate.has_kernels(device):
            self.device = device
        return device == self.device

    cdef record(self, Call call, bint hooks):
        cdef View view
        call.slots = []
        if self.ledger.orphans:
            adopt_orphans(self.ledger.orphans)
        self.policy.begin_call(call)
        if call.written is not None:
            if read_large(call.written, &view) and fills_its_storage(call.written, &view):
                call.overwritten = self.policy.value_of(call.written, &view)
            before_writes(self.ledger, call.written)
        if hooks:
            push_saved_hooks(call, unpack)
        self.current = call
        try:
            # A mask would not follow the unseen writes that torch's saved tensor does.
            if call.declared.route is not None and not has_escaped(self.ledger, call.args[0]):
                call.result = call.consult(call.declared.route)
                call.routed = call.result is not None
            if call.result is None:
                if call.detail == ANY_OP and call.consult(call.declared.draws):
                    call.random_state = repeat.random_state(call.args[0].device)
                call.result = PyObject_Call(call.func, call.args, call.kwargs)
        finally:
            self.current = None
            if hooks:
                pop_saved_hooks()
        describe(self.policy, call, self.replayer)
        self.policy.end_call(call)
        return call.result

    # Copies that torch would make out of our sight, where they could not be rebuilt, nor anything from them.

    cdef copy_first(self, Call call):
        if call.declared.autocast is not None and call.written is None and any_autocast():
            call.args = tuple([self.cast_first(call, argument) for argument in call.args])
        if call.declared.flattens_batches and call.detail == ANY_OP and len(call.args) == 2:
            first, second = call.args
            call.args = self.flatten_first(call, first, second), self.flatten_first(call, second, first)

    cdef cast_first(self, Call call, argument):
        cdef View view
        cdef Value value
        if not read_large(argument, &view) or (call.detail != ANY_OP and is_weight(argument)):
            return argument
        if (dtype := call.declared.autocast(argument)) is None:
            return argument
        if dtype is not torch.float32 and ask(is_leaf, argument):
            if call.detail != ANY_OP or id(argument) in self.cast_weights:
                return argument
            if ask(requires_grad, argument):  # from its second use on, autocast's cache holds one copy for all
                self.cast_weights.add(id(argument))
        elif dtype is not torch.float32 and call.detail != ANY_OP:
            value = self.policy.value_of(argument, &view)
            if value is None or not (value.slots or value.op is not None):  # the copy could not be rebuilt anyway
                return argument
        return self.record_copy(call, to, (argument, dtype))

    cdef flatten_first(self, Call call, factor, other):
        """A batched product copies a factor whose batch dims, all but the last two, cannot be viewed as one."""
        cdef View view, others
        cdef int dim, inner = -1
        if read_large(factor, &view) and read_view(other, &others) and others.ndim > 2:
            for dim in reversed(range(view.ndim - 2)):
                if view.shape[dim] > 1:
                    if inner >= 0 and view.strides[dim] != view.shape[inner] * view.strides[inner]:
                        return self.record_copy(call, contiguous, (factor,))
                    inner = dim
        return factor

    cdef record_copy(self, Call reader, func, tuple args):
        cdef Call call = new_call(self.declared_of(func), func, args, NO_KEYWORDS)
        call.detail = reader.detail
        self.ledger.note_births(self.record(call, False), args, NO_KEYWORDS)
        return call.result


cdef inline Call new_call(CompiledDeclaration declared, func, tuple args, dict kwargs):
    cdef Call call = Call.__new__(Call)
    call.declared, call.func, call.args, call.kwargs = declared, func, args, kwargs
    for name in kwargs:
        if declared.keywords is not None and name not in declared.keywords:
            call.declared = declared.otherwise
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
    for tensor in () if written is None else (written,) if is_tensor(written) else tensors_in(written):
        ledger.before_write(tensor, False)


cdef bint has_escaped(Ledger ledger, tensor) except -1:
    cdef View view
    cdef Value value = ledger.find(tensor) if ledger.escapes and read_large(tensor, &view) else None
    return value is not None and value.state == ESCAPED
