"""A rebuilt tensor is right to rounding. These are the places where rounding could grow into a wrong gradient."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from torch import nn

import accel
from accel._convert.ops import norms
from accel._core import operands

from ..support import kernels_run, using_threads
from .support import Lambda, assert_follows, shaken, share

NORMS = {
    "layer": lambda: nn.LayerNorm(64),
    "group": lambda: nn.GroupNorm(2, 8),
    "batch": lambda: nn.BatchNorm1d(8),
    "instance": lambda: nn.InstanceNorm1d(8, affine=True),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", NORMS)
def test_each_norm_is_rebuilt_by_its_formula(norm, training, device):
    model = shaken(Lambda(lambda m, x: m.last(m.norm(x)), norm=NORMS[norm](), last=nn.Linear(64, 64)))
    model, x = model.train(training).to(device), torch.randn(16, 8, 64, device=device)
    loss = accel.convert(copy.deepcopy(model))(x.clone().requires_grad_()).sum()
    with kernels_run(1):
        loss.backward()
    assert_follows(model, x, most=0.1, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_norms_with_half_type_weights_are_rebuilt_exactly(norm, dtype):
    model = shaken(Lambda(lambda m, x: m.last(m.norm(x + 0)), norm=NORMS[norm](), last=nn.Linear(64, 64))).to(dtype)
    for mean in (0, 50):  # the first passes any check that is made once
        x = (torch.randn(16, 8, 64) + mean).to(dtype)
        assert_follows(model, x, lambda model, x: model(x).sum().backward(), rtol=0, atol=0)
        model.zero_grad()
    assert share(model, x.requires_grad_()) < 0.65


FRAGILE = {  # each would turn one ulp into much more
    "amax": lambda h: h.amax((1, 2)),
    "max": lambda h: h.max(),
    "median": lambda h: h.median(),
    "largest_norm": lambda h: torch.linalg.vector_norm(h, torch.inf, -1),
    "root": lambda h: (h.abs() + 1e-30).pow(0.5),
    "quotient": lambda h: h.new_ones(1) / h,
    "floor": lambda h: (h * 1e7).floor() * h,
    "threshold": lambda h: TF.threshold(h, h[0, 0, 0].item(), 5).sin(),
}


@pytest.mark.parametrize("name", FRAGILE)
def test_a_node_that_is_not_smooth_gets_the_very_bits(name, device):
    model = shaken(Lambda(lambda m, x: FRAGILE[name](m.norm(x)).flatten(), norm=nn.GroupNorm(2, 8))).to(device)
    assert_follows(model, torch.randn(16, 8, 64, device=device) + 3, most=0.7, rtol=0, atol=0)


def test_a_later_demand_for_the_very_bits_is_met_too():
    def forward(m, x):
        h = m.norm(x)
        return h.square().sum((1, 2)) * 0 + (h * 2).amax((1, 2))

    assert_follows(shaken(Lambda(forward, norm=nn.GroupNorm(2, 8))), torch.randn(16, 8, 64) + 3, rtol=0, atol=0)


def test_a_tensor_that_was_rebuilt_early_is_not_taken_for_exact():
    def forward(m, x):
        h = m.norm(source := x + 0)
        squares, doubled = h.square().sum((1, 2)), h * 2
        del h
        source.data.sum()  # from here on, a rebuilt `h` is held
        return squares * 0 + doubled.amax((1, 2))

    model = shaken(Lambda(forward, norm=nn.GroupNorm(2, 8)))
    assert_follows(model, torch.randn(16, 8, 64) + 3, most=None, rtol=0, atol=0)


def test_a_replay_runs_on_as_many_threads_as_forward_did():
    def use(model, x):
        with using_threads(1):
            y = model(x)
        with using_threads(3):
            y.sum().backward()

    model = Lambda(lambda m, x: TF.softplus(x.sigmoid().pow(1.7)).view(-1, 1).amax(1))
    assert_follows(model, torch.randn(1009, 101), use, rtol=1e-5, atol=1e-7)


def test_a_norm_whose_statistics_are_not_as_expected_is_made_again_by_torch(monkeypatch):
    monkeypatch.setattr(operands, "trusted_formulas", set())
    monkeypatch.setattr(norms, "normalise", lambda x, mean, rstd, *_: (x - mean) / rstd)
    model = Lambda(lambda m, x: m.last(TF.layer_norm(x, (64,))), last=nn.Linear(64, 64))
    assert_follows(model, torch.randn(128, 64) * 2, most=0.1, rtol=0, atol=0)


def test_a_smooth_node_takes_a_fused_rebuild():
    model, x = Lambda(lambda m, x: TF.layer_norm(x, (64,)).pow(2).sum()), torch.randn(128, 64, requires_grad=True)
    with kernels_run(1, 1):
        accel.convert(model)(x).backward()
    assert accel.memory_report(model, x, advise=False).accel_bytes < 0.1 * x.nbytes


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
    "round_trip": lambda h: (h.double() * (1 + 2**-30)).float(),
    "zero_dims": lambda h: h + h.new_tensor(2**24 + 1, dtype=torch.float64) - 2**24,
    "zero_dims_beside_a_half_type": lambda h: (h.bfloat16() + h.new_tensor(1.003)).float(),
    "integers": lambda h: h * torch.arange(64, dtype=torch.int32, device=h.device),
}


@pytest.mark.parametrize("name", WIDE_STRETCHES)
def test_each_step_is_rebuilt_in_its_own_precision(name, device):
    def forward(m, x):
        h = m.first(x).tanh()
        return m.last(WIDE_STRETCHES[name](h)) + m.last(h * 2)

    model = Lambda(forward, first=nn.Linear(64, 64), last=nn.Linear(64, 64)).to(device)
    assert_follows(model, torch.randn(128, 64, device=device), rtol=0, atol=0)
