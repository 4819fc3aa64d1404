import contextlib

import pytest
import torch
from torch import distributed as dist
from torch.testing import assert_close

from accel import distributed
from accel.nn._batch_norm import SyncBatchNorm
from tests.nn.test_batch_norm import pair
from tests.support import kernels_run

from .ranks import collectives

BATCHES = {"unequal": (5, 2, 3), "one on a rank": (1, 1, 4), "none on a rank": (0, 4, 0), "none at all": (0, 0, 0)}


def synced_pair(kind, channels, weight=None, **options):
    ours, reference = pair(kind, channels, weight, **options)
    return SyncBatchNorm.convert_sync_batchnorm(ours.double()), reference


def step(ours, reference, x, batches, rank, run=None):
    """Compares one step on this rank's part of `x` with torch's on all of it."""
    grad = torch.randn_like(x)
    expected = reference(x.requires_grad_())
    x_grad, *parameter_grads = torch.autograd.grad(expected, [x, *reference.parameters()], grad)

    own = x.detach().split(batches)[rank].requires_grad_()
    with collectives(all_gather=1) if run is None else contextlib.nullcontext():
        y = (ours if run is None else run)(own * 1)
    with collectives(all_reduce=1) if run is None else contextlib.nullcontext():
        own_grad, *grads = torch.autograd.grad(y, [own, *ours.parameters()], grad.split(batches)[rank])
    distributed.all_reduce_coalesced(grads)
    assert_close([y, own_grad], [expected.split(batches)[rank], x_grad.split(batches)[rank]])
    assert_close([*grads, *ours.buffers()], [*parameter_grads, *reference.buffers()])


def equals_the_joined_batch(rank, size, kind, batches):
    batches = batches[:size]
    weight = [0.0, -1.0, 0.5]
    for shape, options in [
        ((3,), {"weight": weight}),
        ((3, 4, 5), {"weight": weight, "momentum": None}),
        ((3, 7), {"affine": False}),
        ((3, 7), {"track_running_stats": False}),
        ((65, 2, 3), {}),
    ]:
        ours, reference = synced_pair(kind, shape[0], **options)
        for _ in range(2):
            x = torch.randn(sum(batches), *shape, dtype=torch.float64) * 3 + 2
            with kernels_run(5 if batches[rank] else 0):
                last = x.contiguous(memory_format=torch.channels_last) if shape[0] == 65 else x
                step(ours, reference, last, batches, rank)


@pytest.mark.parametrize("kind", ["sync", "leaky_relu"])
@pytest.mark.parametrize("batches", BATCHES)
def test_it_equals_batch_norm_on_the_joined_batch(ranks, kind, batches):
    ranks.run(equals_the_joined_batch, kind, BATCHES[batches])


def merges_a_large_mean(rank, size):
    layer = SyncBatchNorm(1, momentum=1.0)
    y = layer(torch.tensor([[9999.0], [10000.0], [10001.0]]).tensor_split(size)[rank])
    assert layer.running_mean.item() == 10000 and layer.running_var.item() == 1
    assert_close(y.flatten(), torch.tensor([-1.0, 0, 1]).tensor_split(size)[rank] / (2 / 3 + 1e-5) ** 0.5)


def eval_mode_makes_no_collective(rank, size):
    for kind in ("sync", "leaky_relu"):
        for options in ({}, {"track_running_stats": False}):
            ours, reference = synced_pair(kind, 3, **options)
            x = torch.randn(4, 3, dtype=torch.float64) + rank
            with collectives():
                y = ours.eval()(x.requires_grad_())
                y.sum().backward()
            assert_close(y, reference.eval()(x))


def one_value_in_all_raises_everywhere(rank, size):
    layer = SyncBatchNorm(3)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.ones(int(rank == 0), 3))
    assert_close(layer.state_dict(), SyncBatchNorm(3).state_dict())


def an_input_without_a_gradient_keeps_in_step(rank, size):
    with collectives(all_gather=1, all_reduce=1):
        SyncBatchNorm(3)(torch.randn(4 * rank, 3, requires_grad=rank > 0)).sum().backward()


def differentiates_twice(rank, size):
    batches = (3, 0, 2)[:size]
    for kind in ("sync", "leaky_relu"):
        x, found = torch.randn(sum(batches), 3, 4, dtype=torch.float64), []
        for layer, part in zip(synced_pair(kind, 3, [0.0, -1.0, 0.5]), (x.split(batches)[rank], x), strict=True):
            inputs = [part.clone().requires_grad_(), *layer.parameters()]
            (grad,) = torch.autograd.grad(layer(inputs[0] * 1).sin().sum(), inputs[0], create_graph=True)
            found.append(torch.autograd.grad(grad.square().sum(), inputs))
        distributed.all_reduce_coalesced(found[0][1:])
        assert_close(found[0], (found[1][0].split(batches)[rank], *found[1][1:]))


def transforms_get_a_clear_error(rank, size):
    layer, x = SyncBatchNorm(3), torch.randn(4, 3, requires_grad=True)
    with collectives(), pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.jvp(layer, (x,), (x,))
    with pytest.raises(RuntimeError, match="is_grads_batched"):
        torch.autograd.grad(layer(x), x, torch.ones(2, 4, 3), is_grads_batched=True)


@pytest.mark.parametrize(
    "check",
    [
        merges_a_large_mean, eval_mode_makes_no_collective, one_value_in_all_raises_everywhere,
        an_input_without_a_gradient_keeps_in_step, differentiates_twice, transforms_get_a_clear_error,
    ],
)  # fmt: skip
def test_across_ranks(ranks, check):
    ranks.run(check)


def compiles(rank, size):
    """Rank 1 stays eager, as it may after too many recompilations."""
    for kind in ("sync", "leaky_relu"):
        ours, reference = synced_pair(kind, 3)
        run = ours if rank else torch.compile(ours, fullgraph=True, backend="aot_eager")
        step(ours, reference, torch.randn(5, 3, 4, dtype=torch.float64), (3, 2), rank, run)


def test_compiled_and_eager_ranks_agree(two):
    two.run(compiles)


def keeps_to_its_group(rank, size):
    group = dist.new_group([0, 2])
    if rank != 1:
        layer = SyncBatchNorm(1, momentum=1.0, process_group=group)
        layer(torch.full((2, 1), float(rank**2)))
        assert layer.running_mean.item() == 2


def test_a_subgroup(three):
    three.run(keeps_to_its_group)
