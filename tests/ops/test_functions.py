"""EdgeCases of selection, the smooth ops and the sums."""

import math

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import accel
from accel._rules import exponentials
from accel._runtime import broadcast

from ..support import kernels_run, saved_bytes
from .test_masked import NAN, exactly

F = accel.nn.functional
INF = math.inf


def assert_same_with_gradients(found, expected, inputs):
    grad = torch.randn_like(expected)
    assert_close(*((y, torch.autograd.grad(y, inputs, grad)) for y in (found, expected)), equal_nan=True)


@given(st.data())
def test_selection_broadcasts_in_any_order_of_dims(device, data):
    shape = data.draw(st.lists(st.sampled_from([1, 3, 37]), min_size=1, max_size=3))

    def operand():
        sizes = [data.draw(st.sampled_from([size, 1])) for size in shape][data.draw(st.integers(0, len(shape))) :]
        order = data.draw(st.permutations(range(len(sizes))))
        return torch.empty_permuted(sizes, order, device=device).normal_()

    mask, inputs = operand() > 0, [operand().requires_grad_() for _ in range(2)]
    with kernels_run(4):
        assert_same_with_gradients(F.where(mask, *inputs), torch.where(mask, *inputs), inputs)


def test_selection_edges(device):
    mask = torch.tensor([False, True], device=device)
    x = torch.ones(2, dtype=torch.float64, device=device, requires_grad=True)
    exactly(F.where(mask, 1e300, x), [1, 1e300])
    assert F.where(mask, x.half(), 0.1).dtype == torch.float16
    F.where(mask, x, 0).backward(x.new_tensor([NAN, 2]))
    exactly(x.grad, [0, 2])
    value = torch.tensor(5.0, device=device, requires_grad=True)
    F.masked_fill(x.detach().float(), mask, value).backward(torch.tensor([1e8, 1], device=device))
    exactly(value.grad, 1)
    assert saved_bytes(lambda: F.masked_fill(x.expand(999, 2), mask.expand(999, 2), -INF)) == 4


@pytest.mark.parametrize("value", [torch.tensor(0.1, dtype=torch.float64), torch.tensor(True), torch.tensor(NAN)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_value_on_the_host_reaches_the_kernel_as_a_number(device, value, dtype, monkeypatch):
    """Copying it to a GPU would wait for the GPU."""
    x, choices = torch.randn(99, dtype=dtype, device=device, requires_grad=True), []
    run, mask = broadcast.run, x > 0
    monkeypatch.setattr(broadcast, "run", lambda *args: (choices.append(args[3]), run(*args)))
    exactly(F.masked_fill(x, mask, value), x.masked_fill(mask, value))
    exactly(F.masked_fill_(x * 1, mask, value), x.masked_fill(mask, value))
    exactly(F.where(mask, value, x), torch.where(mask, value, x))
    assert list(map(type, choices)) == [float] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sigmoid"])
def test_series_are_good_to_a_few_ulp_in_the_tails(device, dtype, name):
    info = torch.finfo(dtype)
    sizes = torch.logspace(math.log10(info.tiny) + 0.1, math.log10(info.max) - 0.1, 2000, dtype=torch.float64)
    edge_cases = torch.tensor([0, 1, -1, INF, -INF, NAN], dtype=torch.float64)
    x = torch.cat(
        [sizes, -sizes, torch.linspace(-1.2, 1.2, 4001).double() * math.log(info.max), torch.randn(2000), edge_cases]
    )
    x = x.to(device, dtype)
    broadcast.run(getattr(exponentials, name), [found := torch.empty_like(x)], x)
    expected = getattr(x.double(), name)().to(dtype)
    assert_close(found, expected, rtol=4 * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize("name", ["softmax", "softmin", "log_softmax"])
def test_softmax_tails_and_special_rows(device, name):
    x = torch.randn(700, 100, device=device) * 30
    x[0, :50], x[1], x[2, 7], x[3, 99], x[4] = -INF, -INF, NAN, INF, x[4] + 1e30
    with kernels_run():
        found = getattr(F, name)(x, -1)
    expected = getattr(TF, name)(x, -1)
    assert_close(found, expected, rtol=2e-6, atol=1e-37 if name != "log_softmax" else 1e-6, equal_nan=True)
    assert getattr(F, name)(x.half(), 1, dtype=torch.float32).dtype == torch.float32
    exactly(getattr(F, name)(x, 0), getattr(TF, name)(x, 0))


def test_softplus_tails(device):
    x = torch.tensor([-INF, -80, -20, 0, 19.9, 20.1, 1e30, INF, NAN], device=device, requires_grad=True)
    results = ((y, *torch.autograd.grad(y.sum(), x)) for y in (F.softplus(x), TF.softplus(x)))
    assert_close(*results, rtol=5e-7, atol=0, equal_nan=True)


def test_smooth_ops_keep_one_tensor():
    x, weight = torch.randn(300, 300, requires_grad=True), torch.randn(5, 300)
    for op in (F.softplus, F.swiglu, lambda x: F.softmax(x, 1), lambda x: accel.addcmul(x, x, x.detach() + 1)):
        assert saved_bytes(lambda op=op: op(x)) == x.nbytes
    assert saved_bytes(lambda: F.linear(x, weight)) == weight.nbytes


def test_add_n(device):
    one = torch.ones(3, device=device)
    with kernels_run(1, 1):
        exactly(accel.add_n([one.half()] + [one.half() * 2**-11] * 8), [1 + 2**-8] * 3)
    with kernels_run(1, 1):
        exactly(accel.add_n([one.sum()] * 1000), 3000)
    exactly(accel.add_n((one.long() * 2**60, one.long())), [2**60 + 1] * 3)
    assert accel.add_n([one, one.double(), one.int()]).dtype == torch.float64
    assert accel.add_n([one]).data_ptr() != one.data_ptr()
    x = torch.randn(4, 4, device=device, requires_grad=True)
    assert_same_with_gradients(accel.add_n([x, x.T, x, x[0].expand(4, 4).double()]), x + x.T + x + x[0].double(), [x])
    for bad in ([], [one[:0], one], [one, one[None]]):
        with pytest.raises(ValueError, match="tensors"):
            accel.add_n(bad)
