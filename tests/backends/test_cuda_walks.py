"""The traversals that only CUDA has: rows walked as one, and teams of a whole block."""

import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import accel
from accel._kernels import flattened
from accel._lanes.kernel import BLOCK, kernel
from accel._lanes.values import where
from accel._ops.norms import passes
from accel._rules import norms
from accel._runtime import bits, broadcast

from .. import emulator
from ..support import FLOATS, cuda_specs

F = accel.nn.functional


@given(st.integers(1, flattened.LIMIT - 1), st.integers(0, flattened.LIMIT - 1))
def test_a_divisor_is_exact_up_to_the_limit(size, index):
    for each in (size, 2 ** (size % 31), 2 ** (size % 31) + 1):
        _, factor, shift = flattened.Divisor.of(each)
        top = (flattened.LIMIT - 1) // each * each
        assert factor < 2**32 and all(n * factor >> shift == n // each for n in (index, top, top - 1, 2**31 - 1))


def picked(x, other, mask):
    return where(mask, x, other) + x


OTHERS = {
    "one_for_each_row": lambda x: x[..., :1].clone(),
    "one_for_each_channel": lambda x: x[:1, :, :1].clone(),
    "one_for_each_column": lambda x: x[0, 0].clone(),
    "rows_with_gaps": lambda x: torch.cat([x, x[..., :3]], -1)[..., 3:],
    "every_other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("other", OTHERS)
@settings(max_examples=12)
@given(shape=st.tuples(st.integers(2, 3), st.integers(2, 5), st.integers(2, 70)), offset=st.integers(0, 8))
def test_rows_of_any_length_and_alignment(gpu, other, dtype, shape, offset):
    count = torch.Size(shape).numel()
    x = torch.randn(count + 8, dtype=dtype, device=gpu)[offset:][:count].view(shape)
    second, around = OTHERS[other](x.flip(1)), x.new_full((count + 16,), 7)
    mask = torch.rand(shape[1:] if other == "rows_with_gaps" else shape, device=gpu) > 0.5
    result = around[8 - offset :][:count].view(shape)
    operands = x, second, bits.pack(mask)
    assert broadcast.launch_for(picked, [result], operands).launcher.kernel.body.__name__ == "flattened"
    broadcast.run(picked, [result], *operands)
    assert_close(result, picked(x, second, mask), rtol=0, atol=0)
    assert around[: 8 - offset].eq(7).all() and around[8 - offset + count :].eq(7).all()


def test_a_result_with_gaps_keeps_them(gpu):
    whole, x = torch.zeros(5, 40, device=gpu), torch.randn(5, 1, device=gpu)
    for part in (whole[:, 1:20], whole[:, 21::2]):
        broadcast.run(operator.neg, [part], x)
        assert torch.equal(part, -x.expand_as(part))
    assert whole.count_nonzero() == 5 * (19 + 10)


@pytest.mark.parametrize(("shape", "strides"), [((2**16, 2**15), (0, 0)), ((2, 8), (2**31, 1))])
def test_what_32_bits_cannot_index_is_walked_in_64(gpu, shape, strides):
    result = torch.empty(1, device=gpu).expand(shape)
    launch = broadcast.launch_for(operator.neg, [result], [bits.Bits(None, shape, strides)])
    assert launch.launcher.kernel.body.__name__ == "strided"


def test_that_walk_gives_the_same(gpu, monkeypatch):
    monkeypatch.setattr(broadcast, "_flattened", lambda *_: None)
    x, other = torch.randn(3, 5, 49, device=gpu), torch.randn(5, 1, device=gpu)
    broadcast.run(picked, [result := torch.empty_like(x)], x, other, bits.pack(x > 0))
    assert torch.equal(result, picked(x, other, x > 0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("width", [1025, 4096, 9001])
def test_a_block_takes_a_wide_row(gpu, width, name, dtype):
    x = (torch.randn(65536 // width + 1, width, device=gpu) * 3).to(dtype).requires_grad_()
    x.detach()[0, -1], x.detach()[1, :-1] = 50, -torch.inf
    grad = torch.randn_like(x)
    with cuda_specs(gpu) as specs:
        (found,) = torch.autograd.grad(y := getattr(F, name)(x, -1), x, grad)
    assert [spec.threads for spec in specs] == [BLOCK] * 2
    expected = getattr(torch, name)(x.double(), -1)
    assert_close(y, expected.to(dtype))
    backward = getattr(torch, f"_{name}_backward_data")
    assert_close(found, backward(grad.double(), y.double(), -1, torch.float64).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("shape", [(1, 64), (700, 70), (300, 3), (32, 5, 49), (257, 9, 2)])
def test_a_block_sums_channels(gpu, shape, dtype):
    x = torch.randn(shape, device=gpu).to(dtype)
    centre = torch.randn(shape[1], dtype=passes.real_type(x), device=gpu)
    deviation, dims = x.double() - passes.per_channel(centre, x), [0, *range(2, x.dim())]
    with cuda_specs(gpu) as specs:
        sums = passes.fold(norms.deviations, 2, x, centre)
        highest = passes.fold(norms.deviations, 2, x, centre, combine=norms.highest)
    assert [spec.threads for spec in specs] == [BLOCK] * 2
    expected = torch.stack([deviation.sum(dims), deviation.square().sum(dims)]).to(centre.dtype)
    assert_close(sums, expected, **({} if dtype == torch.float64 else {"rtol": 1e-5, "atol": 1e-4}))
    assert_close(highest[0], deviation.amax(dims).clamp(min=0).to(centre.dtype))


@kernel(whole_rows=True, cuda_team=BLOCK, cuda_lanes=1)
def running_sums(team, quitters, sums):
    for turn in team.range(0, team.columns):
        with team.when(team.member() >= quitters):
            total = team.across_members(team.member() * (turn + 1), operator.add)
            sums[turn * BLOCK + team.member()] = total


def test_a_block_may_sum_in_a_loop(gpu):
    sums = torch.zeros(3, BLOCK, dtype=torch.int64, device=gpu)
    running_sums(0)(1, 3, sums)
    assert sums.unique(dim=1).flatten().tolist() == [turn * sum(range(BLOCK)) for turn in (1, 2, 3)]


@pytest.mark.emulator
def test_the_emulator_refuses_a_barrier_that_a_warp_never_reaches():
    with emulator.emulating(), pytest.raises(RuntimeError, match="CUDA error 719"):
        running_sums(32)(1, 1, torch.zeros(BLOCK, dtype=torch.int64))
