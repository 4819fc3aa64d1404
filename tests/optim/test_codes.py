"""Numbers in 8 bits: what rounding keeps, on tensors. test_state_bits.py holds the kernels to these."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from accel._rules import codes, columns
from accel.optim._packing import dtype_of

BLOCKS = 4096
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def noise_of_steps(count):
    """The rows of a matrix stand for one block in that many steps."""
    at = columns.noise_at(torch.arange(1.0, count + 1)[:, None], 7)
    return lambda mask: at(1, mask)


def packed_and_read(state, squares):
    values = columns.to_pack(state, squares)
    measures = columns.measures_of(values, squares)
    largest = {name: [each.amax(1, keepdim=True) for each in some] for name, some in measures.items()}
    noise = columns.noise_at(torch.arange(1.0, len(values["x"]) + 1)[:, None], 7)
    stored = columns.packed(values, columns.grids_of(largest, squares, noise), squares)
    assert all(0 <= each.min() <= each.max() < 0x7F80 for key, each in stored.items() if "scales" in key)
    return columns.read_state({key: as_stored(key, each, squares) for key, each in stored.items()}, squares)["x"]


def as_stored(key, integers, squares):
    return integers if "scales" in key else integers.to(dtype_of(key, squares)).int()


def squares_again(values):
    return packed_and_read({"x": values}, ("x",))


def signed_again(values):
    return packed_and_read({"x": values}, ())


@given(st.integers(-120, 111), st.floats(0, 1), st.integers(0, 99))
def test_a_square_is_never_lost_and_is_right_on_average(top, share, seed):
    torch.manual_seed(seed)
    octaves = share * (top + 120)
    block = 2.0 ** (top - octaves * torch.rand(32, dtype=torch.float64))
    block[::5] = 0
    found = squares_again(block.float().expand(BLOCKS, -1)).double()
    spacing = min(max(1 / 128, (octaves + 1) / 119), 1)
    assert_close(found, block.expand_as(found), rtol=spacing, atol=0)
    assert_close(found.mean(0), block, rtol=spacing / 20, atol=0)


@given(st.integers(-100, 126), st.integers(0, 99))
def test_a_signed_number_is_within_a_step_and_is_right_on_average(top, seed):
    torch.manual_seed(seed)
    block = (2 * torch.rand(32, dtype=torch.float64) - 1) ** 3 * 2.0**top
    found, step = signed_again(block.float().expand(BLOCKS, -1)).double(), block.abs().max().item() / 125
    assert_close(found, block.expand_as(found), rtol=0, atol=step)
    assert_close(found.mean(0), block, rtol=0, atol=step / 20)


@given(st.integers(-40, 40), st.integers(0, 99))
def test_a_mean_beside_its_square_is_right_on_average_whatever_its_neighbours(top, seed):
    torch.manual_seed(seed)
    roots = 2.0 ** (top - 20 * torch.rand(32))
    means = roots * torch.randn(32).clamp(-2, 2).index_fill(0, torch.tensor(3), 0)
    found = packed_and_read({"x": means.expand(BLOCKS, -1), "y": roots.square().expand(BLOCKS, -1)}, ("y",))
    assert_close(found.mean(0) / roots, means / roots, rtol=0.02, atol=0.002)
    assert (found[:, 3] / roots[3]).abs().max() < 1e-18


@pytest.mark.parametrize("again", [squares_again, signed_again])
@pytest.mark.parametrize("bad", [math.inf, math.nan, -math.nan])
def test_what_is_not_finite_becomes_zero_and_leaves_its_block_alone(again, bad):
    clean = torch.rand(8, 32).index_fill(1, torch.tensor(7), 0)
    assert torch.equal(again(clean.index_fill(1, torch.tensor(7), bad)), again(clean))


@pytest.mark.parametrize("again", [squares_again, signed_again])
def test_zeros_and_subnormals_stay_small(again):
    assert not again(torch.zeros(8, 32)).any()
    assert again(torch.rand(64, 32) * 1e-40).abs().max() < 1e-32


def every(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()


@HALVES
def test_every_weight_comes_back_with_its_correction(dtype):
    weights = every(dtype)
    for correction in (-128, -1, 0, 1, 127):
        master = codes.corrected(weights, torch.tensor(correction, dtype=torch.int32), dtype)
        assert_close(master[~weights.isfinite()], weights[~weights.isfinite()], equal_nan=True)
        for noise in (lambda mask: 0, lambda mask: mask):
            weight, found = codes.split_master(master, dtype, noise)
            assert_close(weight, weights, rtol=0, atol=0, equal_nan=True)
            has_room = weights.isfinite() & ((weights != 0) | (correction >= 0))
            assert (found.to(torch.int8)[has_room] == correction).all()


@HALVES
@pytest.mark.parametrize("size", [1e-9, 1e-6, 6e-5, 1.0, 1e4])
def test_a_master_has_8_more_bits_and_is_right_on_average(dtype, size):
    master = (size * (1 + torch.rand(32)) * torch.randn(32).sign()).expand(BLOCKS, -1)
    weight, correction = codes.split_master(master, dtype, noise_of_steps(BLOCKS))
    found = codes.corrected(weight, correction.to(torch.int8).int(), dtype).double()
    spacing = max(2 * size, torch.finfo(dtype).tiny) * torch.finfo(dtype).eps
    assert torch.equal(weight.to(dtype).float(), weight)
    assert_close(weight, master, rtol=0, atol=0.51 * spacing)
    assert_close(found, master.double(), rtol=0, atol=spacing / 256)
    assert_close(found.mean(0), master[0].double(), rtol=0, atol=spacing / 256 / 20)


def test_noise_is_even_and_unrelated_between_steps_and_columns():
    at = columns.noise_at(torch.arange(1.0, 20001), 5)
    first, second = (at(column, 0xFF) / 255 for column in (0, 1))
    assert abs(first.mean() - 0.5) < 0.01
    related = torch.corrcoef(torch.stack([first[1:], first[:-1], second[1:], second[:-1]])) - torch.eye(4)
    assert related.abs().max() < 0.03
