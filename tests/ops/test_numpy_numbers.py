"""A numpy number gives what a Python number gives, by the same kernels."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import accel
from accel import comm, distributed, nn
from accel._host.launch import launch_count

from ..cases import F

# Each takes the input, and the types of its integers and of its floats.
CALLS = {
    "max_pool1d": lambda x, i, f: F.max_pool1d(x, i(2)),
    "max_pool2d": lambda x, i, f: F.max_pool2d(x, (i(16), 16), [i(7)], i(1), i(1)),
    "MaxPool3d": lambda x, i, f: nn.MaxPool3d(i(2))(x[None]),
    "hardtanh": lambda x, i, f: F.hardtanh(x, f(-0.5), i(1)),
    "threshold": lambda x, i, f: F.threshold(x, f(0.5), i(2)),
    "leaky_relu": lambda x, i, f: nn.LeakyReLU(f(0.25))(x),
    "shrinks": lambda x, i, f: F.hardshrink(x, f(0.5)) + F.softshrink(x, f(0.5)) + F.softshrink(x, i(1)),
    "random": lambda x, i, f: F.rrelu(nn.Dropout(f(0.25))(x), f(0.25), i(1), True),
    "clamp": lambda x, i, f: F.clamp(x, f(-0.5), i(1)),
    "max and min": lambda x, i, f: F.min(F.max(x, f(0.5)), i(1)).values,
    "where": lambda x, i, f: F.where(x > 0, x, f(0.5)) + F.where(x > 1, i(2), x),
    "masked_fill": lambda x, i, f: F.masked_fill(F.masked_fill(x, x > 0, i(3)), x < -2, f(math.nan)),
    "softmax": lambda x, i, f: F.softmax(x, i(2)),
    "softplus": lambda x, i, f: F.softplus(x, f(0.5), i(2)),
    "swiglu": lambda x, i, f: F.swiglu(x, i(1)),
    "addcmul": lambda x, i, f: accel.addcmul(x, x, x, value=f(0.5)),
    "scan": lambda x, i, f: F.scan(lambda x, h: (x + h, x + h), x, 0, i(0))[0],
    "associative_scan": lambda x, i, f: F.associative_scan(torch.add, x, i(1)),
    "soft_rank": lambda x, i, f: F.soft_rank(x, "l2", f(0.5)),
    "unpack_bits": lambda x, i, f: x * accel.unpack_bits(accel.pack_bits(x[0] > 0), (i(120), i(120))),
    "unpack_bits flat": lambda x, i, f: x * accel.unpack_bits(accel.pack_bits(x[0, 0] > 0), i(120)),
    "SyncBatchNorm": lambda x, i, f: nn.SyncBatchNorm(i(120), f(0.125), f(0.25))(x),
    "InPlaceABN": lambda x, i, f: nn.InPlaceABN(i(120), f(0.125), f(0.25), activation_param=f(0.5))(x * 1),
    "gather": lambda x, i, f: comm.gather([x, x], i(1), np.int64(-1) if i is not int else -1),
    "buffer sizes": lambda x, i, f: comm.reduce_add_coalesced([[x]], None, i(100))[0] * len(comm.buckets([x], f(9))),
    "all_gather": lambda x, i, f: distributed.all_gather(x, i(1)),
    "broadcast": lambda x, i, f: distributed.broadcast_coalesced([x.detach()], i(0), None, i(100)) or x * 1,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_numpy_numbers_are_numbers(call):
    x = torch.randn(5, 120, 120, requires_grad=True)

    def outcome(integer, real):
        torch.manual_seed(0)
        before, y = launch_count(), call(x, integer, real)
        return y, torch.autograd.grad(y.square().sum(), x), launch_count() - before

    expected = outcome(int, float)
    for kinds in ((np.int64, np.float64), (np.uint8, np.float32), (np.int8, np.float16)):
        assert_close(outcome(*kinds), expected, rtol=0, atol=0, equal_nan=True)


def test_a_float_is_no_size():
    with pytest.raises(TypeError, match=r"shape must be .*8\.0"):
        accel.unpack_bits(torch.zeros(1, dtype=torch.uint8), np.float32(8))
    with pytest.raises(TypeError):
        F.max_pool1d(torch.ones(1, 4, requires_grad=True), np.float32(2))
