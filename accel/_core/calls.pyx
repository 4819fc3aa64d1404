"""One of torch's calls while it is being recorded, and what is declared of it."""

cimport cython
from cpython.object cimport PyObject_Call

from accel._core.graph cimport Slot
from accel._host.dlpack cimport ask
from accel._host.tensors cimport detach, is_leaf, is_tensor, requires_grad, shares_storage, version_of

import torch

from accel import _torch

cdef object dtype = torch.dtype, is_grad_enabled = torch.is_grad_enabled, is_transforming = _torch.is_transforming
cdef object any_autocast = _torch.any_autocast
cdef object top_saved_hooks = _torch.top_saved_hooks, saved_hooks_are_allowed = _torch.saved_hooks_are_allowed


cpdef why_bypassed():
    """Why calls go to torch untouched just now, if they do."""
    if not is_grad_enabled():
        return "gradients are off"
    if top_saved_hooks(False) is not None or not saved_hooks_are_allowed():
        return "saved-tensor hooks are active, as in checkpointing or save_on_cpu"
    return "a tracer or a torch.func transform is active" if is_transforming() else None


@cython.final
cdef class ForKnownKeywords:
    """Calls `function`, unless the call has a keyword that is not `known`."""

    cdef object function, otherwise
    cdef frozenset known

    def __init__(self, function, frozenset known, otherwise):
        self.function, self.known, self.otherwise = function, known, otherwise

    cdef call(self, tuple args, dict kwargs):
        for name in kwargs:
            if name not in self.known:
                return self.otherwise
        return PyObject_Call(self.function, args, kwargs)

    def __call__(self, *args, **kwargs):
        return self.call(args, kwargs)


cdef class CompiledDeclaration:
    """A `Declaration`, in a form that is quick to read."""

    def __init__(self, source):
        self.source, self.name, self.effect, self.updates_others = source, source.name, source.effect, source.updates_others
        self.saves, self.saves_only_inputs, self.saves_copy = source.saves, source.saves_only_inputs, source.saves_copy
        self.saves_factors, self.saves_result, self.autocast = source.saves_factors, source.saves_result, source.autocast
        self.smooth, self.continuous, self.reads_only_shape = source.smooth, source.continuous, source.reads_only_shape
        self.route, self.composite, self.keeps_input_instead = source.route, source.composite, source.keeps_input_instead
        self.repeats, self.work, self.copies, self.moves = source.repeats, source.work, source.copies, source.moves
        self.formula, self.formula_holds, self.products = source.formula, source.formula_holds, source.products
        self.draws, self.settings, self.torch_keeps = source.draws, source.settings, source.torch_keeps
        self.workspace, self.result_bytes = source.workspace, source.result_bytes
        self.flattens_batches = source.flattens_batches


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
        if type(trait) is ForKnownKeywords:
            return (<ForKnownKeywords>trait).call(self.args, self.kwargs)
        return trait if trait is True or trait is False or trait is None else PyObject_Call(trait, self.args, self.kwargs)

    cdef uint64_t signature(self, View* large) except? 0:
        """A hash of what decides which tensors it saves and makes. `large` is its first large tensor, or NULL."""
        cdef uint64_t signature = <uint64_t><void*>self.declared + <bint>any_autocast()
        cdef int dim
        for dim in range(0 if large == NULL else large.ndim):
            signature = mixed(mixed(signature, large.shape[dim] * large.bits), large.strides[dim])
        for argument in self.args:
            signature = mixed(signature, kind_of(argument))
        for argument in self.kwargs.values():
            signature = mixed(signature, kind_of(argument))
        return signature

    cdef bint has_argument_in(self, tensor) except -1:
        """In the storage of this tensor."""
        return shares_storage(tensor, self.args) or (self.kwargs and shares_storage(tensor, self.kwargs))

    cdef void clear(self) noexcept:
        """Each saved tensor holds on to its hook."""
        self.args = self.kwargs = self.slots = self.overwritten = self.op = self.random_state = None
        self.func = self.written = self.result = self.announced = self.formula = self.mask = None


cdef inline uint64_t kind_of(argument) except? 1:
    if is_tensor(argument):
        return <bint>ask(requires_grad, argument)
    if type(argument) is float:  # such as the rate of dropout
        return <double>argument != 0
    return <uint64_t><void*>argument if type(argument) is bool or type(argument) is dtype else 0
