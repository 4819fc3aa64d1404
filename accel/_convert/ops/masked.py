"""Calls that go to one of accel's masked ops, which takes the same arguments and tells the recorder its formula.

dropout and rrelu are not here: they must draw torch's own numbers.
"""

from collections.abc import Callable

from torch import Tensor

from ..._ops.masked import activations, bounds, pooling, selection
from .declaration import Declaration


def _where_as_method(input: Tensor, condition: Tensor, other: Tensor | float) -> Tensor:
    return selection.where(condition, input, other)


def _of_the_same_name(*routes: Callable[..., object], **traits: bool) -> list[Declaration]:
    return [Declaration(route.__name__, route=route, **traits) for route in routes]  # type: ignore[arg-type]


DECLARATIONS = [
    *_of_the_same_name(activations.relu, activations.relu_, saves_result=True, repeats=True),
    *_of_the_same_name(activations.leaky_relu, activations.leaky_relu_, repeats=True),
    *_of_the_same_name(
        activations.relu6, activations.hardtanh, activations.hardtanh_, activations.threshold, activations.threshold_,
        activations.hardsigmoid, activations.hardshrink, activations.softshrink, activations.abs_,
        bounds.clamp, bounds.clamp_, bounds.clamp_min, bounds.clamp_min_, bounds.clamp_max, bounds.clamp_max_,
        bounds.clip, bounds.clip_, bounds.maximum, bounds.minimum, bounds.max, bounds.min,
        saves_copy=True, repeats=True,
    ),
    Declaration("abs absolute __abs__", route=activations.abs, repeats=True),
    Declaration("torch.where", route=selection.where, repeats=True),
    Declaration("Tensor.where", route=_where_as_method, repeats=True),
    *_of_the_same_name(selection.masked_fill, selection.masked_fill_, repeats=True),
    *_of_the_same_name(selection.masked_select, selection.masked_scatter, selection.masked_scatter_),
    *_of_the_same_name(pooling.max_pool1d, pooling.max_pool2d, pooling.max_pool3d),
]  # fmt: skip
