from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.testing import assert_close

from accel import distributed
from accel._comm import coalesce
from accel._runtime import devices
from tests.support import with_behaviour

from .ranks import collectives


def assortment(rank):
    """Small integers, so that sums are exact in any order. Strides and lazy bits differ between the ranks."""
    generator = torch.Generator().manual_seed(rank)

    def draw(*shape):
        return torch.randint(9, shape, generator=generator).float()

    return [
        draw(3, 4) if rank else draw(4, 3).t(),
        torch.tensor([16777217 + rank]),
        draw(),
        draw(0, 2),
        draw(5) if rank else draw(10)[::2],
        draw(300),
        *[draw(3).to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.uint8)],
        draw(4) > 4,
        (draw(2) * 1j).conj() if rank else draw(2) * 1j,
        (draw(2, 3) // 6).to_sparse(),
    ]


def assert_equal(actual, expected):
    assert_close([each.to_dense() for each in actual], [each.to_dense() for each in expected], rtol=0, atol=0)


def broadcasts_any_tensor(rank, size):
    for buffer_size in (0, 64, 2**20):
        tensors = assortment(rank)
        distributed.broadcast_coalesced(tensors, size - 1, buffer_size=buffer_size)
        assert_equal(tensors, assortment(size - 1))


def sums_any_tensor(rank, size):
    expected = [sum(column[1:], column[0]) for column in zip(*map(assortment, range(size)), strict=True)]
    for buffer_size in (0, 64, 2**20):
        tensors = assortment(rank)
        distributed.all_reduce_coalesced(tensors, buffer_size=buffer_size)
        assert_equal(tensors, expected)
    assert_equal([distributed.all_reduce(tensor) for tensor in assortment(rank)], expected)


def averages(rank, size):
    tensors = [torch.full((3,), float(rank)), torch.full((2,), 49152.0, dtype=torch.float16)]
    distributed.all_reduce_coalesced(tensors, average=True)
    assert [tensor.tolist() for tensor in tensors] == [[(size - 1) / 2] * 3, [49152] * 2]


def packs_the_next_bucket_while_one_is_under_way(rank, size):
    log = mock.Mock()
    with (
        collectives(all_gather=1, all_reduce=3),
        mock.patch.object(coalesce, "flatten", wraps=coalesce.flatten) as pack,
        mock.patch.object(coalesce, "unflatten_into", wraps=coalesce.unflatten_into) as unpack,
    ):
        log.attach_mock(pack, "pack")
        log.attach_mock(unpack, "unpack")
        distributed.all_reduce_coalesced([torch.ones(2) for _ in range(30)], buffer_size=80)
    assert [call[0] for call in log.mock_calls] == ["pack", "pack", "unpack", "pack", "unpack", "unpack"]


def sums_shared_memory_once(rank, size):
    tied = torch.ones(4)
    distributed.all_reduce_coalesced([tied, torch.ones(4), torch.ones(4), tied[1:], tied], buffer_size=0)
    assert tied.tolist() == [size] * 4


def bumps_versions(rank, size):
    for others in ([], [torch.ones(2)]):
        kept = torch.ones(2)
        loss = (torch.ones(2, requires_grad=True) * kept).sum()
        distributed.all_reduce_coalesced([kept, *others])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def syncs_a_module(rank, size):
    def trained(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)
        for _ in range(seed + 1):
            model(torch.randn(2, 2, 4, 4))
        return model

    model = trained(rank)
    with collectives(all_gather=1, broadcast=2):
        distributed.sync_module(model, src=1)
    assert_close(model.state_dict(), trained(1).state_dict(), rtol=0, atol=0)


def refuses_before_sending(rank, size):
    first = torch.ones(2)
    with collectives():
        for second, error, message in [
            (torch.ones(1).expand(2), RuntimeError, r"tensors\[1\] is an expanded view"),
            (torch.ones(2, requires_grad=True) * 2, RuntimeError, r"tensors\[1\] comes from .*MulBackward"),
            (None, TypeError, r"tensors\[1\] must be a tensor"),
        ]:
            for call in (distributed.all_reduce_coalesced, distributed.broadcast_coalesced):
                with pytest.raises(error, match=message):
                    call([first, second], buffer_size=0)
        with pytest.raises(TypeError, match=r"tensors\[1\] is torch.int64"):
            distributed.all_reduce_coalesced([first, torch.arange(2)], average=True)
        with pytest.raises(ValueError, match=f"src is {size}"):
            distributed.broadcast_coalesced([first], src=size)
    assert first.tolist() == [1, 1]


def refuses_what_differs_between_ranks(rank, size):
    def usual():
        return [torch.ones(2, 3), torch.ones(4)]

    others = [
        [torch.ones(3, 2), torch.ones(4)], [torch.ones(2, 3), torch.ones(5)], [torch.ones(2, 3), torch.ones(4).int()],
        usual()[::-1], usual()[:1], [],
    ]  # fmt: skip
    is_odd = rank == size - 1
    cases = [(other if is_odd else usual(), {}) for other in others] + [(usual(), {"buffer_size": 64 * is_odd})]
    for call, argument in ((distributed.all_reduce_coalesced, "average"), (distributed.broadcast_coalesced, "src")):
        for tensors, options in [*cases, (usual(), {argument: int(is_odd)})]:
            with collectives(all_gather=1), pytest.raises(ValueError, match="differ from this one"):
                call(tensors, **options)
            assert all(tensor.eq(1).all() for tensor in tensors)
    distributed.all_reduce_coalesced(tensors := usual())
    assert tensors[1].tolist() == [size] * 4

    with with_behaviour("cpu", devices.CUDA):  # a call that has been seen is checked on the device
        with mock.patch.object(torch.Tensor, "__bool__", None):
            distributed.all_reduce_coalesced(usual())
        with pytest.raises(ValueError if is_odd else RuntimeError, match="same shapes"):
            distributed.all_reduce_coalesced(others[0] if is_odd else usual())


def differentiates_twice(rank, size):
    """Against one process that holds every rank's tensor and loss. Rank 1 gathers nothing."""
    rows = [2, 0, 3][:size]
    for shapes, ours, joined in [
        ([(3, 2)] * size, distributed.all_reduce, sum),
        ([(3, count) for count in rows], lambda x: distributed.all_gather(x, -1), lambda xs: torch.cat(xs, -1)),
    ]:
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        whole = joined(inputs)
        grads = torch.autograd.grad(
            sum((whole * (1 + at)).sin().sum() for at in range(size)), inputs, create_graph=True
        )
        seconds = torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

        result = ours(inputs[rank])
        (grad,) = torch.autograd.grad((result * (1 + rank)).sin().sum(), inputs[rank], create_graph=True)
        (second,) = torch.autograd.grad(grad.square().sum(), inputs[rank])
        assert_close([result, grad, second], [whole, grads[rank], seconds[rank]])


def gathers_any_tensor(rank, size):
    for column in zip(*map(assortment, range(size)), strict=True):
        if column[0].dim():
            assert_equal([distributed.all_gather(column[rank])], [torch.cat([each.to_dense() for each in column])])
    for misfit in (torch.ones(2, 1 + rank), torch.ones([2] * (1 + rank)), torch.ones(2).to(int if rank else float)):
        with pytest.raises(ValueError, match=r"rank \d gathers"):
            distributed.all_gather(misfit)


def transforms_get_a_clear_error(rank, size):
    x = torch.ones(2, requires_grad=True)
    for call in (distributed.all_reduce, distributed.all_gather):
        with pytest.raises(RuntimeError, match=r"torch\.func"):
            torch.func.grad(lambda x, call=call: call(x).sum())(x)
        y = call(x)
        with pytest.raises(RuntimeError, match="is_grads_batched"):
            torch.autograd.grad(y, x, torch.eye(len(y)), is_grads_batched=True)


@pytest.mark.parametrize(
    "check",
    [
        broadcasts_any_tensor, sums_any_tensor, averages, packs_the_next_bucket_while_one_is_under_way,
        sums_shared_memory_once, bumps_versions, syncs_a_module, refuses_what_differs_between_ranks,
        refuses_before_sending, differentiates_twice, gathers_any_tensor, transforms_get_a_clear_error,
    ],
)  # fmt: skip
def test_across_ranks(ranks, check):
    ranks.run(check)


def compiles(rank, size):
    x = torch.full((2,), rank + 1.0, requires_grad=True)
    for call, whole in ((distributed.all_reduce, True), (distributed.all_gather, False)):

        def loss(x, call=call):
            return call(x * 2).sin().sum() * (rank + 1)

        compiled = torch.compile(loss, fullgraph=whole, backend="aot_eager")
        assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(loss(x), x))


@pytest.mark.slow
def test_under_torch_compile(two):
    two.run(compiles)


def keeps_to_its_group(rank, size):
    group, x = dist.new_group([1, 2]), torch.tensor([float(rank)])
    if rank == 0:
        with pytest.warns(UserWarning, match="rank 0 is not in the group"):
            distributed.broadcast_coalesced([x], 2, group)
        return
    gathered = distributed.all_gather(x.requires_grad_(), group=group)
    assert gathered.tolist() == [1, 2] and distributed.all_reduce(x, group).item() == 3
    assert torch.autograd.grad(gathered, x, torch.tensor([10.0, 20.0]))[0].item() == 20 * rank
    distributed.broadcast_coalesced([x], 2, group)
    distributed.all_reduce_coalesced([x], group, average=True)
    assert x.item() == 2


def test_a_subgroup(three):
    three.run(keeps_to_its_group)


def test_no_process_group_is_a_world_of_one():
    tensors, x = assortment(0), torch.ones(2, requires_grad=True)
    distributed.broadcast_coalesced(tensors)
    distributed.all_reduce_coalesced(tensors)
    distributed.sync_module(nn.Linear(1, 1))
    assert_equal(tensors, assortment(0))
    for result in (distributed.all_reduce(x), distributed.all_gather(x)):
        assert torch.equal(result, x) and result.data_ptr() != x.data_ptr()
        assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1, 1]
    with pytest.raises(ValueError, match="src is 1"):
        distributed.broadcast_coalesced(tensors, src=1)
    with pytest.raises(IndexError, match="dim is 1"):
        distributed.all_gather(x, 1)
