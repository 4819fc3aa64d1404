"""Tests that run before every launch, and so are spared a Python frame."""


cdef class Transforms:
    """Calling it tells whether any is at work. `accel._torch` supplies torch's ways to ask."""

    cdef object functorch, jit_trace, dispatch_modes, is_tracing
    cdef dict forward_ad

    def __init__(self, functorch, jit_trace, dispatch_modes, is_tracing, dict forward_ad):
        self.functorch, self.jit_trace, self.forward_ad = functorch, jit_trace, forward_ad
        self.dispatch_modes, self.is_tracing = dispatch_modes, is_tracing

    def __call__(self):
        return self.are_at_work()

    cdef bint are_at_work(self) except -1:
        if self.functorch() or self.forward_ad["_current_level"] >= 0 or self.jit_trace():
            return True
        return self.dispatch_modes() > 0 and self.is_tracing()


cdef class Admission:
    """Calling it tells whether a device is `usable`, or else passes the `check`, while no transform is at work."""

    cdef dict usable
    cdef object check
    cdef Transforms transforms

    def __init__(self, dict usable, check, Transforms transforms):
        self.usable, self.check, self.transforms = usable, check, transforms

    def __call__(self, device):
        if device is None or self.transforms.are_at_work():
            return False
        return self.usable.get(device) or self.check(device)
