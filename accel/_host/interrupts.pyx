"""Clean-ups that Ctrl-C cannot skip.

In Python it can arrive at the start of any function, that of a `finally` or an `__exit__` too. It never arrives in C.
"""


def insist(undo):
    """Calls `undo` until it has once run to its end, so that must be safe to repeat. Then Ctrl-C takes effect."""
    interrupt = None
    while True:
        try:
            undo()
            break
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt is not None:
        try:
            raise interrupt
        finally:
            interrupt = None  # its traceback leads here


def call_then(undo, function, /, *args):
    """`function(*args)`, and then `insist(undo)` whatever has happened."""
    try:
        return function(*args)
    finally:
        insist(undo)


cdef class Block:
    """A context manager. After `undo` it calls `end(error)`, with None if the block has not raised."""

    cdef object begin, undo, end

    def __init__(self, begin, undo, end):
        self.begin, self.undo, self.end = begin, undo, end

    def __enter__(self):
        try:
            self.begin()
        except BaseException:
            insist(self.undo)
            raise

    def __exit__(self, kind, error, traceback):
        insist(self.undo)
        self.end(error)
