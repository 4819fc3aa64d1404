import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from accel.optim import FusedSGD, fused_sgd_

from ..support import FLOATS, kernels_run, using_threads
from .support import assert_same, leaves, params_of, train

SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "dampening": 0.5}


def pair(params, **settings):
    return FusedSGD(params, **settings), torch.optim.SGD(copy.deepcopy(params), foreach=False, **settings)


@given(
    momentum=st.sampled_from([0, 0.9]), weight_decay=st.sampled_from([0, 0.1]), maximize=st.booleans(),
    variant=st.sampled_from([{}, {"dampening": 0.3}, {"nesterov": True}]),
    sizes=st.lists(st.integers(0, 5000), min_size=1, max_size=4),
)  # fmt: skip
def test_follows_torch(device, momentum, weight_decay, maximize, variant, sizes):
    params = leaves(device, shapes=[*sizes, 1])
    settings = {"momentum": momentum, "weight_decay": weight_decay, "maximize": maximize} | (
        variant if momentum else {}
    )
    ours, theirs = pair(params, lr=0.1, **settings)
    with kernels_run(3, 12):
        train(ours, theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_launch_updates_every_element_of_many_tensors(device, dtype):
    params = leaves(device, dtype, [(index % 37 + 1,) for index in range(300)] + [(5001,)])
    wide = [param.detach().double().requires_grad_() for param in params]
    ours, theirs = FusedSGD(params, **SETTINGS), torch.optim.SGD(wide, foreach=False, **SETTINGS)
    with kernels_run(1, 1):
        train(ours, theirs, steps=1)
    assert_close(params, [param.to(dtype) for param in wide])
    assert all(param._version > 0 for param in params)


def test_maximize_negates_before_decay(device):
    param = torch.ones(1, device=device, requires_grad=True)
    train(FusedSGD([param], lr=0.1, weight_decay=0.5, maximize=True), steps=1, make_grad=torch.ones_like)
    assert param.item() == pytest.approx(1.05) and param.grad.item() == 1


def test_layouts_pair_by_index_and_neighbours_are_left_alone(device):
    storage = torch.randn(6, 10, device=device)
    neighbours = storage[:, 1::2].clone()
    params = [storage[:, ::2].requires_grad_(), torch.randn(7, 5, device=device).T.requires_grad_()]
    ours, theirs = pair(params, **SETTINGS)
    with kernels_run(6):
        train(ours, theirs, make_grad=lambda param: torch.randn(param.shape, device=device))
    assert_same(ours, theirs)
    assert torch.equal(storage[:, 1::2], neighbours)


def test_parameters_that_share_memory_are_stepped_in_turn():
    def tied():
        weight = torch.ones(100_000)
        return [weight.detach().requires_grad_() for _ in range(2)]

    ours, theirs = FusedSGD(tied(), **SETTINGS), torch.optim.SGD(tied(), foreach=False, **SETTINGS)
    train(ours, theirs)
    assert_same(ours, theirs)


def test_late_gradients_new_groups_and_replaced_storage(device):
    ours, theirs = pair(leaves(device), **SETTINGS)
    train(ours, theirs, make_grad=lambda param: torch.randn_like(param) if param.dim() == 1 else None)
    for optimizer in (ours, theirs):
        optimizer.add_param_group({"params": torch.ones(9, device=device, requires_grad=True), "momentum": 0})
        for param in params_of(optimizer):
            param.data = param.data * 2
    train(ours, theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sparse_gradients_and_complex_parameters(momentum):
    ours, theirs = pair([*leaves(shapes=[(6, 3)]), *leaves(dtype=torch.cfloat, shapes=[4])], lr=0.1, momentum=momentum)
    train(
        ours,
        theirs,
        make_grad=lambda p: torch.randn_like(p) if p.is_complex() else torch.randn_like(p).relu().to_sparse(1),
    )
    assert_close(params_of(ours), params_of(theirs))


def test_tensor_lr_schedulers_closures_and_hooks(device):
    ours, theirs = pair(leaves(device), **SETTINGS)
    ours.param_groups[0]["lr"] = torch.tensor(0.1, device=device)
    schedulers, calls = [torch.optim.lr_scheduler.OneCycleLR(each, 0.2, 5) for each in (ours, theirs)], []
    ours.register_step_post_hook(lambda *_: calls.append("hook"))
    for _ in range(3):
        train(ours, theirs, steps=1)
        [scheduler.step() for scheduler in schedulers]
    assert_same(ours, theirs)
    assert ours.step(torch.is_grad_enabled) is True and len(calls) == 4


def test_states_cross_over_with_torch_and_survive_copies(device):
    ours, theirs = pair(leaves(device), **SETTINGS)
    train(ours, theirs)
    from_ours, from_theirs = copy.deepcopy((ours.state_dict(), theirs.state_dict()))
    ours.load_state_dict(from_theirs)
    theirs.load_state_dict(from_ours)
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    train(theirs, ours, *copies)
    for optimizer in (ours, *copies):
        assert_same(optimizer, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights(device, dtype):
    params = leaves(device, dtype)
    wide = [param.detach().float().requires_grad_() for param in params]
    settings = SETTINGS | {"lr": 1e-4}
    ours, theirs = FusedSGD(params, master_weights=True, **settings), torch.optim.SGD(wide, foreach=False, **settings)
    train(ours, theirs)
    restored = FusedSGD(params)
    restored.load_state_dict(copy.deepcopy(ours.state_dict()))
    params[3].data[:5] = wide[3].data[:5] = 0.5  # the user's value wins
    train(restored, theirs)
    for param, reference in zip(params, wide, strict=True):
        state = restored.state[param]
        assert_close(state["master_weight"], reference.detach(), rtol=1e-6, atol=1e-7)
        assert_close(state["momentum_buffer"], theirs.state[reference]["momentum_buffer"])
        assert torch.equal(param, state["master_weight"].to(dtype))


FUNCTIONAL = SETTINGS | {"nesterov": False, "maximize": False, "is_first_step": False}


@pytest.mark.parametrize("first", [True, False])
def test_the_function_matches_torchs(device, first):
    ours = [[tensor.detach() for tensor in leaves(device)] for _ in range(3)]
    theirs, settings = copy.deepcopy(ours), FUNCTIONAL | {"is_first_step": first}
    scale, found_inf = torch.tensor([4.0], device=device), torch.zeros((), dtype=torch.int32, device=device)
    with kernels_run():
        fused_sgd_(*ours, **settings, grad_scale=scale, found_inf=found_inf)
    fused_sgd_(*ours, **settings, found_inf=found_inf + 1)
    torch._fused_sgd_(*theirs, **settings, grad_scale=scale[0])
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda grads, buffers: grads.pop(),
        lambda grads, buffers: buffers.clear(),
        lambda grads, buffers: grads.append(grads.pop().T),
        lambda grads, buffers: buffers.append(buffers.pop().double()),
        lambda grads, buffers: grads.append(grads.pop().to("meta")),
    ],
)
def test_the_function_checks_everything_before_it_writes(spoil):
    params, grads, buffers = ([tensor.detach() for tensor in leaves()] for _ in range(3))
    before = copy.deepcopy(params)
    spoil(grads, buffers)
    with pytest.raises(RuntimeError, match=r"grads|momentum_buffers"):
        fused_sgd_(params, grads, buffers, **FUNCTIONAL)
    assert_close(params, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"momentum": -1}, {"weight_decay": -1}, {"nesterov": True}, {"lr": torch.ones(2)}]
)
def test_bad_settings(bad):
    with pytest.raises(ValueError, match="(?i)" + next(iter(bad))):
        FusedSGD(leaves(), **bad)


def test_a_compiled_step():
    ours, theirs = pair(leaves(), **SETTINGS)
    ours.step = torch.compile(ours.step, backend="aot_eager")
    train(ours, theirs)
    assert_same(ours, theirs)


def test_the_function_compiles_whole():
    ours = [[tensor.detach() for tensor in leaves()] for _ in range(3)]
    theirs, flags = copy.deepcopy(ours), {"grad_scale": torch.tensor(4.0), "found_inf": torch.zeros(())}
    torch.compile(fused_sgd_, backend="aot_eager", fullgraph=True)(*ours, **FUNCTIONAL, **flags)
    torch._fused_sgd_(*theirs, **FUNCTIONAL, **flags)
    assert_close(ours, theirs)


def test_gradients_in_a_wider_dtype_get_momentum_in_it():
    def train(optimizer):
        param = torch.ones(99, dtype=torch.bfloat16, requires_grad=True)
        param.grad_dtype = torch.float32
        param.grad = torch.linspace(0, 1, 99)
        stepper = optimizer([param], lr=0.1, momentum=0.9)
        for _ in range(3):
            stepper.step()
        return param, stepper.state[param]

    with kernels_run(3):
        torch.testing.assert_close(train(FusedSGD), train(torch.optim.SGD))


def test_a_group_taken_from_torchs_sgd():
    first, second = (torch.ones(3, requires_grad=True) for _ in range(2))
    optimizer = FusedSGD([first])
    optimizer.param_groups += torch.optim.SGD([second], lr=0.25).param_groups
    second.grad = torch.ones(3)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert second.tolist() == [0.75] * 3


@pytest.mark.parametrize("threads", [1, 3])
def test_a_step_that_threads_share_on_demand_reaches_each_element_once(threads):
    params = [torch.zeros(size) for size in (3_000_001, 7, 1_500_000, 2049)]
    grads = [torch.randn_like(param) for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    with using_threads(threads), kernels_run(1, 1):
        FusedSGD(params, lr=1).step()
    assert torch.equal(torch.cat(params), -torch.cat(grads))
