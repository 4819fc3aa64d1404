"""A look at the Python stack, which `convert` takes at every call."""

from cpython.ref cimport PyObject, Py_XDECREF, Py_XINCREF

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    PyFrameObject* PyEval_GetFrame()
    PyFrameObject* PyFrame_GetBack(PyFrameObject* frame)


def is_running(size_t frame_id):
    """Whether the frame with this id is on the calling thread's stack."""
    cdef PyFrameObject* frame = PyEval_GetFrame()
    cdef PyFrameObject* caller
    Py_XINCREF(<PyObject*>frame)
    while frame != NULL and <size_t>frame != frame_id:
        caller = PyFrame_GetBack(frame)
        Py_XDECREF(<PyObject*>frame)
        frame = caller
    Py_XDECREF(<PyObject*>frame)
    return frame != NULL
