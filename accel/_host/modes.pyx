"""Lets torch's C++ call a mode's compiled code with no Python frame between, which is a tenth of `convert`'s host time.

A mode's `__torch_function__` has to be Python, because Dynamo traces it. But torch's C++ asks for it by a C string, which
goes to the type's `tp_getattr`, and Python code never does. A torch that asked in another way would get the Python.
"""

from libc.string cimport strcmp

cdef extern from "Python.h":
    object PyMethod_New(function, instance)
    ctypedef struct Slots "PyTypeObject":
        object (*tp_getattr)(object, char*)


cdef class Shortcut:
    """A base for a mode."""

    cdef public object shortcut  # does all that `__torch_function__` would, and takes the mode first; or None


def install(type kind):
    """For a subclass of `Shortcut`."""
    assert issubclass(kind, Shortcut)
    (<Slots*>kind).tp_getattr = attribute_of


cdef attribute_of(mode, char* name):
    if (<Shortcut>mode).shortcut is not None and strcmp(name, "__torch_function__") == 0:
        return PyMethod_New((<Shortcut>mode).shortcut, mode)
    return getattr(mode, name.decode())
