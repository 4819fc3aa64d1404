"""Advancing one of torch's generators by hand. In Python, another thread could come between the test and the write."""

from libc.string cimport memcmp

from dlpack cimport Exchange, View, count_of, exchange_of

import torch

cdef Exchange* api = exchange_of(torch.Tensor)


def replace_state(generator, expected, new):
    """Sets the state if it still is `expected`, without letting go of the GIL. Returns whether it did."""
    cdef View one, other
    current = generator.get_state()
    api.view(<void*>current, &one)
    api.view(<void*>expected, &other)
    if count_of(&one) != count_of(&other) or memcmp(
        one.data + one.byte_offset, other.data + other.byte_offset, count_of(&one)
    ):
        return False
    generator.set_state(new)
    return True
