"""A double backward reaches an op's input, as torch's does, though the op has not kept it."""

import weakref

import pytest
import torch
import torch.nn.functional as TF

from accel._ops.masked import function as masked
from accel._rules import masked as rules
from accel._runtime.layout import Layout

from ..cases import F
from ..support import kernels_run, peak_bytes

CALLS = {
    "plain": lambda f, x: f.relu(x),
    "transposed": lambda f, x: f.leaky_relu(x.mT),
    "no dims": lambda f, x: f.hardtanh(x.sum()),
    "in place": lambda f, x: f.relu_(x),
    "in place on a view": lambda f, x: f.relu_(x[1]),
    "max-pool": lambda f, x: f.max_pool1d(x, 2),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_input_gets_zeros(device, call):
    x, shift, weight = (torch.randn(2, 4, 6, device=device, requires_grad=True) for _ in range(3))

    def penalty_gradients(functions):
        (grad,) = torch.autograd.grad(call(functions, x + shift).sum() * weight.sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [shift, weight])

    with kernels_run(2):
        torch.testing.assert_close(penalty_gradients(F), penalty_gradients(TF))


def test_a_leaf_gets_zeros():
    x, weight = torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True)
    (grad,) = torch.autograd.grad(F.relu(x), x, weight, create_graph=True)
    assert torch.autograd.grad(grad.sum(), x)[0].tolist() == [0] * 5


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T], ids=["contiguous", "transposed"])
def test_a_link_neither_copies_nor_keeps_the_input(view):
    inputs = [view(torch.randn(200, 300, requires_grad=True) * 1)]
    assert peak_bytes(lambda: F.relu_(inputs[0])) <= inputs[0].nbytes / 32
    storage = weakref.ref(inputs[0].untyped_storage())
    result = F.relu(inputs.pop())
    assert storage() is None and result.grad_fn


def test_a_node_saves_the_planes_and_nothing_else(device):
    x = torch.randn(7, 9, device=device, requires_grad=True).T
    y = F.abs(x)
    with kernels_run():
        planes = masked.masks_of(x.contiguous(), rules.absolute, (), Layout.of(y))
    assert y.grad_fn.call.layout == Layout.of(y)
    torch.testing.assert_close(y.grad_fn.saved_tensors, planes)
