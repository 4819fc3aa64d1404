"""A result has torch's strides, in dims of size 1 too.

They decide the memory format of a later convolution, and with it whether `view` works and which mask dropout draws.
"""

import copy
import random

import pytest
import torch
import torch.nn.functional as TF

import accel

from ..cases import CASES, Case, F
from ..support import with_slow

OTHERS = "masked", "where", "swiglu", "add_n", "cross_entropy", "linear_cross_entropy"
ELEMENTWISE = [case for case in CASES if "pool" not in case.name and not case.name.startswith(OTHERS)]
ELEMENTWISE += [
    Case("dropout", F.dropout, TF.dropout, 0),
    Case(
        "clamp_to_one_fixed",
        lambda x, y: F.clamp(x, None, y.detach()),
        lambda x, y: x.clamp(None, y.detach()),
        1,
        shapes=[()] * 2,
    ),
    Case("mixed_dtypes", lambda x, y: F.maximum(x, y.double()), lambda x, y: x.maximum(y.double()), 2, shapes=[()] * 2),
    Case("where", lambda m, x, y: F.where(m > 0, x, y), lambda m, x, y: x.where(m > 0, y), 1, shapes=[()] * 3),
    Case("where_scalar", lambda m, x: F.where(m > 0, x, 1.0), lambda m, x: x.where(m > 0, 1.0), 1, shapes=[()] * 2),
    Case(
        "masked_fill", lambda x, m: F.masked_fill(x, m > 0, 1), lambda x, m: x.masked_fill(m > 0, 1), 1, shapes=[()] * 2
    ),
]


def scrambled(shape, draw):
    """A leaf whose dims lie in any order in memory, now and then with gaps, and whose unit dims have any stride."""
    order = draw.sample(range(len(shape)), len(shape))
    if draw.random() < 0.5:
        order = draw.choice([[*range(len(shape))][::-1], [1, *range(len(shape) - 1, 1, -1), 0][-len(shape) :]])
    strides, covered = [0] * len(shape), 1
    for dim in order:
        strides[dim] = covered if shape[dim] > 1 or draw.random() < 0.6 else draw.choice([1, 2, 6, 1000])
        covered *= shape[dim] * draw.choice([1] * 9 + [2])
    return torch.randn(covered).as_strided(shape, strides).detach().requires_grad_()


def assert_same_strides(ours, theirs, inputs):
    assert ours(*inputs).stride() == theirs(*inputs).stride(), [(x.shape, x.stride()) for x in inputs]


# Each layout of each operand compiles a kernel.
SLOW = ("clamp_tensors", "addcmul", "clamp_to_one_fixed", "clamp_max_0d", "minimum")


@pytest.mark.parametrize(
    "case", with_slow(ELEMENTWISE, *(case for case in ELEMENTWISE if repr(case) in SLOW)), ids=repr
)
def test_elementwise_ops(case):
    draw = random.Random(0)
    for _ in range(150):
        shape = draw.choices([1, 1, 2, 3], k=draw.choice([2, 3, 4, 4, 5]))
        smaller = [draw.choice([size, size, 1]) for size in shape][draw.randrange(2) :]
        shapes = [shape, *(draw.choice([shape, smaller]) for _ in case.shapes[1:])]
        assert_same_strides(case.ours, case.torch, [scrambled(each, draw) for each in shapes])


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_max_pool(dims):
    draw = random.Random(0)
    ours, theirs = (getattr(owner, f"max_pool{dims}d") for owner in (F, TF))
    for _ in range(150):
        x = scrambled(draw.choices([1, 2, 3], k=dims + draw.choice([1 if dims < 3 else 2, 2])), draw)
        assert_same_strides(lambda x: ours(x, 2, ceil_mode=True), lambda x: theirs(x, 2, ceil_mode=True), [x])


@pytest.mark.parametrize("layer", [torch.nn.Dropout, torch.nn.BatchNorm2d, torch.nn.ReLU6, torch.nn.ReLU])
def test_converted_layers(layer):
    draw = random.Random(0)
    for _ in range(60):
        x = scrambled(draw.choice([(1, 64, 8, 8), (64, 1, 8, 8), (64, 64, 1, 1), (8, 8, 1, 64), (8, 8, 64, 1)]), draw)
        plain = layer(x.shape[1]) if layer is torch.nn.BatchNorm2d else layer()
        converted = accel.convert(copy.deepcopy(plain))
        results = [(torch.manual_seed(0) and model(x)) for model in (converted, plain)]
        torch.testing.assert_close(*results, check_stride=True)
