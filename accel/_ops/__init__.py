"""The ops: whether a kernel or torch serves a call, and the autograd Functions around the kernels."""
