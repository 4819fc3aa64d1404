"""Max-pool, by its own kernels over the common windows and by torch's over all others."""

import math

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from accel._host.launch import backends
from accel._kernels import places

from ..cases import F
from ..support import kernels_run, saved_bytes
from .test_functions import INF, assert_same_with_gradients
from .test_masked import NAN, exactly
from .test_table import channels_last

# Launches in a forward and a backward: both ways pack and unpack the places.
BY_KERNELS, BY_TORCH = 4, 2


def assert_pools_like_torch(x, *args, **options):
    ours, theirs = (getattr(owner, f"max_pool{len(args[0])}d") for owner in (F, TF))
    found, expected = (pool(x.requires_grad_(), *args, **options) for pool in (ours, theirs))
    if options.get("return_indices"):
        exactly(found[1], expected[1])
        found, expected = found[0], expected[0]
    assert_same_with_gradients(found, expected, [x])


def with_ties(shape, device):
    return torch.randint(5, shape, device=device).float()


@settings(max_examples=40)
@given(st.data())
def test_any_options(device, data):
    dims = data.draw(st.integers(1, 3))
    windows = [data.draw(st.integers(1, 4)) for _ in range(dims)]
    options = {
        "stride": [data.draw(st.sampled_from([1, 2, 3, 5])) for _ in range(dims)],
        "padding": [data.draw(st.integers(0, window // 2)) for window in windows],
        "dilation": [data.draw(st.integers(1, 2)) for _ in range(dims)],
        "ceil_mode": data.draw(st.booleans()),
        "return_indices": data.draw(st.booleans()),
    }
    sizes = [data.draw(st.integers(7, 9 if dim < dims - 1 else 70)) for dim in range(dims)]
    x = with_ties((2, data.draw(st.sampled_from([3, 35])), *sizes), device)
    with kernels_run(BY_TORCH):
        assert_pools_like_torch(data.draw(st.sampled_from([x, x[0], channels_last(x)])), windows, **options)


@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [
        ([2], 2, 0),
        ([3, 3], 2, 0),
        ([3, 3], 1, 1),
        ([5, 5], 1, 2),
        ([1, 3, 3], [1, 2, 2], [0, 1, 1]),
        ([2, 1], [2, 1], 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["contiguous", "channels_last"])
def test_kernels_pool_over_the_common_windows(device, window, stride, padding, layout):
    x = layout(with_ties((2, 16, *(3, 7, 39)[-len(window) :]), device))
    for ceil_mode in (False, True):
        with kernels_run(BY_KERNELS + 1):
            assert_pools_like_torch(x, window, stride, padding, ceil_mode=ceil_mode, return_indices=True)


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 3, 1000), [1000], {}),
        ((2, 16, 20, 20), [20, 20], {}),
        ((2, 16, 5, 6, 7), [5, 6, 7], {}),
        ((2, 16, 40, 40), [17, 17], {"stride": 1, "padding": 8}),
        ((2, 16, 5), [100_001], {"stride": 1, "padding": 50_000}),
        ((2, 16, 90), [2], {"stride": 7}),
        ((2, 16, 90), [2], {"dilation": 9}),
        ((2, 16, 30, 30), [2, 3], {"stride": 2}),
        ((2, 3, 40, 2), [2, 2], {}),
    ],
    ids=str,
)
def test_torch_pools_where_the_kernels_would_be_slower(device, shape, window, options):
    for x in (with_ties(shape, device), channels_last(with_ties(shape, device))):
        with kernels_run(BY_TORCH, BY_TORCH):
            assert_pools_like_torch(x, window, **options)
    pool = getattr(F, f"max_pool{len(window)}d")
    words = math.ceil(pool(x, window, **options).numel() / 32) * math.ceil(math.log2(math.prod(window)))
    assert saved_bytes(lambda: pool(x, window, **options)) == 4 * words


def test_new_windows_compile_nothing(device):
    x = torch.randn(2, 3, 40, 70, device=device)
    assert_pools_like_torch(x, [7, 7])
    variants = backends[x.get_device()].variants
    before = len(variants)
    for size in range(4, 40, 3):
        assert_pools_like_torch(x, [size, size + 1], [size % 5 + 1, size], size // 2)
        assert_pools_like_torch(x, [2, 2], size, dilation=size % 3 + 1)
    assert len(variants) == before


@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["contiguous", "channels_last"])
@pytest.mark.parametrize("copies", [1, 16])
def test_the_first_tie_wins_and_the_last_nan(device, layout, copies):
    planes = torch.tensor([[1, 3, 3, 0], [-INF] * 4, [NAN, 9, NAN, 9]], device=device)
    x = layout(planes.view(1, 3, 2, 2).repeat(1, copies, 1, copies)).requires_grad_()
    with kernels_run(BY_TORCH if copies == 1 else BY_KERNELS):
        y = F.max_pool2d(x, 2)
        y.sum().backward()
    exactly(y[0, :3, 0, -1], [3, -INF, NAN])
    exactly(x.grad[0, :3, :, -2:].reshape(3, 4), [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dims", [2, 3])
def test_a_window_of_nothing_but_padding_passes_no_gradient(device, create_graph, dims):
    for layout in (lambda x: x, channels_last):
        x = layout(torch.randn(2, 3, *[4] * (dims - 1), 2, device=device)).requires_grad_()
        y = getattr(F, f"max_pool{dims}d")(x, 2, 1, 1, 3)
        exactly(y.unique(), [-INF])
        exactly(torch.autograd.grad(y, x, torch.ones_like(y), create_graph=create_graph)[0].unique(), [0])


def test_sizes_past_32_bits_go_to_torch():
    x = torch.randn(1, 2, 9, requires_grad=True)
    with kernels_run(0, 0):
        assert_pools_like_torch(x, [2], 2**31 - 1)
        assert_pools_like_torch(x[None], [2**16 + 1] * 2, 1, 2**15)


def test_indices_are_exact_up_to_the_limit(device):
    side = math.isqrt(places.LIMIT) - 1
    axes = [number for _ in range(2) for number in places.PooledDim(side, 1, side, side, 0, 1)]
    indices = torch.cat([torch.randint(side**2, (999,)), torch.arange(side - 99, side) * side]).to(device)
    planes, found = indices.new_empty((30, 35), dtype=torch.int32), torch.empty_like(indices)
    F.relu(torch.ones(1, device=device, requires_grad=True))  # opens the device
    places.pack(dims=2, cuda_lanes=2)(1, len(indices), planes, indices, 30, 1, *axes)
    places.unpack(dims=2, cuda_lanes=2)(1, len(indices), found, planes, 30, 1, *axes)
    exactly(found, indices)


def test_the_result_may_be_overwritten():
    x = torch.randn(2, 3, 50, requires_grad=True)
    assert_close(*(torch.autograd.grad(f.max_pool1d(x, 7).mul_(2).sum(), x) for f in (F, TF)))


def test_a_window_of_minus_infinity_passes_its_gradient_to_its_first_element(device):
    x = torch.full((1, 2, 9, 3, 3), -INF, device=device, requires_grad=True)
    with kernels_run(BY_TORCH, BY_TORCH):
        assert_same_with_gradients(F.max_pool3d(channels_last(x), 3), TF.max_pool3d(x, 3), [x])
