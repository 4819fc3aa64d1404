"""Sees each call of a converted forward pass, makes it, and records what it saved and how it could be made again."""

from cpython.object cimport PyObject_Call
from libc.stdint cimport int64_t

from dlpack cimport Exchange, View, count_of, exchange_of, is_dense, is_real, plain_types_of, read_plain

from functools import partial

import torch

from accel import _torch
from accel._host.graph import MaskTie, Op, Slot, adopt_orphans, unpack
from accel._host.operands import Freezer, is_weight
from accel._host.places import Place
from accel._host.views import first_large

cdef Exchange* api = exchange_of(torch.Tensor)
cdef tuple plain_types = plain_types_of(torch)
cdef object Tensor = torch.Tensor
cdef tuple ONLY_TENSORS = (Tensor,)
cdef dict NO_KEYWORDS = {}

# Smaller tensors are left to torch: following one costs some 10 µs, and would save 16 KiB.
FEWEST_ELEMENTS = 4096
cdef int64_t fewest = FEWEST_ELEMENTS
# No rebuild takes more calls than this, so longer histories are not recorded.
MOST_STEPS = 16


cpdef enum Effect:  # what a callable may do to its arguments
    QUERY  # changes nothing, and makes nothing that could be saved
    VIEW  # returns views, or something that is not worth following
    READS
    WRITES  # to its first argument, with a new version
    BACKWARD  # runs autograd, whose hooks go unseen
    UNKNOWN  # may write to any argument, now or later, unseen


def why_aside():
    """Why calls go to torch untouched just now, if they do."""
    if not torch.is_grad_enabled():
        return "gradients are off"
    if _torch.saving_is_customised():
        return "saved-tensor hooks are active, as in checkpointing or save_on_cpu"
    return "a tracer or a torch.func transform is active" if _torch.is_transforming() else None


cpdef list tensors_in(value):
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


cdef bint is_large(tensor) except -1:
    cdef View view
    return read_plain(api, plain_types, tensor, &view) and count_of(&view) >= fewest


cdef bint fills_its_storage(tensor) except -1:
    """Whether this is a large float tensor that a replay could make anew."""
    cdef View view
    return (
        read_plain(api, plain_types, tensor, &view)
        and is_real(&view)
        and count_of(&view) >= fewest
        and is_dense(&view)
        and tensor.untyped_storage().nbytes() == count_of(&view) * (view.bits // 8)
    )


cdef bint holds(trait, tuple args, dict kwargs) except -1:
    """A trait of a declaration is a bool, or a test of the arguments."""
    return trait if trait is True or trait is False else PyObject_Call(trait, args, kwargs)


cdef class Call:
    """One call, while it is being recorded. It is also the hook that packs what the call saves."""

    cdef object declaration, func, written, result
    cdef tuple args
    cdef dict kwargs
    cdef list slots
    cdef object overwritten  # the Value that `written` had
    cdef object announced, describe  # the result of accel's own op, and the way to its Formula

    def __call__(self, tensor):
        cdef bint is_argument = False
        for argument in self.args:
            is_argument |= argument is tensor
        # A leaf is held as it is, since FSDP and others swap a weight's `.data` between forward and backward.
        slot = Slot(tensor, (is_argument or tensor.is_leaf) and tensor is not self.written)
        self.slots.append(slot)
        return slot

    cdef clear(self):
        """Each saved tensor holds on to its hook."""
        self.args = self.kwargs = self.slots = None
        self.func = self.written = self.result = self.overwritten = self.announced = self.describe = None


cdef class Recorder:
    """torch takes a mode off its stack while the mode handles a call, so the calls made here are plain ones."""

    cdef readonly object ledger
    cdef object demand, planner, replayer, services, declaration_of
    cdef list orphans
    cdef Call current
    cdef bint blind  # inside a call whose inner calls go unseen
    cdef int64_t position

    def __init__(self, demand, ledger, list orphans, planner, replayer, services):
        self.demand, self.ledger, self.orphans, self.planner, self.replayer = demand, ledger, orphans, planner, replayer
        self.services, self.declaration_of = services, services.declaration_of

    def close(self):
        """Ends the recording. What the nodes hold lives on."""
        adopt_orphans(self.orphans)
        self.planner.finish()
        self.ledger.clear()

    def dispatch(self, mode, func, types, tuple args, dict kwargs):
        """Makes one of torch's calls."""
        if kwargs is None:
            kwargs = NO_KEYWORDS
        declaration = self.declaration_of(func) if func.__hash__ is not None else self.services.unknown
        cdef Effect effect = declaration.effect
        cdef bint plain = not types or types == ONLY_TENSORS
        if effect == QUERY or (effect == VIEW and plain and "out" not in kwargs) or not self.demand.is_wanted():
            return PyObject_Call(func, args, kwargs)
        if effect >= BACKWARD or not plain:
            return self.call_blindly(effect, func, args, kwargs)
        if not args or kwargs.get("out") is not None:
            self.before_writes(kwargs["out"] if args else kwargs)
            return PyObject_Call(func, args, kwargs)
        if declaration.composite is not None and why_aside() is None:
            with mode:
                result = PyObject_Call(declaration.composite, args, kwargs)
            if result is not None:
                return result
        written = args[0] if effect == WRITES or kwargs.get("inplace") else None
        device = first_large((args, list(kwargs.values())) if kwargs else args, fewest)
        if device is None or why_aside() is not None or not self.services.has_kernels(device):
            self.before_writes(written)
            return PyObject_Call(func, args, kwargs)
        if declaration.autocast is not None and _torch.any_autocast():
            args = tuple([self.cast_first(declaration, argument) for argument in args])
        return self.record(declaration, func, args, kwargs, written)

    def watch(self, run, written=None, formula=None):
        """Makes a call of accel's own: see `accel._runtime.watch`."""
        cdef Call call = self.current
        if call is not None:  # it serves a call that is being recorded
            if written is not call.written:
                self.before_writes(written)
            result = run()
            call.announced, call.describe = result, formula
            return result
        if self.blind or not self.demand.is_wanted():
            return run()
        with _torch.outside_torch_function():
            if why_aside() is not None:
                self.before_writes(written)
                return run()
            return self.record(self.services.own, partial(self.watch, run, written, formula), (), NO_KEYWORDS, written)

    cdef before_writes(self, written):
        if written is not None:
            for tensor in tensors_in(written):
                self.ledger.before_write(tensor)

    cdef call_blindly(self, Effect effect, func, tuple args, dict kwargs):
        cdef bint was_blind = self.blind
        if effect == BACKWARD:
            self.ledger.forget_ops()
        else:
            with _torch.outside_torch_function():
                for tensor in tensors_in((args, kwargs)):
                    self.ledger.before_write(tensor, True)
        self.blind = True
        try:
            return PyObject_Call(func, args, kwargs)
        finally:
            self.blind = was_blind

    cdef cast_first(self, declaration, argument):
        """Autocast casts out of our sight. So we cast first, where the copy could be rebuilt."""
        dtype = declaration.autocast(argument) if is_large(argument) and not argument.is_leaf else None
        value = None if dtype is None else self.ledger.value_of(argument)
        if value is None or not (value.slots or value.op is not None):
            return argument
        return self.record(self.declaration_of(Tensor.to), Tensor.to, (argument, dtype), NO_KEYWORDS, None)

    cdef record(self, declaration, func, tuple args, dict kwargs, written):
        cdef Call call = Call.__new__(Call)
        call.declaration, call.func, call.args, call.kwargs, call.written = declaration, func, args, kwargs, written
        call.slots = []
        self.position += 1
        if self.orphans:
            adopt_orphans(self.orphans)
        try:
            if written is not None:
                call.overwritten = self.ledger.value_of(written) if fills_its_storage(written) else None
                self.before_writes(written)
            self.run(call)
            self.note(call)
            return call.result
        finally:
            call.clear()

    cdef run(self, Call call):
        route = call.declaration.route
        cdef bint saves = call.declaration.saves
        if saves:
            _torch.push_saved_hooks(call, unpack)
        self.current = call
        try:
            # A mask would not follow the unseen writes that torch's saved tensor does.
            if route is not None and not self.has_escaped(call.args[0]):
                call.result = PyObject_Call(route, call.args, call.kwargs)
            if call.result is None:
                call.result = PyObject_Call(call.func, call.args, call.kwargs)
        finally:
            self.current = None
            if saves:
                _torch.pop_saved_hooks()

    cdef bint has_escaped(self, tensor) except -1:
        value = self.ledger.find(tensor.untyped_storage()) if is_large(tensor) else None
        return value is not None and value.escaped

    cdef note(self, Call call):
        """Inputs come first, since whether the result can be rebuilt depends on which of them are kept."""
        result = call.result
        storage = result.untyped_storage() if is_large(result) else None
        formula = call.describe() if call.describe is not None and call.announced is result else None
        cdef bint smooth = holds(call.declaration.smooth, call.args, call.kwargs)
        cdef list of_result = []
        for slot in call.slots:
            tensor = slot.tensor
            if is_large(tensor) and not is_weight(tensor) and tensor._version == slot.version:
                if tensor.untyped_storage() is storage:
                    of_result.append(slot)
                elif slot.differentiable and holds(call.declaration.reads_only_shape, call.args, call.kwargs):
                    slot.place = Place(tensor)
                    slot.stand_in(self.services.blank)
                else:
                    self.attach(call, slot, smooth)
        if storage is not None and (formula is not None or call.declaration.repeats) and self.is_new(call, storage):
            self.note_op(call, formula, smooth)
        for slot in of_result:
            self.attach(call, slot, smooth)
        if formula is not None and formula.masked is not None and call.args:
            self.tie_masks(call, formula)

    cdef bint is_new(self, Call call, storage) except -1:
        """Whether the call has made all that is in its result's storage."""
        if call.written is None and call.args and is_large(call.args[0]) and call.args[0].untyped_storage() is storage:
            return False
        return self.ledger.find(storage) is None and fills_its_storage(call.result)

    cdef attach(self, Call call, slot, bint smooth):
        tensor = slot.tensor
        slot.place = Place(tensor)
        value = call.overwritten if self.is_copy_of_overwritten(call, slot) else self.ledger.value_of(tensor)
        if value is None:
            return
        cdef bint is_first = not value.slots, is_stricter = not (smooth or value.exact)
        value.attach(slot, self.position)
        if is_first:
            value.keeper = call.declaration.name
        if is_stricter:
            value.demand_exact()
        if is_first or (is_stricter and value.dropped):
            if value.op is not None or value.awaited:
                self.planner.saved(value)
        elif value.dropped:
            slot.let_go()

    cdef bint is_copy_of_overwritten(self, Call call, slot) except -1:
        """An in-place op that needs its input saves a clone, which can be rebuilt as the input could."""
        if call.overwritten is None or not call.declaration.saves_copy or slot.place.dtype is not call.written.dtype:
            return False
        storage = slot.tensor.untyped_storage()
        for tensor in tensors_in((call.args, call.kwargs)):
            if not is_large(tensor) or tensor.untyped_storage() is storage:
                return False
        return self.ledger.find(storage) is None and slot.place.matches(Place(call.written))

    cdef note_op(self, Call call, formula, bint smooth):
        declaration, result, place = call.declaration, call.result, Place(call.result)
        freezer = Freezer(self.ledger, result, place, call.overwritten)
        op = Op(freezer.inputs)
        if formula is not None:
            op.args = [freezer.freeze(each) if isinstance(each, Tensor) else each for each in formula.operands]
            op.kwargs, op.rule, op.repeatable, op.smooth = NO_KEYWORDS, formula.rule, formula.exact, formula.smooth
        else:
            op.args = freezer.freeze(call.args[:1] if declaration.copies else call.args)
            op.kwargs = NO_KEYWORDS
            if call.kwargs and not declaration.copies:
                op.kwargs = {name: freezer.freeze(each) for name, each in call.kwargs.items()}
            op.func, op.smooth, op.work, op.in_place = call.func, smooth, declaration.work, call.written is not None
            op.threads = torch.get_num_threads()
            op.autocast = _torch.autocast_dtype(place.device) if _torch.any_autocast() else None
        cdef int steps = 1
        for operand in freezer.inputs:
            if not operand.value.slots and operand.value.op is not None:
                steps += operand.value.op.steps
        if steps > MOST_STEPS or not freezer.finish():
            if self.ledger.find(result.untyped_storage()) is None:
                self.ledger.begin(result, None).refusal = freezer.refusal or "the chain of ops behind it is too long"
            return
        op.declaration, op.result, op.steps, op.replayer = declaration, place, steps, self.replayer
        op.fusable = freezer.uniform and (formula is not None or declaration.formula is not None)
        if op.fusable and formula is None and declaration.reads_statistics:
            op.statistics = self.statistics_of(call)
            op.fusable = self.services.formula_holds(op, result, call.args, call.kwargs)
        self.ledger.begin(result, op)

    cdef list statistics_of(self, Call call):
        """The float tensors that a norm has saved and not been given."""
        cdef list given = tensors_in((call.args, call.kwargs)), found = []
        for slot in call.slots:
            tensor = slot.tensor
            if tensor is not None and not slot.differentiable and tensor.is_floating_point() and tensor.numel():
                if not any([each is tensor for each in given]):
                    found.append(tensor)
        return found

    cdef tie_masks(self, Call call, formula):
        declaration = call.declaration
        if len(formula.masked.backwards) > 1 or (call.written is not None and declaration.saves_copy):
            return  # torch keeps several tensors, or a copy that nobody can reach
        cdef bint is_argument = call.written is None and not declaration.saves_result
        tensor = formula.operands[0] if is_argument else call.result
        value = self.ledger.value_of(tensor) if is_large(tensor) else None
        if value is not None:
            place = Place(call.result)
            read = partial(self.services.read_mask, formula.masked, formula.operands[1:], place)
            source = Place(tensor) if is_argument else place
            if value.masks is None:
                value.masks = []
            for plane, slot in enumerate(call.slots[:formula.masked.bits]):
                value.masks.append(MaskTie(slot, tensor, source, is_argument, partial(read, plane)))
