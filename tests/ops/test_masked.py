"""EdgeCases of the masked ops, and the random ones."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accel
from accel._kernels.elementwise import flat
from accel._runtime import first_use, seeds

from ..support import FLOATS, kernels_run, saved_bytes, using_threads

F = accel.nn.functional
NAN = math.nan
ON_CUDA = "1 on CUDA, else 0"


def exactly(found, expected):
    assert_close(
        found, torch.as_tensor(expected, dtype=found.dtype, device=found.device), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("op", "boundary", "off", "gradients"),
    [  # the gradients: at the boundary, at NaN, and for NaN arriving at `off`
        (F.relu, 0, -1, [0, 1, 0]),
        (lambda x: F.threshold(x, 2, 5), 2, 1, [0, 1, 0]),
        (lambda x: F.leaky_relu(x, 0.25), 0, -1, [0.25, 0.25, NAN]),
        (F.hardtanh, 1, 2, [0, ON_CUDA, 0]),
        (F.relu6, 6, 7, [0, ON_CUDA, 0]),
        (lambda x: F.clamp(x, -1, 1), 1, 2, [int(torch.__version__ < "2.14"), 0, 0]),
        (F.hardshrink, 0.5, 0, [0, ON_CUDA, 0]),
        (F.softshrink, 0.5, 0, [0, ON_CUDA, 0]),
        (F.hardsigmoid, 3, 4, [0, 0, 0]),
        (F.abs, 0, 0, [0, 0, NAN]),
        (lambda x: F.maximum(x, torch.ones_like(x)), 1, 0, [0.5, 1, 0]),
        (lambda x: F.minimum(torch.ones_like(x), x), 1, 2, [0.5, 1, 0]),
    ],
)
def test_edges(device, op, boundary, off, gradients):
    x = torch.tensor([boundary, NAN, off], device=device).repeat(70).requires_grad_()
    with kernels_run(2):
        y = op(x)
        y.backward(torch.tensor([1, 1, NAN], device=device).repeat(70))
    exactly(y.isnan(), [False, True, False] * 70)
    exactly(x.grad, [int(x.is_cuda) if each is ON_CUDA else each for each in gradients] * 70)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("threshold", (0.3, -2)), ("threshold_", (0.3, -2)), ("softshrink", (0.3,)), ("hardshrink", (0.3,)),
        ("hardtanh", (-0.3, 0.3)), ("hardtanh_", (-0.3, 0.3)), ("relu6", ()),
    ],
)  # fmt: skip
def test_cudas_edges_are_not_the_cpus(gpu, name, numbers, dtype):
    """It rounds a limit to the tensor's type, and passes the gradient at NaN."""
    x = torch.tensor([0.3, -0.3, NAN, 0.31, 0.29, 1, 0, 6], dtype=dtype, device=gpu).repeat(32).requires_grad_()

    def outcome(functions):
        y = getattr(functions, name)(x * 1, *numbers)
        return y, *torch.autograd.grad(y, x, torch.ones_like(y))

    with kernels_run(2):
        value, grad = outcome(F)
    expected = outcome(torch.nn.functional)
    exactly(value, expected[0])
    exactly(grad, expected[1])
    assert grad[2] == 1 and ("threshold" not in name or value[0] == -2)


@given(st.integers(1, 3000), st.integers(0, 7))
def test_any_length_and_alignment_stays_in_bounds(device, count, offset):
    block = torch.randn(count + 16, device=device, requires_grad=True)
    expected = torch.cat([block[:offset], block[offset : offset + count].relu(), block[offset + count :]])
    found = block * 1
    F.relu_(found[offset : offset + count])
    exactly(found, expected)
    exactly(*(torch.autograd.grad(y.sum(), block)[0] for y in (found, expected)))


def test_tensor_bounds_follow_torch_at_ties_nan_and_crossed_bounds(device):
    corners = torch.tensor([0, 1, 2, NAN, math.inf], device=device)
    inputs = [column.contiguous().requires_grad_() for column in torch.cartesian_prod(corners, corners, corners).T]
    for call in (lambda f, x, a, b: f(x, a, b), lambda f, x, a, b: f(x, a), lambda f, x, a, b: f(x, None, b)):
        found, expected = call(F.clamp, *inputs), call(torch.clamp, *inputs)
        exactly(found, expected)
        grads = (torch.stack(torch.autograd.grad(y.sum(), inputs, materialize_grads=True)) for y in (found, expected))
        exactly(*grads)
    x, low = inputs[0], inputs[1].detach()
    assert saved_bytes(lambda: F.clamp(x, low)) == (16 if torch.__version__ < "2.14" else 32)


@pytest.mark.parametrize("bounds", [(0, 1), (0, None), (None, 1), (0, 0), (1, 0), (0, math.inf)])
def test_number_bounds_follow_the_installed_torch(bounds, device):
    x = torch.tensor([-math.inf, -1, 0, 0.5, 1, 2, math.inf, NAN], device=device, requires_grad=True)
    with kernels_run(2):
        (found,) = torch.autograd.grad(F.clamp(x, *bounds).sum(), x)
    exactly(found, *torch.autograd.grad(x.clamp(*bounds).sum(), x))


def test_what_kernels_do_not_serve_goes_to_torch():
    assert F.clamp(torch.tensor([2**60 + 1]), min=0).item() == 2**60 + 1
    assert F.abs(torch.tensor(3 + 4j, requires_grad=True)).item() == 5
    assert F.relu(torch.empty(0, 3, requires_grad=True)).shape == (0, 3)
    exactly(F.relu(torch.tensor([-1.0, 2]).to_sparse().requires_grad_()).to_dense(), [0, 2])
    exactly(F.clamp(torch.tensor([-1.0, 2]), 0, 1, out=torch.empty(2)), [0, 1])


def test_every_form_of_max():
    x = torch.tensor([[0.0, 2], [3, -1]], requires_grad=True)
    exactly(F.max(x), 3)
    exactly(F.max(x, 0.5), [[0.5, 2], [3, 0.5]])
    exactly(F.min(x, other=x.T), [[0, 2], [2, -1]])
    exactly(F.max(x, 1).indices, [1, 0])
    exactly(F.min(x, dim=0, keepdim=True).values, [[0, -1]])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: F.dropout(x, 1.5, inplace=True), ValueError),
        (lambda x: F.hardtanh(x, 1, 0, inplace=True), ValueError),
        (lambda x: F.clamp_(x), RuntimeError),
        (lambda x: F.clamp_(x, torch.ones(2, 3)), RuntimeError),
        (lambda x: F.softshrink(x, -1), RuntimeError),
        (lambda x: F.rrelu_(x, 1, 0, True), RuntimeError),
        (lambda x: F.leaky_relu_(x, "steep"), TypeError),
        (lambda x: F.maximum(x, torch.ones(2)), RuntimeError),
        (lambda x: F.masked_fill_(x, torch.ones(3), 0), RuntimeError),
        (lambda x: F.masked_fill_(x, torch.ones(2, 3, dtype=torch.bool), 0), RuntimeError),
        (lambda x: F.masked_scatter_(x, torch.ones(3, dtype=torch.bool), torch.ones(2)), RuntimeError),
        (lambda x: accel.addcmul_(x, torch.ones(2, 3), torch.ones(3)), RuntimeError),
        (lambda x: F.swiglu(x), ValueError),
        (lambda x: F.softmax(x, 1), IndexError),
        (lambda x: F.max_pool1d(x[None], 4), RuntimeError),
    ],
)
def test_bad_arguments_raise_and_change_nothing(call, error):
    x = torch.tensor([-1.0, 0, 2], requires_grad=True) * 1
    with pytest.raises(error):
        call(x)
    exactly(x, [-1, 0, 2])


def test_gradients_of_gradients_by_finite_differences():
    def fixed_seed(op):
        return lambda x: (torch.manual_seed(0), op(x))[1]

    x = torch.randn(20, dtype=torch.float64, requires_grad=True)
    for op in (F.hardsigmoid, fixed_seed(F.dropout), fixed_seed(lambda x: F.rrelu(x, training=True))):
        assert torch.autograd.gradcheck(op, x) and torch.autograd.gradgradcheck(op, x)


def philox_in_integers(counter, key):
    words, keys = [counter >> 32 * i & 0xFFFFFFFF for i in range(4)], [key & 0xFFFFFFFF, key >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(words[0] * 0xD2511F53, 2**32), divmod(words[2] * 0xCD9E8D57, 2**32)
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def test_the_generator_is_philox(device):
    # The published answers, from Random123's test vectors.
    assert philox_in_integers(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox_in_integers(2**128 - 1, 2**64 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    key, stream, draws = 0x7123456789ABCDEF, 0x0FEDCBA987654321, torch.empty(8 * 150, device=device)
    flat(first_use._draws, random=True, cuda_lanes=8)(1, len(draws), draws, key, stream)
    words = [word for position in range(150) for word in philox_in_integers(stream << 64 | position, key)]
    exactly(draws, [word >> shift & 0xFFFF for word in words for shift in (0, 16)])


def test_gpu_seeds_advance_the_generator_by_a_draw():
    class Generator:
        """It has no `set_offset`, which makes cuDNN's LSTM start its dropout afresh."""

        def initial_seed(self):
            return 2**64 - 1

        def get_offset(self):
            return int(torch.get_rng_state()[16:24].view(torch.int64))  # the CPU twister's position

    torch.rand(8)
    (key, first), (same_key, second) = (seeds.advance(Generator(), torch.device("cpu")) for _ in range(2))
    assert 0 <= key == same_key < 2**63 and first == 8 < second


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dropout_keeps_only_a_seed(device, dtype):
    x = torch.ones(100_000, dtype=dtype, device=device, requires_grad=True)
    with kernels_run(2):
        y = F.dropout(x, 0.2)
        y.sum().backward()
    exactly(y.unique(), [0, 1.25])
    exactly(x.grad, y)
    assert abs((y == 0).sum().item() - 20_000) < 5 * math.sqrt(100_000 * 0.2 * 0.8)
    assert saved_bytes(lambda: F.dropout(x)) == 0


def test_dropout_edges(device):
    x = torch.tensor([1, NAN] * 50, device=device, requires_grad=True)
    assert F.dropout(x, 0.9)[1::2].isnan().all()
    assert F.dropout(x, 0) is x and F.dropout(x, training=False) is x
    exactly(F.dropout(x, 1), [0, NAN] * 50)
    F.dropout(x, 1).sum().backward()
    exactly(x.grad, [0] * 100)


def test_dropout_honours_a_tiny_p():
    assert abs((F.dropout(torch.ones(1 << 23), 2**-15) == 0).sum().item() - 256) < 5 * 16


def test_rrelu_draws_uniform_slopes(device):
    x = torch.tensor([-1.0, 1], device=device).repeat(20_000).requires_grad_()
    y = F.rrelu(x, 0.2, 0.6, training=True)
    y.sum().backward()
    exactly(y, x * x.grad)
    exactly(x.grad[1::2].unique(), [1])
    assert_close(x.grad[::2].sort().values.cpu(), torch.linspace(0.2, 0.6, 20_000), rtol=0, atol=0.006)
    assert saved_bytes(lambda: F.rrelu(x, training=True)) == 40_000 / 8


@pytest.mark.parametrize("op", [F.dropout, lambda x, inplace=False: F.rrelu(x, training=True, inplace=inplace)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2]])
def test_one_seed_gives_one_draw(device, op, view):
    x = torch.randn(300, 200, device=device)

    def draw(requires_grad, inplace, count):
        torch.manual_seed(3)
        with using_threads(count):
            return op(view(x.clone().requires_grad_(requires_grad) * 1), inplace=inplace)

    first = draw(False, False, 1)
    for variant in ((True, False, 3), (True, True, 2), (False, True, 1)):
        exactly(draw(*variant), first)
    assert not torch.equal(op(view(x)), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout_redraws_its_mask(device, reentrant):
    x = torch.ones(1000, device=device, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    exactly(x.grad, 2 * y)


@given(st.lists(st.integers(0, 40), max_size=3), st.booleans())
def test_packed_bits_are_numpys(device, shape, transposed):
    mask = torch.rand(shape, device=device) < 0.5
    mask = mask.mT if transposed and mask.dim() > 1 else mask
    with kernels_run(2 if mask.numel() else 0):
        packed = accel.pack_bits(mask)
        assert torch.equal(accel.unpack_bits(packed, mask.shape), mask)
    assert packed.tolist() == np.packbits(mask.cpu().numpy(), bitorder="little").tolist()
    assert accel.pack_bits(mask.to("meta")).shape == packed.shape


def test_unpacking_checks_its_arguments():
    with pytest.raises(ValueError, match=r"shape \(9,\)"):
        accel.unpack_bits(torch.zeros(1, dtype=torch.uint8), (9,))
    with pytest.raises(TypeError, match="packed must be"):
        accel.unpack_bits(torch.zeros(1), (8,))
