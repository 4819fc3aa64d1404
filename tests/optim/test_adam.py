import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from accel.optim import FusedAdam, FusedAdamW

from ..support import kernels_run
from .support import USUAL, assert_same, assert_unchanged, leaves, pair_of, params_of, snapshot, torchs, train

both = pytest.mark.parametrize("kind", [FusedAdam, FusedAdamW], ids=lambda kind: kind.__name__)


def steps_of(optimizer):
    return [float(optimizer.state.get(param, {}).get("step", 0)) for param in params_of(optimizer)]


@given(
    kind=st.sampled_from([FusedAdam, FusedAdamW]), weight_decay=st.sampled_from([0, 0.1]), maximize=st.booleans(),
    amsgrad=st.booleans(), betas=st.sampled_from([(0.9, 0.999), (0.0, 0.5), (0.5, 0.0), (0.99, 0.99999)]),
    sizes=st.lists(st.integers(0, 5000), min_size=1, max_size=4),
)  # fmt: skip
def test_follows_torch(device, kind, sizes, **settings):
    ours, theirs = pair_of(kind, leaves(device, shapes=[*sizes, 1]), **settings)
    with kernels_run(6, 6):  # the update, and the count
        train(ours, theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize("steps", [0, 1, 9, 999, 100_000])
def test_an_update_is_right_to_float32_at_any_step(device, steps):
    """`1 - 0.999 ** step` in float32 would be off by 1e-5 of itself."""
    param, wide = torch.zeros(100, device=device), torch.zeros(100, device=device, dtype=torch.float64)
    ours, theirs = FusedAdamW([param]), torch.optim.AdamW([wide], foreach=False)
    for optimizer, each in ((ours, param), (theirs, wide)):
        state = {"step": torch.tensor(float(steps)), "exp_avg": each * 0, "exp_avg_sq": each * 0}
        optimizer.state[each] = state
    train(ours, theirs, steps=1)
    assert_close(param.double(), wide, rtol=1e-6, atol=0)


def test_a_long_run_in_float64_stays_with_torch(device):
    ours, theirs = pair_of(FusedAdamW, leaves(device, torch.float64, [7, 300]), eps=1e-8)
    with kernels_run(400):
        train(ours, theirs, steps=200)
    assert_same(ours, theirs, rtol=1e-11, atol=1e-13)


def test_each_parameter_counts_its_own_steps(device):
    ours, theirs = pair_of(FusedAdamW, leaves(device))
    for dims in (1, 2, 1, 0, 1):
        train(ours, theirs, steps=1, make_grad=lambda p, dims=dims: torch.randn_like(p) if p.dim() <= dims else None)
    assert steps_of(ours) == [5, 4, 4, 4, 0, 1]
    assert_same(ours, theirs)


def test_mixed_dtypes_in_a_group(device):
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.float32
    params = [param for dtype in dtypes for param in leaves(device, dtype, [(37, 61)])]
    ours, theirs = pair_of(FusedAdamW, params)
    exact = torchs(FusedAdamW, [param.detach().double().clone() for param in params])
    with kernels_run(3 * 8, 3 * 8):
        train(ours, theirs, exact, make_grad=lambda param: torch.randn_like(param).bfloat16().half())
    for found, expected, truth in zip(*map(params_of, (ours, theirs, exact)), strict=True):
        if found.itemsize > 2:
            assert_close(found, expected)
        else:  # torch rounds after each op, and the kernel once
            assert (found - truth).norm() <= (expected - truth).norm() * 1.01
        assert ours.state[found]["exp_avg_sq"].dtype == (torch.float32 if found.dtype == torch.float16 else found.dtype)


@both
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("size", [1e-6, 1e-4, 1e4])
def test_float16_moments_neither_underflow_nor_overflow(device, kind, amsgrad, size):
    settings = {"lr": 2**-6, "weight_decay": 0, "amsgrad": amsgrad}
    params = [torch.zeros(50, 9, dtype=torch.float16, device=device)[:, ::step] for step in (1, 2)]
    ours, theirs = kind(params, **settings), torch.optim.Adam([param.float() for param in params], **settings)
    for _ in range(2):
        with kernels_run(12, 12):
            train(ours, theirs, make_grad=lambda param: torch.full_like(param, size))
        stored, ours = copy.deepcopy(ours.state_dict()), kind(params)
        ours.load_state_dict(stored)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False, rtol=1e-5, atol=0)
    assert_close(params, [param.half() for param in params_of(theirs)], rtol=2e-3, atol=0)


@both
@pytest.mark.parametrize("amsgrad", [False, True])
def test_states_cross_over_with_torch_in_mid_run(device, kind, amsgrad):
    ours, theirs = pair_of(kind, leaves(device), amsgrad=amsgrad)
    train(ours, theirs)
    from_ours, from_theirs = copy.deepcopy((ours.state_dict(), theirs.state_dict()))
    ours, theirs = kind(params_of(ours)), type(theirs)(params_of(theirs), foreach=False)
    ours.load_state_dict(from_theirs)
    theirs.load_state_dict(from_ours)
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    with kernels_run(18, 18):
        train(theirs, ours, *copies)
    for optimizer in (ours, *copies):
        assert type(optimizer) is kind
        assert_same(optimizer, theirs)


@both
@pytest.mark.parametrize("stored_by", [torch.optim.Adam, torch.optim.AdamW])
def test_a_state_of_the_other_kind_decays_as_in_torch(kind, stored_by):
    ours, theirs = pair_of(kind, leaves())
    for optimizer in (ours, theirs):
        optimizer.load_state_dict(stored_by(params_of(optimizer), weight_decay=0.5, lr=0.1).state_dict())
    train(ours, theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize("form", [int, lambda step: step.long(), lambda step: step.double().reshape(1)])
def test_step_counts_in_the_forms_of_other_checkpoints(form):
    ours, theirs = pair_of(FusedAdamW, leaves())
    train(ours, theirs)
    stored = copy.deepcopy(ours.state_dict())
    for state in stored["state"].values():
        state["step"] = form(state["step"])
    del stored["param_groups"][0]["maximize"], stored["param_groups"][0]["decoupled_weight_decay"]
    ours.load_state_dict(stored)
    with kernels_run(6, 6):
        train(ours, theirs)
    assert_same(ours, theirs)


def test_tensor_settings_and_a_scheduler_that_cycles_beta(device):
    betas = torch.tensor(0.8, device=device), torch.tensor([0.95], device=device)
    ours = FusedAdamW(leaves(device), **USUAL[FusedAdamW] | {"lr": torch.tensor(0.01, device=device), "betas": betas})
    theirs = torchs(FusedAdamW, copy.deepcopy(params_of(ours)), betas=(0.8, 0.95))
    train(ours, theirs)
    assert_same(ours, theirs)
    ours, theirs = pair_of(FusedAdamW, leaves(device))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.2, 5) for each in (ours, theirs)]
    for _ in range(4):
        train(ours, theirs, steps=1)
        [scheduler.step() for scheduler in schedulers]
    assert_same(ours, theirs)


def test_master_weights_follow_float32_through_a_save(device):
    params = [*leaves(device, torch.bfloat16), *leaves(device, shapes=[5])]
    wide = [param.detach().float().clone() for param in params]
    ours = FusedAdamW(params, lr=1e-4, master_weights=True)
    theirs = torch.optim.AdamW(wide, lr=1e-4, foreach=False)
    train(ours, theirs)
    restored = FusedAdamW(params)
    restored.load_state_dict(copy.deepcopy(ours.state_dict()))
    params[3].data[:5] = wide[3][:5] = 0.5  # the user's value wins
    with kernels_run(12, 12):
        train(restored, theirs)
    for param, reference in zip(params, wide, strict=True):
        state = dict(restored.state[param])
        master = state.pop("master_weight", param.detach())
        assert_close(master, reference, rtol=1e-6, atol=1e-7)
        assert_close(state, theirs.state[reference], check_device=False)
        assert torch.equal(param, master.to(param.dtype))


@both
def test_strided_shared_complex_and_repeated_parameters(kind):
    def params():
        torch.manual_seed(1)
        shared, repeated = torch.randn(5000), torch.randn(9)
        odd = torch.randn(6, 10)[:, ::2], torch.randn(7, 5).T, torch.randn(3, 4, dtype=torch.cfloat).T
        return [{"params": odd}, {"params": [shared, shared.detach()]}, {"params": [repeated, repeated]}]

    with pytest.warns(UserWarning, match="duplicate"):
        ours, theirs = kind(params(), amsgrad=True, **USUAL[kind]), torchs(kind, params(), amsgrad=True)
    with kernels_run(3 * 12):
        train(ours, theirs, make_grad=lambda param: torch.randn(param.shape, dtype=param.dtype))
    assert_same(ours, theirs)


def test_gradients_that_are_not_finite_spread_as_in_torch(device):
    ours, theirs = pair_of(FusedAdamW, leaves(device, shapes=[4]), amsgrad=True)
    train(ours, theirs, steps=1, make_grad=lambda param: param.new_tensor([torch.nan, torch.inf, 0, 1]))
    train(ours, theirs, steps=1)
    assert_close(params_of(ours), params_of(theirs), equal_nan=True)
    assert_close(*(each.state_dict()["state"][0]["max_exp_avg_sq"] for each in (ours, theirs)), equal_nan=True)


def test_a_sparse_gradient_is_refused_before_any_write():
    optimizer = FusedAdamW(params := leaves(shapes=[4, 4]))
    before = snapshot(optimizer)
    params[0].grad, params[1].grad = torch.ones(4), torch.ones(4).to_sparse()
    with pytest.raises(RuntimeError, match="SparseAdam"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@both
@pytest.mark.parametrize(
    "bad",
    [{"lr": -1}, {"eps": -1}, {"weight_decay": -1}, {"lr": torch.ones(2)}, {"betas": (1.0, 0.9)},
     {"betas": (0.9, -0.1)}, {"betas": 0.9}, {"betas": (0.9, 0.9, 0.9)}, {"betas": (0.9, torch.tensor(0.9))}],
    ids=str,
)  # fmt: skip
def test_bad_settings(kind, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        kind(leaves(), **bad)


def test_bad_betas_on_the_device(device):
    with pytest.raises(ValueError, match="beta parameter at index 1"):
        FusedAdamW(leaves(device), betas=tuple(torch.tensor([0.9, 1.0], device=device)))
