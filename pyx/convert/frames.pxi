# Whether a forward pass is still running, which the recorder asks at every call.

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    unsigned long PyThread_get_thread_ident()
    int PyFrame_GetLasti(PyFrameObject* frame)


@cython.final
cdef class Forward:
    """The call that a frame is making. Ctrl-C skips the hooks after a forward, so no flag could tell of its end."""

    cdef object __weakref__
    cdef readonly object frame
    cdef int instruction

    def __init__(self, frame):
        self.frame, self.instruction = frame, PyFrame_GetLasti(<PyFrameObject*>frame)

    cpdef bint is_running(self):
        """A return, or an exception that reaches the frame's handler, moves it to another instruction."""
        return PyFrame_GetLasti(<PyFrameObject*>self.frame) == self.instruction


@cython.final
cdef class Demand:
    """The reasons that one thread has for converting calls."""

    cdef public object forward  # a weak reference to the Forward of the outermost converted module, or None
    cdef public bint replacing  # `set_replace_torch` is on
    cdef public bint barred  # a plain pass is being measured, which overrules both
    cdef set inputs  # the storages of the outermost module's arguments
    cdef unsigned long thread

    def __init__(self):
        self.thread, self.inputs = PyThread_get_thread_ident(), set()

    def set_inputs(self, arguments):
        cdef View view
        tensors = tensors_in(arguments)
        self.inputs = {storage_address(each) for each in tensors if read_view(api, plain_types, each, &view)}

    cpdef bint on_own_thread(self):
        return PyThread_get_thread_ident() == self.thread

    cpdef bint in_forward(self) except -1:
        cdef Forward call = None if self.forward is None else self.forward()
        return call is not None and call.is_running()

    cpdef bint is_wanted(self) except -1:
        if not self.on_own_thread():  # autograd hands the stack of modes to its own threads
            return False
        return (self.replacing or self.in_forward()) and not self.barred
