"""Clipping, loss scaling and stepping in backward on two ranks, against plain torch in one process."""

import contextlib
import copy
import functools
import gc
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accel
from accel.optim import FusedAdamW, FusedSGD
from accel.optim._shards import Sharding
from tests.convert.budget_support import WIDTH, rows, through
from tests.convert.support import Lambda
from tests.optim.support import USUAL, stepped_early, torchs
from tests.optim.test_in_backward import non_reentrant, reentrant
from tests.support import kernels_run


def chain(m, x):
    return m.head(through(m.blocks, x))


def model_of(function=chain):
    """The head has one row, so the second rank gets empty shards of it."""
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)) for _ in range(4))
    return Lambda(function, blocks=nn.ModuleList(blocks), head=nn.Linear(WIDTH, 1)).double()


def sharded(model, mesh_shape=(2,), **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("copies", "parts")[-len(mesh_shape) :])
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def loss_of(model, x):
    return (model(x.requires_grad_()) - 1).square().mean()


def follows_one_process(rank, model, reference, optimizer, in_backward=False, batches=1):
    """Returns how many parameters the last step took during backward."""
    plain = torchs(type(optimizer), reference.parameters())
    for _ in range(3):
        data = [torch.stack([rows(), rows()]) for _ in range(batches)]
        for x in data:
            loss_of(reference, x.flatten(0, 1)).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), optimizer.max_grad_norm or torch.inf)
        plain.step()
        plain.zero_grad()
        for x in data[:-1]:
            loss_of(model, x[rank]).backward()
        loss = loss_of(model, data[-1][rank])
        with kernels_run(), stepped_early(optimizer) as stepped:
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                loss.backward()
            if not in_backward:
                optimizer.step()
                optimizer.zero_grad()
        assert all(param.grad is None for param in model.parameters())
        if optimizer.max_grad_norm:
            assert type(optimizer.grad_norm) is torch.Tensor and norm > optimizer.max_grad_norm
            assert_close(optimizer.grad_norm, norm)
    assert_close([whole(param) for param in model.parameters()], list(reference.parameters()))
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close({name: whole(each) for name, each in optimizer.state[ours].items()}, plain.state[theirs])
    return len(stepped)


def clipped_under_fsdp(rank, size, kind, mesh_shape):
    reference = model_of()
    model = sharded(copy.deepcopy(reference), mesh_shape)
    follows_one_process(rank, model, reference, kind(model.parameters(), max_grad_norm=0.1, **USUAL[kind]))


@pytest.mark.parametrize(("kind", "mesh_shape"), [(FusedAdamW, (2,)), (FusedSGD, (2,)), (FusedAdamW, (2, 1))])
def test_the_norm_is_global_under_fsdp(two, kind, mesh_shape):
    two.run(clipped_under_fsdp, kind, mesh_shape)


def mixed_placements(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, reference = init_device_mesh("cpu", (size,)), [torch.randn(5, 3) for _ in range(4)]
    placed = functools.partial(distribute_tensor, device_mesh=mesh)
    placements = [Shard(0)], [Replicate()], [Replicate()]
    params = [placed(each.clone(), placements=how) for each, how in zip(reference, placements, strict=False)]
    params.append(reference[3].clone())
    ours, theirs = FusedAdamW(params, max_grad_norm=0.1, **USUAL[FusedAdamW]), torchs(FusedAdamW, reference)
    for each in reference:
        each.grad = torch.randn_like(each)
    params[0].grad = placed(reference[0].grad.clone(), placements=[Shard(0)])
    params[1].grad = placed(reference[1].grad.clone(), placements=[Replicate()])
    params[2].grad = DTensor.from_local(reference[2].grad * (3 if rank else -2), mesh, [Partial()])
    params[3].grad = reference[3].grad.clone()
    norm = nn.utils.clip_grad_norm_(reference, 0.1)
    theirs.step()
    with kernels_run(9, 9):
        ours.step()
    assert_close(ours.grad_norm, norm)
    assert_close(list(map(whole, params)), reference)
    assert all(param._version for param in params)


def test_replicas_count_once_and_partial_gradients_are_summed(two):
    two.run(mixed_placements)


def state_placed_otherwise(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, (weight, grad, buffer) = init_device_mesh("cpu", (size,)), torch.randn(3, 6, 2)
    param = distribute_tensor(weight.clone(), mesh, [Shard(0)])
    param.grad = distribute_tensor(grad, mesh, [Shard(0)])
    optimizer = FusedSGD([param], lr=1, momentum=0.5)
    optimizer.state[param]["momentum_buffer"] = distribute_tensor(buffer.clone(), mesh, [Replicate()])
    optimizer.step()
    assert_close(whole(param), weight - grad - buffer / 2)
    assert_close(whole(optimizer.state[param]["momentum_buffer"]), grad + buffer / 2)


def test_state_that_is_placed_unlike_its_parameter(two):
    two.run(state_placed_otherwise)


def resumed_under_fsdp(rank, size):
    from torch.distributed.checkpoint.state_dict import (
        StateDictOptions,
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )

    models = [sharded(copy.deepcopy(model)) for model in [model_of()] * 2]
    optimizers = [FusedAdamW(models[0].parameters(), **USUAL[FusedAdamW]), torchs(FusedAdamW, models[1].parameters())]
    for is_whole in (True, False, None):
        x = torch.stack([rows(), rows()])[rank]
        for model, optimizer in zip(models, optimizers, strict=True):
            loss_of(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()
        if is_whole is not None:
            options = StateDictOptions(full_state_dict=is_whole)
            stored = get_optimizer_state_dict(models[0], optimizers[0], options=options)
            optimizers[0] = FusedAdamW(models[0].parameters())
            set_optimizer_state_dict(models[0], optimizers[0], stored, options=options)
    assert_close(*([whole(param) for param in model.parameters()] for model in models))


def test_it_resumes_from_distributed_checkpoints(two):
    two.run(resumed_under_fsdp)


def one_rank_overflows(rank, size, dtype, option):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    optimizer = FusedAdamW([weight := torch.ones(3, dtype=dtype, requires_grad=True)], unscale_in_step=option)
    scaler = ShardedGradScaler("cpu", init_scale=64)
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * (torch.inf if overflows and rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[weight]["step"] == 1 and scaler.get_scale() == 32
    assert_close(optimizer.state[weight]["exp_avg"], torch.full((3,), 0.1))


@pytest.mark.parametrize(("dtype", "option"), [(torch.float32, None), (torch.float32, True), (torch.float16, None)])
def test_under_sharded_grad_scaler_all_ranks_skip_together(two, dtype, option):
    two.run(one_rank_overflows, dtype, option)


def in_backward_under_ddp(rank, size, bucket_view, is_frozen):
    class Wrapper(DistributedDataParallel):
        pass

    # The search for wrappers has run before each of these is made, and they are of a class that it has seen.
    for wrap in (lambda model: model, Wrapper, Wrapper):
        reference = model_of()
        model = copy.deepcopy(reference)
        model = wrap(model, gradient_as_bucket_view=bucket_view) if wrap is Wrapper else model
        optimizer = FusedAdamW(model.parameters(), **USUAL[FusedAdamW])
        if wrap is not Wrapper:
            with stepped_early(optimizer) as stepped, optimizer.step_in_backward():
                loss_of(model, rows()).backward()
            assert stepped
            continue
        with contextlib.ExitStack() as stack, pytest.warns(UserWarning, match="DDP") as caught:
            if is_frozen:
                gc.freeze()
                stack.callback(gc.unfreeze)
            assert follows_one_process(rank, model, reference, optimizer, in_backward=True) == 0
        assert len(caught) == 1


@pytest.mark.parametrize(("bucket_view", "is_frozen"), [(False, False), (True, False), (False, True)])
def test_under_ddp_it_steps_at_the_end_and_warns_once(two, bucket_view, is_frozen):
    two.run(in_backward_under_ddp, bucket_view, is_frozen)


def checkpointed(run, m, x):
    return m.head(through([functools.partial(run, block) for block in m.blocks], x))


def frozen_first(m, x):
    """The third block runs early with its weights detached, and is gathered again for that at the end of backward."""
    block = m.blocks[2]

    def detached(y):
        return nn.functional.linear(y, block[0].weight.detach()).tanh()

    block.forward = detached
    x = block(m.blocks[0](x))
    del block.forward
    return chain(m, x)


FORWARDS = {
    "plain": chain,
    "a block twice": lambda m, x: chain(m, m.blocks[2](x)),
    "a block frozen first": frozen_first,
    "non-reentrant": functools.partial(checkpointed, non_reentrant),
    "reentrant": functools.partial(checkpointed, reentrant),
    "inside and outside": lambda m, x: m.head(reentrant(m.blocks[2], through(m.blocks, x))),
}


def in_backward_under_fsdp(rank, size, forward, options, fewest):
    warnings.filterwarnings("error", "step_in_backward")
    reference = model_of(FORWARDS[forward])
    model = sharded(copy.deepcopy(reference), reshard_after_forward=options.get("reshard", True))
    if "budget" in options:
        accel.convert(model, budget=options["budget"])
    optimizer = FusedAdamW(model.parameters(), **USUAL[FusedAdamW])
    assert follows_one_process(rank, model, reference, optimizer, True, options.get("batches", 1)) >= fewest
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())


@pytest.mark.parametrize(
    ("forward", "options", "fewest"),
    [
        ("plain", {}, 15), ("plain", {"reshard": False}, 15), ("plain", {"batches": 2}, 15),
        ("plain", {"budget": 0}, 15), ("a block twice", {}, 15), ("a block frozen first", {}, 7),
        ("non-reentrant", {}, 15), ("reentrant", {}, 0), ("inside and outside", {}, 11),
    ],
    ids=str,
)  # fmt: skip
def test_stepping_in_backward_under_fsdp(two, forward, options, fewest):
    two.run(in_backward_under_fsdp, forward, options, fewest)


def with_shards_on_another_device(rank, size):
    reference = model_of()
    model = sharded(copy.deepcopy(reference))
    optimizer = FusedAdamW(model.parameters(), **USUAL[FusedAdamW])
    with mock.patch("accel.optim._early.sharding_of", return_value=Sharding(mock.Mock(device_type="cuda"), ())):
        assert follows_one_process(rank, model, reference, optimizer, in_backward=True) == 0


def test_offloaded_shards_wait_for_the_end(two):
    two.run(with_shards_on_another_device)


def reading_a_stepped_shard(rank, size):
    def forward(m, x):
        hidden = m.blocks[0](x)
        hidden.register_hook(lambda grad: grad * next(m.blocks[2].parameters()).to_local().norm())
        return m.head(through(m.blocks[1:], hidden))

    model = sharded(model_of(forward))
    with pytest.raises(RuntimeError, match="had already stepped"), FusedAdamW(model.parameters()).step_in_backward():
        loss_of(model, rows()).backward()
    assert all(whole(param).isfinite().all() and whole(param).std() > 0 for param in model.blocks[2].parameters())


def test_a_hook_that_reads_a_stepped_shard_raises(two):
    two.run(reading_a_stepped_shard)


def losing_the_handles_of_hooks(rank, size):
    model = sharded(model_of(lambda m, x: m.head(through(m.blocks[: len(x)], x))))
    optimizer = FusedAdamW(model.parameters())
    loss_of(model, rows()).backward()
    loss = loss_of(model, rows(1))  # so the hooks of the later blocks wait for no node
    register, params = torch.Tensor.register_post_accumulate_grad_hook, optimizer.param_groups[0]["params"]

    def interrupted(param, hook):
        register(param, hook)
        if param is params[0]:  # it comes last
            raise KeyboardInterrupt
        return mock.Mock()

    patch = mock.patch.object(torch.Tensor, "register_post_accumulate_grad_hook", interrupted)
    with patch, pytest.raises(KeyboardInterrupt), optimizer.step_in_backward():
        loss.backward()
    (loss + loss_of(model, rows())).backward()
    assert not optimizer.state and all(param.grad is not None for param in params)


def test_a_hook_that_ctrl_c_has_left_behind_steps_nothing_later(two):
    two.run(losing_the_handles_of_hooks)


def under_fsdp1(rank, size):
    from torch.distributed.fsdp import FullyShardedDataParallel

    warnings.simplefilter("ignore", FutureWarning)
    reference = model_of()
    model = FullyShardedDataParallel(copy.deepcopy(reference), device_id=torch.device("cpu"), use_orig_params=True)
    optimizer, plain = FusedAdamW(model.parameters(), **USUAL[FusedAdamW]), torchs(FusedAdamW, reference.parameters())
    loss_of(reference, x := rows()).backward()
    plain.step()
    with pytest.warns(UserWarning, match="FSDP1"), optimizer.step_in_backward():
        loss_of(model, x).backward()
    assert_close(loss := loss_of(model, x), loss_of(reference, x))
    loss.backward()
    with pytest.raises(RuntimeError, match="FSDP1"):
        FusedAdamW(model.parameters(), max_grad_norm=1).step()


def test_fsdp1_steps_at_the_end_and_cannot_clip_in_the_step(two):
    two.run(under_fsdp1)


def clipping_a_part(rank, size, way):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    warnings.simplefilter("ignore", FutureWarning)
    model, clipping = model_of(), functools.partial(FusedSGD, max_grad_norm=0.1)
    if way.startswith("FSDP1"):
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params="flat" not in way)
        optimizer = FusedSGD(model.parameters())
        optimizer.max_grad_norm = 0.1
    elif way == "ZeRO, assigned":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), FusedSGD, lr=1)
        optimizer.optim.max_grad_norm = 0.1
    elif way == "ZeRO, assigned to the wrapper":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), FusedSGD, lr=1)
        optimizer.max_grad_norm = 0.1
    else:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), clipping, lr=1)
    loss_of(model, rows()).backward()
    if rank:
        model.zero_grad()  # this rank must not go on to the next collective alone
    before = copy.deepcopy([param.detach() for param in model.parameters()])
    cause = "was set on the Zero" if way == "ZeRO, assigned to the wrapper" else "would see only this rank's part"
    with pytest.raises(RuntimeError, match=f"max_grad_norm {cause}"):
        optimizer.step()
    assert_close(list(model.parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "way", ["FSDP1", "FSDP1, flat", "ZeRO, assigned", "ZeRO, assigned to the wrapper", "ZeRO, by a partial"]
)
def test_no_rank_clips_its_part_of_the_model_alone(two, way):
    two.run(clipping_a_part, way)
