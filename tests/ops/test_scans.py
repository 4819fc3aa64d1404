import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from accel.nn.functional import associative_scan, scan


def running_sum(x, hidden):
    return x + hidden, x + hidden


@pytest.mark.parametrize(("reverse", "expected"), [(False, [1, 3, 6, 10]), (True, [10, 9, 7, 4])])
def test_scan(reverse, expected):
    ys, hidden = scan(running_sum, torch.tensor([1, 2, 3, 4]), 0, reverse=reverse)
    assert (ys.tolist(), hidden) == (expected, 10)


def test_scan_over_nested_containers():
    def step(x, hidden):
        hidden = hidden * x["decay"] + x["input"][0]
        return {"state": hidden, "more": (hidden.sum(), None)}, hidden

    def run(decay, given):
        ys, _ = scan(step, {"decay": decay, "input": [given]}, torch.zeros(2), dim=-1)
        return ys["state"], ys["more"][0]

    inputs = [torch.randn(2, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert [tuple(y.shape) for y in run(*inputs)] == [(2, 5), (5,)]
    assert torch.autograd.gradcheck(run, inputs)


@given(st.integers(0, 40), st.booleans())
def test_associative_scan_keeps_the_order(length, reverse):
    matrices, calls = torch.randn(2, length, 2, 2, dtype=torch.float64, requires_grad=True), []

    def product(earlier, later):
        calls.append(earlier["m"].shape[1])
        return {"m": earlier["m"] @ later["m"]}

    found = associative_scan(product, {"m": matrices}, dim=1, reverse=reverse)["m"]
    assert all(calls) and len(calls) <= 2 * math.log2(length + 1)
    if length < 2:
        assert found is matrices
        return
    expected, _ = scan(lambda x, h: (h @ x, h @ x), matrices, torch.eye(2, dtype=torch.float64), 1, reverse)
    assert_close(*((y, torch.autograd.grad(y.sum(), matrices)) for y in (found, expected)))


class Work(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize("run", [lambda x: scan(running_sum, x, 0)[0], lambda x: associative_scan(torch.add, x)])
def test_work_is_linear_backward_included(run):
    def work(length):
        with Work() as counter:
            run(torch.ones(length, 2, requires_grad=True)).sum().backward()
        return counter.elements

    assert work(1000) < 11 * work(100)


def test_bad_inputs():
    for run in (lambda xs: scan(running_sum, xs, 0), lambda xs: associative_scan(torch.add, xs)):
        with pytest.raises(ValueError, match=r"\(2,\), \(3, 1\)"):
            run([torch.ones(2), torch.ones(3, 1)])
        with pytest.raises(TypeError, match="xs must be"):
            run([1, 2])
    with pytest.raises(ValueError, match="length 0"):
        scan(running_sum, torch.ones(0), 0)
    with pytest.raises(TypeError, match="pair"):
        scan(lambda x, h: x, torch.ones(3, 2), 0)


def test_a_y_that_is_none_in_some_steps_only_raises():
    with pytest.raises(ValueError, match="None in only some steps"):
        scan(lambda x, h: (x if h else None, h + 1), torch.ones(3), 0)


def test_f_may_return_a_tuple_for_a_list():
    ys = associative_scan(lambda a, b: (a[0] + b[0], a[1] * b[1]), [torch.arange(1, 4)] * 2)
    assert [y.tolist() for y in ys] == [[1, 3, 6], [1, 2, 6]] and isinstance(ys, list)
