"""Whether a converted forward pass is still running, which the recorder asks at every call."""

cimport cython

import threading

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    unsigned long PyThread_get_thread_ident()
    int PyFrame_GetLasti(PyFrameObject* frame)

current = threading.local()  # its `state` is the thread's ThreadState


@cython.final
cdef class ActiveCall:
    """The call that a frame is making. Ctrl-C skips the hooks after a forward, so no flag could tell of its end."""

    cdef object __weakref__
    cdef readonly object frame
    cdef int instruction

    def __init__(self, frame):
        self.frame, self.instruction = frame, PyFrame_GetLasti(<PyFrameObject*>frame)

    cpdef bint is_running(self):
        """A return, or an exception that reaches the frame's handler, moves it to another instruction."""
        return PyFrame_GetLasti(<PyFrameObject*>self.frame) == self.instruction


cdef inline bint is_still_running(reference) except -1:
    """For a weak reference to an ActiveCall, or None."""
    cdef ActiveCall call = None if reference is None else reference()
    return call is not None and call.is_running()


cdef class ThreadState:
    """The reasons that one thread has for converting calls."""

    def __cinit__(self):
        self.thread, current.state = PyThread_get_thread_ident(), self

    cpdef bint on_own_thread(self):
        return PyThread_get_thread_ident() == self.thread

    cpdef bint in_forward(self) except -1:
        return is_still_running(self.forward)

    cpdef bint in_generation(self) except -1:
        return is_still_running(self.generation)

    cpdef bint is_wanted(self) except -1:
        """Not on the threads of autograd, which hands them the stack of modes."""
        return self.on_own_thread() and (self.replacing or self.in_forward()) and not self.disabled
