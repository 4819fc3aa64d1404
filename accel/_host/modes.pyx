"""Lets torch's C++ call a mode's compiled code with no Python frame between.

A mode's `__torch_function__` has to be Python, because Dynamo traces it. But torch's C++ asks for it by a C string, which
goes to the type's `tp_getattr`, and Python code never does. A torch that asked in another way would get the Python.
"""

from libc.string cimport strcmp

cdef extern from "Python.h":
    ctypedef struct TypeSlots "PyTypeObject":
        object (*tp_getattr)(object, char*)


cdef class ModeWithShortcut:
    """A base for a mode. While it has a shortcut, it poses as its own bound `__torch_function__`."""

    cdef public object shortcut  # does all that `__torch_function__` would, and takes the mode first; or None

    def __call__(self, func, types, args=(), kwargs=None):
        return self.shortcut(self, func, types, args, kwargs)


def enable(type kind):
    """For a subclass of `ModeWithShortcut`."""
    assert issubclass(kind, ModeWithShortcut)
    (<TypeSlots*>kind).tp_getattr = attribute_of


cdef attribute_of(mode, char* name):
    if (<ModeWithShortcut>mode).shortcut is not None:
        if strcmp(name, "__torch_function__") == 0 or strcmp(name, "__self__") == 0:
            return mode
    return getattr(mode, name.decode())
