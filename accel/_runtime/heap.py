"""Spares a step on the CPU the page faults of memory that it frees and takes again, layer after layer."""

import numpy as np

_MOST_BYTES = 30 << 20  # glibc learns from no block above 32 MiB


def expect_reuse_of(nbytes: float) -> None:
    """glibc gives the top of its heap back to Linux once that is twice the largest block that it has seen freed.

    A layer's temporaries are several such blocks. So show it a larger one, which is never touched and takes no memory.
    """
    np.empty(int(min(nbytes, _MOST_BYTES)), np.uint8)
