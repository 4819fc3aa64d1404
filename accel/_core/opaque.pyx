"""Watches a call of unknown code, such as a custom Function, to learn whether it can be made again, and from what.

- Its kernels take pointers to all that they read, so a tripwire tells only that they may write. Hashes tell whether
  they have (invariant 8): one when the call first takes a pointer to an argument, and one afterwards. An activation
  that it wrote to is one of its results, and a buffer rules a replay out.
- The calls to torch inside it show what else it reads, writes to, and draws from. The tensors that it finds by itself
  are hashed like weights.
- `effects.py` tells whether it calls a module or talks to other ranks. That rules a replay out, as does a `backward()`.
- The attributes of an object among its arguments are copied, and put back for the length of a replay.
- The states of torch's generators, those that it passes by name too, and of Python's and numpy's global ones show what
  it draws from. A step that repeats the last one looks at the latter two only for calls that have drawn from them.
- To tell whether a replay is right, 251 elements and 251 sums are kept of each large result, and of what torch's ops
  computed for it to save. The replay's must agree to half of the digits.

Its cost is guessed from its bytes and the matrices that it reads. Its backward is left room for temporaries of one and
a half times its arguments and results, or for a compiled block three quarters of what it saves.
"""

cimport cython
from cpython.object cimport PyObject_Call
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t

from .._host.dlpack cimport View, ask
from .._host.tensors cimport (
    TensorMeta, copy_of_storage, detach, fills_its_storage, has_storage, is_inference, is_ordinary, is_weight, meta_of,
    read_large, read_plain, shares_storage, storage_address, storage_nbytes, tensors_in, untyped_storage, version_of,
)
from .._host.tripwires cimport Wire, wire_at
from .calls cimport BACKWARD, OPAQUE, UNKNOWN, WRITES, Findings
from .describe cimport describe
from .graph cimport ESCAPED, KEPT, Slot, Value, deref

import sys

import torch

from .. import _torch
from .._runtime import fingerprints
from .._runtime.random_state import RandomState
from . import arguments, effects, repeat
from .nodes import unpack

cdef object Tensor = torch.Tensor, HOST = torch.device("cpu"), references_to = _torch.references_to
cdef object has_attributes = _torch.has_attributes
cdef set draw_beyond_torch = set()  # the names of such calls
cdef str WROTE = (
    "{} wrote to an argument through a raw pointer, which it had not done at first. With a budget, accel must know: "
    "mark the tensor with ctx.mark_dirty, or list it in mutates_args."
)


@cython.no_gc
cdef class Guard:
    """A tensor as it was before the call could write to it."""

    cdef object tensor  # weakly, unless it was given: unseen code may have allocated it inside the call
    cdef bint is_given, needs_gradient
    cdef object address, fingerprint, backup
    cdef TensorMeta meta
    cdef int64_t version, nbytes, users, references
    cdef bint was_resizable
    cdef Value value

    def __call__(self):
        """Code may write to it from now on. With a tripwire, that is only once it has taken a pointer."""
        tensor = self.tensor if self.is_given else self.tensor()
        self.fingerprint = fingerprints.take(tensor)
        self.backup = copy_of_storage(tensor) if self.is_given and needs_old_values(self.value) else None

    cdef bint has_moved(self, tensor) except -1:
        is_there = storage_address(tensor) == <size_t>self.address and storage_nbytes(tensor) == self.nbytes
        return not (is_there and self.meta.describes(tensor))

    cdef bint was_written(self, tensor, CompiledDeclaration declared, kind) except -1:
        """Only the first call of a kind waits for a GPU. Later ones go by that, and fail there if they differ."""
        if not ask(is_inference, tensor) and version_of(tensor) != self.version:
            return True
        if self.fingerprint is None:
            return False
        differs = fingerprints.take(tensor) != self.fingerprint
        if type(differs) is bool:
            return differs
        if kind not in declared.writes_on_device:
            declared.writes_on_device[kind] = bool(differs)
        elif not declared.writes_on_device[kind]:
            _torch.assert_on_device(differs.logical_not(), WROTE.format(declared.name))
        return declared.writes_on_device[kind]


cdef class OpaqueCall:
    """While `make` runs, the recorder must `pass_on` each call that it sees."""

    def __init__(self, Policy policy, Call call, function):
        cdef Findings findings = Findings.__new__(Findings)
        self.policy, self.call, call.findings, call.slots = policy, call, findings, []
        self.guards, self.borrowed, self.known, self.born, self.written = [], [], set(), set(), set()
        findings.function, findings.had_subclasses = function, _torch.subclasses_are_on()
        findings.device_modes, findings.fingerprints = _torch.device_modes(), {}
        findings.found, findings.held, findings.private, findings.computed = [], [], set(), set()
        findings.padded, self.allocations = set(), []
        self.caller, self.is_compiled = sys._getframe(), function is not None and _torch.is_compiled_graph(function)

    cdef make(self, mode, replayer):
        """`mode` is the one that is handling the call, or None for a Function."""
        cdef Call call = self.call
        cdef Wire wire
        cdef tuple args = call.args
        cdef dict kwargs = call.kwargs
        cdef void* outer = self.policy.ledger.wires.enter(args, kwargs)
        try:
            with _torch.outside_torch_function():
                call.detail = self.policy.detail_for(call, NULL)
                call.args, call.kwargs = arguments.snapshot(args), arguments.snapshot(kwargs)
                self.policy.begin_call(call)
                self.begin()
            call.result = self.run(mode, args, kwargs)
            with _torch.outside_torch_function():
                self.end()
                describe(self.policy, call, replayer)
                self.policy.end_call(call)
            return call.result
        finally:
            for wire in self.borrowed:
                wire.take_back()
            self.caller = self.guards = None
            call.clear()
            self.policy.ledger.wires.leave(outer)

    cdef run(self, mode, tuple args, dict kwargs):
        cdef void* outer = self.policy.ledger.wires.distrust()
        self.policy.ledger.wires.leave(NULL)  # arms what has been lifted so far
        modules = effects.ModuleWatch()
        if mode is not None:
            _torch.push_saved_hooks(self.call, unpack)
        try:
            if not self.is_compiled:
                modules.start()
            if mode is None:
                return PyObject_Call(self.call.func, args, kwargs)
            return _torch.call_under(mode, self.call.func, args, kwargs)
        finally:
            modules.stop()
            self.call.refused |= modules.has_seen_one
            if mode is not None:
                _torch.pop_saved_hooks()
            self.policy.ledger.wires.leave(outer)

    cdef begin(self):
        cdef Call call = self.call
        cdef Guard guard
        cdef list given = tensors_in((call.args, call.kwargs))
        for tensor in given:
            for part in (tensor,) if is_ordinary(tensor) else arguments.parts_of(tensor):
                self.guard(part, True)
                if part is not tensor:
                    call.findings.found.append(part)
        for guard in self.guards:
            guard.users = _torch.users_of(ask(untyped_storage, guard.tensor))
            guard.references = references_to(guard.tensor)
            # Without gradients a weight may be dequantised, but a teacher's layers are not worth their replay.
            call.refused |= not call.has_gradients and guard.value is not None and guard.value.is_ours
        call.findings.attributes = arguments.attributes_of((*call.args, *call.kwargs.values()))
        # Reading Python's and numpy's state takes long. If a call only begins to draw there, its replay raises.
        beyond_torch = not self.policy.repeats_a_step() or call.declared.name in draw_beyond_torch
        self.random_state = RandomState({HOST, *[tensor.device for tensor in given]}, beyond_torch)
        self.random_state.add_generators((*call.args, *call.kwargs.values()))
        self.traffic, self.newest_node = effects.traffic(), _torch.newest_node()

    cdef guard(self, tensor, bint is_given):
        cdef View view
        cdef Guard guard = Guard.__new__(Guard)
        cdef Wire wire
        if not read_plain(tensor, &view):
            self.known.add(storage_address(tensor))
            self.call.refused |= bool(tensor.numel())
            return
        guard.address = storage_address(tensor)
        self.known.add(guard.address)
        if is_given and read_large(tensor, &view) and not is_weight(tensor):
            self.policy.value_of(tensor, &view)
        guard.value = self.policy.ledger.find(tensor)
        if guard.value is not None and guard.value.state == ESCAPED and guard.value.is_ours:
            self.call.refused = True  # and another stream may be writing to it
            return
        storage = ask(untyped_storage, tensor)
        guard.tensor, guard.is_given = tensor if is_given else PyWeakref_NewRef(tensor, None), is_given
        guard.meta, guard.nbytes, guard.was_resizable = meta_of(tensor, &view), storage.nbytes(), storage.resizable()
        guard.version = 0 if ask(is_inference, tensor) else version_of(tensor)
        guard.needs_gradient = tensor.requires_grad
        self.guards.append(guard)
        if is_given and (wire := wire_at(guard.address)) is not None and wire.lend(guard):
            self.borrowed.append(wire)
        else:
            guard()
            self.call.findings.fingerprints[id(tensor)] = guard.fingerprint

    cdef pass_on(self, CompiledDeclaration declared, func, tuple args, dict kwargs):
        """Makes a call inside it."""
        if self.is_compiled:  # a graph is given all that it touches, and is a module only in name
            return PyObject_Call(func, args, kwargs)
        cdef list given = tensors_in((args, kwargs)), written = tensors_in(kwargs.get("out"))
        cdef void* outer
        cdef View view
        if declared.effect == WRITES or kwargs.get("inplace"):
            written += tensors_in(args[:1])
        self.note_effects(declared, func, args, kwargs)
        if written or not all([is_ordinary(tensor) and storage_address(tensor) in self.known for tensor in given]):
            outer = self.policy.ledger.wires.enter(())
            try:
                with _torch.outside_torch_function():
                    for tensor in given:
                        self.note_use(tensor, any([each is tensor for each in written]))
            finally:
                self.policy.ledger.wires.leave(outer)
        result = PyObject_Call(func, args, kwargs)
        for tensor in written:
            self.note_filling(declared, tensor, tensor is kwargs.get("out"))
        for tensor in tensors_in(result):
            if is_ordinary(tensor) and not any([has_storage(each) and shares_storage(tensor, each) for each in given]):
                self.known.add(address := <object>storage_address(tensor))
                self.born.add(address)
                self.call.findings.computed.discard(address)  # an earlier storage may have had it
                self.call.findings.padded.discard(address)
                if declared.effect <= WRITES and not declared.leaves_empty:
                    self.call.findings.computed.add(address)
                if read_large(tensor, &view):
                    storage = ask(untyped_storage, tensor)
                    self.allocations.append((PyWeakref_NewRef(storage, None), storage.nbytes()))
                    self.most_allocated = max(self.most_allocated, self.allocated())
        return result

    cdef int64_t allocated(self) except -1:
        self.allocations = [each for each in self.allocations if each[0]() is not None]
        return sum([each[1] for each in self.allocations])

    cdef note_effects(self, CompiledDeclaration declared, func, tuple args, dict kwargs):
        self.call.refused |= effects.is_in_a_module(self.caller)
        self.call.refused |= declared.effect == BACKWARD and func is not torch.autograd.grad  # it adds to `.grad`
        if declared.effect == UNKNOWN and getattr(func, "__name__", None) == "__set__" and has_storage(args[0]):
            self.call.refused |= storage_address(args[0]) not in self.born
        self.has_drawn |= declared.draws is not False
        if kwargs or declared.effect >= OPAQUE:
            self.random_state.add_generators((*args, *kwargs.values()))

    cdef note_filling(self, CompiledDeclaration declared, tensor, bint is_out):
        cdef View view
        cdef Findings findings = self.call.findings
        if not read_plain(tensor, &view) or storage_address(tensor) not in self.born:
            return
        cdef object address = storage_address(tensor)
        cdef bint reads_nothing = is_out or declared.draws is True or declared.name in ("copy_", "fill_", "zero_")
        if reads_nothing and fills_its_storage(tensor, &view):
            findings.computed.add(address)
            findings.padded.discard(address)
        elif address not in findings.computed:
            findings.padded.add(address)

    cdef note_use(self, tensor, bint is_written):
        for part in (tensor,) if is_ordinary(tensor) else arguments.parts_of(tensor):
            address = <object>storage_address(part)
            if address not in self.known:
                self.guard(_torch.base_of(part), False)
            if is_written and address not in self.born:
                self.written.add(address)
                # An activation has a tripwire, and `part` may be its `.data`, with another version counter.
                if (value := self.policy.ledger.find(part)) is None or not (<Value>value).is_ours:
                    self.policy.ledger.before_write(part, False)

    cdef end(self):
        cdef Call call = self.call
        cdef bint has_talked = effects.traffic() != self.traffic
        call.random_state = self.random_state.settle(self.has_drawn)
        if call.random_state is not None and call.random_state.is_beyond_torch():
            draw_beyond_torch.add(call.declared.name)
        call.refused |= has_talked
        call.findings.temporaries = self.most_allocated - self.allocated()
        self.collect_saved()
        self.settle_storages(has_talked)

    cdef collect_saved(self):
        """Hooks round a Function would hand it its weights without their attributes, so each tensor gets its own."""
        cdef Call call = self.call
        cdef list held = call.findings.held, nodes = repeat.function_nodes(tensors_in(call.result), self.newest_node)
        for node in nodes if call.findings.function is not None else ():
            for saved in _torch.saved_by_function(node):
                tensor = saved.data
                if type(tensor) is Tensor and is_ordinary(tensor) and not (is_weight(tensor) or has_attributes(tensor)):
                    saved.register_hooks(call, unpack)
                else:
                    held.append(call(as_ordinary(tensor)))
        for node in nodes:
            held += [call(as_ordinary(tensor)) for tensor in tensors_in(vars(node)) if not tensor.is_inference()]
            if any([not is_weight((<Slot>slot).tensor) for slot in held]):
                node.metadata["accel"] = held

    cdef settle_storages(self, bint has_talked):
        """Tells the ledger of the writes, and finds the storages that nobody else can reach."""
        cdef Call call = self.call
        cdef Guard guard
        cdef dict holders = holders_among(call)
        cdef list escaping = []
        switches = tuple([each for each in call.args if type(each) is bool or each is None])
        for place, guard in enumerate(self.guards):
            tensor = guard.tensor if guard.is_given else guard.tensor()
            if tensor is None or (has_talked and (is_weight(tensor) or not guard.is_given)):
                continue
            if guard.has_moved(tensor):
                escaping.append(tensor)
            elif has_talked:
                if guard.fingerprint is None:
                    guard()
                note_write(self.policy, call, guard, tensor)
                escaping.append(tensor)
            elif guard.address in self.written or guard.was_written(tensor, call.declared, (switches, place)):
                note_write(self.policy, call, guard, tensor)
            elif not guard.is_given:
                if guard.address not in holders:  # else unseen code is likely to have allocated it
                    call.findings.found.append(tensor)
            elif is_retained(guard, len(holders.get(guard.address, ()))):
                escaping.append(tensor)
        call.refused |= bool(escaping)
        for tensor in tensors_in((call.result, [(<Slot>slot).tensor for slot in call.slots])):
            if not is_ordinary(tensor) or is_weight(tensor):
                continue
            address = <object>storage_address(tensor)
            if has_talked:  # it may still be on its way
                escaping.append(tensor)
            elif is_private(holders[address]):
                call.findings.private.add(address)
        call.findings.private -= {guard.address for guard in self.guards if guard.is_given}
        for tensor in escaping:
            if not is_weight(tensor):
                self.policy.ledger.before_write(tensor, True)


cdef note_write(Policy policy, Call call, Guard guard, tensor):
    """The call is replayed on a copy of an activation. One that writes to a buffer is never replayed."""
    if guard.value is None or not (guard.value.is_ours and guard.is_given):
        call.refused = True
    elif call.rewritten is None:
        call.rewritten = {guard.address: (guard.value, tensor, guard.needs_gradient)}
    else:
        call.rewritten.setdefault(guard.address, (guard.value, tensor, guard.needs_gradient))
    policy.ledger.after_write(tensor, None if guard.backup is None else ask(untyped_storage, guard.backup))


cdef bint needs_old_values(Value value) except -1:
    cdef Slot slot
    if value is None:
        return False
    return (value.state == KEPT and value.readers) or any(
        [slot.is_substitute or slot.on_escape is not None for slot in value.linked_slots()]
    )


cdef bint is_retained(Guard guard, int holders) except -1:
    """Whether the call has left a way to an activation's memory behind, such as a numpy array."""
    if guard.value is None or not guard.value.is_ours:
        return False
    storage = ask(untyped_storage, guard.tensor)
    if storage.resizable() != guard.was_resizable or _torch.users_of(storage) > guard.users + holders:
        return True
    return references_to(guard.tensor) > guard.references + holders


cdef bint is_private(dict holders) except -1:
    """Whether these are all the tensors in their storage, and no DLPack capsule or other C++ refers to them."""
    cdef list tensors = list(holders.values())
    cdef int views = sum([_torch.base_of(tensor) is not tensor for tensor in tensors])
    if _torch.users_of(ask(untyped_storage, tensors[0])) > len(tensors):
        return False
    return sum([references_to(tensor) for tensor in tensors]) <= views


cdef dict holders_among(Call call):
    """By storage: the tensors in it that the call returns, or that its node has, and their bases, by id."""
    cdef dict holders = {}
    for tensor in tensors_in((call.result, [(<Slot>slot).tensor for slot in call.slots])):
        if is_ordinary(tensor):
            found = holders.setdefault(storage_address(tensor), {})
            found |= {id(each): each for each in (tensor, _torch.base_of(tensor))}
    return holders


cdef as_ordinary(tensor):
    """For the accounts. It has no history, which could lead back to the node that holds it."""
    if is_weight(tensor) or not arguments.has_own_memory(tensor):
        return tensor
    return ask(detach, tensor if is_ordinary(tensor) else tensor.as_subclass(Tensor))
