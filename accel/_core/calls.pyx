"""One of torch's calls while it is being recorded, and what is declared of it."""

cimport cython
from cpython.object cimport PyObject_Call

from .._host.dlpack cimport ask
from .._host.tensors cimport (
    detach, is_leaf, is_ordinary, is_tensor, nbytes_of, read_view, requires_grad, shares_storage, version_of,
)
from .._host.tripwires cimport birth_of
from .graph cimport Slot

import torch

from .. import _torch

cdef object is_grad_enabled = torch.is_grad_enabled, is_transforming = _torch.is_transforming
cdef object any_autocast = _torch.any_autocast
cdef object top_saved_hooks = _torch.top_saved_hooks, saved_hooks_are_allowed = _torch.saved_hooks_are_allowed


cpdef why_bypassed():
    """Why calls go to torch untouched just now, if they do."""
    return why_intercepted() if is_grad_enabled() else "gradients are off"


cdef why_intercepted():
    if top_saved_hooks(False) is not None or not saved_hooks_are_allowed():
        return "saved-tensor hooks are active, as in checkpointing or save_on_cpu"
    return "a tracer or a torch.func transform is active" if is_transforming() else None


cdef class CompiledDeclaration:
    """A `Declaration`, in a form that is quick to read."""

    def __init__(self, of):
        self.source, self.name, self.effect, self.updates_others = of, of.name, of.effect, of.updates_others
        self.saves, self.saves_only_inputs, self.saves_copy = of.saves, of.saves_only_inputs, of.saves_copy
        self.saves_factors, self.saves_result, self.autocast = of.saves_factors, of.saves_result, of.autocast
        self.smooth, self.continuous, self.reads_only_shape = of.smooth, of.continuous, of.reads_only_shape
        self.route, self.composite, self.keeps_input_instead = of.route, of.composite, of.keeps_input_instead
        self.repeats, self.work, self.copies, self.moves = of.repeats, of.work, of.copies, of.moves
        self.formula, self.formula_holds, self.products = of.formula, of.formula_holds, of.products
        self.settings, self.torch_keeps, self.workspace = of.settings, of.torch_keeps, of.workspace
        self.footprint, self.flattens_batches, self.keywords = of.footprint, of.flattens_batches, of.keywords
        self.temporaries = of.temporaries
        self.draws, self.otherwise = of.draws, of.otherwise and CompiledDeclaration(of.otherwise)
        self.pure, self.from_one_run, self.varies = of.pure, of.from_one_run, of.varies
        self.sign, self.sign_rule, self.pole_in = of.sign, of.sign_rule, -1 if of.pole_in is None else of.pole_in
        self.writes_on_device, self.leaves_empty = {}, "empty" in of.name or of.name == "new"
        self.reads_no_values, self.number = of.reads_no_values, <uint64_t><Py_ssize_t>hash(of.name)


@cython.no_gc
cdef class Findings:
    """What watching an opaque call has shown."""


@cython.no_gc
@cython.freelist(256)
cdef class Call:
    def __call__(self, tensor):
        """The hook that packs what the call saves."""
        cdef Slot slot = Slot.__new__(Slot)
        slot.version, slot.differentiable = version_of(tensor), ask(requires_grad, tensor)
        for argument in self.args:
            slot.is_argument |= argument is tensor and tensor is not self.written
        # A result refers to its node, which refers to the Slot. Anything else is held as torch holds it, since FSDP
        # and others swap a weight's `.data` between forward and backward.
        cdef bint is_input = slot.is_argument or self.declared.saves_only_inputs or not slot.differentiable
        slot.tensor = tensor if is_input or ask(is_leaf, tensor) else ask(detach, tensor)
        self.slots.append(slot)
        return slot

    cdef consult(self, trait):
        """A field of the declaration is a constant, or a function of the call's arguments."""
        return trait if trait is None or type(trait) is bool else PyObject_Call(trait, self.args, self.kwargs)

    cdef uint64_t signature(self, View* large) except? 0:
        """A hash of what decides which tensors are dropped. `large` is its first large tensor, or NULL."""
        cdef uint64_t signature = <uint64_t><void*>self.declared + <bint>any_autocast()
        for dim in range(0 if large == NULL else large.ndim):
            signature = mixed(mixed(signature, large.shape[dim] * large.bits), large.strides[dim])
        for argument in self.args:
            signature = mixed(signature, kind_of(argument))
        for argument in self.kwargs.values():
            signature = mixed(signature, kind_of(argument))
        return signature

    cdef bint has_argument_in(self, tensor) except -1:
        """In the storage of this tensor."""
        return shares_storage(tensor, self.args) or shares_storage(tensor, self.kwargs)

    cdef void clear(self) noexcept:
        """Each saved tensor holds on to its hook."""
        self.args = self.kwargs = self.slots = self.overwritten = self.op = self.random_state = None
        self.func = self.written = self.result = self.announced = self.formula = self.mask = self.spared = None
        self.rewritten = self.findings = self.made = None


cdef inline uint64_t kind_of(argument) except? 1:
    if is_tensor(argument):
        return 2 * birth_of(argument) + <bint>ask(requires_grad, argument)
    if type(argument) is float:  # such as the rate of dropout
        return <double>argument != 0
    return argument is True


cdef bint has_unusual(values) except -1:
    """Whether one of these arguments is a tensor that is sparse or of a subclass."""
    for value in values:
        if type(value) is tuple or type(value) is list:
            if has_unusual(value):
                return True
        elif is_tensor(value) and not is_ordinary(value):
            return True
    return False


cdef int64_t bytes_in(values) except -1:
    cdef View view
    cdef int64_t total = 0
    for value in values:
        if type(value) is tuple or type(value) is list:
            total += bytes_in(value)
        elif read_view(value, &view):
            total += nbytes_of(&view)
    return total


cdef bint gathers(index) except -1:
    """Whether an index has a tensor or a list, so that the result is no view."""
    if type(index) is not tuple:
        return is_tensor(index) or type(index) is list
    for each in index:
        if is_tensor(each) or type(each) is list or type(each) is tuple:
            return True
    return False
