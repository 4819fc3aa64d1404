"""Sees each call of a converted forward pass, makes it, and records as much of it as the policy wants."""

cimport cython
from cpython.object cimport PyObject_Call
from libc.stdint cimport int64_t

from .._host.dlpack cimport View, ask, count_of, device_of, is_contiguous, is_real
from .._host.frames cimport ThreadState
from .._host.tensors cimport (
    are_worth_following, fills_its_storage, find_large, follow_small_tensors, get_dtype, is_leaf, is_ordinary,
    is_tensor, is_weight, nbytes_of, read_any_large, read_large, read_plain, read_view, requires_grad, storage_address,
    tensors_in, untyped_storage,
)
from .._host.tripwires cimport is_in_known_call
from .calls cimport (
    ANY_OP, BACKWARD, CHEAP_OP, NOTHING, OPAQUE, QUERY, UNKNOWN, VIEW, WRITES, Call, CompiledDeclaration, bytes_in,
    gathers, has_unusual, why_bypassed, why_intercepted,
)
from .describe cimport describe, narrowed
from .graph cimport ESCAPED, Value
from .ledger cimport Ledger
from .opaque cimport OpaqueCall
from .policy cimport Policy
from .replay cimport adopt_orphans

import weakref
from functools import partial
from types import FunctionType

import torch

from .. import _torch
from .._runtime import gate, random_state
from . import arguments, nodes
from .policy import DropCheap

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, is_grad_enabled = torch.is_grad_enabled
cdef object to = Tensor.to, contiguous = Tensor.contiguous, reshape = Tensor.reshape, get_item = Tensor.__getitem__
cdef object push_saved_hooks = _torch.push_saved_hooks, pop_saved_hooks = _torch.pop_saved_hooks
cdef object any_autocast = _torch.any_autocast, unpack = nodes.unpack
cdef object is_inference_mode = torch.is_inference_mode_enabled
cdef dict NO_KEYWORDS = {}
cdef dict known_declarations = {}  # by callable
cdef object opaque_declarations = weakref.WeakKeyDictionary()  # a program may make functions and classes without end

cdef enum:
    NO_DEVICE = -1000


@cython.final
cdef class Recorder:
    """torch takes a mode off its stack while the mode handles a call, so the calls made here are plain ones."""

    cdef readonly Ledger ledger
    cdef Policy policy
    cdef ThreadState thread
    cdef object replayer, declaration_of
    cdef object successor  # of a policy that a backward pass has ended: makes the one for the next gradient
    cdef Call current
    cdef OpaqueCall opaque  # the one that is running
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
        self.policy, self.cast_weights, self.ledger.follows_all = policy, set(), policy.replays_all
        self.ledger.copies = {} if policy.replays_all else None
        self.successor = None
        follow_small_tensors(policy.follows_small)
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
        if self.opaque is not None and self.thread.on_own_thread():
            return self.opaque.pass_on(declared, func, args, kwargs)
        for kind in types:
            plain &= kind is Tensor or kind is Parameter
        if (plain and only_views(declared, func, args, kwargs)) or not self.thread.is_wanted():
            return PyObject_Call(func, args, kwargs)
        if self.successor is not None and declared.effect != BACKWARD and declared.effect != UNKNOWN:
            self.resume_for(args, kwargs)
        if self.policy.replays_all and declared.effect != BACKWARD and declared.effect != UNKNOWN:
            if not args and declared.effect != OPAQUE:
                args, kwargs = arguments.by_position(func, kwargs)
            if declared.effect == OPAQUE or has_unusual(args) or (kwargs and has_unusual(kwargs.values())):
                if self.can_look_inside():
                    return self.dispatch_unusual(mode, new_call(declared, func, args, kwargs), types)
        return self.make(mode, new_call(declared, func, args, kwargs), plain)

    def apply(self, function, apply, tuple args, dict kwargs):
        """Makes the call `apply` of a custom autograd Function."""
        if self.opaque is not None or self.blind or is_in_known_call():
            return PyObject_Call(apply, args, kwargs)
        if self.successor is not None and self.thread.is_wanted():
            self.resume_for(args, kwargs)
        if not (self.policy.replays_all and self.thread.is_wanted() and self.can_look_inside()):
            return PyObject_Call(apply, args, kwargs)
        return self.call_opaque(None, new_call(self.declared_of(function), apply, args, kwargs), function)

    # What accel's own ops tell it: see `accel._runtime.watch`.

    def watch(self, run, written=None, formula=None):
        cdef Call call = self.current
        if call is not None:  # it serves a call that is being recorded
            if written is not call.written:
                before_writes(self.ledger, written)
            result = run()
            call.announced, call.formula = result, formula
            return result
        if self.opaque is not None and written is not None:
            self.opaque.note_use(written, True)
        if self.opaque is not None or self.blind or not self.thread.is_wanted():
            return run()
        call = new_call(self.declared_of(Recorder), partial(self.watch, run, written, formula), (), NO_KEYWORDS)
        call.written, call.detail = written, max(CHEAP_OP, self.policy.detail_for(call, NULL))
        call.has_kernels = True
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
        if declared is not None:
            return declared
        cdef bint is_python = isinstance(func, (type, FunctionType))
        if not is_python or (declared := opaque_declarations.get(func)) is None:
            declared = CompiledDeclaration(self.declaration_of(func))
            if declared.effect != UNKNOWN:
                cache = opaque_declarations if declared.effect == OPAQUE and is_python else known_declarations
                cache[func] = declared
        return declared

    cdef CompiledDeclaration as_opaque(self, CompiledDeclaration declared):
        if declared.as_opaque is None:
            declared.as_opaque = CompiledDeclaration(self.declaration_of(OpaqueCall).but(declared.name))
        return declared.as_opaque

    cdef inline make(self, mode, Call call, bint plain):
        cdef tuple args = call.args
        cdef dict kwargs = call.kwargs
        cdef void* outer = self.ledger.wires.enter(args, kwargs)
        try:
            if call.declared.effect >= BACKWARD or not plain:
                return self.call_blindly(call)
            if call.func is get_item and not (self.policy.replays_all and gathers(args[1])):
                result = PyObject_Call(call.func, args, kwargs)
            else:
                result = self.call_known(call, mode)
            self.ledger.note_births(result, args, kwargs)
            return result
        finally:
            call.clear()
            self.ledger.wires.leave(outer)

    cdef bint can_look_inside(self) except -1:
        if why_intercepted() is not None:
            self.policy.note_bypass(is_grad_enabled() and _torch.top_saved_hooks(False) is not None)
            return False
        return not is_inference_mode() and random_state.can_be_restored()

    cdef dispatch_unusual(self, mode, Call call, types):
        """For a custom op, or a call with a tensor that is sparse or of a subclass."""
        cdef list unusual = [each for each in tensors_in((call.args, call.kwargs)) if not is_ordinary(each)]
        cdef dict originals = {}
        with _torch.outside_torch_function():
            have_memory = all([arguments.has_own_memory(each) for each in unusual])
            can_follow = all([arguments.has_own_memory(each) or arguments.is_lasting(each) for each in unusual])
        if not can_follow:
            return self.make(mode, call, all([kind is Tensor or kind is Parameter for kind in types]))
        if _torch.subclasses_are_on() and any([_torch.handles_functions(kind) for kind in types]):
            return NotImplemented  # torch then asks the subclass, whose calls come here
        if call.declared.effect == VIEW and not (call.func is get_item and gathers(call.args[1])):
            return PyObject_Call(call.func, call.args, call.kwargs)
        if call.declared.effect == OPAQUE or not have_memory:
            call.declared = call.declared if call.declared.effect == OPAQUE else self.as_opaque(call.declared)
            return self.call_opaque(mode, call, None)
        if not call.consult(call.declared.pure):  # it may change the tensor's shape, or whether it needs a gradient
            return self.make(mode, call, False)
        call.args, call.kwargs = arguments.without_subclasses((call.args, call.kwargs), originals)
        result = self.make(mode, call, True)
        return originals.get(id(result), result)

    cdef call_opaque(self, mode, Call call, function):
        cdef OpaqueCall opaque = OpaqueCall(self.policy, call, function)
        try:
            self.opaque = opaque
            return opaque.make(mode, self.replayer)
        finally:
            self.opaque = None

    cdef call_blindly(self, Call call):
        cdef bint was_blind = self.blind
        if call.declared.effect == BACKWARD:
            if (successor := self.policy.successor()) is not None:
                self.set_policy(DropCheap(self.ledger))
                self.successor = successor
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

    cdef resume_for(self, tuple args, dict kwargs):
        """Not for what usually follows a backward pass: the optimizer's step, and logging."""
        if is_grad_enabled() and not self.blind:
            with _torch.outside_torch_function():
                needs_gradient = any([tensor.requires_grad for tensor in tensors_in((args, kwargs))])
            if needs_gradient:
                self.set_policy(self.successor(self.ledger))

    cdef call_known(self, Call call, mode):
        cdef CompiledDeclaration declared = call.declared
        cdef tuple args = call.args
        cdef dict kwargs = call.kwargs
        cdef View view
        cdef bint replays_all = self.policy.replays_all
        out = kwargs.get("out") if kwargs else None
        if not args or (out is not None and not (replays_all and is_tensor(out))):
            before_writes(self.ledger, out if args else kwargs)
            return PyObject_Call(call.func, args, kwargs)
        if declared.composite is not None and call.has_gradients and out is None:
            # A composite first looks at the call. If it takes it, it returns what makes it from calls that we see.
            if (make := call.consult(declared.composite)) is not None and why_bypassed() is None:
                with mode:
                    return make()
        for argument in (*args[1:], *kwargs.values()) if declared.updates_others else ():
            if read_any_large(argument, &view):  # small tensors are copied rather than followed
                self.ledger.before_write(argument, False)
        call.written = args[0] if declared.effect == WRITES or (kwargs and kwargs.get("inplace")) else out
        cdef bint has_large = find_large(args, &view) or (kwargs and find_large(kwargs.values(), &view))
        if has_large or (replays_all and call.written is not None and is_followed(self.ledger, call.written, &view)):
            call.detail = max(self.policy.detail_for(call, &view), NOTHING if declared.route is None else CHEAP_OP)
        elif replays_all:
            return self.call_on_small(call)
        if call.detail != NOTHING:
            hooks = may_save_large(declared, args)
            # Asking takes time, and a call with no hooks needs no answer: only a later one could drop its result.
            if hooks or declared.route is not None or self.was_bypassed:
                self.was_bypassed = why_intercepted() is not None
            if not self.was_bypassed:
                call.has_kernels = has_large and self.has_kernels(device_of(&view))  # a small part gets no mask
                if call.has_gradients and (call.has_kernels or replays_all):
                    self.copy_first(call)
                    return self.record(call, hooks or (declared.route is not None and not call.has_kernels))
                # Without gradients a weight may be dequantised, but a teacher's products are not worth their replay.
                if replays_all and declared.products is None and not is_inference_mode():
                    return self.record(call, False)
            self.policy.note_bypass(call.has_gradients and _torch.top_saved_hooks(False) is not None)
        before_writes(self.ledger, call.written)
        call.result = PyObject_Call(call.func, args, kwargs)
        self.policy.note_results(call)
        return call.result

    cdef call_on_small(self, Call call):
        """Its result may be large all the same, as that of a factory or of LoRA's second factor is."""
        cdef View view
        before_writes(self.ledger, call.written)
        take_random_state(call)
        call.result = PyObject_Call(call.func, call.args, call.kwargs)
        if not (find_large(call.result, &view) if type(call.result) is tuple else read_any_large(call.result, &view)):
            if call.declared.saves and read_view(call.result, &view) and are_worth_following(count_of(&view), &view):
                self.policy.note_small(nbytes_of(&view) if ask(requires_grad, call.result) else 0, 0)
            return call.result
        cdef bint is_hardly_larger = call.declared.moves and 2 * bytes_in(call.args) > nbytes_of(&view)
        if is_hardly_larger:  # than the copies that its replay would read
            self.policy.note_small(0, nbytes_of(&view))
        if is_hardly_larger or call.written is not None or why_intercepted() is not None or is_inference_mode():
            self.policy.note_results(call)
            return call.result
        call.detail, call.slots, call.is_on_small = self.policy.detail_for(call, &view), [], True
        call.has_kernels = self.has_kernels(device_of(&view))
        call.random_state = call.random_state and call.random_state.settle()
        self.policy.begin_call(call)
        describe(self.policy, call, self.replayer)
        self.policy.end_call(call)
        return call.result

    cdef inline bint has_kernels(self, int device) except -1:
        if device != self.device and gate.has_kernels(device):
            self.device = device
        return device == self.device

    cdef note_overwritten(self, Call call):
        cdef View view
        cdef Value value
        written = call.written
        cdef bint is_whole = read_large(written, &view) and fills_its_storage(written, &view)
        if is_whole and (is_real(&view) or call.detail == ANY_OP):
            value = call.overwritten = self.policy.value_of(written, &view)
            if call.declared.repeats and "out" not in call.kwargs:
                return
        elif call.detail == ANY_OP and is_followed(self.ledger, written, &view):
            value = self.policy.value_of(written, &view)
        else:
            return
        if call.detail == ANY_OP and value is not None and value.is_ours:
            call.rewritten = {storage_address(written): (value, written, written.requires_grad)}

    cdef record(self, Call call, bint hooks):
        call.slots = []
        if self.ledger.orphans:
            adopt_orphans(self.ledger.orphans)
        self.policy.begin_call(call)
        if call.written is not None:
            self.note_overwritten(call)
            before_writes(self.ledger, call.written)
        if hooks:
            push_saved_hooks(call, unpack)
        self.current = call
        try:
            # A mask would not follow the unseen writes that torch's saved tensor does.
            if call.declared.route is not None and may_route(call) and not has_escaped(self.ledger, call.args[0]):
                call.result = call.consult(call.declared.route)
                call.routed = call.result is not None
            if call.result is None:
                if call.detail == ANY_OP:
                    take_random_state(call)
                call.result = PyObject_Call(call.func, call.args, call.kwargs)
                call.random_state = call.random_state and call.random_state.settle()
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
        call.detail, call.has_kernels = reader.detail, reader.has_kernels
        self.ledger.note_births(self.record(call, False), args, NO_KEYWORDS)
        return call.result


cdef inline Call new_call(CompiledDeclaration declared, func, tuple args, dict kwargs):
    cdef Call call = Call.__new__(Call)
    call.declared, call.func, call.args, call.kwargs = declared, func, args, kwargs
    call.has_gradients = is_grad_enabled()
    for name in kwargs:
        if declared.keywords is not None and name not in declared.keywords:
            call.declared = declared.otherwise
    return call


cdef inline bint may_route(Call call) except -1:
    return call.has_kernels and call.has_gradients and not (call.kwargs and call.kwargs.get("out") is not None)


cdef inline take_random_state(Call call):
    if call.declared.draws is not False and call.consult(call.declared.draws):
        call.refused = not random_state.can_be_restored()
        if not call.refused:
            call.random_state = random_state.RandomState(arguments.devices_of(call.args, call.kwargs))
            call.random_state.add_generators(call.kwargs.values())


cdef bint is_followed(Ledger ledger, tensor, View* view) except -1:
    """Also for a small part of a large tensor."""
    return read_plain(tensor, view) and (value := ledger.find(tensor)) is not None and (<Value>value).is_ours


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
