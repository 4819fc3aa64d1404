"""Steps with `state_bits=8`, against torch's optimizers in float32."""

import contextlib
import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from accel._runtime import gate
from accel.optim import FusedAdam, FusedAdamW, FusedSGD

from ..support import kernels_run, peak_bytes
from .support import (
    USUAL,
    assert_moved_alike,
    assert_same,
    assert_unchanged,
    each_optimizer,
    each_rule,
    give_gradients,
    in_floats,
    leaves,
    packed_pair,
    params_of,
    snapshot,
    train,
)

LARGE = [(4096,), (67, 67), (5, 37, 5, 5)]
WAYS = [
    (FusedAdamW, torch.float32, {}),
    (FusedAdam, torch.float16, {"amsgrad": True, "master_weights": True, "maximize": True}),
    (FusedAdamW, torch.bfloat16, {"master_weights": True}),
    (FusedSGD, torch.float64, {}),
    (FusedSGD, torch.bfloat16, {"master_weights": True, "momentum": 0}),
]
each_way = pytest.mark.parametrize(("kind", "dtype", "settings"), WAYS, ids=str)


@contextlib.contextmanager
def without_kernels():
    with mock.patch.object(gate, "is_open", lambda device: False), kernels_run(0, 0):
        yield


def sixteenths(param):
    """Every dtype holds them exactly."""
    return (torch.randn_like(param) * 16).round() / 16


@each_way
def test_it_follows_torch_in_one_pass(device, kind, dtype, settings):
    ours, theirs, start = packed_pair(kind, leaves(device, dtype, LARGE), **settings)
    with kernels_run(2 * 10, 2 * 10):  # the other one counts the step
        train(ours, theirs, steps=10, make_grad=sixteenths)
    assert_moved_alike(ours, theirs, start)
    for param, state in ours.state.items():
        assert {each.itemsize for each in state.values() if each.numel() >= param.numel()} == {1}


@each_way
def test_kernels_give_what_torchs_ops_give(device, kind, dtype, settings):
    """From the same state. A last bit of difference before rounding changes a code or a scale now and then."""
    ours = kind(leaves(device, dtype, LARGE), state_bits=8, **USUAL[kind] | settings)
    train(ours)
    give_gradients(ours, fallback := copy.deepcopy(ours))
    with kernels_run():
        ours.step()
    with without_kernels():
        fallback.step()
    assert_close(params_of(ours), params_of(fallback), **({"rtol": 0, "atol": 1e-6} if dtype == torch.float64 else {}))
    for found, expected in zip(ours.state.values(), fallback.state.values(), strict=True):
        assert found.keys() == expected.keys()
        assert all((found[key] != expected[key]).float().mean() < 0.02 for key in found)


def test_the_heaviest_kernel_keeps_to_its_registers(gpu):
    """The emulator fails a kernel that does not. Here the host knows neither the rate, the scale nor the clipping."""
    settings = {"amsgrad": True, "master_weights": True, "max_grad_norm": 1.0, "lr": torch.tensor(0.01, device=gpu)}
    ours = FusedAdam(leaves(gpu, torch.float16, LARGE), state_bits=8, **USUAL[FusedAdam] | settings)
    ours.grad_scale, start = torch.tensor(4.0, device=gpu), snapshot(ours)[0]
    with kernels_run(3):
        train(ours, steps=1)
    assert not any(map(torch.equal, params_of(ours), start))


@given(
    st.sampled_from(WAYS[:3]), st.lists(st.integers(2, 40), min_size=0, max_size=2), st.integers(0, 200),
    st.integers(-8, 2), st.booleans(), st.randoms(),
)  # fmt: skip
def test_any_shape_layout_and_size_of_gradients(way, sizes, extra, exponent, has_kernels, random):
    kind, dtype, settings = way
    shape = [*sizes, 4096 // math.prod(sizes) + 1 + extra]
    param = torch.randn(shape).to(dtype).permute(random.sample(range(len(shape)), len(shape))).requires_grad_()
    ours, theirs, start = packed_pair(kind, [param], eps=1e-12, **settings)
    with kernels_run() if has_kernels else without_kernels():
        train(ours, theirs, steps=4, make_grad=lambda param: sixteenths(param).contiguous() * 2.0**exponent)
    assert_moved_alike(ours, theirs, start)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_strided_parameter_and_one_of_several_slices(has_kernels):
    whole = torch.randn(300, 700)
    ours, theirs, start = packed_pair(FusedAdamW, [whole[:, ::2].requires_grad_()])
    others = whole[:, 1::2].clone()
    with kernels_run() if has_kernels else without_kernels():
        train(ours, theirs)
    assert_moved_alike(ours, theirs, start)
    assert torch.equal(whole[:, 1::2], others)


@pytest.mark.parametrize(
    ("kind", "dtype", "settings", "most"),
    [(*WAYS[0], 2.13), (*WAYS[2], 3.13), (FusedSGD, torch.float32, {}, 1.07), (*WAYS[4], 1.01)],
)
def test_no_float_copy_of_the_state_is_ever_made(kind, dtype, settings, most):
    optimizer = kind(params := leaves("cpu", dtype, [(2048, 2048)]), state_bits=8, **USUAL[kind] | settings)
    give_gradients(optimizer)
    assert peak_bytes(lambda: (optimizer.step(), optimizer.state_dict())) <= most * params[0].numel()
    with without_kernels():
        assert peak_bytes(optimizer.step) <= 1.5 * params[0].numel()


@each_rule
def test_it_is_set_for_each_group_and_small_tensors_keep_float32(kind):
    small, large, plain, other = leaves("cpu", torch.bfloat16, [(4095,), (4096,), (4096,), (4096,)])
    ours = kind([{"params": [small, large]}, {"params": [plain], "state_bits": None}], state_bits=8, **USUAL[kind])
    by_group = kind([{"params": [other], "state_bits": np.int64(8)}], **USUAL[kind])
    train(ours), train(by_group)

    def sizes(optimizer, param):
        return {each.itemsize for each in optimizer.state[param].values() if each.shape == param.shape}

    assert [sizes(ours, each) for each in (small, large, plain)] + [sizes(by_group, other)] == [{4}, {1}, {2}, {1}]
    assert type(by_group.param_groups[0]["state_bits"]) is int


@each_rule
def test_the_usual_step_checks_no_parameter_by_itself(kind):
    train(optimizer := kind(leaves(shapes=[(9,), *LARGE, (4095,)]), state_bits=8, **USUAL[kind]), steps=1)
    with mock.patch.object(optimizer, "_tensors_of", side_effect=AssertionError), kernels_run(3, 4):
        train(optimizer, steps=1)


@each_optimizer
@pytest.mark.parametrize("bits", [4, 16, 32, 0, True, 8.0, "8", torch.uint8])
def test_any_other_width_raises(kind, bits):
    params = leaves(shapes=LARGE)
    train(optimizer := kind([{"params": [param]} for param in params[:2]], **USUAL[kind]), steps=1)
    before, refused = snapshot(optimizer), pytest.raises(ValueError, match="state_bits must be 8")
    with refused:
        kind(params, state_bits=bits)
    with refused:
        optimizer.add_param_group({"params": params[2:], "state_bits": bits})
    optimizer.param_groups[0]["state_bits"] = bits
    with refused:
        optimizer.step()
    with refused, optimizer.step_in_backward():
        (params[0].sin().sum() * params[1]).sum().backward()  # the other group is complete first
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("exp_avg_codes", lambda each: each[:-1]), ("exp_avg_codes", torch.Tensor.float),
        ("exp_avg_codes", torch.Tensor.byte), ("exp_avg_sq_codes", torch.Tensor.char),
        ("exp_avg_scales_by_rank", lambda each: each[:-1]), ("exp_avg_scales_by_rank", torch.Tensor.half),
        ("exp_avg_sq_scales_by_rank", lambda each: None),
    ],
)  # fmt: skip
def test_state_that_was_tampered_with_raises_before_anything_changes(key, damage, in_backward):
    train(optimizer := FusedAdamW(params := leaves(shapes=LARGE), state_bits=8))
    optimizer.state[params[0]][key] = damage(optimizer.state[params[0]][key])
    before = snapshot(optimizer)
    with (
        pytest.raises(ValueError, match=key),
        optimizer.step_in_backward() if in_backward else contextlib.nullcontext(),
    ):
        sum(param.sum() for param in params).backward()
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(("kind", "dtype", "settings"), WAYS[::2] + WAYS[3:4], ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_gradient_that_is_not_finite_spoils_no_other_weight(device, kind, dtype, settings, bad):
    ours, theirs, start = packed_pair(kind, leaves(device, dtype, LARGE[1:2]), **settings)
    is_bad = torch.rand_like(start[0]) < 0.02
    train(ours, theirs, make_grad=sixteenths)
    train(ours, theirs, steps=1, make_grad=lambda param: sixteenths(param).masked_fill(is_bad, bad))
    train(ours, theirs, make_grad=sixteenths)
    assert torch.equal(~params_of(ours)[0].isfinite(), is_bad)
    assert_moved_alike(ours, theirs, start, only=~is_bad)


@pytest.mark.parametrize("huge", [1e19, 1e30])
def test_nor_does_one_whose_square_overflows(huge):
    ours, theirs, start = packed_pair(FusedAdamW, leaves(shapes=LARGE[1:2]))
    is_bad = torch.rand_like(start[0]) < 0.02
    train(ours, theirs, steps=1, make_grad=lambda param: sixteenths(param).masked_fill(is_bad, huge))
    train(ours, theirs)
    assert params_of(ours)[0].isfinite().all()
    assert_moved_alike(ours, theirs, start, only=~is_bad)


def test_gradients_a_million_times_apart_move_their_weights_alike():
    ours, theirs, start = packed_pair(FusedAdamW, leaves(shapes=[(4096,)]), eps=1e-12, weight_decay=0)
    sizes = torch.logspace(-6, 0, 32).repeat(128)
    train(ours, theirs, steps=200, make_grad=lambda param: (torch.randn_like(param) + 0.2) * sizes)
    assert_moved_alike(ours, theirs, start, only=sizes < 1e-5, error=0.25)


def test_a_second_moment_decays_by_changes_below_its_spacing():
    ours, theirs, _ = packed_pair(FusedAdamW, leaves(shapes=[(4096,)]))
    train(ours, theirs, steps=1, make_grad=lambda param: torch.logspace(-3, 0, 32).repeat(128))
    train(ours, theirs, steps=1000, make_grad=torch.zeros_like)
    found, expected = (next(iter(each.state.values()))["exp_avg_sq"] for each in (in_floats(ours), theirs))
    assert (found / expected).mean() == pytest.approx(1, abs=0.15)  # 2.7 if it stood still


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_updates_below_the_corrections_spacing_add_up(dtype):
    param = (torch.rand(4096) + 1).to(dtype).requires_grad_()
    lr = torch.finfo(dtype).eps / 256 / 4
    ours, theirs, start = packed_pair(FusedSGD, [param], lr=lr, momentum=0, weight_decay=0, master_weights=True)
    train(ours, theirs, steps=1024, make_grad=torch.ones_like)
    assert_moved_alike(ours, theirs, start, error=0.07)
    assert (param != start[0]).all()


def test_your_value_wins_over_its_correction(device):
    train(ours := FusedAdamW(leaves(device, torch.bfloat16, LARGE), state_bits=8, master_weights=True))
    values = [torch.randn_like(param).mul(3).round() for param in params_of(ours)]
    for param, value in zip(params_of(ours), values, strict=True):
        param.data.copy_(value)
    ours.param_groups[0]["lr"] = 0
    train(ours)
    assert_close(params_of(ours), values, rtol=0, atol=0)


@each_rule
@pytest.mark.parametrize("has_kernels", [True, False])
def test_clipping_and_loss_scaling(kind, has_kernels):
    ours, theirs, start = packed_pair(kind, leaves(shapes=LARGE), max_grad_norm=5.0)
    for _ in range(3):
        give_gradients(ours, theirs)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 5.0)
        theirs.step()
        ours.grad_scale, unscaled = torch.tensor(64.0), [param.grad.clone() for param in params_of(ours)]
        torch._foreach_mul_([param.grad for param in params_of(ours)], 64)
        with kernels_run() if has_kernels else without_kernels():
            ours.step()
        assert_close((ours.grad_norm, [param.grad for param in params_of(ours)]), (norm, unscaled))
    assert_moved_alike(ours, theirs, start)


@each_rule
@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_step_that_only_the_device_knows_to_skip_changes_nothing(kind, has_kernels):
    ours = kind(leaves(shapes=LARGE), state_bits=8, max_grad_norm=5.0, **USUAL[kind])
    unskipped = copy.deepcopy(ours)
    with mock.patch.object(kind, "_runs_ahead", return_value=True):
        for _ in range(2):
            before = snapshot(ours)
            with kernels_run() if has_kernels else without_kernels():
                train(ours, steps=1, make_grad=lambda param: torch.full_like(param, math.inf))
                assert_unchanged(ours, before)
                train(ours, unskipped)
    assert_same(ours, unskipped, rtol=0, atol=0)


def test_on_the_meta_device_it_shows_the_size_of_the_state():
    train(ours := FusedAdamW(leaves("meta", torch.bfloat16, [(64, 64)]), state_bits=8, master_weights=True), steps=2)
    assert sum(each.nbytes for state in ours.state.values() for each in state.values()) == 3.125 * 4096 + 4 + 16


def test_sparse_gradients():
    ours, theirs, start = packed_pair(FusedSGD, leaves(shapes=[(128, 64)]), weight_decay=0)
    with kernels_run():
        train(ours, theirs, make_grad=lambda param: (sixteenths(param) * (torch.rand(128, 1) < 0.3)).to_sparse(1))
    assert_moved_alike(ours, theirs, start)
    with pytest.raises(RuntimeError, match="sparse gradients"):
        FusedAdamW(params_of(ours), state_bits=8).step()


def test_complex_state_stays_in_floats_and_says_so():
    ours, theirs, _ = packed_pair(FusedAdamW, leaves(dtype=torch.complex64, shapes=LARGE[:1]))
    with pytest.warns(UserWarning, match="complex parameters") as caught:
        train(ours, theirs)
    assert len(caught) == 1
    assert_close(params_of(ours), params_of(theirs))


def test_momentum_and_masters_may_be_turned_on_later():
    ours, theirs, start = packed_pair(FusedSGD, leaves("cpu", torch.bfloat16, LARGE), momentum=0, master_weights=True)
    train(ours, theirs, make_grad=sixteenths)
    ours.param_groups[0]["momentum"] = theirs.param_groups[0]["momentum"] = 0.9
    train(ours, theirs, make_grad=sixteenths)
    assert_moved_alike(ours, theirs, start)
    train(ours := FusedAdamW(params_of(ours), state_bits=8))
    ours.param_groups[0]["master_weights"] = True
    train(ours)
    assert all(state["master_correction"].any() and state["step"] == 6 for state in ours.state.values())


@each_rule
def test_stepping_in_backward_gives_the_same_bits(kind):
    lean = kind(leaves(shapes=LARGE * 2), state_bits=8, **USUAL[kind])
    ordinary = copy.deepcopy(lean)
    for _ in range(3):
        with lean.step_in_backward():
            sum(param.sin().sum() for param in params_of(lean)).backward()
        sum(param.sin().sum() for param in params_of(ordinary)).backward()
        ordinary.step(), ordinary.zero_grad()
    assert_same(lean, ordinary, rtol=0, atol=0)
