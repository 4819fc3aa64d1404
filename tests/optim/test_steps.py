"""What all optimizers do in a step: checking first, clipping, and loss scaling."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from accel._runtime import gate
from accel.optim import FusedAdamW, FusedSGD
from accel.optim._base import FusedOptimizer
from accel.optim._engine import Scaling

from ..support import kernels_run
from .support import (
    USUAL,
    assert_same,
    assert_unchanged,
    each_optimizer,
    each_rule,
    give_gradients,
    leaves,
    pair_of,
    params_of,
    snapshot,
    torchs,
    train,
)


def in_two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.05}]


def gradients_of(optimizer):
    return [param.grad for param in params_of(optimizer)]


def set_last(optimizer, name, value):
    optimizer.param_groups[-1][name] = value


def shrink_state(optimizer):
    state = optimizer.state[params_of(optimizer)[-1]]
    state |= {name: tensor[1:] for name, tensor in state.items() if tensor.dim()}


def expand_parameter(optimizer):
    param = params_of(optimizer)[-1]
    param.data = param.data[:1].expand(param.shape)


@each_optimizer
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda optimizer: set_last(optimizer, "lr", None), TypeError, "lr must be a number"),
        (lambda optimizer: set_last(optimizer, "weight_decay", "some"), TypeError, "weight_decay must be a number"),
        (lambda optimizer: set_last(optimizer, "lr", torch.ones(2)), ValueError, "lr must be 1-element"),
        (lambda optimizer: set_last(optimizer, "max_grad_norm", 1), ValueError, "a group cannot have"),
        (lambda optimizer: setattr(optimizer, "max_grad_norm", -1), ValueError, "max_grad_norm"),
        (lambda optimizer: setattr(params_of(optimizer)[-1], "grad", torch.ones(70, 99).to_sparse()), RuntimeError,
         "sparse"),
        (shrink_state, RuntimeError, r"in group 1 has shape \(69, 99\)"),
        (expand_parameter, RuntimeError, "expanded"),
    ],
)  # fmt: skip
def test_a_bad_last_group_leaves_the_first_unchanged(kind, spoil, error, message):
    optimizer = kind(in_two_groups(leaves()), max_grad_norm=1, **USUAL[kind])
    train(optimizer, steps=1, make_grad=lambda param: torch.randn_like(param) if param.dim() else None)
    give_gradients(optimizer)  # the first parameter has no state yet, and gets none
    spoil(optimizer)
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_unchanged(optimizer, before)


@each_optimizer
@pytest.mark.parametrize(
    ("bad", "error"),
    [({"max_grad_norm": 0}, ValueError), ({"max_grad_norm": torch.nan}, ValueError), ({"lr": "1e-3"}, TypeError),
     ({"max_grad_norm": [1]}, TypeError), ({"unscale_in_step": "no"}, TypeError)],
    ids=str,
)  # fmt: skip
def test_bad_options(kind, bad, error):
    with pytest.raises(error, match=next(iter(bad))):
        kind(leaves(), **bad)


@each_optimizer
@given(limit=st.sampled_from([0.01, 1.0, 1e6, torch.inf]), maximize=st.booleans(), size=st.integers(0, 9000))
def test_clipping_is_torchs_and_leaves_the_gradients(device, kind, limit, maximize, size):
    params = leaves(device, shapes=[size, (), (3, 700), 0])
    ours, theirs = pair_of(kind, in_two_groups(params), max_grad_norm=limit, maximize=maximize)
    for _ in range(2):
        give_gradients(ours, theirs)
        given_gradients = copy.deepcopy(gradients_of(ours))
        norm = clip_grad_norm_(params_of(theirs), limit)
        theirs.step()
        with kernels_run(4, 6):
            ours.step()
        assert_close(ours.grad_norm, norm)
        assert_close(gradients_of(ours), given_gradients, rtol=0, atol=0)
    assert_same(ours, theirs)


def test_the_norm_covers_every_kind_of_gradient():
    dtypes = torch.bfloat16, torch.float16, torch.float64, torch.cfloat, torch.float32, torch.float32
    params = [torch.zeros(50, 60, dtype=dtype) for dtype in dtypes] + [torch.zeros(9, 8)[:, ::2], torch.zeros(3)]
    optimizer = FusedSGD(params, lr=1, max_grad_norm=2)
    give_gradients(optimizer, make_grad=lambda param: 300 * torch.randn_like(param))  # squares beyond float16
    params[4].grad = torch.sparse_coo_tensor([[1, 1, 7]], 300 * torch.randn(3, 60), (50, 60), check_invariants=True)
    params[-1].grad = None
    dense = [param.grad.to_dense().to(torch.cdouble) for param in params[:-1]]
    norm = torch.cat([grad.flatten() for grad in dense]).norm()
    optimizer.step()
    assert_close(optimizer.grad_norm, norm, rtol=1e-6, atol=0)
    for param, grad in zip(params[2:], dense[2:], strict=False):
        assert_close(param.to(torch.cdouble), -2 * grad / norm, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 1e12), (torch.float32, 1e25), (torch.float32, 3e38), (torch.bfloat16, 1e30),
     (torch.float64, 1e200), (torch.float64, 1e308)],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("beside", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_huge_finite_gradients_are_clipped_like_any_other(device, dtype, size, beside, step):
    huge, other = torch.zeros(50, 200, dtype=dtype, device=device)[:, ::step], torch.zeros(9, dtype=beside).to(device)
    huge.grad, other.grad = (2 * torch.rand_like(huge) - 1) * size, torch.ones_like(other)
    huge.grad[25:] = 1  # so that chunks of both kinds are added up
    direction = huge.grad.double() / size
    optimizer = FusedSGD([huge, other], lr=1, max_grad_norm=2)
    with kernels_run(2):
        optimizer.step()
    norm = min(direction.norm().item() * size, torch.finfo(optimizer.grad_norm.dtype).max)
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-5)
    assert_close(huge, (-2 * direction / direction.norm()).to(dtype))


@each_rule
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", [3, -1], ids=["dense", "strided"])
def test_a_step_whose_norm_is_not_finite_changes_nothing(device, kind, bad, place):
    params = [*leaves(device, shapes=[3, 5, 7, 2049]), torch.randn(4, 6, device=device)[:, ::2].requires_grad_()]
    ours, theirs = pair_of(kind, in_two_groups(params), max_grad_norm=1)
    for is_spoiled in (True, False, True, False):
        give_gradients(ours, theirs)
        if is_spoiled:
            params[place].grad[-1] = bad
        else:
            clip_grad_norm_(params_of(theirs), 1)
            theirs.step()
        ours.step()
        assert ours.grad_norm.isfinite() != is_spoiled and ours.grad_norm.isnan() == (is_spoiled and bad != bad)
        assert_same(ours, theirs)


def test_an_infinite_limit_skips_nothing(device):
    optimizer = FusedSGD([weight := torch.zeros(2, device=device)], lr=1, max_grad_norm=torch.inf)
    train(optimizer, steps=1, make_grad=lambda param: param.new_tensor([1, torch.inf]))
    assert weight.tolist() == [-1, -torch.inf] and optimizer.grad_norm == torch.inf


def test_the_norm_of_no_gradients_is_zero():
    optimizer = FusedAdamW(leaves(), max_grad_norm=1)
    assert optimizer.grad_norm is None
    optimizer.step()
    assert optimizer.grad_norm == 0 and not optimizer.state


@pytest.mark.parametrize("limit", [None, 1])
def test_a_limit_for_one_group_is_refused(limit):
    """That is also how ZeroRedundancyOptimizer makes the optimizer of one rank's part."""
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        FusedAdamW([{"params": leaves(), "max_grad_norm": 1}], max_grad_norm=limit)


@pytest.mark.parametrize("at_first", [None, 1])
def test_a_limit_can_be_set_changed_or_lifted(at_first):
    optimizer = FusedSGD([weight := torch.zeros(1)], lr=1, max_grad_norm=at_first)
    for optimizer.max_grad_norm in (2, None, 3):
        train(optimizer, steps=1, make_grad=lambda param: torch.full_like(param, 10))
    assert weight.item() == pytest.approx(-15)
    assert pickle.loads(pickle.dumps(optimizer)).max_grad_norm == 3


@each_rule
def test_float32_state_of_float32_gradients_survives_a_load(kind):
    (param,) = leaves(dtype=torch.bfloat16, shapes=[9])
    param.grad_dtype = torch.float32
    param.grad = torch.randn(9)
    optimizer = kind([param], **USUAL[kind])
    optimizer.step()
    optimizer.zero_grad()
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_unchanged(optimizer, before)


@each_rule
def test_options_outlive_a_load_and_are_in_a_pickle(kind):
    optimizer = kind(leaves(), max_grad_norm=0.5, unscale_in_step=True)
    optimizer.load_state_dict(torchs(kind, leaves()).state_dict())
    for each in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        train(each, steps=1)
        assert (each.max_grad_norm, each.unscale_in_step) == (0.5, True) and each.grad_norm > 1


def scaled_steps(optimizer, overflows, device, before_step=None, init_scale=64):
    scaler = torch.amp.GradScaler(device.type, init_scale=init_scale)
    for overflow in overflows:
        optimizer.zero_grad()
        loss = sum(param.float().square().sum() for param in params_of(optimizer))
        scaler.scale(loss * (torch.inf if overflow else 1)).backward()
        if before_step:
            scaler.unscale_(optimizer)
            before_step()
        scaler.step(optimizer)
        scaler.update()


@each_rule
@pytest.mark.parametrize("unscale_in_step", [None, True])
@pytest.mark.parametrize("overflows", [(True, False, False), (True, True, False, False), (False, True, False)])
def test_grad_scaler_skips_whole_steps(device, kind, unscale_in_step, overflows):
    ours, theirs = pair_of(kind, leaves(device), unscale_in_step=unscale_in_step)
    for optimizer in (ours, theirs):
        scaled_steps(optimizer, overflows, device)
    assert_same(ours, theirs)
    assert_close(gradients_of(ours), gradients_of(theirs))


@each_rule
@pytest.mark.parametrize("scale", [64, 2.0**100])
def test_clipping_sees_unscaled_gradients(device, kind, scale):
    params = [*leaves(device), torch.randn(4, 6, device=device)[:, ::2].requires_grad_()]
    ours, theirs = pair_of(kind, params, unscale_in_step=True, max_grad_norm=1)
    norms = []
    scaled_steps(ours, (True, False, False), device, init_scale=scale)
    scaled_steps(theirs, (True, False, False), device, lambda: norms.append(clip_grad_norm_(params_of(theirs), 1)))
    assert_same(ours, theirs)
    assert_close(ours.grad_norm, norms[-1])


@each_rule
def test_a_skipped_first_step_leaves_no_state(device, kind):
    optimizer = kind(leaves(device), **USUAL[kind])
    before = snapshot(optimizer)
    optimizer.grad_scale, optimizer.found_inf = torch.ones((), device=device), torch.ones((), device=device)
    train(optimizer, steps=1)
    assert pickle.loads(pickle.dumps(optimizer)).state == {}
    train(optimizer, steps=1)
    assert_unchanged(optimizer, before)


def test_momentum_that_was_reset_starts_afresh_after_scaled_steps(device):
    ours, theirs = pair_of(FusedSGD, leaves(device), unscale_in_step=True)
    for optimizer in (ours, theirs):
        scaled_steps(optimizer, (False, False), device)
        for state in optimizer.state.values():
            state["momentum_buffer"] = None
        scaled_steps(optimizer, (True, False), device)
    assert_same(ours, theirs)


def test_a_skipped_step_with_sparse_gradients(device):
    ours, theirs = pair_of(FusedSGD, leaves(device, shapes=[(6, 3)]), weight_decay=0)
    for overflow in (True, False, True, False):
        ours.found_inf = torch.tensor(float(overflow), device=device)
        train(ours, *[theirs] * (not overflow), steps=1, make_grad=lambda p: torch.randn_like(p).relu().to_sparse(1))
    assert_close(params_of(ours), params_of(theirs))


def test_a_flag_from_a_gpu_also_stops_the_parameters_on_the_cpu():
    optimizer = FusedAdamW(leaves(shapes=[5]))
    train(optimizer)
    before, on_gpu = snapshot(optimizer), Scaling(found_inf=torch.ones(()))
    with mock.patch.object(Scaling, "of", return_value=on_gpu), kernels_run(0, 0):
        optimizer.step()
    assert_unchanged(optimizer, before)


@each_rule
def test_a_float16_model_needs_no_option(device, kind):
    params = leaves(device, torch.float16, [300])
    ours = kind(params, master_weights=True, **USUAL[kind])
    theirs = torchs(kind, [wide := params[0].detach().float()])
    wide.grad = 2 * wide
    scaled_steps(ours, (True, False), device)
    theirs.step()
    assert_close(ours.state[params[0]]["master_weight"], wide)


@each_optimizer
@pytest.mark.parametrize(
    ("dtype", "option", "unscales"),
    [(torch.float32, None, False), (torch.bfloat16, None, False), (torch.float16, None, True),
     (torch.float32, True, True), (torch.float16, False, False)],
)  # fmt: skip
def test_who_unscales(kind, dtype, option, unscales):
    optimizer = kind(leaves(), unscale_in_step=option)
    optimizer.add_param_group({"params": leaves(dtype=dtype)})
    assert optimizer._step_supports_amp_scaling is unscales  # what GradScaler and Lightning read
    optimizer.unscale_in_step = not unscales
    assert optimizer._step_supports_amp_scaling is not unscales


@contextlib.contextmanager
def nothing_read_by_the_host():
    def refuse(*_):
        raise AssertionError("a value was read")

    with mock.patch.multiple(torch.Tensor, item=refuse, tolist=refuse, __bool__=refuse, __float__=refuse):
        yield


@pytest.mark.emulator
@each_rule
@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_scaled_and_clipped_step_never_waits_for_the_device(kind, capturing, scaled):
    from .. import emulator

    ours, theirs = pair_of(kind, leaves(shapes=[5, 3000]), max_grad_norm=1)
    ours.param_groups[0]["lr"] = torch.tensor(USUAL[kind]["lr"])
    with emulator.emulating() as backend, mock.patch.object(backend, "capturing", capturing):
        assert not gate.backend_of(torch.ones(1)).on_host
        for step, overflow in enumerate((True, False, True, False)):
            give_gradients(ours, theirs)
            for grad in gradients_of(ours):
                grad *= torch.inf if overflow else 8
            if scaled:
                ours.grad_scale, ours.found_inf = torch.tensor(8.0), torch.tensor(float(overflow))
            with (
                kernels_run(*(0, 0) if capturing else (3, 3)),
                mock.patch.object(
                    FusedOptimizer, "_tensors_of", autospec=True, side_effect=FusedOptimizer._tensors_of
                ) as slow,
                nothing_read_by_the_host(),
            ):
                ours.step()
            assert slow.called == (capturing or step == 0)
            if not overflow:
                clip_grad_norm_(params_of(theirs), 1)
                theirs.step()
    assert_same(ours, theirs)


@each_rule
def test_a_compiled_step_still_runs_the_kernels(kind):
    ours, theirs = pair_of(kind, leaves())
    ours.step = torch.compile(ours.step, backend="eager")
    with kernels_run(3):
        train(ours, theirs)
    assert_same(ours, theirs)


@each_rule
def test_a_step_makes_stale_graphs_raise(kind):
    optimizer = kind(params := leaves(shapes=[5]))
    train(optimizer)
    loss = params[0].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
