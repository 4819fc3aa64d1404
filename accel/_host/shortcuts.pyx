"""Two ways round the Python that torch would run for each call of a converted model, and for each of its modules."""

from libc.string cimport strcmp

from accel._host.frames cimport ThreadState, current

import torch

from accel import _torch

cdef object dynamos_frame_hook = _torch.dynamos_frame_hook, is_grad_enabled = torch.is_grad_enabled
cdef object own_key = -0xACCE1  # of accel's hooks. Pickles hold it, so it must never change.
HOOK_KEY = own_key

cdef extern from "Python.h":
    ctypedef struct NumberSlots "PyNumberMethods":
        int (*nb_bool)(object) except -1
    ctypedef struct SequenceSlots "PySequenceMethods":
        void* sq_length
        void* sq_item
    ctypedef struct TypeSlots "PyTypeObject":
        object (*tp_getattr)(object, char*)
        NumberSlots* tp_as_number
        SequenceSlots* tp_as_sequence


cdef class ModeWithShortcut:
    """A base for a mode. While it has a shortcut, it poses as its own bound `__torch_function__` to torch's C++.

    That method has to be Python, because Dynamo traces it. But torch's C++ asks for it by a C string, which goes to the
    type's `tp_getattr`, and Python code never does. A torch that asked in another way would get the Python method.
    """

    cdef public object shortcut  # does all that `__torch_function__` would, and takes the mode first; or None

    def __call__(self, func, types, args=(), kwargs=None):
        return self.shortcut(self, func, types, args, kwargs)


def enable_for_mode(type kind):
    """For a subclass of `ModeWithShortcut`."""
    assert issubclass(kind, ModeWithShortcut)
    (<TypeSlots*>kind).tp_getattr = attribute_of


cdef attribute_of(mode, char* name):
    if (<ModeWithShortcut>mode).shortcut is not None:
        # In code that Dynamo has given up on, it would go on to compile the Python that the shortcut calls.
        if strcmp(name, "__self__") == 0 or (strcmp(name, "__torch_function__") == 0 and dynamos_frame_hook() is None):
            return mode
    return getattr(mode, name.decode())


def enable_for_hooks(type kind):
    """For a Python subclass of OrderedDict. Its truth becomes whether it has a hook to run."""
    cdef TypeSlots* slots = <TypeSlots*>kind
    slots.tp_as_number.nb_bool = has_hooks_to_run
    # Python makes a subclass a sequence too. Dynamo reads these slots, and could then not take its length.
    slots.tp_as_sequence.sq_length = slots.tp_as_sequence.sq_item = NULL


cdef int has_hooks_to_run(hooks) except -1:
    """accel's does nothing inside a converted forward. Without gradients, it can only defer a large call's logits."""
    if len(hooks) != 1 or own_key not in hooks:
        return len(hooks) > 0
    cdef ThreadState state = getattr(current, "state", None)
    if state is not None and state.in_forward():
        return False
    return bool(is_grad_enabled() or not (hooks.needs_gradients or (state is not None and state.in_generation())))
