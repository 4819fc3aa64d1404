"""The table of test cases. A row runs on every device, dtype and layout, and under every transform."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as TF

import accel

F = accel.nn.functional
SHAPE = (2, 6, 9, 14)  # no multiple of a vector or a warp, and more than one item of work


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable
    torch: Callable
    bits: float | None  # kept for backward, per element of the first input; None if it keeps tensors
    in_place: Callable | None = None
    shapes: tuple = (SHAPE,)
    exact: bool = True  # equal to torch's bit for bit, rather than to rounding

    def __repr__(self):
        return self.name


def twin(name, *args, bits, owner=TF, label="", **traits):
    """A row for a function that has torch's name and arguments."""
    ours, theirs, in_place = getattr(F, name), getattr(owner, name), vars(F).get(name + "_")
    return Case(
        name + label,
        lambda *xs: ours(*xs, *args),
        lambda *xs: theirs(*xs, *args),
        bits,
        in_place and (lambda *xs: in_place(*xs, *args)),
        **traits,
    )


def pattern(x, shape=SHAPE):
    """A fixed, irregular mask."""
    return (torch.arange(torch.Size(shape).numel(), device=x.device) ** 2 % 7 < 2).view(shape)


def masking(name, call, bits, mask_shape=SHAPE, label="", **traits):
    """A row for `call(function, mask, *inputs)`."""
    functions = getattr(F, name), getattr(torch, name), vars(F).get(name + "_")
    ours, theirs, in_place = (f and (lambda *xs, f=f: call(f, pattern(xs[0], mask_shape), *xs)) for f in functions)
    return Case(name + label, ours, theirs, bits, in_place, **traits)


def torch_swiglu(x, dim):
    gate, up = x.chunk(2, dim)
    return TF.silu(gate) * up


def classes_for(x, count):
    """A fixed label for each row, of which some are ignored."""
    rows = torch.arange(x.shape[:-1].numel(), device=x.device)
    return torch.where(rows % 5 == 1, -100, rows * 37 % count)


def loss_of_rows(function):
    return lambda x: function(x.flatten(0, -2), classes_for(x, x.shape[-1]), reduction="none").view(x.shape[:-1])


def loss_of_head(x, weight, bias, fused):
    rows, target = x.flatten(0, -2), classes_for(x, len(weight))
    if fused:
        losses = F.linear_cross_entropy(rows, weight, target, linear_bias=bias, reduction="none", softcap=4.0)
    else:
        losses = TF.cross_entropy(4 * torch.tanh(TF.linear(rows, weight, bias) / 4), target, reduction="none")
    return losses.view(x.shape[:-1])


PAIR, TRIPLE, ROWS = (SHAPE,) * 2, (SHAPE,) * 3, ((2, 3, 11, 1001),)
CASES = [
    twin("relu", bits=1),
    twin("relu6", bits=1),
    twin("hardtanh", -0.3, 0.7, bits=1),
    twin("threshold", 0.3, -2.0, bits=1),
    twin("leaky_relu", 0.2, bits=1),
    twin("rrelu", bits=1, exact=False),
    twin("hardsigmoid", bits=1, exact=False),
    twin("hardshrink", 0.3, bits=1),
    twin("softshrink", 0.3, bits=1),
    twin("abs", bits=2, owner=torch),
    twin("clamp", -0.3, 0.7, bits=1, owner=torch),
    twin("clip", None, 0.5, bits=1, owner=torch),
    twin("clamp_min", 0.5, bits=1, owner=torch),
    twin("clamp_max", 0.5, bits=1, owner=torch),
    twin("clamp", bits=2, owner=torch, label="_tensors", shapes=(SHAPE, (6, 1, 1), SHAPE), exact=False),
    twin("clamp_max", bits=2, owner=torch, label="_0d", shapes=(SHAPE, ()), exact=False),
    twin("maximum", bits=2, owner=torch, shapes=PAIR),
    twin("minimum", bits=2, owner=torch, shapes=(SHAPE, (9, 1)), exact=False),
    twin("max", bits=2, owner=torch, shapes=PAIR),
    masking("where", lambda f, m, x, y: f(m, x, y), 1, shapes=PAIR),
    masking("where", lambda f, m, x: f(m, 0.1, x), 1 / 12, (9, 14), "_scalar"),
    masking("masked_fill", lambda f, m, x: f(x, m, -3.0), 1),
    masking("masked_fill", lambda f, m, x, v: f(x, m, v), 1 / 84, (2, 1, 9, 1), "_0d", shapes=(SHAPE, ()), exact=False),
    masking("masked_select", lambda f, m, x: f(x, m), 1 / 2, SHAPE[1:]),
    masking("masked_scatter", lambda f, m, x, y: f(x, m, y), 1, shapes=PAIR),
    twin("max_pool1d", 3, 2, bits=2 / 2, shapes=((3, 5, 101),), exact=False),
    twin("max_pool2d", 2, bits=2 / 4),
    twin("max_pool2d", 3, 2, 1, bits=4 * 35 / 126, label="_overlapping", exact=False),
    twin("max_pool2d", 4, 3, bits=4 * 8 / 126, label="_by_torch"),
    twin("max_pool3d", 2, bits=3 / 8, shapes=((2, 5, 4, 6, 8),)),
    twin("softmax", -1, bits=None, shapes=ROWS, exact=False),
    twin("softmin", -1, bits=None, shapes=ROWS, exact=False),
    twin("log_softmax", -1, bits=None, shapes=ROWS, exact=False),
    twin("softplus", 2.0, 5.0, bits=None, exact=False),
    Case("swiglu", F.swiglu, lambda x: torch_swiglu(x, -1), None, exact=False),
    Case("swiglu_channels", lambda x: F.swiglu(x, 1), lambda x: torch_swiglu(x, 1), None, exact=False),
    Case(
        "cross_entropy", loss_of_rows(F.cross_entropy), loss_of_rows(TF.cross_entropy), None, shapes=ROWS, exact=False
    ),
    Case(
        "linear_cross_entropy",
        lambda *xs: loss_of_head(*xs, fused=True),
        lambda *xs: loss_of_head(*xs, fused=False),
        None,
        shapes=((2, 3, 4, 6), (70, 6), (70,)),
        exact=False,
    ),
    Case("add_n", lambda *xs: accel.add_n(xs), lambda x, y, z: x + y + z, 0, shapes=TRIPLE, exact=False),
    Case(
        "addcmul",
        lambda *xs: accel.addcmul(*xs, value=0.5),
        lambda *xs: torch.addcmul(*xs, value=0.5),
        None,
        lambda *xs: accel.addcmul_(*xs, value=0.5),
        shapes=(SHAPE, SHAPE, (6, 1, 14)),
        exact=False,
    ),
]
if torch.__version__ >= "2.14":  # there, a clamp between two tensors is left to torch
    CASES = [case for case in CASES if case.name != "clamp_tensors"]


def inputs_of(case, dtype=torch.float32, device="cpu"):
    """Leaves that hit the bounds of the rows above, and each other, now and then."""
    corners = torch.tensor([0, 0.3, -0.3, 0.7, 0.5, 3, -3, 6], dtype=torch.float64)
    inputs = []
    for shape in case.shapes:
        values = torch.randn(shape, dtype=torch.float64) * 2
        values = torch.where(torch.rand(shape) < 0.2, corners[torch.randint(len(corners), shape)], values)
        inputs.append(values.to(device, dtype).requires_grad_())
    return inputs
