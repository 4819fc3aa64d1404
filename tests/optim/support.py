"""What the tests of optimizers share."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from accel.optim import FusedAdam, FusedAdamW, FusedSGD

SHAPES = [(), (3,), (0,), (2049,), (5, 7, 3, 3), (70, 99)]
TORCHS = {FusedSGD: torch.optim.SGD, FusedAdam: torch.optim.Adam, FusedAdamW: torch.optim.AdamW}
USUAL = {
    FusedSGD: {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "dampening": 0.5},
    FusedAdam: {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3},  # a large eps, so that a gradient's scale shows
    FusedAdamW: {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3},
}
_OURS_ALONE = "master_weights", "state_bits", "max_grad_norm", "unscale_in_step"

each_optimizer = pytest.mark.parametrize("kind", TORCHS, ids=lambda kind: kind.__name__)
each_rule = pytest.mark.parametrize("kind", [FusedSGD, FusedAdamW], ids=lambda kind: kind.__name__)


def leaves(device="cpu", dtype=torch.float32, shapes=SHAPES):
    return [torch.randn(shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]


def torchs(kind, params, **settings):
    settings = {name: value for name, value in (USUAL[kind] | settings).items() if name not in _OURS_ALONE}
    return TORCHS[kind](params, foreach=False, **settings)


def pair_of(kind, params, **settings):
    """Ours, and torch's on copies of the parameters."""
    return kind(params, **USUAL[kind] | settings), torchs(kind, copy.deepcopy(params), **settings)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(*optimizers, make_grad=torch.randn_like):
    for params in zip(*map(params_of, optimizers), strict=True):
        grad = make_grad(params[0])
        for param in params:
            param.grad = None if grad is None else grad.clone().to(param.dtype)


def train(*optimizers, steps=3, make_grad=torch.randn_like):
    for _ in range(steps):
        give_gradients(*optimizers, make_grad=make_grad)
        for optimizer in optimizers:
            optimizer.step()


def assert_same(ours, theirs, **tolerance):
    assert_close(params_of(ours), params_of(theirs), **tolerance)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False, **tolerance)


def snapshot(optimizer):
    return copy.deepcopy((params_of(optimizer), optimizer.state_dict()["state"]))


def assert_unchanged(optimizer, before):
    assert_close(snapshot(optimizer), before, rtol=0, atol=0)


@contextlib.contextmanager
def stepped_early(optimizer):
    """A list that gets the parameters which are stepped while a backward runs."""
    found, step = [], optimizer._step_parameters

    def spy(by_group, **options):
        by_group = list(by_group)
        if torch._C._current_graph_task_id() >= 0:
            found.extend(param for _, params in by_group for param in params)
        step(by_group, **options)

    with mock.patch.object(optimizer, "_step_parameters", spy):
        yield found


def packed_pair(kind, params, **settings):
    """Ours with 8 bits, torch's on copies in float32 or wider, and the values that both start from."""
    start = [param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True) for param in params]
    theirs = torchs(kind, [each.clone().requires_grad_() for each in start], **settings)
    return kind(params, state_bits=8, **USUAL[kind] | settings), theirs, start


def in_floats(optimizer):
    """An optimizer of the same parameters, with that one's state unpacked."""
    (other := type(optimizer)(params_of(optimizer))).load_state_dict(optimizer.state_dict())
    return other


def assert_moved_alike(ours, theirs, start, only=..., error=0.02):
    """Where a parameter has a master, that is what counts."""
    state = in_floats(ours).state
    for param, expected, first in zip(params_of(ours), params_of(theirs), start, strict=True):
        found = state[param].get("master_weight", param)
        assert (found - expected)[only].norm() <= error * (expected - first)[only].norm()
        assert torch.equal(found.to(param.dtype)[only], param[only])
