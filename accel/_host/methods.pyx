"""Diverts a class method that is written in C, for aliases that were bound earlier too.

Each of those calls through the method's one entry in its type's table, which this changes.
"""

from cpython.object cimport PyObject

ctypedef object (*WithKeywords)(object, object, PyObject*)

cdef extern from "Python.h":
    ctypedef struct PyMethodDef:
        void* ml_meth
        int ml_flags
    ctypedef struct PyMethodDescrObject:
        PyMethodDef* d_method
    int METH_CLASS, METH_VARARGS, METH_KEYWORDS

import types

cdef PyMethodDef* entry = NULL
cdef WithKeywords original = NULL
cdef object receiver = None


def can_divert(method):
    """`method` is as its class's dict has it."""
    if type(method) is not types.ClassMethodDescriptorType:
        return False
    return (<PyMethodDescrObject*><void*>method).d_method.ml_flags == METH_CLASS | METH_VARARGS | METH_KEYWORDS


def divert(method, to):
    """Until `restore`, it calls `to(cls, *args, **kwargs)`. It must be the same method each time."""
    global entry, original, receiver
    receiver = to
    if entry == NULL:
        entry = (<PyMethodDescrObject*><void*>method).d_method
        original = <WithKeywords>entry.ml_meth
    entry.ml_meth = <void*>diverted


def restore():
    if entry != NULL:
        entry.ml_meth = <void*>original


def call_original(cls, /, *args, **kwargs):
    return original(cls, args, <PyObject*>kwargs if kwargs else NULL)


cdef object diverted(object cls, object args, PyObject* kwargs):
    return receiver(cls, *args) if kwargs == NULL else receiver(cls, *args, **<dict>kwargs)
