"""Ranks plan apart, so a call that talks to other ranks must never run again."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.testing import assert_close

import accel
from tests.convert.budget_support import backward_from, count_of, heavy_calls, rows
from tests.convert.odd_calls import blocks


def swap(tensor):
    group, other, sent = dist.group.WORLD, 1 - dist.get_rank(), tensor.clone()
    for work in [group.send([sent], other, 0), group.recv([tensor], other, 0)]:
        work.wait()


WAYS = {
    "dist": dist.all_reduce,
    "the_groups_method": lambda tensor: dist.group.WORLD.allreduce([tensor]).wait(),
    "functional": lambda tensor: tensor.copy_(functional.all_reduce(tensor, "sum", dist.group.WORLD)),
    "to_one_rank": swap,
}


class Shares(torch.autograd.Function):
    count = 0

    @staticmethod
    def forward(ctx, x, way, is_in_place):
        Shares.count += 1
        WAYS[way](result := x if is_in_place else x.clone())
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad, None, None


@torch.library.custom_op("accel_tests::shared", mutates_args=())
def shared(x: torch.Tensor, way: str) -> torch.Tensor:
    return Shares.forward(None, x, way, False)


shared.register_autograd(lambda ctx, grad: (grad, None))
CALLS = {
    "function": lambda h, way: Shares.apply(h, way, False),
    "in_place": lambda h, way: Shares.apply(h, way, True),
    "custom_op": shared,
}


def with_plans_that_differ(rank, size, call, way):
    model = blocks(lambda m, h: CALLS[call](h.sin(), way).tanh())
    converted = accel.convert(copy.deepcopy(model), budget=[0, "1 TB"][rank])
    for _ in range(2):
        x, calls, before = rows() + rank, [], Shares.count
        for subject in (converted, model):
            subject.zero_grad()
            with heavy_calls() as counted:
                backward_from(subject(x))
            calls.append(count_of(counted))
        assert Shares.count - before == 2 * len(model) and (calls[0] > calls[1]) == (rank == 0)
        assert_close(*([each.grad for each in subject.parameters()] for subject in (converted, model)))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_talks_to_other_ranks_is_never_replayed(two, call, way):
    two.run(with_plans_that_differ, call, way)
