"""A test that runs before every launch, and so is spared a Python frame."""


cdef class Transforms:
    """Calling it tells whether any is at work. `accel._torch` supplies torch's ways to ask."""

    cdef object functorch, jit_trace, dispatch_modes, is_tracing
    cdef dict forward_ad

    def __init__(self, functorch, jit_trace, dispatch_modes, is_tracing, dict forward_ad):
        self.functorch, self.jit_trace, self.forward_ad = functorch, jit_trace, forward_ad
        self.dispatch_modes, self.is_tracing = dispatch_modes, is_tracing

    def __call__(self):
        if self.functorch() or self.forward_ad["_current_level"] >= 0 or self.jit_trace():
            return True
        return self.dispatch_modes() > 0 and self.is_tracing()
