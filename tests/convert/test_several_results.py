"""An Op with several results: one replay gives them all."""

import collections
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel

from .budget_support import assert_replays_and_follows, layered, rows
from .support import assert_follows


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def model_with(reduce):
    """Each layer multiplies two results of one call, whose input is wider than both together."""

    def forward(m, x):
        for layer in (*m.before, *m.after):
            h = layer(x).tanh()
            first, second = reduce(torch.stack([h, h * h, x, -x]))
            x = first.sin() * second.cos() + x
        return x

    return layered(forward)


@pytest.mark.parametrize("name", ["var_mean", "std_mean"])
def test_both_results_come_from_one_replay(name):
    model = model_with(lambda stacked: getattr(torch, name)(stacked, dim=0))
    assert_replays_and_follows(model)
    converted = accel.convert(model, budget=0)
    for _ in range(2):
        loss = converted(rows()).sum()
        with Counting() as counting:
            loss.backward()
        assert 3 <= counting.calls[name] <= 8  # of eight layers, each at most once


@pytest.mark.parametrize("name", ["aminmax", "max"])  # the second one's indices are kept
def test_results_that_need_the_very_bits(name):
    if name == "aminmax" and torch.__version__ < "2.13":
        pytest.skip("an older torch may have no derivative for it")

    def forward(m, x):
        h = m.before[0](x).tanh()
        pairs = (getattr(torch, name)(torch.stack([h, h * scale]), dim=0) for scale in range(2, 10))
        return sum(first.sin() * second for first, second in pairs)

    model = layered(forward)
    converted = accel.convert(copy.deepcopy(model), budget=0)
    assert_follows(model, rows(), converted=converted, most=None)
    loss = converted(rows()).sum()
    with Counting() as counting:
        loss.backward()
    assert 3 <= counting.calls[name] <= 8
