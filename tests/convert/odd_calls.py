"""Calls that no table of ops would have. Each takes a float64 matrix, and returns one of its shape."""

import copy
import functools

import torch
import torch.nn.functional as TF
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import accel

from ..support import peak_bytes
from .budget_support import WIDTH, rows
from .support import Lambda, loss_of, shaken
from .unseen import by_address, by_capsule


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 8

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].square() * (3 / 8)


class SavesItsResult(Function):
    @staticmethod
    def forward(x, factor=1.0):
        return (x * factor).tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]
        ctx.save_for_backward(None, output)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[1].square()) * ctx.factor, None


class Noisy(Function):
    @staticmethod
    def forward(ctx, x, draw=torch.rand_like):
        ctx.save_for_backward(noise := draw(x))
        return x * noise

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class ScalesInPlace(Function):
    """By -0.5, as a kernel would: with a pointer, and maybe without a word to autograd."""

    @staticmethod
    def forward(ctx, x, write, marks):
        write(x)
        if marks:
            ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * -0.5, None, None


class SineAndCosine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(sine := x.sin(), cosine := x.cos())
        return sine, "not a tensor", cosine

    @staticmethod
    def backward(ctx, of_sine, _, of_cosine):
        return of_sine * ctx.saved_tensors[1] - of_cosine * ctx.saved_tensors[0]  # it asks twice


class ReturnsNothing(Function):
    @staticmethod
    def forward(ctx, x):
        x.sum()


class Nests(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            inner = x.detach().requires_grad_()
            result = Cube.apply(inner).sin()
            ctx.save_for_backward(*torch.autograd.grad(result.sum(), inner))
        return result.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class UsesTorchFunc(Function):
    """As Liger's losses do. `torch.func` refuses saved-tensor hooks."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.func.grad(lambda each: each.sin().sum())(x))
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class OverwritesWhatItSaved(Function):
    """Its backward makes the gradient in its input's memory."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.cos_().mul_(grad)


class Largest(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, largest := x.amax(-1, keepdim=True))
        return largest

    @staticmethod
    def backward(ctx, grad):
        x, largest = ctx.saved_tensors
        return grad * (x == largest)


class KeepsOnCtx(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slopes = [x.cos()]
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slopes[0]


@torch.library.custom_op("accel_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3 / 8


@torch.library.custom_op("accel_tests::noisy", mutates_args=())
def noisy(parts: list[torch.Tensor], *, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    noise = torch.rand_like(parts[0]) * scale
    return parts[0] * noise, noise


@torch.library.custom_op("accel_tests::halve_", mutates_args=["x"])
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


cube.register_autograd(Cube.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
noisy.register_autograd(
    lambda ctx, grad, _: ([grad * ctx.saved_tensors[0]],),
    setup_context=lambda ctx, inputs, keyword_only_inputs, output: ctx.save_for_backward(output[1]),
)


def with_halved_copy(h):
    halve_(copied := h.detach().sin())
    return h * copied


def into_slices(h):
    result = torch.empty_like(h)
    result[..., ::2], result[..., 1::2] = h[..., 1::2].sin(), h[..., ::2] * 2
    return result


def after_a_use(h):
    mean = (h := h * 2).add(1).sin().mean()
    h[..., ::2] = 0
    return h.tanh() + mean


def filled_in_parts(h):
    noise = torch.empty_like(h)
    noise[:2].uniform_()
    noise[2:].normal_()
    return h * noise


def row_by_row(h):
    result = h.new_zeros(h.shape)
    for start in range(0, len(h), 32):
        result[start : start + 32] += h[start : start + 32]
    return result


def on_a_view(h):
    result = h * 2
    result[..., 1:].mul_(h[..., :-1].sin())
    return result


def with_out(h):
    return h * torch.sin(h.detach(), out=torch.empty_like(h))


def largest_half(h):
    best, places = h.sort(-1).values.topk(h.shape[-1] // 2)
    return torch.zeros_like(h).scatter(-1, places, best.tanh())


def along_edges(h, reduce):
    source, target = (torch.arange(4 * len(h)) * step % len(h) for step in (3, 7))
    messages = (h[source] - h[target.flip(0)]).sin()
    if reduce == "add":
        return torch.zeros_like(h).index_add(0, target, messages) / 4
    index = target.view(-1, *[1] * (h.dim() - 1)).expand_as(messages)
    return h.new_zeros(h.shape).scatter_reduce_(0, index, messages, reduce, include_self=False)


def in_frequencies(h):
    spectrum = torch.fft.fft(h)
    return torch.fft.ifft(spectrum * spectrum.conj().roll(1, -1)).real / h.shape[-1]


def turned(h):
    pairs = torch.view_as_complex(h.contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * pairs.exp().conj()).flatten(-2) / 8


def by_keyword(h):
    heads = h.reshape(4, 1, -1, h.shape[-1])
    attended = TF.scaled_dot_product_attention(query=heads, key=torch.sin(input=heads), value=heads)
    return torch.cat(tensors=[attended.reshape(h.shape)])


def saving_its_result(h):
    """Older releases take no keywords."""
    return SavesItsResult.apply(h, factor=0.5) if torch.__version__ >= "2.13" else SavesItsResult.apply(h, 0.5)


def through_small(h):
    return (h[..., :2] * 2) @ torch.ones(2, h.shape[-1], dtype=h.dtype)


class Tagged(torch.Tensor):
    pass


FUNCTIONS = {
    "function": Cube.apply,
    "saves_its_result": saving_its_result,
    "draws": Noisy.apply,
    "marks_dirty": lambda h: ScalesInPlace.apply(h * 2, lambda x: x.mul_(-0.5), True).sin(),
    "writes_by_capsule": lambda h: ScalesInPlace.apply(h * 2, by_capsule, False).sin(),
    "writes_by_address": lambda h: ScalesInPlace.apply(h * 2, by_address, True).sin(),
    "writes_to_a_view": lambda h: ScalesInPlace.apply((h * 2).mT, by_capsule, False).mT.sin(),
    "several_results": lambda h: torch.mul(*SineAndCosine.apply(h)[::2]),
    "no_result": lambda h: (ReturnsNothing.apply(h), h.sin())[1],
    "nests": Nests.apply,
    "uses_torch_func": UsesTorchFunc.apply,
    "overwrites_what_it_saved": lambda h: (h := h * 2).add(1).sin().mean() + OverwritesWhatItSaved.apply(h),
    "compares": lambda h: (h - Largest.apply(h)).exp(),
    "custom_op": cube,
    "custom_op_that_draws": lambda h: noisy([h], scale=2.0)[0],
    "custom_op_that_writes": with_halved_copy,
    "aten_op": torch.ops.aten.sin.default,
}
OF_TORCH = {
    "slices": into_slices,
    "slices_after_a_use": after_a_use,
    "filled_in_parts": filled_in_parts,
    "row_by_row": row_by_row,
    "in_place_on_a_view": on_a_view,
    "out": with_out,
    "sort_and_topk": largest_half,
    "index_add": functools.partial(along_edges, reduce="add"),
    "scatter_amax": functools.partial(along_edges, reduce="amax"),
    "amax": lambda h: (h - h.amax(-1, keepdim=True)).exp(),
    "fft": in_frequencies,
    "complex_view": turned,
    "keywords": by_keyword,
    "small": through_small,
    "random": lambda h: h * torch.randn(h.shape, dtype=h.dtype) + TF.alpha_dropout(h, 0.2, True),
    "root_of_a_sum_of_squares": lambda h: h / (h * h + 0.5).sqrt(),
    "subclass": lambda h: h.as_subclass(Tagged).sin().mul_(2).as_subclass(torch.Tensor),
    "without_gradients": lambda h: h * torch.no_grad()(torch.cos)(h),
}


def blocks(middle, depth=8, **parts):
    """Each is `x + down(middle(block, up(x)))`, and has the `parts`, which are made anew for it."""

    def block():
        layers = {"up": nn.Linear(WIDTH, 4 * WIDTH), "down": nn.Linear(4 * WIDTH, WIDTH)}
        made = {name: make() for name, make in parts.items()}
        return Lambda(lambda m, x: x + m.down(middle(m, m.up(x))) / 4, **layers, **made)

    return shaken(nn.Sequential(*(block() for _ in range(depth))).double())


def peak_of(model):
    """Of a step like the two before it."""
    x = rows().requires_grad_()
    for _ in range(2):
        loss_of(model(x)).backward()
    return peak_bytes(lambda: loss_of(model(x)).backward())


def assert_as_lean_as_checkpointing(model, beside=0):
    peer = copy.deepcopy(model)
    for block in peer:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    ours, theirs = peak_of(accel.convert(copy.deepcopy(model), budget=0)), peak_of(peer)
    assert ours - beside <= 1.03 * theirs, f"{ours} bytes against {theirs}"
