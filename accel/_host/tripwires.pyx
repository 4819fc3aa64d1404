"""Tells when code that accel cannot see takes a writable pointer to a storage: TorchScript, an extension, DLPack.

A *wire* on the storage trips then, and its listeners can still get the old values. It costs no pass over the data.
Readers may ask for such a pointer too, so a trip means only that a write may follow.

The recorder brackets each call that it knows with `enter` and `leave`. A pointer that such a call takes just lifts
the wire, until the call is over.

With torch's storage hook, a wire trips at once. An older torch has none, and there a wire is a copy-on-write clone,
which costs more, and is found broken only later: when its tensor is next used, or else by `poll`. So in torch 2.10
to 2.12, a dropped tensor that is written to after forward, and then freed, gives the gradient of the forward that ran.

A storage has one hook. So torch's private `_lazy_clone` raises on a tensor that a pending backward is still watching.
"""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uintptr_t
from posix.unistd cimport usleep

from accel._host.storages cimport has_hooks, hook_of, set_hook, storage_of
from accel._host.dlpack cimport Exchange, View, ask, exchange_of

import torch

from accel import _torch

cdef extern from "Python.h" nogil:
    void* PyGILState_GetThisThreadState()
    int Py_IsInitialized()
    unsigned long PyThread_start_new_thread(void (*run)(void*) noexcept nogil, void* argument)

cdef extern from *:
    """static __thread void* in_known_call;"""
    void* in_known_call  # the Tripwires that this thread has entered, if any

cdef enum:
    PATIENCE = 25_000  # waits of 200 µs

cdef object Tensor = torch.Tensor, detach = Tensor.detach, untyped_storage = Tensor.untyped_storage
cdef object storage_address = _torch.storage_address, has_storage = _torch.has_storage
cdef object current_backward = _torch.current_backward
cdef dict all_wires = {}  # by the address of the storage
cdef bint by_hooks = has_hooks()


def use_hooks(bint wanted):
    """For tests of the other way. Returns whether hooks are used now."""
    global by_hooks
    for wire in list(all_wires.values()):
        (<Wire>wire).cut()
    by_hooks = wanted and has_hooks()
    return by_hooks


cdef Wire wire_at(address):
    return all_wires.get(address)


cdef long birth_of(tensor) except -1:
    """A number for its storage, which is the same in each pass that makes the same calls; 0 if that is not new."""
    if has_hooks() and storage_of(tensor) != NULL:
        address = <uintptr_t>storage_of(tensor)
    else:
        address = <uintptr_t>(storage_address(tensor) if has_storage(tensor) else 0)
    cdef Wire wire = all_wires.get(address)
    return 0 if wire is None or wire.owner.listener is None else wire.birth


cdef inline weakly(tensor):
    """For a lifted wire, whose tensor a plan may drop before the call is over."""
    return None if tensor is None or by_hooks else PyWeakref_NewRef(tensor, None)


cdef bint is_in_known_call() noexcept:
    return in_known_call != NULL


def trip_at(address):
    """Call before one of accel's kernels writes to a storage, outside any recording."""
    cdef Wire wire = all_wires.get(address)
    if wire is not None:
        wire.trip()


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Wire:
    def __call__(self, reference):
        """The storage has died."""
        self.storage = None
        self.cut()
        if self.tells_of_death and self.owner.on_death is not None:
            self.owner.on_death(self.address)

    cdef reference(self):
        """A weak one to the storage, or None. While it is held, the owner hears of the storage's death."""
        self.tells_of_death = True
        return self.storage

    cdef tensor(self):
        storage = self.storage()
        with _torch.outside_all_modes():
            return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    cdef arm(self, tensor):
        if self.is_cut or self.is_armed or self.borrowers is not None:
            return
        if by_hooks:
            if hook_of(self.pointer) != NULL:  # it is copy-on-write, for someone else
                return self.cut()
            set_hook(self.pointer, on_pointer)
        else:
            clone = None if tensor is None else _torch.unseen_lazy_clone(tensor)
            clone = _torch.unseen_lazy_clone(self.tensor()) if clone is None else clone
            # While the clone lives, a trip moves the storage, away from any pointer that was taken earlier.
            self.clone = clone if self.is_since_birth else None
        self.is_armed = True

    cdef disarm(self):
        self.clone = None
        if self.is_armed and self.storage is not None:
            if not by_hooks:
                self.storage().data_ptr()
            elif hook_of(self.pointer) == on_pointer:
                set_hook(self.pointer, NULL)
        self.is_armed = False

    cdef bint lend(self, borrower) except -1:
        """Until `take_back`, a pointer trips nothing, but calls `borrower()` first. Returns whether that is so.

        A wire that cannot tell in time calls it at once. One that an earlier pass relies on is not lent.
        """
        if self.is_broken():
            self.trip()
        if self.is_cut or self.kept_for:
            return False
        self.borrowers = [*(self.borrowers or ()), borrower]
        if not (by_hooks and self.is_armed):
            self.disarm()
            self.tell_borrowers()
        return True

    cdef tell_borrowers(self):
        try:
            with _torch.outside_all_modes():
                while self.borrowers:
                    self.borrowers.pop()()
        except BaseException as error:  # no exception may pass through torch's hook
            self.owner.failure = error.with_traceback(None)
        self.disarm()

    cdef take_back(self):
        self.borrowers = None
        self.arm(None)

    cdef bint is_broken(self, tensor=None) except -1:
        """Whether a pointer has been taken, and nobody has been told yet. `tensor` lies in the storage."""
        if not self.is_armed:
            return False
        if by_hooks:
            return hook_of(self.pointer) != on_pointer
        return not _torch.is_copy_on_write(self.tensor() if tensor is None else tensor)

    cdef lift(self, tensor=None):
        """Call before the storage goes to a reader. It is armed again after the known call, or after backward."""
        cdef Tripwires owner = self.owner
        cdef long backward
        if self.is_broken(tensor):
            self.trip()
        if self.failure is not None:
            raise self.failure
        if not self.is_armed:
            return
        if in_known_call != NULL:
            (<Tripwires>in_known_call).lifted.append((self, weakly(tensor)))
        elif (backward := current_backward()) >= 0:
            owner.lifted.append((self, None))
            if owner.queued_backward != backward:
                owner.queued_backward = backward
                _torch.after_backward(owner.arm_lifted)
        else:
            return
        self.disarm()

    cdef trip(self):
        """Tells all who listen, and cuts the wire. It may run inside any of torch's ops."""
        cdef Tripwires owner = self.owner
        if self.is_cut:
            return
        storage = self.storage()
        cdef OldValues old = OldValues.__new__(OldValues)
        old.storage, old.clone, old.was_armed = storage, self.clone, self.is_armed
        if not by_hooks and self.is_broken():
            old.storage = None
        self.is_cut = True
        try:
            with _torch.outside_all_modes():
                for other in [reference() for reference in self.kept_for or ()]:
                    if other is not None:
                        owner.tell(other, storage, old)
                if owner.listener is not None:
                    owner.listener(storage, old)
        except BaseException as error:  # no exception may pass through torch's hook
            self.failure = owner.failure = error.with_traceback(None)
        old.clone = None
        self.cut()

    cdef cut(self):
        self.is_cut = True
        if all_wires.get(self.address) is self:
            del all_wires[self.address]
        self.disarm()
        self.storage = self.kept_for = None
        self.set_may_vanish(False)

    cdef abandon(self):
        """Its owner no longer needs it."""
        if self.kept_for or self.is_broken():
            self.trip()
        self.cut()

    cdef keep_for(self, other):
        """Keeps the wire when its owner closes, to tell `other`."""
        if not self.is_cut:
            self.kept_for = self.kept_for or []
            self.kept_for.append(PyWeakref_NewRef(other, None))

    cdef set_may_vanish(self, bint may_vanish):
        """For a storage that may be written to and freed between two calls, where a late trip would be lost."""
        if by_hooks:
            return
        if not may_vanish:
            self.owner.held.pop(self, None)
        elif not self.is_cut and self.owner.listener is not None:
            self.owner.held[self] = self.storage()

    cdef let_vanish_if_unused(self):
        """At once, for a plan that makes room in the middle of a call. One that is broken waits for `poll`."""
        if not by_hooks and self in self.owner.held and not _torch.users_of(self.storage()) and not self.is_broken():
            self.set_may_vanish(False)


@cython.final
cdef class OldValues:
    """Calling it gives a private storage with the values from before the trip, or None if those are lost."""

    cdef object storage  # if it may still have them
    cdef object clone, copy
    cdef bint was_armed

    def __call__(self):
        if self.copy is None and self.storage is None:
            self.copy = None if self.clone is None else ask(untyped_storage, self.clone)
        elif self.copy is None and self.is_intact():
            copy = _torch.copy_on_any_stream(self.storage)
            self.copy = copy if self.is_intact() else None
        return self.copy

    cdef bint is_intact(self) except -1:
        """torch clears the hook as soon as any thread has passed it."""
        return not (by_hooks and self.was_armed) or hook_of(<void*><uintptr_t>self.storage._cdata) == on_pointer


@cython.final
cdef class Tripwires:
    """The wires of one recording.

    A trip calls `listener(storage, old)` until it closes, and `tell(other, storage, old)` for those it was kept for.
    Until then, too, a storage that dies calls `on_death(address)`, if its wire has lent its `reference`.
    """

    def __init__(self, listener, tell, on_death):
        self.listener, self.tell, self.on_death = listener, tell, on_death
        self.wires, self.lifted, self.held = [], [], {}
        self.most_wires, self.queued_backward = 1024, -1

    cdef void* enter(self, args, kwargs=None) except? NULL:
        """Call before a call that is known, or else `distrust`. Pass the result to `leave`."""
        global in_known_call
        cdef void* outer = in_known_call
        in_known_call = <void*>self
        try:
            if not by_hooks:
                self.poll()
                self.lift_all((args, kwargs))
            if self.failure is not None:
                failure, self.failure = self.failure, None
                raise failure
        except BaseException:
            self.leave(outer)
            raise
        return outer

    cdef void* distrust(self) noexcept:
        global in_known_call
        cdef void* outer = in_known_call
        in_known_call = NULL
        return outer

    cdef leave(self, void* outer):
        global in_known_call
        in_known_call = outer
        cdef list lifted = self.lifted
        while lifted:
            wire, tensor = <tuple>lifted.pop()
            (<Wire>wire).arm(None if tensor is None else tensor())

    def arm_lifted(self):
        """A graph may be run again. One that has been freed needs no wires."""
        cdef Wire wire
        while self.lifted:
            wire = self.lifted.pop()[0]
            if wire.owner.listener is not None or any([other() is not None for other in wire.kept_for or ()]):
                wire.arm(None)
            else:
                wire.cut()

    cdef Wire cover(self, tensor, address, bint is_new):
        """The wire on a tensor's storage, if it can have one. `is_new` says that the current call has allocated it."""
        cdef Wire wire = all_wires.get(address)
        if wire is None:
            if not (by_hooks or is_new or (tensor.requires_grad and _torch.owns_its_memory(tensor))):
                return None
            wire = all_wires[address] = Wire.__new__(Wire)
            wire.address, wire.pointer = address, <void*><uintptr_t>address
            wire.storage = PyWeakref_NewRef(ask(untyped_storage, tensor), wire)
            self.adopt(wire)
            if by_hooks:
                wire.arm(tensor)
            else:  # a clone costs more, and the call may yet lift it
                self.lifted.append((wire, weakly(tensor)))
        elif wire.owner is not self:
            if wire.owner.listener is not None:  # another thread's
                return None
            self.adopt(wire)
        if is_new:
            self.births += 1
            wire.is_since_birth, wire.birth = True, self.births
        return wire

    cdef adopt(self, Wire wire):
        wire.owner, wire.birth = self, 0
        self.wires.append(wire)
        if len(self.wires) > self.most_wires:
            self.wires = [each for each in self.wires if not (<Wire>each).is_cut]
            self.most_wires = 1024 + 2 * len(self.wires)

    cdef lift_all(self, arguments):
        cdef Wire wire
        for argument in arguments:
            if isinstance(argument, (tuple, list, dict)):
                self.lift_all(argument.values() if isinstance(argument, dict) else argument)
            elif type(argument) is Tensor and has_storage(argument):
                if (wire := all_wires.get(storage_address(argument))) is not None:
                    wire.lift(argument)

    cdef poll(self):
        """Lets go of each held storage that nobody else has."""
        cdef Wire wire
        for wire, storage in list(self.held.items()):
            if not _torch.users_of(storage):
                if wire.is_broken():
                    wire.trip()
                wire.set_may_vanish(False)

    cdef trip_broken(self):
        """Without hooks, a write may not have been noticed yet."""
        cdef Wire wire
        for wire in self.wires:
            if wire.is_broken():
                wire.trip()

    cdef close(self):
        """Cuts the wires that are kept for nobody."""
        cdef Wire wire
        for wire in self.wires:
            if not wire.kept_for:
                wire.cut()
        self.listener = self.on_death = None
        self.wires, self.held = [], {}


cdef void on_pointer(void* storage) noexcept nogil:
    """The hook."""
    cdef int wait
    if not Py_IsInitialized():
        return
    if PyGILState_GetThisThreadState() != NULL:
        notice(storage)
        return
    # The caller of a C++ worker may hold the GIL until the worker is done. So another thread waits for the GIL, and
    # this one for that thread, or for its caller to come by here too. If it gives up, the old values count as lost.
    PyThread_start_new_thread(notice, storage)
    for wait in range(PATIENCE):
        if hook_of(storage) != on_pointer:
            return
        usleep(200)


cdef void notice(void* storage) noexcept with gil:
    cdef Wire wire = all_wires.get(<uintptr_t>storage)
    if wire is None or not wire.is_armed:
        return
    if wire.borrowers is not None:
        wire.tell_borrowers()
    elif in_known_call == NULL:
        wire.trip()
    else:
        wire.is_armed = False
        (<Tripwires>in_known_call).lifted.append((wire, None))


cdef Exchange torchs = exchange_of(Tensor)[0], quiet = torchs
quiet.view = view_quietly


cdef Exchange* quiet_exchange() except NULL:
    """torch's DLPack views ask for a writable pointer. Through this one they trip no wire."""
    return &quiet


cdef int view_quietly(void* tensor, View* view) except -1:
    if not by_hooks:
        return view_beside_clone(<object>tensor, view) if all_wires else torchs.view(tensor, view)
    cdef void* storage = storage_of(<object>tensor)
    if storage == NULL or hook_of(storage) != on_pointer:
        return torchs.view(tensor, view)
    set_hook(storage, NULL)
    try:
        return torchs.view(tensor, view)
    finally:
        set_hook(storage, on_pointer)


cdef int view_beside_clone(tensor, View* view) except -1:
    cdef Wire wire = all_wires.get(storage_address(tensor)) if has_storage(tensor) else None
    if wire is None or not wire.is_armed or wire.is_broken(tensor):
        return torchs.view(<void*>tensor, view)
    wire.disarm()
    try:
        return torchs.view(<void*>tensor, view)
    finally:
        if in_known_call == NULL:
            wire.arm(tensor)
        else:
            (<Tripwires>in_known_call).lifted.append((wire, weakly(tensor)))
