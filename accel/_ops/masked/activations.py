"""The masked activations and dropout."""

import torch
import torch.nn.functional as TF
from torch import Tensor

from ..._rules import masked as rules
from ..._runtime import edge_cases, gate
from ..._runtime.layout import Layout
from ..._runtime.scalars import as_floats, narrowed
from . import function as masked


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0). Keeps 1 bit per element.

    >>> accel.nn.functional.relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return masked.unary(rules.relu, TF.relu, input, inplace)


def relu_(input: Tensor) -> Tensor:
    """`relu` in place."""
    return relu(input, inplace=True)


def _hardtanh_rule(here: edge_cases.EdgeCases) -> rules.Masked:
    return rules.hardtanhs[here.hardtanh_passes_nan]


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """min(max(x, 0), 6). Keeps 1 bit per element."""
    return masked.unary(_hardtanh_rule, lambda x, *_: TF.relu6(x, inplace), input, inplace, 0.0, 6.0)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Clamps x, with no gradient at the bounds. Keeps 1 bit per element."""
    if min_val > max_val:
        raise ValueError(f"min_val cannot be greater than max_val, but they are {min_val} and {max_val}")
    return masked.unary(_hardtanh_rule, TF.hardtanh, input, inplace, min_val, max_val)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`hardtanh` in place."""
    return masked.unary(_hardtanh_rule, lambda *args: TF.hardtanh_(*args[:-1]), input, True, min_val, max_val)


def _threshold_rule(here: edge_cases.EdgeCases) -> rules.Masked:
    return rules.rounding_threshold if here.threshold_rounds else rules.threshold


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where it exceeds `threshold`, else `value`. Keeps 1 bit per element."""
    return masked.unary(_threshold_rule, TF.threshold, input, inplace, threshold, value)


def threshold_(input: Tensor, threshold: float, value: float) -> Tensor:
    """`threshold` in place."""
    return masked.unary(_threshold_rule, TF.threshold, input, True, threshold, value)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, else x * negative_slope. Keeps 1 bit per element."""
    return masked.unary(rules.leaky_relu, TF.leaky_relu, input, inplace, negative_slope)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`leaky_relu` in place."""
    return leaky_relu(input, negative_slope, inplace=True)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """clamp(x + 3, 0, 6) / 6. Keeps 1 bit per element."""
    return masked.unary(rules.hardsigmoid, TF.hardsigmoid, input, inplace)


def _hardshrink_rule(here: edge_cases.EdgeCases) -> rules.Masked:
    return rules.hardshrinks[here.shrinks_pass_nan]


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x where |x| > lambd, else 0. Keeps 1 bit per element."""
    return masked.unary(_hardshrink_rule, lambda x, lambd, _: TF.hardshrink(x, lambd), input, False, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Moves x towards 0 by `lambd`, and no further. Keeps 1 bit per element."""
    if gate.saves(input) and (floats := as_floats([lambd], input.dtype)) and 0 <= lambd < torch.inf:
        narrow, here = narrowed(floats[0], input.dtype), edge_cases.of(input.device)
        scalars = narrow if here.softshrink_rounds else floats[0], narrow
        return masked.apply(rules.softshrinks[here.shrinks_pass_nan], (input,), scalars, inplace=False)
    return TF.softshrink(input, lambd)


def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """|x|. Keeps 2 bits per element."""
    if out is not None:
        return torch.abs(input, out=out)
    return masked.unary(rules.absolute, lambda x, _: torch.abs(x), input, inplace=False)


def abs_(input: Tensor) -> Tensor:
    """`abs` in place."""
    return masked.unary(rules.absolute, lambda x, _: torch.abs_(x), input, inplace=True)


def _draws(input: Tensor) -> bool:
    """Random ops use the kernel with gradients on or off, so that a pass that is run twice draws the same."""
    return gate.serves(input) and not gate.backend_of(input).is_capturing()


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others by 1 / (1 - p). Keeps a seed only.

    The seed comes from torch's generator, but the mask is not the one that torch's dropout would draw: Philox4x32-10
    expands the seed, at 16 bits an element. One seed gives one result, with gradients on or off, in place or not, at
    any thread count. Under `torch.compile`, `torch.func`, forward-mode AD and CUDA graph capture the call is torch's,
    and draws torch's numbers.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability p has to be between 0 and 1, but got {p}")
    if training and p and _draws(input):
        return masked.apply(rules.dropout, (input,), (float(p), 0.0 if p == 1 else 1 / (1 - float(p))), inplace)
    return TF.dropout(input, p, training, inplace)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """A leaky ReLU whose slopes are uniform in [lower, upper] in training. Keeps 1 bit per element and a seed.

    It draws its numbers as `dropout` does.
    """
    ready = _draws(input) if training else gate.saves(input)
    bounds = as_floats((lower, upper), input.dtype) if ready else None
    if bounds is None or not -torch.inf < lower <= upper < torch.inf:
        return TF.rrelu(input, lower, upper, training, inplace)
    rule, scalars = (rules.rrelu, bounds) if training else (rules.leaky_relu, (sum(bounds) / 2,))
    # torch's result is contiguous, and a seed gives the same slopes in place.
    layout = None if input.is_contiguous() else Layout.contiguous(input.shape, input.dtype, input.device)
    return masked.apply(rule, (input,), scalars, inplace, layout)


def rrelu_(input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    """`rrelu` in place."""
    return rrelu(input, lower, upper, training, inplace=True)
