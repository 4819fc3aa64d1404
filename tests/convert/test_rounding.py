"""A rebuilt tensor is right to rounding. These are the places where rounding could grow into a wrong gradient."""

import pytest
import torch
import torch.nn.functional as TF
from torch import nn

import accel

from .support import Lambda, assert_follows, shaken, share

NORMS = {
    "layer": lambda: nn.LayerNorm(64),
    "group": lambda: nn.GroupNorm(2, 8),
    "batch": lambda: nn.BatchNorm1d(8),
    "instance": lambda: nn.InstanceNorm1d(8, affine=True),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_norms_with_half_type_weights_are_rebuilt_exactly(norm, dtype):
    model = shaken(Lambda(lambda m, x: m.last(m.norm(x + 0)), norm=NORMS[norm](), last=nn.Linear(64, 64))).to(dtype)
    for mean in (0, 50):  # the first passes any check that is made once
        x = (torch.randn(16, 8, 64) + mean).to(dtype)
        assert_follows(model, x, lambda model, x: model(x).sum().backward(), rtol=0, atol=0)
        model.zero_grad()
    assert share(model, x.requires_grad_()) < 0.65


@pytest.mark.parametrize("steep", [lambda h: h.pow(0.5), lambda h: h**-1, lambda h: h.new_ones(1) / h, lambda h: h**h])
def test_roots_and_quotients_keep_their_operand(steep):
    model = Lambda(lambda m, x: steep(TF.layer_norm(x, (64,)).relu()).sum())
    x = torch.randn(128, 64, requires_grad=True)
    assert accel.memory_report(model, x).accel_bytes >= x.nbytes


def test_a_square_takes_a_rebuilt_operand():
    model, x = Lambda(lambda m, x: TF.layer_norm(x, (64,)).pow(2).sum()), torch.randn(128, 64, requires_grad=True)
    assert accel.memory_report(model, x).accel_bytes < 0.1 * x.nbytes


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_numbers_are_rounded_to_a_half_type_where_torch_rounds_them(wrap):
    def forward(m, x):
        return m.last((wrap(1.003) * x.sigmoid() + wrap(100.3)).sub(wrap(100.1)) * wrap(1.003) / wrap(0.997))

    model = Lambda(forward, last=nn.Linear(64, 64)).bfloat16()
    assert_follows(model, torch.randn(128, 64).bfloat16(), rtol=0, atol=0)


KINKS = {  # an op whose slope jumps, and where
    "selu": (TF.selu, 0),
    "elu": (lambda h: TF.elu(h, 0.1), 0),
    "hardswish": (TF.hardswish, 3),
    "hardswish_below": (TF.hardswish, -3),
    "softplus": (lambda h: TF.softplus(h, threshold=1), 1),
    "fractional_power": (lambda h: h.pow(2.5).nan_to_num(), 0),
}


@pytest.mark.parametrize("name", KINKS)
def test_a_rebuilt_value_does_not_cross_a_kink(name):
    activation, kink = KINKS[name]
    layers = {"first": nn.Conv2d(3, 32, 1), "norm": nn.GroupNorm(32, 32), "last": nn.Conv2d(32, 2, 3)}
    model = Lambda(lambda m, x: m.last(activation(m.norm(m.first(x)))), **layers).double()
    nn.init.constant_(model.norm.bias, kink)
    x = torch.randn(4, 3, 16, 16, dtype=torch.float64)
    x[:2] = 0  # the norm of a blank image lands on the kink, to rounding
    assert_follows(model, x, rtol=1e-6, atol=1e-6, equal_nan=True)


WIDE_STRETCHES = {
    "sum": lambda h: (h.double() + 1e9 - 1e9).float(),
    "product": lambda h: ((h.double() * h.double() + 1) * 1e60 / 1e60 - 1).float(),
    "cancelling_products": lambda h: ((h.double() * h.double() - (h * h).double()) * 1e7).float(),
    "half_types": lambda h: (h.bfloat16().double() * 1e9 + 1 - h.bfloat16().double() * 1e9).float(),
    "zero_dims": lambda h: h + h.new_tensor(2**24 + 1, dtype=torch.float64) - 2**24,
}


@pytest.mark.parametrize("name", WIDE_STRETCHES)
def test_each_step_is_rebuilt_in_its_own_precision(name, device):
    def forward(m, x):
        return m.last(WIDE_STRETCHES[name](m.first(x).tanh()))

    model = Lambda(forward, first=nn.Linear(64, 64), last=nn.Linear(64, 64)).to(device)
    assert_follows(model, torch.randn(128, 64, device=device), rtol=0, atol=0)
