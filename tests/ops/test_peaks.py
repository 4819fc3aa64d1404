"""No masked op copies an operand, so its peak is at most torch's and its own bits."""

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st

from accel._runtime.edge_cases import CLAMP_PASSES_AT_A_TENSOR

from ..cases import F
from ..support import kernels_run, peak_bytes, using_threads
from .test_functions import assert_same_with_gradients
from .test_masked import exactly

SHAPE = (256, 32, 16)


class Torch:
    def __getattr__(self, name):
        return getattr(TF, name, None) or getattr(torch, name, None) or getattr(torch.Tensor, name)


class Operands:
    def __init__(self):
        self.low, self.high = torch.randn(32, 1), torch.randn(16)
        self.learnt = [torch.randn(shape, requires_grad=True) for shape in [(32, 1), (16,), (), SHAPE]]
        self.column, self.row, self.number, self.full = self.learnt
        self.mask, self.all = torch.rand(SHAPE) < 0.5, torch.ones(SHAPE, dtype=torch.bool)
        self.reversed_mask = torch.rand(SHAPE[::-1]).permute(2, 1, 0) < 0.5


CALLS = {
    "clamp": lambda f, x, o: f.clamp(x, o.low, o.high),
    "clamp to learnt bounds": lambda f, x, o: f.clamp(x, o.column, o.row),
    "clamp_": lambda f, x, o: f.clamp_(x, o.low, o.high),
    "clamp_ on a slice": lambda f, x, o: f.clamp_(x[..., 1:], o.column),
    "maximum across layouts": lambda f, x, o: f.maximum(x.mT, o.full.view(256, 16, 32)),
    "minimum of two broadcasts": lambda f, x, o: f.minimum(x[..., :1], o.row),
    "relu_ on a slice": lambda f, x, o: f.relu_(x[..., 1:]),
    "rrelu_ transposed": lambda f, x, o: f.rrelu_(x.mT),
    "where": lambda f, x, o: f.where(o.reversed_mask, x, o.row),
    "masked_fill_ with a tensor": lambda f, x, o: f.masked_fill_(x, o.reversed_mask, o.number),
    "masked_fill_ with its own element": lambda f, x, o: f.masked_fill_(x, o.mask, x.detach()[0, 0, 0]),
    "masked_fill_ on a slice": lambda f, x, o: f.masked_fill_(x[..., 1:], o.mask[..., 1:], 1.0),
    "masked_select": lambda f, x, o: f.masked_select(x, o.mask),
    "masked_scatter": lambda f, x, o: f.masked_scatter(x, o.all, o.full),
    "masked_scatter_": lambda f, x, o: f.masked_scatter_(x, o.mask, o.full.detach()),
    "masked_scatter_ on a slice": lambda f, x, o: f.masked_scatter_(x[..., 1:], o.low > 0, o.full),
}


def peaks(call, functions, operands):
    """Of forward, and of both passes with a dense gradient and with an expanded one."""
    leaf, results = torch.randn(SHAPE, requires_grad=True), []
    x, inputs = leaf.clone(), [leaf, *operands.learnt]
    found = [peak_bytes(lambda: results.append(call(functions, x, operands)))]
    for grad in (torch.randn_like(results[0]), torch.ones(()).expand_as(results[0])):
        x = leaf.clone()

        def step(x=x, grad=grad):
            torch.autograd.grad(call(functions, x, operands), inputs, grad, allow_unused=True)

        found.append(peak_bytes(step))
    return found


with_two_bounds = pytest.mark.skipif(not CLAMP_PASSES_AT_A_TENSOR, reason="from torch 2.14 on, the call is torch's")
TWO_BOUNDS = "clamp", "clamp to learnt bounds", "clamp_"


@pytest.mark.parametrize("name", [pytest.param(name, marks=[with_two_bounds] * (name in TWO_BOUNDS)) for name in CALLS])
def test_the_peak_is_not_above_torchs(name):
    call = CALLS[name]
    operands, two_bits_and_scalars = Operands(), torch.Size(SHAPE).numel() // 4 + 4096
    with using_threads(1), kernels_run():  # with more, torch's masked_select takes 16 bytes an element
        for ours, theirs in zip(peaks(call, F, operands), peaks(call, Torch(), operands), strict=True):
            assert ours <= theirs + two_bits_and_scalars


@with_two_bounds
def test_learnt_bounds_add_no_full_gradient_to_the_peak():
    x, operands, grad = torch.randn(SHAPE, requires_grad=True), Operands(), torch.randn(SHAPE)
    y = F.clamp(x, operands.column, operands.row)
    assert peak_bytes(lambda: y.backward(grad)) < 1.1 * x.nbytes


@with_two_bounds
def test_clamp_in_place_copies_nothing():
    x, operands = torch.randn(SHAPE, requires_grad=True).clone(), Operands()
    assert peak_bytes(lambda: F.clamp_(x, operands.low, operands.high)) < 0.1 * x.nbytes


@given(st.data())
def test_bounds_broadcast_in_any_order_of_dims(device, data):
    shape = data.draw(st.sampled_from([(3, 37), (37, 3), (2, 1100)]))

    def operand():
        sizes = data.draw(st.sampled_from([shape, shape[1:], (shape[0], 1)]))
        order = data.draw(st.permutations(range(len(sizes))))
        return torch.empty_permuted(sizes, order, device=device).normal_().requires_grad_()

    inputs = [operand(), operand()]
    with kernels_run(3):
        assert_same_with_gradients(F.maximum(*inputs), torch.maximum(*inputs), inputs)


def test_a_write_to_a_slice_touches_nothing_else(device):
    x, low = torch.randn(5, 7, 40, device=device, requires_grad=True), torch.randn(3, 1, device=device)
    for call in (lambda f, y: f.relu_(y[1:, 1::2, 3:]), lambda f, y: f.clamp_(y[:, 2:5, ::3], low)):
        found, expected = x * 1, x * 1
        with kernels_run(1, 1):
            call(F, found)
        call(Torch(), expected)
        assert_same_with_gradients(found, expected, [x])


def test_what_the_write_would_change_is_read_first(device):
    x = torch.linspace(9, -9, 5000, device=device, requires_grad=True)
    y = x.view(50, 100) * 1
    exactly(F.clamp_(y[1:], y[:-1]), x.view(50, 100)[:-1])
    exactly(F.masked_fill_(y := x * 1, x < 0, y[0]), x.masked_fill(x < 0, 9))
    exactly(F.masked_scatter_(y := x * 1, x < 1, y), x.masked_scatter(x < 1, x))
    windows = (x * 1).unfold(0, 4, 2)  # each element twice
    exactly(F.leaky_relu_(windows, 0.5), TF.leaky_relu(x, 0.5).unfold(0, 4, 2))


def test_gradients_made_in_pieces(device):
    inputs = [torch.randn(size, device=device, requires_grad=True) for size in (50_000, 40_000)]
    mask = torch.rand(50_000, device=device) < 0.5
    assert_same_with_gradients(*(f.masked_scatter_(inputs[0] * 1, mask, inputs[1]) for f in (F, Torch())), inputs)
    with kernels_run(2):
        assert_same_with_gradients(*(f.masked_select(inputs[0], mask) for f in (F, torch)), inputs[:1])


def test_a_write_that_only_a_bound_makes_autograd_refuse_changes_nothing():
    piece = torch.zeros(2, 3).unbind()[0]
    with pytest.raises(RuntimeError, match="view"):
        F.clamp_(piece, torch.ones(3, requires_grad=True))
    exactly(piece, [0] * 3)
